"""All that differs between JAX releases, or leans on the layout of JAX's own objects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

# Traced with other float types as they are, but exported by no public module in some release.
_UNEXPORTED = """addupdate all_gather_invariant all_gather_reduced broadcast_to empty freeze
    free_ref geqp3 geqrf layout_constraint new_ref pbroadcast preduced psum_invariant pvary
    ragged_dot_general random_gamma_grad reduce_scatter reshard unreduced_psum zeros_like
    unreduced_reduce_scatter vary_unreduced_cast vary_unreduced_cast_p reduced_vary_cast
    reduced_vary_cast_p"""


HIGH_LEVEL = "call_hi_primitive"
"""Stands for a function with its own rules, such as `ldexp` or `custom_root` by 0.12."""


def expansion(primitive: core.Primitive) -> Callable[..., Any]:
    """The function that a `HIGH_LEVEL` equation stands for."""
    return primitive.to_lojax


def high_level_name(params: Mapping[str, Any]) -> str:
    return type(params["_prim"]).__name__


def closed(jaxpr: Any) -> core.ClosedJaxpr:
    """Up to 0.10 some primitives hold an open jaxpr; by 0.12 there is one class."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def pruned(jaxpr: core.ClosedJaxpr, used: Sequence[bool]) -> core.ClosedJaxpr:
    """With only the `used` outputs and the equations that they need, and with all its inputs."""
    body, _ = partial_eval.dce_jaxpr(jaxpr.jaxpr, used, instantiate=True)
    return core.ClosedJaxpr(body, jaxpr.consts)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried."""
    if "num_consts" in params:  # replaced by `ft_in` by 0.12
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def shard_map_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `jax.shard_map` that made this equation."""
    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": params["newly_manual_axes"]}


def definition(jaxpr: core.ClosedJaxpr) -> tuple[str, str]:
    """The name of the function that was traced, and the `path:line` of its definition."""
    name, _, place = jaxpr.jaxpr.debug_info.func_src_info.partition(" at ")
    return name, place


def argument_names(params: Mapping[str, Any]) -> list[str]:
    """Those of a function with a custom rule. A custom_vjp keeps them on its forward pass."""
    holder = params.get("fwd_jaxpr_thunk") or (
        params.get("jvp_jaxpr_fun") and params["call_jaxpr"].jaxpr
    )
    return list((holder and holder.debug_info.arg_names) or ())


def implementation(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The Python function behind a primitive, unless that only hands the primitive to XLA."""
    impl = primitive.impl
    return None if getattr(impl, "func", impl).__module__.startswith("jax.") else impl


def frames(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """The code and the line of each frame, innermost first, up to where the trace began.

    JAX caches traces, so the frames beyond may belong to an earlier caller.
    """
    for code, instruction in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_name.startswith("trace_to_jaxpr"):
            return
        yield code, traceback.code_addr2line(code, instruction)


@cache
def builtin_primitives() -> frozenset[str]:
    """Names of JAX's own primitives that are generic over float types."""
    modules = (core.primitives, jax.lax, jax.lax.linalg)
    exported = {p.name for m in modules for p in vars(m).values() if isinstance(p, core.Primitive)}
    return frozenset(exported | set(_UNEXPORTED.split())) - {"custom_lin"}


@cache
def linear_algebra_primitives() -> frozenset[str]:
    members = vars(jax.lax.linalg).values()
    return frozenset(
        {p.name for p in members if isinstance(p, core.Primitive)} | {"geqrf", "geqp3"}
    )
