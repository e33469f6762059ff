"""Estimate how far ordinary rounding can move each element of a program's outputs.

The program runs in float64, once as it is and several times with random errors the size of each
op's rounding. What is not ordinary is left out of those draws, so that it excuses nothing:
catastrophic cancellation, stalled sums, flipped decisions, overflow and underflow.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from compare import _primitives as primitives
from compare._backend import Backend
from compare._conditioning import lost_digits
from compare._difference import eps, is_float, norm, resolution
from compare._host import is_key, to_host
from compare._kernels import Kernels
from compare._stepwise import Notes, Walk
from jaxops.program import Op, Program

DRAWS = 16
_LOUDNESS = 0.75  # in units of eps, where one real rounding has a standard deviation of 0.21
_DRIFT = 0.15  # the part of an accumulator's error that has the same sign in every iteration
_STALL = 4  # an addend of fewer ULPs than this is mangled, not rounded
_MEMORY = 1 << 28  # bytes for the draws of one walk
_POOL = 1 << 18


@dataclasses.dataclass
class Spread:
    """What the draws so far say about one output."""

    exact: np.ndarray
    envelope: np.ndarray
    """The furthest that each element has moved, flat."""
    loudest: float = 0.0
    """The largest norm of one draw's movement."""
    ceiling: float = math.inf
    """The norm past which an error is not ordinary, however it arose."""
    kinked: bool = False
    """Whether rare draws may move much further than the rest."""


class Noise:
    """The spread of each output, refined on demand."""

    def __init__(self, program: Program, dtypes: Sequence[Any], inputs: Sequence[Any]) -> None:
        """`dtypes` are those that the sides compute in: None for the program's own."""
        self.program, self.dtypes, self.inputs = program, dtypes, inputs
        self.spreads: list[Spread] = []
        self.count = 0

    def refine(self) -> None:
        """Add draws: few at first, which is enough to see a gross difference."""
        affordable = max(2, _MEMORY // (8 * _live_elements(self.program)))
        self.draw(min(max(2 * self.count, 2), affordable, DRAWS - self.count))

    def draw(self, count: int) -> None:
        walk = _Perturb(self.dtypes, count, seed=self.count)
        outputs = walk.walk(self.program, self.inputs, "estimating rounding")
        self.count += count
        for index, value in enumerate(outputs):
            exact = to_host(value.exact)
            if index == len(self.spreads):
                self.spreads.append(Spread(exact, np.zeros(exact.size)))
            spread = self.spreads[index]
            spread.kinked = value.history.kinked
            if not is_float(exact.dtype):
                continue
            if not value.history.unbounded:
                spread.ceiling = 2 * math.sqrt(value.history.eps) * norm(exact)
            for moved in np.abs(value.deviations()):
                np.maximum(spread.envelope, moved.ravel(), out=spread.envelope)
                spread.loudest = max(spread.loudest, norm(moved))


@dataclasses.dataclass(frozen=True, eq=False)
class _History(Notes):
    eps: float = 0.0
    """Of the coarsest type that the value has passed through."""
    unbounded: bool = False
    """Whether it may rightly be all noise: it comes from a sum near zero, or is differentiated."""
    kinked: bool = False

    def __or__(self, other: "_History") -> "_History":
        coarsest = max(self.eps, other.eps)
        return _History(coarsest, self.unbounded or other.unbounded, self.kinked or other.kinked)


class _Noisy(NamedTuple):
    exact: Any
    draws: tuple[Any, ...] = ()
    history: _History = _History()

    @property
    def is_quiet(self) -> bool:
        return all(draw is self.exact for draw in self.draws)

    def deviations(self) -> np.ndarray:
        """A row for each draw, with 0 where either value is not finite."""
        exact = to_host(self.exact)
        if self.is_quiet:
            return np.zeros((1, *exact.shape))
        with np.errstate(all="ignore"):
            moved = np.array([to_host(draw) for draw in self.draws]) - exact
        return moved if np.isfinite(moved).all() else np.where(np.isfinite(moved), moved, 0)

    def measured(self) -> tuple[np.ndarray, np.ndarray]:
        return np.abs(to_host(self.exact)), np.abs(self.deviations()).mean(0)


class _Perturb(Walk):
    def __init__(self, dtypes: Sequence[Any], count: int, seed: int) -> None:
        self.dtypes, self.count = dtypes, count
        self.kernels = Kernels(Backend("cpu:0", dtype="float64"))
        self.random = np.random.default_rng(seed)
        self.signs = np.resize([1.0, -1.0], count)

    def lift(self, array: Any) -> _Noisy:
        """Inputs are exact, unless a side has to round them to its own type."""
        narrow = self._type(array.dtype)
        if eps(narrow) <= eps(array.dtype):
            return _Noisy(array)
        exact = to_host(array)
        with np.errstate(all="ignore"):
            error = exact.astype(narrow).astype(exact.dtype) - exact
            error = np.where(np.abs(error) <= eps(narrow) * np.abs(exact), error, 0)
        return _Noisy(
            array, tuple(exact + 2 * sign * error for sign in self.signs), _History(eps(narrow))
        )

    def carry(self, value: _Noisy) -> _Noisy:
        wide = self.kernels.rules[0].adopt
        exact = wide(value.exact)
        draws = (exact,) * self.count if value.is_quiet else tuple(map(wide, value.draws))
        return value._replace(exact=exact, draws=draws)

    def after_scan(self, outputs: list[_Noisy]) -> list[_Noisy]:
        history = reduce(or_, (value.history for value in outputs))
        return [value._replace(history=history) for value in outputs]

    def decide(self, op: Op, predicate: Any) -> Any:
        return predicate.exact if isinstance(predicate, _Noisy) else predicate

    def step(self, op: Op, inputs: list[_Noisy]) -> list[_Noisy]:
        exact = self.kernels.run(op, [value.exact for value in inputs])
        noisy = [value for value in inputs if not value.is_quiet]
        differentiated = "jvp(" in op.scope
        jumps = [primitives.is_discontinuous(op, aval) for aval in op.out_types]
        # A kink such as ReLU's is a jump in the derivative, and some element is always near it.
        free = differentiated and any(jumps) and exact[0].size >= 16 and not _in_while(op)
        history = reduce(or_, (x.history for x in noisy), _History(0, differentiated, free))
        draws = []
        if noisy and (free or not all(jumps)) and not op.eqn.effects:
            rows = zip(
                *(value.draws or [value.exact] * self.count for value in inputs), strict=True
            )
            draws = [self.kernels.run(op, row) for row in rows]
        outputs = []
        for index, (value, aval) in enumerate(zip(exact, op.out_types, strict=True)):
            held = is_key(value) or (jumps[index] and not free)
            output = _Noisy(value, () if held else tuple(draw[index] for draw in draws), history)
            rounds = is_float(aval.dtype) and value.size and self._rounds(op, aval.dtype)
            outputs.append(self._rounded(op, inputs, output, aval.dtype) if rounds else output)
        return outputs

    def _type(self, traced: Any) -> Any:
        """The coarsest type in which a side holds a value of this type."""
        if not is_float(traced):
            return traced
        half_complex = np.dtype(traced).kind == "c"  # there is none, so sides keep complex64
        types = [traced if dtype is None else dtype for dtype in self.dtypes]
        return (
            np.dtype(np.complex64)
            if half_complex and max(map(eps, types)) > 1e-9
            else max(types, key=eps)
        )

    def _rounds(self, op: Op, traced: Any) -> bool:
        if op.name == "convert_element_type" and is_float(source := op.in_types[0].dtype):
            return eps(self._type(traced)) > eps(self._type(source))
        return primitives.roundings(op) > 0

    def _rounded(self, op: Op, inputs: list[_Noisy], output: _Noisy, traced: Any) -> _Noisy:
        """Add the op's own rounding, and take out any growth that is not ordinary."""
        dtype, exact = self._type(traced), to_host(output.exact)
        unit = eps(dtype)
        if op.name == "reduce_precision":
            unit = max(unit, 2.0 ** -op.params["mantissa_bits"])
        coarsest, size = max(output.history.eps, unit), np.abs(exact)
        with np.errstate(all="ignore"):
            own = self._rounding(op, inputs, size, dtype, unit)
            moved = output.deviations() + own * self._unit_noise(op, exact)
            unbounded = False
            if op.name in primitives.AMPLIFIERS or op.name in primitives.SUMS:
                error, limit = np.abs(moved).mean(0), math.sqrt(coarsest)
                if (error > limit * size).any():
                    operands = [value.measured() for value in inputs if is_float(value.exact.dtype)]
                    growth = lost_digits(op, (size, error), operands, limit)
                    if growth is not None:
                        moved = moved / growth
                    else:
                        unbounded = _vanishes(op, size, error, limit)
            draws = tuple(np.asarray(exact + row, exact.dtype) for row in moved)
        return _Noisy(output.exact, draws, output.history | _History(unit, unbounded))

    def _rounding(
        self, op: Op, inputs: list[_Noisy], size: np.ndarray, dtype: Any, unit: float
    ) -> np.ndarray:
        """The size of the error that the op itself makes in each element."""
        if op.name in primitives.CASTS and not any(is_float(t.dtype) for t in op.in_types):
            size = np.where(size.astype(dtype) == size, 0, size)  # most integers convert exactly
        elif op.name in primitives.SUMS:
            squares = [_squared(value.exact) for value in inputs]
            size = np.hypot(size, np.sqrt(np.abs(to_host(self.kernels.run(op, squares)[0]))))
        elif primitives.is_opaque(op):
            size = size + (size > 0) * norm(size) / math.sqrt(size.size)
        elif op.name in primitives.ADDITIONS and op.iteration:
            addend = np.minimum(*(np.abs(to_host(value.exact)) for value in inputs))
            size = np.where(addend < _STALL * unit * size, np.minimum(size, addend), size)
        size = np.where(np.isfinite(size), size, 0)
        # Half-precision ops work in float32 inside, and round once more at the end.
        relative = max(unit, min(unit, eps(np.float32)) * primitives.roundings(op))
        floor = min(resolution(dtype), unit * size.max())
        return _LOUDNESS * (relative * size + floor * (size > 0))

    def _unit_noise(self, op: Op, like: np.ndarray) -> np.ndarray:
        shape, pool = (self.count, *like.shape), _pool()
        start, size = self.random.integers(_POOL // 2), math.prod(shape)
        noise = pool[start : start + size]
        if noise.size < size:
            noise = np.resize(pool[start // 2 :], size)
        noise = noise.reshape(shape)
        if like.dtype.kind == "c":
            return noise + 1j * self._unit_noise(op, like.real)
        if op.name in primitives.ADDITIONS and op.iteration:
            return noise + _DRIFT * self.signs.reshape(-1, *[1] * like.ndim)
        return noise


def _vanishes(op: Op, size: np.ndarray, error: np.ndarray, limit: float) -> bool:
    """Whether the result is near zero because its terms cancel, as they may."""
    if op.name in primitives.SUMS:
        return norm(error) > limit * norm(size)
    return bool((error * 1e-4 > size).any())


def _in_while(op: Op) -> bool:
    return any(outer.name == "while" for outer in op.ancestors)


def _squared(value: Any) -> Any:
    if not is_float(value.dtype):
        return value
    array = to_host(value)
    return np.square(np.abs(array), dtype=float).astype(
        np.result_type((array.dtype.kind == "c" and complex) or float), copy=False
    )


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).uniform(-math.sqrt(3), math.sqrt(3), _POOL)


def _live_elements(program: Program) -> int:
    """A guess at the most elements that are alive at once: all of them in a gradient."""
    sizes = [
        (math.prod(getattr(aval, "shape", ())), "jvp(" in op.scope)
        for op in program.ops()
        for aval in op.out_types
    ]
    kept = sum(size for size, differentiated in sizes if differentiated) // 4
    return max([1, kept, *(8 * size for size, _ in sizes)])
