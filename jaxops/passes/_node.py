"""One value of a program, and the kinds of op that patterns look through."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.program import Op

# Besides primitives, a node can be: an "input"; an "array" of known value; a "cast" between float
# types; a scan's current "row" or its "counter"; a "join" of the values that a loop or a branch
# may give; or a "sink" that reads values for the output or for a side effect.
RESHAPING = frozenset({"broadcast_in_dim", "cast", "reshape", "squeeze", "transpose"})
KEEPING = RESHAPING | {"rev", "row", "tile"}
SELECTING = frozenset({"dynamic_slice", "gather", "slice", "split", "unstack"})
MOVING = KEEPING | SELECTING | {"concatenate", "stack"}
_ELEMENTWISE = """abs add cast clamp convert_element_type div eq exp ge gt integer_pow le log
    logistic lt max min mul ne neg pow rsqrt select_n sqrt square sub tanh"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A value, the op that made it, and the live ops that read it."""

    name: str
    type: Any
    inputs: list[Node] = dataclasses.field(default_factory=list)
    op: Op | None = None
    index: int = 0
    """Which output of its op this is."""
    value: Any = None
    """An array's contents, or a counter's step."""
    varying: bool = False
    """Whether the value is unknown until the program runs."""
    users: list[Node] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.varying |= any(node.varying for node in self.inputs)
        # Whether every element is a copy of an element of a floating-point array.
        self.stored: bool = not self.varying and (
            all(node.stored for node in self.data)
            if self.name in MOVING
            else self.name == "array" and is_float(self.type)
        )
        # The scans in whose iterations the value differs.
        self.loops: frozenset[Any] = frozenset().union(*(node.loops for node in self.inputs))
        if self.name in ("row", "counter"):
            self.loops |= {self.op}
        # The axes along which the value differs: one, for a per-channel value.
        self.axes: frozenset[int] = self._axes()

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.type, "shape", ())

    @property
    def params(self) -> Any:
        return self.op.params if self.op else {}

    @property
    def source(self) -> str:
        return self.op.source if self.op else "<unknown>"

    @property
    def data(self) -> list[Node]:
        """The inputs without any indices."""
        return self.inputs[:1] if self.name in SELECTING else self.inputs

    @cached_property
    def numbering(self) -> np.ndarray:
        """The flat index of each element."""
        return np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)

    def other(self, operand: Node) -> Node:
        """The second of two operands, given the first."""
        left, right = self.inputs
        return right if left is operand else left

    def moved(self, axes: frozenset[int]) -> frozenset[int]:
        """Where a reshaping op puts `axes` of its input."""
        before = self.inputs[0].shape
        match self.name:
            case "broadcast_in_dim":
                return frozenset(int(self.params["broadcast_dimensions"][axis]) for axis in axes)
            case "transpose":
                return frozenset(list(self.params["permutation"]).index(axis) for axis in axes)
        order = list(self.params.get("dimensions") or ()) if self.name == "reshape" else []
        if order:
            before, axes = tuple(before[a] for a in order), frozenset(map(order.index, axes))
        # An axis spans a range of strides, and lands on the axes whose ranges overlap its own.
        spans = [_span(before, axis) for axis in axes]
        return frozenset(
            axis
            for axis, (low, high) in enumerate(_span(self.shape, a) for a in range(len(self.shape)))
            if any(max(low, start) < min(high, stop) for start, stop in spans)
        )

    def _axes(self) -> frozenset[int]:
        every = frozenset(axis for axis, size in enumerate(self.shape) if size != 1)
        if self.name in ELEMENTWISE:
            return frozenset().union(*(node.axes for node in self.inputs))
        if self.name == "tile":
            return self.inputs[0].axes
        if self.name not in RESHAPING:
            return every
        is_filled_vector = not self.inputs[0].shape and len(every) == 1  # `jnp.zeros(channels)`
        return every if is_filled_vector else self.moved(self.inputs[0].axes)


def is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def is_numeric(value: Any) -> bool:
    """False for the types of random keys, tokens and references."""
    is_array = isinstance(value, jax.core.ShapedArray)
    return is_array and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def walk(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Each node that repeated `step`s reach from `start`, once."""
    pending = list(start)
    seen = set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(step(node))


def beneath(node: Node, names: Iterable[str] = RESHAPING) -> Node:
    """The value that `node` is, before any of the one-operand ops in `names`."""
    while node.name in names:
        node = node.inputs[0]
    return node


def _span(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
