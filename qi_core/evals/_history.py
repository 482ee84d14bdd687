"""Runs over time: baselines, comparisons and the trend."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals._folder import (
    LATEST,
    WORKSPACES,
    check_name,
    make_ignored,
    read_results,
    read_summary,
)
from qi_core.evals._reports import trend_markdown
from qi_core.evals._results import CaseResult, Stored, Summary, is_attempt
from qi_core.workspaces import replace_file

StrPath = str | os.PathLike[str]


class Comparison(Stored):
    """Two runs, and the ids of the cases in which they differ.

    Only its fields and `to_dict()` are promised.
    """

    baseline: Summary
    candidate: Summary
    regressed: tuple[str, ...]
    """Those that pass a smaller share of their repeats, or that are new and fail."""
    improved: tuple[str, ...]
    """Those that pass a larger share, unless the candidate left their rubric unjudged."""
    added: tuple[str, ...]
    """Those that only the candidate has."""
    removed: tuple[str, ...]
    """Those that only the baseline has."""


def trend(*, folder: StrPath, limit: int = 30, save: bool = False) -> list[Summary]:
    """Return the newest runs of an evals folder, oldest first, without those that are unreadable.

    There are at most `limit`. Only with `save` does it write, to trends/trend.json and
    trends/trend.md, and then it raises `ConfigError` if it cannot.
    """
    if limit < 1:
        raise InvalidInput(f"The limit is {limit}. Give 1 or more.")
    summaries = [summary for summary, _ in _runs(Path(folder))[-limit:]]
    if save and summaries:
        with _writing(trends := Path(folder, "trends")):
            make_ignored(trends)
            as_json = json.dumps([it.to_dict() for it in summaries], indent=2)
            replace_file(trends / "trend.json", f"{as_json}\n".encode())
            replace_file(trends / "trend.md", trend_markdown(summaries).encode())
    return summaries


def compare(baseline: StrPath, candidate: StrPath, *, folder: StrPath) -> Comparison:
    """Compare two runs of the evals `folder`, case by case.

    Each is a baseline's name, a run's id, "latest", or a run's own folder. A name that a baseline
    and a run share means the baseline as `baseline`, and the run as `candidate`. Raises
    `InvalidInput` for a run that is missing, unfinished or damaged.
    """
    first = _find(baseline, Path(folder), "baselines", "runs")
    second = _find(candidate, Path(folder), "runs", "baselines")
    # Without its row for a limit, or that would excuse a candidate that stops at the same one.
    old = _pass_rates(filter(is_attempt, read_results(first)))
    new = _pass_rates(results := read_results(second))
    unjudged = {it.id for it in results if it.success and it.unjudged}
    return Comparison(
        baseline=read_summary(first),
        candidate=read_summary(second),
        regressed=tuple(id for id, rate in new.items() if rate < old.get(id, 1)),
        improved=tuple(id for id in new if new[id] > old.get(id, 1) and id not in unjudged),
        added=tuple(id for id in new if id not in old),
        removed=tuple(id for id in old if id not in new),
    )


def promote(run: StrPath, name: str, *, folder: StrPath) -> Path:
    """Keep a run as the baseline `name`, in place of any so named, and return its folder.

    The run is given as the candidate of `compare` is, and copied without its workspaces. Raises
    `InvalidInput` for one that is missing or stopped early, and `ConfigError` if it cannot write.
    """
    target = Path(folder, "baselines", check_name(name, "a baseline"))
    source = _find(run, Path(folder), "runs", "baselines")
    if not all(map(is_attempt, read_results(source))):
        raise InvalidInput(f"The run {source} stopped early. Promote one that ran all its cases.")
    with _writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            copy = Path(scratch, "new")
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns(WORKSPACES))
            with suppress(FileNotFoundError):
                target.rename(Path(scratch, "old"))
            copy.rename(target)
    return target


def _runs(folder: Path) -> list[tuple[Summary, Path]]:
    found = []
    for run in folder.glob("runs/*/"):
        with suppress(InvalidInput):
            found.append((read_summary(run), run))
    return sorted(found, key=lambda it: it[0].started)


def _latest(folder: Path) -> list[Path]:
    """Return the newest run, if any. An older one must not stand in for one that did not finish."""
    finished = _runs(folder)
    since = finished[-1][0].started.timestamp() if finished else 0
    for run in sorted({*folder.glob("runs/*/")} - {run for _, run in finished}):
        if run.stat().st_mtime > since:
            raise InvalidInput(
                f"The latest run, {run}, has not finished or cannot be read. "
                "Run the cases again, or give another run's id."
            )
    return [run for _, run in finished[-1:]]


def _find(given: StrPath, folder: Path, *kinds: str) -> Path:
    places = [*(folder / kind / given for kind in kinds), Path(given)]
    if given == LATEST:
        places = _latest(folder)
    if found := next(filter(os.path.isdir, places), None):
        return found
    baselines = ", ".join(sorted(it.name for it in folder.glob("baselines/[!.]*/"))) or "none"
    raise InvalidInput(
        f"There is no run {os.fspath(given)!r} in {folder}. Give a run's id or folder, "
        f"{LATEST}, or the name of a baseline (it has {baselines})."
    )


def _pass_rates(results: Iterable[CaseResult]) -> dict[str, float]:
    verdicts = defaultdict[str, list[bool]](list)
    for result in results:
        verdicts[result.id].append(result.success)
    return {id: sum(each) / len(each) for id, each in verdicts.items()}


@contextmanager
def _writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {place}: {error.strerror or error}.") from None
