"""Helpers that many tests share."""

import inspect

import jax.numpy as jnp
import numpy as np


def normal(*shape, dtype=jnp.float32, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def marked_line(function, mark="# here"):
    """The `path:line` of the line of `function` that ends with `mark`."""
    lines, start = inspect.getsourcelines(function)
    [offset] = [i for i, line in enumerate(lines) if line.rstrip().endswith(mark)]
    return f"{inspect.getfile(function)}:{start + offset}"
