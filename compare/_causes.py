"""The classes of difference: how to tell them apart, and what to do about each."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from compare import _primitives as primitives
from compare._difference import Difference, eps, is_float, resolution, widened
from compare._host import to_host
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
        "tolerate that, or put `jax.lax.optimization_barrier` between these ops."
    ),
    Kind.FAULT: (
        "Rounding cannot explain this, so the kernel or the compiler is probably at fault. Check "
        "this implementation, try another release, or write the step in another way."
    ),
    Kind.REPLICAS: (
        "The output is declared replicated, but devices hold different values and JAX reads only "
        "the first. Combine them with `psum` or `pmean`, or name the axis in `out_specs`."
    ),
    Kind.MISMATCH: "Rounding does not explain this: the two sides compute different things.",
}


def why_it_differs(
    op: Op, inputs: Sequence[Any], output: np.ndarray, made: Difference, sides: Sequence[Kernels]
) -> Kind:
    """The class of an error that `op` makes on identical inputs, beyond one rounding."""
    base, other = sides
    arrays = [to_host(value) for value in inputs]
    if op.name == "scatter" and _repeats_an_index(arrays[1]):
        return Kind.ORDER
    if op.name in primitives.DECOMPOSITIONS and abs(made.relative - 2) < 0.01:
        return Kind.ORDER  # the sign of a vector
    overridden = any(op.name in (side.backend.overrides or ()) for side in sides)
    if op.name in ("argmax", "argmin", "sort", "top_k") and not is_float(output.dtype):
        return Kind.FLIP if _has_ties(arrays[0], other.backend.dtype) else Kind.FAULT
    if overridden:
        return Kind.FAULT
    retyped = str(base.backend.dtype) != str(other.backend.dtype)
    floats = [array for array in arrays if is_float(array.dtype)]
    narrow = other.backend.dtype or (output.dtype if is_float(output.dtype) else np.float32)
    if retyped and not math.isfinite(made.absolute):
        underflows = any(_flushes(array, narrow) for array in floats)
        return (
            Kind.UNDERFLOW if underflows and op.name in ("div", "log", "rsqrt") else Kind.OVERFLOW
        )
    if is_float(output.dtype) and abs(made.reference) < float(jnp.finfo(output.dtype).tiny):
        if made.reference:
            return Kind.UNDERFLOW
    if retyped and op.name not in primitives.SUMS and any(_flushes(a, narrow) for a in floats):
        return Kind.UNDERFLOW
    if op.name in primitives.CASTS and retyped:
        return Kind.LOSSY_CAST
    if primitives.is_discontinuous(op, output) and retyped:
        return Kind.FLIP
    if op.name in primitives.SUMS:
        return _why_sums_differ(op, arrays, output, made, sides)
    if retyped and op.name in primitives.ADDITIONS:
        return Kind.CANCELLATION
    if retyped and any(_rounds(array, narrow) for array in floats):
        return Kind.LOSSY_CAST  # of an argument or a constant, to the side's type
    is_slight = made.relative < math.sqrt(eps(output.dtype))
    return Kind.AMPLIFIED if retyped or (primitives.is_opaque(op) and is_slight) else Kind.FAULT


def _why_sums_differ(
    op: Op, arrays: list[np.ndarray], output: np.ndarray, made: Difference, sides: Sequence[Kernels]
) -> Kind:
    base, other = sides
    if not (is_float(output.dtype) and math.isfinite(made.absolute)):
        return Kind.FAULT
    magnitudes = [
        np.abs(array).astype(array.dtype) if is_float(array.dtype) else array for array in arrays
    ]
    size = abs(to_host(base.run(op, magnitudes)[0])[made.index].item())
    may_round_operands = any(side.may_round_products for side in sides) or not isinstance(
        op.params.get("precision"), tuple | None
    )
    is_single = output.dtype in (np.float32, np.complex64)
    if op.name in PRODUCTS and is_single and may_round_operands:
        if eps(output.dtype) * size < made.absolute <= 2 * eps(jnp.bfloat16) * size:
            return Kind.PRODUCT_PRECISION
    if made.absolute <= 4 * eps(output.dtype) * size:
        return Kind.CANCELLATION
    fits_worst_case = made.absolute <= primitives.terms(op) * eps(output.dtype) * size
    return Kind.STALL if fits_worst_case else Kind.FAULT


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
