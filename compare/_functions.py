"""Compare two functions that should compute the same."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from compare._backend import Backend, BackendLike, as_backend
from compare._causes import Kind
from compare._comparison import Comparison, without_estimate
from compare._difference import Tolerance, measure
from compare._findings import of_output
from compare._host import concrete, copied, gathered
from compare._noise import Noise
from compare._options import Tolerances, tolerance_of
from compare._primitives import CannotStep
from compare._report import Finding, Report
from compare._side import Side
from compare._tolerance import UNKNOWN_WORK, allow_for_noise, work_of
from compare._trees import Trees
from compare._verdict import Output, worst_of
from jaxops.program import caller_line, trace


def functions(
    f: Callable[..., Any],
    g: Callable[..., Any],
    *args: Any,
    reference: BackendLike = "cpu",
    candidate: BackendLike = None,
    **tolerances: Unpack[Tolerances],
) -> Report:
    """Compare two functions with the same outputs: a kernel and its reference, or a port.

    Args:
        f: The reference function. One that JAX cannot trace, such as NumPy code, is simply called.
        g: The candidate function, likewise.
        *args: The arguments of both.
        reference: The backend of `f`.
        candidate: The backend of `g`; by default the same.
        **tolerances: `atol`, `rtol`, `ulps` or `epsilon`, as for `backends`.

    Returns:
        A report. If the two agree in float64, its findings name the ops that lose the accuracy.

    >>> import jax.numpy as jnp
    >>> def naive(x):
    ...     return jnp.exp(x) - 1
    >>> functions(jnp.expm1, naive, 1e-6).summary
    'naive on cpu differs from expm1 on cpu in 1 of 1 output: cancellation in `sub`.'
    """
    tolerance = tolerance_of(**tolerances)
    first = as_backend(reference, "reference")
    runs = (
        _Run(f, "f", first, args),
        _Run(g, "g", first if candidate is None else as_backend(candidate, "candidate"), args),
    )
    traced = [run for run in runs if run.side]
    works = {
        path: max(run.works.get(path, UNKNOWN_WORK) for run in traced)
        for run in traced
        for path in run.works
    }
    judged = Trees((runs[0].result, runs[1].result), "output", tolerance, works)
    noises = [run.noise for run in traced]
    paths = [output.path for output in judged.outputs]
    if judged.unmatched or any(list(run.works) != paths for run in traced):
        noises = []
    details: dict[str, Any] = {}
    if noises and tolerance is None:
        try:
            allow_for_noise(judged.outputs, noises)
        except CannotStep as limit:
            details = without_estimate(judged.outputs, limit)
    findings = judged.findings(runs[1].name, caller_line())
    if findings and noises:
        with contextlib.suppress(CannotStep):
            findings = _explained(judged.outputs, runs, args, tolerance) or findings
    return judged.report(runs[0].label, runs[1].label, findings, **details)


class _Run:
    """One function, run on its backend if JAX can trace it."""

    def __init__(
        self, f: Callable[..., Any], argument: str, backend: Backend, args: Sequence[Any]
    ) -> None:
        if not callable(f):
            raise TypeError(f"`{argument}` must be a function, but is a {type(f).__name__}.")
        self.name = getattr(f, "__name__", argument).replace("<lambda>", argument)
        try:
            program = trace(f, *args)
        except Exception:  # foreign code fails on tracers in any way; a real error recurs below
            program = None
        self.side = None
        if program is None or program.follows_values:
            if backend.dtype or backend.matmul or backend.overrides:
                raise ValueError(f"JAX cannot trace `{argument}`, so it cannot run on {backend}.")
            self.result, self.label = f(*copied(args)), self.name
            return
        self.side = Side(f, program, backend)
        inputs = concrete(program.inputs(*args))
        self.result = program.results.fill(self.side.run(inputs))
        self.label = f"{self.name} on {backend}"
        self.works = dict(zip(program.results.paths, work_of(program), strict=True))
        self.noise = Noise(self.side.local, [backend.dtype], list(map(gathered, inputs)))


def _explained(
    outputs: Sequence[Output],
    runs: Sequence[_Run],
    args: Sequence[Any],
    tolerance: Tolerance | None,
) -> list[Finding]:
    """Blame the arithmetic of one function if the two agree in float64, or else their formulas."""
    index = worst_of(outputs)
    output, sides = outputs[index], [run.side for run in runs[::-1] if run.side]
    if output.leaf.difference is None:
        return []
    exact = [
        run.noise.exact(index) if run.side else got
        for run, got in zip(runs, output.pair, strict=True)
    ]
    if measure(exact[0], exact[1], output.tolerance).absolute < output.leaf.difference.absolute / 4:
        for side in sides:
            pair = Side(side.f, side.program, Backend(dtype="float64")), side
            report = Comparison(lambda *_, pair=pair: pair, args, tolerance).run(args)
            if report.findings:
                return list(report.findings)
    why = "The two functions differ in float64 too, here or at any line that leads here."
    finding = of_output(sides[0].local, index, output, Kind.MISMATCH, why)
    # The op that returns the output is no more to blame than any other.
    return [dataclasses.replace(finding, name=next(run.name for run in runs[::-1] if run.side))]
