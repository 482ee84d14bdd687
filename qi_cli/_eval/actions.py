"""The actions of `qi eval`. Each takes the parsed flags and returns the exit code."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

from qi_cli._output import format_table, one_line, print_json, print_notice, print_result
from qi_cli._unattended import handle_stop_signals
from qi_core import Budget, QiError, evals
from qi_core.config import Config

_LISTED_FIELDS = ("id", "name", "mode", "tags", "difficulty")


def _list(flags: Namespace) -> int:
    cases = _load_cases(flags)
    if flags.json:
        records = []
        for case in cases:
            fields = {key: getattr(case, key) for key in _LISTED_FIELDS}
            records.append({**fields, "file": str(case.file)})
        print_json(records, indent=2)
    else:
        columns = ["Id", "Mode", "Difficulty", "Tags", "Name"]
        rows = [
            [case.id, case.mode, case.difficulty or "", ",".join(case.tags), case.name]
            for case in cases
        ]
        print_result(format_table([columns, *rows]))
    return 0


def _run(flags: Namespace) -> int:
    return asyncio.run(_run_cases(flags, _load_cases(flags), Config(trust=flags.trust)))


async def _run_cases(flags: Namespace, cases: Sequence[evals.Case], config: Config) -> int:
    harness = evals.Harness(config)
    folder = _results_folder(flags)
    signals = _cancel_on_signals()
    for notice in harness.notices:
        print_notice(notice)
    needs_real_model = flags.allow_real_model and any(case.mode == "real" for case in cases)
    max_seconds = flags.max_duration_ms / 1000 if flags.max_duration_ms else None
    try:
        async with AsyncExitStack() as stack:
            judge = None
            if flags.judge or flags.judge_model:
                judge = await stack.enter_async_context(harness.judge(model=flags.judge_model))
            total = len(cases[: flags.max_cases]) * flags.repeat
            report = await evals.run(
                cases,
                folder=folder,
                agent=harness.agent(model=flags.model) if needs_real_model else None,
                judge=judge,
                workspace=harness.workspace(sandbox=flags.sandbox),
                repeat=flags.repeat,
                concurrency=flags.concurrency,
                max_cases=flags.max_cases,
                budget=Budget(
                    seconds=max_seconds,
                    tokens=flags.max_total_tokens,
                    cost=flags.max_cost_usd,
                ),
                name=flags.name,
                formats=flags.report,
                mask=config.mask,
                progress=stack.enter_context(_progress_reporter(total, quiet=flags.json)),
            )
        _print_report(report, as_json=flags.json)
        datasets = flags.langfuse_datasets
        enabled = True if datasets and flags.langfuse is None else flags.langfuse
        try:
            await harness.export(report, enabled=enabled, datasets=datasets)
        except QiError as error:  # The run's own files are complete, so this is not a failure.
            print_notice(f"The run was not fully sent to Langfuse. {error}")
    except asyncio.CancelledError:
        print_notice(f"Interrupted. The results so far are the newest in {folder / 'runs'}.")
        return 128 + signals[0]
    return int(not report.success)


def _cancel_on_signals() -> list[int]:
    """Make a signal cancel the current task, which stops its commands.

    Returns a list to which each signal is added when it arrives.
    """
    task = asyncio.current_task()
    received: list[int] = []

    def interrupt(number: int) -> None:
        if task and not received:
            task.cancel()
        received.append(number)

    handle_stop_signals(interrupt)
    return received


@contextmanager
def _progress_reporter(total: int, *, quiet: bool) -> Iterator[Callable[[evals.CaseResult], None]]:
    """Yield a callback that prints each result, and on a terminal advances a progress bar."""
    on_terminal = bool(sys.stderr and sys.stderr.isatty())
    with tqdm(total=total, unit=" cases", leave=False, disable=not on_terminal) as bar:

        def progress(result: evals.CaseResult) -> None:
            bar.update()
            if not quiet:
                with bar.external_write_mode():
                    _print_case_result(result)

        yield progress


def _print_case_result(result: evals.CaseResult) -> None:
    verdict = "pass" if result.success else "FAIL"
    problems = [f"      {one_line(text.splitlines()[0]):.300}" for text in result.problems]
    print_result(
        "\n".join([f"{verdict}  {result.label} ({result.duration_ms / 1000:.1f} s)", *problems])
    )


def _print_report(report: evals.Report, *, as_json: bool) -> None:
    summary = report.summary
    if as_json:
        results = [result.to_dict() for result in report.results]
        record = {"summary": summary.to_dict(), "results": results, "folder": str(report.folder)}
        print_json(record, indent=2)
    else:
        if summary.stopped:
            _print_case_result(report.results[-1])
        print_result(f"\n{_format_summaries([summary])}\n\nThe reports are in {report.folder}")
    for notice in report.notices:
        print_notice(notice)


def _compare(flags: Namespace) -> int:
    comparison = evals.compare(flags.baseline, flags.candidate, folder=_results_folder(flags))
    if flags.json:
        print_json(comparison.to_dict(), indent=2)
    else:
        lines = [_format_summaries([comparison.baseline, comparison.candidate]), ""]
        for change in ("regressed", "improved", "added", "removed"):
            ids = ", ".join(getattr(comparison, change))
            lines.append(f"{change.capitalize()}: {ids or 'none'}")
        print_result("\n".join(lines))
    return 1 if comparison.regressed else 0


def _promote(flags: Namespace) -> int:
    baseline = evals.promote(flags.run, flags.name, folder=_results_folder(flags))
    if flags.json:
        print_json({"name": flags.name, "folder": str(baseline)}, indent=2)
    else:
        print_result(f"The baseline {flags.name} is in {baseline}")
    return 0


def _trend(flags: Namespace) -> int:
    folder = _results_folder(flags)
    summaries = evals.trend(folder=folder, limit=flags.limit, save=True)
    if flags.json:
        print_json([summary.to_dict() for summary in summaries], indent=2)
    elif summaries:
        print_result(f"{_format_summaries(summaries)}\n\nThis is also in {folder / 'trends'}")
    else:
        print_notice(f"There is no run in {folder}. Make one with qi eval run.")
    return 0


def _load_cases(flags: Namespace) -> list[evals.Case]:
    return evals.load_cases(
        *flags.paths,
        grep=flags.grep,
        tags=flags.tag,
        exclude_tags=flags.exclude_tag,
        difficulties=flags.difficulty,
        modes=flags.mode,
    )


def _results_folder(flags: Namespace) -> Path:
    return Path(flags.folder or Config(trust=False).project / ".qi" / "evals")


def _format_summaries(summaries: Sequence[evals.Summary]) -> str:
    rows = (
        [
            run.label,
            f"{run.passed} of {run.attempts}",
            f"{run.score:.2f}",
            f"{run.progress_rate:.2f}",
            f"{run.total_tokens:,}",
            "unknown" if run.estimated_cost_usd is None else f"${run.estimated_cost_usd:.4f}",
            f"{run.duration_ms / 1000:.1f}",
        ]
        for run in summaries
    )
    return format_table(
        [["Run", "Passed", "Score", "Progress", "Tokens", "Cost", "Seconds"], *rows]
    )


ACTIONS: Mapping[str, Callable[[Namespace], int]] = {
    "list": _list,
    "run": _run,
    "compare": _compare,
    "promote": _promote,
    "trend": _trend,
}
