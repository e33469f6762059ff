"""Which spellings are a batch norm, and which only look like one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu, standardize

from jaxops.passes import make_batchnorm_gamma_positive
from tests.passes.support import (
    GAMMA,
    PARAMS,
    POSITIVE,
    X,
    assert_changed,
    assert_left,
    folded,
    layer,
    named,
)
from tests.support import normal


def frozen(x, g, b, m, v):
    scale = g * lax.rsqrt(v + 1e-5)
    return x * scale + (b - m * scale)


SPELLINGS = {
    "folded": lambda x, g, b, **_: x * g + b,
    "swapped": lambda x, g, b, **_: b + g * x,
    "subtracted": lambda x, g, b, **_: x * g - b,
    "unfolded": lambda x, g, b, m, v: (x - m) * (g * lax.rsqrt(v + 1e-5)) + b,
    "gamma over root": lambda x, g, b, m, v: (x - m) * (g / jnp.sqrt(v + 1e-5)) + b,
    "standardized first": lambda x, g, b, m, v: (x - m) / jnp.sqrt(v + 1e-5) * g + b,
    "gamma first": lambda x, g, b, m, v: g * (x - m) / jnp.sqrt(v + 1e-5) + b,
    "power": lambda x, g, b, m, v: (x - m) * g * (v + 1e-5) ** -0.5 + b,
    "reciprocal": lambda x, g, b, m, v: (x - m) * (jnp.reciprocal(jnp.sqrt(v)) * g) + b,
    "stored deviation": lambda x, g, b, m, v: g * (x - m) / v + b,
    "stored inverse deviation": lambda x, g, b, m, v: (x - m) * (v * g) + b,
    "mean in the shift": frozen,
    "scale made twice": lambda x, g, b, m, v: x * (g / v**0.5) + (b - g * m / jnp.sqrt(v)),
    "mean scaled apart": lambda x, g, b, m, v: x * (g / v) - m * (g / v) + b,
    "zeros for beta": lambda x, g, **_: x * g + jnp.zeros(4),
    "broadcast": lambda x, g, b, **_: x * jnp.broadcast_to(g, x.shape) + b[None, None],
    "tiled": lambda x, g, b, **_: x * jnp.tile(g, (2, 3, 1)) + b,
    "reshaped between": lambda x, g, b, **_: (x * g).reshape(6, 4) + b,
    "transposed between": lambda x, g, b, **_: (x * g).transpose(2, 0, 1) + b[:, None, None],
    "cast": lambda x, g, b, **_: (x.astype("bfloat16") * g.astype("bfloat16")).astype(x.dtype) + b,
    "stopped gradient": lambda x, g, b, **_: x * lax.stop_gradient(jnp.array(g)) + b,
    "vmapped": lambda x, g, b, **_: jax.vmap(lambda c, g, b: c * g + b, (2, 0, 0))(x, g, b),
    "after a gate": lambda x, g, b, **_: x * jax.nn.sigmoid(x.mean(1, keepdims=True)) * g + b,
    "after a swish": lambda x, g, b, **_: x / (1 + jnp.exp(-x)) * g + b,
    "after a pool": lambda x, g, b, **_: x.mean(1) * g + b,
    "after a layer norm": lambda x, g, b, m, v: (standardize(x) * v + v) * g + b,
}


@pytest.mark.parametrize("norm", **named(SPELLINGS))
def test_spellings(norm):
    assert_changed(lambda p, x: relu(norm(x, **p)))


@pytest.mark.parametrize("axis", range(4))
def test_any_channel_axis(axis):
    shape = [4 if a == axis else 1 for a in range(4)]
    x = normal(4, 4, 4, 4)
    assert_changed(lambda p, x: relu(x * p["g"].reshape(shape) + p["b"].reshape(shape)), x)
    shaped = {name: value.reshape(shape) for name, value in PARAMS.items()}
    assert assert_changed(layer, x, params=shaped).changes[0].channels == (1, 3)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_one_sample(shape):
    assert_changed(layer, normal(*shape))
    assert_left(lambda p, x: x * p["g"] + x, normal(*shape), reason="residual")
    assert_left(lambda p, x: folded(p, standardize(x)), normal(*shape), reason="layer norm")


def test_one_channel_is_not_a_scalar():
    params = {"g": np.float32([-1]), "b": np.float32([2])}
    assert_changed(layer, normal(2, 3, 1), params=params)
    assert_left(layer, params=params, reason=None)


@pytest.mark.parametrize("name", ["unfolded", "gamma over root", "gamma first", "power"])
def test_running_statistics_as_inputs(name):
    def fn(p, statistics, x):
        return relu(SPELLINGS[name](x, **p, **statistics))

    params, statistics = ({key: PARAMS[key] for key in keys} for keys in ("gb", "mv"))
    assert_changed(fn, statistics, X, params=params)


def mean(x, axes=-1):
    return x.mean(axes, keepdims=True)


def variance(x, axes=-1):
    return x.var(axes, keepdims=True)


def grouped(x):
    return standardize(x.reshape(2, 3, 2, 2), (1, 3)).reshape(x.shape)


NORMALIZERS = {
    "layer": lambda x, g: (x - mean(x)) / jnp.sqrt(variance(x) + 1e-5) * g,
    "layer, gamma with the root": lambda x, g: (x - mean(x)) * (lax.rsqrt(variance(x)) * g),
    "layer, gamma first": lambda x, g: g * (x - mean(x)) / (x.std(-1, keepdims=True) + 1e-6),
    "layer, distributed": lambda x, g: (x / variance(x) ** 0.5 - mean(x) / variance(x) ** 0.5) * g,
    "layer, in a jit": lambda x, g: jax.jit(standardize)(x).astype("float16") * g,
    "rms": lambda x, g: x * lax.rsqrt(mean(x**2) + 1e-6) * g,
    "rms, power": lambda x, g: x * mean(x * x) ** -0.5 * g,
    "rms, one over": lambda x, g: x * (1 / jnp.sqrt(mean(x * x))) * g,
    "rms, in logarithms": lambda x, g: x * jnp.exp(-jnp.log(mean(x * x)) / 2) * g,
    "rms, gamma first": lambda x, g: g * x * lax.rsqrt(mean(x**2)),
    "rms, einsum": lambda x, g: x / jnp.sqrt(jnp.einsum("abc,abc->ab", x, x))[..., None] * g,
    "l2": lambda x, g: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-6) * g,
    "group": lambda x, g: grouped(x) * g,
    "group, concatenated": lambda x, g: jnp.dstack([*map(standardize, jnp.dsplit(x, 2))]) * g,
    "layer, mapped": lambda x, g: lax.map(standardize, x) * g,
    "layer, first token": lambda x, g: standardize(x)[:, 0] * g,
    "instance": lambda x, g: standardize(x, 1) * g,
    "training": lambda x, g: (x - x.mean((0, 1))) * (g * lax.rsqrt(x.var((0, 1)) + 1e-5)),
    "training, over root": lambda x, g: (x - x.mean((0, 1))) * (g / jnp.sqrt(x.var((0, 1)))),
    "mean only": lambda x, g: (x - mean(x)) * g,
}


@pytest.mark.parametrize("scaled", **named(NORMALIZERS))
def test_other_normalizations_are_left(scaled):
    result = assert_left(lambda p, x: relu(scaled(x, p["g"]) + p["b"]), reason="layer norm")
    assert result.batch_norms == 0


LOOK_ALIKES = {
    "residual": (lambda x, g, **_: x * g + x, "residual"),
    "two products": (lambda x, g, b, **_: x * g + x * b, "residual"),
    "second consumer": (lambda x, g, b, **_: ((y := x * g) + b, y.sum()), "other consumers"),
    "returned product": (lambda x, g, b, **_: ((y := x * g) + b, y), "other consumers"),
    "no add": (lambda x, g, **_: x * g, "no add"),
    "gamma times beta": (lambda x, g, b, **_: x * g + b * g, "no add"),
    "scalar beta": (lambda x, g, **_: x * g + 1, "no add"),
    "beta on another axis": (lambda x, g, b, **_: x * g + b[:3, None], "no add"),
    "position embedding": (lambda x, g, **_: x * g + jnp.ones((3, 4)).cumsum(0), "no add"),
    "negated": (lambda x, g, b, **_: b - x * g, "no add"),
    "scaled again": (lambda x, g, b, v, **_: x * g * v + b, "no add"),
    "negative divisor after": (lambda x, g, b, m, **_: (x - m) * g / m + b, "no add"),
    "one plus gamma": (lambda x, g, b, **_: x * (1 + g) + b, "computed by `add`"),
    "minus gamma": (lambda x, v, b, **_: x * -v + b, "computed by `neg`"),
    "two signs": (lambda x, g, b, m, **_: x * (g * m) + b, "several factors"),
    "negative scalar": (lambda x, b, v, **_: x * (v * -2) + b, "scalar"),
    "divisor": (lambda x, g, b, m, v: x * (v / m) + b, "divisor"),
    "absolute gamma": (lambda x, g, b, **_: x * jnp.abs(g) + b, None),
    "scalar gamma": (lambda x, g, b, **_: x * g[1] + b, None),
    "elementwise gamma": (lambda x, g, **_: x * jnp.stack([g, -g, g]) + jnp.ones((3, 4)), None),
    "gamma from the input": (lambda x, b, **_: x * x[0, 0] + b, None),
    "weights only": (lambda x, g, b, m, **_: x @ (m * g + b), None),
    "dead": (lambda x, g, b, **_: (relu(x * g + b), x + 1)[1], None),
    "dead in a jit": (lambda x, g, b, **_: jax.jit(lambda: (x * g + b, x + 1))()[1], None),
}


@pytest.mark.parametrize(("fn", "reason"), **named(LOOK_ALIKES))
def test_look_alikes_are_left(fn, reason):
    assert_left(lambda p, x: fn(x, **p), reason=reason)


def test_dead_readers_do_not_count():
    def fn(p, x):
        product = x * p["g"]
        y = product + p["b"]
        return (relu(y), product.sum(), jnp.tanh(y), p["g"].sum())[0]

    assert_changed(fn)


RELUS = {
    "maximum": lambda y: jnp.maximum(y, 0),
    "maximum, swapped": lambda y: jnp.maximum(jnp.zeros_like(y), y),
    "clip": lambda y: jnp.clip(y, 0),
    "clip to infinity": lambda y: jnp.clip(y, 0, jnp.inf),
    "clamp": lambda y: lax.clamp(0.0, y, jnp.inf),
    "where": lambda y: jnp.where(y > 0, y, 0),
    "where, negative": lambda y: jnp.where(y <= 0, 0.0, y),
    "where, mirrored": lambda y: jnp.where(jnp.less(0, y), y, jnp.zeros(4)),
    "mask": lambda y: (y >= 0) * y,
    "cast and reshaped": lambda y: relu(y.astype("bfloat16").reshape(-1)),
    "twice": lambda y: (relu(y), jnp.maximum(y, 0)),
    "checkpointed": jax.checkpoint(relu),
}
NOT_RELUS = {
    "nothing": lambda y: y,
    "relu6": jax.nn.relu6,
    "leaky": jax.nn.leaky_relu,
    "leaky by maximum": lambda y: jnp.maximum(y, 0.1 * y),
    "elu": jax.nn.elu,
    "softplus": jax.nn.softplus,
    "floor": lambda y: jnp.maximum(y, 0.5),
    "threshold": lambda y: jnp.where(y > 1, y, 0),
    "negative part": lambda y: jnp.where(y > 0, 0, y),
    "negative mask": lambda y: y * (y < 0),
    "step": lambda y: y > 0,
    "gate": lambda y: jnp.where(y > 0, X, 0),
    "after a residual": lambda y: relu(y + X),
    "also returned": lambda y: (relu(y), y),
}


@pytest.mark.parametrize("activation", **named(RELUS))
def test_relus(activation):
    assert_changed(lambda p, x: activation(folded(p, x)))


@pytest.mark.parametrize("activation", **named(NOT_RELUS))
def test_other_activations(activation):
    assert_left(lambda p, x: activation(folded(p, x)), reason="ReLU", require_relu=True)


def test_without_require_relu_every_match_changes():
    assert_changed(folded, require_relu=False)


SHARERS = {
    "penalty": lambda p, x: p["g"].sum(),
    "returned": lambda p, x: p["g"],
    "a negative element": lambda p, x: p["g"][3],
    "layer norm": lambda p, x: layer(p, standardize(x)),
    "batch norm without a ReLU": folded,
    "as beta": lambda p, x: relu(x * p["v"] + p["g"]),
    "as its own beta": lambda p, x: relu(x * p["g"] + p["g"]),
    "in its own beta": lambda p, x: relu(x * p["g"] + (p["b"] - 2 * p["g"])),
    "as its own mean": lambda p, x: layer(p, x - p["g"]),
    "printed": lambda p, x: jax.debug.print("{}", p["g"]),
    "steering": lambda p, x: lax.cond(p["g"][1] < 0, jnp.sin, jnp.cos, x),
}


@pytest.mark.parametrize("other", **named(SHARERS))
def test_a_shared_gamma_is_left(other):
    assert_left(lambda p, x: (layer(p, x), other(p, x)), reason="shared", require_relu=True)


def test_a_shared_scale_is_left():
    def fn(p, x):
        scale = p["g"] * lax.rsqrt(p["v"])
        return relu(x * scale + p["b"]), scale.max()

    assert_left(fn, reason="`reduce_max` at")


def test_batch_norms_may_share_a_gamma():
    result = assert_changed(lambda p, x: layer(p, layer(p, x)))
    assert (len(result.changes), result.batch_norms) == (1, 2)


def test_a_reader_of_elements_that_stay_does_not_count():
    assert_changed(lambda p, x: layer(p, x) * p["g"][0])


@pytest.mark.parametrize(
    "unpack",
    **named(
        {
            "split": lambda flat: jnp.split(flat, 3)[1:],
            "slice": lambda flat: (flat[4:8], flat[8:]),
            "unstack": lambda flat: jnp.unstack(flat.reshape(3, 4))[1:],
            "take": lambda flat: (jnp.take(flat, np.arange(4, 8)), flat[8:]),
        }
    ),
)
def test_only_gamma_changes_in_a_packed_leaf(unpack):
    def fn(flat, x):
        gamma, beta = unpack(flat)
        return relu((x - flat[:4]) * gamma + beta)

    result = make_batchnorm_gamma_positive(fn, np.concatenate([GAMMA] * 3), X)
    np.testing.assert_array_equal(result.params, np.concatenate([GAMMA, POSITIVE, GAMMA]))
    assert result.changes[0].channels == (5, 7)


@pytest.mark.parametrize(
    "guard",
    [jnp.nan_to_num, lambda z: jnp.clip(z, -5, 5), lambda z: jnp.where(X > 0, z, 0)],
    ids=["nan_to_num", "clip", "mask"],
)
def test_a_layer_norm_with_a_guard_is_still_a_layer_norm(guard):
    assert_left(lambda p, x: folded(p, guard(standardize(x))), reason="layer norm")


def test_a_relu_separates_a_batch_norm_from_the_layer_norm_before_it():
    assert_changed(lambda p, x: relu(folded(p, relu(standardize(x)))))
