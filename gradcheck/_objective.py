"""The scalar whose slopes are compared: a weighted sum of a problem's outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from gradcheck._engine import Cost, Engine
from gradcheck._probes import Direction, Probes
from gradcheck._problem import Arrays, Mode, Problem, random_weights
from gradcheck._rounding import (
    PATTERNS,
    Wobble,
    constant_roundoff,
    float_types,
    rounds_floats,
    unit_roundoff,
)
from jaxops.program import Program

Gradient = list[np.ndarray]  # flat, one for each variable

_NUDGE = 32  # roundoffs: enough to change how everything rounds, and nothing else
_PERIOD = 262_139  # of a direction's random factors: a prime, so that it lines up with no axis


@dataclasses.dataclass(frozen=True)
class Baseline:
    """What the outputs are at the point. Works on NumPy arrays and under a trace alike."""

    outputs: Arrays
    weights: Arrays
    noise: Arrays

    def change(self, moved: Arrays) -> tuple[Any, Any]:
        """The change in the weighted sum, and the variance of the rounding in that change.

        Subtracting before summing keeps the outputs that did not move out of both.
        """
        change = variance = 0.0
        for new, old, weight, noise in zip(moved, *vars(self).values(), strict=True):
            change += ((new - old) * weight).sum()
            variance += ((new != old) * (noise * weight) ** 2).sum()
        return change, variance

    @property
    def total_noise(self) -> float:
        return float(np.sqrt(self.change([output + np.nan for output in self.outputs])[1]))


class _Replay:
    """A program, compiled wide, and compiled again with a `Wobble` if that is ever asked for."""

    def __init__(self, traced: Program, engine: Engine, inputs: Arrays) -> None:
        self.traced, self.engine, self.inputs = traced, engine, inputs
        self.rules = engine.rules()
        self.run = engine.compile(lambda *xs: traced.run(xs, self.rules), *inputs)

    @property
    def kept(self) -> list[Any]:
        return [op for op in self.rules[0].kept.values() if rounds_floats(op)]

    @cached_property
    def wobbled(self) -> Callable[..., Arrays]:
        """Takes a pattern and how far constants move, then the inputs."""
        kept = [op.path for op in self.kept]

        def run(wobble: Any, *inputs: Any) -> Arrays:
            return self.traced.run(inputs, [Wobble(wobble[0], kept, wobble[1]), *self.rules])

        return self.engine.compile(run, np.zeros(2, self.engine.dtype), *self.inputs)

    def __call__(self, inputs: Arrays, wobble: Any = None) -> list[np.ndarray]:
        if wobble is None:
            return [np.asarray(output) for output in self.run(*inputs)]
        outputs = self.wobbled(np.array(wobble, self.engine.dtype), *inputs)
        return [np.asarray(output) for output in outputs]


class Objective:
    """Evaluates a problem and its derivative near a point, in the engine's type."""

    def __init__(
        self, problem: Problem, derivative: Program, mode: Mode, engine: Engine, seed: int
    ) -> None:
        self.problem, self.mode, self.engine, self.seed = problem, mode, engine, seed
        self.variables = problem.variables
        self.point = [engine.widen(value) for value in problem.values]
        self.fixed = [engine.widen(value) for value in problem.fixed]
        self.random_weights = [w.astype(engine.dtype) for w in problem.output_weights(seed)]
        seeds = self.random_weights if mode == "reverse" else self.point
        self._derivative = _Replay(derivative, engine, self.point + self.fixed + seeds)
        self._function = _Replay(problem.program, engine, self.point + self.fixed)
        self.cost = Cost.of(problem.program)

    def variant(self, **changes: Any) -> Self:
        """The same compiled programs, at another `point` or with other `random_weights`."""
        other = copy.copy(self)
        for name in "baseline", "_at_point", "leaf_norms":
            vars(other).pop(name, None)
        vars(other).update(changes)
        return other

    def outputs(self, point: Arrays, wobble: Any = None) -> list[np.ndarray]:
        return [out.astype(float, copy=False) for out in self._function(point + self.fixed, wobble)]

    def derivative(self, point: Arrays, seeds: Arrays, wobble: Any = None) -> tuple[Arrays, Arrays]:
        """The outputs as the derivative's program computes them, and the derivative."""
        seeds = [np.asarray(seed, self.engine.dtype) for seed in seeds]
        results = self._derivative(point + self.fixed + seeds, wobble)
        count = len(self.random_weights)
        return results[:count], results[count:]

    @cached_property
    def baseline(self) -> Baseline:
        outputs = self.outputs(self.point)
        noise = [self.engine.roundoff * np.abs(output) for output in outputs]
        for pattern in PATTERNS[:4] if self._function.kept else ():
            dithered = self.outputs(self.point, (pattern, 0))
            noise = list(map(lambda n, a, b: np.fmax(n, np.abs(a - b)), noise, dithered, outputs))
        weights = list(map(np.multiply, self.random_weights, self._balance(outputs, noise)))
        return Baseline(outputs, weights, noise)

    def _balance(self, outputs: Arrays, noise: Arrays) -> np.ndarray:
        """Factors that give each output leaf a like say, so that a large one hides no small one.

        A nudge measures both how much a leaf moves and how much of it is rounding.
        """
        if len(outputs) == 1:
            return np.ones(1)
        near, far = map(self.outputs, self.nudged())
        responses = np.array(
            [
                np.linalg.norm(np.fmax(np.abs(a - b), floor)) if output.any() else 0.0
                for a, b, floor, output in zip(near, far, noise, outputs, strict=True)
            ]
        )
        ratios = np.nan_to_num(responses.max() / responses, nan=1, posinf=1)
        return 16.0 ** np.floor(np.log2(ratios.clip(1, self.engine.roundoff**-2)) / 4)

    def nudged(self, leaves: Iterable[int] | None = None, seed: int = 0) -> list[Arrays]:
        """Two points a few ulps away, in one random direction and so on one side of any kink."""
        along, step = self.direction(seed, leaves=leaves), _NUDGE * self.engine.roundoff
        return [along.moved(0, self.point, times * step) for times in (1, 2)]

    def direction(
        self, seed: int, least: float = 0, leaves: Iterable[int] | None = None
    ) -> Direction:
        """A random direction that moves each selected element by about its scale, or by `least`."""
        rng = np.random.default_rng([self.seed, seed])
        parts = {}
        for leaf in range(len(self.variables)) if leaves is None else leaves:
            variable = self.variables[leaf]
            dtype = np.promote_types(variable.flat.dtype, np.float32)
            part = np.abs(variable.flat, dtype=dtype)
            part[~np.isfinite(part)] = 0
            np.maximum(part, max(variable.typical, least), out=part)
            _multiply_repeating(part, random_weights(rng, min(part.size, _PERIOD), dtype))
            if variable.selected is not None:
                part, chosen = np.zeros_like(part), variable.pick(part)
                part[variable.selected] = chosen
            parts[leaf] = part
        finest = min(v.typical / max(v.typical, least) for v in self.variables)
        return Direction(parts, finest)

    def changes(self, probes: Probes, steps: np.ndarray, wobble: Any = None) -> np.ndarray:
        """`Baseline.change` at each of `steps`, which has a row for each probe."""
        found = np.empty((2, *steps.shape))
        for (row, column), step in np.ndenumerate(steps):
            outputs = self.outputs(probes.moved(row, self.point, step), wobble)
            found[:, row, column] = self.baseline.change(outputs)
        return found

    @cached_property
    def _at_point(self) -> tuple[Arrays, Arrays]:
        return self.derivative(
            self.point, self.baseline.weights if self.mode == "reverse" else self.point
        )

    @property
    def differentiated_outputs(self) -> Arrays:
        """The outputs at the point, as the derivative's program computes them."""
        return self._at_point[0]

    @property
    def gradient(self) -> Gradient | None:
        """At the point. Forward mode gives only one slope at a time."""
        return self.gradient_at() if self.mode == "reverse" else None

    def gradient_at(self, point: Arrays | None = None, wobble: Any = None) -> Gradient:
        if point is None and wobble is None:
            _, leaves = self._at_point
        else:
            _, leaves = self.derivative(point or self.point, self.baseline.weights, wobble)
        return [leaf.reshape(-1) for leaf in leaves]

    def slopes(self, probes: Probes, point: Arrays | None = None, wobble: Any = None) -> np.ndarray:
        """What JAX's derivative gives along each probe."""
        if self.mode == "reverse":
            return probes.dot(self.gradient_at(point, wobble))
        return np.array(list(self._tangents(probes, point or self.point, wobble)))

    def spread(self, direction: Direction) -> float:
        """The size of the slope along directions like this one, whose terms have random signs."""
        if (gradient := self.gradient) is None:
            return float(np.linalg.norm(self.leaf_norms))
        return direction.spread(gradient)

    def nonlinear_variant(self) -> Self | None:
        """This objective times -2, if a custom_vjp makes its gradient anything but -2 times this one's."""
        custom = any(op.name == "custom_vjp_call" for op in self.problem.program.ops())
        if not custom or self.gradient is None or not self.is_scalar:
            return None
        other = self.doubled_back()
        pairs = zip(self.gradient, other.gradient_at(), strict=True)
        return None if all(np.array_equal(-2 * a, b, equal_nan=True) for a, b in pairs) else other

    @property
    def is_scalar(self) -> bool:
        return sum(weights.size for weights in self.random_weights) == 1

    def doubled_back(self) -> Self:
        """This objective times -2. A rule that forgets its cotangent is right for a cotangent of 1."""
        return self.variant(random_weights=[-2 * weights for weights in self.random_weights])

    def _tangents(self, probes: Probes, point: Arrays, wobble: Any) -> Iterable[float]:
        zeros = [np.zeros(leaf.shape, self.engine.dtype) for leaf in point]
        for row in range(len(probes)):
            tangents = self.derivative(point, probes.moved(row, zeros, 1), wobble)[1]
            yield sum((t * w).sum() for t, w in zip(tangents, self.baseline.weights, strict=True))

    @cached_property
    def leaf_norms(self) -> np.ndarray:
        """For each variable, the change from moving all its elements at random by their scale."""
        if (gradient := self.gradient) is not None:
            pairs = zip(self.variables, gradient, strict=True)
            return np.array([v.typical * np.linalg.norm(v.pick(leaf)) for v, leaf in pairs])
        draws = [self.direction(seed).parts.items() for seed in range(3)]
        slopes = [[self.slopes(Direction(dict([part]))) for part in draw] for draw in draws]
        return np.sqrt(np.mean(np.square(slopes), axis=(0, 2)))

    @cached_property
    def roundoff(self) -> float:
        """The relative rounding in the function's replay: the engine's, unless a kept op shows."""
        if not self._function.kept:
            return self.engine.roundoff
        pairs = zip(self.baseline.noise, self.baseline.outputs, strict=True)
        if not any(
            (noise > 100 * self.engine.roundoff * np.abs(out)).any() for noise, out in pairs
        ):
            return self.engine.roundoff
        return max(self.engine.roundoff, unit_roundoff(float_types(self._function.kept)))

    @property
    def kept(self) -> list[Any]:
        """Ops that run in their own type."""
        return self._function.kept + self._derivative.kept

    @cached_property
    def roundoff_apart(self) -> float:
        """The rounding that can set the derivative apart from the function, though both are right."""
        constants = constant_roundoff(self.problem.program, self._derivative.traced)
        return max(constants, unit_roundoff(float_types(self._derivative.kept)))


def _multiply_repeating(array: np.ndarray, factors: np.ndarray) -> None:
    """Drawing a number for each of 100M elements would take longer than running the model."""
    for start in range(0, array.size, factors.size):
        chunk = array[start : start + factors.size]
        chunk *= factors[: chunk.size]
