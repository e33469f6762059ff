"""Read floats as integers. CPUs and TPUs compare subnormal floats as zero, and GPUs do not."""

import jax
import jax.numpy as jnp
from jax import lax


def sign_and_magnitude(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the sign bit is set, and the other bits, which are ordered as `abs(x)` is."""
    if x.dtype.itemsize == 1:  # some 8-bit types have no infinity, or put NaN in place of -0
        x = x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.dtype.itemsize}")
    return bits < 0, bits & bits.dtype.type(jnp.iinfo(bits.dtype).max)
