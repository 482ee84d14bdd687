"""Evals: cases that say what an agent should do, and runs that check whether it does.

    report = await run(load_cases("evals"), folder=".qi/evals", agent=build_runtime)
    regressed = compare("main", report.folder, folder=".qi/evals").regressed

`qi eval` does the same. It uses a `Harness` to build the arguments from the user's settings.
"""

from qi_core.evals._baselines import Comparison, compare, promote, trend
from qi_core.evals._harness import Harness
from qi_core.evals._langfuse import export_to_langfuse
from qi_core.evals._loading import Case, load_cases
from qi_core.evals._results import CaseResult, Check, Report, Scores, Summary
from qi_core.evals._runner import run
from qi_core.evals._schema import Difficulty, Mode

__all__ = [
    "Case",
    "CaseResult",
    "Check",
    "Comparison",
    "Difficulty",
    "Harness",
    "Mode",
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
