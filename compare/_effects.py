"""Rank suspects by experiment: how much of the difference does each cause on its own?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from compare._causes import Kind
from compare._difference import errors
from compare._host import to_host
from compare._kernels import Kernels
from compare._lockstep import Lockstep, Suspect, in_type_of
from compare._stepwise import Walk
from compare._verdict import Output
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
            if output.leaf.difference and not output.leaf.agrees:
                where, error, allowed = output.outside()
                keep = np.argsort(-_in_tolerances(error, allowed))[:_WATCHED]
                self._watched[index] = where[keep], error[keep], allowed[keep]
        self.worst = max(self._watched, key=lambda index: outputs[index].leaf.excess)

    def share(self, first: Any, second: Any, only: int | None = None) -> float:
        """How much of the symptom two runs' outputs show between them, from 0 to 1."""
        shown = total = 0.0
        for index in self._watched if only is None else [only]:
            where, error, allowed = self._watched[index]
            a, b = (to_host(run[index]).reshape(-1)[where] for run in (first, second))
            observed = _in_tolerances(error, allowed)
            shown += np.square(np.minimum(_in_tolerances(errors(a, b), allowed), observed)).sum()
            total += np.square(observed).sum()
        return float(np.sqrt(shown / total))

    def shows(self, first: Any, second: Any) -> bool:
        """Whether two runs' outputs are out of tolerance at any of those elements."""
        return any(
            (
                errors(*(to_host(run[i]).reshape(-1)[where] for run in (first, second))) > allowed
            ).any()
            for i, (where, _, allowed) in self._watched.items()
        )


def _in_tolerances(error: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.minimum(np.where(error > 0, error.astype(float) / allowed, 0), _UNBOUNDED)


def ranked(
    program: Program, inputs: Sequence[Any], run: Lockstep, base: Sequence[Any], symptom: Symptom
) -> list[tuple[Suspect, float]]:
    """The suspects that move the outputs, each with its share of the symptom, largest first."""
    suspects = [s for s in run.suspects.values() if s.kind != Kind.STALL or _is_stall(s)]
    suspects.sort(
        key=lambda s: (not s.difference.outside, -max(s.made, s.inherited * bool(s.patches)))
    )
    plain = [s for s in suspects if s.kind == Kind.AMPLIFIED and not s.patches]
    plain += [
        _as_rounding(s) for s in run.suspects.values() if s.kind == Kind.STALL and not _is_stall(s)
    ]
    marked = [s for s in suspects if s.kind != Kind.AMPLIFIED or s.patches]
    effects: list[tuple[Suspect, float]] = []
    for group in marked, plain:
        for tried, suspect in enumerate(group[:_MOST_TRIALS]):
            if tried >= _ENOUGH_TRIALS and _explained(effects) > 0.9:
                break
            trial = _Inject(run.base, run.other, suspect).walk(program, inputs, "ranking causes")
            effects.append((suspect, symptom.share([value.array for value in trial], base)))
        if _explained(effects) > 0.25:
            break
    largest = max((effect for _, effect in effects), default=0)
    effects = [(s, effect) for s, effect in effects if effect > _NEGLIGIBLE * largest]
    return sorted(effects, key=lambda each: (-round(_weight(*each), 2), min(each[0].paths)))


def _is_stall(suspect: Suspect) -> bool:
    return suspect.runs >= _STALL_RUNS or bool(suspect.difference.outside)


def _as_rounding(suspect: Suspect) -> Suspect:
    suspect.kind = Kind.AMPLIFIED
    return suspect


def _explained(effects: Sequence[tuple[Suspect, float]]) -> float:
    return float(np.hypot.reduce([0.0, *(effect for _, effect in effects)]))


def _weight(suspect: Suspect, effect: float) -> float:
    """An op that only exposes an error yields to one that makes most of it."""
    return effect * (0.7 if suspect.patches else 1)


class _Value(NamedTuple):
    array: Any


class _Inject(Walk):
    """Runs the base side, but for one suspect."""

    def __init__(self, base: Kernels, other: Kernels, suspect: Suspect) -> None:
        self.base, self.other, self.suspect = base, other, suspect

    def lift(self, array: Any) -> _Value:
        return _Value(array)

    def carry(self, value: _Value) -> _Value:
        return _Value(in_type_of(self.base, value.array))

    def decide(self, op: Op, predicate: Any) -> Any:
        return self.adopt(predicate).array

    def step(self, op: Op, inputs: list[_Value]) -> list[_Value]:
        arrays = [value.array for value in inputs]
        if op.path not in self.suspect.paths:
            return list(map(_Value, self.base.run(op, arrays)))
        outputs = self.suspect.patches.get((op.path, op.iteration)) or self.other.run(op, arrays)
        return [
            _Value(self.base.receive(*pair)) for pair in zip(outputs, op.out_types, strict=True)
        ]
