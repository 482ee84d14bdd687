"""Runs over time: baselines, comparisons and the trend."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from qi_core.evals._results import RUN_LIMITS, Stored, Summary

StrPath = str | os.PathLike[str]


class Comparison(Stored):
    """Two runs, and the ids of the cases in which they differ."""

    baseline: Summary
    candidate: Summary
    regressed: Sequence[str]
    """Those that pass a smaller share of their repeats, or that are new and fail."""
    improved: Sequence[str]
    added: Sequence[str]
    removed: Sequence[str]


def trend(folder: StrPath, *, limit: int = 30, save: bool = False) -> list[Summary]:
    """Return the newest runs of an evals folder, oldest first, without those that are unreadable.

    Only with `save` does it write: trends/trend.json and trends/trend.md.
    """
    if limit < 1:
        raise InvalidInput(f"The limit is {limit}. Give 1 or more.")
    summaries = [summary for summary, _ in _runs(Path(folder))[-limit:]]
    if save and summaries:
        with _writing(trends := Path(folder, "trends")):
            make_ignored(trends)
            as_json = json.dumps([it.to_dict() for it in summaries], indent=2)
            (trends / "trend.json").write_text(as_json + "\n")
            (trends / "trend.md").write_text(trend_markdown(summaries), encoding="utf-8")
    return summaries


def compare(baseline: StrPath, candidate: StrPath, *, folder: StrPath) -> Comparison:
    """Compare two runs. Each is a baseline's name, a run's id, "latest", or a run's folder."""
    first, second = (_find(it, Path(folder)) for it in (baseline, candidate))
    before, after = read_summary(first), read_summary(second)
    old, new = _pass_rates(first), _pass_rates(second)
    return Comparison(
        baseline=before,
        candidate=after,
        regressed=[id for id, rate in new.items() if rate < old.get(id, 1)],
        improved=[id for id, rate in new.items() if rate > old.get(id, 1)],
        added=[id for id in new if id not in old],
        removed=[id for id in old if id not in new],
    )


def promote(run: StrPath, name: str, *, folder: StrPath) -> Path:
    """Copy a run, given as for `compare`, to baselines/NAME in place of any that is there."""
    target = Path(folder, "baselines", check_name(name, "a baseline"))
    read_summary(source := _find(run, Path(folder)))
    if any(id.startswith(RUN_LIMITS) for id in _pass_rates(source)):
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


def _find(given: StrPath, folder: Path) -> Path:
    places = [folder / "baselines" / given, folder / "runs" / given, Path(given)]
    if given == LATEST:
        places = [run for _, run in _runs(folder)[-1:]]
    if found := next(filter(os.path.isdir, places), None):
        return found
    baselines = ", ".join(sorted(it.name for it in folder.glob("baselines/[!.]*/"))) or "none"
    raise InvalidInput(
        f"There is no run {os.fspath(given)!r} in {folder}. Give a run's id or folder, "
        f"{LATEST}, or the name of a baseline (it has {baselines})."
    )


def _pass_rates(run: Path) -> dict[str, float]:
    verdicts = defaultdict[str, list[bool]](list)
    for result in read_results(run):
        verdicts[result.id].append(result.success)
    return {id: sum(each) / len(each) for id, each in verdicts.items()}


@contextmanager
def _writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {place}: {error.strerror or error}.") from None
