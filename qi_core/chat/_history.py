"""What the user has typed, kept across processes."""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from qi_core._load.settings import AllChatSettings, History
from qi_core._util import files
from qi_core._util.json import Json, as_object, as_text, dump_line, loads
from qi_core.config import Config

SCOPES = ("project", "global", "both")

_PREVIEW_CHARS = 40
_NAMED = r"(?:passw(?:or)?d|secret|api[_-]?key|token)\w{0,30}"
_SECRET = re.compile(rf"""{_NAMED}(?:["']?\s*=|["']\s*:)|password:|bearer \S{{16}}""", re.I)


def project_key(config: Config) -> str:
    return hashlib.sha256(bytes(config.cwd)).hexdigest()[:16]


class InputHistory:
    """Both files are in the agent folder: in a project they could be committed, or planted.

    Its methods that touch them block, and raise OSError.
    """

    def __init__(
        self, config: Config, settings: AllChatSettings, before: "InputHistory | None"
    ) -> None:
        """`before` is the one that it replaces, at a reload."""
        self._settings: History = settings.history
        self.on: bool = self._settings.enabled
        if before and before._settings.enabled == self.on:
            self.on = before.on  # as /history left it
        self.lines: list[str] = before.lines if before else []
        """Oldest first, and each once."""
        self._mask: Callable[[str], str] = config.mask
        folder = config.user_folder / "history"
        self._files = {
            "global": folder / "global.jsonl",
            "project": folder / f"{project_key(config)}.jsonl",
        }

    def load(self) -> None:
        if not self._settings.enabled:
            return
        texts = [as_text(it["text"]) for it in self._records() if "text" in it]
        self.lines = [*dict.fromkeys(reversed([*texts, *self.lines]))][::-1]

    def latest(self, count: int) -> list[str]:
        """Return what is on disk, redacted lines too."""
        shown = (as_text(it.get("text") or it.get("preview")) for it in self._records()[::-1])
        return [*dict.fromkeys(shown)][:count][::-1]

    def add(self, text: str) -> None:
        if not self.on or self.lines[-1:] == [text] or self._is_private(text):
            return
        self.lines = [*(it for it in self.lines if it != text), text]
        record: Json = {"text": text}
        if self._settings.redact:
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
            record = {"sha256": digest, "preview": text[:_PREVIEW_CHARS]}
        for file in self._in(self._settings.scope):
            with files.Lock(file.with_suffix(".lock")):
                records = [*_read(file), {"time": time.time(), **record}]
                files.replace(file, map(dump_line, records[-self._settings.max_lines :]))

    def clear(self, scope: str) -> None:
        for file in self._in(scope):
            file.unlink(missing_ok=True)
        self.lines = []
        self.load()

    def _is_private(self, text: str) -> bool:
        import regex

        if not text.strip() or text[0] == " ":
            return True
        size = len(text.encode(errors="replace"))
        if size > self._settings.max_line_bytes or self._mask(text) != text:
            return True
        if self._settings.exclude_defaults and _SECRET.search(text):
            return True
        try:  # a project that is not trusted may add patterns
            patterns = self._settings.exclude_patterns
            return any(regex.search(it.pattern, text, timeout=0.1) for it in patterns)
        except (TimeoutError, regex.error):
            return True

    def _in(self, scope: str) -> Sequence[Path]:
        return [file for name, file in self._files.items() if scope in (name, "both")]

    def _records(self) -> list[Json]:
        records = [it for file in self._in(self._settings.scope) for it in _read(file)]
        return sorted(records, key=lambda it: it["time"])


def _read(file: Path) -> list[Json]:
    records = []
    with suppress(FileNotFoundError):
        for data in file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines():
            with suppress(ValueError):
                records.append(as_object(loads(data)))
    return [it for it in records if isinstance(it.get("time"), int | float)]
