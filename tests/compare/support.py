"""Models and checks that the tests of `compare` share."""

import jax
import jax.numpy as jnp
import optax

import compare
from tests.support import marked_line, normal

AGAINST_FLOAT64 = {"reference": "float64", "candidate": "cpu"}


def blame(f, *args, kind, name=None, marked=None, **options):
    """Check that the sides differ and that the marked line comes first, and return the report."""
    report = compare.backends(f, *args, **(options or AGAINST_FLOAT64))
    assert report.status == "failed", report
    first = report.findings[0]
    assert (first.kind, first.source) == (kind, marked_line(marked or f)), report
    assert first.name == (name or first.name), report
    return report


def faulty(name, factor):
    """A backend on which one primitive's results are off by a factor."""
    return compare.Backend(overrides={name: lambda x, **_: factor * getattr(jax.lax, name)(x)})


def attention_weights():
    names = ("query", "key", "value", "out")
    return {
        name: {"kernel": normal(16, 16, seed=seed) / 4, "bias": jnp.zeros(16)}
        for seed, name in enumerate(names)
    }


def attention_loss(params, x):
    """The gradient of the key's bias is zero in exact arithmetic."""

    def dense(name, x):
        return x @ params[name]["kernel"].astype(x.dtype) + params[name]["bias"].astype(x.dtype)

    weights = jax.nn.softmax(dense("query", x) @ dense("key", x).mT / 4)
    out = dense("out", jax.nn.relu(weights @ dense("value", x)))
    return jnp.mean((out.astype(jnp.float32) - 1) ** 2)


def training_step(optimizer, dtype=jnp.float32):
    def step(params, state, x):
        loss, gradient = jax.value_and_grad(attention_loss)(params, x)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = attention_weights()
    return step, params, optimizer.init(params), normal(8, 16, 16, dtype=dtype)
