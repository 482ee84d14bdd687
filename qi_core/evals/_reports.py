"""Runs as Markdown and as JUnit XML. What a model or a program wrote stays text in both."""

import re
from collections.abc import Iterable, Iterator, Sequence
from xml.etree import ElementTree

from qi_core._util.markdown import escaped, fenced
from qi_core.evals._results import CaseResult, Scores, Summary

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
_SCORES = ("Passed", "Score", "Progress")


def markdown(summary: Summary, results: Sequence[CaseResult]) -> str:
    parts = [f"# Eval run {escaped(summary.id)}", _runs([summary])]
    if groups := summary.by_difficulty.items():
        parts.append(_table(["Difficulty", *_SCORES], ([k, *_scores(it)] for k, it in groups)))
    columns = ["Case", "Result", "Score", "Progress", "Judge", "Steps", "Calls", "Valid calls"]
    parts += "## Cases", _table([*columns, "Tokens", "Cost", "Seconds"], map(_row, results))
    if failed := [it for it in results if not it.success]:
        parts += "## Failures", *(part for it in failed for part in _failure(it))
    return _printable("\n\n".join(parts)) + "\n"


def trend_markdown(summaries: Sequence[Summary]) -> str:
    return f"# Eval trend\n\n{_runs(summaries)}\n"


def junit(summary: Summary, results: Sequence[CaseResult]) -> str:
    errors = sum(it.error is not None for it in results)
    totals = {
        "name": f"qi eval {summary.id}",
        "tests": str(len(results)),
        "failures": str(len(results) - summary.passed - errors),
        "errors": str(errors),
        "skipped": str(sum(it.success and it.unjudged for it in results)),
        "time": str(summary.duration_ms / 1000),
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, timestamp=summary.started.isoformat())
    for it in results:
        about = {"classname": it.mode or "run", "name": it.label, "time": f"{it.duration_ms / 1e3}"}
        case = ElementTree.SubElement(suite, "testcase", about)
        if not it.success:
            why = {"type": str(it.error_type), "message": it.problems[0].partition("\n")[0]}
            failure = ElementTree.SubElement(case, "error" if it.error else "failure", why)
            failure.text = "\n".join(filter(None, [*it.problems, it.reproduce]))
        elif it.unjudged:
            ElementTree.SubElement(case, "skipped", message="The rubric was not judged.")
        ElementTree.SubElement(case, "system-out").text = it.final
    ElementTree.indent(root)
    # ElementTree writes control characters as they are, though XML forbids them.
    return _printable(ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()) + "\n"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _runs(summaries: Sequence[Summary]) -> str:
    rows = (
        [
            *(it.label, f"{it.started:%Y-%m-%d %H:%M %Z}", *_scores(it)),
            *_spending(it.total_tokens, it.estimated_cost_usd, it.duration_ms),
        ]
        for it in summaries
    )
    return _table(["Run", "Started", *_SCORES, "Tokens", "Cost", "Seconds"], rows)


def _scores(it: Scores) -> list[str]:
    passed = f"{it.passed} of {it.attempts} ({it.pass_rate:.0%})"
    return [passed, *_rates(it.score, it.progress_rate)]


def _rates(*rates: float | None) -> list[str]:
    return ["" if it is None else f"{it:.2f}" for it in rates]


def _spending(tokens: int, cost: float | None, duration_ms: int) -> list[str]:
    dollars = "unknown" if cost is None else f"${cost:.4f}"
    return [f"{tokens:,}", dollars, f"{duration_ms / 1000:.1f}"]


def _row(it: CaseResult) -> list[str]:
    verdict = "passed" if it.success else f"failed ({it.error_type})"
    if it.unjudged:
        verdict += ", not judged"
    return [
        *(it.label, verdict, *_rates(it.score, it.progress_rate, it.judge_score)),
        *(str(it.usage.get(name, 0)) for name in ("steps", "toolCalls")),
        *_rates(it.tool_execution_validity),
        *_spending(it.usage.get("totalTokens", 0), it.estimated_cost_usd, it.duration_ms),
    ]


def _failure(it: CaseResult) -> Iterator[str]:
    yield f"### {escaped(it.label)}"
    yield fenced("\n".join(it.problems), "text")
    if it.final:
        yield from ("Its final output:", fenced(it.final, "text"))
    if it.reproduce:
        yield from ("To run it again:", fenced(it.reproduce, "sh"))
    files = {"trace": it.trace, "stdout": it.stdout, "stderr": it.stderr, "workspace": it.workspace}
    if links := [f"[{name}]({path})" for name, path in files.items() if path]:
        yield f"See its {', '.join(links)}."


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(escaped, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
