"""Run both sides op by op, and note the error that each op makes and the error that it inherits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from compare import _primitives as primitives
from compare._causes import Kind, absorbs, why_it_differs
from compare._conditioning import lost_digits
from compare._difference import (
    Difference,
    Tolerance,
    coarser,
    eps,
    errors,
    is_float,
    measure,
    norm,
    relative_error,
    typical,
    widened,
)
from compare._host import to_host
from compare._kernels import Kernels
from compare._stepwise import Notes, Walk
from jaxops.program import Op, Retype

Callback = Callable[[Op, list[Any]], object]
Visit = tuple[tuple[int, ...], tuple[int, ...]]
"""One run of an op: its path, and the iteration of each loop around it."""

_PATCH_BYTES = 1 << 27


@dataclasses.dataclass
class Reading:
    """The worst relative errors of one op, in norm, over all of its runs."""

    op: Op
    """At the iteration in which it makes its worst error."""
    made: float = 0.0
    inherited: float = 0.0


@dataclasses.dataclass
class Suspect:
    """The ops of one primitive on one line that show one class of difference."""

    kind: Kind
    op: Op
    """The worst run of any of them, which the next three fields describe."""
    difference: Difference
    made: float
    inherited: float
    runs: int = 0
    paths: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    patches: dict[Visit, list[Any]] = dataclasses.field(default_factory=dict)
    """The other side's outputs, for ops that only bring an inherited error to light."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Drift(Notes):
    error: float = 0.0
    """Relative, in norm. It is 0 for an input too, whose rounding counts against its first op."""
    eps: float = 0.0
    """Of the coarsest type that the value has passed through."""
    cast: int = -1
    """The narrowing cast that made most of the error, if one did."""


class Pair(NamedTuple):
    base: Any
    other: Any
    drift: _Drift = _Drift()

    @property
    def error(self) -> float:
        return self.drift.error


class Lockstep(Walk):
    """`base` is the side with the finer type. It steers loops and branches for both."""

    def __init__(
        self, base: Kernels, other: Kernels, before_op: Callable[[Op, list[Pair]], object] | None
    ) -> None:
        self.base, self.other, self.before_op = base, other, before_op
        self.readings: dict[tuple[int, ...], Reading] = {}
        self.suspects: dict[tuple[str, str, Kind], Suspect] = {}
        self._casts: list[tuple[Op, Difference, float]] = []
        self._patch_bytes = 0

    def lift(self, array: Any) -> Pair:
        return Pair(array, array)

    def carry(self, value: Pair) -> Pair:
        return value._replace(
            base=in_type_of(self.base, value.base), other=in_type_of(self.other, value.other)
        )

    def enter(self, inputs: Sequence[Any]) -> list[Pair]:
        """The program's inputs, rounded as the other side rounds them."""
        narrows = self.other.backend.dtype != np.float64
        return [Pair(x, in_type_of(self.other, x) if narrows else x) for x in inputs]

    def after_scan(self, outputs: list[Pair]) -> list[Pair]:
        coarsest = max(pair.drift.eps for pair in outputs)
        return [
            Pair(base, other, _Drift(relative_error(to_host(base), to_host(other)), coarsest))
            for base, other, _ in outputs
        ]

    def decide(self, op: Op, predicate: Any) -> Any:
        return self.adopt(predicate).base

    def step(self, op: Op, inputs: list[Pair]) -> list[Pair]:
        if self.before_op:
            self.before_op(op, inputs)
        base = self.base.run(op, [pair.base for pair in inputs])
        other = self.other.run(op, [pair.other for pair in inputs])
        shared = [pair.other if pair.error else pair.base for pair in inputs]
        if not any(pair.error for pair in inputs):
            local = base
        elif self._are_one_kernel(op):
            local = other
        else:
            local = self.base.run(op, shared)
        reading = self.readings.setdefault(op.path, Reading(op))
        outputs = []
        for values in zip(base, other, local, strict=True):
            expected, got, on_same_inputs = map(to_host, values)
            inherited = relative_error(expected, got)
            made = (
                inherited
                if local is base
                else 0.0
                if local is other
                else relative_error(on_same_inputs, got)
            )
            if made > reading.made:
                reading.op, reading.made = op, made
            reading.inherited = max(reading.inherited, inherited)
            source = max(inputs, key=lambda pair: pair.error, default=Pair(None, None))
            coarsest = max([0.0, *(pair.drift.eps for pair in inputs)])
            cast = source.drift.cast if made < source.error else -1
            if made:
                difference = self._examine(op, shared, on_same_inputs, got, made, inherited)
                if (
                    op.name in primitives.CASTS
                    and eps(got.dtype) > coarsest
                    and made > source.error
                ):
                    cast = len(self._casts)
                    self._casts.append((op, difference, made))
            if inherited > made:
                self._examine_growth(op, inputs, expected, got, other, made, inherited)
            coarsest = max(coarsest, eps(got.dtype)) if inherited else 0.0
            outputs.append(Pair(values[0], values[1], _Drift(inherited, coarsest, cast)))
        return outputs

    def _are_one_kernel(self, op: Op) -> bool:
        same_cpu = self.base.device == self.other.device and self.base.platform == "cpu"
        return same_cpu and self.base.manner(op) == self.other.manner(op)

    def _examine(
        self,
        op: Op,
        inputs: list[Any],
        expected: np.ndarray,
        got: np.ndarray,
        made: float,
        inherited: float,
    ) -> Difference:
        """Class the error that `op` makes on identical inputs."""
        unit = eps(coarser(expected.dtype, got.dtype))
        rtol = 2 * max(unit, min(unit, eps(np.float32)) * 2 * primitives.roundings(op))
        mixes = op.name in primitives.SUMS or primitives.is_opaque(op)
        difference = measure(
            expected, got, Tolerance(rtol * typical(expected) if mixes else 0, rtol)
        )
        if difference.outside:
            kind = why_it_differs(op, inputs, got, difference, (self.base, self.other))
        elif op.name in primitives.CASTS and not any(is_float(t.dtype) for t in op.in_types):
            kind = Kind.LOSSY_CAST
        elif op.name in primitives.ADDITIONS and absorbs(inputs, made * norm(expected)):
            kind = Kind.STALL
        elif op.name in (self.other.backend.overrides or ()):
            kind = Kind.FAULT
        else:
            kind = Kind.AMPLIFIED
        self._note(kind, op, difference, made, inherited)
        return difference

    def _examine_growth(
        self,
        op: Op,
        inputs: list[Pair],
        expected: np.ndarray,
        got: np.ndarray,
        outputs: list[Any],
        made: float,
        inherited: float,
    ) -> None:
        """Look for an op that is right, but turns ordinary rounding in its inputs into far more."""
        flips = primitives.is_discontinuous(op, got)
        if not (flips or op.name in primitives.AMPLIFIERS or op.name == "reduce_sum"):
            return
        floats = [pair for pair in inputs if is_float(pair.base.dtype)]
        unit = max([eps(got.dtype), *(pair.drift.eps for pair in floats)])
        if not floats or any(pair.error > 2 * unit ** (2 / 3) for pair in floats):
            return
        if not flips:
            operands = [_measured(to_host(pair.base), to_host(pair.other)) for pair in floats]
            if lost_digits(op, _measured(expected, got), operands, math.sqrt(unit) / 8) is None:
                return
        is_periodic = op.name in ("sin", "cos", "tan")
        kind = Kind.FLIP if flips else Kind.AMPLIFIED if is_periodic else Kind.CANCELLATION
        difference = measure(expected, got, Tolerance(unit * typical(expected), unit))
        suspect = self._note(kind, op, difference, made, inherited)
        if self._patch_bytes < _PATCH_BYTES or not suspect.patches:
            self._patch_bytes += got.nbytes + 1024
            suspect.patches[op.path, op.iteration] = outputs
        for pair in floats:
            if pair.drift.cast >= 0:
                cast, lost, error = self._casts[pair.drift.cast]
                self._note(Kind.LOSSY_CAST, cast, lost, error, error)

    def _note(
        self, kind: Kind, op: Op, difference: Difference, made: float, inherited: float
    ) -> Suspect:
        new = Suspect(kind, op, difference, made, inherited)
        suspect = self.suspects.setdefault((op.source, op.name, kind), new)
        # A later iteration has to be clearly worse, since the first is the most telling.
        if difference.excess > 2 * suspect.difference.excess:
            suspect.op, suspect.difference, suspect.made, suspect.inherited = (
                op,
                difference,
                made,
                inherited,
            )
        suspect.runs += 1
        suspect.paths.add(op.path)
        return suspect


def in_type_of(side: Kernels, value: Any) -> Any:
    rules = [rule for rule in side.rules if isinstance(rule, Retype)]
    return rules[0].adopt(value) if rules else value


def _measured(expected: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = errors(expected, got).reshape(expected.shape)
    return np.abs(widened(expected)).astype(float), np.where(np.isfinite(error), error, 0.0)
