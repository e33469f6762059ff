"""The largest or smallest entries along an axis."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops.ops import _sharding
from jaxops.ops._arguments import as_array, check_real, normalize_axis, static_flag, static_integer
from jaxops.ops._bits import ordinals

_LARGEST_BLOCK = 32  # XLA's CPU backend splits a longer reduction, and stores what enters it
_SMALLEST_BLOCK = 8


def top_k(
    x: ArrayLike, k: int, axis: int = -1, largest: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Find the `k` largest or smallest entries of `x` along an axis.

    Ties go to the lowest index, -0 equals +0, and NaN is larger than every number.

    Args:
      x: An array of floats, integers or booleans.
      k: How many entries to take, from 0 to the length of the axis. It cannot be traced.
      axis: The axis to search along.
      largest: Whether to take the largest entries or the smallest.

    Returns:
      The values, most extreme first, and their int32 indices. Both have `k` entries along `axis`.

    >>> values, indices = top_k(jnp.array([1.0, 3.0, jnp.nan, 3.0]), 3)
    >>> values.tolist(), indices.tolist()
    ([nan, 3.0, 3.0], [2, 1, 3])
    """
    k, axis = static_integer(k, "k"), static_integer(axis, "axis")
    return _top_k(as_array(x, "x"), k, axis, static_flag(largest, "largest"))


def top_k_indices(x: ArrayLike, k: int, axis: int = -1, largest: bool = True) -> jax.Array:
    """Find where the `k` largest or smallest entries of `x` are. The arguments are `top_k`'s.

    Returns:
      The indices that `top_k` returns.

    >>> top_k_indices(jnp.array([[4, 1], [2, 3]]), 1, axis=0, largest=False).tolist()
    [[1, 0]]
    """
    return top_k(x, k, axis, largest)[1]


def top_k_values(x: ArrayLike, indices: ArrayLike, axis: int = -1) -> jax.Array:
    """Gather the entries of `x` at `indices` along an axis.

    Args:
      x: Any array.
      indices: Integers, with the shape of `x` on every other axis. Negative ones count from the
        end. One that is out of range gives NaN, or an integer type's most extreme value.
      axis: The axis that `indices` point along.

    Returns:
      An array with the shape of `indices` and the dtype of `x`.

    >>> scores, labels = jnp.array([0.1, 0.7, 0.2]), jnp.array([10, 20, 30])
    >>> top_k_values(labels, top_k_indices(scores, 2)).tolist()
    [20, 30]
    """
    return _values(as_array(x, "x"), as_array(indices, "indices"), static_integer(axis, "axis"))


@partial(jax.jit, static_argnums=2)
def _values(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    axis = normalize_axis(axis, x)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"`indices` must hold integers, not {indices.dtype}.")
    if indices.ndim != x.ndim or any(
        indices.shape[other] not in (1, x.shape[other]) for other in range(x.ndim) if other != axis
    ):
        raise ValueError(
            f"`indices` has shape {indices.shape}, but must match `x`, {x.shape}, on every axis "
            f"except {axis}."
        )
    gather = partial(jnp.take_along_axis, axis=axis)
    return _sharding.automatically(gather, x, indices, out_specs=_whole_along(x, axis))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _top_k(x: jax.Array, k: int, axis: int, largest: bool) -> tuple[jax.Array, jax.Array]:
    x = jnp.asarray(x)
    check_real(x, "x")
    axis = normalize_axis(axis, x)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(
            f"`k` must lie between 0 and {x.shape[axis]}, the length of axis {axis}, but is {k}."
        )

    def search(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = jnp.moveaxis(x, axis, -1)
        indices = _search_rows(lax.stop_gradient(rows), k, largest)
        return jnp.moveaxis(_take(rows, indices), -1, axis), jnp.moveaxis(indices, -1, axis)

    return _sharding.automatically(search, x, out_specs=_whole_along(x, axis))


def _whole_along(x: jax.Array, axis: int) -> jax.P:
    return jax.P(*(None if i == axis else name for i, name in enumerate(_sharding.spec_of(x))))


def _search_rows(x: jax.Array, k: int, largest: bool) -> jax.Array:
    """The best `k` entries of a long row lie in the `k` blocks whose best entries are best."""
    *batch, length = x.shape
    if k == 0 or x.size == 0:
        return jnp.zeros((*batch, k), jnp.int32)
    block = min(_LARGEST_BLOCK, 2 ** round(math.log2(length / k) / 2))
    if block < _SMALLEST_BLOCK:
        return _select(_keys(x, largest), k)
    whole = length - length % block
    maxima = _keys(x[..., :whole], largest).reshape(*batch, -1, block).max(-1)

    # In their order in the row, for the sake of ties. The ragged end is always a candidate.
    starts = lax.sort(_select(maxima, k), is_stable=False) * block
    candidates = starts[..., None] + lax.broadcasted_iota(jnp.int32, (*batch, k, block), x.ndim)
    rest = whole + lax.broadcasted_iota(jnp.int32, (*batch, length - whole), x.ndim - 1)
    candidates = jnp.concatenate([candidates.reshape(*batch, -1), rest], -1)
    keys = _keys(_take(x, candidates), largest)
    cutoff = keys[..., : k * block].reshape(*batch, k, block).max(-1).min(-1, keepdims=True)

    # Levelling what cannot win spares the selection most of its swaps. The very lowest key would
    # serve too, but as a float it is a NaN, which would mislead whoever is hunting for one.
    level = jnp.minimum(cutoff - 1, keys.dtype.type(jnp.iinfo(keys.dtype).min // 8 * 7))
    return _take(candidates, _select(jnp.where(keys < cutoff, level, keys), k))


def _keys(x: jax.Array, largest: bool) -> jax.Array:
    """Signed integers whose largest mark the entries that are wanted."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        keys = ordinals(x)
    elif x.dtype.kind == "i":
        keys = x
    elif x.dtype.itemsize < 4:
        keys = x.astype(jnp.int32)
    else:
        signed = np.dtype(f"int{8 * x.dtype.itemsize}")
        keys = lax.bitcast_convert_type(x, signed) ^ signed.type(np.iinfo(signed).min)
    return keys if largest else ~keys


def _select(keys: jax.Array, k: int) -> jax.Array:
    """The indices of the `k` largest keys in each row, ties going to the lowest."""

    def plainly(keys: jax.Array) -> jax.Array:
        return lax.top_k(keys, k)[1]

    def as_floats(keys: jax.Array) -> jax.Array:
        # The CPU sorts the whole row unless it is float32, which it ranks by sign and magnitude.
        keys = keys.astype(jnp.int32)
        bits = jnp.where(keys < 0, keys ^ np.iinfo(np.int32).max, keys)
        rows = bits if bits.ndim <= 2 else bits.reshape(-1, bits.shape[-1])
        indices = plainly(lax.bitcast_convert_type(rows, jnp.float32))
        # XLA no longer recognises a top-k once it has merged a later slice into it.
        return lax.optimization_barrier(indices).reshape(*keys.shape[:-1], k)

    if keys.dtype.itemsize > 4:
        return plainly(keys)
    return lax.platform_dependent(keys, cpu=as_floats, default=plainly)


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(
        rows, indices, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )
