"""Name what makes a derivative differ from the differences."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from gradcheck._attribution import Share, attribute
from gradcheck._capture import capture
from gradcheck._config import Config
from gradcheck._judge import Verdicts
from gradcheck._objective import Objective
from gradcheck._probes import Elements
from gradcheck._rounding import CUSTOM_RULES
from gradcheck._rule_check import RuleCheck, call_as_problem, check_rule
from jaxops.program import Op, is_inexact, is_users
from jaxops.report import Finding, shortened

SOLVER_TOLERANCE = "solver_tolerance"

_MOST_CAUSES = 4
_MOST_RULES = 16
_CALLS_TRIED = 8
_MASKS = ("select_n", "cond", "mul", "div", "gather", "scatter")
_KINKS = ("abs", "clamp", "max", "min", "reduce_max", "reduce_min", "sign", "sort", "top_k")
_DECLARE = "If it is meant to differ, pass `surrogates=[{!r}]`."


def finding(kind: str, op: Op, message: str) -> Finding:
    name = op.function if op.name in CUSTOM_RULES else op.name
    return Finding(kind=kind, name=name or op.name, source=op.source, message=message)


def find_causes(
    objective: Objective, element: Elements, verdict: Verdicts, config: Config
) -> list[Finding]:
    """Findings for one wrong element, the likeliest first."""
    search = _Search(objective, element, verdict, config)
    try:
        shares = attribute(objective, element, search.step, search.gap)
    except Exception:  # the gated program needs reverse mode, which not every function has
        shares = []
    first_of_each: dict[tuple[str, str | None], Share] = {}
    for share in shares:
        first_of_each.setdefault((share.op.source, share.op.function or share.op.name), share)
    findings = [
        f for share in islice(first_of_each.values(), _MOST_CAUSES) for f in search.explain(share)
    ]
    findings = findings or list(search.wrong_rules(list(objective.problem.program.ops()), ()))
    return list({(f.name, f.source): f for f in findings}.values())


@dataclasses.dataclass(frozen=True)
class _Search:
    objective: Objective
    element: Elements
    verdict: Verdicts
    config: Config

    @property
    def step(self) -> float:
        return float(self.verdict.step[0])

    @property
    def gap(self) -> float:
        return float(self.verdict.analytic[0] - self.verdict.numeric[0])

    def explain(self, share: Share) -> Iterator[Finding]:
        op = share.op
        effect = (
            f"{_when(share.iteration)}That puts the derivative by `{self.element.label(0)}` off by "
            f"{share.amount:.6g}."
        )
        if op.name == "stop_gradient":
            yield _stop_gradient(op, effect)
        elif op.name in CUSTOM_RULES or op.name == "custom_linear_solve":
            yield from self._rule(share, effect)
        elif op.name in _MASKS:
            yield finding(
                "mask",
                op,
                "A mask or branch takes a side at exactly this point that it does not take nearby, "
                f"and that side lacks the function's slope. {effect} Remove the special case, or "
                "give it the right slope.",
            )
        elif op.name in _KINKS:
            yield _kink(op, effect)
        else:
            yield finding(
                "derivative",
                op,
                f"The derivative that JAX uses for `{op.name}` is not its slope here. {effect} "
                "It may assume something of its input, such as symmetry, that a perturbation breaks.",
            )

    def _rule(self, share: Share, effect: str) -> Iterator[Finding]:
        op, library = share.op, not is_users(str(share.op.definition).rpartition(":")[0])
        ops = self.objective.problem.program.ops()
        inside = [inner for inner in ops if any(o.path == op.path for o in inner.ancestors)]
        if library or op.name not in CUSTOM_RULES:
            # A solver differentiates the user's function with the user's rules.
            culprits = list(
                self.wrong_rules([o for o in inside if _is_users_rule(o)], share.iteration)
            )
            stops = (o for o in inside if o.name == "stop_gradient" and o.written_in)
            if culprits := culprits or [_stop_gradient(stop, effect) for stop in stops]:
                yield from culprits
                return
            if any(inner.name == "while" for inner in inside) and self._is_slight():
                yield finding(
                    SOLVER_TOLERANCE,
                    op,
                    "This solver is differentiated as if it were exact, and it stops short of "
                    f"that. {effect} Tighten its tolerance, and check again.",
                )
                return
        [checked] = self._check([op], share.iteration)
        if checked.faults or not checked.on_kink:
            yield _wrong_rule(op, checked, share.iteration, effect)
        else:
            yield _kink(op, effect)

    def _is_slight(self) -> bool:
        return (
            abs(self.gap) < 0.01 * np.linalg.norm(self.objective.leaf_norms) / self.element.scale[0]
        )

    def wrong_rules(self, ops: Sequence[Op], iteration: tuple[int, ...]) -> Iterator[Finding]:
        """Check each custom rule among `ops` on its own, the user's first."""
        distinct = {(op.source, op.function): op for op in ops if op.name in CUSTOM_RULES}
        rules = sorted(distinct.values(), key=lambda op: not _is_users_rule(op))[:_MOST_RULES]
        for op, checked in zip(rules, self._check(rules, iteration), strict=True):
            if checked.faults:
                yield _wrong_rule(op, checked, iteration, "")

    def _check(self, ops: Sequence[Op], iteration: tuple[int, ...]) -> Iterator[RuleCheck]:
        """Check each op at its first call that the element reaches, by the arguments it reaches."""
        objective, engine = self.objective, self.objective.engine
        limit = (
            1
            if len(ops) == 1 and not any(o.name == "while" for o in ops[0].ancestors)
            else _CALLS_TRIED
        )
        base, moved = (
            (
                capture(
                    objective.problem.program,
                    [*point, *objective.fixed],
                    ops,
                    engine.rules(),
                    iteration,
                    limit,
                )
                for point in (objective.point, self.element.moved(0, objective.point, self.step))
            )
            if ops
            else ([], [])
        )
        for op, calls, others in zip(ops, base, moved, strict=True):
            result = RuleCheck([], on_kink=False)
            for inputs, other in zip(calls, others, strict=False):
                triples = zip(op.in_types, inputs, other, strict=True)
                moving = [is_inexact(t) and not np.array_equal(a, b, True) for t, a, b in triples]
                if any(moving):
                    problem = call_as_problem(op, inputs, moving)
                    result = check_rule(problem, objective.mode, engine, self.config)
                    break
            yield result


def _is_users_rule(op: Op) -> bool:
    return op.name in CUSTOM_RULES and is_users(str(op.definition).rpartition(":")[0])


def _when(iteration: tuple[int, ...]) -> str:
    return f"It is worst at scan iteration {', '.join(map(str, iteration))}. " if iteration else ""


def _wrong_rule(op: Op, checked: RuleCheck, iteration: tuple[int, ...], effect: str) -> Finding:
    kind = op.name.removesuffix("_call")
    what = "; ".join(checked.faults) or "it disagrees with its function for the cotangent it gets"
    defined = f", defined at {shortened(op.definition)}," if op.definition else ""
    sentences = [
        f"The {kind} rule of `{op.function or op.name}`{defined} is wrong at this call: {what}.",
        effect or _when(iteration).strip(),
        f"Correct the rule. {_DECLARE.format(op.function)}" if op.function else "",
    ]
    return finding(kind, op, " ".join(filter(None, sentences)))


def _stop_gradient(op: Op, effect: str) -> Finding:
    place = shortened(op.source)
    return finding(
        "stop_gradient",
        op,
        f"stop_gradient cuts a path that the output does depend on. {effect} Remove it. "
        + _DECLARE.format(place),
    )


def _kink(op: Op, effect: str) -> Finding:
    return finding(
        "kink",
        op,
        "This op is exactly on its kink, and the slope that JAX picks for it does not fit those "
        f"picked for the other kinks here. {effect} Write the function in a smooth form, such as "
        "`jnp.logaddexp`, or give it a custom_jvp.",
    )
