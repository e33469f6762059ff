"""Find the user's own line behind an op."""

import inspect
import os
import sysconfig
import traceback as tracebacks
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax

from jaxops.program import _compat

_INSTALLED = {"site-packages", "dist-packages"}
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_LIBRARIES = (
    sysconfig.get_path("stdlib") + os.sep,
    _JAX,
    *(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("jaxops", "gradcheck", "compare")),
    "<frozen",
)


@cache
def is_users(path: str) -> bool:
    """Whether a file is the user's own, and not part of Python or an installed library."""
    return not (path.startswith(_LIBRARIES) or _INSTALLED.intersection(Path(path).parts))


def is_jaxs(path: str) -> bool:
    return path.startswith(_JAX)


class Frame(NamedTuple):
    source: str
    function: str
    direct: bool
    """Whether the user called JAX here, and not a library that called JAX."""


@lru_cache(maxsize=1 << 14)
def user_frame(traceback: Any) -> Frame | None:
    """The user's innermost frame, within the trace that made an op."""
    direct = True
    for code, line in _compat.frames(traceback):
        if is_users(code.co_filename):
            return Frame(f"{code.co_filename}:{line}", code.co_name, direct)
        direct = direct and is_jaxs(code.co_filename)
    return None


@lru_cache(maxsize=1 << 14)
def bypasses_library_function(traceback: Any, name: str, definition: str) -> bool:
    """Whether the function is a library's, and yet not on this traceback."""
    file = definition.rpartition(":")[0]
    on_stack = any(
        (code.co_filename, code.co_name) == (file, name) for code, _ in _compat.frames(traceback)
    )
    return bool(file) and not is_users(file) and not on_stack


def called_by_jax(traceback: Any, name: str) -> bool:
    """Whether it was one of JAX's own functions that called the function `name`."""
    codes = [code for code, _ in _compat.frames(traceback)]
    callers = [outer for inner, outer in pairwise(codes) if inner.co_name == name]
    return bool(callers) and is_jaxs(callers[-1].co_filename)


def wrapped_function(body: Any, definition: str) -> tuple[str, str] | None:
    """The name and `path:line` of the user's function, if a library's function only calls that.

    `jax.custom_gradient` and equinox's filters put their own function between the two.
    """
    file = definition.rpartition(":")[0]
    if is_users(file) or not body.eqns:
        return None
    first, *rest = (eqn.source_info.traceback for eqn in body.eqns)
    code = _called_from(first, file)
    if code and all(_called_from(traceback, file) is code for traceback in rest):
        return code.co_name, f"{code.co_filename}:{code.co_firstlineno}"
    return None


@lru_cache(maxsize=1 << 14)
def _called_from(traceback: Any, file: str) -> CodeType | None:
    outermost_first = [code for code, _ in _compat.frames(traceback)][::-1]
    callees = (inner for outer, inner in pairwise(outermost_first) if outer.co_filename == file)
    return next((code for code in callees if is_users(code.co_filename)), None)


def caller_line() -> str:
    """The `path:line` at which the user's code called into this library."""
    for frame, line in tracebacks.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>"
