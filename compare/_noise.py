"""Estimate how far ordinary rounding can move each element of a program's outputs."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from compare._difference import is_float, norm
from compare._host import to_host
from compare._noisy import Past
from compare._perturb import Perturb
from jaxops.program import Program

DRAWS = 16
_MEMORY = 1 << 28  # bytes for the draws of one walk
FIRST_BATCH, LATER_BATCH = 1 << 23, 1 << 25  # elements of output for one walk


@dataclasses.dataclass
class Spread:
    """What the draws so far say about one output."""

    exact: np.ndarray
    envelope: np.ndarray
    """The furthest that each element has moved, flat."""
    loudest: float = 0.0
    """The largest norm of one draw's movement."""
    ceiling: float = math.inf
    """The norm past which an error is not ordinary, however it arose: half of the digits."""
    cap: float = math.inf
    """The same for one element: a fair part of the largest."""
    eps: float = 0.0
    """Of the coarsest type on the way."""
    kinked: bool = False
    """Whether rare draws may move much further than the rest."""


@dataclasses.dataclass
class Noise:
    """The spread of some outputs, refined on demand."""

    whole: Program
    dtypes: Sequence[Any]
    """The types that the sides compute in: None for the program's own."""
    inputs: Sequence[Any]

    def __post_init__(self) -> None:
        self._start(self.whole, range(len(self.whole.jaxpr.out_avals)))
        self._is_large = sum(aval.size for aval in self.whole.jaxpr.out_avals) > FIRST_BATCH

    def _start(self, program: Program, outputs: Sequence[int]) -> None:
        self.program, self._outputs, self.count = program, outputs, 0
        self.spreads: dict[int, Spread] = {}

    def focus(self, outputs: Collection[int]) -> None:
        """Draw for these outputs from now on. A large program leaves out the work for the rest."""
        if self._is_large and not self.spreads.keys() >= set(outputs):
            self._start(self.whole.only(outputs), sorted(outputs))

    def exact(self, output: int) -> np.ndarray:
        """An output of the program in float64."""
        self.focus([output])
        if not self.spreads:
            self._draw(1)
        return self.spreads[output].exact

    def refine(self) -> None:
        """Add draws: few at first, which is enough to see a gross difference."""
        affordable = max(2, _MEMORY // (8 * self._live_elements()))
        self._draw(min(max(2 * self.count, 2), affordable, DRAWS - self.count))

    def _draw(self, count: int) -> None:
        walk = Perturb(self.dtypes, count, seed=self.count)
        outputs = walk.walk(self.program, self.inputs, "estimating rounding")
        self.count += count
        for index, value in zip(self._outputs, outputs, strict=True):
            exact = to_host(value.exact)
            if index not in self.spreads:
                self.spreads[index] = Spread(exact, np.zeros(exact.size))
            spread = self.spreads[index]
            spread.eps, spread.kinked = value.history.eps, Past.KINKED in value.history.past
            if not is_float(exact.dtype):
                continue
            if not value.history.past or Past.CHAOTIC in value.history.past:
                spread.ceiling = 2 * math.sqrt(value.history.eps) * norm(exact)
                spread.cap = np.abs(exact).max(initial=0, where=np.isfinite(exact)) / 6
            for moved in np.abs(value.deviations()):
                np.maximum(spread.envelope, moved.ravel(), out=spread.envelope)
                spread.loudest = max(spread.loudest, norm(moved))

    def _live_elements(self) -> int:
        """A guess at the most elements that are alive at once: a good part, in a gradient."""
        sizes = [
            (math.prod(getattr(aval, "shape", ())), "jvp(" in op.scope)
            for op in self.program.ops()
            for aval in op.out_types
        ]
        saved = sum(size for size, differentiated in sizes if differentiated) // 8
        return max([1, saved, *(8 * size for size, _ in sizes)])
