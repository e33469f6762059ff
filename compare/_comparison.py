"""A function, two sides and a tolerance, ready for any number of inputs."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
from jax import lax

from compare._causes import Kind
from compare._diagnosis import Callback, Diagnosis
from compare._difference import Tolerance, eps, errors, norm, widened
from compare._findings import of_replicas, with_cure
from compare._host import concrete, gathered
from compare._noise import Noise
from compare._primitives import CannotStep
from compare._python_values import off_the_path
from compare._report import Report, conclude
from compare._side import Side
from compare._stepwise import on_one_device
from compare._tolerance import allow_for_noise, work_of
from compare._verdict import Output, paired, remarks, worst_of
from jaxops.program import PRODUCTS, Op, Proceed, Rule

_EVERY_FLOAT = (
    "The half-precision side has every float in that type, even those that the function casts to "
    "float32. To keep its casts, pass `compare.functions` the function and a copy that narrows its "
    "arguments."
)


class Comparison:
    """What `prepare` returns. Call it with the function's arguments to get a report."""

    def __init__(
        self,
        sides: Callable[..., tuple[Side, Side]],
        args: Sequence[Any],
        tolerance: Tolerance | None = None,
        per_op: bool = False,
        before_op: Callback | None = None,
        aside: str = "",
    ) -> None:
        """`sides(*args)` traces the function, and `aside` goes on each report's first line."""
        self._trace, self._tolerance, self._aside = sides, tolerance, aside
        self._per_op, self._before_op = per_op or before_op is not None, before_op
        self._adopt(*sides(*args))

    def __repr__(self) -> str:
        return f"<comparison of {self._sides[1].label} with {self._sides[0].label}>"

    def __call__(self, *args: Any) -> Report:
        if self._program.follows_values:  # other values may take another path through Python
            self._adopt(*self._trace(*args))
        return self.run(args)

    def _adopt(self, reference: Side, candidate: Side) -> None:
        self._sides, self._program = (reference, candidate), candidate.program
        self._works = work_of(self._program)

    def compile(self, args: Sequence[Any]) -> None:
        """Compile all that a call needs, on all cores."""
        inputs = concrete(self._program.inputs(*args), or_shapes=True)
        jobs = [job for side in self._sides for job in side.compile(inputs)]
        if self._per_op:
            with on_one_device(), contextlib.suppress(CannotStep):  # `run` reports it
                jobs += [j for side in self._sides for j in side.kernels.compile_ahead(side.local)]
        wait(jobs)

    def run(self, args: Sequence[Any]) -> Report:
        inputs = concrete(self._program.inputs(*args))
        outputs = self._outputs(self._sides, inputs)
        details: dict[str, Any] = {}
        reference, candidate = (side.label for side in self._sides)
        if (strayed := off_the_path(self._program, outputs, reference, candidate)) is not None:
            return strayed
        if self._per_op or not _agree(outputs):
            details = self._investigate(outputs, inputs)
        notes = [*details.pop("notes", ()), *remarks(outputs)]
        if self._program.follows_values:
            notes.append("The function reads values in Python: compiled sides took the eager ones.")
        if not _agree(outputs) and any(s.coarseness[0] > eps(np.float32) for s in self._sides):
            notes.append(_EVERY_FLOAT)
        leaves = [output.leaf for output in outputs]
        return conclude(
            reference, candidate, leaves, aside=self._aside, notes=tuple(notes), **details
        )

    def _outputs(self, sides: Sequence[Side], inputs: Sequence[Any]) -> list[Output]:
        first, second = (side.run(inputs) for side in sides)
        return paired(self._program.results.paths, first, second, self._tolerance, self._works)

    def _allow_for(self, noise: Noise, outputs: Sequence[Output]) -> None:
        if self._tolerance is None:
            allow_for_noise(outputs, [noise])

    def _investigate(self, outputs: list[Output], inputs: Sequence[Any]) -> dict[str, Any]:
        """Settle the verdict and look for its causes. Returns fields of the report."""
        dtypes = [side.backend.dtype for side in self._sides]
        noise = Noise(self._sides[1].local, dtypes, list(map(gathered, inputs)))
        try:
            self._allow_for(noise, outputs)
        except CannotStep as limit:
            return without_estimate(outputs, limit)
        try:
            return (
                self._explain(outputs, inputs, noise) if self._per_op or not _agree(outputs) else {}
            )
        except CannotStep as limit:
            return {"notes": [f"{limit} So the ops were not compared."]}

    def _explain(
        self, outputs: list[Output], inputs: Sequence[Any], noise: Noise
    ) -> dict[str, Any]:
        if any(output.leaf.difference is None for output in outputs):
            return {"notes": ["The shapes differ between calls: is the function pure?"]}
        differing = [index for index, output in enumerate(outputs) if output.leaf.differs]
        diagnosis = Diagnosis(self._sides, noise.inputs, differing, self._before_op)
        ops = diagnosis.op_errors()
        if _agree(outputs):
            return {"ops": ops, "findings": diagnosis.harmless()}
        if finding := of_replicas(self._program, outputs):
            return {"ops": ops, "findings": [finding]}
        findings = diagnosis.causes(outputs, inputs)
        nearer, note = _nearer_the_truth(outputs, noise)
        if any(finding.kind == Kind.PRODUCT_PRECISION for finding in findings):
            lines = diagnosis.product_lines()
            if (cured := self._is_cured(outputs, lines, inputs, noise)) is not None:
                findings = [with_cure(finding, len(lines), cured) for finding in findings]
        return {"ops": ops, "findings": findings, "nearer": nearer, "notes": [note]}

    def _is_cured(
        self, before: list[Output], lines: set[str], inputs: Sequence[Any], noise: Noise
    ) -> bool | None:
        """Whether the outputs that differ agree with the highest precision at `lines`.

        None if the rerun would take another machine.
        """
        rule = _HighestPrecision(lines)
        changed = (s.under(rule) if s.kernels.may_round_products else s for s in self._sides)
        sides = list(filter(None, changed))
        if len(sides) < 2:
            return None
        outputs = self._outputs(sides, inputs)
        for old, new in zip(before, outputs, strict=True):
            if not old.leaf.differs:
                new.unsettle()
        self._allow_for(noise, outputs)
        return not any(output.leaf.differs for output in outputs)


class _HighestPrecision(Rule):
    """Asks for full float32 products at some lines."""

    def __init__(self, lines: set[str]) -> None:
        self.lines = lines

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        if op.name in PRODUCTS and op.source in self.lines:
            op = op.with_params(precision=(lax.Precision.HIGHEST,) * 2)
        return proceed(op, inputs)


def _agree(outputs: Sequence[Output]) -> bool:
    return all(output.leaf.agrees for output in outputs)


def without_estimate(outputs: Sequence[Output], limit: CannotStep) -> dict[str, Any]:
    """Fields of the report on outputs that miss the plain tolerance, if no noise can be drawn."""
    note = f"{limit} So rounding was not estimated: set `atol` or `rtol` for a verdict."
    return {"notes": [note], "status": None if _is_certain(outputs) else "inconclusive"}


def _is_certain(outputs: Sequence[Output]) -> bool:
    """Whether an integer, a NaN or an infinity differs, which no rounding excuses."""
    return any(output.leaf.excess == np.inf for output in outputs)


def _nearer_the_truth(outputs: Sequence[Output], noise: Noise) -> tuple[str | None, str]:
    """Which side's worst output is nearer that of a float64 run, and a sentence that says so."""
    index = worst_of(outputs)
    exact, output = noise.exact(index), outputs[index]
    distances = (errors(exact, side) for side in output.pair)
    first, second = (np.inf if each.max() == np.inf else norm(each) for each in distances)
    at = output.leaf.difference.index if output.leaf.difference else ()
    place = f"{output.path}{list(at) or ''}"
    truth = f"a float64 run gives {widened(exact)[at].item():.9g} for `{place}`."
    if not (first < second / 2 or second < first / 2):
        return None, f"Neither side is clearly nearer the truth: {truth}"
    nearer = "reference" if first < second else "candidate"
    return nearer, f"The {nearer} is nearer the truth: {truth}"
