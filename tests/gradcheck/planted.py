"""Random programs, with and without a planted fault.

`python -m tests.gradcheck.planted 300` prints the counts for that many seeds.
"""

import collections
import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradcheck import check_gradients

LAYERS = [
    jnp.tanh,
    jnp.sin,
    jnp.abs,
    jax.nn.leaky_relu,
    jax.nn.gelu,
    jax.nn.softmax,
    jax.nn.standardize,
    jax.scipy.special.erf,
    jnp.sort,
    lambda x: x + jnp.cumsum(x, -1) / x.shape[-1],
    lambda x: x + jax.nn.relu(x),
    lambda x: x + jnp.clip(x, -0.3, 0.6),
    lambda x: x / (1 + x.max() ** 2),
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    jax.vmap,
    lambda f: lambda x: lax.scan(lambda h, _: (f(h), None), x, length=3)[0],
    lambda f: lambda x: lax.cond(x.sum() < 1e4, f, jnp.negative, x),
]
FAULTS = {
    "negated": lambda g: -g,
    "zero": lambda g: 0 * g,
    "factor": lambda g: 1.0625 * g,
    "thousandth": lambda g: g + g / 1024,
    "one element": lambda g: g.at[..., -1].multiply(1.25),
    "shifted": lambda g: jnp.roll(g, 1, -1),
}


def random_program(seed, fault):
    """A function and its arguments. The same seed gives the same program with any fault."""
    rng = np.random.default_rng(seed)

    def choose(options):
        return options[rng.integers(len(options))]

    @jax.custom_vjp
    def planted(x):
        return x + 0.5 * jnp.sin(x)

    planted.defvjp(lambda x: (planted(x), x), lambda x, g: (fault(g * (1 + 0.5 * jnp.cos(x))),))

    width, depth = choose([4, 8, 96]), rng.integers(2, 5)
    dtype = choose([jnp.float32, jnp.float32, jnp.bfloat16])
    layers = [choose(LAYERS) for _ in range(depth)]
    layers[rng.integers(depth)] = planted
    layers = [choose(WRAPPERS)(layer) for layer in layers]
    scale, offset = choose([1, 1, 1e-9, 1e6]), choose([0, 0, 1e3])
    reduce = choose([lambda y: y, lambda y: jnp.sin(y + y[0, 0]).mean()])

    def f(weights, x):
        for layer, w in zip(layers, weights, strict=True):
            x = layer(x @ w)
        return scale * (offset + reduce(x))

    weights = jnp.asarray(rng.normal(size=(depth, width, width)) / width**0.5, dtype)
    return f, list(weights), jnp.asarray(rng.normal(size=(3, width)), dtype)


def verdicts(seed):
    """What the checker says of the program for `seed`: without a fault, and with one."""
    sound = check_gradients(*random_program(seed, lambda g: g))
    faulty = check_gradients(*random_program(seed, list(FAULTS.values())[seed % len(FAULTS)]))
    named = faulty.status == "failed" and faulty.findings[0].name == "planted"
    return sound.status, "named" if named else faulty.status


if __name__ == "__main__":
    logging.disable()
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        counts[result := verdicts(seed)] += 1
        if result != ("passed", "named"):
            print(seed, *result, flush=True)
        jax.clear_caches()
    print("(without a fault, with one):", dict(counts))
