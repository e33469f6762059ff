"""The default tolerance: a plain one from the work done, widened by measured noise if need be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.extend import core

from compare import _primitives as primitives
from compare._difference import Tolerance, eps, is_float, norm, resolution, typical, widened
from compare._noise import DRAWS, FIRST_BATCH, LATER_BATCH, Noise, Spread
from jaxops.program import Op, Program, bodies

if TYPE_CHECKING:
    from compare._verdict import Output

_ELEMENT_MARGIN, _NORM_MARGIN = 3, 2  # over the largest draw
_GROSS = 50  # times the largest of the first draws: more draws would not change the verdict


class Work(NamedTuple):
    """What it took to compute a value, along the costliest chain of ops that leads to it."""

    variance: float = 0.0
    """Of its rounding error, in units of one rounding's."""
    has_sums: bool = False
    """If so, small elements carry the errors of typical ones."""


UNKNOWN_WORK = Work(math.inf, has_sums=True)


def plain(reference: np.ndarray, dtype: np.dtype, work: Work) -> Tolerance:
    """A few ULPs, more for more work, but never over a third of the type's digits."""
    if not is_float(dtype):
        return Tolerance()
    unit, scale, flushed = eps(dtype), typical(reference), resolution(dtype)
    rtol = unit * min(2 * math.sqrt(1 + work.variance), unit ** (-1 / 3) / 2)
    if scale < flushed:  # a tail may underflow, but not the whole array
        size = np.abs(widened(reference))
        flushed = min(flushed, rtol * float(size.max(initial=0, where=np.isfinite(size))))
    return Tolerance(atol=flushed + rtol * scale * work.has_sums, rtol=rtol)


def allow_for_noise(outputs: Sequence[Output], noises: Sequence[Noise]) -> None:
    """Widen the tolerance of outputs that disagree to what ordinary rounding can do to them.

    Many large outputs are taken in batches, smallest first. Once a batch differs the verdict is
    known, and the rest stay unsettled.
    """
    differing = {index: output for index, output in enumerate(outputs) if output.leaf.differs}
    doubtful = {
        index: output
        for index, output in differing.items()
        if output.leaf.difference and is_float(output.pair[0].dtype)
    }
    hopeless = len(doubtful) < len(differing)
    for batch in _batches(doubtful):
        for noise in noises:
            noise.focus(batch)
        _settle({index: doubtful.pop(index) for index in batch}, noises, hopeless)
        if hopeless or any(outputs[index].leaf.differs for index in batch):
            break
    for output in doubtful.values():
        if output.leaf.difference and math.isfinite(output.leaf.difference.absolute):
            output.unsettle()


def _batches(outputs: Mapping[int, Output]) -> list[list[int]]:
    batches: list[list[int]] = []
    room = 0
    for size, index in sorted((output.pair[0].size, index) for index, output in outputs.items()):
        if size > room:
            room = LATER_BATCH if batches else FIRST_BATCH
            batches.append([])
        batches[-1].append(index)
        room -= size
    return batches


def _settle(outputs: Mapping[int, Output], noises: Sequence[Noise], hopeless: bool) -> None:
    """Tolerances only grow with more draws, so drawing stops as soon as the verdict is known."""
    doubts = {}
    for index, output in outputs.items():
        where, error, _ = output.outside()
        doubts[index] = where, norm(error)
        hopeless |= not np.isfinite(error).all()
    while doubts:
        count = min(noise.count for noise in noises)
        for index, (where, distance) in list(doubts.items()) if count else ():
            output, spreads = outputs[index], [noise.spreads[index] for noise in noises]
            envelope = _envelope(spreads, where, distance)
            output.judge(dataclasses.replace(output.tolerance, noise=envelope))
            if output.leaf.agrees:
                del doubts[index]
            else:
                hopeless |= all(_is_gross(distance, spread) for spread in spreads)
        if not doubts or count == DRAWS or (count and hopeless):
            return
        for noise in noises:
            noise.refine()


def _is_gross(distance: float, spread: Spread) -> bool:
    return distance > spread.ceiling or (distance > _GROSS * spread.loudest and not spread.kinked)


def _envelope(spreads: Sequence[Spread], where: np.ndarray, distance: float) -> np.ndarray:
    """Each element's tolerance. It shrinks if those at `where` are too far off as a whole."""
    envelope = np.max([spread.envelope for spread in spreads], axis=0)
    floor = typical(envelope, like=spreads[0].exact)
    margin: float = _ELEMENT_MARGIN
    if max(spread.eps for spread in spreads) <= eps(np.float32):
        # Errors have long tails, which millions of elements reach. Only fine types can afford it.
        margin = max(margin, math.log2(envelope.size) / 2)
    envelope = margin * np.maximum(envelope, floor * (envelope > 0))
    np.minimum(envelope, max(spread.cap for spread in spreads), out=envelope)
    limit = max(min(_NORM_MARGIN * spread.loudest, spread.ceiling) for spread in spreads)
    if distance > limit:
        envelope *= min(1, limit / (norm(envelope[where]) or 1))
    return envelope


def work_of(program: Program) -> list[Work]:
    """The work behind each output, from the program's text alone."""
    return _work(program.jaxpr, (), program.site)


def _work(jaxpr: core.ClosedJaxpr, inputs: Sequence[Work], site: Any) -> list[Work]:
    known = dict(zip(jaxpr.jaxpr.invars, inputs, strict=False))

    def read(atoms: Sequence[Any]) -> list[Work]:
        return [known.get(a, Work()) if isinstance(a, core.Var) else Work() for a in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        op, given = Op(eqn, index, site), read(eqn.invars)
        inner = bodies(op)
        if len(inner) == 1 and op.name != "scan":
            known.update(zip(eqn.outvars, _work(inner[0], given, op.inside()), strict=True))
            continue
        if inner:
            own = _costliest([work for body in inner for work in _work(body, (), op.inside())])
            repeats = math.inf if op.name == "while" else op.params.get("length", 1)
            own = Work(own.variance and repeats * own.variance, own.has_sums)
        else:
            adds = op.name in primitives.ADDITIONS or primitives.terms(op) > 1
            own = Work(primitives.roundings(op) ** 2, adds)
        before = _costliest(given)
        after = Work(before.variance + own.variance, before.has_sums or own.has_sums)
        known.update(dict.fromkeys(eqn.outvars, after))
    return read(jaxpr.jaxpr.outvars)


def _costliest(works: Sequence[Work]) -> Work:
    return Work(*map(max, zip(*works, strict=True)))
