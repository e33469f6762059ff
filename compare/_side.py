"""One function on one backend, run as a whole."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core

from compare._backend import Backend
from compare._difference import eps
from compare._host import to_device
from compare._kernels import Kernels
from compare._unshard import spans_devices, unsharded
from jaxops.program import Op, Proceed, Program, Rule, Skeleton, bodies


class Side:
    """Compiles once, and then runs on any inputs of the traced types."""

    def __init__(
        self, f: Callable[..., Any], program: Program, backend: Backend, first: Sequence[Rule] = ()
    ) -> None:
        self.f, self.program, self.backend = f, program, backend
        self.label = str(backend)
        self.kernels = Kernels(backend)
        self.rules = [*first, *self.kernels.rules]
        self._shardings = _per_array(backend.in_shardings, program.arguments, "in_shardings")
        self._out_shardings = _per_array(backend.out_shardings, program.results, "out_shardings")
        if backend.overrides:
            _check_overrides(backend, program)

    @cached_property
    def local(self) -> Program:
        """The program with all of its shards on one device, where single ops can be run."""
        return unsharded(self.program)

    @property
    def coarseness(self) -> tuple[float, bool]:
        """Orders sides by how far from exact they are likely to be."""
        backend = self.backend
        unit = eps(backend.dtype or np.float32)
        return unit, bool(backend.matmul or backend.overrides or self.kernels.platform != "cpu")

    def is_spread(self, inputs: Sequence[Any]) -> bool:
        """Whether this side runs on several devices."""
        placed = [value for value in self.place(inputs) if isinstance(value, jax.Array)]
        return any(len(value.sharding.device_set) > 1 for value in placed)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        with self.program.precision(self.rules), jax.default_device(self.kernels.device):
            return self._function(*self.place(inputs))

    def compile(self, inputs: Sequence[Any]) -> None:
        """Compile now what `run` would compile at its first call."""
        if self.backend.jit:
            with self.program.precision(self.rules), jax.default_device(self.kernels.device):
                self._function.lower(*self.place(inputs)).compile()  # type: ignore[attr-defined]

    def place(self, inputs: Sequence[Any]) -> list[Any]:
        """Put arrays, or their descriptions, where this side wants them."""
        return [self._placed(*pair) for pair in zip(inputs, self._shardings, strict=True)]

    def _placed(self, value: Any, sharding: Any) -> Any:
        present = getattr(value, "sharding", None)
        if sharding is None:
            if present is not None and self._may_use(present.device_set):
                return value
            if self.backend.is_sharded or (self._keeps_mesh and spans_devices(self.program)):
                return value  # `jit` spreads it over the devices of the rest
            sharding = jax.sharding.SingleDeviceSharding(self.kernels.device)
        if isinstance(value, jax.ShapeDtypeStruct):
            return value.update(sharding=sharding)
        return value if present == sharding else to_device(value, sharding)

    def _may_use(self, devices: Any) -> bool:
        if self.backend.is_pinned or (len(devices) == 1 and not self.backend.is_sharded):
            return False
        return all(device.platform == self.kernels.device.platform for device in devices)

    @property
    def _keeps_mesh(self) -> bool:
        """Meshes are taken to be on JAX's default platform."""
        return not self.backend.is_pinned and self.kernels.device.platform == jax.default_backend()

    @cached_property
    def _function(self) -> Callable[..., list[Any]]:
        program, rules, backend = self.program, self.rules, self.backend
        if not (self._keeps_mesh or backend.is_sharded):
            program = self.local

        def replay(*inputs: Any) -> list[Any]:
            # JAX's own evaluator gives XLA exactly what `jax.jit(f)` would.
            return (
                program.run(inputs, rules) if rules else core.jaxpr_as_fun(program.jaxpr)(*inputs)
            )

        def eager(*inputs: Any) -> list[Any]:
            if rules or program is not self.program or _is_compiled(program):
                outputs = program.run(inputs, [*rules, *([] if rules else [_EnterJitOnly()])])
            else:
                outputs, _ = Skeleton.split(self.f(*program.arguments.fill(inputs)), "output")
            pairs = zip(outputs, self._out_shardings, strict=True)
            return [out if where is None else jax.device_put(out, where) for out, where in pairs]

        if not backend.jit:
            return eager
        options = dict(backend.compiler_options or {})
        return jax.jit(
            replay, out_shardings=self._out_shardings, compiler_options=options, keep_unused=True
        )


class _EnterJitOnly(Rule):
    """Runs a jitted function as it would run without `jit`."""

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        return proceed(op, inputs) if op.name == "jit" else op.bind(inputs)


def _is_compiled(program: Program) -> bool:
    """Whether calling the function would not be eager, or would donate the user's arrays."""
    eqns = program.jaxpr.eqns
    donates = any(any(eqn.params.get("donated_invars", ())) for eqn in eqns)
    return donates or [eqn.primitive.name for eqn in eqns] == ["jit"]


def _per_array(shardings: Any, skeleton: Skeleton, argument: str) -> list[Any]:
    """A sharding or None for each array, from a prefix of the tree as `jax.jit` takes it."""
    if shardings is None:
        return [None] * len(skeleton.paths)
    tree = skeleton.treedef.unflatten(range(len(skeleton.names)))
    if argument == "in_shardings" and not isinstance(shardings, jax.sharding.Sharding):
        shardings = tuple(shardings) if isinstance(shardings, list) else shardings
    found: list[Any] = []
    try:
        jax.tree.map(
            lambda sharding, part: found.extend([sharding] * len(jax.tree.leaves(part))),
            shardings,
            tree,
            is_leaf=lambda node: node is None,
        )
    except ValueError as error:
        raise ValueError(
            f"`{argument}` must be one sharding, or a prefix of {skeleton.treedef}."
        ) from error
    return [_on_mesh(s) for index, s in enumerate(found) if index not in skeleton.settings]


def _on_mesh(sharding: Any) -> Any:
    if not isinstance(sharding, jax.sharding.PartitionSpec):
        return sharding
    if jax.sharding.get_mesh().empty:
        raise ValueError(f"{sharding} needs a mesh: pass `NamedSharding(mesh, {sharding})`.")
    return jax.sharding.NamedSharding(jax.sharding.get_mesh(), sharding)


def _check_overrides(backend: Backend, program: Program) -> None:
    """A misspelt name would compare the backend with itself, and pass."""
    used = {op.name for op in program.ops() if not bodies(op)}
    if not used.intersection(backend.overrides or ()):
        raise ValueError(
            f"`overrides` names {', '.join(backend.overrides or ())}, but the function uses only "
            f"these primitives: {', '.join(sorted(used))}."
        )
