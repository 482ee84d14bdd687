"""Rendering runs as Markdown and as JUnit XML.

Whatever a model or a program wrote is escaped, so that it cannot become markup in either format.
"""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from qi_core._util.markdown import escaped, fenced
from qi_core.evals._results import CaseResult, Scores, Summary

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
_SCORE_COLUMNS = ("Passed", "Score", "Progress")
_USAGE_COLUMNS = ("Tokens", "Cost", "Seconds")


def _escape_unprintable(text: str) -> str:
    """Replace each control character with its escape in Python."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


# Markdown


def markdown_report(summary: Summary, results: Sequence[CaseResult]) -> str:
    """Return a run's report.md: its totals, a row for each attempt, and the details of failures."""
    parts = [f"# Eval run {escaped(summary.id)}", _runs_table([summary])]
    if summary.by_difficulty:
        rows = [[level, *_score_cells(scores)] for level, scores in summary.by_difficulty.items()]
        parts.append(_table(["Difficulty", *_SCORE_COLUMNS], rows))
    parts += ["## Cases", _results_table(results)]
    if failures := [_failure_section(result) for result in results if not result.success]:
        parts += ["## Failures", *failures]
    return _escape_unprintable("\n\n".join(parts)) + "\n"


def markdown_trend(summaries: Sequence[Summary]) -> str:
    """Return trend.md, which has a row for each run."""
    return f"# Eval trend\n\n{_runs_table(summaries)}\n"


def _runs_table(summaries: Sequence[Summary]) -> str:
    rows = [
        [
            summary.label,
            f"{summary.started:%Y-%m-%d %H:%M %Z}",
            *_score_cells(summary),
            *_usage_cells(summary.total_tokens, summary.estimated_cost_usd, summary.duration_ms),
        ]
        for summary in summaries
    ]
    return _table(["Run", "Started", *_SCORE_COLUMNS, *_USAGE_COLUMNS], rows)


def _results_table(results: Sequence[CaseResult]) -> str:
    columns = ["Case", "Result", "Score", "Progress", "Judge", "Steps", "Calls", "Valid calls"]
    return _table([*columns, *_USAGE_COLUMNS], [_result_row(result) for result in results])


def _result_row(result: CaseResult) -> list[str]:
    verdict = "passed" if result.success else f"failed ({result.error_type})"
    if result.unjudged:
        verdict += ", not judged"
    usage = result.usage
    return [
        result.label,
        verdict,
        _rate_cell(result.score),
        _rate_cell(result.progress_rate),
        _rate_cell(result.judge_score),
        str(usage.get("steps", 0)),
        str(usage.get("toolCalls", 0)),
        _rate_cell(result.tool_execution_validity),
        *_usage_cells(usage.get("totalTokens", 0), result.estimated_cost_usd, result.duration_ms),
    ]


def _score_cells(scores: Scores) -> list[str]:
    passed = f"{scores.passed} of {scores.attempts} ({scores.pass_rate:.0%})"
    return [passed, _rate_cell(scores.score), _rate_cell(scores.progress_rate)]


def _rate_cell(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.2f}"


def _usage_cells(tokens: int, cost: float | None, duration_ms: int) -> list[str]:
    dollars = "unknown" if cost is None else f"${cost:.4f}"
    return [f"{tokens:,}", dollars, f"{duration_ms / 1000:.1f}"]


def _failure_section(result: CaseResult) -> str:
    parts = [f"### {escaped(result.label)}", fenced("\n".join(result.problems), "text")]
    if result.final:
        parts += ["Its final output:", fenced(result.final, "text")]
    if result.reproduce:
        parts += ["To run it again:", fenced(result.reproduce, "sh")]
    paths = {
        "trace": result.trace,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "workspace": result.workspace,
    }
    if links := [f"[{name}]({path})" for name, path in paths.items() if path]:
        parts.append(f"See its {', '.join(links)}.")
    return "\n\n".join(parts)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns)]
    for row in rows:
        lines.append([escaped(cell) for cell in row])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


# JUnit XML


def junit_report(summary: Summary, results: Sequence[CaseResult]) -> str:
    """Return a run's junit.xml, which has a test case for each result."""
    errors = sum(result.error is not None for result in results)
    totals = {
        "name": f"qi eval {summary.id}",
        "tests": str(len(results)),
        "failures": str(len(results) - summary.passed - errors),
        "errors": str(errors),
        "skipped": str(sum(result.success and result.unjudged for result in results)),
        "time": str(summary.duration_ms / 1000),
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, timestamp=summary.started.isoformat())
    suite.extend([_junit_test_case(result) for result in results])
    ElementTree.indent(root)
    xml = ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()
    # ElementTree writes control characters as they are, though XML forbids them.
    return _escape_unprintable(xml) + "\n"


def _junit_test_case(result: CaseResult) -> ElementTree.Element:
    test_case = ElementTree.Element(
        "testcase",
        classname=result.mode or "run",
        name=result.label,
        time=str(result.duration_ms / 1000),
    )
    if not result.success:
        failure = ElementTree.SubElement(
            test_case,
            "error" if result.error else "failure",
            type=str(result.error_type),
            message=result.problems[0].partition("\n")[0],
        )
        failure.text = "\n".join(filter(None, [*result.problems, result.reproduce]))
    elif result.unjudged:
        ElementTree.SubElement(test_case, "skipped", message="The rubric was not judged.")
    ElementTree.SubElement(test_case, "system-out").text = result.final
    return test_case
