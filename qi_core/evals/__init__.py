"""Cases that say what an agent should do, and runs that tell whether it does.

    report = await run(load_cases("evals"), folder=".qi/evals", agent=build_runtime)
    regressed = compare("main", report.folder, folder=".qi/evals").regressed

`qi eval` does the same, with the arguments that a `Harness` makes of the user's settings.
"""

from qi_core.evals._case import Case
from qi_core.evals._harness import Harness
from qi_core.evals._history import Comparison, compare, promote, trend
from qi_core.evals._langfuse import export_to_langfuse
from qi_core.evals._loading import load_cases
from qi_core.evals._results import CaseResult, Check, Report, Scores, Summary
from qi_core.evals._running import run

__all__ = [
    "Case",
    "CaseResult",
    "Check",
    "Comparison",
    "Harness",
    "Report",
    "Scores",
    "Summary",
    "compare",
    "export_to_langfuse",
    "load_cases",
    "promote",
    "run",
    "trend",
]
