"""Working with finished runs: keeping baselines, comparing two runs, and listing the trend."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals._reports import markdown_trend
from qi_core.evals._results import CaseResult, StoredModel, Summary, is_attempt
from qi_core.evals._run_folder import (
    LATEST,
    WORKSPACES_FOLDER,
    check_name,
    make_git_ignored_folder,
    read_results,
    read_summary,
)
from qi_core.workspaces import replace_file


class Comparison(StoredModel):
    """The summaries of two runs, and the ids of the cases in which the runs differ.

    Only its fields and `to_dict()` are promised.
    """

    baseline: Summary
    candidate: Summary
    regressed: tuple[str, ...]
    """The cases that pass a smaller share of their attempts, or that are new and fail."""
    improved: tuple[str, ...]
    """The cases that pass a larger share, unless their rubric was not judged in the candidate."""
    added: tuple[str, ...]
    """The cases that only the candidate has."""
    removed: tuple[str, ...]
    """The cases that only the baseline has."""


class _FinishedRun(NamedTuple):
    """A run whose summary can be read."""

    summary: Summary
    path: Path


def trend(*, folder: str | os.PathLike[str], limit: int = 30, save: bool = False) -> list[Summary]:
    """Return the summaries of the newest runs in the evals `folder`, oldest first.

    Runs that cannot be read are left out.

    Args:
        limit: The most runs to return.
        save: Also write trends/trend.json and trends/trend.md, or raise `ConfigError` if that
            fails. By default nothing is written.
    """
    if limit < 1:
        raise InvalidInput(f"The limit is {limit}. Give 1 or more.")
    summaries = [run.summary for run in _finished_runs(Path(folder))[-limit:]]
    if save and summaries:
        trends = Path(folder, "trends")
        with _translate_write_errors(trends):
            make_git_ignored_folder(trends)
            as_json = json.dumps([summary.to_dict() for summary in summaries], indent=2)
            replace_file(trends / "trend.json", f"{as_json}\n".encode())
            replace_file(trends / "trend.md", markdown_trend(summaries).encode())
    return summaries


def compare(
    baseline: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    folder: str | os.PathLike[str],
) -> Comparison:
    """Compare two runs in the evals `folder`, case by case.

    Give each run as a baseline's name, a run's id, "latest", or the run's own folder. If a baseline
    and a run have the same name, `baseline` means the baseline and `candidate` means the run.
    Raises `InvalidInput` for a run that is missing, unfinished or damaged.
    """
    baseline_path = _find_run(baseline, Path(folder), ["baselines", "runs"])
    candidate_path = _find_run(candidate, Path(folder), ["runs", "baselines"])
    # If the baseline stopped at a limit, that must not excuse a candidate for stopping there too.
    old_rates = _pass_rates(filter(is_attempt, read_results(baseline_path)))
    new_results = read_results(candidate_path)
    new_rates = _pass_rates(new_results)
    unjudged = {result.id for result in new_results if result.success and result.unjudged}

    regressed, improved = [], []
    for case_id, rate in new_rates.items():
        old_rate = old_rates.get(case_id, 1)  # A new case is expected to pass.
        if rate < old_rate:
            regressed.append(case_id)
        elif rate > old_rate and case_id not in unjudged:
            improved.append(case_id)
    return Comparison(
        baseline=read_summary(baseline_path),
        candidate=read_summary(candidate_path),
        regressed=tuple(regressed),
        improved=tuple(improved),
        added=tuple(case_id for case_id in new_rates if case_id not in old_rates),
        removed=tuple(case_id for case_id in old_rates if case_id not in new_rates),
    )


def promote(run: str | os.PathLike[str], name: str, *, folder: str | os.PathLike[str]) -> Path:
    """Keep a copy of a run as the baseline `name`, and return the baseline's folder.

    Give `run` in the same way as the `candidate` of `compare`. The copy leaves out the run's
    workspaces, and replaces any baseline with that name. Raises `InvalidInput` if the run is
    missing or stopped early, and `ConfigError` if the baseline cannot be written.
    """
    check_name(name, "a baseline")
    target = Path(folder, "baselines", name)
    source = _find_run(run, Path(folder), ["runs", "baselines"])
    if not all(is_attempt(result) for result in read_results(source)):
        raise InvalidInput(f"The run {source} stopped early. Promote one that ran all its cases.")
    with _translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        # The old baseline stays in place until the copy is complete.
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            copy = Path(scratch, "new")
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns(WORKSPACES_FOLDER))
            with suppress(FileNotFoundError):
                target.rename(Path(scratch, "old"))
            copy.rename(target)
    return target


def _finished_runs(folder: Path) -> list[_FinishedRun]:
    """Return the finished runs in an evals folder, oldest first."""
    runs = []
    for path in folder.glob("runs/*/"):
        with suppress(InvalidInput):
            runs.append(_FinishedRun(read_summary(path), path))
    return sorted(runs, key=lambda run: run.summary.started)


def _latest_run(folder: Path) -> Path | None:
    """Return the folder of the newest run, or None if there are no runs.

    Raises InvalidInput if the newest run did not finish. An older run must not stand in for it.
    """
    finished = _finished_runs(folder)
    newest_start = finished[-1].summary.started.timestamp() if finished else 0
    unfinished = set(folder.glob("runs/*/")) - {run.path for run in finished}
    for path in sorted(unfinished):
        if path.stat().st_mtime > newest_start:
            raise InvalidInput(
                f"The latest run, {path}, has not finished or cannot be read. "
                "Run the cases again, or give another run's id."
            )
    return finished[-1].path if finished else None


def _find_run(name: str | os.PathLike[str], folder: Path, subfolders: Sequence[str]) -> Path:
    """Return a run's folder. `name` is looked up in each subfolder, and then tried as a path."""
    if name == LATEST:
        if latest := _latest_run(folder):
            return latest
    else:
        paths = [folder / subfolder / name for subfolder in subfolders]
        for path in (*paths, Path(name)):
            if os.path.isdir(path):
                return path
    baselines = ", ".join(sorted(path.name for path in folder.glob("baselines/[!.]*/"))) or "none"
    raise InvalidInput(
        f"There is no run {os.fspath(name)!r} in {folder}. Give a run's id or folder, "
        f"{LATEST}, or the name of a baseline. The baselines are: {baselines}."
    )


def _pass_rates(results: Iterable[CaseResult]) -> dict[str, float]:
    """Return the share of attempts that passed, by the id of their case."""
    successes_by_id = defaultdict[str, list[bool]](list)
    for result in results:
        successes_by_id[result.id].append(result.success)
    return {
        case_id: sum(successes) / len(successes) for case_id, successes in successes_by_id.items()
    }


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror or error}.") from None
