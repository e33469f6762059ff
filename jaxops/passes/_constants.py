"""What a constant node holds, and which stored elements it was copied from."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxops.passes._node import KEEPING, MOVING, Node, beneath, walk

Elements = dict[Node, np.ndarray]
"""Flat indices into each of some arrays."""

_Steps = Mapping[Any, int]


def holds(node: Node, test: Callable[[np.ndarray], Any]) -> bool:
    """Whether `node` is a constant whose every element passes `test`, in every iteration."""
    node = beneath(node, KEEPING)
    return not node.varying and all(np.all(test(_value(node, s, {}))) for s in _iterations(node))


def copied_from(node: Node) -> list[Node]:
    """A stored node, and each node on the way to it from an array."""
    return list(walk([node], lambda n: n.data if n.name in MOVING else ()))


def elements(node: Node) -> Elements:
    """The array elements that a stored node holds in any iteration, perhaps with repeats."""
    node = beneath(node, KEEPING)
    arrays = [source for source in reversed(copied_from(node)) if source.name == "array"]
    # Number the arrays' elements consecutively, and move the numbers as the values are moved.
    starts = [0, *itertools.accumulate(array.numbering.size for array in arrays)]
    ranges = dict(zip(arrays, itertools.pairwise(starts), strict=True))
    numbers = {a: a.numbering + low if low else a.numbering for a, (low, _) in ranges.items()}
    moved = [np.ravel(_numbers(node, steps, numbers)) for steps in _iterations(node)]
    held = np.concatenate([np.empty(0, np.int32), *moved])
    return {a: held[(low <= held) & (held < high)] - low for a, (low, high) in ranges.items()}


def negative_elements(node: Node) -> Elements:
    """Those of a stored node's elements that are below zero, in order."""
    with np.errstate(invalid="ignore"):  # the comparisons of ml_dtypes warn of NaN
        found = {a: np.unique(i[np.ravel(a.value)[i] < 0]) for a, i in elements(node).items()}
    return {array: indices for array, indices in found.items() if indices.size}


def _iterations(node: Node) -> Iterator[_Steps]:
    loops = list(node.loops)
    for steps in itertools.product(*(range(loop.params["length"]) for loop in loops)):
        yield dict(zip(loops, steps, strict=True))


def _value(node: Node, steps: _Steps, known: dict[Node, np.ndarray]) -> np.ndarray:
    if node not in known:
        inputs = [_value(operand, steps, known) for operand in node.inputs]
        with np.errstate(all="ignore"):
            known[node] = np.asarray(_apply(node, inputs, steps)).astype(
                node.type.dtype, copy=False
            )
    return known[node]


def _numbers(node: Node, steps: _Steps, numbers: Elements) -> np.ndarray:
    if node in numbers:
        return numbers[node]
    data = [_numbers(operand, steps, numbers) for operand in node.data]
    indices = [_value(operand, steps, {}) for operand in node.inputs[len(data) :]]
    return np.asarray(_apply(node, data + indices, steps))


def _apply(node: Node, inputs: list[np.ndarray], steps: _Steps) -> Any:
    """The common moves are NumPy views, since JAX would compile a program for each."""
    if node.op is None:
        return node.value
    op, params = node.op, node.params
    match node.name, inputs:
        case "cast" | "convert_element_type", [x]:
            return x
        case "row", [x]:
            return x[-1 - steps[op] if params["reverse"] else steps[op]]
        case "counter", [x]:
            return x + steps[op] * np.asarray(node.value)
        case "squeeze", [x]:
            return x.reshape(node.shape)
        case "reshape", [x] if params["dimensions"] is None:
            return x.reshape(node.shape)
        case "slice", [x]:
            strides = params["strides"] or [1] * x.ndim
            return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "split", [x]:
            return np.split(x, np.cumsum(params["sizes"]), params["axis"])[node.index]
        case "unstack", [x]:
            return np.moveaxis(x, params["axis"], 0)[node.index]
        case "gather", [x, _] if x.dtype != node.type.dtype:  # numbers have no fill value
            op = op.with_params(mode=lax.GatherScatterMode.CLIP, fill_value=None)
    with jax.ensure_compile_time_eval():
        return op.bind(inputs)[node.index]
