"""Writing an audit log: a queue that turns add to, and a thread that appends it to the files."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from qi_core._util.text_and_json import Json
from qi_core.extensions._audit.files import LogFile, list_files
from qi_core.extensions._shared.background import FirstError

_BATCH_SECONDS = 0.1
"""The pause after each write, so that a quick turn costs a few writes rather than hundreds."""
_LOCK_SECONDS = 2

_sequences: dict[tuple[int, str], tuple[str, int]] = {}
"""The `writer` id and last `seq`, by process and folder. All of a process's logs share these."""


class QueuedRecord(NamedTuple):
    """A record that waits to be redacted, numbered and written."""

    time: float
    actor: Json
    """The fields that say who acted: `sessionId`, `agent` and, for a subagent, `subagentId`."""
    event: str
    payload: Json


def main_agent(session_id: str | None) -> Json:
    """Return the `actor` for a session's main agent. None is for a record of no session."""
    return {"sessionId": session_id, "agent": "main"}


class BackgroundWriter:
    """A queue of records, and a thread that writes them and ends when the queue is empty.

    A record that does not fit in the queue or on the disk is dropped. The next write that succeeds
    logs how many were dropped.
    """

    def __init__(
        self, appender: "Appender", redact: Callable[[Json], Any], queue_size: int
    ) -> None:
        self.first_error = FirstError()
        self._appender = appender
        self._redact = redact
        self._queue_size = queue_size
        self.reset()

    def reset(self) -> None:
        """Start with an empty queue. A forked child must not write what its parent has queued."""
        self._queue: list[QueuedRecord] = []
        self._dropped = 0
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._write_now = threading.Event()
        self._idle = threading.Event()
        self._idle.set()

    def put(self, record: QueuedRecord) -> None:
        """Queue a record, or drop it if the queue is full. This never waits and never fails."""
        with self._lock:
            if len(self._queue) >= self._queue_size:
                self._dropped += 1
            else:
                self._queue.append(record)
            self._idle.clear()
            if len(self._queue) * 4 >= self._queue_size:  # The queue is a quarter full.
                self._write_now.set()
            if self._thread is None or not self._thread.is_alive():  # No thread survives a fork.
                self._thread = threading.Thread(target=self._drain, name="qi audit", daemon=True)
                self._thread.start()

    def flush(self, seconds: float) -> None:
        """Block until every record is written or dropped, but for `seconds` at most."""
        self._write_now.set()
        if not self._idle.wait(seconds):
            self._report_failure("writing takes too long")

    def _drain(self) -> None:
        while True:
            with self._lock:
                self._write_now.clear()
                if not self._queue:
                    self._thread = None
                    return
                batch, self._queue = self._queue, []
                dropped, self._dropped = self._dropped, 0
            lost = self._write(batch, dropped)
            with self._lock:
                self._dropped += lost
                if not self._queue:
                    self._idle.set()
            self._write_now.wait(_BATCH_SECONDS)

    def _write(self, batch: list[QueuedRecord], dropped: int) -> int:
        """Write a batch, and then the count of dropped events.

        Returns how many events are now neither in the log nor counted there.
        """
        records = list(batch)
        if dropped:
            count = {"count": dropped}
            records.append(QueuedRecord(time.time(), main_agent(None), "audit.dropped", count))
        self._appender.written = 0  # Redacting may fail before `append` resets this.
        try:
            self._appender.append([self._as_json(record) for record in records])
        except Exception as error:
            self._report_failure(getattr(error, "strerror", None) or type(error).__name__)
            return len(batch[self._appender.written :]) + dropped
        return 0

    def _as_json(self, record: QueuedRecord) -> Json:
        timestamp = datetime.fromtimestamp(record.time, UTC).isoformat(timespec="milliseconds")
        return {
            "ts": timestamp.replace("+00:00", "Z"),
            **record.actor,
            "event": record.event,
            "payload": self._redact(record.payload),
        }

    def _report_failure(self, cause: str) -> None:
        self.first_error.record(
            f"The audit log in {self._appender.folder} is missing events: {cause}. Make room "
            "there, or choose another folder."
        )


class Appender:
    """Appends records to the log's files, under a lock that all processes share.

    It starts a new file when one is full, and deletes old files. It blocks, and only one thread may
    use it at a time.
    """

    def __init__(self, folder: Path, file_bytes: int, keep_days: int | None) -> None:
        self.folder = folder
        self.written = 0
        """How many records the last call of `append` wrote, even if that call then failed."""
        self._file_bytes = file_bytes
        self._keep_days = keep_days
        self._file = LogFile("", 0)

    def append(self, records: Sequence[Json]) -> None:
        """Number the records and write them. An OSError leaves no part of a line behind."""
        import filelock

        self.written = 0
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / ".lock", timeout=_LOCK_SECONDS, poll_interval=0.002):
            # Records are numbered only here, so a gap can only mean that a written line is gone.
            pid = os.getpid()
            key = (pid, os.path.realpath(self.folder))
            writer, last_seq = _sequences.get(key) or (os.urandom(4).hex(), 0)
            lines = [
                _encode({"ts": record["ts"], "seq": seq, "pid": pid, "writer": writer, **record})
                for seq, record in enumerate(records, last_seq + 1)
            ]
            self._select_current_file()
            while self.written < len(lines):
                count = self._fill_file(lines[self.written :])
                self.written += count
                _sequences[key] = (writer, last_seq + self.written)
                if not count:
                    self._file = self._file.next_part()

    def _select_current_file(self) -> None:
        """Move to today's newest file, which another process may have started."""
        today = datetime.now(UTC).date()
        day = today.isoformat()
        if self._file.day != day:
            files = list_files(self.folder)
            self._file = max((file for file in files if file.day == day), default=LogFile(day, 0))
            self._delete_expired(files, today)
        while (self.folder / self._file.next_part().name).exists():
            self._file = self._file.next_part()

    def _delete_expired(self, files: Iterable[LogFile], today: date) -> None:
        if self._keep_days is None:
            return
        days = min(self._keep_days, today.toordinal() - 1)  # There is no date before the year 1.
        oldest_kept = (today - timedelta(days)).isoformat()
        for file in files:
            if file.day < oldest_kept:
                with suppress(OSError):  # A failure to delete is no reason to lose today's events.
                    (self.folder / file.name).unlink()

    def _fill_file(self, lines: Sequence[bytes]) -> int:
        """Write as many lines as fit in the current file, and return how many.

        An empty file takes its first line however long that is.
        """
        path = self.folder / self._file.name
        with open(path, "a+b", buffering=0, opener=partial(os.open, mode=0o600)) as file:
            old_size = new_size = file.seek(0, os.SEEK_END)
            count = 0
            for line in lines:
                if new_size and new_size + len(line) > self._file_bytes:
                    break
                new_size += len(line)
                count += 1
            data = b"".join(lines[:count])
            if count and old_size:
                file.seek(old_size - 1)
                if file.read(1) != b"\n":  # A writer was killed in the middle of a line.
                    data = b"\n" + data
            remaining = memoryview(data)
            try:
                while remaining:
                    remaining = remaining[file.write(remaining) :]
            except OSError:
                with suppress(OSError):
                    file.truncate(old_size)
                raise
        return count


def _encode(record: Json) -> bytes:
    """Return a record as a line of printable ASCII, so `tail -f` shows no control characters."""
    return json.dumps(record, separators=(",", ":")).replace("\x7f", "\\u007f").encode() + b"\n"
