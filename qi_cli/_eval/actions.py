"""Each action of `qi eval`, from its flags to its exit code."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

from qi_cli._output import as_columns, one_line, say, show, show_json
from qi_cli._unattended import on_signals
from qi_core import Budget, QiError, evals
from qi_core.config import Config

_LISTED = ("id", "name", "mode", "tags", "difficulty")


def _list(flags: Namespace) -> int:
    cases = _cases(flags)
    if flags.json:
        listed = [
            {**{key: getattr(it, key) for key in _LISTED}, "file": str(it.file)} for it in cases
        ]
        show_json(listed, indent=2)
    else:
        columns = ["Id", "Mode", "Difficulty", "Tags", "Name"]
        rows = ([it.id, it.mode, it.difficulty or "", ",".join(it.tags), it.name] for it in cases)
        show(as_columns([columns, *rows]))
    return 0


def _run(flags: Namespace) -> int:
    return asyncio.run(_running(flags, _cases(flags), Config(trust=flags.trust)))


async def _running(flags: Namespace, cases: Sequence[evals.Case], config: Config) -> int:
    harness, folder, signals = evals.Harness(config), _folder(flags), _cancel_on_signals()
    for notice in harness.notices:
        say(notice)
    is_real = flags.allow_real_model and any(it.mode == "real" for it in cases)
    milliseconds = flags.max_duration_ms
    try:
        async with AsyncExitStack() as stack:
            judge = None
            if flags.judge or flags.judge_model:
                judge = await stack.enter_async_context(harness.judge(model=flags.judge_model))
            total = len(cases[: flags.max_cases]) * flags.repeat
            report = await evals.run(
                cases,
                folder=folder,
                agent=harness.agent(model=flags.model) if is_real else None,
                judge=judge,
                workspace=harness.workspace(sandbox=flags.sandbox),
                repeat=flags.repeat,
                concurrency=flags.concurrency,
                max_cases=flags.max_cases,
                budget=Budget(
                    seconds=milliseconds and milliseconds / 1000,
                    tokens=flags.max_total_tokens,
                    cost=flags.max_cost_usd,
                ),
                name=flags.name,
                formats=flags.report,
                mask=config.mask,
                progress=stack.enter_context(_progress(total, quiet=flags.json)),
            )
        _show_report(report, as_json=flags.json)
        datasets = flags.langfuse_datasets
        enabled = True if datasets and flags.langfuse is None else flags.langfuse
        try:
            await harness.export(report, enabled=enabled, datasets=datasets)
        except QiError as error:  # the files of the run are what counts
            say(f"The run is not all in Langfuse. {error}")
    except asyncio.CancelledError:
        say(f"Interrupted. The results so far are the newest in {folder / 'runs'}.")
        return 128 + signals[0]
    return int(not report.success)


def _cancel_on_signals() -> list[int]:
    """Have a signal cancel this task, and so end its commands. The list will have the signal."""
    task, received = asyncio.current_task(), list[int]()

    def interrupt(number: int) -> None:
        if task and not received:
            task.cancel()
        received.append(number)

    on_signals(interrupt)
    return received


@contextmanager
def _progress(total: int, *, quiet: bool) -> Iterator[Callable[[evals.CaseResult], None]]:
    """Show a line for each result, and on a terminal a bar under them."""
    on_terminal = bool(sys.stderr and sys.stderr.isatty())
    with tqdm(total=total, unit=" cases", leave=False, disable=not on_terminal) as bar:

        def progress(result: evals.CaseResult) -> None:
            bar.update()
            if not quiet:
                with bar.external_write_mode():
                    _show_result(result)

        yield progress


def _show_result(result: evals.CaseResult) -> None:
    verdict = "pass" if result.success else "FAIL"
    why = (f"      {one_line(it.splitlines()[0]):.300}" for it in result.problems)
    show("\n".join([f"{verdict}  {result.label} ({result.duration_ms / 1000:.1f} s)", *why]))


def _show_report(report: evals.Report, *, as_json: bool) -> None:
    summary = report.summary
    if as_json:
        results = [it.to_dict() for it in report.results]
        whole = {"summary": summary.to_dict(), "results": results, "folder": str(report.folder)}
        show_json(whole, indent=2)
    else:
        if summary.stopped:
            _show_result(report.results[-1])
        show(f"\n{_table([summary])}\n\nThe reports are in {report.folder}")
    for notice in report.notices:
        say(notice)


def _compare(flags: Namespace) -> int:
    found = evals.compare(flags.baseline, flags.candidate, folder=_folder(flags))
    if flags.json:
        show_json(found.to_dict(), indent=2)
    else:
        kinds = ("regressed", "improved", "added", "removed")
        lines = (f"{it.capitalize()}: {', '.join(getattr(found, it)) or 'none'}" for it in kinds)
        show("\n".join([_table([found.baseline, found.candidate]), "", *lines]))
    return int(bool(found.regressed))


def _promote(flags: Namespace) -> int:
    baseline = evals.promote(flags.run, flags.name, folder=_folder(flags))
    if flags.json:
        show_json({"name": flags.name, "folder": str(baseline)}, indent=2)
    else:
        show(f"The baseline {flags.name} is in {baseline}")
    return 0


def _trend(flags: Namespace) -> int:
    folder = _folder(flags)
    summaries = evals.trend(folder=folder, limit=flags.limit, save=True)
    if flags.json:
        show_json([it.to_dict() for it in summaries], indent=2)
    elif summaries:
        show(f"{_table(summaries)}\n\nThis is also in {folder / 'trends'}")
    else:
        say(f"There is no run in {folder}. Make one with qi eval run.")
    return 0


def _cases(flags: Namespace) -> list[evals.Case]:
    return evals.load_cases(
        *flags.paths,
        grep=flags.grep,
        tags=flags.tag,
        exclude_tags=flags.exclude_tag,
        difficulties=flags.difficulty,
        modes=flags.mode,
    )


def _folder(flags: Namespace) -> Path:
    return Path(flags.folder or Config(trust=False).project / ".qi" / "evals")


def _table(summaries: Sequence[evals.Summary]) -> str:
    rows = (
        [
            it.label,
            f"{it.passed} of {it.attempts}",
            f"{it.score:.2f}",
            f"{it.progress_rate:.2f}",
            f"{it.total_tokens:,}",
            "unknown" if it.estimated_cost_usd is None else f"${it.estimated_cost_usd:.4f}",
            f"{it.duration_ms / 1000:.1f}",
        ]
        for it in summaries
    )
    return as_columns([["Run", "Passed", "Score", "Progress", "Tokens", "Cost", "Seconds"], *rows])


ACTIONS: Mapping[str, Callable[[Namespace], int]] = {
    "list": _list,
    "run": _run,
    "compare": _compare,
    "promote": _promote,
    "trend": _trend,
}
