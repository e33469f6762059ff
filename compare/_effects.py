"""Rank suspects by experiment: how much of the difference does each cause on its own?"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compare import _primitives as primitives
from compare._causes import Kind
from compare._difference import errors
from compare._host import to_host
from compare._stepwise import Single
from compare._suspects import Suspect, Suspects
from compare._verdict import Output, worst_of
from jaxops.program import Op, Program

_WATCHED = 4096  # elements of each output
_UNBOUNDED = 1e6  # tolerances: what a NaN or a wrong integer counts for
_ENOUGH_TRIALS, _MOST_TRIALS = 6, 32
_STALL_RUNS = 8
_NEGLIGIBLE = 0.02


class Symptom:
    """The output elements that disagree, and by how many tolerances."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._watched = {}
        for index, output in enumerate(outputs):
            if output.leaf.differs:
                where, error, allowed = output.outside()
                excess = _in_tolerances(error, allowed)
                keep = np.argpartition(-excess, min(_WATCHED, excess.size - 1))[:_WATCHED]
                self._watched[index] = where[keep], allowed[keep], excess[keep]
        self.worst = worst_of(outputs)

    def share(self, first: Any, second: Any, only: int | None = None) -> float:
        """How much of the symptom two runs' outputs show between them, from 0 to 1."""
        shown = total = 0.0
        for index in self._watched if only is None else [only]:
            observed = self._watched[index][2]
            shown += np.square(np.minimum(self._excess(first, second, index), observed)).sum()
            total += np.square(observed).sum()
        return math.sqrt(shown / total)

    def shows(self, first: Any, second: Any) -> bool:
        """Whether two runs' outputs are out of tolerance at any of those elements."""
        return any(self._excess(first, second, index).max() > 1 for index in self._watched)

    def _excess(self, first: Any, second: Any, index: int) -> np.ndarray:
        where, allowed, _ = self._watched[index]
        a, b = (to_host(run[index]).reshape(-1)[where] for run in (first, second))
        return _in_tolerances(errors(a, b), allowed)


def _in_tolerances(error: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.minimum(np.where(error > 0, error.astype(float) / allowed, 0), _UNBOUNDED)


def ranked(
    program: Program,
    inputs: Sequence[Any],
    suspects: Suspects,
    base: Mapping[int, Any],
    symptom: Symptom,
) -> list[tuple[Suspect, float]]:
    """The suspects that move the outputs, each with its share of the symptom, largest first.

    Ops that only round are tried last, and only if nothing else explains the symptom.
    """
    queue = sorted(suspects.values(), key=_severity, reverse=True)
    unusual = [suspect for suspect in queue if not _only_rounds(suspect)]
    usual = [_as_rounding(suspect) for suspect in queue if _only_rounds(suspect)]
    effects: list[tuple[Suspect, float]] = []
    for group in unusual, usual:
        for tried, suspect in enumerate(group[:_MOST_TRIALS]):
            if tried >= _ENOUGH_TRIALS and _explained(effects) > 0.9:
                break
            trial = _Inject(suspects, suspect).walk(program, inputs, "ranking causes")
            effects.append((suspect, symptom.share(trial, base)))
            del trial  # or it would stay in memory beside the next
        if _explained(effects) > 0.25:
            break
    largest = max((effect for _, effect in effects), default=0)
    effects = [(suspect, effect) for suspect, effect in effects if effect > _NEGLIGIBLE * largest]
    return sorted(effects, key=lambda each: (-round(_weight(*each), 2), min(each[0].paths)))


def _severity(suspect: Suspect) -> tuple[bool, float]:
    error = suspect.worst.inherited if suspect.patches else suspect.worst.made
    return bool(suspect.difference.outside), error


def _only_rounds(suspect: Suspect) -> bool:
    if suspect.patches or suspect.is_exposed or suspect.difference.outside:
        return False
    return suspect.kind == Kind.AMPLIFIED or (
        suspect.kind == Kind.STALL and suspect.runs < _STALL_RUNS
    )


def _as_rounding(suspect: Suspect) -> Suspect:
    is_cast = suspect.worst.op.name in primitives.CASTS
    return dataclasses.replace(suspect, kind=Kind.LOSSY_CAST if is_cast else Kind.AMPLIFIED)


def _explained(effects: Sequence[tuple[Suspect, float]]) -> float:
    return math.hypot(*(effect for _, effect in effects))


def _weight(suspect: Suspect, effect: float) -> float:
    """An op that only exposes an error yields to one that makes most of it.

    One that has a particular fault to show wins a near tie.
    """
    return effect * (0.7 if suspect.patches else 1.1 if suspect.remark else 1)


class _Inject(Single):
    """Runs the base side, but for one suspect."""

    def __init__(self, suspects: Suspects, suspect: Suspect) -> None:
        super().__init__(suspects.base)
        self.other, self.suspect = suspects.other, suspect

    def run(self, op: Op, inputs: list[Any]) -> list[Any]:
        if op.path not in self.suspect.paths:
            return self.kernels.run(op, inputs)
        patch = self.suspect.patches.get((op.path, op.iteration))
        outputs = patch or self.other.run(op, list(map(self.other.retyped, inputs)))
        return list(map(self.kernels.receive, outputs, op.out_types))
