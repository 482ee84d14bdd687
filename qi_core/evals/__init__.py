"""Evals: cases that say what an agent should do, and runs that tell whether it does."""

from qi_core.evals._history import Comparison, compare, promote, trend
from qi_core.evals._results import Check, Report, Result, Scores, Summary

__all__ = [
    "Check",
    "Comparison",
    "Report",
    "Result",
    "Scores",
    "Summary",
    "compare",
    "promote",
    "trend",
]
