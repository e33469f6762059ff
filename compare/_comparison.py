"""A function, two sides and a tolerance, ready for any number of inputs."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
from jax import lax

from compare._causes import Kind
from compare._diagnosis import Callback, Diagnosis
from compare._difference import Tolerance, errors, is_float, norm, widened
from compare._findings import of_replicas, with_cure
from compare._host import concrete, gathered
from compare._noise import Noise
from compare._report import Finding, Report, conclude
from compare._side import Side
from compare._stepwise import on_one_device
from compare._tolerance import allow_for_noise, work_of
from compare._verdict import Output, paired
from jaxops.program import PRODUCTS, Op, Proceed, Rule
from jaxops.report import counted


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
            with on_one_device(), contextlib.suppress(NotImplementedError):  # `run` reports it
                jobs += [j for side in self._sides for j in side.kernels.compile_ahead(side.local)]
        wait(jobs)

    def run(self, args: Sequence[Any]) -> Report:
        inputs = concrete(self._program.inputs(*args))
        outputs = self._outputs(self._sides, inputs)
        findings: list[Finding] = []
        details: dict[str, Any] = {}
        notes = []
        if self._per_op or not _agree(outputs):
            local = list(map(gathered, inputs))
            noise = Noise(self._sides[1].local, [side.backend.dtype for side in self._sides], local)
            try:
                self._allow_for(noise, outputs)
                findings, details, notes = self._explain(outputs, inputs, noise)
            except NotImplementedError as limit:
                notes = [str(limit)]
                details = (
                    {}
                    if _agree(outputs) or _is_beyond_doubt(outputs)
                    else {"status": "inconclusive"}
                )
        reference, candidate = (side.label for side in self._sides)
        notes += remarks(outputs)
        if self._program.follows_values:
            notes.append(
                "The function branches in Python, so compiled sides kept to its eager path."
            )
        leaves = [output.leaf for output in outputs]
        return conclude(
            reference, candidate, leaves, findings, aside=self._aside, notes=tuple(notes), **details
        )

    def _outputs(self, sides: Sequence[Side], inputs: Sequence[Any]) -> list[Output]:
        first, second = (side.run(inputs) for side in sides)
        return paired(self._program.results.paths, first, second, self._tolerance, self._works)

    def _allow_for(self, noise: Noise, outputs: Sequence[Output]) -> None:
        if self._tolerance is None:
            allow_for_noise(outputs, [noise])

    def _explain(
        self, outputs: list[Output], inputs: Sequence[Any], noise: Noise
    ) -> tuple[list[Finding], dict[str, Any], list[str]]:
        """The findings, other fields of the report, and notes."""
        if _agree(outputs) and not self._per_op:
            return [], {}, []
        diagnosis = Diagnosis(self._sides, noise.inputs, self._before_op)
        details: dict[str, Any] = {"ops": diagnosis.op_errors()}
        if _agree(outputs):
            return diagnosis.harmless(), details, []
        if finding := of_replicas(self._program, outputs):
            return [finding], details, []
        findings = diagnosis.causes(outputs, inputs)
        if any(finding.kind == Kind.PRODUCT_PRECISION for finding in findings):
            findings = self._with_cure(findings, diagnosis.product_lines(), inputs, noise)
        details["nearer"], note = nearer_the_truth(outputs, noise)
        return findings, details, [note]

    def _with_cure(
        self, findings: list[Finding], lines: set[str], inputs: Sequence[Any], noise: Noise
    ) -> list[Finding]:
        """Rerun with the highest precision at `lines`, unless that would take another machine."""
        sides = [
            side.under(_HighestPrecision(lines)) if side.kernels.may_round_products else side
            for side in self._sides
        ]
        if None in sides:
            return findings
        outputs = self._outputs(sides, inputs)
        self._allow_for(noise, outputs)
        return [with_cure(finding, len(lines), _agree(outputs)) for finding in findings]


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


def _is_beyond_doubt(outputs: Sequence[Output]) -> bool:
    """Whether some output differs in a way that no estimate of rounding could excuse."""
    return any(
        not is_float(o.pair[0].dtype) or o.leaf.excess == np.inf
        for o in outputs
        if not o.leaf.agrees
    )


def remarks(outputs: Sequence[Output]) -> list[str]:
    """What a reader should know about outputs that agree."""
    paths = [output.path for output in outputs if output.leaf.agrees and _has_nan(output.pair[0])]
    where = f"{counted(len(paths), 'output')}, such as `{paths[0]}`" if paths else ""
    return [f"Both sides have NaNs at the same places in {where}."] if paths else []


def _has_nan(array: np.ndarray) -> bool:
    return is_float(array.dtype) and bool(np.isnan(widened(array).max(initial=0)))


def nearer_the_truth(outputs: Sequence[Output], noise: Noise) -> tuple[str | None, str]:
    """Which side's worst output is nearer that of a float64 run, and a sentence that says so."""
    index = max(range(len(outputs)), key=lambda i: outputs[i].leaf.excess)
    exact, output = noise.exact(index), outputs[index]
    first, second = (
        np.inf if (error := errors(exact, side)).max() == np.inf else norm(error)
        for side in output.pair
    )
    assert output.leaf.difference
    at = output.leaf.difference.index
    truth = (
        f"a float64 run gives {widened(exact)[at].item():.9g} for `{output.path}{list(at) or ''}`."
    )
    if not (first < second / 2 or second < first / 2):
        return None, f"Neither side is clearly nearer the truth: {truth}"
    nearer = "reference" if first < second else "candidate"
    return nearer, f"The {nearer} is nearer the truth: {truth}"
