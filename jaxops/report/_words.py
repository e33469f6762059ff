"""Phrases that messages share."""

import contextlib
import difflib
import os
import sys
from collections.abc import Iterable, Sequence

_TWO_UP = os.path.join(os.pardir, os.pardir)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 leaf`, `2,000 leaves`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], limit: int = 8) -> str:
    """The first few names in backticks, and how many more there are."""
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more or "none"


def did_you_mean(name: str, known: Sequence[str]) -> str:
    """A question to append to a sentence, or nothing if no known name is close."""
    return "".join(f" Did you mean `{c}`?" for c in difflib.get_close_matches(name, known, n=1))


def shortened(source: str) -> str:
    """A `path:line` relative to a nearby working directory, or a notebook's `In[3]:line`."""
    path, _, line = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (cell := shell.compile.format_code_name(path)):
        return f"{cell[1]}:{line}"
    with contextlib.suppress(ValueError):  # on another drive
        if os.path.isabs(source) and not (relative := os.path.relpath(source)).startswith(_TWO_UP):
            return relative
    return source
