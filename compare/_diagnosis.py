"""From outputs that differ to the ops that cause it."""

from collections.abc import Callable, Sequence
from typing import Any

from compare import _findings as findings
from compare._causes import Kind
from compare._difference import eps
from compare._effects import Symptom, ranked
from compare._lockstep import Lockstep, Pair
from compare._narrow import narrowed
from compare._replay import RecordedSide
from compare._report import Finding, OpError
from compare._side import Side
from compare._verdict import Output
from jaxops.program import Op

Callback = Callable[[Op, list[Any]], object]

_ALWAYS_WORTH_KNOWING = (Kind.PRODUCT_PRECISION, Kind.ORDER, Kind.FAULT)


class Diagnosis:
    """An op-by-op run of two sides on some inputs, and what can be learnt from it."""

    def __init__(
        self,
        sides: Sequence[Side],
        inputs: Sequence[Any],
        differing: Sequence[int],
        before_op: Callback | None,
    ) -> None:
        self.sides, self.inputs = sides, inputs
        # The finer side is the yardstick, whichever of the two the user calls the reference.
        self.swapped = sides[0].coarseness > sides[1].coarseness
        base, other = sides[::-1] if self.swapped else sides

        def show(op: Op, pairs: list[Pair]) -> object:
            return before_op and before_op(op, [pair[self.swapped] for pair in pairs])

        self.program = base.local
        self.run = Lockstep(base.kernels, other.kernels, before_op and show)
        pairs = self.run.walk(self.program, self.run.enter(inputs), "comparing op by op")
        self.replays = [{i: pairs[i][side != self.swapped] for i in differing} for side in range(2)]
        """The differing outputs of the reference and of the candidate, when run op by op."""

    def op_errors(self) -> tuple[OpError, ...]:
        return tuple(map(findings.op_error, self.run.worst.values()))

    def product_lines(self) -> set[str]:
        return {line for line, _, kind in self.run.suspects if kind == Kind.PRODUCT_PRECISION}

    def harmless(self) -> list[Finding]:
        """Ops that differ beyond rounding, although the outputs agree."""
        suspects = sorted(self.run.suspects.values(), key=lambda suspect: -suspect.worst.made)
        return [
            findings.of_suspect(suspect, None, self.swapped)
            for suspect in suspects
            if suspect.kind in _ALWAYS_WORTH_KNOWING
            and suspect.difference.outside
            and suspect.worst.made > eps(suspect.worst.op.out_types[0].dtype) ** (2 / 3)
        ]

    def causes(self, outputs: Sequence[Output], given: Sequence[Any]) -> list[Finding]:
        """What makes the outputs differ, the most effect first. `given` are the user's inputs."""
        symptom = Symptom(outputs)
        first, second = self.replays
        share = symptom.share(first, second)
        if self.run.parted or share > 0.5 or (share > 0.05 and symptom.shows(first, second)):
            base = self.replays[self.swapped]
            if effects := ranked(self.program, self.inputs, self.run.suspects, base, symptom):
                return [findings.of_suspect(*each, self.swapped) for each in effects]
        return [self._as_a_whole(outputs[symptom.worst], symptom, given)]

    def _as_a_whole(self, output: Output, symptom: Symptom, given: Sequence[Any]) -> Finding:
        """The ops agree, so one side's whole run departs from its own op-by-op run."""
        index = symptom.worst
        shares = [
            symptom.share({index: whole}, replay, only=index)
            for whole, replay in zip(output.pair, self.replays, strict=True)
        ]
        which = int(shares[1] >= shares[0])
        side, replay = self.sides[which], self.replays[which]

        def shows(array: Any) -> bool:
            return symptom.share({index: array}, replay, only=index) > shares[which] / 4

        kind = Kind.FUSION
        if shares[which] < 0.05:
            kind, why = Kind.AMPLIFIED, "The error builds up over many ops, and none stands out."
        elif isinstance(side, RecordedSide):
            kind = kind if side.has_every_op else Kind.MISMATCH
            why = "No op that the recording holds differs."
        elif ops := narrowed(side, given, index, shows):
            how = "compiled and sharded" if side.is_spread(given) else "compiled as one"
            return findings.of_fusion(output, ops, f"{how} on {side.label}", shares[which])
        elif side.backend.jit:
            why = f"No single op differs: it takes the whole function, compiled on {side.label}."
        else:
            kind = Kind.MISMATCH
            why = "No op differs, but an eager call is not what tracing saw: is the function pure?"
        return findings.of_output(self.program, index, output, kind, why)
