"""The files of one run: writing them as it goes, and reading them back."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pydantic

from qi_core._util import files
from qi_core._util.json import dump_line
from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals import _reports
from qi_core.evals._results import CaseResult, Summary

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"
"""What may name a case, a run or a baseline, and so a file."""
LATEST = "latest"
WORKSPACES = "workspaces"
REPORTS = {"md": ("report.md", _reports.markdown), "junit": ("junit.xml", _reports.junit)}


def check_name(name: str, of: str) -> str:
    if name == LATEST or not re.fullmatch(NAME, name):
        raise InvalidInput(
            f"{name!r:.60} cannot name {of}. Use up to 100 letters, digits, '-', '_' and '.', "
            f"other than {LATEST}."
        )
    return name


def make_ignored(folder: Path) -> None:
    """Make a folder whose content git passes over."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (ignore := folder / ".gitignore").exists():
        ignore.write_text("*\n")


class RunFolder:
    """Makes the folder. A write that fails later costs one notice, and not the run."""

    def __init__(self, evals: Path, id: str) -> None:
        self.path = evals / "runs" / check_name(id, "a run")
        self.notices: list[str] = []
        if self.path.exists():
            raise InvalidInput(f"{self.path} exists. Give the run another name, or remove that.")
        try:
            make_ignored(self.path.parent)
            self.path.mkdir(mode=0o700)
        except OSError as error:
            raise ConfigError(
                f"Cannot make {self.path}: {error.strerror}. Give another folder."
            ) from None

    def write(self, name: str, data: bytes) -> str | None:
        """Return the name, or None if the file could not be written."""
        with self._writing():
            files.replace(self.path / name, [data])
            return name
        return None

    def keep_workspace(self, name: str, root: Path) -> str | None:
        """Copy the files that an attempt left, if there are any, and return where to."""
        with suppress(OSError):  # the agent may have left a pipe
            if any(root.iterdir()):
                shutil.copytree(root, self.path / WORKSPACES / name, symlinks=True)
        return f"{WORKSPACES}/{name}" if (self.path / WORKSPACES / name).is_dir() else None

    def add(self, result: CaseResult) -> None:
        """Store a result at once, so that it outlives a kill."""
        with self._writing(), open(self.path / "cases.jsonl", "ab") as file:
            file.write(dump_line(result.to_dict()))

    def finish(
        self, summary: Summary, results: Sequence[CaseResult], formats: Sequence[str]
    ) -> None:
        self.write("cases.jsonl", b"".join(dump_line(it.to_dict()) for it in results))
        for name, render in (REPORTS[it] for it in formats if it in REPORTS):
            self.write(name, render(summary, results).encode())
        self.write("run.json", summary.model_dump_json(indent=2).encode() + b"\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.notices[:] = [f"Some results are missing from {self.path}: {error.strerror}."]


def read_summary(run: Path) -> Summary:
    with _reading(file := run / "run.json"):
        return Summary.model_validate_json(file.read_bytes())


def read_results(run: Path) -> list[CaseResult]:
    """Return them all, or raise InvalidInput."""
    summary = read_summary(run)
    with _reading(file := run / "cases.jsonl"):
        results = [*map(CaseResult.model_validate_json, file.read_bytes().splitlines())]
    if len(results) < summary.attempts + bool(summary.stopped):  # as after a full disk
        raise InvalidInput(f"{file} lacks some of its results. Run the cases again.")
    return results


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}. Name a finished run.") from None
    except pydantic.ValidationError:
        raise InvalidInput(
            f"{file} is damaged, or from a later release. Run the cases again, or upgrade."
        ) from None
