"""The folder of one run: writing its files during the run, and reading them back."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pydantic

from qi_core._util import files
from qi_core._util.text_and_json import dump_line
from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals._reports import junit_report, markdown_report
from qi_core.evals._results import CaseResult, Summary
from qi_core.evals._schema import NAME_PATTERN

LATEST = "latest"
"""The reserved name that stands for the newest run."""
WORKSPACES_FOLDER = "workspaces"
REPORT_FORMATS = {"md": ("report.md", markdown_report), "junit": ("junit.xml", junit_report)}
"""The file name and the renderer of each optional report."""


def check_name(name: str, what: str) -> None:
    """Raise InvalidInput unless the name is valid for `what`, which is "a run" or "a baseline"."""
    if name == LATEST or not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInput(
            f"{name!r:.60} cannot name {what}. Use up to 100 letters, digits, '-', '_' and '.'. "
            f"The name {LATEST} is reserved."
        )


def make_git_ignored_folder(folder: Path) -> None:
    """Create the folder if necessary, with a .gitignore for everything in it."""
    folder.mkdir(parents=True, exist_ok=True)
    gitignore = folder / ".gitignore"
    if not gitignore.exists():
        gitignore.write_text("*\n")


class RunFolder:
    """Creates the folder of a new run, and writes the run's files.

    Once the folder exists, a write that fails does not end the run. It leaves one notice.
    """

    def __init__(self, evals_folder: Path, run_id: str) -> None:
        check_name(run_id, "a run")
        self.path = evals_folder / "runs" / run_id
        self.notices: list[str] = []
        if self.path.exists():
            raise InvalidInput(
                f"{self.path} exists. Give the run another name, or remove that folder."
            )
        try:
            make_git_ignored_folder(self.path.parent)
            self.path.mkdir(mode=0o700)
        except OSError as error:
            raise ConfigError(
                f"Cannot make {self.path}: {error.strerror}. Give another folder."
            ) from None

    def write(self, name: str, data: bytes) -> str | None:
        """Write a file in the folder. Return its name, or None if it could not be written."""
        with self._notice_on_error():
            files.replace(self.path / name, [data])
            return name
        return None

    def keep_workspace(self, name: str, root: Path) -> str | None:
        """Copy the files that an attempt left. Return the copy's path, or None if there is none."""
        relative_path = f"{WORKSPACES_FOLDER}/{name}"
        copy = self.path / relative_path
        # Part of a copy is still useful. The agent may have left a pipe, which cannot be copied.
        with suppress(OSError):
            if any(root.iterdir()):
                shutil.copytree(root, copy, symlinks=True)
        return relative_path if copy.is_dir() else None

    def append_result(self, result: CaseResult) -> None:
        """Store a result at once, so that it survives if the process is killed."""
        with self._notice_on_error(), open(self.path / "cases.jsonl", "ab") as file:
            file.write(dump_line(result.to_dict()))

    def finish(
        self, summary: Summary, results: Sequence[CaseResult], formats: Sequence[str]
    ) -> None:
        """Write the results in order, the reports, and last run.json, which marks the end."""
        self.write("cases.jsonl", b"".join(dump_line(result.to_dict()) for result in results))
        for report_format in formats:
            if report_format in REPORT_FORMATS:
                name, render = REPORT_FORMATS[report_format]
                self.write(name, render(summary, results).encode())
        self.write("run.json", summary.model_dump_json(indent=2).encode() + b"\n")

    @contextmanager
    def _notice_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.notices = [f"Some results are missing from {self.path}: {error.strerror}."]


def read_summary(run: Path) -> Summary:
    """Return the summary of the run in this folder, or raise InvalidInput."""
    file = run / "run.json"
    with _translate_read_errors(file):
        return Summary.model_validate_json(file.read_bytes())


def read_results(run: Path) -> list[CaseResult]:
    """Return all the results of the run in this folder, or raise InvalidInput."""
    summary = read_summary(run)
    file = run / "cases.jsonl"
    with _translate_read_errors(file):
        results = [CaseResult.model_validate_json(line) for line in file.read_bytes().splitlines()]
    expected = summary.attempts + 1 if summary.stopped else summary.attempts
    if len(results) < expected:  # The disk may have been full.
        raise InvalidInput(f"{file} lacks some of its results. Run the cases again.")
    return results


@contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}. Name a finished run.") from None
    except pydantic.ValidationError:
        raise InvalidInput(
            f"{file} is damaged, or from a later release. Run the cases again, or upgrade."
        ) from None
