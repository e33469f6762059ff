"""Run single ops as a backend would, with one compilation for all ops that are alike."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from compare._backend import Backend
from compare._cache import compiling, reusing, signature
from compare._difference import is_float
from compare._host import to_device, to_host
from compare._primitives import CannotStep, steps_of
from jaxops.program import (
    PRODUCTS,
    EmulateProducts,
    Op,
    Proceed,
    Program,
    Retype,
    Rule,
    bodies,
    run_op,
)

_kernels = reusing(4096)


class Override(Rule):
    """Puts the user's functions in place of primitives."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self.functions = functions

    def apply(self, op: Op, inputs: Sequence[Any], proceed: Proceed) -> list[Any]:
        if op.name not in self.functions:
            return proceed(op, inputs)
        expected = jax.eval_shape(lambda *values: op.bind(values), *inputs)
        try:
            result = self.functions[op.name](*map(jnp.asarray, inputs), **op.params)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"JAX cannot trace `overrides[{op.name!r}]`. Write it with JAX or "
                "`jax.pure_callback`, or set `jit=False` if the op is outside loops."
            ) from error
        outputs = jax.tree.leaves(result)
        shapes, wanted = [jnp.shape(out) for out in outputs], [out.shape for out in expected]
        if shapes != wanted:
            raise ValueError(
                f"`overrides[{op.name!r}]` returns arrays of shapes {shapes} for the op at "
                f"{op.source}, where the primitive returns {wanted}."
            )
        return [jnp.asarray(out, want.dtype) for out, want in zip(outputs, expected, strict=True)]


def rules_of(backend: Backend) -> list[Rule]:
    """What makes a replay behave as this backend."""
    rules: list[Rule] = [Retype(backend.dtype)] if backend.dtype else []
    if backend.matmul:
        rules.append(EmulateProducts("tpu" if backend.matmul == "emulated-tpu" else "tf32"))
    return [*rules, Override(backend.overrides)] if backend.overrides else rules


class Kernels:
    """The ops of one backend, each compiled alone and run on its first device."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.device = backend.first_device
        self.platform = self.device.platform
        self.rules = rules_of(backend)
        self.may_round_products = bool(backend.matmul) or self.platform != "cpu"
        self._sharding = jax.sharding.make_single_device_sharding(self.device)
        self._seen: set[Program] = set()
        self._by_equation: dict[Any, Future[Callable[..., list[Any]]]] = {}

    def run(self, op: Op, inputs: Sequence[Any]) -> list[Any]:
        """The op's outputs, for inputs of any float type on any device."""
        values = list(map(self.receive, inputs, op.in_types))
        if not self.backend.jit and op.name in (self.backend.overrides or ()):
            return run_op(op, values, self.rules)  # the user's function may need values
        return self._kernel(op, tuple(value.dtype for value in values)).result()(*values)

    def compile_ahead(self, program: Program) -> list[Future[Any]]:
        """Start on the kernels that a walk is likely to need, on all cores."""
        if program in self._seen:
            return []
        self._seen.add(program)
        given = {*program.jaxpr.jaxpr.invars, *program.jaxpr.jaxpr.constvars}
        for op in steps_of(program):
            if op.name in (self.backend.overrides or ()) or any(
                a.name == "cond" for a in op.ancestors
            ):
                continue
            dtypes = [aval.dtype for aval in op.in_types]
            for index, atom in enumerate(op.eqn.invars if self.backend.dtype else ()):
                if isinstance(atom, core.Var) and atom not in given and is_float(dtypes[index]):
                    dtypes[index] = self.backend.dtype
            if not any(jnp.issubdtype(aval.dtype, jnp.complexfloating) for aval in op.in_types):
                self._kernel(op, tuple(dtypes))
        return list(self._by_equation.values())

    def _kernel(self, op: Op, dtypes: tuple[Any, ...]) -> Future[Callable[..., list[Any]]]:
        if (op.eqn, dtypes) not in self._by_equation:
            key = signature(op), self.manner(op), self.device, dtypes
            self._by_equation[op.eqn, dtypes] = _kernels(key, partial(self._compile, op, dtypes))
        return self._by_equation[op.eqn, dtypes]

    def _compile(self, op: Op, dtypes: Sequence[Any]) -> Future[Callable[..., list[Any]]]:
        kernel = jax.jit(
            lambda *inputs: run_op(op, inputs, self.rules),
            in_shardings=self._sharding,
            out_shardings=self._sharding,
            compiler_options=dict(self.backend.compiler_options or {}),
        )
        types = map(jax.ShapeDtypeStruct, (aval.shape for aval in op.in_types), dtypes)
        try:
            return compiling(kernel.lower(*types))
        except Exception as error:  # another library's primitive may insist on its context
            raise CannotStep(
                f"`{op.name}` at {op.source} cannot run on its own: {error}."
            ) from error

    def retyped(self, value: Any) -> Any:
        """An input or a loop's carry, in this backend's float type if it has one."""
        dtype = self.backend.dtype
        if dtype is None or not is_float(value.dtype) or value.dtype == dtype:
            return value
        return self.rules[0].adopt(value)

    def runs_like(self, other: "Kernels", op: Op) -> bool:
        """Whether both would run one and the same deterministic kernel for `op`."""
        same_cpu = self.device == other.device and self.platform == "cpu"
        return same_cpu and self.manner(op) == other.manner(op)

    def overrides(self, op: Op) -> bool:
        """Whether the user's own kernels have a part in `op`, which may be a whole sampler."""
        names = self.backend.overrides or ()
        inner = (Op(eqn, 0, op.inside()) for body in bodies(op) for eqn in body.eqns)
        return bool(names) and (op.name in names or any(map(self.overrides, inner)))

    def manner(self, op: Op) -> Hashable:
        """The settings of this backend that reach `op`."""
        backend, holds_ops = self.backend, bool(bodies(op))
        overridden = backend.overrides and (holds_ops or op.name in backend.overrides)
        return (
            backend.dtype and str(backend.dtype),
            ((holds_ops or op.name in PRODUCTS) and backend.matmul) or None,
            tuple((backend.compiler_options or {}).items()),
            self.rules[-1]
            if overridden
            else None,  # the user's function may change between comparisons
        )

    def receive(self, value: Any, traced: Any) -> Any:
        """Another side's value, as this one would hold it."""
        # Casting here, and not in the kernel, keeps XLA from skipping the rounding.
        if self.backend.dtype is None and is_float(traced.dtype) and value.dtype != traced.dtype:
            with np.errstate(over="ignore"):
                return to_host(value).astype(traced.dtype)
        if isinstance(value, jax.Array) and value.sharding != self._sharding:
            return to_device(value, self.device)
        return value


def as_array(value: Any, traced: Any) -> Any:
    """A literal or a constant of the program as a plain array."""
    return value if isinstance(value, jax.Array) else np.asarray(value, traced.dtype)
