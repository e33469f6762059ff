"""The ops again in plain NumPy, written to be obviously right rather than fast.

Each function has the signature of its twin in `jaxops`, whose docstring applies. Arithmetic is
in float64, rounded once to the dtype of the inputs. Arguments are not checked.

>>> values, indices = top_k([1.0, 3.0, 3.0, 2.0], 2)
>>> values.tolist(), indices.tolist()
([3.0, 3.0], [1, 2])
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops.ops import PropagateNan, _activations

__all__ = [
    "PropagateNan",
    "clamp",
    "clip_by_global_norm",
    "global_norm",
    "lstm",
    "nonzero",
    "top_k",
    "top_k_indices",
    "top_k_values",
]

Array = NDArray[Any]

_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "elu": lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(np.minimum(x, 0))),
    "leakyrelu": lambda x, alpha: np.where(x >= 0, x, alpha * x),
    "thresholdedrelu": lambda x, alpha: np.where(x > alpha, x, 0),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
}


def global_norm(tree: Any, *, axis_name: Any = None) -> Array:
    """See `jaxops.global_norm`."""
    largest, relative = _norm_factors(tree, axis_name)
    return _rounded(largest * relative, _norm_type(tree))


def clip_by_global_norm(
    tree: Any,
    threshold: Any,
    global_norm: Any = None,
    *,
    nonfinite: str = "propagate",
    axis_name: Any = None,
) -> tuple[Any, Array]:
    """See `jaxops.clip_by_global_norm`."""
    largest, relative = _norm_factors(tree, axis_name)
    if global_norm is not None and global_norm != 0 and np.isfinite(largest):
        largest, relative = float(global_norm), 1.0
    norm = largest * relative

    def clip(leaf: Any) -> Array:
        x = _as_numpy(leaf)
        if x.dtype == jax.dtypes.float0:
            return x
        dtype = x.dtype if _is_inexact(x.dtype) else _default_float()
        if not np.isfinite(largest):
            return np.full(x.shape, {"propagate": np.nan, "zero": 0}[nonfinite], dtype)
        if norm <= float(threshold):
            return x.astype(dtype)
        return _rounded(_widened(x) / largest / relative * float(threshold), dtype)

    return jax.tree.map(clip, tree), _rounded(norm, _norm_type(tree))


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.ALL) -> Array:
    """See `jaxops.clamp`."""
    given = [_as_numpy(value) for value in (x, min, max) if value is not None]
    floats = [array.dtype for array in given if _is_inexact(array.dtype)]
    if not floats:
        return np.asarray(np.clip(given[0], min, max))
    result = _widened(given[0])
    if propagate_nan is PropagateNan.NONE:
        result = np.where(np.isnan(result), -np.inf, result)
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    return _rounded(np.minimum(np.maximum(result, _widened(low)), _widened(high)), floats[0])


def top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """See `jaxops.top_k`."""
    indices = top_k_indices(x, k, axis, largest)
    return top_k_values(x, indices, axis), indices


def top_k_indices(x: Any, k: int, axis: int = -1, largest: bool = True) -> Array:
    """See `jaxops.top_k_indices`."""
    x = _as_numpy(x)
    # Ranks can be negated where values cannot. `unique` puts all NaNs last, as one value.
    _, ranks = np.unique(_widened(x) if _is_inexact(x.dtype) else x, return_inverse=True)
    order = np.argsort((-ranks if largest else ranks).reshape(x.shape), axis, kind="stable")
    return np.take(order, np.arange(k), axis).astype(np.int32)


def top_k_values(x: Any, indices: Any, axis: int = -1) -> Array:
    """See `jaxops.top_k_values`."""
    x, indices = _as_numpy(x), np.asarray(indices, np.int64)
    inside = (-x.shape[axis] <= indices) & (indices < x.shape[axis])
    values = np.take_along_axis(x, np.where(inside, indices, 0), axis)
    return np.where(inside, values, _missing(x.dtype))


def nonzero(x: Any, size: int | None = None) -> tuple[Array, Array]:
    """See `jaxops.nonzero`."""
    x = _as_numpy(x)
    found = np.argwhere(x != 0)
    indices = np.full((len(found) if size is None else size, x.ndim), x.shape)
    indices[: len(found)] = found[:size]
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    return indices.T.astype(dtype), np.asarray(len(found), dtype)


def lstm(
    x: Any,
    w: Any,
    r: Any,
    wb: Any = None,
    rb: Any = None,
    hidden: Any = None,
    cell: Any = None,
    *,
    lengths: Any = None,
    peepholes: Any = None,
    direction: str = "forward",
    clip: Any = None,
    input_forget: bool = False,
    activations: Any = None,
    batch_first: bool = False,
    precision: Any = "highest",
) -> tuple[Array, Array, Array]:
    """See `jaxops.lstm`."""
    del precision
    given = [_as_numpy(a) for a in (x, w, r, wb, rb, hidden, cell, peepholes) if a is not None]
    wide = any(array.dtype == np.float64 for array in given)
    dtype = np.float64 if wide else jax.dtypes.result_type(*given, float)
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x = _widened(x).swapaxes(0, 1) if batch_first else _widened(x)
    (steps, batch, features), count, size = x.shape, len(backward), np.shape(r)[-1]

    def shaped(value: Any, *shape: int) -> Array:
        return np.zeros(shape) if value is None else _widened(value).reshape(shape)

    def state(value: Any) -> Array:
        if batch_first:
            return shaped(value, batch, count, size).swapaxes(0, 1)
        return shaped(value, count, batch, size)

    def bounded(z: Array) -> Array:
        return z if clip is None else np.clip(z, -float(clip), float(clip))

    w, r = shaped(w, count, 4, features, size), shaped(r, count, 4, size, size)
    bias, p = (
        shaped(wb, count, 4, size) + shaped(rb, count, 4, size),
        shaped(peepholes, count, 3, size),
    )
    y, h, c = np.zeros((steps, count, batch, size)), state(hidden), state(cell)
    for d, functions in enumerate(_activations.resolve(activations, count)):
        gate, candidate, output = map(_activation, functions)
        for b in range(batch):
            times = range(steps if lengths is None else int(lengths[b]))
            for t in reversed(times) if backward[d] else times:
                z_i, z_o, z_f, z_c = x[t, b] @ w[d] + h[d, b] @ r[d] + bias[d]
                i = gate(bounded(z_i + p[d, 0] * c[d, b]))
                f = 1 - i if input_forget else gate(bounded(z_f + p[d, 2] * c[d, b]))
                c[d, b] = f * c[d, b] + i * candidate(bounded(z_c))
                o = gate(bounded(z_o + p[d, 1] * c[d, b]))
                y[t, d, b] = h[d, b] = o * output(c[d, b])
    if count == 1:
        y, h, c = y[:, 0].swapaxes(0, 1) if batch_first else y[:, 0], h[0], c[0]
    elif batch_first:
        y, h, c = y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    return _rounded(y, dtype), _rounded(h, dtype), _rounded(c, dtype)


def _missing(dtype: Any) -> Array:
    """What JAX gathers at an index that is out of range."""
    if jax.dtypes.issubdtype(dtype, np.integer):
        limits = jax.dtypes.iinfo(dtype)
        return np.array(limits.min if limits.min < 0 else limits.max, dtype)
    return _rounded(np.nan, dtype)


def _activation(function: Any) -> Callable[[Array], Array]:
    if isinstance(function, _activations.Named):
        return lambda x: _ACTIVATIONS[function.name](x, *function.parameters)
    return lambda x: _widened(function(x))


def _norm_factors(tree: Any, axis_name: Any) -> tuple[float, float]:
    """The largest magnitude, and the norm as a multiple of it: neither can overflow."""
    if axis_name not in (None, ()):
        raise ValueError("`axis_name` means nothing to NumPy. Pass the whole arrays without it.")
    magnitudes = [np.abs(_widened(leaf)) for leaf in _leaves(tree)]
    largest = float(np.max([0, *(m.max(initial=0) for m in magnitudes)]))
    if largest == 0 or not np.isfinite(largest):
        return largest, 1.0
    return largest, float(np.sqrt(sum(np.sum((m / largest) ** 2) for m in magnitudes)))


def _norm_type(tree: Any) -> type:
    wide = any(leaf.dtype in (np.float64, np.complex128) for leaf in _leaves(tree))
    return np.float64 if wide else np.float32


def _leaves(tree: Any) -> list[Array]:
    return [x for x in map(_as_numpy, jax.tree.leaves(tree)) if x.dtype != jax.dtypes.float0]


def _as_numpy(value: Any) -> Array:
    """Arrays keep their dtype. Python numbers get the one that JAX would give them."""
    array = np.asarray(value)
    if any(hasattr(entry, "dtype") for entry in jax.tree.leaves(value)):
        return array
    return _rounded(array, jax.dtypes.canonicalize_dtype(array.dtype))


def _default_float() -> Any:
    return jax.dtypes.canonicalize_dtype(np.float64)


def _is_inexact(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)  # NumPy's own does not know bfloat16


def _widened(value: Any) -> Array:
    return _rounded(value, np.complex128 if np.iscomplexobj(value) else np.float64)


def _rounded(value: Any, dtype: Any) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(value).astype(dtype)
