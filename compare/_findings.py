"""Put what a diagnosis has learnt into words."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from compare import _primitives as primitives
from compare._causes import ADVICE, Kind
from compare._difference import measure
from compare._report import Finding, OpError
from compare._suspects import Sighting, Suspect
from compare._verdict import Output
from jaxops.program import Op, Program, bodies
from jaxops.report import counted, listed, shortened


def of_suspect(suspect: Suspect, effect: float | None, swapped: bool) -> Finding:
    """`effect` is None if the outputs agree. `swapped` says that the reference is the coarser."""
    op, made, inherited = suspect.worst
    difference = suspect.difference.swapped() if swapped else suspect.difference
    inputs = "inputs that differ only by rounding" if suspect.patches else "identical inputs"
    what = f"On {inputs}, {_situation(op)} gives {difference}.{suspect.remark}"
    if effect is None:
        what += " The outputs stay within their tolerance."
    elif len(suspect.paths) == 1:
        what += f" Alone, it causes {effect:.0%} of the difference."
    else:
        what += f" The {len(suspect.paths)} such ops here cause {effect:.0%} of the difference."
    details = {"difference": difference, "made": made, "inherited": inherited, "effect": effect}
    return _at(op, suspect.kind, what, **details)


def of_fusion(output: Output, ops: Sequence[Op], how: str, effect: float) -> Finding:
    """`ops` are the fewest that show the difference when they are `how`, such as compiled."""
    names = tuple(f"{op.name} at {shortened(op.source)}" for op in ops)
    what = (
        f"No single op differs, but `{output.path}` is {output.leaf.difference}. That takes just "
        f"{counted(len(ops), 'op')} {how}: {listed(names)}."
    )
    rounding = [op for op in ops if primitives.roundings(op)]
    details = {"difference": output.leaf.difference, "ops": names, "effect": effect}
    return _at((rounding or ops)[-1], Kind.FUSION, what, **details)


def of_output(program: Program, index: int, output: Output, kind: Kind, why: str) -> Finding:
    """For a difference that no op can be blamed for: it goes to the op that returns the output."""
    what = f"`{output.path}` is {output.leaf.difference}. {why}"
    op = _maker_of(program, index)
    if op is None:
        return Finding(kind=kind.value, name="", source=program.site.source, message=what)
    return _at(op, kind, what, difference=output.leaf.difference)


def of_replicas(program: Program, outputs: Sequence[Output]) -> Finding | None:
    """A finding if the copies of some output differ from one another."""
    for index, output in enumerate(outputs):
        for first, *others in (output.candidates, output.references) if output.leaf.differs else ():
            for number, copy in enumerate(others, 1):
                if (worst := measure(first, copy, output.tolerance)).outside:
                    why = f"Replica {number} differs from replica 0 by {worst.absolute:.3g}."
                    finding = of_output(program, index, output, Kind.REPLICAS, why)
                    maps = any(op.name == "shard_map" for op in program.ops())
                    return dataclasses.replace(finding, name="shard_map") if maps else finding
    return None


def with_cure(finding: Finding, lines: int, cured: bool) -> Finding:
    if finding.kind != Kind.PRODUCT_PRECISION:
        return finding
    where = "this line" if lines == 1 else f"all {lines} such lines"
    outcome = "cured it" if cured else "did not cure it: the outputs still differ"
    message = f"{finding.message} A rerun with the highest precision at {where} {outcome}."
    return dataclasses.replace(finding, message=message, cured=cured)


def op_error(seen: Sighting) -> OpError:
    op = seen.op
    return OpError(
        _name(op), op.source, op.scope, _shapes(op), op.iteration, seen.made, seen.inherited
    )


def _at(op: Op, kind: Kind, what: str, **details: Any) -> Finding:
    """Say what happened at `op`, and then what to do about it."""
    details |= {"scope": op.scope, "shapes": _shapes(op), "iteration": op.iteration}
    message = f"{what} {ADVICE[kind]}"
    return Finding(kind=kind.value, name=_name(op), source=op.source, message=message, **details)


def _name(op: Op) -> str:
    """A sampler counts as one op, and `jit` would say nothing about it."""
    return f"random.{str(op.function).lstrip('_')}" if op.draws_random_numbers else op.name


def _shapes(op: Op) -> str:
    """`f32[2,3], f32[3] -> f32[2]`."""

    def short(avals: list[Any]) -> str:
        names = [aval.str_short(short_dtypes=True).lstrip("~") for aval in avals[:4]]
        return ", ".join([*names, "..."] if len(avals) > 4 else names)

    return f"{short(op.in_types)} -> {short(op.out_types)}".strip()


def _situation(op: Op) -> str:
    """`dot_general (f32[2], f32[2] -> f32[]) in Net/Dense_0 in iteration 3`."""
    parts = [f"`{_name(op)}` ({_shapes(op)})"]
    scopes = re.sub(r"\w+\(|\)", "", op.scope).split("/")  # without the transformations
    if named := "/".join(filter(None, scopes)):
        parts.append(named)
    if "transpose(" in op.scope:
        parts.append("the backward pass")
    if op.iteration:
        parts.append(f"iteration {', '.join(map(str, op.iteration))}")
    return " in ".join(parts)


def _maker_of(program: Program, output: int) -> Op | None:
    """The innermost op that returns this output; None if it is an input or a constant."""
    jaxpr, site, found = program.jaxpr, program.site, None
    while True:
        var = jaxpr.jaxpr.outvars[output]
        ops = (Op(eqn, index, site) for index, eqn in enumerate(jaxpr.eqns))
        op = next((op for op in ops if any(var is out for out in op.eqn.outvars)), None)
        if op is None or len(bodies(op)) != 1:
            return op or found
        jaxpr, site, output, found = bodies(op)[0], op.inside(), op.eqn.outvars.index(var), op
