"""Batch norms inside calls, loops and branches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu
from jax.sharding import Mesh, PartitionSpec

from jaxops.passes import make_batchnorm_gamma_positive
from tests.passes.support import (
    GAMMA,
    PARAMS,
    POSITIVE,
    X,
    assert_changed,
    assert_left,
    assert_same,
    folded,
    layer,
    named,
)

STACK = {name: np.stack([value, value[::-1], value]) for name, value in PARAMS.items()}


def row(p, index):
    return jax.tree.map(lambda stack: stack[index], p)


def sharded(p, x):
    mesh, batch = Mesh(jax.devices()[:2], "batch"), PartitionSpec("batch")
    return jax.shard_map(layer, mesh=mesh, in_specs=(PartitionSpec(), batch), out_specs=batch)(p, x)


WRAPPED = {
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "across jits": lambda p, x: relu(jax.jit(jnp.add)(jax.jit(jnp.multiply)(x, p["g"]), p["b"])),
    "scan": lambda p, x: lax.scan(lambda h, _: (jax.checkpoint(layer)(p, h), ()), x, length=2)[0],
    "carried": lambda p, x: lax.scan(lambda c, _: ((c[0], layer(*c)), ()), (p, x), length=2)[0][1],
    "zero state": lambda p, x: lax.scan(lambda h, t: (layer(p, h) + t, ()), jnp.zeros(4), x[0])[0],
    "map, then ReLU": lambda p, x: relu(lax.map(lambda sample: folded(p, sample), x)),
    "while": lambda p, x: lax.while_loop(lambda h: h.min() < 0, lambda h: layer(p, h), x),
    "cond": lambda p, x: lax.cond(x.sum() > 0, layer, lambda p, x: x, p, x),
    "cond, then ReLU": lambda p, x: relu(lax.cond(x.sum() > 0, folded, lambda p, x: x, p, x)),
    "shard_map": sharded,
}


@pytest.mark.parametrize("fn", **named(WRAPPED))
def test_gamma_in_params(fn):
    assert_changed(fn)


@pytest.mark.parametrize("name", ["jit", "checkpoint", "scan", "cond", "shard_map"])
def test_gamma_closed_over(name):
    fn = WRAPPED[name]
    result = make_batchnorm_gamma_positive(lambda _, x: fn(PARAMS, x), None, X)
    assert result.changed
    np.testing.assert_allclose(result.fn(None, X), fn(PARAMS | {"g": POSITIVE}, X), atol=1e-6)


def scanned(p, x, **options):
    return lax.scan(lambda h, one: (layer(one, h), ()), x, p, **options)[0]


def scale_first(p, x):
    return scanned({"g": p["g"] * lax.rsqrt(p["v"]), "b": p["b"]}, x)


STACKED = {
    "scan": scanned,
    "reversed": lambda p, x: scanned(p, x, reverse=True),
    "scale made outside": scale_first,
    "nested": lambda p, x: lax.scan(lambda h, q: (scanned(q, h), ()), x, row(p, np.s_[:, None]))[0],
    "unrolled": lambda p, x: layer(row(p, 2), layer(row(p, 1), layer(row(p, 0), x))),
    "fori_loop": lambda p, x: lax.fori_loop(0, 3, lambda i, h: layer(row(p, i), h), x),
    "indices": lambda p, x: lax.scan(lambda h, i: (layer(row(p, i), h), ()), x, jnp.arange(3))[0],
    "ensemble": jax.vmap(lambda p, x: layer(p, x - p["m"]), (0, None)),
}


@pytest.mark.parametrize("fn", **named(STACKED))
def test_stacked_gammas(fn):
    result = assert_changed(fn, params=STACK)
    channels = sorted(channel for change in result.changes for channel in change.channels)
    assert channels == [(0, 1), (0, 3), (1, 0), (1, 2), (2, 1), (2, 3)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: folded(row(p, 0), layer(row(p, 1), x)),
        lambda p, x: lax.fori_loop(1, 2, lambda i, h: layer(row(p, i), h), x),
        lambda p, x: scanned(row(p, np.s_[1:2]), x),
    ],
)
def test_only_the_rows_that_match_change(fn):
    result = make_batchnorm_gamma_positive(fn, STACK, X)
    np.testing.assert_array_equal(result.params["g"], [GAMMA, POSITIVE[::-1], GAMMA])


def test_layers_stacked_inside_the_function():
    def fn(layers, x):
        return scanned(jax.tree.map(lambda *rows: jnp.stack(rows), *layers), x)

    result = make_batchnorm_gamma_positive(fn, [PARAMS, PARAMS | {"g": -GAMMA}], X)
    assert_same([p["g"] for p in result.params], [POSITIVE, np.float32([1e-10, 0.5, 0, 2])])
    assert [change.leaf for change in result.changes] == ["layers[0]['g']", "layers[1]['g']"]


def test_a_dead_output_of_a_scan_is_no_site():
    def fn(p, x):
        return lax.scan(lambda h, one: (h + 1, layer(one, h)), x, p)[0]

    assert_left(fn, params=STACK, reason=None)


def test_a_carry_that_reaches_the_output_through_another_is_a_site():
    def fn(p, x):
        return lax.scan(lambda c, _: ((c[1], layer(p, c[1])), ()), (x, x), length=2)[0][0]

    assert_changed(fn)


def test_a_gamma_that_a_loop_updates_is_left():
    def fn(p, x):
        def step(carry, _):
            gamma, h = carry
            return (gamma * 2, relu(h * gamma + p["b"])), ()

        return layer(p, lax.scan(step, (p["g"], x), length=2)[0][1])

    assert_left(fn, reason="shared")


def test_a_value_read_from_a_ref_is_not_taken_for_a_constant():
    def fn(p, x):
        shift = jax.new_ref(jnp.zeros(4))
        shift[...] = x[0, 0]
        return x * p["g"] + shift[...]

    assert_left(fn, reason="residual")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_gamma_that_a_custom_derivative_closes_over_is_left(wrap):
    norm = jax.custom_jvp(wrap(lambda x: folded(PARAMS, x)))
    norm.defjvps(lambda tangent, *_: tangent * GAMMA)
    assert_left(lambda _, x: norm(x), params=None, reason="custom derivative")


def test_a_gamma_that_is_passed_to_a_custom_derivative_changes_there_too():
    norm = jax.custom_vjp(lambda gamma, x: x * gamma + PARAMS["b"])
    norm.defvjp(lambda gamma, x: (norm(gamma, x), gamma), lambda gamma, dy: (None, dy * gamma))
    result = make_batchnorm_gamma_positive(lambda _, x: norm(GAMMA, x), None, X, require_relu=False)
    np.testing.assert_array_equal(jax.grad(lambda x: result.fn(None, x).sum())(X)[0, 0], POSITIVE)
