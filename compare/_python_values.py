"""A function that reads values in Python is replayed with the answers of its eager run."""

from collections.abc import Sequence

import numpy as np

from compare._causes import ADVICE, Kind
from compare._difference import is_float
from compare._report import Finding, Report
from compare._verdict import Output
from jaxops.program import Program


def off_the_path(
    program: Program, outputs: Sequence[Output], reference: str, candidate: str
) -> Report | None:
    """A report if a side would have given Python other answers, and so returned NaN.

    A branch that only one side takes is a difference like any other.
    """
    if not program.follows_values:
        return None
    pairs = zip(outputs, program.jaxpr.out_avals, strict=True)
    floats = [output for output, aval in pairs if is_float(aval.dtype) and aval.size]
    strayed = [all(_is_nan(output, side) for output in floats) for side in range(2)]
    if not floats or not (any(strayed) if program.reads_floats else all(strayed)):
        return None
    kind = Kind.PYTHON_VALUE
    source = (*program.reads_floats, program.site.source)[0]
    return Report(
        status="inconclusive",
        summary="the function reads values in Python, and a side cannot follow it.",
        findings=(Finding(kind=kind.value, name="function", source=source, message=ADVICE[kind]),),
        reference=reference,
        candidate=candidate,
        leaves=(),
    )


def _is_nan(output: Output, side: int) -> bool:
    return output.has_nans if output.leaf.agrees else bool(np.isnan(output.pair[side]).all())
