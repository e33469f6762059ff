"""The activation functions that ONNX's recurrent ops name."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Activation = Callable[[jax.Array], jax.Array]
ActivationLike = str | tuple[Any, ...] | Activation

# Each function, and the defaults of its alpha and beta.
_FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], tuple[float, ...]]] = {
    "sigmoid": (jax.nn.sigmoid, ()),
    "tanh": (jnp.tanh, ()),
    "relu": (jax.nn.relu, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "softplus": (jax.nn.softplus, ()),
    "elu": (jax.nn.elu, (1.0,)),
    "leakyrelu": (jax.nn.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


@dataclasses.dataclass(frozen=True)
class Named:
    """An ONNX activation. Equal ones share a compiled program, which closures would not."""

    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[self.name][0](x, *self.parameters)


_DEFAULT = (Named("sigmoid"), Named("tanh"), Named("tanh"))


def resolve(
    activations: Sequence[ActivationLike] | None, directions: int
) -> tuple[tuple[Activation, ...], ...]:
    """The three functions of each direction."""
    if activations is None:
        return (_DEFAULT,) * directions
    if not isinstance(activations, list | tuple) or len(activations) not in (3, 3 * directions):
        raise ValueError(
            "`activations` must list three functions (for the gates, the candidate and the "
            f"output), or six if bidirectional, not {activations!r}."
        )
    functions = tuple(map(_resolve_one, activations))
    return (functions[:3], functions[-3:])[:directions]


def _resolve_one(activation: ActivationLike) -> Activation:
    if callable(activation):
        return _hashable(activation)
    given, *parameters = activation if isinstance(activation, tuple | list) else [activation]
    name = (given.decode() if isinstance(given, bytes) else str(given)).lower().replace("_", "")
    if name not in _FUNCTIONS:
        raise ValueError(
            f"`activations` holds {activation!r}. Pass a function, or one of "
            f"{', '.join(_FUNCTIONS)}."
        )
    defaults = _FUNCTIONS[name][1]
    if len(parameters) > len(defaults):
        raise ValueError(
            f"`activations` holds {activation!r}, but {name} takes {len(defaults)} parameters."
        )
    parameters = [*parameters, *defaults[len(parameters) :]]
    if any(isinstance(parameter, jax.core.Tracer) for parameter in parameters):
        return lambda x: _FUNCTIONS[name][0](x, *parameters)
    try:
        return Named(name, tuple(map(float, parameters)))
    except (TypeError, ValueError):
        raise TypeError(
            f"`activations` holds {activation!r}, but alpha and beta must be numbers."
        ) from None


def _hashable(function: Activation) -> Activation:
    """`jax.jit` needs a hash, which a module that holds arrays does not have."""
    try:
        hash(function)
    except TypeError:
        return lambda x: function(x)
    return function
