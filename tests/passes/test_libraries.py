"""The normalization layers of flax and equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.passes import make_batchnorm_gamma_positive
from tests.passes.support import GAMMA, POSITIVE, X, assert_left, assert_same, named


def linen(norm, x):
    """`relu(norm(x))` as a function of its variables, and those variables with any gamma."""
    variables = norm.init(jax.random.key(0), x)

    def with_gamma(gamma):
        return variables | {"params": variables["params"] | {"scale": gamma}}

    return lambda v, x: nn.relu(norm.apply(v, x, mutable=["batch_stats"])[0]), with_gamma


@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"dtype": jnp.float16}])
def test_linen_batch_norm(options):
    x = X.swapaxes(options.get("axis", 2), 2)
    fn, variables = linen(nn.BatchNorm(use_running_average=True, **options), x)
    result = make_batchnorm_gamma_positive(fn, variables(GAMMA), x)
    assert_same(result.params, variables(POSITIVE))
    assert result.changes[0].source.startswith(__file__)


def test_linen_with_batch_stats_as_an_input():
    fn, variables = linen(nn.BatchNorm(use_running_average=True), X)
    weights, statistics = variables(GAMMA)["params"], variables(GAMMA)["batch_stats"]
    result = make_batchnorm_gamma_positive(
        lambda p, s, x: fn({"params": p, "batch_stats": s}, x), weights, statistics, X
    )
    assert_same(result.params["scale"], POSITIVE)


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm(False), nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(2), nn.InstanceNorm()],
    ids=lambda norm: type(norm).__name__,
)
def test_other_linen_norms_are_left(norm):
    fn, variables = linen(norm, X)
    assert_left(fn, params=variables(GAMMA), reason="layer norm")


def test_linen_scan_over_checkpointed_blocks():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.relu(nn.BatchNorm(True, scale_init=lambda *_: GAMMA)(x)), None

    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(nn.remat(Block), axes, split_rngs={"params": True}, length=2)()
    result = make_batchnorm_gamma_positive(
        model.apply, model.init(jax.random.key(0), X, None), X, None
    )
    assert_same(result.params["params"]["BatchNorm_0"]["scale"], np.stack([POSITIVE] * 2))


def test_nnx_batch_norm():
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("flax.nnx does not import on this JAX")
    norm = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
    norm.scale[...] = jnp.asarray(GAMMA)
    graph, state = nnx.split(norm)

    split = make_batchnorm_gamma_positive(lambda s, x: nnx.relu(nnx.merge(graph, s)(x)), state, X)
    whole = make_batchnorm_gamma_positive(nnx.jit(lambda m, x: nnx.relu(m(x))), norm, X)
    closed = make_batchnorm_gamma_positive(lambda _, x: nnx.relu(norm(x)), None, X)

    assert_same([split.params["scale"][...], whole.params.scale[...]], [POSITIVE] * 2)
    np.testing.assert_allclose(closed.fn(None, X), whole.fn(whole.params, X), atol=1e-6)
    assert_same(norm.scale[...], GAMMA)


def equinox_batch_norm(mode, inference):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "n", mode=mode, inference=inference)
    return eqx.tree_at(lambda m: m.weight, norm, jnp.asarray(GAMMA)), state


def batched(norm, state, x):
    y, state = jax.vmap(norm, (0, None), (0, None), axis_name="n")(x.swapaxes(1, 2), state)
    return jax.nn.relu(y), state


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_batch_norm_wherever_its_state_is(mode):
    norm, state = equinox_batch_norm(mode, inference=True)
    as_input = make_batchnorm_gamma_positive(eqx.filter_jit(batched), norm, state, X)
    closed = make_batchnorm_gamma_positive(lambda m, x: batched(m, state, x), norm, X)
    in_params = make_batchnorm_gamma_positive(lambda p, x: batched(*p, x), (norm, state), X)
    for new in as_input.params, closed.params, in_params.params[0]:
        assert_same(new.weight, POSITIVE)
        assert_same(new.bias, norm.bias)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_batch_norm_in_training_is_left(mode):
    norm, state = equinox_batch_norm(mode, inference=False)
    assert_left(batched, state, X, params=norm, reason="training")


@pytest.mark.parametrize(
    "make",
    **named(
        {
            "layer": lambda: eqx.nn.LayerNorm(4),
            "rms": lambda: eqx.nn.RMSNorm(4),
            "group": lambda: eqx.nn.GroupNorm(2, 4),
        }
    ),
)
def test_other_equinox_norms_are_left(make):
    norm = eqx.tree_at(lambda m: m.weight, make(), jnp.asarray(GAMMA))
    assert_left(lambda m, x: jax.nn.relu(jax.vmap(m)(x)), X[0], params=norm, reason="layer norm")
