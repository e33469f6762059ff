"""What a comparison returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from compare._difference import Difference
from compare._verdict import Leaf
from jaxops import report
from jaxops.report import Table, counted, shortened


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding(report.Finding):
    """An op at which the sides part, or several of one primitive on one line."""

    scope: str = ""
    """Named scopes and transformations around the op, such as a flax module."""
    shapes: str = ""
    iteration: tuple[int, ...] = ()
    """The index in each loop around the op, outermost first."""
    difference: Difference | None = None
    """The worst element, with its absolute, relative and ULP error."""
    made: float | None = None
    """The op's relative error, in norm, when both sides run it on identical inputs."""
    inherited: float | None = None
    """The same when each side runs it on its own values."""
    effect: float | None = None
    """The share of the outputs' difference, from 0 to 1, that this alone reproduces."""
    ops: tuple[str, ...] = ()
    """For a difference that needs fusion, the fewest ops that show it."""
    cured: bool | None = None
    """Whether the outputs agreed in a rerun with the remedy, if there was one."""


@dataclasses.dataclass(frozen=True)
class OpError:
    """The relative errors of one op, in norm, at their worst over a loop's iterations."""

    name: str
    source: str
    scope: str
    shapes: str
    iteration: tuple[int, ...]
    made: float
    inherited: float


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report(report.Report):
    """The verdict on two sides, true only if they agree."""

    findings: tuple[Finding, ...] = ()
    reference: str
    candidate: str
    leaves: tuple[Leaf, ...]
    """Every output, furthest from its tolerance first."""
    ops: tuple[OpError, ...] = ()
    """Every op in the order in which it first ran, after a failure or with `per_op=True`."""
    nearer: str | None = None
    """After a failure, `"reference"` or `"candidate"`: whose outputs are nearer a float64 run."""

    def tables(self) -> list[Table]:
        shown = [leaf for leaf in self.leaves if leaf.differs] or self.leaves[:3]
        headers = ("output", "worst at", "reference", "candidate", "error", "tolerance", "outside")
        tables = [Table(headers, [_row(leaf) for leaf in shown if leaf.excess], limit=5)]
        if not self.findings:
            erring = sorted((op for op in self.ops if op.made), key=lambda op: -op.made)
            rows = [
                (op.name, shortened(op.source), f"{op.made:.2g}", f"{op.inherited:.2g}")
                for op in erring
            ]
            tables.append(Table(("op", "line", "made", "inherited"), rows, limit=5))
        return tables

    def plot(self, ax: Any = None) -> Any:
        """Draw the error that each op makes and inherits, in the order in which the ops ran.

        Args:
            ax: The matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The figure, which a notebook shows.
        """
        from compare._plot import plot

        return plot(self, ax)


def _row(leaf: Leaf) -> tuple[Any, ...]:
    name = leaf.path + (f" (replica {leaf.replica})" if leaf.replica else "")
    name = name if len(name) <= 48 else f"{name[:12]}...{name[-33:]}"
    if (worst := leaf.difference) is None:
        return name, None, None, None, "no match", None, None
    figures = f"{worst.absolute:.2g}", f"{worst.tolerance:.2g}", f"{worst.outside:,}"
    return name, list(worst.index), worst.reference, worst.candidate, *figures


def conclude(
    reference: str,
    candidate: str,
    leaves: Sequence[Leaf],
    findings: Sequence[Finding] = (),
    *,
    aside: str = "",
    status: report.Status | None = None,
    **fields: Any,
) -> Report:
    """The report, with a first line that gives the verdict and the likeliest cause."""
    differing = sum(leaf.differs for leaf in leaves)
    outputs = counted(len(leaves), "output")
    if not leaves:
        status, summary = "inconclusive", "there are no arrays to compare"
    elif not differing:
        summary = f"{candidate} agrees with {reference} in {outputs}"
    else:
        bound = "" if all(leaf.settled for leaf in leaves) else "at least "
        summary = f"{candidate} differs from {reference} in {bound}{differing:,} of {outputs}"
        if findings and findings[0].name:
            summary += f": {findings[0].kind} in `{findings[0].name}`"
    return Report(
        status=status or ("failed" if differing else "passed"),
        summary=f"{summary}. {aside}".strip(),
        findings=tuple(findings),
        reference=reference,
        candidate=candidate,
        leaves=tuple(sorted(leaves, key=lambda leaf: -leaf.excess)),
        **fields,
    )
