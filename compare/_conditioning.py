"""Tell the growth of error that any computation shows from a catastrophic loss of digits."""

import math
from collections.abc import Sequence

import numpy as np

from compare._difference import norm
from compare._primitives import AMPLIFIERS
from jaxops.program import Op

# Among random operands, about one sum in `g` multiplies the relative error by `g`. A cancellation
# is systematic when far more do: growth, and the share of the elements that has to show it.
_BEYOND_CHANCE = ((16, 1 / 2), (256, 1 / 8), (16384, 1 / 256))
_ZERO = 1e-13  # of the operands: all that float64 leaves of a result that is exactly zero
_SUM_GROWTH = 1000

Measured = tuple[np.ndarray, np.ndarray]
"""The magnitudes of a value's elements, and of their errors."""


def lost_digits(
    op: Op, output: Measured, inputs: Sequence[Measured], limit: float
) -> np.ndarray | None:
    """By how much `op` multiplies each element's relative error, if catastrophically; else None.

    Only elements whose relative error ends above `limit` count, and the rest have growth 1. So do
    results that are zero in exact arithmetic, which have no digits to lose.
    """
    if not inputs or not (op.name in AMPLIFIERS or op.name == "reduce_sum"):
        return None
    size, error = output
    spoiled = error > limit * size
    if np.count_nonzero(spoiled) <= size.size * _BEYOND_CHANCE[-1][1]:
        return None
    with np.errstate(all="ignore"):
        if op.name == "reduce_sum":
            return _in_sum(op, output, inputs[0], spoiled)
        inherited = np.nan_to_num([np.broadcast_to(e / s, size.shape) for s, e in inputs]).max(0)
        operands = np.max([np.broadcast_to(s, size.shape) for s, _ in inputs], axis=0)
        counts = spoiled & (
            size > _ZERO * np.minimum(operands, 1 if op.name == "log" else math.inf)
        )
        growth = np.where(counts & (inherited > 0), error / size / inherited, 1)
    if all(np.count_nonzero(growth > g) <= share * size.size for g, share in _BEYOND_CHANCE):
        return None
    return np.where(growth > _BEYOND_CHANCE[0][0], growth, 1)


def _in_sum(op: Op, output: Measured, terms: Measured, spoiled: np.ndarray) -> np.ndarray | None:
    """Long sums often land near zero, gradients above all. It is a fault if whole terms are lost."""
    (size, error), sizes = output, terms[0][terms[0] > 0]
    if "transpose(" in op.scope or not sizes.size:
        return None
    total = np.sqrt(np.square(terms[0]).sum(op.params["axes"]))
    growth = np.where(spoiled & (size > _ZERO * total), total / size, 1)
    lost = (growth > _SUM_GROWTH) & (error > np.quantile(sizes, 0.25, method="lower") / 64)
    return np.where(lost, growth, 1) if norm(lost * error) > norm(error) / 2 else None
