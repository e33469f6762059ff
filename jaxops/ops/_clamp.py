"""Limit each element to a range."""

import enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.ops._arguments import as_array, check_real
from jaxops.ops._sharding import broadcast_like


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
    x = as_array(x, "x")
    low = None if min is None else as_array(min, "min")
    high = None if max is None else as_array(max, "max")
    if _is_huge(low) or _is_huge(high):
        low, high = _fitted(x, low, high)
    return _clamp(x, low, high, propagate_nan is PropagateNan.ALL)


def _is_huge(bound: Any) -> bool:
    return type(bound) is int and not -(2**31) <= bound < 2**31


def _fitted(x: Any, *bounds: Any) -> list[Any]:
    """The bounds, with Python integers that `jax.jit` would refuse in the type of the result."""
    others = [bound for bound in bounds if bound is not None and not _is_huge(bound)]
    dtype = _result_type(*map(jnp.asarray, (x, *others, 0)))

    def fit(bound: int) -> Any:
        if not jnp.issubdtype(dtype, jnp.integer):
            return float(bound)
        return dtype.type(min(max(bound, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max))

    return [fit(bound) if _is_huge(bound) else bound for bound in bounds]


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

    def replace(x: jax.Array, mask: jax.Array, bound: jax.Array) -> jax.Array:
        # A selection, since `maximum` would halve the gradient at the ends of the range. The bound
        # is broadcast before it is cast, so that its gradient is summed in its own type.
        return jnp.where(mask, conform(broadcast_like(bound, mask)), broadcast_like(x, mask))

    if low is None and not keep_nan and jnp.issubdtype(dtype, jnp.floating):
        low = jnp.asarray(-jnp.inf)
    x = conform(x)
    if low is not None:
        edge = conform(low)
        x = replace(x, (x < edge) | jnp.isnan(edge) if keep_nan else ~(x >= edge), low)
    if high is not None:
        edge = conform(high)
        x = replace(x, (x > edge) | jnp.isnan(edge), high)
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
    if array.dtype == dtype:
        return array.astype(dtype)  # no longer weakly typed
    if jnp.issubdtype(array.dtype, jnp.integer) and jnp.issubdtype(dtype, jnp.integer):
        source, target = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
        ends = np.array([max(source.min, target.min), min(source.max, target.max)], array.dtype)
        array = jnp.clip(array, *ends)
    elif jnp.issubdtype(dtype, jnp.floating) and np.isnan(np.float32(np.inf).astype(dtype)):
        largest = float(jnp.finfo(dtype).max)  # some 8-bit types overflow to NaN
        array = jnp.clip(array.astype(jnp.float32), -largest, largest)
    return array.astype(dtype)
