"""Measure how far two arrays are apart, on the host and in cache-sized pieces."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

_PIECE = 1 << 16
_ROW = 1 << 12
_SAMPLE = 1 << 10
_FILL = 1e3  # the least magnitude of what a mask fills in


@dataclasses.dataclass(frozen=True)
class Difference:
    """How two arrays differ, at the element that is furthest outside its tolerance."""

    index: tuple[int, ...]
    reference: Any
    candidate: Any
    absolute: float
    """Infinite where just one side is NaN or infinite."""
    relative: float
    ulps: float
    """In units of the last place of the coarser type."""
    tolerance: float
    outside: int
    """How many elements are outside their tolerance."""

    @property
    def excess(self) -> float:
        """The error as a multiple of the tolerance."""
        return _ratio(self.absolute, self.tolerance)

    def swapped(self) -> "Difference":
        return dataclasses.replace(self, reference=self.candidate, candidate=self.reference)

    def __str__(self) -> str:
        place = f" at {list(self.index)}" if self.index else ""
        values = f"{self.candidate:.9g} against the reference's {self.reference:.9g}{place}"
        if not math.isfinite(self.absolute) or isinstance(self.reference, int):
            return values
        return (
            f"{values} (absolute error {self.absolute:.3g}, relative {self.relative:.3g}, "
            f"{self.ulps:.3g} ULPs)"
        )


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |reference| + ulps`, or else by its `noise`."""

    atol: float = 0.0
    rtol: float = 0.0
    ulps: float = 0.0
    noise: np.ndarray | None = None

    def at(self, reference: np.ndarray, dtype: np.dtype, where: Any = slice(None)) -> np.ndarray:
        """The tolerance of the flat elements `where`, whose reference values are given."""
        if not is_float(dtype):
            return np.full(reference.shape, self.atol)
        size = np.abs(reference)
        size[~np.isfinite(size)] = 0
        allowed = self.atol + self.rtol * size
        if self.ulps:
            allowed = allowed + self.ulps * spacing(size, dtype)
        return allowed if self.noise is None else np.maximum(allowed, self.noise[where])


@cache
def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@cache
def eps(dtype: Any) -> float:
    """The gap between 1 and the next number; 0 for types that do not round."""
    return float(jnp.finfo(dtype).eps) if is_float(dtype) else 0.0


@cache
def resolution(dtype: Any) -> float:
    """The least gap that every backend keeps: all but float16 may flush subnormals to zero."""
    info = jnp.finfo(dtype)
    return float(info.smallest_subnormal if info.nexp < 8 else info.tiny)


def coarser(first: np.dtype, second: np.dtype) -> np.dtype:
    return max(first, second, key=eps)


def spacing(size: Any, dtype: np.dtype) -> Any:
    """The gap between neighbouring numbers of `dtype` at this magnitude."""
    _, exponent = np.frexp(np.maximum(size, float(jnp.finfo(dtype).tiny), dtype=np.float64))
    return np.ldexp(eps(dtype), exponent - 1)


def widened(array: np.ndarray) -> np.ndarray:
    """In a type in which NumPy's arithmetic is fast and holds every value."""
    if not is_float(array.dtype):
        return array if array.dtype.kind in "iu" else array.astype(np.int8)
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def errors(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """`|candidate - reference|`: 0 for equal infinities or two NaNs, infinite for one alone."""
    a, b = widened(np.atleast_1d(reference)), widened(np.atleast_1d(candidate))
    if not (is_float(a.dtype) or is_float(b.dtype)):
        return np.maximum(np.abs(a.astype(float) - b), a != b)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(b - a)
    if np.isnan(error.max(initial=0)):
        error[np.isnan(error)] = np.inf
        error[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return error


def norm(array: np.ndarray) -> float:
    """The Euclidean norm of the finite elements, safe from overflow and underflow."""
    flat = widened(array).ravel()
    flat = flat if flat.dtype.kind == "f" else np.abs(flat).astype(float)
    if (quick := _quick_norm(flat)) is not None:
        return quick
    finite = flat[np.isfinite(flat)].astype(float)
    peak = float(np.abs(finite).max(initial=0))
    return peak and peak * math.sqrt(np.square(finite / peak).sum())


def _quick_norm(flat: np.ndarray) -> float | None:
    """None unless the squares are real and within range."""
    if flat.dtype.kind == "f":
        # In rows, because BLAS gives a long one to threads that then fight XLA's.
        cut = flat.size - flat.size % _ROW
        rows, rest = flat[:cut].reshape(-1, _ROW), flat[cut:]
        with np.errstate(all="ignore"):
            square = float(rest @ rest) + (cut and float(np.vecdot(rows, rows).sum()))
        if 1e-30 < square < math.inf:
            return math.sqrt(square)
    return None if flat.any() else 0.0


def typical(array: np.ndarray, like: np.ndarray | None = None) -> float:
    """The median magnitude of `array` where `like`, by default itself, is not masked.

    A mask fills many elements with one huge value, which says nothing about the size of the rest.
    """
    flat, values = array.reshape(-1), (array if like is None else like).reshape(-1)
    sample = _sample(values)
    middle = _median(sample)
    if middle >= _FILL and 4 * np.count_nonzero(abs(sample - middle) < middle / 64) > sample.size:
        sample = _sample(flat[np.abs(widened(values)) < middle / 2])
    elif like is not None:
        sample = _sample(flat)
    return _median(sample)


def _sample(flat: np.ndarray) -> np.ndarray:
    """Some of the magnitudes that are finite and not zero, in order."""
    sample = np.abs(widened(flat[:: flat.size // _SAMPLE | 1]))
    return np.sort(sample[np.isfinite(sample) & (sample > 0)])


def _median(sample: np.ndarray) -> float:
    return float(sample[(sample.size - 1) // 2]) if sample.size else 0.0


def identical(reference: np.ndarray, candidate: np.ndarray) -> bool:
    if reference is candidate or reference.dtype != candidate.dtype:
        return reference is candidate
    bits = f"u{min(reference.dtype.itemsize, 8)}"
    a, b = reference.ravel().view(bits), candidate.ravel().view(bits)
    return all((x == y).all() for _, x, y in _pieces(a, b))


def relative_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    """`|candidate - reference| / |reference|` in the Euclidean norm."""
    if identical(reference, candidate):
        return 0.0
    distance = size = 0.0
    with np.errstate(all="ignore"):
        for _, a, b in _pieces(reference, candidate):
            step = _quick_norm(widened(b) - widened(a)) if is_float(a.dtype) else None
            if step is None:
                error = errors(a, b)
                step = math.inf if error.max() == math.inf else norm(error)
            distance, size = math.hypot(distance, step), math.hypot(size, norm(a))
    return distance / size if size else distance if distance == math.inf else float(distance > 0)


def measure(reference: np.ndarray, candidate: np.ndarray, tolerance: Tolerance) -> Difference:
    """Compare two arrays of one shape."""
    dtype = coarser(reference.dtype, candidate.dtype)
    if not reference.size:
        return Difference((), 0, 0, 0.0, 0.0, 0.0, 0.0, 0)
    worst, outside = (0.0, 0.0, 0, 0.0), 0
    for where, a, b in () if identical(reference, candidate) else _pieces(reference, candidate):
        error, allowed = errors(a, b), tolerance.at(widened(a), dtype, where)
        with np.errstate(over="ignore"):
            excess = error / np.maximum(allowed, np.finfo(allowed.dtype).smallest_subnormal)
        at = int(excess.argmax())
        if excess[at] == math.inf:
            at = int(np.where(excess == math.inf, error, 0).argmax())
        outside += int(np.count_nonzero(error > allowed))
        found = float(excess[at]), float(error[at]), where.start + at, float(allowed[at])
        worst = max(worst, found, key=lambda each: each[:2])
    _, absolute, position, allowed_there = worst
    index = tuple(int(i) for i in np.unravel_index(position, reference.shape))
    expected, got = (widened(np.asarray(side[index])).item() for side in (reference, candidate))
    size = abs(expected) if np.isfinite(expected) else 0.0
    ulps = absolute / float(spacing(size, dtype)) if is_float(dtype) else absolute
    relative = _ratio(absolute, size)
    return Difference(index, expected, got, absolute, relative, ulps, allowed_there, outside)


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _pieces(
    reference: np.ndarray, candidate: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    a, b = reference.reshape(-1), candidate.reshape(-1)
    for start in range(0, a.size, _PIECE):
        where = slice(start, start + _PIECE)
        yield where, a[where], b[where]
