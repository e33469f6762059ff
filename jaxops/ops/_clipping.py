"""Clip a pytree by its global norm."""

from collections.abc import Hashable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.ops._arguments import check_choice, check_limit
from jaxops.ops._norm import Axes, scaled_norm

Tree = TypeVar("Tree")
Nonfinite = Literal["propagate", "zero"]
AxisName = Hashable | tuple[Hashable, ...] | None


class Outcome(NamedTuple):
    """What clipping found."""

    norm: jax.Array
    clipped: jax.Array
    finite: jax.Array


def global_norm(tree: Any, *, axis_name: AxisName = None) -> jax.Array:
    """The Euclidean norm of all the elements of a pytree.

    Squares are summed in float32, or in float64 if any leaf is that wide, and rescaled where they
    would overflow or underflow. The derivative at zero is zero.

    Args:
      tree: Any pytree of arrays.
      axis_name: Under `jax.shard_map`, the mesh axis or axes that the leaves are split over. A leaf
        that is replicated over one of them counts once. `()` gives each shard's own norm.

    Returns:
      A float32 or float64 scalar.

    >>> float(global_norm({"w": jnp.float16([300, 400]), "b": None}))
    500.0
    """
    _check_leaves(tree, "tree")
    return _global_norm(tree, _as_axes(axis_name))


def clip_by_global_norm(
    tree: Tree,
    threshold: ArrayLike,
    global_norm: ArrayLike | None = None,
    *,
    nonfinite: Nonfinite = "propagate",
    axis_name: AxisName = None,
) -> tuple[Tree, jax.Array]:
    """Scale a pytree by `min(1, threshold / norm)`, where `norm` is its global norm.

    Args:
      tree: Any pytree of floating-point or complex arrays.
      threshold: The largest norm to let through, from 0 to infinity. A negative one is refused,
        or, when it is traced and so cannot be, makes every leaf NaN.
      global_norm: The norm to clip by, if you know it. None or 0, traced or not, means compute it.
      nonfinite: What every leaf becomes when any holds a NaN or an infinity: NaN with
        `"propagate"`, zero with `"zero"`.
      axis_name: Under `jax.shard_map`, the mesh axis or axes that the leaves are split over. A leaf
        that is replicated over one of them counts once. `()` clips each shard alone.

    Returns:
      The clipped tree, with the dtypes and shardings of `tree`, and the norm before clipping.
      If that is at most `threshold`, the leaves come back bit for bit.

    >>> clipped, norm = clip_by_global_norm({"w": jnp.float16([300, 400])}, 5.0)
    >>> clipped["w"].tolist(), float(norm)
    ([3.0, 4.0], 500.0)
    """
    check_limit(threshold, "threshold")
    check_nonfinite(nonfinite)
    if global_norm is not None:
        check_limit(global_norm, "global_norm", allow_nan=True)
    clipped, outcome = clip(tree, "tree", threshold, global_norm, nonfinite, axis_name)
    return clipped, outcome.norm


def check_nonfinite(nonfinite: str) -> None:
    check_choice(nonfinite, "nonfinite", ("propagate", "zero"))


def clip(
    tree: Tree,
    name: str,
    threshold: ArrayLike,
    known_norm: ArrayLike | None,
    nonfinite: Nonfinite,
    axis_name: AxisName,
) -> tuple[Tree, Outcome]:
    """Clip a tree that errors call `name`. The other arguments have been checked."""
    _check_leaves(tree, name)
    return _clip(tree, threshold, known_norm, name, nonfinite, _as_axes(axis_name))


def _check_leaves(tree: Any, name: str) -> None:
    def is_numeric(leaf: Any) -> bool:
        return hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)

    if not all(map(is_numeric, jax.tree.leaves(tree))):
        path, leaf = next(p for p in jax.tree.leaves_with_path(tree) if not is_numeric(p[1]))
        raise TypeError(
            f"`{name}{jax.tree_util.keystr(path)}` is a {type(leaf).__name__}, not an array. "
            "Replace it with None, as `equinox.filter(tree, equinox.is_inexact_array)` does."
        )


def _as_axes(axis_name: AxisName) -> Axes | None:
    if axis_name is None:
        return None
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


@partial(jax.jit, static_argnums=1)
def _global_norm(tree: Any, axes: Axes | None) -> jax.Array:
    root, unit = scaled_norm(jax.tree.leaves(tree), axes or ())
    return root * unit


@partial(jax.jit, static_argnums=(3, 4, 5))
def _clip(tree: Any, threshold: Any, known: Any, name: str, nonfinite: str, axes: Any) -> Any:
    norm = _global_norm(tree, axes)
    finite = jnp.isfinite(norm)
    if known is not None:
        norm = jnp.where(known == 0, norm, known)
    keep = finite & (norm <= threshold)
    ratio = threshold / jnp.where(keep, 1, norm)
    fill = np.nan if nonfinite == "propagate" else 0

    def scale(x: jax.Array) -> jax.Array:
        return jnp.where(keep, x, jnp.where(finite, x * ratio, fill).astype(x.dtype))

    return jax.tree.map(scale, tree), Outcome(norm, finite & ~keep, finite)
