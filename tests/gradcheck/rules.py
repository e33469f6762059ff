"""Functions with hand-written derivatives, right or wrong to order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def softsign_vjp(slip=lambda slope: slope):
    @jax.custom_vjp
    def softsign(x):
        return x * lax.rsqrt(1 + x * x)

    softsign.defvjp(lambda x: (softsign(x), x), lambda x, g: (g * slip(lax.rsqrt(1 + x * x) ** 3),))
    return softsign


def softsign_jvp(slip=lambda slope: slope):
    @jax.custom_jvp
    def softsign(x):
        return x * lax.rsqrt(1 + x * x)

    softsign.defjvps(lambda t, _, x: t * slip(lax.rsqrt(1 + x * x) ** 3))
    return softsign


def times(factor):
    return lambda slope: factor * slope


def with_backward(function, backward):
    """`function`, with `backward(cotangent, *inputs)` for its pullback."""
    wrapped = jax.custom_vjp(function)
    forward = functools.wraps(function)(lambda *xs: (function(*xs), xs))
    wrapped.defvjp(forward, lambda xs, g: backward(g, *xs))
    return wrapped


def on_host(function):
    def call(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda v: np.asarray(function(v), x.dtype), shape, x)

    return call


def host_sine(factor=1.0):
    def sine(x):
        return on_host(np.sin)(x)

    return with_backward(sine, lambda g, x: (factor * g * jnp.cos(x),))
