"""What has to hold before differences mean anything."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.extend import core

from gradcheck._capture import capture
from gradcheck._causes import finding
from gradcheck._lanes import hidden_from_derivative
from gradcheck._nonfinite import Place, explain_nonfinite
from gradcheck._objective import Objective
from gradcheck._problem import Arrays, Mode, Problem
from gradcheck._rounding import CUSTOM_RULES, float_types, unit_roundoff
from gradcheck._rule_check import call_as_problem
from jaxops.program import Op, Program, is_inexact
from jaxops.report import Finding

_SAME = 1e-9  # two float64 compilations of one function differ by far less


def undifferentiable(problem: Problem, mode: Mode, error: Exception) -> Finding:
    """Why JAX refused to trace the derivative, with the custom rule at fault if there is one."""
    reason = " ".join(str(error).split("\n\n")[0].split())
    message = (
        f"JAX cannot differentiate the function in {mode} mode: {type(error).__name__}: {reason}"
    )
    for op in _rules(problem.program):
        zeros = [
            np.zeros(t.shape, t.dtype) if is_inexact(t) else jax.numpy.zeros(t.shape, t.dtype)
            for t in op.in_types
        ]
        try:
            call_as_problem(op, zeros, [True] * len(zeros)).trace_derivative(mode)
        except type(error):
            return finding("no_derivative", op, message)
        except Exception:  # it fails for a reason of its own, such as an argument it never gets
            continue
    culprits = (op for op in problem.program.ops() if op.name == "while" or "callback" in op.name)
    if op := next((op for op in culprits if not hidden_from_derivative(op)), None):
        return finding(
            "no_derivative", op, message + (" Try `mode='forward'`." * (op.name == "while"))
        )
    return _general(problem, "no_derivative", message)


def malformed(problem: Problem, derivative: Program) -> Iterator[Finding]:
    for name, traced in ("function", problem.program), ("derivative", derivative):
        try:
            core.check_jaxpr(traced.jaxpr.jaxpr)
        except core.JaxprTypeError as error:
            reason = str(error).splitlines()[0]
            yield _general(problem, "malformed", f"The {name}'s program is ill-typed: {reason}")


def nonfinite_value(objective: Objective, native: Arrays, seeds: Arrays) -> Iterator[Finding]:
    """`native` are the derivative program's results in the user's own types."""
    for result, wide in enumerate(objective.baseline.outputs):
        output = np.asarray(native[result]).reshape(-1)
        if len(bad := np.flatnonzero(~np.isfinite(output))):
            place = Place(result, bad[0], f"That makes the function's value {output[bad[0]]}.")
            only_narrow = bool(np.isfinite(wide).all())
            yield explain_nonfinite(objective.problem, objective.mode, seeds, place, only_narrow)
            return


def inconsistent(objective: Objective) -> Iterator[Finding]:
    """The function has to give one value: twice, traced anew, and under differentiation."""
    problem, outputs = objective.problem, objective.baseline.outputs
    remedy = "Make it pure: fix its random keys and draw no numbers from NumPy or Python."
    if gap := _gap(outputs, objective.outputs(objective.point), _SAME + 64 * objective.roundoff):
        message = f"Two runs at the same point differ by {gap:.3g}. {remedy}"
        callbacks = [op for op in objective.kept if "callback" in op.name]
        callbacks += [op for op in problem.program.ops() if "callback" in op.name]
        yield (
            finding("nondeterministic", callbacks[0], message)
            if callbacks
            else _general(problem, "nondeterministic", message)
        )
    elif _gap(outputs, objective.differentiated_outputs, _SAME + 64 * objective.roundoff):
        inputs, rules = objective.point + objective.fixed, objective.engine.rules()
        again = dataclasses.replace(problem).program.run(inputs, rules)
        if gap := _gap(outputs, again, _SAME + 64 * objective.roundoff):
            message = f"Two calls at the same point differ by {gap:.3g}. {remedy}"
            yield _general(problem, "nondeterministic", message)
        else:
            yield from _forward_passes(objective)


def _forward_passes(objective: Objective) -> Iterator[Finding]:
    traced, engine = objective.problem.program, objective.engine
    ops = _rules(traced)
    captured = capture(traced, objective.point + objective.fixed, ops, engine.rules(), limit=8)
    for op, calls in zip(ops, captured, strict=True):
        for inputs in calls:
            call = call_as_problem(op, inputs, [True] * len(inputs))
            if not call.variables:
                continue
            derivative = call.trace_derivative(objective.mode)
            local = Objective(call, derivative, objective.mode, engine, objective.seed)
            rounding = _SAME + 16 * unit_roundoff(float_types([op]))
            if gap := _gap(local.baseline.outputs, local.differentiated_outputs, rounding):
                yield finding(
                    "forward_pass",
                    op,
                    f"Under differentiation `{op.function}` returns another value than it does "
                    f"alone, by up to {gap:.3g}. Make the rule's first result what the function returns.",
                )
                return


def unused(objective: Objective) -> list[str]:
    """The variables that have no gradient, and whose values make no difference."""
    found = []
    for leaf in np.flatnonzero(objective.leaf_norms == 0):
        along = objective.direction(0, 1.0, [leaf])
        if not objective.changes(along, np.array([[0.5, -0.5]]))[1].any():
            found.append(objective.variables[leaf].path)
    return found


def _rules(traced: Program) -> list[Op]:
    ops = (op for op in traced.ops() if op.name in CUSTOM_RULES and not hidden_from_derivative(op))
    return list({(op.source, op.function): op for op in ops}.values())


def _gap(first: Sequence[np.ndarray], second: Sequence[np.ndarray], tolerance: float) -> float:
    """The largest difference that is more than `tolerance` of the outputs' size, or 0."""
    pairs = [(a, np.asarray(b)) for a, b in zip(first, second, strict=True) if a.size]
    size = max((np.abs(a[np.isfinite(a)]).max(initial=0) for a, _ in pairs), default=0)
    gap = max((np.nan_to_num(np.abs(a - b)).max() for a, b in pairs), default=0)
    return float(gap) if gap > tolerance * size else 0.0


def _general(problem: Problem, kind: str, message: str) -> Finding:
    return Finding(kind=kind, name="function", source=problem.program.site.source, message=message)
