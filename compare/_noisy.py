"""A value with its noisy draws, and what its past says about whether that noise is ordinary."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from compare import _primitives as primitives
from compare._conditioning import Measured
from compare._difference import eps, is_float, norm
from compare._host import to_host
from compare._stepwise import Notes
from jaxops.program import PRODUCTS, Op

BULK = 16
_VANISHING = 4  # the growth of relative error that shows a sum to cancel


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
        return Measured(np.abs(to_host(self.exact)), mean_size(self.deviations()))


def mean_size(rows: np.ndarray) -> np.ndarray:
    """The mean magnitude over draws, without a second copy of them all."""
    total = np.abs(rows[0])
    for row in rows[1:]:
        total += np.abs(row)
    total /= len(rows)
    return total


def is_forward(op: Op) -> bool:
    """Whether `op` is in the forward pass of a derivative."""
    return "jvp(" in op.scope and "transpose(" not in op.scope


def follows_gradient(op: Op, history: History) -> bool:
    """Whether `op` is part of an optimizer."""
    return Past.DIFFERENTIATED in history.past and "jvp(" not in op.scope


def vanishes(op: Op, result: Measured, inputs: list[Noisy], unit: float) -> bool:
    """Whether the result is near zero because its terms cancel, and not noisy because they are."""
    if op.name in primitives.SUMS:
        error, size = norm(result.error), norm(result.size)
        if error <= math.sqrt(unit) * size:
            return False
        inherited = max(relative_noise([value]) for value in inputs)
        return inherited < 2 * math.sqrt(unit) and error > _VANISHING * inherited * size
    if not np.any(result.is_zero(unit) & (result.error > 0)):
        return False
    return relative_noise(inputs) < 2 * math.sqrt(unit)


def has_recovered(result: Measured, inputs: list[Noisy], unit: float) -> bool:
    """Whether a sum that vanished no longer accounts for the noise, as in `x` less its mean."""
    others = [value for value in inputs if Past.VANISHED not in value.history.past]
    if norm(result.error) < 2 * relative_noise(others) * norm(result.size):
        return True
    spoiled = np.count_nonzero(result.error > math.sqrt(unit) * result.size)
    return bool(32 * spoiled < np.count_nonzero(result.size))


def carries_chaos(op: Op, result: Measured, inputs: list[Noisy], unit: float) -> bool:
    """Whether an op gets values with a quarter of their digits left, as in an unrolled loop.

    Chaos passes through that range on its way up. A sum that vanishes leaps over it, except
    in half precision, where only a layer's product is a sure sign.
    """
    is_layer = op.name in PRODUCTS and result.size.size >= BULK
    if not (is_forward(op) and (is_layer or unit <= eps(np.float32))):
        return False
    limit = unit**0.25
    return (
        norm(result.error) > limit * norm(result.size)
        and limit < relative_noise(inputs) < 8 * limit
    )


def relative_noise(values: Sequence[Noisy]) -> float:
    """The relative noise of some values together, in norm."""
    noisy = [x.measured() for x in values if not x.is_quiet and is_float(x.exact.dtype)]
    size = math.hypot(*(norm(each.size) for each in noisy))
    return size and math.hypot(*(norm(each.error) for each in noisy)) / size
