"""Draw the errors along the ops."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxops.report import figure, shortened

if TYPE_CHECKING:
    from compare._report import Report

_LABELLED = 3


def plot(report: Report, ax: Any) -> Any:
    if not report.ops:
        raise ValueError("This report has no per-op errors to draw: compare with `per_op=True`.")
    ax = ax or figure(8, 3.6).subplots()
    errors = np.array([(op.made, op.inherited) for op in report.ops])
    drawable = errors[np.isfinite(errors) & (errors > 0)]
    top = 10 * max(drawable.max(initial=0), 1e-8 if not drawable.size else 0)
    made, inherited = np.where(errors > 0, np.where(np.isinf(errors), top, errors), np.nan).T
    ax.plot(inherited, ".-", color="C0", linewidth=0.7, markersize=3, alpha=0.7, label="inherited")
    ax.plot(made, "o", color="C1", markersize=4, label="made")
    if np.isinf(errors).any():
        ax.axhline(top, color="C3", linestyle=":", linewidth=1, label="NaN or infinite on one side")
    ax.set_yscale("log")
    ax.set_ylim(max(drawable.min(initial=top / 10), top * 1e-14) / 3, top * 30)
    for rank, finding in enumerate(report.findings[:_LABELLED]):
        places = [
            index
            for index, op in enumerate(report.ops)
            if (op.name, op.source, op.scope, op.shapes)
            == (finding.name, finding.source, finding.scope, finding.shapes)
        ]
        if places:
            at = max(places, key=lambda index: errors[index].max())
            is_right = at > len(errors) / 2
            ax.axvline(at, color="C3", linewidth=0.8, alpha=0.5)
            ax.annotate(
                f"{rank + 1}. {finding.name}, {os.path.basename(shortened(finding.source))}",
                (at, 0.97 - 0.07 * rank),
                (-3 if is_right else 3, 0),
                xycoords=("data", "axes fraction"),
                textcoords="offset points",
                horizontalalignment="right" if is_right else "left",
                verticalalignment="top",
                fontsize="small",
                color="C3",
                parse_math=False,
            )
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="op, in the order of running", ylabel="relative error, in norm")
    ax.set_title(f"{report.candidate} against {report.reference}", fontsize="medium")
    ax.legend(loc="best", fontsize="small")
    return ax.figure
