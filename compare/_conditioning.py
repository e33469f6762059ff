"""Tell the growth of error that any computation shows from a catastrophic loss of digits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from compare._difference import eps, is_float, norm, widened
from compare._host import to_host
from compare._kernels import Kernels
from compare._primitives import SUMS
from jaxops.program import PRODUCTS, Op

# Among random operands, about one sum in `g` multiplies the relative error by `g`. A cancellation
# is systematic when far more do: a growth, and the share of the elements that has to show it.
_BEYOND_CHANCE = ((16, 1 / 2), (256, 1 / 8), (16384, 1 / 256))
_SUM_GROWTH = 1000


class Measured(NamedTuple):
    """The magnitudes of a value's elements, and of their errors."""

    size: np.ndarray
    error: np.ndarray

    def is_zero(self, unit: float) -> np.ndarray:
        """Where float64 leaves only its own share of an error made in a type with this eps."""
        return self.size <= 64 * eps(np.float64) / unit * self.error


def catastrophe(
    op: Op,
    output: Measured,
    inputs: Callable[[], Sequence[Measured]],
    sum_of_powers: Callable[[float], np.ndarray],
    unit: float,
) -> np.ndarray | None:
    """By how much `op` multiplies each element's relative error, if catastrophically; else None.

    Only elements that end with fewer than half of their digits count, and the rest have growth 1.
    So do results that are zero in exact arithmetic, which have no digits to lose.
    """
    spoiled = output.error > math.sqrt(unit) * output.size
    if np.count_nonzero(spoiled) <= output.size.size * _BEYOND_CHANCE[-1][1]:
        return None
    spoiled &= ~output.is_zero(unit)
    with np.errstate(all="ignore"):
        if op.name in SUMS:
            return _in_sum(op, output, sum_of_powers, spoiled)
        inherited = np.zeros(())
        for size, error in inputs():
            inherited = np.fmax(inherited, error / size)
        growth = np.where(spoiled & (inherited > 0), output.error / output.size / inherited, 1)
    if all(np.count_nonzero(growth > g) <= share * growth.size for g, share in _BEYOND_CHANCE):
        return None
    return np.where(growth > _BEYOND_CHANCE[0][0], growth, 1)


def _in_sum(
    op: Op, output: Measured, sum_of_powers: Callable[[float], np.ndarray], spoiled: np.ndarray
) -> np.ndarray | None:
    """A sum of many terms often lands near zero, in a gradient above all.

    That is a fault only if the error swallows whole terms, or if a product leaves a real result
    with few digits, as a difference stencil does on data with a large offset.
    """
    size, error = output
    if "transpose(" in op.scope or norm(spoiled * error) <= norm(error) / 2:
        return None
    growth = np.where(spoiled, np.sqrt(sum_of_powers(2)) / size, 1)
    small_term = (sum_of_powers(-1 / 4) / sum_of_powers(0)) ** -4
    is_real = (size > 4 * error) & (op.name in PRODUCTS)
    lost = (growth > _SUM_GROWTH) & (is_real | (64 * error > small_term))
    return np.where(lost, growth, 1) if norm(lost * error) > norm(error) / 2 else None


def sum_of_powers(kernels: Kernels, op: Op, inputs: Sequence[Any], power: float) -> np.ndarray:
    """For each output of a sum or a product, the sum of `|term| ** power` over nonzero terms."""

    def raised(value: Any) -> Any:
        if not is_float(value.dtype):
            return value
        size = np.abs(widened(to_host(value))).astype(float, copy=False)
        with np.errstate(all="ignore"):
            powers = np.asarray(np.square(size) if power == 2 else np.where(size, size**power, 0))
        return powers.astype(complex) if value.dtype.kind == "c" else powers

    return np.abs(widened(to_host(kernels.run(op, list(map(raised, inputs)))[0])))
