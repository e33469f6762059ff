"""Judge the outputs of two runs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from compare import _primitives as primitives
from compare._difference import (
    Difference,
    Tolerance,
    coarser,
    eps,
    errors,
    is_float,
    measure,
    norm,
    resolution,
    typical,
    widened,
)
from compare._host import replicas
from compare._noise import DRAWS, Noise, Spread
from jaxops.program import Op, Program, bodies

_ELEMENT_MARGIN, _NORM_MARGIN = 3, 2  # over the largest draw
_GROSS = 50


@dataclasses.dataclass(frozen=True)
class Leaf:
    """How one output differs between the sides."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    """The coarser of the two."""
    difference: Difference | None
    """None if the shapes differ."""
    replica: int = 0
    """Which device's copy is the worst, for an output that several devices hold."""

    @property
    def agrees(self) -> bool:
        return self.difference is not None and not self.difference.outside

    @property
    def excess(self) -> float:
        return self.difference.excess if self.difference else math.inf


@dataclasses.dataclass
class Output:
    """One output of both sides, with the tolerance that it has been given so far."""

    path: str
    references: list[np.ndarray]
    candidates: list[np.ndarray]
    """One array for each replica."""
    tolerance: Tolerance
    leaf: Leaf = dataclasses.field(init=False)
    pair: tuple[np.ndarray, np.ndarray] = dataclasses.field(init=False)
    """The two arrays that are furthest apart."""

    def __post_init__(self) -> None:
        self.judge(self.tolerance)

    def judge(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        first, other = self.references[0], self.candidates[0]
        pairs = [(0, first, other)]
        pairs += [(n, first, copy) for n, copy in enumerate(self.candidates) if n]
        pairs += [(n, copy, other) for n, copy in enumerate(self.references) if n]
        dtype = str(coarser(first.dtype, other.dtype))
        leaves = [
            Leaf(
                self.path,
                a.shape,
                dtype,
                measure(a, b, tolerance) if a.shape == b.shape else None,
                n,
            )
            for n, a, b in pairs
        ]
        worst = max(range(len(pairs)), key=lambda index: leaves[index].excess)
        self.leaf, self.pair = leaves[worst], pairs[worst][1:]

    def outside(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The flat positions of the elements that disagree, their errors and their tolerances."""
        a, b = (array.reshape(-1) for array in self.pair)
        error, allowed = errors(a, b), self.tolerance.at(widened(a), coarser(a.dtype, b.dtype))
        where = np.flatnonzero(error > allowed)
        return where, error[where], allowed[where]


@dataclasses.dataclass(frozen=True)
class Work:
    """What it took to compute a value, along the costliest chain of ops that leads to it."""

    variance: float = math.inf
    """Of its rounding error, in units of one rounding's."""
    has_sums: bool = True
    """If so, small elements carry the errors of typical ones."""


def paired(
    paths: Sequence[str],
    references: Sequence[Any],
    candidates: Sequence[Any],
    tolerance: Tolerance | None,
    works: Sequence[Work],
) -> list[Output]:
    """Judge each output by `tolerance`, or else by one that needs no further run."""
    outputs = []
    for path, *sides, work in zip(paths, references, candidates, works, strict=True):
        first, second = map(replicas, sides)
        dtype = coarser(first[0].dtype, second[0].dtype)
        outputs.append(Output(path, first, second, tolerance or plain(first[0], dtype, work)))
    return outputs


def plain(reference: np.ndarray, dtype: np.dtype, work: Work) -> Tolerance:
    """A few ULPs, more for more work, but never over a third of the type's digits."""
    if not is_float(dtype):
        return Tolerance()
    unit, scale = eps(dtype), typical(reference)
    rtol = unit * min(2 * math.sqrt(1 + work.variance), unit ** (-1 / 3) / 2)
    flushed = min(
        resolution(dtype), scale if scale > resolution(dtype) else _peak(reference) * rtol
    )
    return Tolerance(atol=flushed + rtol * scale * work.has_sums, rtol=rtol)


def _peak(array: np.ndarray) -> float:
    size = np.abs(widened(array))
    return float(size.max(initial=0, where=np.isfinite(size)))


def allow_for_noise(outputs: Sequence[Output], noises: Sequence[Noise]) -> None:
    """Widen the tolerance of the outputs that disagree to what ordinary rounding can do."""
    doubts = {
        index: (output.tolerance, *output.outside()[:2])
        for index, output in enumerate(outputs)
        if output.leaf.difference and not output.leaf.agrees and is_float(output.pair[0].dtype)
    }
    while doubts:
        count = min(noise.count for noise in noises)
        hopeless = any(
            not output.leaf.agrees
            and (
                index not in doubts
                or (output.leaf.excess == math.inf
                and not np.isfinite(doubts[index][2]).all())
            )
            for index, output in enumerate(outputs)
        )
        for index, (tolerance, where, error) in list(doubts.items()) if count else ():
            spreads = [noise.spreads[index] for noise in noises]
            distance = norm(error)
            outputs[index].judge(_with_noise(tolerance, spreads, where, distance))
            hopeless |= (
                all(
                    distance > spread.ceiling
                    or (distance > _GROSS * spread.loudest and not spread.kinked)
                    for spread in spreads
                )
                and not outputs[index].leaf.agrees
            )
            if outputs[index].leaf.agrees:
                del doubts[index]
        if not doubts or count == DRAWS or (count and hopeless):
            return
        for noise in noises:
            noise.refine()


def _with_noise(
    tolerance: Tolerance, spreads: Sequence[Spread], where: np.ndarray, distance: float
) -> Tolerance:
    """Each element may stray further than the whole array may."""
    envelope = np.max([spread.envelope for spread in spreads], axis=0)
    envelope = _ELEMENT_MARGIN * np.maximum(envelope, typical(envelope) * (envelope > 0))
    limit = max(min(_NORM_MARGIN * spread.loudest, spread.ceiling) for spread in spreads)
    if distance > limit:
        envelope *= min(1, limit / (norm(envelope[where]) or 1))
    return dataclasses.replace(tolerance, noise=envelope)


def work_of(program: Program) -> list[Work]:
    """The work behind each output, from the program's text alone."""
    return _work(program.jaxpr, [Work(0, False)] * len(program.jaxpr.in_avals), program.site)


def _work(jaxpr: core.ClosedJaxpr, inputs: Sequence[Work], site: Any) -> list[Work]:
    known = dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Work]:
        none = Work(0, False)
        return [known.get(atom, none) if isinstance(atom, core.Var) else none for atom in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        op, given = Op(eqn, index, site), read(eqn.invars)
        inner = bodies(op)
        if len(inner) == 1 and op.name != "scan":
            known.update(zip(eqn.outvars, _work(inner[0], given, op.inside()), strict=True))
            continue
        own = [
            Work(
                primitives.roundings(op) ** 2,
                op.name in primitives.ADDITIONS or primitives.terms(op) > 1,
            )
        ]
        if inner:
            repeats = math.inf if op.name == "while" else op.params.get("length", 1)
            own = [
                Work(work.variance and repeats * work.variance, work.has_sums)
                for body in inner
                for work in _work(body, [Work(0, False)] * len(body.in_avals), op.inside())
            ]
        variance = sum(max((work.variance for work in part), default=0) for part in (given, own))
        known.update(
            dict.fromkeys(eqn.outvars, Work(variance, any(w.has_sums for w in given + own)))
        )
    return read(jaxpr.jaxpr.outvars)
