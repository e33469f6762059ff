"""A function, two sides and a tolerance, ready for any number of inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from compare._diagnosis import Diagnosis, HighestPrecision, replica_finding, with_cure
from compare._difference import Tolerance, is_float, relative_error
from compare._host import gathered
from compare._lockstep import Callback
from compare._noise import Noise
from compare._report import Finding, Report, conclude
from compare._side import Side
from compare._verdict import Output, allow_for_noise, paired, work_of
from jaxops.report import counted


@dataclasses.dataclass(eq=False, repr=False)
class Comparison:
    """What `prepare` returns. Call it with the function's arguments to get a report."""

    reference: Side
    candidate: Side
    tolerance: Tolerance | None
    per_op: bool
    before_op: Callback | None
    aside: str
    """Goes on the report's first line."""

    def __post_init__(self) -> None:
        self._works = work_of(self.candidate.program)

    def __repr__(self) -> str:
        return f"<comparison of {self.candidate.label} with {self.reference.label}>"

    def __call__(self, *args: Any) -> Report:
        inputs = concrete(self.candidate.program.inputs(*args))
        outputs = self._outputs(self.reference, self.candidate, inputs)
        agree = all(output.leaf.agrees for output in outputs)
        findings: list[Finding] = []
        fields: dict[str, Any] = {}
        notes = remarks(outputs)
        if not agree or self.per_op or self.before_op:
            local = list(map(gathered, inputs))
            noise = Noise(
                self.candidate.local,
                [side.backend.dtype for side in (self.reference, self.candidate)],
                local,
            )
            if self.tolerance is None:
                allow_for_noise(outputs, [noise])
            agree = all(output.leaf.agrees for output in outputs)
            if not agree or self.per_op or self.before_op:
                diagnosis = Diagnosis(self.reference, self.candidate, local, self.before_op)
                fields["ops"] = diagnosis.op_errors()
                if agree:
                    findings = diagnosis.harmless_findings()
                elif finding := replica_finding(self.candidate.program, outputs):
                    findings = [finding]
                else:
                    findings = self._tried(diagnosis.findings(outputs), diagnosis, inputs, noise)
                    fields["nearer"], note = nearer_the_truth(
                        outputs, noise, self.reference.label, self.candidate.label
                    )
                    notes.insert(0, note)
        leaves = [output.leaf for output in outputs]
        return conclude(
            self.reference.label,
            self.candidate.label,
            leaves,
            findings,
            aside=self.aside,
            notes=tuple(notes),
            **fields,
        )

    def _outputs(self, reference: Side, candidate: Side, inputs: Sequence[Any]) -> list[Output]:
        paths = candidate.program.results.paths
        return paired(
            paths, reference.run(inputs), candidate.run(inputs), self.tolerance, self._works
        )

    def _tried(
        self, findings: list[Finding], diagnosis: Diagnosis, inputs: Sequence[Any], noise: Noise
    ) -> list[Finding]:
        """The findings, with the outcome of a rerun at the highest precision where it may help."""
        lines = diagnosis.product_lines()
        if not any(finding.source in lines for finding in findings):
            return findings
        first = [HighestPrecision(lines)]
        sides = [
            Side(s.f, s.program, s.backend, first) if s.coarseness[1] else s
            for s in (self.reference, self.candidate)
        ]
        outputs = self._outputs(sides[0], sides[1], inputs)
        if self.tolerance is None:
            allow_for_noise(outputs, [noise])
        cured = all(output.leaf.agrees for output in outputs)
        return [with_cure(finding, lines, cured) for finding in findings]


def concrete(inputs: list[Any]) -> list[Any]:
    if any(isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct) for value in inputs):
        raise TypeError(
            "A comparison needs the arguments' values, but got tracers or `ShapeDtypeStruct`s. "
            "Call it outside `jit`, `grad` and `vmap`; `compare.prepare` takes shapes alone, and "
            "`compare.CompareOps` works inside `jit`."
        )
    return inputs


def remarks(outputs: Sequence[Output]) -> list[str]:
    """What a reader should know about outputs that agree."""
    with_nans = [o.path for o in outputs if o.leaf.agrees and _has_nan(o.pair[0])]
    if not with_nans:
        return []
    return [
        f"Both sides have NaNs at the same places in {counted(len(with_nans), 'output')}, such as `{with_nans[0]}`."
    ]


def _has_nan(array: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return is_float(array.dtype) and array.size > 0 and bool(np.isnan(array.max()))


def nearer_the_truth(
    outputs: Sequence[Output], noise: Noise, reference: str, candidate: str
) -> tuple[str | None, str]:
    """Which side's worst output is nearer that of a float64 run, and a sentence that says so."""
    if not noise.spreads:
        noise.draw(0)
    index = max(range(len(outputs)), key=lambda i: outputs[i].leaf.excess)
    exact = noise.spreads[index].exact
    first, second = (relative_error(exact, array) for array in outputs[index].pair)
    figures = (
        f"`{outputs[index].path}` is off a float64 run by {first:.2g} on {reference} and by "
        f"{second:.2g} on {candidate}, relative to its norm"
    )
    if not (first < second / 2 or second < first / 2):
        return None, f"Neither side is clearly nearer the truth: {figures}."
    nearer = "reference" if first < second else "candidate"
    return nearer, f"The {nearer} is nearer the truth: {figures}."
