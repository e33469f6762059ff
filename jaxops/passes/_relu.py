"""Recognize a ReLU by what it computes."""

import numpy as np

from jaxops.passes._constants import holds
from jaxops.passes._node import RESHAPING, Node, beneath, walk

_COMPARISONS = {"gt": True, "ge": True, "lt": False, "le": False}  # true if the left is larger?
_CASTS = ("cast", "convert_element_type")
_PASSING = RESHAPING | {"join"}


def feeds_only_relu(node: Node) -> bool:
    """Whether everything that reads `node`, perhaps cast or reshaped, is part of a ReLU of it."""
    copies = set(walk([node], lambda n: (user for user in n.users if user.name in _PASSING)))
    readers = {user for copy in copies for user in copy.users} - copies
    comparisons = {reader for reader in readers if reader.name in _COMPARISONS}
    masks = set(walk(comparisons, lambda n: (user for user in n.users if user.name in _CASTS)))
    readers |= {user for mask in masks for user in mask.users}
    return all(rectified(r) in copies and not _is_capped(r) for r in readers - masks)


def rectified(node: Node) -> Node | None:
    """The `x` for which `node` is `max(x, 0)`."""
    match node.name, node.inputs:
        case "max", [x, zero] if _is_zero(zero):
            return x
        case "max", [zero, x] if _is_zero(zero):
            return x
        case "clamp", [zero, x, cap] if _is_zero(zero) and holds(cap, np.isposinf):
            return x
        case "select_n", [mask, zero, x] if _is_zero(zero) and _marks_positive(mask, x) is True:
            return x
        case "select_n", [mask, x, zero] if _is_zero(zero) and _marks_positive(mask, x) is False:
            return x
        case "mul", [x, mask] if _marks_positive(mask, x):
            return x
        case "mul", [mask, x] if _marks_positive(mask, x):
            return x
    return None


def _marks_positive(mask: Node, x: Node) -> bool | None:
    """True if `mask` is `x > 0`, False if it is `x < 0`, and None if it is anything else."""
    mask = beneath(mask, _CASTS)
    if mask.name not in _COMPARISONS:
        return None
    larger, smaller = mask.inputs if _COMPARISONS[mask.name] else reversed(mask.inputs)
    for compared, zero, positive in (larger, smaller, True), (smaller, larger, False):
        if beneath(compared, ["cast"]) is beneath(x, ["cast"]) and _is_zero(zero):
            return positive
    return None


def _is_capped(relu: Node) -> bool:
    """ReLU6 and its kind do not commute with a scale."""
    caps = [user.other(relu) for user in relu.users if user.name == "min"]
    return any(not cap.varying and not holds(cap, np.isposinf) for cap in caps)


def _is_zero(node: Node) -> bool:
    return holds(node, lambda value: value == 0)
