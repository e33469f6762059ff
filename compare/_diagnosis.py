"""From outputs that differ to the ops, the lines and the remedies."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from compare import _primitives as primitives
from compare._causes import Kind
from compare._difference import eps, measure
from compare._effects import Symptom, ranked
from compare._lockstep import Lockstep, Pair
from compare._narrow import narrowed
from compare._replay import RecordedSide
from compare._report import Finding, OpError, finding_at, iteration_of, shapes_of, situation
from compare._side import Side
from compare._suspects import Suspect
from compare._verdict import Output
from jaxops.program import PRODUCTS, Op, Proceed, Program, Rule, bodies
from jaxops.report import counted

Callback = Callable[[Op, list[Any]], object]

_ALWAYS_WORTH_KNOWING = (Kind.PRODUCT_PRECISION, Kind.ORDER, Kind.FAULT)


class Diagnosis:
    """An op-by-op run of two sides on some inputs, and what can be learnt from it."""

    def __init__(
        self, reference: Side, candidate: Side, inputs: Sequence[Any], before_op: Callback | None
    ) -> None:
        self.sides, self.inputs = (reference, candidate), inputs
        # The finer side is the yardstick, whichever of the two the user calls the reference.
        self.swapped = reference.coarseness > candidate.coarseness
        base, other = self.sides[::-1] if self.swapped else self.sides

        def show(op: Op, pairs: list[Pair]) -> object:
            return before_op and before_op(op, [pair[self.swapped] for pair in pairs])

        self.program = base.local
        self.run = Lockstep(base.kernels, other.kernels, before_op and show)
        pairs = self.run.walk(self.program, self.run.enter(inputs), "comparing op by op")
        self.replays = [[pair[i != self.swapped] for pair in pairs] for i in range(2)]
        """The outputs of the reference and of the candidate, when run op by op."""

    def op_errors(self) -> tuple[OpError, ...]:
        return tuple(
            OpError(
                r.op.name,
                r.op.source,
                r.op.scope,
                shapes_of(r.op),
                iteration_of(r.op),
                r.made,
                r.inherited,
            )
            for r in self.run.worst.values()
        )

    def harmless_findings(self) -> list[Finding]:
        """Ops that differ beyond rounding, although the outputs agree."""
        suspects = [
            suspect
            for suspect in self.run.suspects.values()
            if suspect.kind in _ALWAYS_WORTH_KNOWING
            and suspect.difference.outside
            and suspect.worst.made > eps(suspect.worst.op.out_types[0].dtype) ** (2 / 3)
        ]
        return [self._finding(s, None) for s in sorted(suspects, key=lambda s: -s.worst.made)]

    def findings(self, outputs: Sequence[Output], placed: Sequence[Any]) -> list[Finding]:
        """The causes of the outputs' difference, the one with the most effect first."""
        symptom = Symptom(outputs)
        share = symptom.share(*self.replays)
        if self.run.parted or share > 0.5 or (share > 0.05 and symptom.shows(*self.replays)):
            effects = ranked(
                self.program, self.inputs, self.run.suspects, self.replays[self.swapped], symptom
            )
            return [self._finding(*each) for each in effects]
        return [self._fusion(outputs, symptom, placed)]

    def product_lines(self) -> set[str]:
        return {
            s.worst.op.source
            for s in self.run.suspects.values()
            if s.kind == Kind.PRODUCT_PRECISION
        }

    def _finding(self, suspect: Suspect, effect: float | None) -> Finding:
        difference = suspect.difference.swapped() if self.swapped else suspect.difference
        inputs = (
            "With inputs that differ only by rounding" if suspect.patches else "On identical inputs"
        )
        what = f"{inputs}, {situation(suspect.worst.op)} gives {difference}."
        alone = (
            "it" if len(suspect.paths) == 1 else f"the {len(suspect.paths)} such ops on this line"
        )
        if effect is None:
            what += " The outputs stay within their tolerance."
        else:
            what += f" Alone, {alone} give{'s' * (alone == 'it')} {effect:.0%} of the outputs' difference."
        details = {
            "made": suspect.worst.made,
            "inherited": suspect.worst.inherited,
            "effect": effect,
        }
        return finding_at(suspect.worst.op, suspect.kind, what, difference=difference, **details)

    def _fusion(
        self, outputs: Sequence[Output], symptom: Symptom, placed: Sequence[Any]
    ) -> Finding:
        index, output = symptom.worst, outputs[symptom.worst]
        shares = [
            symptom.share({index: whole}, replay, only=index)
            for whole, replay in zip(output.pair, self.replays, strict=True)
        ]
        which = int(shares[1] >= shares[0])
        side, replay = self.sides[which], self.replays[which]

        if isinstance(side, RecordedSide):
            what = f"`{output.path}` is {output.leaf.difference}, but no recorded op differs. "
            what += "Either the function has changed, or the recorded run fused its ops otherwise."
            kind = Kind.FUSION if side.has_every_op else Kind.MISMATCH
            return finding_at(
                maker_of(self.program, index), kind, what, difference=output.leaf.difference
            )

        def shows(array: Any) -> bool:
            return symptom.share({index: array}, replay, only=index) > shares[which] / 4

        ops = narrowed(side, placed, index, shows)
        names = tuple(f"{op.name} at {os.path.basename(op.source)}" for op in ops)
        how = "compiled and sharded" if side.is_spread(placed) else "compiled"
        what = f"No single op differs: `{output.path}` is {output.leaf.difference} only when "
        if ops:
            listed = ", ".join(names[:8]) + ", ..." * (len(ops) > 8)
            what += f"{counted(len(ops), 'op')} on {side.label} {'are' if len(ops) > 1 else 'is'} {how} together: {listed}."
        else:
            what += f"the function is {how} as a whole on {side.label}."
        rounding = [op for op in ops if primitives.roundings(op)]
        op = (rounding or ops or [maker_of(self.program, index)])[-1]
        return finding_at(
            op,
            Kind.FUSION,
            what,
            difference=output.leaf.difference,
            ops=names,
            effect=shares[which],
        )


def replica_finding(program: Program, outputs: Sequence[Output]) -> Finding | None:
    """A finding if the copies of some output differ from one another."""
    for index, output in enumerate(outputs):
        for first, *others in () if output.leaf.agrees else (output.candidates, output.references):
            for number, copy in enumerate(others, 1):
                difference = measure(first, copy, output.tolerance)
                if difference.outside:
                    what = (
                        f"Replica {number} of `{output.path}` holds {difference.candidate:.9g} at "
                        f"{list(difference.index)}, where replica 0 holds {difference.reference:.9g}."
                    )
                    maps = [op for op in program.ops() if op.name == "shard_map"]
                    op = maker_of(program, index)
                    op = next(
                        (m for m in maps if m.path == op.path[: len(m.path)]),
                        maps[-1] if maps else op,
                    )
                    return finding_at(op, Kind.REPLICAS, what, difference=difference)
    return None


def maker_of(program: Program, output: int) -> Op:
    """The innermost op that returns this output, or else the program's last."""
    jaxpr, site, found = program.jaxpr, program.site, None
    while True:
        var = jaxpr.jaxpr.outvars[output]
        makers = [
            (i, eqn) for i, eqn in enumerate(jaxpr.eqns) if any(var is out for out in eqn.outvars)
        ]
        if not makers:
            return found
        found = Op(makers[0][1], makers[0][0], site)
        if len(bodies(found)) != 1:
            return found
        jaxpr, site, output = bodies(found)[0], found.inside(), found.eqn.outvars.index(var)


class HighestPrecision(Rule):
    """Asks for full float32 products at some lines."""

    def __init__(self, lines: set[str]) -> None:
        self.lines = lines

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        if op.name in PRODUCTS and op.source in self.lines:
            op = op.with_params(precision=(lax.Precision.HIGHEST,) * 2)
        return proceed(op, inputs)


def with_cure(finding: Finding, lines: set[str], cured: bool) -> Finding:
    if finding.kind != Kind.PRODUCT_PRECISION:
        return finding
    where = "this line" if len(lines) == 1 else f"all {len(lines)} such lines"
    outcome = (
        "cured it: the outputs agree" if cured else "did not cure it: the outputs still differ"
    )
    message = f"{finding.message} A rerun with the highest precision at {where} {outcome}."
    return dataclasses.replace(finding, message=message, cured=cured)
