"""One direction of an LSTM, with a derivative that keeps the weights out of the loop.

Differentiating a plain scan adds to the gradient of both weight matrices at every step. Here their
tangents enter as two products over the whole sequence, which JAX transposes into two products for
the gradients. Being a `custom_jvp`, that serves forward mode and higher orders too.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.ops import _sharding
from jaxops.ops._activations import Activation, Named
from jaxops.ops._clamp import clamp


@dataclasses.dataclass(frozen=True)
class Options:
    """What is fixed when the layer is compiled."""

    reverse: bool
    activations: tuple[Activation, ...]
    input_forget: bool
    precision: lax.PrecisionLike


class Layer(NamedTuple):
    """The parameters, with the four gates side by side on the last axis."""

    w: jax.Array
    r: jax.Array
    bias: jax.Array
    peepholes: jax.Array | None
    clip: jax.Array | None


class State(NamedTuple):
    """`h` has the dtype of the inputs. `c` is a running sum, so it is float32 or wider."""

    h: jax.Array
    c: jax.Array


def run(
    options: Options, layer: Layer, x: jax.Array, start: State, live: jax.Array | None
) -> tuple[jax.Array, State]:
    """`h` after each step, and the last state. Where `live` is false the state stands still."""
    # A custom derivative cannot reach what an activation closes over, such as a learned slope.
    scan = _plain if _closes_over_tracers(options, layer, start) else _custom
    return scan(options, layer, x, start, live)


def _closes_over_tracers(options: Options, layer: Layer, start: State) -> bool:
    if all(isinstance(function, Named) for function in options.activations):
        return False
    z = jnp.tile(start.c, (1, 4))
    cell = jax.make_jaxpr(partial(_cell, options))(z, start.c, layer.peepholes, layer.clip)
    return any(isinstance(constant, jax.core.Tracer) for constant in cell.consts)


def _plain(
    options: Options, layer: Layer, x: jax.Array, start: State, live: jax.Array | None
) -> tuple[jax.Array, State]:
    hs, final, _ = _forward(options, layer, x, start, live)
    return hs, final


_custom = jax.custom_jvp(_plain, nondiff_argnums=(0,))


@_custom.defjvp
def _run_jvp(options: Options, primals: Any, tangents: Any) -> Any:
    (layer, x, start, live), (d_layer, d_x, d_start, _) = primals, tangents
    hs, final, (zs, cs_before) = _forward(options, layer, x, start, live)
    h = start.h[None]
    hs_before = jnp.concatenate([hs[1:], h] if options.reverse else [h, hs[:-1]])
    product = partial(_sequence_product, options)
    d_zs = product(d_x, layer.w) + product(x, d_layer.w) + product(hs_before, d_layer.r)
    d_zs += d_layer.bias[None, None]
    # Transposed once here, or the backward loop would repack it at every step.
    r_transposed = lax.optimization_barrier(layer.r.T)

    # The activations are cheaper to compute again than to store.
    @partial(jax.checkpoint, prevent_cse=False)
    def d_cell(z: jax.Array, c: jax.Array, d_z: jax.Array, d_c: jax.Array) -> State:
        primals = z, c, layer.peepholes, layer.clip
        tangents = d_z, d_c, d_layer.peepholes, d_layer.clip
        return jax.jvp(partial(_cell, options), primals, tangents)[1]

    def step(d_state: State, row: Any) -> tuple[State, jax.Array]:
        z, c, d_z, live = row
        d_z += _product(options, d_state.h, r_transposed, "...i,oi->...o")
        d_state = _advance(d_state, d_cell(z, c, d_z, d_state.c), live)
        return d_state, d_state.h

    d_final, d_hs = lax.scan(step, d_start, (zs, cs_before, d_zs, live), reverse=options.reverse)
    return (hs, final), (d_hs, d_final)


def _forward(
    options: Options, layer: Layer, x: jax.Array, start: State, live: jax.Array | None
) -> tuple[jax.Array, State, tuple[jax.Array, jax.Array]]:
    """Also returns what enters each step's activations, and `c` before each step."""

    def step(state: State, row: Any) -> Any:
        x, live = row
        # Inside the loop the two products run side by side, and only derivatives store `z`.
        z = _product(options, x, layer.w) + _product(options, state.h, layer.r) + layer.bias[None]
        new = _advance(state, _cell(options, z, state.c, layer.peepholes, layer.clip), live)
        return new, (new.h, (z, state.c))

    final, (hs, saved) = lax.scan(step, start, (x, live), reverse=options.reverse)
    return hs, final, saved


def _cell(options: Options, z: jax.Array, c: jax.Array, peepholes: Any, clip: Any) -> State:
    gate, candidate, output = options.activations
    size = c.shape[-1]

    def bounded(z: jax.Array) -> jax.Array:
        return z if clip is None else clamp(z, -clip, clip)

    z_gates, z_candidate = jnp.split(z, [3 * size], axis=-1)
    if peepholes is not None:
        p_i, p_o, p_f = peepholes[:, None]
        z_gates += jnp.concatenate([p_i * c, jnp.zeros_like(c), p_f * c], axis=-1)
    i, o, f = jnp.split(gate(bounded(z_gates)), 3, axis=-1)
    c = (1 - i if options.input_forget else f) * c + i * candidate(bounded(z_candidate))
    if peepholes is not None:  # the output gate looks at the new cell state
        o = gate(bounded(z_gates[:, size : 2 * size] + p_o * c))
    return State(o * output(c), c)


def _advance(old: State, new: State, live: jax.Array | None) -> State:
    new = State(new.h.astype(old.h.dtype), new.c.astype(old.c.dtype))
    return new if live is None else jax.tree.map(partial(jnp.where, live), new, old)


def _product(
    options: Options, a: jax.Array, b: jax.Array, axes: str = "...i,io->...o"
) -> jax.Array:
    wide = jnp.float64 if a.dtype == jnp.float64 else jnp.float32
    return jnp.einsum(axes, a, b, precision=options.precision, preferred_element_type=wide)


def _sequence_product(options: Options, rows: jax.Array, weights: jax.Array) -> jax.Array:
    """`rows @ weights` for all steps at once."""

    def flattened(rows: jax.Array, weights: jax.Array) -> jax.Array:
        # Spares the CPU a transposed copy in the backward pass, but would gather a sharded batch.
        product = _product(options, lax.collapse(rows, 0, 2), weights)
        return product.reshape(*rows.shape[:2], weights.shape[1])

    plain = partial(_product, options)
    if _sharding.is_partitioned(rows):
        return plain(rows, weights)
    return lax.platform_dependent(rows, weights, cpu=flattened, default=plain)
