"""One direction of an LSTM, and a derivative that keeps the weights out of the loop."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.ops._activations import Activation


@dataclasses.dataclass(frozen=True)
class Options:
    reverse: bool
    activations: tuple[Activation, ...]
    input_forget: bool
    precision: Any


def run(
    options: Options,
    x: Any,
    w: Any,
    r: Any,
    bias: Any,
    h: Any,
    c: Any,
    peepholes: Any,
    clip: Any,
    live: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Outputs and final states."""
    dot = partial(jnp.einsum, precision=options.precision, preferred_element_type=c.dtype)
    f, g, out = options.activations

    def bounded(z: Any) -> Any:
        return z if clip is None else jnp.clip(z, -clip, clip)

    def step(state: Any, row: Any) -> Any:
        (h, c), (z, live) = state, row
        zi, zo, zf, zc = z + dot("bh,ghk->gbk", h, r)
        pi, po, pf = (0, 0, 0) if peepholes is None else peepholes
        i = f(bounded(zi + pi * c))
        forget = 1 - i if options.input_forget else f(bounded(zf + pf * c))
        new_c = forget * c + i * g(bounded(zc))
        y = (f(bounded(zo + po * new_c)) * out(new_c)).astype(h.dtype)
        if live is None:
            return (y, new_c), y
        return (jnp.where(live, y, h), jnp.where(live, new_c, c)), jnp.where(live, y, 0)

    z = dot("tbd,gdh->tgbh", x, w) + bias[None, :, None]
    (h, c), y = lax.scan(step, (h, c), (z, live), reverse=options.reverse)
    return y, h, c
