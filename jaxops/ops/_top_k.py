"""The largest or smallest entries along an axis."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops.ops._arguments import as_array, normalize_axis, static_integer


def top_k(
    x: ArrayLike, k: int, axis: int = -1, largest: bool = True
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest or smallest entries of `x` along an axis, and their indices."""
    return _top_k(as_array(x, "x"), static_integer(k, "k"), static_integer(axis, "axis"), largest)


def top_k_indices(x: ArrayLike, k: int, axis: int = -1, largest: bool = True) -> jax.Array:
    """The indices that `top_k` returns."""
    return top_k(x, k, axis, largest)[1]


def top_k_values(x: ArrayLike, indices: ArrayLike, axis: int = -1) -> jax.Array:
    """The entries of `x` at `indices` along an axis."""
    return jnp.take_along_axis(as_array(x, "x"), as_array(indices, "indices"), axis)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _top_k(x: jax.Array, k: int, axis: int, largest: bool) -> tuple[jax.Array, jax.Array]:
    axis = normalize_axis(axis, x)
    order = jnp.argsort(lax.stop_gradient(x), axis, descending=largest)
    indices = lax.slice_in_dim(order, 0, k, axis=axis).astype(jnp.int32)
    return jnp.take_along_axis(x, indices, axis), indices
