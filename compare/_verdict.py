"""Judge the outputs of two runs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compare._difference import (
    Difference,
    Tolerance,
    coarser,
    errors,
    measure,
    widened,
)
from compare._host import replicas
from compare._tolerance import Work, plain
from jaxops.report import listed


@dataclasses.dataclass(frozen=True)
class Leaf:
    """How one output differs between the sides."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    """The coarser of the two."""
    difference: Difference | None
    """None if the shapes differ."""
    replica: int = 0
    """Which device's copy is the worst, for an output that several devices hold."""
    settled: bool = True
    """False if it may differ by rounding alone, and others decided the verdict before its turn."""

    @property
    def agrees(self) -> bool:
        return self.difference is not None and not self.difference.outside

    @property
    def differs(self) -> bool:
        return self.settled and not self.agrees

    @property
    def excess(self) -> float:
        if not self.settled:
            return 1.0
        return self.difference.excess if self.difference else math.inf


@dataclasses.dataclass
class Output:
    """One output of both sides, with the tolerance that it has been given so far."""

    path: str
    references: list[np.ndarray]
    candidates: list[np.ndarray]
    """One array for each replica."""
    tolerance: Tolerance
    leaf: Leaf = dataclasses.field(init=False)
    pair: tuple[np.ndarray, np.ndarray] = dataclasses.field(init=False)
    """The two arrays that are furthest apart. Only an output that differs keeps its arrays."""

    def __post_init__(self) -> None:
        self.has_nans = bool(np.isnan(widened(self.references[0]).max(initial=0)))
        self.judge(self.tolerance)

    def judge(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        first, other = self.references[0], self.candidates[0]
        pairs = [(0, first, other)]
        pairs += [(n, first, copy) for n, copy in enumerate(self.candidates) if n]
        pairs += [(n, copy, other) for n, copy in enumerate(self.references) if n]
        dtype = str(coarser(first.dtype, other.dtype))
        leaves = [
            Leaf(
                self.path,
                a.shape,
                dtype,
                measure(a, b, tolerance) if a.shape == b.shape else None,
                n,
            )
            for n, a, b in pairs
        ]
        worst = max(range(len(pairs)), key=lambda index: leaves[index].excess)
        self.leaf, self.pair = leaves[worst], pairs[worst][1:]
        if self.leaf.agrees:
            self._release()

    def unsettle(self) -> None:
        self.leaf = dataclasses.replace(self.leaf, settled=False)
        self._release()

    def _release(self) -> None:
        self.references, self.candidates, self.tolerance = [], [], Tolerance()
        self.pair = np.empty(0), np.empty(0)

    def outside(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The flat positions of the elements that disagree, their errors and their tolerances."""
        a, b = (array.reshape(-1) for array in self.pair)
        error, allowed = errors(a, b), self.tolerance.at(widened(a), coarser(a.dtype, b.dtype))
        where = np.flatnonzero(error > allowed)
        return where, error[where], allowed[where]


def paired(
    paths: Sequence[str],
    references: Sequence[Any],
    candidates: Sequence[Any],
    tolerance: Tolerance | None,
    works: Sequence[Work],
) -> list[Output]:
    """Judge each output by `tolerance`, or else by one that needs no further run."""
    outputs = []
    for path, *sides, work in zip(paths, references, candidates, works, strict=True):
        first, second = map(replicas, sides)
        dtype = coarser(first[0].dtype, second[0].dtype)
        outputs.append(Output(path, first, second, tolerance or plain(first[0], dtype, work)))
    return outputs


def worst_of(outputs: Sequence[Output]) -> int:
    """The position of the output that is furthest outside its tolerance."""
    return max(range(len(outputs)), key=lambda index: outputs[index].leaf.excess)


def remarks(outputs: Sequence[Output]) -> list[str]:
    """What a reader should know about outputs that agree."""
    paths = [output.path for output in outputs if output.leaf.agrees and output.has_nans]
    return [f"Both sides have NaNs at the same places in {listed(paths, 3)}."] if paths else []
