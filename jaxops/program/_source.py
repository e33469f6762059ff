"""Find the user's own line behind an op."""

import inspect
import os
import sysconfig
import traceback as tracebacks
from functools import cache, lru_cache
from pathlib import Path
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


class Frame(NamedTuple):
    source: str
    function: str
    direct: bool
    """Whether the user called JAX here, and not a library that called JAX."""


@lru_cache(maxsize=1 << 14)
def user_frame(traceback: Any) -> Frame | None:
    """The user's innermost frame, within the trace that made an op."""
    direct = True
    for path, line, function in _compat.frames(traceback):
        if is_users(path):
            return Frame(f"{path}:{line}", function, direct)
        direct = direct and path.startswith(_JAX)
    return None


@lru_cache(maxsize=1 << 14)
def bypasses_library_function(traceback: Any, name: str, definition: str) -> bool:
    """Whether the function is a library's, and yet not on this traceback."""
    file = definition.rpartition(":")[0]
    on_stack = any(
        (path, function) == (file, name) for path, _, function in _compat.frames(traceback)
    )
    return bool(file) and not is_users(file) and not on_stack


def caller_line() -> str:
    """The `path:line` at which the user's code called into this library."""
    for frame, line in tracebacks.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>"
