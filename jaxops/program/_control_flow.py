"""Enter the ops that hold other ops, by building each again with JAX's public functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxops.program import _compat, _derivatives
from jaxops.program._op import Op

if TYPE_CHECKING:
    from jaxops.program._interpreter import Replay

Values = list[Any]


def bodies(op: Op) -> list[core.ClosedJaxpr]:
    """The jaxprs that the interpreter enters for `op`, in the order of `Op.inside`."""
    if op.name not in HANDLERS:
        return []
    params = op.params
    match op.name:
        case _compat.HIGH_LEVEL:
            arrays = all(type(t) is jax.core.ShapedArray for t in op.in_types + op.out_types)
            found = [_expanded(op.eqn, op.site.x64)] if arrays else []
        case "cond":
            found = params["branches"]
        case "while":
            found = [params["cond_jaxpr"], params["body_jaxpr"]]
        case "custom_linear_solve":
            found = [jaxpr for jaxpr in params["jaxprs"] if jaxpr is not None]
        case _:
            found = [params["call_jaxpr"] if "call_jaxpr" in params else params["jaxpr"]]
    return [_compat.closed(jaxpr) for jaxpr in found]


@lru_cache(maxsize=256)
def _expanded(eqn: core.JaxprEqn, x64: bool) -> core.ClosedJaxpr:
    expand = partial(_compat.expansion(eqn.primitive), **eqn.params)
    with jax.enable_x64(x64), eqn.ctx.manager:
        return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def _split(values: Sequence[Any], *sizes: int) -> list[Values]:
    remaining = iter(values)
    return [*(list(islice(remaining, size)) for size in sizes), list(remaining)]


def _call(op: Op, inputs: Sequence[Any], replay: Replay) -> Values:
    return replay.run(bodies(op)[0], inputs, op.inside())


def _checkpoint(op: Op, inputs: Values, replay: Replay) -> Values:
    if replay.stepwise:
        return _call(op, inputs, replay)
    prevent_cse = op.params["prevent_cse"]
    return jax.checkpoint(
        lambda *values: _call(op, values, replay),
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        policy=op.params["policy"],
    )(*inputs)


def _shard_map(op: Op, inputs: Values, replay: Replay) -> Values:
    def shard(*values: Any) -> tuple[Any, ...]:
        return tuple(replay.staged().adopt(_call(op, values, replay.staged())))

    return jax.jit(jax.shard_map(shard, **_compat.shard_map_options(op.params)))(*inputs)


def _cond(op: Op, inputs: Values, replay: Replay) -> Values:
    def branch(number: int, *values: Any) -> Values:
        return replay.adopt(replay.run(bodies(op)[number], values, op.inside(number)))

    index, operands = replay.decide(op, inputs[0]), inputs[1:]
    branches = [partial(branch, number) for number in range(len(op.params["branches"]))]
    if replay.stepwise:
        return branches[min(max(int(index), 0), len(branches) - 1)](*operands)
    if platforms := op.params.get("branches_platforms"):
        # A plain switch would lower every branch for every platform.
        pairs = zip(platforms, branches, strict=True)
        chosen = {name: run for names, run in pairs for name in names or ["default"]}
        return lax.platform_dependent(*operands, **chosen)
    return lax.switch(index, branches, *operands)


def _while(op: Op, inputs: Values, replay: Replay) -> Values:
    test, body = bodies(op)
    test_consts, consts, init = _split(inputs, op.params["cond_nconsts"], op.params["body_nconsts"])

    def state(count: Any, carry: Values) -> tuple[Any, Any, Values]:
        [running] = replay.run(test, test_consts + carry, op.inside(0, count))
        return count, replay.decide(op, running), carry

    def advance(current: tuple[Any, Any, Values]) -> tuple[Any, Any, Values]:
        count, running, carry = current
        after = replay.adopt(replay.run(body, consts + carry, op.inside(1, count)))
        if jnp.ndim(running):  # under vmap, rows that have finished stand still
            after = jax.tree.map(partial(_select_rows, running), after, carry)
        return state(count + 1, after)

    if replay.stepwise:
        current = state(0, replay.adopt(init))
        while jnp.any(current[1]):
            current = advance(current)
        return current[2]
    return lax.while_loop(
        lambda s: jnp.any(s[1]), advance, state(jnp.int32(0), replay.adopt(init))
    )[2]


def _select_rows(rows: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(rows, new.shape, tuple(range(rows.ndim))), new, old)


def _scan(op: Op, inputs: Values, replay: Replay) -> Values:
    [body], length, reverse = bodies(op), op.params["length"], op.params["reverse"]
    consts, carry, xs = _split(inputs, *_compat.scan_layout(op.params))
    carry = replay.adopt(carry)

    def step(carry: Values, row: tuple[Any, Values]) -> tuple[Values, Values]:
        index, x = row
        outputs = replay.adopt(replay.run(body, consts + carry + x, op.inside(0, index)))
        return outputs[: len(carry)], outputs[len(carry) :]

    if not replay.stepwise:
        rows = jnp.arange(length, dtype=jnp.int32), xs
        carry, ys = lax.scan(step, carry, rows, reverse=reverse, unroll=op.params["unroll"])
        return carry + ys
    if length == 0:
        return carry + replay.adopt(
            [jnp.zeros(y.shape, y.dtype) for y in op.out_types[len(carry) :]]
        )
    ys = []
    for index in reversed(range(length)) if reverse else range(length):
        carry, y = step(carry, (index, jax.tree.map(partial(_row, index), xs)))
        ys = ys or jax.tree.map(partial(_repeat, length), y)
        ys = jax.tree.map(partial(_with_row, index), ys, y)
    return carry + ys


@jax.jit
def _row(index: int, rows: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False)


@partial(jax.jit, static_argnums=0)
def _repeat(length: int, row: jax.Array) -> jax.Array:
    return lax.broadcast(row, (length,))


@partial(jax.jit, donate_argnums=1)
def _with_row(index: int, rows: jax.Array, row: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0)


def _linear_solve(op: Op, inputs: Values, replay: Replay) -> Values:
    jaxprs = op.params["jaxprs"]
    *consts, b = _split(inputs, *op.params["const_lengths"])
    present = [index for index, jaxpr in enumerate(jaxprs) if jaxpr is not None]

    def part(index: int, vector: Values) -> Values:
        site = op.inside(present.index(index))
        return replay.adopt(replay.run(jaxprs[index], consts[index] + vector, site))

    def solver(index: int, _: Any, vector: Values) -> list[Values]:
        return _split(part(index, vector), len(vector))  # the solution, then what else it returns

    matvec, _, solve, transpose_solve = range(4)
    if replay.stepwise:
        return part(solve, b)
    x, aux = lax.custom_linear_solve(
        partial(part, matvec),
        replay.adopt(b),
        partial(solver, solve),
        partial(solver, transpose_solve) if transpose_solve in present else None,
        has_aux=True,
    )
    return x + aux


def _custom_jvp(op: Op, inputs: Values, replay: Replay) -> Values:
    return _derivatives.with_jvp_of(op, bodies(op)[0], inputs, replay)


def _high_level(op: Op, inputs: Values, replay: Replay) -> Values:
    return _custom_jvp(op, inputs, replay) if replay.rules and bodies(op) else op.bind(inputs)


def _custom_vjp(op: Op, inputs: Values, replay: Replay) -> Values:
    return _derivatives.with_vjp_of(op, bodies(op)[0], inputs, replay)


HANDLERS: dict[str, Callable[[Op, Values, Replay], Sequence[Any]]] = {
    **dict.fromkeys(("jit", "call", "closed_call", "eval_jaxpr", "composite"), _call),
    _compat.HIGH_LEVEL: _high_level,
    "cond": _cond,
    "custom_jvp_call": _custom_jvp,
    "custom_linear_solve": _linear_solve,
    "custom_vjp_call": _custom_vjp,
    "remat2": _checkpoint,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
