"""Limit each element to a range."""

import enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.ops._arguments import as_array, check_real


class PropagateNan(enum.Enum):
    """What `clamp` makes of a NaN in `x`. The names are Triton's."""

    NONE = "none"
    """It becomes the lower bound. This is Triton's default."""
    ALL = "all"
    """It stays, as in `jnp.clip`."""


def clamp(
    x: ArrayLike,
    min: ArrayLike | None,
    max: ArrayLike | None,
    propagate_nan: PropagateNan = PropagateNan.ALL,
) -> jax.Array:
    """Limit each element of `x` to the range from `min` to `max`.

    Where `min > max` the result is `max`, and where a bound is NaN the result is NaN. The
    gradient goes to `x` inside the range, ends included, and to the active bound outside it.

    Args:
      x: An array of floats or integers.
      min: The lower bound: a scalar, an array that broadcasts with `x`, or None for no bound.
      max: The upper bound, likewise.
      propagate_nan: `PropagateNan.ALL` keeps a NaN in `x`. `PropagateNan.NONE`, which is the
        default of Triton's `tl.clamp`, replaces it with the lower bound.

    Returns:
      An array of the broadcast shape. A floating-point `x` keeps its dtype.

    >>> x = jnp.array([-2.0, 0.5, jnp.nan])
    >>> clamp(x, 0, 1).tolist()
    [0.0, 0.5, nan]
    >>> clamp(x, 0, 1, PropagateNan.NONE).tolist()
    [0.0, 0.5, 0.0]
    """
    if type(propagate_nan) is not PropagateNan:
        raise TypeError(
            f"`propagate_nan` must be PropagateNan.ALL or PropagateNan.NONE, not {propagate_nan!r}."
        )
    return _clamp(
        as_array(x, "x"),
        None if min is None else as_array(min, "min"),
        None if max is None else as_array(max, "max"),
        propagate_nan is PropagateNan.ALL,
    )


@partial(jax.jit, static_argnums=3)
def _clamp(x: jax.Array, low: jax.Array | None, high: jax.Array | None, keep_nan: bool) -> Any:
    x, low, high = jax.tree.map(jnp.asarray, (x, low, high))
    given = {name: a for name, a in (("x", x), ("min", low), ("max", high)) if a is not None}
    for name, array in given.items():
        check_real(array, name)
    try:
        shape = jnp.broadcast_shapes(*(array.shape for array in given.values()))
    except ValueError:
        shapes = ", ".join(f"`{name}` {array.shape}" for name, array in given.items())
        raise ValueError(f"The shapes do not broadcast together: {shapes}.") from None
    dtype = _result_type(*given.values())

    def conform(array: jax.Array) -> jax.Array:
        return jnp.expand_dims(_saturate(array, dtype), range(len(shape) - array.ndim))

    # Selections, since `maximum` would halve the gradient at the ends of the range.
    x = conform(x)
    if low is not None:
        low = conform(low)
        x = jnp.where((x < low) | jnp.isnan(low) if keep_nan else ~(x >= low), low, x)
    elif not keep_nan and jnp.issubdtype(dtype, jnp.floating):
        x = jnp.where(jnp.isnan(x), -jnp.inf, x)
    if high is not None:
        high = conform(high)
        x = jnp.where((x > high) | jnp.isnan(high), high, x)
    return x


def _result_type(x: jax.Array, *bounds: jax.Array) -> np.dtype:
    if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type:
        return x.dtype
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(x, *bounds)
    # Without 64-bit types, uint32 and int32 promote to int32, which cannot hold `x`.
    return x.dtype if dtype.kind == "i" and not np.can_cast(x.dtype, dtype) else dtype


def _saturate(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Cast without wrapping around, so that a bound of -1 or 300 leaves uint8 alone."""
    if array.dtype.kind in "iu" and dtype.kind in "iu" and not np.can_cast(array.dtype, dtype):
        source, target = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
        ends = np.array([max(source.min, target.min), min(source.max, target.max)], array.dtype)
        array = jnp.clip(array, *ends)
    return array.astype(dtype)
