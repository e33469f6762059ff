"""The jaxpr interpreter: one loop, and the rules that are handed to it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax.extend import core, source_info_util

from jaxops.program import _control_flow
from jaxops.program._op import Op, Site

Proceed = Callable[[Op, Sequence[Any]], list[Any]]


class Rule:
    """Changes, or only watches, how the ops of a program run.

    A rule sees every op, and so a jit or a loop before the ops inside it. Rules nest in the order
    given: `proceed` runs the op under the remaining ones. Values may be pytrees, as long as the
    rule that makes them takes them apart before an op without bodies proceeds.
    """

    stepwise: bool = False
    """Run loops and branches in Python, so that this rule sees concrete values at each iteration.
    `shard_map` cannot run that way, and such a rule sees it as one op."""

    x64: bool = False
    """Whether the rule needs 64-bit types."""

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        """Return the outputs of `op`."""
        return proceed(op, inputs)

    def adopt(self, value: Any) -> Any:
        """Bring a value to this rule's form, if it is not there yet.

        Called where types have to agree: on the program's inputs and outputs, on what loops carry
        and on what branches return. Constants reach `apply` as they were traced.
        """
        return value

    def decide(self, op: Op, predicate: Any) -> Any:
        """Reduce the predicate of a `cond` or `while` to the one array that steers it."""
        return predicate


def evaluate(
    jaxpr: core.ClosedJaxpr, inputs: Sequence[Any], rules: Sequence[Rule], site: Site
) -> list[Any]:
    """Run each equation of `jaxpr` under `rules`."""
    body = jaxpr.jaxpr
    values = dict(zip([*body.constvars, *body.invars], [*jaxpr.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for index, (eqn, dead) in enumerate(zip(body.eqns, _dead_after(body), strict=True)):
        op = Op(eqn, index, site)
        # New equations keep the old ones' lines, so that a replay can be traced and blamed in turn.
        scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(op.traceback, name_stack=scope):
            outputs = run_op(op, [read(atom) for atom in eqn.invars], rules)
        values.update(zip(eqn.outvars, outputs, strict=True))
        for var in dead:
            del values[var]
    return [read(atom) for atom in body.outvars]


def run_op(op: Op, inputs: Sequence[Any], rules: Sequence[Rule]) -> list[Any]:
    """Run one op, and any ops inside it, under `rules`."""
    proceed: Proceed = partial(_execute, rules=rules)
    for rule in reversed(rules):
        proceed = partial(rule.apply, proceed=proceed)
    return proceed(op, inputs)


def _execute(op: Op, inputs: Sequence[Any], rules: Sequence[Rule]) -> list[Any]:
    enter = _control_flow.HANDLERS.get(op.name)
    if enter is None:
        return op.bind(inputs)
    with op.eqn.ctx.manager:
        return list(enter(op, list(inputs), Replay(rules)))


class Replay:
    """A set of rules, as control flow uses it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.stepwise = any(rule.stepwise for rule in rules)

    def run(self, jaxpr: core.ClosedJaxpr, inputs: Sequence[Any], site: Site) -> list[Any]:
        return evaluate(jaxpr, inputs, self.rules, site)

    def adopt(self, values: Sequence[Any]) -> list[Any]:
        for rule in reversed(self.rules):
            values = [rule.adopt(value) for value in values]
        return list(values)

    def decide(self, op: Op, predicate: Any) -> Any:
        for rule in self.rules:
            predicate = rule.decide(op, predicate)
        return predicate

    def staged(self) -> "Replay":
        """The rules that can work on traced values."""
        return Replay([rule for rule in self.rules if not rule.stepwise])


_LIFETIMES: weakref.WeakKeyDictionary[core.Jaxpr, list[list[core.Var]]]
_LIFETIMES = weakref.WeakKeyDictionary()


def _dead_after(jaxpr: core.Jaxpr) -> list[list[core.Var]]:
    """For each equation, the variables that nothing reads later."""
    if jaxpr not in _LIFETIMES:
        last = {
            var: index
            for index, eqn in enumerate(jaxpr.eqns)
            for var in (*eqn.invars, *eqn.outvars)
            if isinstance(var, core.Var)
        }
        returned = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
        dead: list[list[core.Var]] = [[] for _ in jaxpr.eqns]
        for var in last.keys() - returned:
            dead[last[var]].append(var)
        _LIFETIMES[jaxpr] = dead
    return _LIFETIMES[jaxpr]
