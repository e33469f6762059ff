"""Run both sides op by op, and note the error that each op makes and the error that it inherits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compare import _primitives as primitives
from compare._difference import eps, relative_error
from compare._host import to_host
from compare._kernels import Kernels
from compare._stepwise import Notes, Walk
from compare._suspects import Origin, Sighting, Suspects
from jaxops.program import Op


@dataclasses.dataclass(frozen=True, eq=False)
class Drift(Notes):
    error: float = 0.0
    """Relative, in norm. It is 0 for an input too, whose rounding counts against its first op."""
    eps: float = 0.0
    """Of the coarsest type that the value has passed through."""
    origin: Origin | None = None


class Pair(NamedTuple):
    base: Any
    other: Any
    drift: Drift = Drift()

    @property
    def error(self) -> float:
        return self.drift.error


class Lockstep(Walk):
    """`base` is the side with the finer type. It steers loops and branches for both."""

    def __init__(
        self, base: Kernels, other: Kernels, before_op: Callable[[Op, list[Pair]], object] | None
    ) -> None:
        super().__init__(base, other)
        self.base, self.other, self.before_op = base, other, before_op
        self.suspects = Suspects(base, other)
        self.worst: dict[tuple[int, ...], Sighting] = {}
        """For each op, its largest errors, and the run in which it makes the largest."""
        self.parted = False
        """Whether the other side would have taken another branch or left a loop elsewhere."""

    def enter(self, inputs: Sequence[Any]) -> list[Pair]:
        """The program's inputs, rounded as the other side rounds them."""
        others = [
            min(x, self.other.retyped(x), key=lambda array: array.dtype.itemsize) for x in inputs
        ]
        return [Pair(x, y, Drift(eps=eps(y.dtype))) for x, y in zip(inputs, others, strict=True)]

    def lift(self, array: Any) -> Pair:
        return Pair(array, array)

    def carry(self, value: Pair) -> Pair:
        return Pair(self.base.retyped(value.base), self.other.retyped(value.other), value.drift)

    def after_scan(self, op: Op, outputs: list[Pair]) -> list[Pair]:
        coarsest = max(pair.drift.eps for pair in outputs)
        return [
            Pair(base, other, Drift(relative_error(to_host(base), to_host(other)), coarsest))
            for base, other, _ in outputs
        ]

    def decide(self, op: Op, predicate: Any) -> Any:
        self.parted |= bool(self.adopt(predicate).error)
        return super().decide(op, predicate)

    def step(self, op: Op, inputs: list[Pair]) -> list[Pair]:
        if self.before_op:
            self.before_op(op, inputs)
        base = self.base.run(op, [pair.base for pair in inputs])
        is_one_kernel = self.other.runs_like(self.base, op)
        if is_one_kernel and all(pair.base is pair.other for pair in inputs):
            self._record(Sighting(op, 0.0, 0.0))
            return [Pair(value, value) for value in base]
        other = self.other.run(op, [pair.other for pair in inputs])
        source = max(
            (pair.drift for pair in inputs), key=lambda drift: drift.error, default=Drift()
        )
        coarsest = max((pair.drift.eps for pair in inputs), default=0.0)
        shared = [pair.other if pair.error else pair.base for pair in inputs]
        if not source.error:
            on_shared = base
        else:
            on_shared = other if is_one_kernel else self.base.run(op, shared)
        outputs = []
        for index, values in enumerate(zip(base, other, on_shared, strict=True)):
            expected, got, local = map(to_host, values)
            made = inherited = relative_error(expected, got)
            if on_shared is not base:
                made = relative_error(local, got)
            seen = self._record(Sighting(op, made, inherited))
            origin = source.origin
            if made:
                difference = self.suspects.examine_made(seen, shared, local, got)
                if made > source.error:
                    narrows = op.name in primitives.CASTS and eps(got.dtype) > coarsest
                    origin = Origin(seen, difference, narrows)
            if inherited > 2 * made:
                self.suspects.examine_growth(seen, inputs, other, expected, got)
            drift = Drift(inherited, max(coarsest, eps(got.dtype) if inherited else 0), origin)
            outputs.append(Pair(base[index], other[index], drift))
        return outputs

    def _record(self, seen: Sighting) -> Sighting:
        old = self.worst.get(path := seen.op.path, seen)
        worse = seen if seen.made > old.made else old
        self.worst[path] = worse._replace(inherited=max(old.inherited, seen.inherited))
        return seen
