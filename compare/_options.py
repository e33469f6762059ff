"""The options that the entry points share."""

import math
from numbers import Real
from typing import TypedDict

from compare._backend import BackendLike
from compare._diagnosis import Callback
from compare._difference import Tolerance


class Tolerances(TypedDict, total=False):
    atol: float | None
    rtol: float | None
    ulps: float | None
    epsilon: float | None


class Options(Tolerances, total=False):
    reference: BackendLike
    candidate: BackendLike
    per_op: bool
    before_op: Callback | None


def tolerance_of(**given: float | None) -> Tolerance | None:
    """The user's own tolerance, or None if they set no part of it."""
    if unknown := given.keys() - Tolerances.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise TypeError(
            f"There is no option `{min(unknown)}`; the options are {known}. To give the function "
            "a keyword argument, wrap it in `functools.partial`."
        )
    parts = {name: value for name, value in given.items() if value is not None}
    for name, value in parts.items():
        is_number = isinstance(value, Real) or getattr(value, "shape", None) == ()
        if not (is_number and 0 <= value < math.inf):
            raise ValueError(f"`{name}` must be a finite number of at least 0, not {value!r}.")
    if "epsilon" in parts:
        if len(parts) > 1:
            raise ValueError("`epsilon` is a plain absolute tolerance: to add to it, use `atol`.")
        return Tolerance(atol=float(parts["epsilon"]))
    return Tolerance(**{name: float(value) for name, value in parts.items()}) if parts else None  # type: ignore[arg-type]
