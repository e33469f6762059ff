"""The Euclidean norm of many arrays, safe from overflow and underflow.

The squares of a float32 array span twice the exponents that float32 has. So the elements are first
multiplied by a power of two, `scale`: a huge one, 1 or a tiny one, whichever keeps the sum of
squares in range. This is Blue's algorithm, with one choice for all elements.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.ops import _sharding
from jaxops.ops._sharding import Axes

Arrays = Sequence[jax.Array]
Pair = tuple[jax.Array, jax.Array]

_LARGEST_STACKED = 2**12  # elements; past this, the copy costs more than it saves
_LARGEST_BUNDLED = 2**16
_STACK = 32  # arrays
_BUNDLE = 16


def scaled_norm(leaves: Arrays, axes: Axes) -> Pair:
    """`(root, scale)`, where the norm is `root / scale` and `root` is finite if the leaves are.

    `axes` are those of the enclosing `shard_map` to sum over.
    """
    parts = [part for leaf in leaves for part in _real_parts(leaf)] or [jnp.zeros((), "float32")]
    varying = _sharding.varying_axes(*parts)
    split = tuple(axis for axis in axes if axis in varying or not _sharding.is_tracked(axis))
    return _scaled_norm(parts, split)


def _real_parts(leaf: jax.Array) -> Arrays:
    return (leaf.real, leaf.imag) if jnp.issubdtype(leaf.dtype, jnp.complexfloating) else (leaf,)


def _accumulator(parts: Arrays) -> type[np.floating]:
    return np.float64 if any(part.dtype == np.float64 for part in parts) else np.float32


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scaled_norm(parts: Arrays, axes: Axes) -> Pair:
    specs = [_sharding.spec_of(part) for part in parts]
    mesh = _sharding.mesh_of(parts)
    named = set(jax.tree.leaves(specs))
    if explicit := tuple(axis for axis in mesh.explicit_axes if axis in named):
        # Left to itself, the compiler would reduce each leaf over the devices on its own.
        return jax.shard_map(
            lambda *shards: _scaled_norm(shards, axes + explicit),
            mesh=mesh,
            in_specs=tuple(jax.P(*spec) for spec in specs),
            out_specs=jax.P(),
            axis_names=set(explicit),
        )(*parts)
    total, scale = lax.platform_dependent(
        parts,
        cpu=partial(_try_scales_in_turn, axes=axes),
        default=partial(_try_all_scales, axes=axes),
    )
    if axes:  # shards may have chosen differently, so each offers its sum at all three scales
        ratios = _scales(total.dtype) / scale
        total, scale = _choose(*lax.psum(total * ratios * ratios, axes))
    return jnp.sqrt(total), scale


@_scaled_norm.defjvp
def _scaled_norm_jvp(axes: Axes, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
    [parts], [changes] = primals, tangents
    root, scale = _scaled_norm(parts, axes)
    smooth = (root > 0) & jnp.isfinite(root)
    divisor = jnp.where(smooth, root, 1)
    slopes = [
        _slope(part, change, smooth, scale, divisor)
        if jnp.issubdtype(part.dtype, jnp.floating)
        else jnp.zeros_like(root)
        for part, change in zip(parts, changes, strict=True)
    ]
    slope = lax.psum(_count_once(slopes, parts, axes), axes)
    return (root, scale), (slope * scale, jnp.zeros_like(scale))


@jax.jit
def _slope(x: jax.Array, dx: jax.Array, smooth: Any, scale: Any, root: Any) -> jax.Array:
    direction = jnp.where(smooth, x.astype(root.dtype) * scale, 0) / root
    return jnp.sum(direction * dx.astype(root.dtype))


def _try_all_scales(parts: Arrays, axes: Axes) -> Pair:
    """Three sums in one pass. Accelerators wait on memory, not arithmetic, and dislike branches."""
    dtype = _accumulator(parts)
    # The barrier keeps XLA from rewriting `(x * scale) ** 2` as `x**2 * scale**2`.
    huge, _, tiny = lax.optimization_barrier(_scales(dtype))
    terms = [_squares([part], (huge, None, tiny), dtype) for part in parts]
    return _choose(*(_count_once(column, parts, axes) for column in zip(*terms, strict=True)))


def _try_scales_in_turn(parts: Arrays, axes: Axes) -> Pair:
    """A second pass only if the first left the range: on a CPU, each sum is a pass of its own.

    This is a loop because `vmap` turns a `cond` into running both branches.
    """
    dtype = _accumulator(parts)
    partitioned = _sharding.is_partitioned(*parts)
    bundles = [[part] for part in parts] if partitioned else _bundled(parts)

    def attempt(scale: Any) -> tuple[Any, Any, Any]:
        """The sum, the scale that it was taken at, and the scale that it should be taken at."""
        # Or XLA would widen each array once for all its uses, and keep that copy in memory.
        pinned, _ = lax.optimization_barrier((bundles, scale))
        terms = [_squares(bundle, [scale], dtype)[0] for bundle in pinned]
        total = _count_once(terms, [bundle[0] for bundle in bundles], axes)
        scale = jnp.ones_like(total) if scale is None else scale
        return total, scale, jnp.where(scale == 1, _better_scale(total), scale)

    # XLA's fastest kernel is for unscaled squares, so the first attempt has its own code, unless
    # that would put a second all-reduce in the program.
    start = (dtype(0), dtype(0), dtype(1)) if partitioned else attempt(None)
    total, scale, _ = lax.while_loop(
        lambda state: state[1] != state[2],
        lambda state: attempt(state[2]),
        _sharding.vary_like(start, *parts),
    )
    return total, scale


def _bundled(parts: Arrays) -> list[Arrays]:
    """Small arrays of one type that share a sum, since compiling one for each takes far longer."""
    groups = defaultdict(list)
    for part in parts:
        groups[jax.typeof(part)].append(part)
    bundles: list[Arrays] = []
    for kind, group in groups.items():
        if len(group) < _STACK or kind.size > _LARGEST_BUNDLED:
            bundles += _chunks(group, 1)
        elif kind.size > _LARGEST_STACKED:
            bundles += _chunks(group, _BUNDLE)
        else:
            bundles += [[jnp.stack(chunk)] for chunk in _chunks(group, _STACK)]
    return bundles


def _chunks(arrays: Arrays, size: int) -> list[Arrays]:
    return [arrays[start : start + size] for start in range(0, len(arrays), size)]


def _scales(dtype: Any) -> np.ndarray:
    """Far enough apart to cover the range of `dtype`, with room to sum 2**36 elements."""
    power = np.finfo(dtype).maxexp * 11 // 16
    return np.array([2.0**power, 1, 2.0**-power], dtype)


def _better_scale(total: jax.Array) -> jax.Array:
    """The scale that suits elements whose plain squares add up to `total`."""
    huge, one, tiny = _scales(total.dtype)
    underflowed = total < 2.0 ** -(np.finfo(total.dtype).maxexp // 2)
    return jnp.where(underflowed, huge, jnp.where(jnp.isinf(total), tiny, one))


def _choose(magnified: jax.Array, plain: jax.Array, shrunk: jax.Array) -> Pair:
    scale = _better_scale(plain)
    return jnp.where(scale > 1, magnified, jnp.where(scale < 1, shrunk, plain)), scale


@partial(jax.jit, static_argnums=2)  # traced once for each shape, not for each leaf
def _squares(bundle: Arrays, scales: Sequence[Any], dtype: Any) -> Arrays:
    """The sum of squares of arrays of one shape, at each scale. None stands for 1."""
    arrays = [x.astype(dtype) for x in bundle]

    def total(scale: Any) -> jax.Array:
        first, *rest = (jnp.square(x if scale is None else x * scale) for x in arrays)
        return jnp.sum(sum(rest, first))

    return [total(scale) for scale in scales]


def _count_once(terms: Arrays, parts: Arrays, axes: Axes) -> jax.Array:
    """This shard's share of the sum of `terms`. A replicated part counts on the first shard."""
    tracked = [axis for axis in axes if _sharding.is_tracked(axis)]
    groups = defaultdict(list)
    for term, part in zip(terms, parts, strict=True):
        groups[tuple(a for a in tracked if a not in _sharding.varying_axes(part))].append(term)
    # Stacked, since a chain of a thousand additions drifts and is slow to compile.
    sums = {replicated: jnp.sum(jnp.stack(group)) for replicated, group in groups.items()}
    shares = [
        jnp.where(lax.axis_index(replicated) == 0, total, 0) if replicated else total
        for replicated, total in sums.items()
    ]
    return sum(shares[1:], shares[0])
