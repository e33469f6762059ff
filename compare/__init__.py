"""Find the op and the line where two backends part."""

from compare._api import assert_backends, backends, prepare
from compare._backend import Backend

__all__ = ["Backend", "assert_backends", "backends", "prepare"]
