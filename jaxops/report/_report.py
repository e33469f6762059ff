"""What a check returns."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from jaxops.report._view import Passage, Table, View, Viewable

Status = Literal["passed", "failed", "inconclusive"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of a verdict."""

    kind: str
    name: str
    """The function that carries a custom rule, or else the primitive of the forward op."""
    source: str
    """`path:line` in the user's code."""
    message: str
    """What happened, with the values, and what to do."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report(Viewable):
    """A verdict and its causes. True only when the check passed."""

    status: Status
    summary: str
    findings: tuple[Finding, ...] = ()
    """The likeliest cause first."""
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.status == "passed"

    def with_notes(self, *notes: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def tables(self) -> list[Table]:
        return []

    def view(self) -> View:
        passages = [Passage(f"{f.kind}: {f.name}", f.source, f.message) for f in self.findings]
        return View(self.status, self.summary, passages, self.tables(), self.notes)

    def to_json(self) -> str:
        """Every field in full, as strict JSON: NaN and infinities are strings."""
        return json.dumps(_plain(self), indent=2, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as `.html` (self-contained), `.json` or `.txt`, by the path's suffix."""
        formats = {".html": self.to_html, ".json": self.to_json, ".txt": self.__str__}
        path = Path(path)
        if path.suffix.lower() not in formats:
            raise ValueError(f"`path` must end in {', '.join(formats)}, but is {str(path)!r}.")
        path.write_text(formats[path.suffix.lower()]() + "\n", encoding="utf-8")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        return {name: _plain(getattr(value, name)) for name in fields if not name.startswith("_")}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
