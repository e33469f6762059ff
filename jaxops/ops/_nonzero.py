"""Where an array is not zero."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops.ops import _sharding
from jaxops.ops._arguments import as_array, static_integer
from jaxops.ops._bits import sign_and_magnitude

_WORD = 32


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
    if size < 0:
        raise ValueError(f"`size` must be zero or positive, not {size}.")
    if x.size > jnp.iinfo(jnp.result_type(int)).max:
        raise ValueError(
            f"`x` has {x.size} elements, too many for int32 indices. "
            "Call `nonzero` under `jax.enable_x64(True)`."
        )
    return _sharding.automatically(partial(_find, size=size), x, out_specs=jax.P())


def _find(x: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Works on words of 32 flags, so that the serial steps see a 32nd of the elements."""
    words = _pack(_is_nonzero(x).ravel())
    counts = lax.population_count(words).astype(int)
    ends = jnp.cumsum(counts)

    # A slot is filled from the first word that does not end at or before it.
    slots = jnp.arange(size)
    endings = jnp.zeros_like(slots).at[ends].add(1, mode="drop", indices_are_sorted=True)
    word = jnp.minimum(jnp.cumsum(endings), len(words) - 1)
    flat = word * _WORD + _nth_set_bit(words[word], slots - (ends - counts)[word])

    indices = []
    for length in reversed(x.shape):
        divisor = flat.dtype.type(max(length, 1))
        indices.append(jnp.where(slots < ends[-1], lax.rem(flat, divisor), length))
        flat = lax.div(flat, divisor)
    return jnp.array(indices[::-1], int).reshape(x.ndim, size), ends[-1]


def _is_nonzero(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _is_nonzero(x.real) | _is_nonzero(x.imag)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return sign_and_magnitude(x)[1] != 0
    return x.astype(bool)


def _pack(flags: jax.Array) -> jax.Array:
    """At least one word, with the first flag in the lowest bit."""
    rows = jnp.pad(flags, (0, -len(flags) % _WORD if len(flags) else _WORD)).reshape(-1, _WORD)
    return jnp.sum(rows.astype(np.uint32) << jnp.arange(_WORD, dtype=np.uint32)[None], 1, np.uint32)


def _nth_set_bit(words: jax.Array, n: jax.Array) -> jax.Array:
    """The position of each word's set bit number `n`, counted from 0, by bisection."""
    position = jnp.zeros_like(words)
    for step in 16, 8, 4, 2, 1:
        below = lax.population_count(words & ((1 << (position + step)) - 1)).astype(n.dtype)
        position = jnp.where(below <= n, position + step, position)
    return position.astype(n.dtype)
