"""Findings and reports, and their views as text, HTML and JSON."""

from jaxops.report._progress import progress
from jaxops.report._report import Finding, Report, Status
from jaxops.report._view import Passage, Table, View, Viewable, counted

__all__ = [
    "Finding",
    "Passage",
    "Report",
    "Status",
    "Table",
    "View",
    "Viewable",
    "counted",
    "progress",
]
