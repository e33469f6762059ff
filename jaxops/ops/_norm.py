"""The Euclidean norm of many arrays, safe from overflow and underflow."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[Hashable, ...]


def scaled_norm(leaves: Sequence[jax.Array], axes: Axes) -> tuple[jax.Array, jax.Array]:
    """`(root, unit)`, whose product is the norm."""
    dtype = (
        jnp.float64
        if any(leaf.dtype in ("float64", "complex128") for leaf in leaves)
        else jnp.float32
    )
    parts = [
        jnp.abs(leaf).astype(dtype) if jnp.iscomplexobj(leaf) else leaf.astype(dtype)
        for leaf in leaves
    ]
    total = sum((jnp.sum(part * part) for part in parts), jnp.zeros((), dtype))
    total = lax.psum(total, axes)
    return jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total))), jnp.ones((), dtype)
