"""Compare one function on two backends."""

from collections.abc import Callable
from typing import Any

from compare._backend import BackendLike, as_backend, default_candidate
from compare._comparison import Comparison
from compare._lockstep import Callback
from compare._report import Report
from compare._side import Side
from jaxops import program


def backends(f: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """Run `f(*args)` on two backends, and if they differ, find the op and the line."""
    return _comparison(f, *args, **options)(*args)


def assert_backends(f: Callable[..., Any], *args: Any, **options: Any) -> Report:
    __tracebackhide__ = True
    report = backends(f, *args, **options)
    if not report:
        raise AssertionError(report)
    return report


def prepare(f: Callable[..., Any], *args: Any, **options: Any) -> Comparison:
    comparison = _comparison(f, *args, **options)
    inputs = comparison.candidate.program.inputs(*args)
    for side in comparison.reference, comparison.candidate:
        side.compile(inputs)
    return comparison


def _comparison(
    f: Callable[..., Any],
    *args: Any,
    reference: BackendLike = "cpu",
    candidate: BackendLike | None = None,
    per_op: bool = False,
    before_op: Callback | None = None,
    **tolerances: float,
) -> Comparison:
    first = as_backend(reference, "reference")
    second = default_candidate(first) if candidate is None else as_backend(candidate, "candidate")
    aside = (
        "No accelerator is present, so the TPU is emulated."
        if candidate is None and second.matmul
        else ""
    )
    traced = program.trace(f, *args)
    return Comparison(
        Side(f, traced, first), Side(f, traced, second), None, per_op, before_op, aside
    )
