"""How each primitive rounds. One that is not listed is taken to mix all of its input."""

import math
from functools import lru_cache
from typing import Any

import jax

from jaxops.program import PRODUCTS, Op, Program, bodies, is_inexact


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Move or choose values, and never round them.
EXACT = _names("""abs bitcast_convert_type broadcast_in_dim clamp complex concatenate conj copy
    cummax cummin device_put dynamic_slice dynamic_update_slice gather imag max maybe_set min name
    neg nonbatchable nondifferentiable_backward optimization_barrier pad real reduce_max reduce_min
    reduce_window_max reduce_window_min reshape rev scatter scatter-max scatter-min
    select_and_gather_add select_if_vmap select_n slice sort split squeeze stack stop_gradient tile
    top_k transpose unstack""")
CASTS = _names("convert_element_type iota reduce_precision")
ADDITIONS = _names("add add_any sub")
# Correctly rounded, element by element.
ARITHMETIC = ADDITIONS | CASTS | _names("div integer_pow mul nextafter rem sqrt square")
# Within a few ULPs, element by element.
ELEMENTARY = _names("""acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1
    log log1p logistic pow rsqrt sin sinh tan tanh""")
# Each output is a sum of many terms, and linear in each float input.
SUMS = PRODUCTS | _names("cumsum reduce_sum reduce_window_sum scatter-add scatter-sub")
# Can turn a small relative error in an input into a large one in the output.
AMPLIFIERS = ADDITIONS | _names("acos acosh atanh cos log log1p rem sin tan")
DECOMPOSITIONS = _names("cholesky eig eigh geqp3 geqrf hessenberg lu qr schur svd tridiagonal")
# What the derivative of a kink, such as that of ReLU or a maximum, is made of.
KINKS = _names("eq ge gt le lt ne select_and_scatter_add sign")
_STEPS = _names("ceil floor round select_and_scatter_add sign")


class CannotStep(Exception):
    """The program has an op that cannot run on its own."""


def is_discontinuous(op: Op, output: Any) -> bool:
    """Whether the least change in a float input can change this output by a whole step."""
    return any(map(is_inexact, op.in_types)) and (op.name in _STEPS or not is_inexact(output))


def is_opaque(op: Op) -> bool:
    return not any(op.name in known for known in (EXACT, ARITHMETIC, ELEMENTARY, SUMS, _STEPS))


def steps_into(op: Op) -> bool:
    """Whether to look at the ops inside this one, and not at it."""
    if op.name == "jit":
        return not op.draws_random_numbers
    return bool(bodies(op))


@lru_cache(maxsize=4)
def steps_of(program: Program) -> list[Op]:
    """The ops that a walk runs one by one."""
    for op in program.ops():
        if any(isinstance(aval, jax.ref.AbstractRef) for aval in op.in_types):
            raise CannotStep(f"The mutable array at {op.source} cannot be followed op by op.")
    return [
        op
        for op in program.ops()
        if op.out_types and not steps_into(op) and all(map(steps_into, op.ancestors))
    ]


def terms(op: Op) -> int:
    """How many values go into one element of the output, at most."""
    shapes = [getattr(aval, "shape", ()) for aval in op.in_types]
    match op.name:
        case "dot_general":
            (contracted, _), _ = op.params["dimension_numbers"]
            return math.prod(shapes[0][axis] for axis in contracted)
        case "conv_general_dilated":
            features = shapes[1][op.params["dimension_numbers"].rhs_spec[0]]
            return math.prod(shapes[1]) // max(features, 1)
        case "reduce_sum" | "reduce_prod":
            return math.prod(shapes[0][axis] for axis in op.params["axes"])
        case "cumsum" | "cumprod":
            return shapes[0][op.params["axis"]]
        case "reduce_window_sum":
            return math.prod(op.params["window_dimensions"])
        case "scatter-add" | "scatter-sub":
            return math.prod(shapes[1][:-1])
    return max((size for shape in shapes for size in shape), default=1) if is_opaque(op) else 1


def roundings(op: Op) -> float:
    """The typical error of the op, as a multiple of that of one correctly rounded operation."""
    if op.name in EXACT or op.name in _STEPS:
        return 0
    if op.name in ARITHMETIC:
        return 1
    if op.name in ELEMENTARY:
        return 2
    if op.name == "reduce_sum":  # backends add in trees, or in many lanes at once
        return max(1, terms(op) ** 0.3 / 2)
    return max(1 if op.name in SUMS else 4, math.sqrt(terms(op)) / 3)
