"""Walk a program one op at a time, with concrete values."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compare._kernels import Kernels, as_array
from compare._primitives import steps_into
from jaxops.program import Op, Proceed, Program, Rule, evaluate, scan_layout
from jaxops.report import progress


@contextlib.contextmanager
def on_one_device() -> Iterator[None]:
    """The settings under which kernels compile and run, whatever the user's are."""
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.set_mesh(None), jax.default_device(cpu), jax.debug_nans(False):
        yield


class Notes:
    """What is known about a value. It is no array, and the rows of a scan may differ in it."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


class Walk(Rule, abc.ABC):
    """Takes every op that holds no others through `step`."""

    stepwise = True

    def __init__(self, *sides: Kernels) -> None:
        self.sides = sides

    def walk(self, program: Program, inputs: Sequence[Any], task: str) -> list[Any]:
        """Run `program`. Unlike `Program.run`, this hands the inputs over as they are."""
        with on_one_device(), progress(task, None, " ops") as self._bar:
            for kernels in self.sides:
                kernels.compile_ahead(program)
            outputs = evaluate(program.jaxpr, inputs, [self], program.site)
            return list(map(self._lifted, outputs, program.jaxpr.out_avals))

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        if not op.eqn.outvars:  # it can only print or log, and has done so once already
            return []
        values = list(map(self._lifted, inputs, op.in_types))
        if not steps_into(op):
            self._bar.update()
            return self.step(op, values)
        if op.name == "scan":  # or each iteration would send all of the rows to the device again
            fixed = sum(scan_layout(op.params))
            values[fixed:] = jax.tree.map(jnp.asarray, values[fixed:])
            return self.after_scan(op, proceed(op, values))
        return list(map(self._lifted, proceed(op, values), op.out_types))

    def after_scan(self, op: Op, outputs: list[Any]) -> list[Any]:
        """Bring the notes of stacked rows up to date: they are those of the first row."""
        return outputs

    def adopt(self, value: Any) -> Any:
        return self.carry(
            value if isinstance(value, tuple) else self._lifted(value, jax.typeof(value))
        )

    def decide(self, op: Op, predicate: Any) -> Any:
        return self.adopt(predicate)[0]

    def _lifted(self, value: Any, traced: Any) -> Any:
        return value if isinstance(value, tuple) else self.lift(as_array(value, traced))

    @abc.abstractmethod
    def lift(self, array: Any) -> tuple[Any, ...]:
        """An input or a constant in this walk's form: a named tuple."""

    @abc.abstractmethod
    def carry(self, value: Any) -> tuple[Any, ...]:
        """The form in which a value has the same types in every iteration of a loop."""

    @abc.abstractmethod
    def step(self, op: Op, inputs: list[Any]) -> list[Any]: ...


class _Value(NamedTuple):
    array: Any


class Single(Walk):
    """A walk with one array for each value."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.kernels = kernels

    def walk(self, program: Program, inputs: Sequence[Any], task: str) -> list[Any]:
        return [array for (array,) in super().walk(program, inputs, task)]

    def lift(self, array: Any) -> _Value:
        return _Value(array)

    def carry(self, value: _Value) -> _Value:
        return _Value(self.kernels.retyped(value.array))

    def step(self, op: Op, inputs: list[_Value]) -> list[_Value]:
        return list(map(_Value, self.run(op, [array for (array,) in inputs])))

    @abc.abstractmethod
    def run(self, op: Op, inputs: list[Any]) -> list[Any]: ...
