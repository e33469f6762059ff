"""The classes of difference: how to tell them apart, and what to do about each."""

import enum
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from compare import _primitives as primitives
from compare._conditioning import sum_of_powers
from compare._difference import Difference, eps, is_float, resolution, widened
from compare._kernels import Kernels
from jaxops.program import PRODUCTS, Op


class Kind(enum.StrEnum):
    """The `kind` of a finding. Each equals its string."""

    PRODUCT_PRECISION = "product precision"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    CANCELLATION = "cancellation"
    STALL = "stalled accumulation"
    LOSSY_CAST = "lossy cast"
    FLIP = "flipped tie or branch"
    ORDER = "unspecified order"
    AMPLIFIED = "amplified rounding"
    FUSION = "fusion"
    FAULT = "compiler or kernel fault"
    REPLICAS = "replicas disagree"
    PYTHON_VALUE = "python value"
    MISMATCH = "mismatch"


ADVICE = {
    Kind.PRODUCT_PRECISION: (
        "This float32 product runs on operands rounded to fewer bits. Pass `precision='highest'`, "
        "or run under `jax.default_matmul_precision('highest')`."
    ),
    Kind.OVERFLOW: (
        "A value is too large for its float type. Compute this part in a wider type, or scale "
        "first, as by subtracting the maximum before `exp`."
    ),
    Kind.UNDERFLOW: (
        "A value is too small for its float type and is flushed towards zero. Compute this part "
        "in a wider type or with logarithms, or scale it up, as loss scaling does."
    ),
    Kind.CANCELLATION: (
        "Nearly equal values cancel, which leaves mostly their rounding errors. Subtract the "
        "common part first, use a form such as `log1p`, `expm1` or `jnp.var`, or use a wider type."
    ),
    Kind.STALL: (
        "The running total is too coarse to register what is added to it. Accumulate in a wider "
        "type, or with a reduction such as `jnp.sum`, and cast the result."
    ),
    Kind.LOSSY_CAST: (
        "The narrower type drops digits that later ops need. Keep the value in the wider type "
        "until after those ops."
    ),
    Kind.FLIP: (
        "The inputs are within rounding of a tie or a threshold, and the sides decide differently. "
        "Leave a margin in the test, break ties explicitly, or decide on integers."
    ),
    Kind.ORDER: (
        "JAX leaves this result open: which of several updates to one index wins, or the sign of "
        "a decomposition's vector. Make the indices unique, combine the updates with `.add` or "
        "`.max`, or fix the sign."
    ),
    Kind.AMPLIFIED: (
        "No op is wrong, but the function is so sensitive that rounding here reaches the output. "
        "Use a wider type or a better conditioned form, or set `rtol` to what you can accept."
    ),
    Kind.FUSION: (
        "A compiler may fuse a product into a sum, reorder sums or skip a rounding. Make the code "
        "tolerate that, or put `jax.lax.optimization_barrier` between these ops. If rounding "
        "cannot explain the size of the error, the compiler is at fault: try another release."
    ),
    Kind.FAULT: (
        "Rounding cannot explain this, so the kernel or the compiler is probably at fault. Check "
        "this implementation, try another release, or write the step in another way."
    ),
    Kind.REPLICAS: (
        "The output is declared replicated, but devices hold different values and JAX reads only "
        "the first. Combine them with `psum` or `pmean`, or name the axis in `out_specs`."
    ),
    Kind.PYTHON_VALUE: (
        "Compiled or in another type, a value that Python reads comes out differently, and Python "
        "cannot be asked again. Keep it an array, with `jnp.where`, `lax.cond` or "
        "`jax.debug.print`."
    ),
    Kind.MISMATCH: "Rounding does not explain this: the two sides compute different things.",
}


class Excess(NamedTuple):
    """An error beyond one rounding, which an op makes on identical inputs."""

    op: Op
    inputs: list[np.ndarray]
    dtype: np.dtype
    """Of the output, on the coarser side."""
    worst: Difference
    in_norm: float


def kind_of(excess: Excess, base: Kernels, other: Kernels) -> Kind:
    op, inputs, dtype, worst, _ = excess
    if op.name == "scatter" and _repeats_an_index(inputs[1]):
        return Kind.ORDER
    if op.name in primitives.DECOMPOSITIONS and abs(worst.relative - 2) < 0.01:
        return Kind.ORDER  # the sign of a vector
    if op.name in ("argmax", "argmin", "sort", "top_k") and not is_float(dtype):
        return Kind.FLIP if _has_ties(inputs[0], other.backend.dtype) else Kind.FAULT
    if base.overrides(op) or other.overrides(op):
        return Kind.FAULT
    if is_float(dtype) and 0 < abs(worst.reference) < float(jnp.finfo(dtype).tiny):
        return Kind.UNDERFLOW
    retyped = str(base.backend.dtype) != str(other.backend.dtype)
    if op.name in primitives.SUMS and math.isfinite(worst.absolute):
        return _in_sum(excess, base, base.may_round_products or other.may_round_products)
    if retyped:
        return _between_types(
            excess, other.backend.dtype or (dtype if is_float(dtype) else np.float32)
        )
    is_slight = excess.in_norm < math.sqrt(eps(dtype))
    return Kind.AMPLIFIED if primitives.is_opaque(op) and is_slight else Kind.FAULT


def _between_types(excess: Excess, narrow: Any) -> Kind:
    op, inputs, dtype, worst, _ = excess
    floats = [array for array in inputs if is_float(array.dtype)]
    flushes = any(_flushes(array, narrow) for array in floats)
    if not math.isfinite(worst.absolute):
        return Kind.UNDERFLOW if flushes and op.name in ("div", "log", "rsqrt") else Kind.OVERFLOW
    if flushes:
        return Kind.UNDERFLOW
    if op.name in primitives.CASTS and is_float(dtype):
        return Kind.LOSSY_CAST
    if primitives.is_discontinuous(op, op.out_types[0]):
        return Kind.FLIP
    if op.name in primitives.ADDITIONS:
        return Kind.CANCELLATION
    # An argument or a constant is rounded to the side's type on its way into the op.
    return Kind.LOSSY_CAST if any(_rounds(array, narrow) for array in floats) else Kind.AMPLIFIED


def _in_sum(excess: Excess, base: Kernels, may_round_products: bool) -> Kind:
    op, inputs, dtype, worst, in_norm = excess
    unit, coarsest = eps(dtype), 2 * eps(jnp.bfloat16)
    names_algorithm = not isinstance(op.params.get("precision"), tuple | None)
    may_round = (
        op.name in PRODUCTS and unit == eps(np.float32) and (may_round_products or names_algorithm)
    )
    if may_round and 256 * unit < in_norm < coarsest:
        return Kind.PRODUCT_PRECISION  # the usual case, which needs no further product
    size = sum_of_powers(base, op, inputs, 1)[worst.index].item()
    if may_round and unit * size < worst.absolute <= coarsest * size:
        return Kind.PRODUCT_PRECISION
    if worst.absolute <= 4 * unit * size:
        return Kind.CANCELLATION
    return Kind.STALL if worst.absolute <= primitives.terms(op) * unit * size else Kind.FAULT


def _rounds(array: np.ndarray, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        return array.dtype.kind != "c" and bool((array.astype(dtype) != array).any())


def _flushes(array: np.ndarray, dtype: Any) -> bool:
    size = np.abs(widened(array))
    return eps(dtype) > eps(array.dtype) and bool(((size > 0) & (size < resolution(dtype))).any())


def _repeats_an_index(indices: np.ndarray) -> bool:
    rows = indices.reshape(-1, indices.shape[-1])
    return len(np.unique(rows, axis=0)) < len(rows)


def _has_ties(keys: np.ndarray, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        keys = keys.astype(dtype) if dtype and is_float(keys.dtype) else keys
    return np.unique(widened(keys)).size < keys.size
