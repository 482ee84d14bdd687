"""The files of an audit log, which any number of processes append to."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

_NAME = re.compile(r"audit-(\d{4}-\d\d-\d\d)(?:\.([1-9]\d{0,8}))?\.ndjson")
_LOCK_SECONDS = 2

_writers: dict[tuple[int, str], tuple[str, int]] = {}
"""The `writer` and last `seq` of each process in each folder, whichever `AuditLog` it uses."""


class File(NamedTuple):
    day: str
    part: int

    @property
    def name(self) -> str:
        return f"audit-{self.day}{f'.{self.part}' if self.part else ''}.ndjson"


def files_in(folder: Path, since: date = date.min, until: date = date.max) -> list[File]:
    """Return those of these days, oldest first."""
    try:
        found = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    except FileNotFoundError:
        return []
    first, last = since.isoformat()[:10], until.isoformat()[:10]
    return sorted(File(it[1], int(it[2] or 0)) for it in found if first <= it[1] <= last)


class Appender:
    """It blocks, and is for one thread at a time."""

    def __init__(self, folder: Path, file_bytes: int, keep_days: int | None) -> None:
        self._folder = folder
        self._file_bytes = file_bytes
        self._keep_days = keep_days
        self._file = File("", 0)
        self.appended = 0
        """How many of the last call's records are written."""

    def append(self, records: Sequence[dict[str, Any]]) -> None:
        """Number and write them. After an OSError, no part of a line is left behind."""
        import filelock

        self.appended = 0
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / ".lock", timeout=_LOCK_SECONDS, poll_interval=0.002):
            # Numbered only here, so that a gap can only mean that a written line is gone.
            key = (pid := os.getpid()), os.path.realpath(self._folder)
            writer, last = _writers.get(key) or (os.urandom(4).hex(), 0)
            lines = [
                _line({"ts": it["ts"], "seq": seq, "pid": pid, "writer": writer, **it})
                for seq, it in enumerate(records, last + 1)
            ]
            self._find_file()
            while self.appended < len(lines):
                self.appended += (count := self._fill(lines[self.appended :]))
                _writers[key] = writer, last + self.appended
                if not count:
                    self._file = File(self._file.day, self._file.part + 1)

    def _find_file(self) -> None:
        today = datetime.now(UTC).date()
        if self._file.day != (day := today.isoformat()):
            files = files_in(self._folder)
            self._file = max([File(day, 0), *(it for it in files if it.day == day)])
            self._delete_old(files, today)
        while (self._folder / (later := File(day, self._file.part + 1)).name).exists():
            self._file = later

    def _delete_old(self, files: Iterable[File], today: date) -> None:
        if self._keep_days is not None:
            oldest = today - timedelta(min(self._keep_days, today.toordinal() - 1))
            for file in (it for it in files if it.day < oldest.isoformat()):
                with suppress(OSError):  # which is no reason to lose today's events
                    (self._folder / file.name).unlink()

    def _fill(self, lines: Sequence[bytes]) -> int:
        """Write as many as fit in the file, and return how many. An empty file takes any one."""
        with open(self._folder / self._file.name, "a+b", buffering=0, opener=_private) as file:
            size = end = file.seek(0, os.SEEK_END)
            count = 0
            for line in lines:
                if end and end + len(line) > self._file_bytes:
                    break
                end, count = end + len(line), count + 1
            file.seek(max(size - 1, 0))
            torn = count and size and file.read(1) != b"\n"  # by a writer that was killed
            data = memoryview(b"\n" * torn + b"".join(lines[:count]))
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise
        return count


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _line(record: dict[str, Any]) -> bytes:
    """ASCII, so that `tail -f` sends a terminal nothing that it would obey."""
    return json.dumps(record, separators=(",", ":")).replace("\x7f", "\\u007f").encode() + b"\n"
