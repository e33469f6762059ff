"""Read floats as integers, since some backends compare subnormal floats as zero and some do not."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def ordinals(x: jax.Array) -> jax.Array:
    """Signed integers in the order of the floats `x`. Both zeros are 0, and every NaN is last."""
    if x.dtype.itemsize == 1:  # some 8-bit types have no infinity, or put NaN in place of -0
        x = x.astype(jnp.float32)
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    infinity = np.array(np.inf, x.dtype).view(integer)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), integer)
    magnitude = bits & np.iinfo(integer).max
    signed = jnp.where(bits < 0, -magnitude, magnitude)
    return jnp.where(magnitude > infinity, infinity + 1, signed)
