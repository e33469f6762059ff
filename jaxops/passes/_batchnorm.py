"""Find a graph's batch norms, and the gamma of each."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxops.passes._constants import Elements, copied_from, negative_elements
from jaxops.passes._graph import Graph
from jaxops.passes._node import RESHAPING, Node, is_float
from jaxops.passes._relu import feeds_only_relu
from jaxops.passes._scaling import (
    Factor,
    Path,
    factors,
    is_centred,
    is_fixed,
    is_self_normalized,
    terms,
)

SMALL_GAMMA = 1e-10

_SELF_NORMALIZED = "its statistics come from the activations, as in a layer norm or in training"
_NO_SHIFT = "the product feeds no add of a per-channel constant"


@dataclasses.dataclass(eq=False)
class Match:
    """A product of activations and a per-channel constant."""

    product: Node
    scale: Node
    signed: list[Factor]
    """The factors of the scale that have negative elements. There should be one: gamma."""
    negatives: Elements = dataclasses.field(default_factory=dict)
    """Where the negative elements of gamma are stored, if they are."""
    uses: list[Path] = dataclasses.field(default_factory=list)
    """The ways by which gamma reaches this batch norm."""
    output: Node | None = None
    """The sum with beta, if this is a batch norm."""
    reason: str | None = None
    """Why gamma has to stay as it is."""

    @property
    def replacement(self) -> float:
        """A value that is still positive, and not subnormal, in each type that gamma is cast to."""
        [gamma] = self.signed
        nodes = [*gamma.path, *copied_from(gamma.node)]
        return max(SMALL_GAMMA, *(float(jnp.finfo(n.type.dtype).tiny) for n in nodes))


class _Mismatch(Exception):
    """The reason why a product is not a batch norm that can be changed."""


def matches(graph: Graph, require_relu: bool) -> Iterator[Match]:
    """Each candidate in program order, with the reason to skip it if there is one."""
    for product in graph.nodes:
        scale = _scale(product)
        if scale is None or not _is_per_channel(scale, product):
            continue
        match = Match(product, scale, list(filter(_has_negatives, factors(scale))))
        if gamma := next((factor for factor in match.signed if factor.node.stored), None):
            match.negatives = negative_elements(gamma.node)
            match.uses.append((product, *gamma.path))
        try:
            match.output = _shifted(match)
            if require_relu and not feeds_only_relu(match.output):
                raise _Mismatch("it feeds something other than a ReLU")
            _check_gamma(match)
        except _Mismatch as mismatch:
            match.reason = str(mismatch)
        yield match


def _scale(product: Node) -> Node | None:
    """The constant by which `product` multiplies activations, if it does."""
    if product.name not in ("mul", "div") or not is_float(product.type) or is_fixed(product):
        return None
    if product.name == "mul":
        return next(filter(is_fixed, product.inputs), None)
    # `gamma / std(x)` is no batch norm in inference, but is listed with that reason.
    numerator = product.inputs[0]
    return numerator if is_fixed(numerator) and is_self_normalized(product) else None


def _is_per_channel(scale: Node, product: Node) -> bool:
    if not scale.axes:  # a scalar, unless there is only one channel
        sizes = product.shape[1:2] + product.shape[-1:]
        return 1 in sizes and any(f.node.shape and not f.is_root for f in factors(scale))
    # Several axes, as in a vmapped ensemble, are taken for channels only in the unfolded form.
    return len(scale.axes) == 1 or is_centred(product)


def _has_negatives(factor: Factor) -> bool:
    if factor.node.stored:  # as stored, since a cast may round a small value to zero
        return bool(negative_elements(factor.node))
    return not factor.is_never_negative


def _check_gamma(match: Match) -> None:
    if len(match.signed) > 1:
        raise _Mismatch("several factors of its scale are negative")
    for gamma in match.signed:
        if gamma.divides or not (gamma.is_per_channel if match.scale.axes else gamma.node.shape):
            raise _Mismatch("the sign of its scale comes from a divisor or a scalar")
        if not gamma.node.stored:
            raise _Mismatch(f"gamma is computed by `{gamma.node.name}`, not stored")


def _shifted(match: Match) -> Node:
    """Follow the scaled activations to the add of beta, and return its result."""
    value, axes = match.product, match.scale.axes
    if is_self_normalized(value):
        raise _Mismatch(_SELF_NORMALIZED)
    while True:
        if len(value.users) > 1:
            raise _Mismatch("the product has other consumers")
        [user] = value.users
        if user.name in RESHAPING:
            axes = user.moved(axes)
        elif user.name == "mul" or (user.name == "div" and user.inputs[0] is value):
            _check_deviation(user, user.other(value))
        elif user.name == "add" or (user.name == "sub" and user.inputs[0] is value):
            shift = user.other(value)
            if shift.varying:
                raise _Mismatch("what is added depends on the inputs, as in a residual add")
            if shift.axes != axes or not shift.shape:
                raise _Mismatch(_NO_SHIFT)
            summands = list(terms(shift))
            means = [path for term in summands for path in _scaled_mean(term, match)]
            match.uses += [(user, *path) for path in means]
            if len(means) < len(summands):  # after `x * scale - mean * scale`, beta is yet to come
                return user
        else:
            raise _Mismatch(_NO_SHIFT)
        value = user


def _check_deviation(product: Node, scale: Node) -> None:
    """Only the standard deviation may come after gamma: `gamma * (x - mean) / std + beta`."""
    if is_self_normalized(product):
        raise _Mismatch(_SELF_NORMALIZED)
    parts = list(factors(scale))
    is_deviation = any(f.is_root for f in parts) or (bool(scale.axes) and is_centred(product))
    if not (is_deviation and all(f.is_never_negative for f in parts)):
        raise _Mismatch(_NO_SHIFT)


def _scaled_mean(term: Path, match: Match) -> list[Path]:
    """The way down to gamma, if `term` is the `mean * scale` of `beta - mean * scale`."""
    parts = [factor for factor in factors(term[-1]) if not factor.is_root]
    gammas = [f for f in parts if f.node.stored and _same(negative_elements(f.node), match)]
    has_mean = any(f not in gammas and f.node.shape for f in parts)
    return [term[:-1] + gammas[0].path] if len(gammas) == 1 and has_mean else []


def _same(negatives: Elements, match: Match) -> bool:
    return negatives.keys() == match.negatives.keys() and all(
        np.array_equal(indices, match.negatives[array]) for array, indices in negatives.items()
    )
