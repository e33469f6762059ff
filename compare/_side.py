"""One function on one backend, run as a whole."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from compare._backend import Backend
from compare._cache import compiling, reusing, shape_of
from compare._difference import eps
from compare._host import to_device
from compare._kernels import Kernels
from compare._unshard import spans_devices, unsharded
from jaxops.program import Op, Proceed, Program, Rule, Skeleton, bodies

_compiled = reusing(8)


class Side:
    """Compiles once, and then runs on any inputs of the traced types."""

    def __init__(
        self, f: Callable[..., Any], program: Program, backend: Backend, first: Sequence[Rule] = ()
    ) -> None:
        """`first` are rules that come before the backend's own."""
        self.f, self.program, self.backend, self._first = f, program, backend, first
        self.label = str(backend)
        self.kernels = Kernels(backend)
        self.rules = [*first, *self.kernels.rules]
        self._shardings = _per_array(backend.in_shardings, program.arguments, "in_shardings")
        self._out_shardings = _per_array(backend.out_shardings, program.results, "out_shardings")
        self._device = jax.sharding.make_single_device_sharding(self.kernels.device)
        # A mesh in the program is taken to be on JAX's default platform.
        self._keeps_mesh = backend.is_sharded or (
            not backend.is_pinned and self.kernels.platform == jax.default_backend()
        )
        if backend.overrides:
            _check_overrides(backend, program)

    def under(self, rule: Rule) -> "Side | None":
        """This side with one more rule, if it can be run again."""
        return Side(self.f, self.program, self.backend, [rule])

    @cached_property
    def local(self) -> Program:
        """The program with all of its shards on one device, where single ops can be run."""
        return unsharded(self.program)

    @property
    def coarseness(self) -> tuple[float, int]:
        """Orders sides by how far from exact they are likely to be."""
        is_unusual = self.kernels.may_round_products or bool(self.backend.overrides)
        return eps(self.backend.dtype or np.float32), is_unusual

    def is_spread(self, inputs: Sequence[Any]) -> bool:
        """Whether this side runs on several devices."""
        return any(len(value.sharding.device_set) > 1 for value in self.place(inputs))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return self._in_context(self._function, inputs)

    def compile(self, inputs: Sequence[Any]) -> list[Future[Any]]:
        """Start to compile what `run` would compile at its first call."""
        return (
            [compiling(self._in_context(self._function.lower, inputs))] if self.backend.jit else []
        )

    def _in_context(self, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        keeps_mesh = self._keeps_mesh or jax.sharding.get_abstract_mesh().empty
        with (
            self.program.precision(self.rules),
            jax.default_device(self.kernels.device),
            contextlib.nullcontext() if keeps_mesh else jax.set_mesh(None),
        ):
            return call(*self.place(inputs))

    def place(self, inputs: Sequence[Any]) -> list[Any]:
        """Put arrays, or their descriptions, where this side wants them."""
        present = [getattr(value, "sharding", None) for value in inputs]
        # With any part of the work on several devices, `jit` spreads the rest as it always does.
        spreads = self._keeps_mesh and (
            self.backend.is_sharded
            or spans_devices(self.program)
            or any(self._is_ours(sharding) for sharding in present)
        )
        placed = []
        for value, now, wanted in zip(inputs, present, self._shardings, strict=True):
            target = wanted or (now if spreads else self._device)
            if isinstance(value, jax.ShapeDtypeStruct):
                placed.append(value.update(sharding=target))
            elif now != target:
                placed.append(to_device(value, target))
            else:  # `jit` would compile again for an array that is not committed to its device
                placed.append(value if spreads or value.committed else jax.device_put(value, now))
        return placed

    def _is_ours(self, sharding: Any) -> bool:
        """Whether an array is spread over devices of this side's platform."""
        devices = sharding.device_set if sharding else ()
        return len(devices) > 1 and next(iter(devices)).platform == self.kernels.platform

    @cached_property
    def _function(self) -> Any:
        program = self.program if self._keeps_mesh else self.local
        if not self.backend.jit:
            return partial(self._eager, program)
        options = dict(self.backend.compiler_options or {})
        make = partial(_jitted, program, self.rules, self._out_shardings, options)
        if self._first or self.backend.overrides:
            return make()
        settings = str(self.backend.dtype), self.backend.matmul, *options.items()
        return _compiled((shape_of(program), *settings, *self._out_shardings), make)

    def _eager(self, program: Program, *inputs: Any) -> list[Any]:
        if self.rules or program is not self.program or _is_compiled(program):
            outputs = program.run(inputs, self.rules or [_EnterJitOnly()])
        else:
            outputs, results = Skeleton.split(self.f(*program.arguments.fill(inputs)), "output")
            _check_results(results, program.results)
        pairs = zip(outputs, self._out_shardings, strict=True)
        return [out if where is None else jax.device_put(out, where) for out, where in pairs]


def _jitted(program: Program, rules: Sequence[Rule], shardings: Any, options: Any) -> Any:
    def replay(*inputs: Any) -> list[Any]:
        # JAX's own evaluator gives XLA exactly what `jax.jit(f)` would.
        return program.run(inputs, rules) if rules else core.jaxpr_as_fun(program.jaxpr)(*inputs)

    return jax.jit(replay, out_shardings=shardings, compiler_options=options, keep_unused=True)


class _EnterJitOnly(Rule):
    """Runs a jitted function as it would run without `jit`."""

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        return proceed(op, inputs) if op.name == "jit" else op.bind(inputs)


def _check_results(called: Skeleton, traced: Skeleton) -> None:
    """Only arrays are compared, so the rest of the result has to be the same."""
    message = "The function returns {} when it is called, but {} when it is traced."
    if (called.names, called.paths) != (traced.names, traced.paths):
        raise ValueError(message.format(called.treedef, traced.treedef))
    for index, expected in traced.settings.items():
        # Other objects, such as closures, may be made anew by each call.
        if isinstance(expected, int | str) and (got := called.settings[index]) != expected:
            raise ValueError(message.format(f"{got!r} as `{traced.names[index]}`", repr(expected)))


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
    names = list(backend.overrides or ())
    if used.intersection(names):  # a set of kernels may hold more than this function needs
        modules = primitives, jax.lax, jax.lax.linalg
        known = {p.name for m in modules for p in vars(m).values() if isinstance(p, core.Primitive)}
        names = [name for name in names if name not in used | known]
    if names:
        raise ValueError(
            f"`overrides` names {', '.join(names)}, but the function uses only "
            f"these primitives: {', '.join(sorted(used))}."
        )
