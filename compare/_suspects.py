"""Collect the ops that might explain a difference, by line and by class."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from compare import _primitives as primitives
from compare._causes import Excess, Kind, kind_of
from compare._conditioning import Measured, catastrophe, sum_of_powers
from compare._difference import (
    Difference,
    Tolerance,
    coarser,
    eps,
    errors,
    is_float,
    measure,
    norm,
    typical,
    widened,
)
from compare._host import to_host
from compare._kernels import Kernels
from jaxops.program import Op

_PATCH_BYTES = 1 << 27


class Sighting(NamedTuple):
    """One output of one run of an op, with its relative errors in norm."""

    op: Op
    made: float
    inherited: float


class Origin(NamedTuple):
    """The op that made most of a value's error."""

    seen: Sighting
    difference: Difference
    narrows: bool
    """Whether it casts to a coarser type than any that the value had before."""


@dataclasses.dataclass
class Suspect:
    """The ops of one primitive on one line that show one class of difference."""

    kind: Kind
    worst: Sighting
    difference: Difference
    runs: int = 0
    is_exposed: bool = False
    """Whether a later op blows its ordinary rounding up."""
    remark: str = ""
    paths: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    patches: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)
    """The other side's outputs by path and iteration, for ops that only expose an older error."""


class Suspects(dict[tuple[str, str, Kind], Suspect]):
    def __init__(self, base: Kernels, other: Kernels) -> None:
        self.base, self.other = base, other
        self._patch_bytes = 0

    def examine_made(
        self, seen: Sighting, inputs: Sequence[Any], expected: np.ndarray, got: np.ndarray
    ) -> Difference:
        """Class the error that an op makes on identical inputs."""
        op, unit = seen.op, eps(coarser(expected.dtype, got.dtype))
        rtol = 2 * max(unit, min(unit, eps(np.float32)) * 2 * primitives.roundings(op))
        mixes = op.name in primitives.SUMS or primitives.is_opaque(op)
        difference = measure(
            expected, got, Tolerance(rtol * typical(expected) if mixes else 0.0, rtol)
        )
        if op.name == "mul" and op.iteration and (decay := _rounds_to_one(inputs, got.dtype)):
            suspect = self.note(Kind.LOSSY_CAST, seen, difference)
            suspect.is_exposed = True
            suspect.remark = f" The factor {decay:.7g} rounds to 1 in {got.dtype}."
            return difference
        if difference.outside:
            excess = Excess(op, list(map(to_host, inputs)), got.dtype, difference, seen.made)
            kind = kind_of(excess, self.base, self.other)
        elif op.name in primitives.CASTS and not any(is_float(t.dtype) for t in op.in_types):
            kind = Kind.LOSSY_CAST
        elif op.name in primitives.ADDITIONS and _absorbs(inputs, seen.made * norm(expected)):
            kind = Kind.STALL
        else:
            kind = Kind.FAULT if self.other.overrides(op) else Kind.AMPLIFIED
        self.note(kind, seen, difference)
        return difference

    def examine_growth(
        self,
        seen: Sighting,
        inputs: Sequence[Any],
        outputs: list[Any],
        expected: np.ndarray,
        got: np.ndarray,
    ) -> None:
        """Note an op that is right, but turns ordinary rounding in its inputs into far more."""
        op, flips = seen.op, primitives.is_discontinuous(seen.op, got)
        if not (flips or op.name in primitives.AMPLIFIERS or op.name in primitives.SUMS):
            return
        floats = [pair for pair in inputs if is_float(pair.base.dtype)]
        unit = max([eps(got.dtype), *(pair.drift.eps for pair in floats)])
        if not floats or any(pair.error > 2 * unit ** (2 / 3) for pair in floats):
            return
        if op.name == "select_and_scatter_add" and seen.inherited <= 2 * floats[0].error:
            return  # it chose alike, and only passes on the error of the values that it scatters
        if not flips:
            growth = catastrophe(
                op,
                _measured(expected, got),
                lambda: [_measured(to_host(pair.base), to_host(pair.other)) for pair in floats],
                partial(sum_of_powers, self.base, op, [pair.base for pair in inputs]),
                unit / 64,  # real errors are smaller than drawn ones, and a suspect costs little
            )
            if growth is None:
                return
        is_periodic = op.name in ("sin", "cos", "tan")
        kind = Kind.FLIP if flips else Kind.AMPLIFIED if is_periodic else Kind.CANCELLATION
        origin = max(floats, key=lambda pair: pair.error).drift.origin
        if origin and (origin.narrows or is_periodic):  # the remedy belongs there, and not here
            cause = Kind.LOSSY_CAST if origin.narrows else Kind.AMPLIFIED
            self.note(cause, origin.seen, origin.difference).is_exposed = True
        suspect = self.note(
            kind, seen, measure(expected, got, Tolerance(unit * typical(expected), unit))
        )
        if self._patch_bytes < _PATCH_BYTES or not suspect.patches:
            self._patch_bytes += got.nbytes + 1024
            suspect.patches[op.path, op.iteration] = outputs

    def note(self, kind: Kind, seen: Sighting, difference: Difference) -> Suspect:
        op = seen.op
        suspect = self.setdefault((op.source, op.name, kind), Suspect(kind, seen, difference))
        # A later iteration has to be clearly worse, since the first is the most telling.
        if difference.excess > 2 * suspect.difference.excess:
            suspect.worst, suspect.difference = seen, difference
        suspect.runs += 1
        suspect.paths.add(op.path)
        return suspect


def _rounds_to_one(inputs: Sequence[Any], dtype: np.dtype) -> float | None:
    scalars = (to_host(x) for x in inputs if not x.shape and dtype.kind != "c")
    return next((float(x) for x in scalars if x != 1 and x.astype(dtype) == 1), None)


def _absorbs(inputs: Sequence[Any], error: float) -> bool:
    """Whether an addition's error, in norm, is a fair part of its smaller operand."""
    return 64 * error > norm(np.minimum(*(np.abs(widened(to_host(x))) for x in inputs)))


def _measured(expected: np.ndarray, got: np.ndarray) -> Measured:
    error = errors(expected, got).reshape(expected.shape)
    return Measured(np.abs(widened(expected)), np.where(np.isfinite(error), error, 0))
