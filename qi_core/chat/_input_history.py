"""The history of what the user has typed, which is kept across processes."""

import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qi_core._load.chat_settings import History
from qi_core._util import files
from qi_core._util.text_and_json import Json, as_object, as_text, dump_line, loads
from qi_core.config import Config

SCOPES = ("project", "global", "both")

_PREVIEW_CHARS = 40
_SECRET_NAME = r"(?:passw(?:or)?d|secret|api[_-]?key|token)\w{0,30}"
_SECRET = re.compile(rf"""{_SECRET_NAME}(?:["']?\s*=|["']\s*:)|password:|bearer \S{{16}}""", re.I)


def project_key(config: Config) -> str:
    """Return a short name for the working folder, to use in the names of files."""
    return hashlib.sha256(bytes(config.cwd)).hexdigest()[:16]


class InputHistory:
    """The user's earlier input, in one file for all projects and one for this project.

    Both files are in the agent folder, because a file in a project could be committed by mistake
    or planted by someone else. The methods block, and raise `OSError`.

    Args:
        previous: The history that this one replaces, at a reload.
    """

    def __init__(
        self, config: Config, settings: History, *, previous: "InputHistory | None"
    ) -> None:
        self.settings = settings
        self.is_on = settings.enabled
        """Whether new input is recorded. `/history on` and `/history off` change this."""
        if previous and previous.settings.enabled == settings.enabled:
            self.is_on = previous.is_on
        self.lines: list[str] = previous.lines if previous else []
        """The lines to recall, oldest first and with no repeats."""
        self._mask = config.mask
        folder = config.user_folder / "history"
        self._files = {
            "global": folder / "global.jsonl",
            "project": folder / f"{project_key(config)}.jsonl",
        }

    def load(self) -> None:
        """Put the saved lines in front of `lines`."""
        if self.settings.enabled:
            saved = [as_text(record["text"]) for record in self._records() if "text" in record]
            self.lines = _without_repeats([*saved, *self.lines])

    def latest(self, count: int) -> list[str]:
        """Return the newest saved lines, oldest first. A redacted line gives its preview."""
        texts = [as_text(record.get("text") or record.get("preview")) for record in self._records()]
        return _without_repeats(texts)[-count:]

    def add(self, text: str) -> None:
        """Record a line, unless it repeats the last line or looks private."""
        if not self.is_on or self.lines[-1:] == [text] or self._is_private(text):
            return
        self.lines = [*(line for line in self.lines if line != text), text]
        record: Json = {"text": text}
        if self.settings.redact:
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
            record = {"sha256": digest, "preview": text[:_PREVIEW_CHARS]}
        for file in self._files_in(self.settings.scope):
            with files.Lock(file.with_suffix(".lock")):
                records = [*_read_records(file), {"time": time.time(), **record}]
                files.replace(file, map(dump_line, records[-self.settings.max_lines :]))

    def clear(self, scope: str) -> None:
        """Delete the files of one of the `SCOPES`."""
        for file in self._files_in(scope):
            file.unlink(missing_ok=True)
        self.lines = []
        self.load()

    def _is_private(self, text: str) -> bool:
        import regex

        if not text.strip() or text[0] == " ":
            return True
        size = len(text.encode(errors="replace"))
        if size > self.settings.max_line_bytes or self._mask(text) != text:
            return True
        if self.settings.exclude_defaults and _SECRET.search(text):
            return True
        # The search has a time limit, because even an untrusted project may add patterns.
        try:
            patterns = self.settings.exclude_patterns
            return any(regex.search(pattern.pattern, text, timeout=0.1) for pattern in patterns)
        except (TimeoutError, regex.error):
            return True

    def _files_in(self, scope: str) -> Sequence[Path]:
        return [file for name, file in self._files.items() if scope in (name, "both")]

    def _records(self) -> list[Json]:
        """Return the records of the files in use, oldest first."""
        records = []
        for file in self._files_in(self.settings.scope):
            records += _read_records(file)
        return sorted(records, key=lambda record: record["time"])


def _without_repeats(lines: Sequence[str]) -> list[str]:
    """Return the lines with only the last occurrence of each."""
    return list(dict.fromkeys(reversed(lines)))[::-1]


def _read_records(file: Path) -> list[Json]:
    """Return a file's valid records. A damaged line is skipped."""
    records = []
    with suppress(FileNotFoundError):
        for data in file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines():
            with suppress(ValueError):
                records.append(as_object(loads(data)))
    return [record for record in records if isinstance(record.get("time"), int | float)]
