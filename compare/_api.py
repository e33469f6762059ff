"""Compare one function on two backends."""

import os
from collections.abc import Callable
from typing import Any, Unpack

from compare._backend import Backend, BackendLike, as_backend, default_candidate
from compare._comparison import Comparison
from compare._diagnosis import Callback
from compare._options import Options, tolerance_of
from compare._recording import Recording, load
from compare._replay import RecordedSide
from compare._report import Report
from compare._side import Side
from jaxops.program import Program, trace


def backends(f: Callable[..., Any], *args: Any, **options: Unpack[Options]) -> Report:
    """Run `f(*args)` on two backends, and if they differ, find the op, the line and the remedy.

    The verdict comes from the function as a whole, over every output and every replica. By default
    an output may differ by what ordinary rounding in the coarser side's types can do to it.

    Args:
        f: Any JAX function.
        *args: Its arguments: pytrees of arrays, and anything else, which is held constant. With a
            recording as a side, leave them out or give only their shapes to use the recorded ones.
        **options:
            reference: A `Backend` or its short form, a `Recording` or its path. Default `"cpu"`.
            candidate: The same. Default: the accelerator, or else the emulated TPU; against a
                recording, JAX's default device.
            per_op: Compare every op even if the outputs agree.
            before_op: Called as `before_op(op, inputs)` before each op runs, with the
                `jaxops.program.Op` and the reference's inputs. Implies `per_op`.
            atol, rtol, ulps: Allow `atol + rtol * |reference| + ulps`, in place of the default.
            epsilon: Allow this absolute difference and no more.

    Returns:
        A report, which is true only if the sides agree.

    >>> import jax.numpy as jnp
    >>> def variance(x):
    ...     return (x * x).mean() - x.mean() ** 2
    >>> x = jnp.linspace(0, 1, 100)
    >>> backends(variance, x, reference="float64", candidate="cpu").summary
    'cpu agrees with cpu (float64) in 1 output.'
    >>> backends(variance, x + 1000, reference="float64", candidate="cpu").summary
    'cpu differs from cpu (float64) in 1 of 1 output: cancellation in `sub`.'
    """
    comparison, args = _comparison(f, *args, **options)
    comparison.compile(args)
    return comparison.run(args)


def assert_backends(f: Callable[..., Any], *args: Any, **options: Unpack[Options]) -> Report:
    """`backends`, but raise an `AssertionError` with the report unless it passed.

    >>> import jax.numpy as jnp
    >>> assert_backends(jnp.exp, 12.0, candidate="float16")
    Traceback (most recent call last):
    AssertionError: FAILED: cpu (float16) differs from cpu in 1 of 1 output: overflow in `exp`...
    """
    __tracebackhide__ = True
    report = backends(f, *args, **options)
    if not report:
        raise AssertionError(report)
    return report


def prepare(f: Callable[..., Any], *args: Any, **options: Unpack[Options]) -> Comparison:
    """Trace and compile a comparison once, for many batches or every n-th training step.

    Args:
        f: Any JAX function.
        *args: Its arguments, in which `jax.ShapeDtypeStruct`s may stand for arrays.
        **options: As for `backends`.

    Returns:
        A function that takes arguments of the same types and returns a report.

    >>> import jax, jax.numpy as jnp
    >>> check = prepare(jnp.exp, jax.ShapeDtypeStruct((), "float32"), candidate="float16")
    >>> [check(jnp.float32(x)).status for x in (1, 12)]
    ['passed', 'failed']
    """
    comparison, args = _comparison(f, *args, **options)
    comparison.compile(args)
    return comparison


def _comparison(
    f: Callable[..., Any],
    *args: Any,
    reference: BackendLike = "cpu",
    candidate: BackendLike = None,
    per_op: bool = False,
    before_op: Callback | None = None,
    **tolerances: Any,
) -> tuple[Comparison, tuple[Any, ...]]:
    tolerance = tolerance_of(**tolerances)
    first, aside = _resolved(reference, "reference"), ""
    if candidate is not None:
        second = _resolved(candidate, "candidate")
    elif isinstance(first, Recording):
        second = Backend()
    else:
        second = default_candidate(first)
        aside = "No accelerator is present, so the TPU is emulated." if second.matmul else ""
    if str(first) == str(second) in ("cpu", "gpu", "tpu"):
        aside = "Both sides are one and the same backend."
    for side in first, second:
        if isinstance(side, Recording):
            args = side.arguments(*args)

    def sides(*args: Any) -> tuple[Side, Side]:
        program = trace(f, *args)
        return _side(f, program, first), _side(f, program, second)

    return Comparison(sides, args, tolerance, per_op, before_op, aside), args


def _resolved(side: BackendLike, argument: str) -> Backend | Recording:
    if isinstance(side, Recording):
        return side
    is_path = isinstance(side, str) and any(mark in side for mark in (".", "/", os.sep))
    return load(side) if is_path or isinstance(side, os.PathLike) else as_backend(side, argument)


def _side(f: Callable[..., Any], program: Program, side: Backend | Recording) -> Side:
    return Side(f, program, side) if isinstance(side, Backend) else RecordedSide(f, program, side)
