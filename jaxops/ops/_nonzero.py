"""Where an array is not zero."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops.ops import _sharding
from jaxops.ops._arguments import as_array, static_integer
from jaxops.ops._bits import ordinals

_WORD = 32
_FEW = 256  # elements: up to here, packing them costs more than it saves


def nonzero(x: ArrayLike, size: int | None = None) -> tuple[jax.Array, jax.Array]:
    """Find the elements of `x` that are not zero, in NumPy's order. NaN is not zero.

    Args:
      x: Any array.
      size: How many indices to return, which `jax.jit` and `jax.vmap` need to be told. A longer
        list is cut. A shorter one is padded with `x.shape`, which is out of range on every axis.

    Returns:
      The indices, `[x.ndim, size]`, and the number of non-zero elements, even if that is more
      than `size`.

    >>> x = jnp.array([[0, 7, 0], [5, 0, 0]])
    >>> indices, count = nonzero(x)
    >>> indices.tolist(), int(count)
    ([[0, 1], [1, 0]], 2)
    >>> nonzero(x, size=3)[0].tolist()
    [[0, 1, 2], [1, 0, 3]]
    """
    array = as_array(x, "x")
    if size is not None:
        return _nonzero(array, static_integer(size, "size"))
    try:
        size = int(_nonzero(array, 0)[1])
    except jax.errors.ConcretizationTypeError:
        raise ValueError(
            "`nonzero` needs `size` when `x` is traced, as it is under `jax.jit` or `jax.vmap`. "
            "Pass the most indices that you expect; the count that it returns tells how many are "
            "real."
        ) from None
    # Sizes are rounded up to three binary digits, so that similar counts share one compilation.
    step = 1 << max(size.bit_length() - 3, 0)
    indices, count = _nonzero(array, size + -size % step)
    return lax.slice_in_dim(indices, 0, size, axis=1), count


@partial(jax.jit, static_argnums=1)
def _nonzero(x: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    x = jnp.asarray(x)
    if size < 0:
        raise ValueError(f"`size` must be zero or positive, not {size}.")
    if x.size > jnp.iinfo(jnp.result_type(int)).max:
        raise ValueError(
            f"`x` has {x.size} elements, too many for int32 indices. "
            "Call `nonzero` under `jax.enable_x64(True)`."
        )
    return _sharding.automatically(partial(_find, size=size), x, out_specs=jax.P())


def _find(x: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    flags = _is_nonzero(x).ravel()
    flat, count = (_compact if x.size <= _FEW else _compact_by_words)(flags, size)
    if x.ndim == 0:
        return jnp.zeros((0, size), int), count
    if x.ndim > 1 and size > _FEW:
        flat = lax.platform_dependent(flat, cpu=_materialize, default=lambda flat: flat)
    real = jnp.arange(size) < count
    pairs = zip(_unravel(flat[:size], x.shape), x.shape, strict=True)
    return jnp.stack([jnp.where(real, index, length) for index, length in pairs]), count


def _is_nonzero(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        # Fused with these, the test of the bits is compiled into a float comparison again.
        real, imag = lax.optimization_barrier((x.real, x.imag))
        return _is_nonzero(real) | _is_nonzero(imag)
    return ordinals(x) != 0 if jnp.issubdtype(x.dtype, jnp.floating) else x != x.dtype.type(0)


def _compact(flags: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The positions of the true flags, followed by junk up to `size`, and their number."""
    # Of the flags that have n true ones before them, the last is itself true.
    positions = jnp.zeros(size, int).at[_sum_before(flags)].max(jnp.arange(len(flags)), mode="drop")
    return positions, jnp.sum(flags, dtype=int)


def _compact_by_words(flags: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The same with 32 flags to a word, so that scans and scatters have a 32nd of the work."""
    words = _pack(flags)
    counts = _count_bits(words)
    starts, occupied = _sum_before(counts), counts > 0
    slots = jnp.arange(size + -size % _WORD).reshape(-1, _WORD)

    # Each occupied word fills a run of output slots. Counting the runs' starts, which are kept as
    # one bit for each slot, tells every slot which word is its own.
    bits = occupied.astype(np.uint32) << (starts % _WORD).astype(np.uint32)
    marks = jnp.zeros(len(slots), np.uint32).at[starts // _WORD].add(bits, mode="drop")
    marks_so_far = marks[:, None] << (_WORD - 1 - _lanes())
    runs = _sum_before(_count_bits(marks))[:, None] + _count_bits(marks_so_far)
    source = _take(_compact(occupied, len(words))[0], jnp.maximum(runs - 1, 0))
    bit = _nth_set_bit(_take(words, source), slots - _take(starts, source))
    return (source * _WORD + bit).ravel(), jnp.sum(counts)


def _unravel(flat: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """`jnp.unravel_index` without its slow care for indices that are negative or too large."""
    indices = []
    for length in shape[:0:-1]:
        divisor = flat.dtype.type(max(length, 1))
        indices.append(lax.rem(flat, divisor))
        flat = lax.div(flat, divisor)
    return [flat, *reversed(indices)]


def _pack(flags: jax.Array) -> jax.Array:
    """Words with the first flag in the lowest bit."""
    rows = jnp.pad(flags, (0, -len(flags) % _WORD)).reshape(-1, _WORD)
    return jnp.sum(rows.astype(np.uint32) << _lanes(), 1, np.uint32)


def _nth_set_bit(words: jax.Array, n: jax.Array) -> jax.Array:
    """The position of each word's set bit number `n`, counted from 0, by bisection."""
    n, position = n.astype(np.uint32), jnp.zeros_like(words)
    for width in 16, 8, 4, 2, 1:
        below = lax.population_count(words & ((1 << width) - 1))
        beyond = (below <= n).astype(np.uint32)
        n, words, position = n - below * beyond, words >> width * beyond, position + width * beyond
    return position.astype(int)


def _materialize(array: jax.Array) -> jax.Array:
    """XLA's CPU backend would compute `array` again for each axis, but not through a scatter."""
    return array.at[0].add(lax.optimization_barrier(jnp.zeros((), array.dtype)))


def _lanes() -> jax.Array:
    return jnp.arange(_WORD, dtype=np.uint32)[None]


def _count_bits(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(int)


def _sum_before(values: jax.Array) -> jax.Array:
    return jnp.cumsum(values, dtype=int) - values.astype(int)


def _take(values: jax.Array, indices: jax.Array) -> jax.Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
