"""Find the user's own line behind an op."""

import inspect
import os
import sysconfig
import traceback as tracebacks
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jax

from jaxops.program import _compat

_INSTALLED = {"site-packages", "dist-packages"}
_LIBRARIES = (
    sysconfig.get_path("stdlib") + os.sep,
    f"{Path(jax.__file__).parent}{os.sep}",
    *(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("jaxops", "gradcheck", "compare")),
    "<frozen",
)


@cache
def is_users(path: str) -> bool:
    return not (path.startswith(_LIBRARIES) or _INSTALLED.intersection(Path(path).parts))


@lru_cache(maxsize=1 << 14)
def user_line(traceback: Any) -> str | None:
    """The innermost `path:line` of the user's, within the trace that made the op.

    JAX caches traces, so frames beyond the start of one may belong to an earlier caller.
    """
    if traceback is None:
        return None
    for path, line, began_trace in _compat.frames(traceback):
        if began_trace:
            return None
        if is_users(path):
            return f"{path}:{line}"
    return None


def caller_line() -> str:
    """The `path:line` at which the user's code called into this library."""
    for frame, line in tracebacks.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>"
