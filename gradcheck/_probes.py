"""Lines through the point, along which slopes are compared."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradcheck._problem import Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Elements:
    """A probe for each of some elements of one variable. Steps are in the variable's units."""

    leaf: int
    variable: Variable
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> "Elements":
        return Elements(self.leaf, self.variable, self.indices[rows])

    def label(self, row: int) -> str:
        return self.variable.label(self.indices[row])

    @property
    def _sizes(self) -> np.ndarray:
        return np.nan_to_num(np.abs(self.variable.flat[self.indices].astype(float)), posinf=0)

    @property
    def scale(self) -> np.ndarray:
        """The distance over which the function probably changes."""
        return np.maximum(self._sizes, self.variable.typical)

    @property
    def scale_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that this distance may be."""
        return np.where(self._sizes > 0, self._sizes, np.minimum(self.scale, 1)), self.scale.clip(1)

    def moved(self, row: int, point: Sequence[Any], step: float) -> list[Any]:
        leaf = np.array(point[self.leaf])
        leaf.flat[self.indices[row]] += step
        return [*point[: self.leaf], leaf, *point[self.leaf + 1 :]]

    def dot(self, gradient: Sequence[np.ndarray]) -> np.ndarray:
        return gradient[self.leaf][self.indices].astype(float)


@dataclasses.dataclass(frozen=True, eq=False)
class Direction:
    """One probe that moves many elements. `parts` are flat, and steps are multiples of them."""

    parts: dict[int, np.ndarray]
    finest: float = 1.0
    reach: float = 2.0**-6  # with all elements moving, kinks are that much nearer

    def __len__(self) -> int:
        return 1

    def __getitem__(self, rows: Any) -> "Direction":
        return self

    @property
    def scale(self) -> np.ndarray:
        return np.full(1, self.reach)

    @property
    def scale_range(self) -> tuple[np.ndarray, np.ndarray]:
        return np.full(1, self.finest), np.ones(1)

    def moved(self, row: int, point: Sequence[Any], step: float) -> list[Any]:
        moved = list(point)
        for leaf, part in self.parts.items():
            base = np.asarray(point[leaf])
            moved[leaf] = np.multiply(part, step, dtype=base.dtype).reshape(base.shape)
            moved[leaf] += base
        return moved

    def dot(self, gradient: Sequence[np.ndarray]) -> np.ndarray:
        products = (_dot(gradient[leaf], part) for leaf, part in self.parts.items())
        return np.full(1, sum(products))

    @property
    def norm(self) -> float:
        return math.hypot(*(np.linalg.norm(part) for part in self.parts.values()))

    def spread(self, gradient: Sequence[np.ndarray]) -> float:
        """The root of the sum of the squared terms of `dot`."""
        terms = (
            np.nan_to_num(gradient[leaf] * part, copy=False) for leaf, part in self.parts.items()
        )
        return math.hypot(*map(np.linalg.norm, terms))

    def damped(self, gradient: Sequence[np.ndarray], cap: float) -> "Direction":
        """With no term of `dot` much over `cap`."""
        parts = {
            leaf: part / (1 + np.nan_to_num(np.abs(gradient[leaf] * part)) / cap)
            for leaf, part in self.parts.items()
        }
        return Direction(parts, self.finest, reach=2.0**-2)


def _dot(gradient: np.ndarray, part: np.ndarray) -> float:
    product = np.einsum("i,i", gradient, part, dtype=float)
    # An element that is not checked may have no finite gradient.
    return product if np.isfinite(product) else np.dot(gradient[part != 0], part[part != 0])


Probes = Elements | Direction
