"""Where an array is not zero."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops.ops._arguments import as_array


def nonzero(x: ArrayLike, size: int | None = None) -> tuple[jax.Array, jax.Array]:
    """The indices of the non-zero elements of `x`, and how many there are."""
    array = jnp.asarray(as_array(x, "x"))
    return jnp.stack(jnp.nonzero(array, size=size, fill_value=array.shape)), jnp.sum(array != 0)
