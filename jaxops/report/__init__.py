"""Findings and reports, and their views as text, HTML and JSON."""

from jaxops.report._figure import figure
from jaxops.report._progress import progress
from jaxops.report._report import Finding, Report, Status
from jaxops.report._view import Passage, Table, View, Viewable
from jaxops.report._words import counted, did_you_mean, listed, shortened

__all__ = [
    "Finding",
    "Passage",
    "Report",
    "Status",
    "Table",
    "View",
    "Viewable",
    "counted",
    "did_you_mean",
    "figure",
    "listed",
    "progress",
    "shortened",
]
