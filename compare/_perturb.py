"""Run a program in float64, and beside it some draws with a random error at each rounding.

What is not ordinary is left out of the draws, so that it excuses nothing: catastrophic
cancellation, stalled sums, flipped decisions, overflow and underflow.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from functools import cache, cached_property, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from compare import _primitives as primitives
from compare._backend import Backend
from compare._conditioning import Measured, catastrophe, sum_of_powers
from compare._difference import eps, is_float, norm, resolution, widened
from compare._host import is_key, to_host
from compare._kernels import Kernels
from compare._stepwise import Notes, Walk
from jaxops.program import PRODUCTS, Op, scan_layout

_LOUDNESS = 0.75  # in units of eps, where one real rounding has a standard deviation of 0.21
_DRIFT = 0.15  # the part of an accumulator's error that has the same sign in every iteration
_STALL = 4  # an addend of fewer ULPs than this is mangled, not rounded
_SIGN_MARGIN = 16
_BULK = 16
_VANISHING = 4  # the growth of relative error that shows a sum to cancel
_POOL = 1 << 18


class Past(enum.Flag):
    """What can make a value rightly far noisier than its type. Its users inherit these."""

    NOTHING = 0
    VANISHED = enum.auto()  # a sum that is near zero
    DIFFERENTIATED = enum.auto()
    KINKED = enum.auto()  # a decision that rounding may flip
    CHAOTIC = enum.auto()  # a loop that blows rounding up: after it, the others excuse nothing


@dataclasses.dataclass(frozen=True, eq=False)
class History(Notes):
    eps: float = 0.0
    """Of the coarsest type that the value has passed through."""
    past: Past = Past.NOTHING

    def __or__(self, other: "History") -> "History":
        return History(max(self.eps, other.eps), self.past | other.past)


class Noisy(NamedTuple):
    exact: Any
    draws: tuple[Any, ...] = ()
    history: History = History()

    @property
    def is_quiet(self) -> bool:
        return all(draw is self.exact for draw in self.draws)

    def deviations(self) -> np.ndarray:
        """A row for each draw, with 0 where either value is not finite."""
        exact = to_host(self.exact)
        moved = np.zeros(
            (len(self.draws) or 1, *exact.shape),
            complex if exact.dtype.kind == "c" else float,
        )
        with np.errstate(all="ignore"):
            for row, draw in enumerate(self.draws):
                np.subtract(to_host(draw), exact, out=moved[row, ...])
            return moved if np.isfinite(moved.sum()) else np.where(np.isfinite(moved), moved, 0)

    def measured(self) -> Measured:
        return Measured(np.abs(to_host(self.exact)), np.abs(self.deviations()).mean(0))


class Perturb(Walk):
    def __init__(self, dtypes: Sequence[Any], count: int, seed: int) -> None:
        self.kernels = Kernels(Backend("cpu:0", dtype="float64"))
        super().__init__(self.kernels)
        self.coarsest = cache(partial(_coarsest, dtypes))
        self.count = count
        self.random = np.random.default_rng(seed)
        self.signs = np.resize([1.0, -1.0], count)

    def lift(self, array: Any) -> Noisy:
        """Inputs are exact, unless a side has to round them to its own type."""
        narrow = self.coarsest(array.dtype)
        if eps(narrow) <= eps(array.dtype):
            return Noisy(array)
        exact = to_host(array)
        with np.errstate(all="ignore"):
            error = exact.astype(narrow).astype(exact.dtype) - exact
            error = np.where(np.abs(error) <= eps(narrow) * np.abs(exact), error, 0)
        draws = [np.asarray(exact + 2 * sign * error, exact.dtype) for sign in (1, -1)]
        return Noisy(array, tuple(draws[i % 2] for i in range(self.count)), History(eps(narrow)))

    def carry(self, value: Noisy) -> Noisy:
        exact = self.kernels.retyped(value.exact)
        draws = [exact] * self.count if value.is_quiet else map(self.kernels.retyped, value.draws)
        return Noisy(exact, tuple(draws), value.history)

    def after_scan(self, op: Op, outputs: list[Noisy]) -> list[Noisy]:
        history = reduce(or_, (value.history for value in outputs))
        is_forward = "jvp(" in op.scope and "transpose(" not in op.scope
        if is_forward and _doubt(outputs[: scan_layout(op.params)[1]]) > history.eps**0.25:
            history |= History(past=Past.CHAOTIC)
        return [value._replace(history=history) for value in outputs]

    def step(self, op: Op, inputs: list[Noisy]) -> list[Noisy]:
        exact = self.kernels.run(op, [value.exact for value in inputs])
        start = History(past=Past.DIFFERENTIATED) if "jvp(" in op.scope else History()
        history = reduce(or_, (value.history for value in inputs if not value.is_quiet), start)
        jumps = [primitives.is_discontinuous(op, aval) for aval in op.out_types]
        # A kink such as ReLU's is a jump in the derivative, and some element is always near it.
        may_flip = any(jumps) and Past.DIFFERENTIATED in history.past and _is_kink(op, history)
        if may_flip:
            history |= History(past=Past.KINKED)
        if may_flip and op.name == "sign":  # as in Lion, where no sum follows to even out a flip
            inputs = [self._shaken(x, _SIGN_MARGIN * x.deviations()) for x in inputs]
        elif op.name in primitives.DECOMPOSITIONS:  # these are exact for a slightly other matrix
            inputs = [
                self._rounded(op, [], x, self.coarsest(op.in_types[0].dtype)) if i == 0 else x
                for i, x in enumerate(inputs)
            ]
        draws = []
        is_quiet = all(value.is_quiet for value in inputs)
        if not (is_quiet or op.eqn.effects) and (may_flip or not all(jumps)):
            columns = (value.draws or [value.exact] * self.count for value in inputs)
            draws = [self.kernels.run(op, row) for row in zip(*columns, strict=True)]
        outputs = []
        for index, (value, aval) in enumerate(zip(exact, op.out_types, strict=True)):
            held = is_key(value) or (jumps[index] and not may_flip)
            output = Noisy(value, () if held else tuple(draw[index] for draw in draws), history)
            if is_float(aval.dtype) and value.size and self._rounds(op, aval.dtype):
                with np.errstate(all="ignore"):
                    if op.draws_random_numbers:
                        output = self._as_sampled(op, inputs, output, index)
                    output = self._rounded(op, inputs, output, self.coarsest(aval.dtype))
            outputs.append(output)
        return outputs

    def _as_sampled(self, op: Op, inputs: list[Noisy], output: Noisy, index: int) -> Noisy:
        """Add a sampler's real error: in a tail, as a normal's, it is far more than a rounding."""
        drawn = to_host(self._as_traced.run(op, [value.exact for value in inputs])[index])
        exact = to_host(output.exact)
        error = widened(drawn) - exact
        error = np.where(np.abs(error) <= eps(drawn.dtype) ** 0.25 * np.abs(exact), error, 0)
        return self._shaken(output, output.deviations() + np.multiply.outer(self.signs, error))

    @cached_property
    def _as_traced(self) -> Kernels:
        return Kernels(Backend("cpu:0"))

    def _rounds(self, op: Op, traced: Any) -> bool:
        if op.name == "convert_element_type" and is_float(source := op.in_types[0].dtype):
            return eps(self.coarsest(traced)) > eps(self.coarsest(source))
        return primitives.roundings(op) > 0

    def _rounded(self, op: Op, inputs: list[Noisy], output: Noisy, dtype: Any) -> Noisy:
        """Add the op's own rounding, and take out any growth that is not ordinary."""
        exact = widened(to_host(output.exact))
        unit = max(eps(dtype), 2.0 ** -op.params.get("mantissa_bits", math.inf))
        history, size = output.history | History(unit), np.abs(exact)
        powers = partial(sum_of_powers, self.kernels, op, [value.exact for value in inputs])
        moved = self._unit_noise(op, exact) * _rounding(op, inputs, size, powers, dtype, unit)
        moved += output.deviations()
        if op.name in ("div", "mul") and _follows_gradient(op, history):
            moved += self._unit_noise(op, exact) * _hidden_doubt(inputs, size, moved)
        if op.name in primitives.SUMS or (
            op.name in primitives.AMPLIFIERS and not _centres(op, inputs)
        ):
            measured = Measured(size, np.abs(moved).mean(0))
            floats = [value for value in inputs if is_float(value.exact.dtype)]
            growth = catastrophe(
                op, measured, lambda: [x.measured() for x in floats], powers, history.eps
            )
            if growth is not None:
                moved /= growth
            elif not history.past and _vanishes(op, measured, floats, history.eps):
                history |= History(past=Past.VANISHED)
            elif Past.VANISHED in history.past and _has_recovered(measured, floats, history.eps):
                history = History(history.eps, history.past & ~Past.VANISHED)
        return self._shaken(output._replace(history=history), moved)

    def _shaken(self, value: Noisy, moved: np.ndarray) -> Noisy:
        exact = to_host(value.exact)
        rows = (moved + exact).astype(exact.dtype, copy=False)
        return value._replace(draws=tuple(rows[i % len(rows), ...] for i in range(self.count)))

    def _unit_noise(self, op: Op, like: np.ndarray) -> np.ndarray:
        start, size = int(self.random.random() * _POOL / 2), self.count * like.size
        noise = _pool()[start : start + size]
        if noise.size < size:
            noise = np.resize(_pool()[start // 2 :], size)
        noise = noise.reshape(self.count, *like.shape)
        if like.dtype.kind == "c":
            return noise + 1j * self._unit_noise(op, like.real)
        if op.name in primitives.ADDITIONS and op.iteration:
            return noise + _DRIFT * self.signs.reshape(-1, *[1] * like.ndim)
        return noise


def _rounding(
    op: Op, inputs: list[Noisy], size: np.ndarray, powers: Any, dtype: Any, unit: float
) -> np.ndarray:
    """The size of the error that the op itself makes in each element."""
    if op.name in primitives.CASTS and not any(is_float(t.dtype) for t in op.in_types):
        size = np.where(size.astype(dtype) == size, 0, size)  # most integers convert exactly
    elif op.name in primitives.SUMS:
        squares = powers(2)
        if unit > eps(np.float32) and op.name not in PRODUCTS:  # these add in half precision
            count = powers(0) if op.name.startswith("scatter") else primitives.terms(op)
            # Past these bounds, which are for the terms and for their total, a sum has stalled.
            squares, size = (
                squares * np.clip(count / 9, 1, 500),
                size * np.clip(count / 9, 1, 16) ** 0.5,
            )
        size = np.sqrt(np.square(size) + squares)
    elif primitives.is_opaque(op):
        size = size + (size > 0) * norm(size) / math.sqrt(size.size)
    elif op.name in primitives.ADDITIONS and op.iteration:
        addend = np.minimum(*(np.abs(to_host(value.exact)) for value in inputs))
        size = np.where(addend < _STALL * unit * size, np.minimum(size, addend), size)
    if not math.isfinite(peak := size.max()):
        size = np.where(np.isfinite(size), size, 0)
        peak = size.max()
    # Half-precision ops work in float32 inside, and round once more at the end.
    error = _LOUDNESS * max(unit, min(unit, eps(np.float32)) * primitives.roundings(op)) * size
    return np.maximum(error, np.minimum(size, min(resolution(dtype), unit * peak)))


def _centres(op: Op, inputs: list[Noisy]) -> bool:
    """Whether `op` shifts exact data, as by its mean: the error is below the data's resolution."""
    return op.name == "sub" and inputs[0].is_quiet and inputs[0].exact.size > inputs[1].exact.size


def _follows_gradient(op: Op, history: History) -> bool:
    """Whether `op` is part of an optimizer."""
    return Past.DIFFERENTIATED in history.past and "jvp(" not in op.scope


def _hidden_doubt(inputs: list[Noisy], size: np.ndarray, moved: np.ndarray) -> Any:
    """The noise that cancels in a quotient such as Adam's `g / |g|`, until the sign of `g` flips.

    A few draws would miss most such flips, so the operands' relative noise is kept instead.
    """
    if any(value.is_quiet for value in inputs):
        return 0
    first, second = (error / size for size, error in (value.measured() for value in inputs))
    doubt = np.nan_to_num(np.minimum(2 * np.minimum(first, second), 1))
    return np.where(np.isfinite(size) & (doubt * size > 4 * np.abs(moved).mean(0)), doubt * size, 0)


def _vanishes(op: Op, result: Measured, inputs: list[Noisy], unit: float) -> bool:
    """Whether the result is near zero because its terms cancel, and not noisy because they are."""
    if op.name in primitives.SUMS:
        error, size = norm(result.error), norm(result.size)
        if error <= math.sqrt(unit) * size:
            return False
        inherited = max(_doubt([value]) for value in inputs)
        return inherited < 2 * math.sqrt(unit) and error > _VANISHING * inherited * size
    if not np.any(result.is_zero(unit) & (result.error > 0)):
        return False
    return _doubt(inputs) < 2 * math.sqrt(unit)


def _has_recovered(result: Measured, inputs: list[Noisy], unit: float) -> bool:
    """Whether a sum that vanished no longer accounts for the noise, as in `x` less its mean."""
    others = [value for value in inputs if Past.VANISHED not in value.history.past]
    if norm(result.error) < 2 * _doubt(others) * norm(result.size):
        return True
    spoiled = np.count_nonzero(result.error > math.sqrt(unit) * result.size)
    return bool(32 * spoiled < np.count_nonzero(result.size))


def _doubt(values: Sequence[Noisy]) -> float:
    """The relative noise of some values together, in norm."""
    noisy = [x.measured() for x in values if not x.is_quiet and is_float(x.exact.dtype)]
    size = math.hypot(*(norm(each.size) for each in noisy))
    return size and math.hypot(*(norm(each.error) for each in noisy)) / size


def _coarsest(dtypes: Sequence[Any], traced: Any) -> Any:
    """The coarsest type in which a side holds a value of the traced type."""
    if not is_float(traced):
        return traced
    narrow = max((traced if dtype is None else dtype for dtype in dtypes), key=eps)
    has_no_complex_form = np.dtype(traced).kind == "c" and eps(narrow) > eps(np.float32)
    return np.dtype(np.float32) if has_no_complex_form else narrow


def _is_kink(op: Op, history: History) -> bool:
    """Whether `op` compares many elements, and does not decide the course of the program."""
    if op.name == "sign" and _follows_gradient(op, history):  # an optimizer takes small leaves too
        return True
    in_while = any(outer.name == "while" for outer in op.ancestors)
    return op.name in primitives.KINKS and op.out_types[0].size >= _BULK and not in_while


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).uniform(-math.sqrt(3), math.sqrt(3), _POOL)
