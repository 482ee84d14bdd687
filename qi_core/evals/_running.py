"""A run: every case, as often as asked and several at once, within the run's limits."""

import asyncio
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from qi_core import Budget, Runtime, Workspace
from qi_core._util.aio import uninterrupted
from qi_core.errors import InvalidInput
from qi_core.evals._attempt import Attempt, Rig
from qi_core.evals._case import Case, Difficulty, Spec
from qi_core.evals._folder import REPORTS, RunFolder
from qi_core.evals._ledger import Ledger
from qi_core.evals._loading import check_distinct
from qi_core.evals._masking import masker
from qi_core.evals._record import Failure
from qi_core.evals._results import RUN_LIMITS, CaseResult, Report, Summary, scores
from qi_core.evals._stage import local_workspace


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
    """Run the cases, each in a throw-away folder, and write the results to `folder`/runs.

    It reads no settings. A case that fails or breaks raises nothing: see `report.success`. A run
    that is cancelled, or goes past a limit, keeps its results and adds a failure that says so.
    Before any case runs, it raises `InvalidInput` for a wrong argument, and `ConfigError` if it
    cannot make the run's folder.

    Args:
        agent: Builds a new `Runtime` for each attempt at a real case. Without it, a real case is
            refused before anything runs. The runtime is closed here, and its store is not used.
        judge: Its model grades the cases that have a rubric. It is yours to close.
        workspace: Makes the `Workspace` of an attempt's folder, as `SandboxWorkspace` does.
        repeat: How many attempts each case gets.
        concurrency: How many attempts run at once.
        max_cases, budget: The limits of the whole run, with the judge's calls.
        name: The run's id. By default, the time.
        formats: The reports to write, of "md" and "junit". The JSON files are always written.
        mask: Takes your keys out of text. Those in the environment are taken out anyway.
        progress: Hears of each result as it comes. It may be async.
    """
    specs = _checked(cases, has_agent=agent is not None)
    _check_options(
        agent, judge, formats, repeat=repeat, concurrency=concurrency, max_cases=max_cases
    )
    started = datetime.now(UTC)
    rig = Rig(
        agent=agent,
        judge=judge,
        workspace=workspace or local_workspace,
        mask=masker(mask),
        ledger=Ledger(budget or Budget()),
        folder=RunFolder(Path(folder), name or f"{started:%Y%m%dT%H%M%S}-{os.urandom(2).hex()}"),
    )
    planned = [(case, number) for case in specs[:max_cases] for number in range(1, repeat + 1)]
    done: dict[int, CaseResult] = {}

    async def work(queue: Iterator[tuple[int, tuple[Spec, int]]]) -> None:
        for index, (case, number) in queue:
            if rig.ledger.exceeded():
                return
            done[index] = result = await Attempt(case, number, rig).run()
            rig.folder.add(result)
            if progress and inspect.isawaitable(heard := progress(result)):
                await heard

    stop: Failure | None = Failure("interrupted", "The run was interrupted.")
    try:
        async with asyncio.TaskGroup() as group:
            queue = enumerate(planned)
            for _ in planned[:concurrency]:
                group.create_task(work(queue))
        stop = rig.ledger.exceeded()
        if not stop and max_cases and len(specs) > max_cases:
            stop = Failure("maxCases", f"The run went past its limit of {max_cases} cases.")
    except ExceptionGroup as errors:  # from `progress`
        raise errors.exceptions[0] from None
    finally:
        results = [done[index] for index in sorted(done)]
        summary = _summary(rig, started, results, stop)
        if stop:
            results.append(_stopped(stop, len(specs) * repeat - len(done)))
        await uninterrupted(asyncio.to_thread(rig.folder.finish, summary, results, formats))
    notices = rig.folder.notices
    if unjudged := {it.id for it in results if it.unjudged}:
        notices.append(f"The rubric was not judged in: {', '.join(sorted(unjudged))}.")
    return Report(
        summary=summary, results=tuple(results), folder=rig.folder.path, notices=tuple(notices)
    )


def _checked(given: Iterable[Case], *, has_agent: bool) -> list[Spec]:
    found = [it._spec if isinstance(it, Case) else None for it in given]
    if not (cases := [*filter(None, found)]) or not all(found):
        raise InvalidInput("There is no case to run. Give what load_cases() returns.")
    check_distinct(cases)
    if not has_agent and (real := [it.id for it in cases if it.mode == "real"]):
        others = f" and {len(real) - 1} more" if real[1:] else ""
        raise InvalidInput(
            f"A real model is needed for {real[0]}{others}, and may cost money. Give "
            "--allow-real-model (in Python, agent=), or choose other cases with --mode."
        )
    return cases


def _check_options(
    agent: object, judge: object, formats: Sequence[str], **counts: int | None
) -> None:
    if not (agent is None or callable(agent)):
        raise InvalidInput("agent= takes a function that builds a Runtime for a workspace.")
    if not isinstance(judge, Runtime | None):
        raise InvalidInput("judge= takes a Runtime, such as Runtime(model=...).")
    for unknown in {*formats} - {"json", *REPORTS}:
        raise InvalidInput(f"{unknown!r:.60} is not a format. Use json, {', '.join(REPORTS)}.")
    for option, count in counts.items():
        if count is not None and count < 1:
            raise InvalidInput(f"{option} is {count}. Give 1 or more.")


def _stopped(stop: Failure, left: int) -> CaseResult:
    error = stop.message + (f" Attempts with no result: {left}." if left else "")
    id = f"{RUN_LIMITS}.{stop.kind}"
    return CaseResult(id=id, started=datetime.now(UTC), error=error, error_type="limit")


def _summary(
    rig: Rig, started: datetime, results: Sequence[CaseResult], stop: Failure | None
) -> Summary:
    groups = {key: [it for it in results if it.difficulty == key] for key in get_args(Difficulty)}
    return Summary(
        **dict(scores(results)),
        id=rig.folder.path.name,
        started=started,
        duration_ms=round(rig.ledger.seconds * 1000),
        total_tokens=rig.ledger.used.total_tokens,
        estimated_cost_usd=rig.ledger.used.cost,
        stopped=stop.kind if stop else None,
        by_difficulty={level: scores(group) for level, group in groups.items() if group},
    )
