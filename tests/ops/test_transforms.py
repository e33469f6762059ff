import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

from jaxops.transforms import ClipStats, clip_by_global_norm
from tests.ops.cases import assert_same
from tests.support import normal

PARAMS = {"w": normal(3, 2), "b": normal(2)}

OPTIMIZERS = {
    "chain": lambda clip: optax.chain(clip(1.0), optax.adam(0.1)),
    "MultiSteps": lambda clip: optax.MultiSteps(optax.chain(clip(1.0), optax.sgd(0.1)), 2),
    "masked": lambda clip: optax.masked(clip(1.0), {"w": True, "b": False}),
    "injected": lambda clip: optax.inject_hyperparams(clip)(max_norm=1.0),
    "scheduled": lambda clip: optax.inject_hyperparams(clip)(optax.linear_schedule(2.0, 0.1, 3)),
}


def run(optimizer, scales=(0.01, 10, 0.1, 5)):
    update, state, history = jax.jit(optimizer.update), optimizer.init(PARAMS), []
    for scale in scales:
        updates, state = update(optax.tree.scale(scale, PARAMS), state, PARAMS)
        history.append(updates)
    return history, state


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_replaces_optax_with_the_same_state(build):
    assert_same(run(build(clip_by_global_norm)), run(build(optax.clip_by_global_norm)), ulps=8)


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_keeps_stats_inside_other_transforms(build):
    _, state = run(build(lambda max_norm: clip_by_global_norm(max_norm, stats=True)))
    assert optax.tree.get(state, "clipped_count") == 2


def test_loads_an_optax_checkpoint_into_a_train_state():
    def create(clip):
        return TrainState.create(apply_fn=None, params=PARAMS, tx=OPTIMIZERS["chain"](clip))

    step = jax.jit(lambda state: state.apply_gradients(grads=PARAMS))
    theirs = step(create(optax.clip_by_global_norm))
    ours = serialization.from_bytes(create(clip_by_global_norm), serialization.to_bytes(theirs))
    assert_same(step(ours).params, step(theirs).params, ulps=8)


def test_takes_a_traced_limit():
    def clipped_norm(limit):
        return optax.tree.norm(clip_by_global_norm(limit).update(PARAMS, optax.EmptyState())[0])

    assert jax.jit(jax.value_and_grad(clipped_norm))(0.5) == pytest.approx((0.5, 1))


@pytest.mark.parametrize("nonfinite", ["propagate", "zero"])
def test_counts_clipped_and_nonfinite_steps(nonfinite):
    transform = clip_by_global_norm(1.0, nonfinite=nonfinite, stats=True)
    _, state = run(transform, scales=[10, np.nan, 0.01, np.inf, 1e30, 2])
    expected = ClipStats(2 * optax.tree.norm(PARAMS), np.int32(3), np.int32(2))
    assert_same(state, expected, ulps=4)


def test_counts_saturate():
    full = ClipStats(np.float32(0), np.int32(2**31 - 1), np.int32(0))
    assert clip_by_global_norm(0.1, stats=True).update(PARAMS, full)[1].clipped_count == 2**31 - 1


def test_apply_if_finite_sees_an_infinity():
    optimizer = optax.chain(clip_by_global_norm(1.0), optax.apply_if_finite(optax.sgd(1.0), 5))
    [updates], state = run(optimizer, scales=[np.inf])
    assert optax.tree.get(state, "notfinite_count") == 1
    assert optax.tree.norm(updates) == 0


def test_a_step_that_donates_its_state_traces_once():
    transform = clip_by_global_norm(1.0, stats=True)
    step = jax.jit(
        chex.assert_max_traces(lambda g, s: transform.update(g, s), n=1), donate_argnums=1
    )
    state = transform.init(PARAMS)
    for _ in range(3):
        _, state = step(jnp.bfloat16([3, 4]), state)
    assert state.clipped_count == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_norm": -1.0}, ValueError, "`max_norm` must be zero or positive"),
        ({"max_norm": optax.constant_schedule(1.0)}, TypeError, "inject_hyperparams"),
        ({"max_norm": 1.0, "nonfinite": None}, ValueError, "`nonfinite` must be one of"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        clip_by_global_norm(**arguments)


def test_mistakes_with_stats_are_named():
    with pytest.raises(TypeError, match="`stats` must be True or False"):
        clip_by_global_norm(1.0, stats="no")
    with pytest.raises(TypeError, match="`state` must be a ClipStats"):
        clip_by_global_norm(1.0, stats=True).update(PARAMS, optax.EmptyState())
