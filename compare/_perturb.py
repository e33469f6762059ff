"""Run a program in float64, and beside it some draws with a random error at each rounding.

What is not ordinary is left out of the draws, so that it excuses nothing: catastrophic
cancellation, stalled sums, flipped decisions, overflow and underflow.
"""

import math
from collections.abc import Sequence
from functools import cache, cached_property, partial, reduce
from operator import or_
from typing import Any

import numpy as np

from compare import _primitives as primitives
from compare._backend import Backend
from compare._conditioning import Measured, catastrophe, sum_of_powers
from compare._difference import eps, is_float, norm, resolution, widened
from compare._host import is_key, to_host
from compare._kernels import Kernels
from compare._noisy import (
    BULK,
    History,
    Noisy,
    Past,
    carries_chaos,
    follows_gradient,
    has_recovered,
    is_forward,
    mean_size,
    relative_noise,
    vanishes,
)
from compare._stepwise import Walk
from jaxops.program import PRODUCTS, Op, scan_layout

_LOUDNESS = 0.75  # in units of eps, where one real rounding has a standard deviation of 0.21
_DRIFT = 0.15  # the part of an accumulator's error that has the same sign in every iteration
_STALL = 4  # an addend of fewer ULPs than this is mangled, not rounded
_SIGN_MARGIN = 16
_POOL = 1 << 18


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
        if (
            is_forward(op)
            and relative_noise(outputs[: scan_layout(op.params)[1]]) > history.eps**0.25
        ):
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
        if not output.is_quiet:
            moved += output.deviations()
        if op.name in ("div", "mul") and follows_gradient(op, history):
            moved += self._unit_noise(op, exact) * _hidden_doubt(inputs, size, moved)
        if op.name in primitives.SUMS or (
            op.name in primitives.AMPLIFIERS and not _centres(op, inputs)
        ):
            measured = Measured(size, mean_size(moved))
            floats = [value for value in inputs if is_float(value.exact.dtype)]
            growth = catastrophe(
                op, measured, lambda: [x.measured() for x in floats], powers, history.eps
            )
            if growth is not None:
                moved /= growth
            elif not history.past and vanishes(op, measured, floats, history.eps):
                history |= History(past=Past.VANISHED)
            elif Past.VANISHED in history.past and has_recovered(measured, floats, history.eps):
                history = History(history.eps, history.past & ~Past.VANISHED)
            if carries_chaos(op, measured, floats, history.eps):
                history |= History(past=Past.CHAOTIC)
        return self._shaken(output._replace(history=history), moved)

    def _shaken(self, value: Noisy, moved: np.ndarray) -> Noisy:
        """`value` with these deviations, whose memory it takes over."""
        exact = to_host(value.exact)
        rows = np.add(moved, exact, out=moved).astype(exact.dtype, copy=False)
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


def _hidden_doubt(inputs: list[Noisy], size: np.ndarray, moved: np.ndarray) -> Any:
    """The noise that cancels in a quotient such as Adam's `g / |g|`, until the sign of `g` flips.

    A few draws would miss most such flips, so the operands' relative noise is kept instead.
    """
    if any(value.is_quiet for value in inputs):
        return 0
    first, second = (error / size for size, error in (value.measured() for value in inputs))
    doubt = np.nan_to_num(np.minimum(2 * np.minimum(first, second), 1))
    return np.where(np.isfinite(size) & (doubt * size > 4 * mean_size(moved)), doubt * size, 0)


def _coarsest(dtypes: Sequence[Any], traced: Any) -> Any:
    """The coarsest type in which a side holds a value of the traced type."""
    if not is_float(traced):
        return traced
    narrow = max((traced if dtype is None else dtype for dtype in dtypes), key=eps)
    has_no_complex_form = np.dtype(traced).kind == "c" and eps(narrow) > eps(np.float32)
    return np.dtype(np.float32) if has_no_complex_form else narrow


def _is_kink(op: Op, history: History) -> bool:
    """Whether `op` compares many elements, and does not decide the course of the program."""
    if op.name == "sign" and follows_gradient(op, history):  # an optimizer takes small leaves too
        return True
    in_while = any(outer.name == "while" for outer in op.ancestors)
    return op.name in primitives.KINKS and op.out_types[0].size >= BULK and not in_while


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).uniform(-math.sqrt(3), math.sqrt(3), _POOL)
