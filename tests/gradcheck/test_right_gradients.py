"""No false alarms: every gradient here is right."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from gradcheck import assert_gradients, check_gradients
from tests.gradcheck import rules
from tests.support import normal

X = normal(6)
POSITIVE = jnp.abs(X) + 0.1
HALF = normal(40, dtype=jnp.bfloat16)


def a_third():
    return rules.with_backward(lambda x: x * (1 / 3), lambda g, x: (g / 3,))


def relu_network(params, x):
    for w, b in params:
        x = jax.nn.relu(x @ w + b)
    return x.sum(-1)


def layers(*widths):
    return [(normal(a, b) / a**0.5, jnp.zeros(b)) for a, b in pairwise(widths)]


def only_the_backward_on_host():
    return rules.with_backward(jnp.sin, lambda g, x: (g * rules.on_host(np.cos)(x),))


RIGHT = {
    "offset_1e9": (lambda x: 1e9 + jnp.sin(x).sum(), X),
    "tiny_loss": (lambda x: 1e-25 * jnp.sin(x).sum(), X),
    "huge_loss": (lambda x: 1e25 * jnp.sin(x).sum(), X),
    "sine_of_large": (jnp.sin, 1e7 * POSITIVE),
    "sine_of_tiny": (lambda x: jnp.cos(x + 1), 1e-20 * X),
    "reciprocal_of_tiny": (lambda x: 1 / x, jnp.array([1e-15, 1e-6, 3.0, 1e12])),
    "oscillation": (lambda x: jnp.sin(1e7 * x).sum(), X),
    "narrow_bump": (lambda x: jnp.exp(-((1e6 * (x - 1)) ** 2)).sum(), jnp.float32([1 + 1e-6])),
    "saturated": (lambda x: jnp.tanh(x).sum(), jnp.array([0.1, 8, 12, 19, 40])),
    "inner_cancellation": (lambda x: (lax.optimization_barrier(x + 1e8) - 1e8) ** 2, X),
    "variance_by_moments": (lambda x: (x * x).mean() - x.mean() ** 2, 3000 + X),
    "at_a_minimum": (lambda x: ((x - X) ** 2).sum() + 5, X),
    "cube_at_zero": (lambda x: x**3, jnp.zeros(3)),
    "constant_sum": (lambda x: jax.nn.softmax(x).sum(), X),
    "staircase": (lambda x: jnp.floor(1000 * x).sum(), X),
    "on_a_jump": (lambda x: (jnp.floor(x) + jnp.sign(x) + x).sum(), jnp.array([0.0, 1, -2])),
    "edge_of_the_domain": (lambda x: x**1.5, jnp.array([0.0, 1e-12, 1.0])),
    "near_the_edge": (jnp.arcsin, jnp.array([1 - 1e-7, -1 + 1e-6, 0])),
    "clipped_at_the_bounds": (lambda x: jnp.clip(x, 0.1, 0.7), jnp.array([0.1, 0.7, 0.4])),
    "three_way_tie": (jnp.max, jnp.array([2.0, 2, 2, 1])),
    "sorted_ties": (lambda x: jnp.sort(x) * jnp.arange(4), jnp.array([1.0, 1, 0, 1])),
    "top_k_ties": (lambda x: lax.top_k(x, 2)[0], jnp.array([1.0, 1, 1, 0])),
    "cond_on_its_boundary": (lambda x: lax.cond(x > 0, jnp.sin, lambda v: 3 * v, x), 0.0),
    "python_branch_on_its_boundary": (lambda x: x if x > 0 else 0.1 * x, 0.0),
    "safe_norm_at_zero": (lambda x: optax.safe_norm(x, 0.0), jnp.zeros(3)),
    "entropy_at_zero": (
        lambda p: jnp.where(p > 0, p * jnp.log(jnp.where(p > 0, p, 1)), 0).sum(),
        jnp.array([0.0, 0.3, 0.7]),
    ),
    "many_kinks_at_once": (lambda b: jnp.abs(b @ normal(5, 40)) @ normal(40), jnp.zeros(5)),
    "zero_init_before_relu": (lambda b: jax.nn.relu(b @ normal(9, 40)) @ normal(40), jnp.zeros(9)),
    "relu_network_on_padding": (relu_network, layers(6, 12, 12, 3), normal(4, 6).at[0].set(0)),
    "large_relu_network": (relu_network, layers(64, 256, 256, 10), normal(128, 64)),
    "large_on_kinks": (relu_network, layers(64, 256, 256, 10), normal(64, 64).at[:8].set(0)),
    "large_log": (lambda x: jnp.log(x).sum(), jnp.abs(normal(300, 300))),
    "large_max_pool": (
        lambda x: jax.nn.relu(x).reshape(-1, 4).max(1),
        jnp.round(4 * normal(80_000)),
    ),
    "large_half_gelu": (lambda x: jax.nn.gelu(x, False), normal(300, 300, dtype=jnp.bfloat16)),
    "masked_softmax": (lambda x: jax.nn.softmax(jnp.where(X > 0, x, -jnp.inf)), X),
    "half_constant_in_forward_only": (lambda x: jnp.sin(a_third()(x)) - 0.3 * x, HALF),
    "half_special_functions": (lambda x: jsp.special.erfc(x) + jnp.log10(2 + x * x), HALF),
    "float16": (lambda x: jax.nn.gelu(x, False) @ x, normal(20, dtype=jnp.float16)),
    "complex_holomorphic": (jnp.exp, X + 1j * X[::-1]),
    "real_to_complex": (jnp.fft.rfft, X),
    "complex_scalar": (lambda z: abs(z) * z.conjugate(), 1 + 2j),
    "outputs_far_apart": (lambda x: (1e12 * x.sum(), 1e-12 * jnp.sin(x), jnp.argmax(x), "ok"), X),
    "random_with_parameters": (
        lambda s: jax.random.uniform(jax.random.key(0), (6,), maxval=s),
        POSITIVE,
    ),
    "special": (lambda a: jsp.special.gammaln(a) + jsp.special.gammainc(a, 1.0), POSITIVE),
    "ndtri": (jsp.special.ndtri, jnp.array([1e-5, 0.3, 0.5, 0.99])),
    "log_ndtr": (jsp.special.log_ndtr, jnp.array([-30.0, -3, 0, 6])),
    "logsumexp": (lambda x: jsp.special.logsumexp(1000 * x), X),
    "expm": (jsp.linalg.expm, normal(3, 3)),
    "determinant": (jnp.linalg.det, normal(4, 4)),
    "ill_conditioned": (lambda a: jnp.linalg.inv(a @ a.T + 1e-5 * jnp.eye(4)), normal(4, 3)),
    "pinv_and_qr": (lambda a: (jnp.linalg.pinv(a), jnp.linalg.qr(a)), normal(4, 3)),
    "interp": (lambda x: jnp.interp(x, jnp.arange(4.0), normal(4)), jnp.array([0.0, 1, 1.5, 3])),
    "host_callback": (rules.host_sine(), X),
    "host_callback_far_out": (lambda x: x + rules.host_sine()(300 + 0.01 * x), X),
    "host_backward": (lambda x: only_the_backward_on_host()(x) - jnp.sin(x) + 1e-3 * x, X),
    "frexp_and_ldexp": (
        lambda x: jnp.ldexp(jnp.sin(jnp.frexp(x)[0]), 3),
        jnp.array([0.7, 1.4, 3.1]),
    ),
    "our_top_k": (lambda x: jaxops.top_k(x, 3)[0], normal(2, 200)),
    "our_clipping": (lambda tree: jaxops.clip_by_global_norm(tree, 1.0), {"a": X, "b": HALF}),
    "our_lstm": (jaxops.lstm, normal(3, 2, 2), normal(4, 2, 3), normal(4, 3, 3)),
    **{
        f"additive_mask_{big:g}": (lambda x, big=big: jax.nn.log_softmax(x - big * (X > 0)), X)
        for big in (1e9, 1e14, 3e38)
    },
    "gamma_sample": (lambda a: jnp.sin(jax.random.gamma(jax.random.key(0), a * a)), 1 + POSITIVE),
    "list_of_floats": (lambda xs: xs[0] * jnp.sin(xs[1]), [1.0, 2.0]),
    "empty_leaf": (lambda a, b: a.sum() + b.sum(), jnp.zeros((0, 3)), X),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_gradient_passes(name):
    assert_gradients(*RIGHT[name])


@pytest.mark.parametrize(
    "name",
    ["offset_1e9", "reciprocal_of_tiny", "three_way_tie", "many_kinks_at_once", "host_callback"],
)
def test_a_right_gradient_does_not_fail_along_directions(name):
    assert check_gradients(*RIGHT[name], method="directions").status != "failed"


def logistic_map(x):
    return lax.scan(lambda v, _: (3.99 * v * (1 - v), None), x, length=110)[0]


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (logistic_map, 0.3),
        (lambda r: lax.scan(lambda v, _: (r * v * (1 - v), None), 0.3, length=100)[0], 3.9),
        (lambda x: 1e22 + jnp.sin(x).sum(), X),
        (lambda x: lax.optimization_barrier(x + 1e15) - 1e15, X),
        (lambda x: 7 * x if x == 2 else 3 * x, 2.0),
    ],
    ids=["chaos", "chaos_beside_divergence", "swamped", "swallowed_inside", "python_special_case"],
)
def test_what_differences_cannot_resolve_is_inconclusive(f, x):
    report = check_gradients(f, x)
    assert report.status == "inconclusive"
    assert report.findings[0].kind == "undecided"


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize("temperature", [0.1, 0.03])
def test_a_saturated_softmax(seed, temperature):
    logits = jax.random.normal(jax.random.key(seed), (4, 6))
    assert_gradients(lambda x: jax.nn.softmax(x / temperature), logits)


@pytest.mark.parametrize("logit", [20.0, 30.0, 35.0, 37.0])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.log(jax.nn.sigmoid(x)),
        lambda x: 1e6 * jnp.log(jax.nn.sigmoid(x)),
        lambda x: -jax.nn.log_softmax(jnp.array([x, 0, 1]))[0],
        lambda x: -65536 * jax.nn.log_softmax(jnp.array([x, 0, 1]))[0],
        lambda x: 65536 * (jax.nn.logsumexp(jnp.array([x, 0, 1])) - x),
    ],
    ids=["log sigmoid", "scaled", "cross entropy", "scaled cross entropy", "scaled logsumexp"],
)
def test_a_saturated_loss_that_moves_in_stairs_does_not_fail(f, logit):
    assert check_gradients(f, logit).status != "failed"
