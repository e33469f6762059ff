"""Phrases that messages share."""

import difflib
import os
from collections.abc import Iterable, Sequence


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
    """A `path:line` relative to the working directory, if it is below that."""
    return source.removeprefix(os.getcwd() + os.sep)
