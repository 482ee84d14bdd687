"""Running a set of cases, with repeats and concurrency, within the limits of the run."""

import asyncio
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from qi_core import Budget, Runtime, Workspace
from qi_core._util.aio import uninterrupted
from qi_core.errors import InvalidInput
from qi_core.evals._attempt import Attempt, RunContext
from qi_core.evals._budget import RunBudget
from qi_core.evals._loading import Case, check_unique_ids, spec_of
from qi_core.evals._masking import make_mask
from qi_core.evals._record import Failure
from qi_core.evals._results import RUN_LIMITS_PREFIX, CaseResult, Report, Summary, compute_scores
from qi_core.evals._run_folder import REPORT_FORMATS, RunFolder
from qi_core.evals._schema import CaseSpec, Difficulty
from qi_core.evals._workspace import local_workspace


async def run(
    cases: Iterable[Case],
    *,
    folder: str | os.PathLike[str],
    agent: Callable[[Workspace], Runtime] | None = None,
    judge: Runtime | None = None,
    workspace: Callable[[Path], Workspace] | None = None,
    repeat: int = 1,
    concurrency: int = 1,
    max_cases: int | None = None,
    budget: Budget | None = None,
    name: str | None = None,
    formats: Sequence[str] = ("md", "junit"),
    mask: Callable[[str], str] | None = None,
    progress: Callable[[CaseResult], object] | None = None,
) -> Report:
    """Run the cases, each in a temporary folder, and write the results to `folder`/runs.

    No settings are read. A case that fails or has an error does not raise, so check
    `report.success`. A run that is cancelled or goes past a limit keeps its results, and adds a
    failed result that says why it stopped.

    Before any case runs, this raises `InvalidInput` for an invalid argument, and `ConfigError` if
    the run's folder cannot be created.

    Args:
        agent: Builds a new `Runtime` for each attempt at a real case. `run` closes that runtime,
            and does not use its store. Without `agent`, a real case is refused before anything
            runs.
        judge: The runtime whose model grades the cases that have a rubric. You must close it.
        workspace: Builds the `Workspace` for an attempt's folder. `SandboxWorkspace` is an example.
        repeat: How many attempts each case gets.
        concurrency: How many attempts run at once.
        max_cases: The most cases to run.
        budget: The limits of the whole run, including the judge's calls.
        name: The run's id. By default, it is made from the current time.
        formats: The reports to write: "md", "junit" or both. The JSON files are always written.
        mask: Removes your keys from a text. The keys in the environment are always removed.
        progress: Called with each result as soon as its attempt ends. It may be async.
    """
    specs = _check_cases(cases, has_agent=agent is not None)
    _check_options(
        agent, judge, formats, repeat=repeat, concurrency=concurrency, max_cases=max_cases
    )
    started = datetime.now(UTC)
    run_id = name or f"{started:%Y%m%dT%H%M%S}-{os.urandom(2).hex()}"
    context = RunContext(
        agent=agent,
        judge=judge,
        make_workspace=workspace or local_workspace,
        mask=make_mask(mask),
        result_mask=make_mask(mask, broad=True),
        budget=RunBudget(budget or Budget()),
        folder=RunFolder(Path(folder), run_id),
    )
    planned = [(case, number) for case in specs[:max_cases] for number in range(1, repeat + 1)]
    queue = enumerate(planned)  # All the workers take their attempts from this one iterator.
    results_by_index: dict[int, CaseResult] = {}

    async def run_queued_attempts() -> None:
        for index, (case, number) in queue:
            if context.budget.exceeded_limit():
                return
            result = await Attempt(case, number, context).run()
            results_by_index[index] = result
            context.folder.append_result(result)
            if progress:
                returned = progress(result)
                if inspect.isawaitable(returned):
                    await returned

    # This reason stands if the run is cancelled or raises before it is replaced.
    stop_reason: Failure | None = Failure("interrupted", "The run was interrupted.")
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(planned))):
                workers.create_task(run_queued_attempts())
        stop_reason = context.budget.exceeded_limit()
        if not stop_reason and max_cases and len(specs) > max_cases:
            stop_reason = Failure("maxCases", f"The run went past its limit of {max_cases} cases.")
    except ExceptionGroup as errors:  # An attempt does not raise, but `progress` may.
        raise errors.exceptions[0] from None
    finally:
        results = [results_by_index[index] for index in sorted(results_by_index)]
        summary = _summarize(context, started, results, stop_reason)
        if stop_reason:
            missing_attempts = len(specs) * repeat - len(results)
            results.append(_stop_result(stop_reason, missing_attempts))
        await uninterrupted(asyncio.to_thread(context.folder.finish, summary, results, formats))
    return _make_report(context.folder, summary, results)


def _check_cases(cases: Iterable[Case], *, has_agent: bool) -> list[CaseSpec]:
    """Return the definitions of the cases, or raise if they cannot be run."""
    specs_or_none = [spec_of(case) for case in cases]
    specs = [spec for spec in specs_or_none if spec]
    if not specs or len(specs) < len(specs_or_none):
        raise InvalidInput("There is no case to run. Give what load_cases() returns.")
    check_unique_ids(specs)
    real_ids = [spec.id for spec in specs if spec.mode == "real"]
    if real_ids and not has_agent:
        others = f" and {len(real_ids) - 1} more" if len(real_ids) > 1 else ""
        raise InvalidInput(
            f"A real model is needed for {real_ids[0]}{others}, and may cost money. Give "
            "--allow-real-model (in Python, agent=), or choose other cases with --mode."
        )
    return specs


def _check_options(
    agent: object, judge: object, formats: Sequence[str], **counts: int | None
) -> None:
    if agent is not None and not callable(agent):
        raise InvalidInput("agent= takes a function that builds a Runtime for a workspace.")
    if not isinstance(judge, Runtime | None):
        raise InvalidInput("judge= takes a Runtime, such as Runtime(model=...).")
    known_formats = ["json", *REPORT_FORMATS]
    for name in formats:
        if name not in known_formats:
            raise InvalidInput(f"{name!r:.60} is not a format. Use {', '.join(known_formats)}.")
    for option, count in counts.items():
        if count is not None and count < 1:
            raise InvalidInput(f"{option} is {count}. Give 1 or more.")


def _stop_result(reason: Failure, missing_attempts: int) -> CaseResult:
    """Return the extra result that says why a run stopped early."""
    error = reason.message
    if missing_attempts:
        error += f" Attempts with no result: {missing_attempts}."
    return CaseResult(
        id=f"{RUN_LIMITS_PREFIX}.{reason.kind}",
        started=datetime.now(UTC),
        error=error,
        error_type="limit",
    )


def _summarize(
    context: RunContext,
    started: datetime,
    results: Sequence[CaseResult],
    stop_reason: Failure | None,
) -> Summary:
    by_difficulty = {}
    for difficulty in get_args(Difficulty):
        if group := [result for result in results if result.difficulty == difficulty]:
            by_difficulty[difficulty] = compute_scores(group)
    usage = context.budget.usage
    return Summary(
        **dict(compute_scores(results)),
        id=context.folder.path.name,
        started=started,
        duration_ms=round(context.budget.elapsed_seconds * 1000),
        total_tokens=usage.total_tokens,
        estimated_cost_usd=usage.cost,
        stopped=stop_reason.kind if stop_reason else None,
        by_difficulty=by_difficulty,
    )


def _make_report(folder: RunFolder, summary: Summary, results: Sequence[CaseResult]) -> Report:
    notices = list(folder.notices)
    if unjudged := {result.id for result in results if result.unjudged}:
        notices.append(f"The rubric was not judged in: {', '.join(sorted(unjudged))}.")
    return Report(
        summary=summary, results=tuple(results), folder=folder.path, notices=tuple(notices)
    )
