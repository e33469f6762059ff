"""What the batch-norm pass returns, and how it prints."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxops.report import Table, View, Viewable, counted, shortened

_VALUES_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class Site:
    """The negative gammas of one batch norm."""

    leaf: str
    """Such as `params['bn1']['scale']`, or `closed-over float32[64]`."""
    source: str
    """`path:line` of the multiplication, in the user's code."""
    channels: tuple[Any, ...]
    """Indices into the leaf: integers, or tuples for a leaf with several axes, such as a stack."""
    old_values: tuple[float, ...]

    def cells(self) -> list[Any]:
        line = shortened(self.source)
        return [self.leaf, line, len(self.channels) or None]


@dataclasses.dataclass(frozen=True)
class Change(Site):
    """A site whose negative gammas were replaced."""

    new_value: float


@dataclasses.dataclass(frozen=True)
class Skip(Site):
    """A site whose negative gammas remain."""

    reason: str


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GammaResult(Viewable):
    """The new model, `fn(params, *inputs)`, and how it differs from the old one."""

    fn: Callable[..., Any]
    params: Any
    changes: tuple[Change, ...]
    skipped: tuple[Skip, ...]
    batch_norms: int
    """How many were recognized, with negative gammas or without. One in a loop counts once."""
    max_output_change: float
    """The largest absolute change of any output, on the inputs that the pass was given."""

    @property
    def changed(self) -> bool:
        return bool(self.changes)

    def view(self) -> View:
        changes = [
            [*c.cells(), _first(c.channels), _first(c.old_values, ".3g"), f"{c.new_value:.3g}"]
            for c in self.changes
        ]
        skipped = [[*skip.cells(), skip.reason] for skip in self.skipped]
        tables = [
            Table(["changed", "line", "gammas", "channels", "old values", "new"], changes, None),
            Table(["skipped", "line", "gammas", "reason"], skipped, None),
        ]
        gammas = counted(sum(len(change.channels) for change in self.changes), "negative gamma")
        done = f"{gammas} at {counted(len(changes), 'site')}" if changes else "0 gammas"
        headline = (
            f"{done}, {counted(len(skipped), 'site')} skipped, "
            f"{counted(self.batch_norms, 'batch norm')} found; "
            f"max_output_change = {self.max_output_change:.3g}"
        )
        return View("changed" if changes else "unchanged", headline, tables=tables)


class OutputChangeError(ValueError):
    """The outputs moved by more than the tolerance. `result` is the change that was refused."""

    def __init__(self, message: str, result: GammaResult | None = None) -> None:
        super().__init__(message)
        self.result = result


def _first(values: Sequence[Any], style: str = "") -> str:
    shown = [format(value, style) for value in values[:_VALUES_SHOWN]]
    return ", ".join(shown + ["..."] * (len(values) > _VALUES_SHOWN))
