"""The ops as optax gradient transformations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops.ops import _clipping
from jaxops.ops._arguments import check_limit, static_flag

__all__ = ["ClipStats", "clip_by_global_norm"]


class ClipStats(NamedTuple):
    """The state of `clip_by_global_norm(..., stats=True)`."""

    last_norm: jax.Array
    """The norm of the latest updates before clipping, in float32."""
    clipped_count: jax.Array
    """How many steps were finite and over the limit."""
    nonfinite_count: jax.Array
    """How many steps held a NaN or an infinity."""


def clip_by_global_norm(
    max_norm: ArrayLike,
    *,
    nonfinite: _clipping.Nonfinite = "propagate",
    axis_name: _clipping.AxisName = None,
    stats: bool = False,
) -> optax.GradientTransformation:
    """Clip updates by their global norm, in place of `optax.clip_by_global_norm`.

    Args:
      max_norm: The largest norm to let through. It may be traced, or injected by
        `optax.inject_hyperparams`.
      nonfinite: What every update becomes when any holds a NaN or an infinity: NaN with
        `"propagate"`, zero with `"zero"`.
      axis_name: Under `jax.shard_map`, the mesh axis or axes that the updates are split over.
      stats: Whether to keep a `ClipStats` as the state. Otherwise the state is optax's, so
        checkpoints load in both directions.

    Returns:
      An `optax.GradientTransformation`.

    >>> optimizer = optax.chain(clip_by_global_norm(5.0, stats=True), optax.sgd(1.0))
    >>> grads = {"w": jnp.float16([300, 400])}
    >>> updates, state = optimizer.update(grads, optimizer.init(grads))
    >>> updates["w"].tolist()
    [-3.0, -4.0]
    >>> float(optax.tree.get(state, "last_norm")), int(optax.tree.get(state, "clipped_count"))
    (500.0, 1)
    """
    if callable(max_norm):
        raise TypeError(
            "`max_norm` must be a number. For a schedule, write "
            "`optax.inject_hyperparams(jaxops.transforms.clip_by_global_norm)(schedule)`."
        )
    check_limit(max_norm, "max_norm")
    _clipping.check_nonfinite(nonfinite)
    stats = static_flag(stats, "stats")

    def init(params: optax.Params) -> optax.OptState:
        del params
        if not stats:
            return optax.EmptyState()
        # Separate arrays, since one buffer cannot be donated twice.
        return ClipStats(*(jnp.zeros((), dtype) for dtype in ("float32", "int32", "int32")))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        del params
        if stats and not isinstance(state, ClipStats):
            raise TypeError(
                f"`state` must be a ClipStats when `stats=True`, not {type(state).__name__}. "
                "If it was saved without `stats`, replace it with the result of `init`."
            )
        updates, outcome = _clipping.clip(updates, "updates", max_norm, None, nonfinite, axis_name)
        return updates, _record(state, outcome) if stats else state

    return optax.GradientTransformation(init, update)


@jax.jit
def _record(stats: ClipStats, outcome: _clipping.Outcome) -> ClipStats:
    def count(total: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(total), total)

    return ClipStats(
        last_norm=outcome.norm.astype(jnp.float32),
        clipped_count=count(stats.clipped_count, outcome.clipped),
        nonfinite_count=count(stats.nonfinite_count, ~outcome.finite),
    )
