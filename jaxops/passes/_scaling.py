"""Take a product apart, and tell running statistics from those measured on the activations."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxops.passes._constants import holds
from jaxops.passes._node import ELEMENTWISE, KEEPING, MOVING, SELECTING, Node, beneath, walk
from jaxops.passes._relu import rectified

_GUARDS = ("clamp", "max", "min", "select_n")

Path = tuple[Node, ...]
"""Nodes that each read the next."""


class Factor(NamedTuple):
    path: Path
    """From the product down to the factor."""
    divides: bool

    @property
    def node(self) -> Node:
        return self.path[-1]

    @property
    def is_root(self) -> bool:
        """Whether this is a square root or its inverse, and so cannot be negative."""
        if self.node.name == "pow":
            return holds(self.node.inputs[1], lambda exponent: abs(exponent) == 0.5)
        return self.node.name in ("sqrt", "rsqrt")

    @property
    def is_per_channel(self) -> bool:
        """Whether this, or a broadcast of it, has an axis of its own."""
        for node in reversed(self.path):
            if node is not self.node and node.name not in MOVING:
                break
            if node.axes:
                return True
        return False

    @property
    def is_never_negative(self) -> bool:
        return self.is_root or holds(self.node, lambda value: ~(value < 0))


def factors(product: Node) -> Iterator[Factor]:
    """The values that are multiplied and divided to make `product`, from left to right."""
    pending = [Factor((product,), divides=False)]
    while pending:
        path, divides = factor = pending.pop()
        node = factor.node
        if node.name in ("mul", "div"):
            flips = [False, node.name == "div"]
        elif node.name == "integer_pow" and node.params["y"] == -1:
            flips = [True]
        elif _is_transparent(node):
            flips = [False]
        else:
            yield factor
            continue
        operands = zip(node.data, flips, strict=True)
        pending += reversed([Factor((*path, x), divides != flip) for x, flip in operands])


def terms(total: Node) -> Iterator[Path]:
    """The way down to each value that is added or subtracted to make `total`."""
    pending: list[Path] = [(total,)]
    while pending:
        path = pending.pop()
        node = path[-1]
        if node.name in ("add", "sub", "neg") or _is_transparent(node):
            pending += [(*path, operand) for operand in node.data]
        else:
            yield path


def is_fixed(scale: Node) -> bool:
    """Whether `scale` is constant, but for a running variance that is passed as an input."""
    return not scale.varying or all(
        _is_running_deviation(f) for f in factors(scale) if f.node.varying
    )


def is_centred(product: Node) -> bool:
    """Whether `product` scales an `x - mean`, as only the unfolded form of a batch norm does."""
    return any(
        node.name == "sub" and 0 < len(node.inputs[1].axes) < max(len(node.shape), 2)
        for node in _scaled(product)
    )


def is_self_normalized(product: Node) -> bool:
    """Whether `product` is standardized by a mean or a spread that is computed from the inputs."""
    for node in _scaled(product):
        match node.name, node.inputs:
            case "div", [x, spread] if _is_measured(spread, x):
                return True
            case "sub", [x, mean] if mean.axes < x.axes and _is_measured(mean, x):
                return True
            case "exp", [power] if node.axes < product.axes and _is_log_of_measured(power):
                return True
            case _, [spread, *_] if _is_negative_power(node) and _is_measured(spread):
                return True
    return False


def _is_running_deviation(factor: Factor) -> bool:
    is_inverse_root = factor.is_root and (factor.divides or factor.node.name != "sqrt")
    return is_inverse_root and len(factor.node.axes) <= 1 and not _is_measured(factor.node)


def _is_negative_power(node: Node) -> bool:
    if node.name == "pow":
        return holds(node.inputs[1], lambda exponent: exponent < 0)
    return node.name == "rsqrt" or (node.name == "integer_pow" and node.params["y"] < 0)


def _is_log_of_measured(power: Node) -> bool:
    """As in `exp(-0.5 * log(variance))`."""
    parts = [beneath(factor.node, ["neg"]) for factor in factors(beneath(power, ["neg"]))]
    return any(part.name == "log" and _is_measured(part) for part in parts)


def _is_transparent(node: Node) -> bool:
    """Whether to look through `node`. A selection from stored values is itself the operand."""
    is_known = not any(index.varying for index in node.inputs[1:])
    return node.name in KEEPING or (node.name in SELECTING and is_known and not node.stored)


def _scaled(product: Node) -> Iterator[Node]:
    """The varying values that are multiplied into `product`, perhaps masked or bounded first."""

    def operands(node: Node) -> list[Node]:
        is_product = node.name in ("mul", "div", "join") or node.name in MOVING
        is_guard = node.name in _GUARDS and rectified(node) is None
        return [x for x in node.data if x.varying] if is_product or is_guard else []

    return walk([product], operands)


def _is_measured(statistic: Node, activation: Node | None = None) -> bool:
    """Whether `statistic` takes more than elementwise ops on the inputs and on `activation`."""

    def is_local(node: Node) -> bool:
        return node.name in ELEMENTWISE or node.name in MOVING or node.name == "input"

    def operands(node: Node) -> list[Node]:
        return [x for x in node.inputs if x.varying and x is not activation]

    return statistic.varying and not all(map(is_local, walk([statistic], operands)))
