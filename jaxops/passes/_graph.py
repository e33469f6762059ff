"""A program as one flat graph of values, in which calls and loops hide nothing."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxops.passes._node import Node, is_float, is_numeric, walk
from jaxops.program import Op, Proceed, Program, Rule, bodies, evaluate, scan_layout

_IDENTITIES = """copy device_put layout_constraint name optimization_barrier pvary reshard
    sharding_constraint stop_gradient"""
IDENTITIES = frozenset(_IDENTITIES.split())
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Graph(Rule):
    """Replays a program on nodes in place of arrays.

    Args:
        program: The program.
        params: The values of its first inputs. These count as constants, and the rest vary.
    """

    def __init__(self, program: Program, params: Sequence[Any]) -> None:
        self._nodes: list[Node] = []
        self._effects: list[Node] = []
        self.closed_over: dict[int, Node] = {}
        """The program's constants, by the `id` of their values."""
        self.in_derivatives: set[Node] = set()
        """The constants that a function with a custom derivative closes over."""

        types = program.jaxpr.in_avals
        self.params = {self._array(p, types[i]): i for i, p in enumerate(params)}
        inputs = [Node("input", aval, varying=True) for aval in types[len(params) :]]
        outputs = evaluate(program.jaxpr, [*self.params, *inputs], [self], program.site)
        result = Node("sink", None, self._lift(outputs, program.jaxpr.out_avals))

        live = set(walk([result, *self._effects], lambda node: node.inputs))
        for node in filter(live.__contains__, [*self._nodes, result]):
            for operand in dict.fromkeys(node.inputs):
                operand.users.append(node)
        needed = set(walk([result], lambda node: node.inputs))
        self.nodes = [node for node in self._nodes if node in needed]
        """The computed values that reach the output, in program order."""

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Node]:
        nodes = self._lift(inputs, op.in_types)
        if op.name in CUSTOM_DERIVATIVES:
            self.in_derivatives.update(nodes[: op.params["num_consts"]])
        if any(outer.name in CUSTOM_DERIVATIVES for outer in op.ancestors):
            self.in_derivatives.update(n for n, x in zip(nodes, inputs, strict=True) if n is not x)
        match op.name:
            case name if name in IDENTITIES:
                return nodes
            case "scan":
                return self._scan(op, nodes)
            case "while":
                return self._while(op, nodes)
            case "cond":
                branches = [self._enter(op, nodes[1:], n) for n in range(len(bodies(op)))]
                options = zip(op.out_types, *branches, strict=True)
                return [self._join(op, aval, nodes[0], *values) for aval, *values in options]
            case "shard_map":
                shards = self._enter(op, self._reshard(op, nodes, bodies(op)[0].in_avals))
                return self._reshard(op, shards, op.out_types)
            case name if bodies(op) and name != "custom_linear_solve":
                return self._enter(op, nodes)
        return self._primitive(op, nodes)

    def _primitive(self, op: Op, inputs: list[Node]) -> list[Node]:
        name, has_effects = op.name, bool(op.eqn.effects)
        if name == "convert_element_type" and all(map(is_float, op.in_types + op.out_types)):
            name = "cast"
        if has_effects:
            self._effects.append(self._add("sink", None, inputs, op))
        return [
            self._add(name, aval, inputs, op, index, varying=has_effects or not is_numeric(aval))
            for index, aval in enumerate(op.out_types)
        ]

    def _scan(self, op: Op, inputs: list[Node]) -> list[Node]:
        [body], (start, count) = bodies(op), scan_layout(op.params)
        stop = start + count
        carry = self._carry(op, body, start, inputs[start:stop])
        stacks = zip(body.in_avals[stop:], inputs[stop:], strict=True)
        rows = [self._add("row", aval, [stack], op) for aval, stack in stacks]
        outputs = self._enter(op, inputs[:start] + carry + rows)
        stacked = zip(op.out_types[count:], outputs[count:], strict=True)
        return self._close(op, carry, outputs[:count]) + [self._join(op, *y) for y in stacked]

    def _while(self, op: Op, inputs: list[Node]) -> list[Node]:
        first, start = op.params["cond_nconsts"], op.params["body_nconsts"]
        carry = self._carry(op, bodies(op)[1], start, inputs[first + start :])
        running = self._enter(op, inputs[:first] + carry)
        outputs = self._enter(op, inputs[first : first + start] + carry, body=1)
        return self._close(op, carry, outputs, *running)

    def _carry(self, op: Op, body: core.ClosedJaxpr, start: int, init: list[Node]) -> list[Node]:
        """What a loop's body receives. Of the values that change, only a scan's index is known."""
        steps = {
            (eqn.invars[0], eqn.outvars[0]): eqn.invars[1].val
            for eqn in body.eqns
            if op.name == "scan"
            and eqn.primitive.name == "add"
            and isinstance(eqn.invars[0], core.Var)
            and isinstance(eqn.invars[1], core.Literal)
        }
        carry = []
        for node, old, new in zip(
            init, body.jaxpr.invars[start:], body.jaxpr.outvars, strict=False
        ):
            if new is old:
                carry.append(node)
            elif isinstance(new, core.Var) and (old, new) in steps:
                carry.append(self._add("counter", old.aval, [node], op, value=steps[old, new]))
            else:
                carry.append(self._join(op, old.aval, node))
        return carry

    def _close(self, op: Op, carry: list[Node], after: list[Node], *running: Node) -> list[Node]:
        """Feed a body's results back to its start, and return what the loop leaves."""
        for old, new in zip(carry, after, strict=True):
            if old.name == "join" and old.op is op:
                old.inputs += [new, *running]
        return [self._join(op, n.type, n) if n.name == "counter" else n for n in carry]

    def _reshard(self, op: Op, nodes: list[Node], types: Sequence[Any]) -> list[Node]:
        pairs = zip(nodes, types, strict=True)
        return [n if n.shape == aval.shape else self._join(op, aval, n) for n, aval in pairs]

    def _enter(self, op: Op, inputs: list[Node], body: int = 0) -> list[Node]:
        jaxpr = bodies(op)[body]
        return self._lift(evaluate(jaxpr, inputs, [self], op.inside(body)), jaxpr.out_avals)

    def _join(self, op: Op, aval: Any, *inputs: Node) -> Node:
        return self._add("join", aval, list(inputs), op, varying=True)

    def _add(self, *fields: Any, **named: Any) -> Node:
        self._nodes.append(Node(*fields, **named))
        return self._nodes[-1]

    def _lift(self, values: Sequence[Any], types: Sequence[Any]) -> list[Node]:
        """Constants reach a rule as arrays, and each becomes one node however often it is read."""
        for value, aval in zip(values, types, strict=True):
            if not isinstance(value, Node) and id(value) not in self.closed_over:
                self.closed_over[id(value)] = self._array(value, aval)
        return [v if isinstance(v, Node) else self.closed_over[id(v)] for v in values]

    @staticmethod
    def _array(value: Any, aval: Any) -> Node:
        unknown = isinstance(value, jax.core.Tracer) or not is_numeric(aval)
        return Node("array", aval, value=value, varying=unknown)
