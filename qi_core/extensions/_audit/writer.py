"""The queue between a turn and the disk."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from qi_core.extensions._audit.folder import Appender
from qi_core.extensions._shared.background import FirstError

_GATHER_SECONDS = 0.1
"""After a write the next waits this long, so that a quick turn costs a few and not hundreds."""


class Draft(NamedTuple):
    time: float
    whose: dict[str, Any]
    """The fields `sessionId`, `agent` and perhaps `subagentId`."""
    event: str
    payload: dict[str, Any]


NOBODYS = {"sessionId": None, "agent": "main"}


class Writer:
    """`put` never waits and never fails. A thread writes, for as long as there is work.

    What does not fit in the queue or on the disk is counted, and the count is the next line.
    """

    def __init__(
        self, appender: Appender, finish: Callable[[dict[str, Any]], Any], size: int, where: str
    ) -> None:
        self.trouble = FirstError()
        self._appender = appender
        self._finish = finish
        self._size = size
        self._where = where
        self.reset()

    def reset(self) -> None:
        """Start with an empty queue. A forked child must not write what its parent has queued."""
        self._queue: list[Draft] = []
        self._dropped = 0
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._idle = threading.Event()
        self._idle.set()

    def put(self, draft: Draft) -> None:
        with self._lock:
            if len(self._queue) >= self._size:
                self._dropped += 1
            else:
                self._queue.append(draft)
            self._idle.clear()
            if len(self._queue) * 4 >= self._size:
                self._hurry.set()
            if not (self._thread and self._thread.is_alive()):  # as after a fork
                self._thread = threading.Thread(target=self._work, name="qi audit", daemon=True)
                self._thread.start()

    def flush(self, seconds: float) -> None:
        """Block until all is written or given up, but for no longer than this."""
        self._hurry.set()
        if not self._idle.wait(seconds):
            self._fail("it does not answer")

    def _work(self) -> None:
        while True:
            with self._lock:
                self._hurry.clear()
                if not self._queue:
                    self._thread = None
                    return
                drafts, self._queue, dropped, self._dropped = self._queue, [], self._dropped, 0
            lost = self._write(drafts, dropped)
            with self._lock:
                self._dropped += lost
                if not self._queue:
                    self._idle.set()
            self._hurry.wait(_GATHER_SECONDS)

    def _write(self, drafts: list[Draft], dropped: int) -> int:
        """Return how many events are now neither written nor counted in the log."""
        count = [Draft(time.time(), NOBODYS, "audit.dropped", {"count": dropped})] * bool(dropped)
        self._appender.appended = 0
        try:
            self._appender.append([*map(self._record, drafts + count)])
        except Exception as error:
            self._fail(getattr(error, "strerror", None) or type(error).__name__)
            return len(drafts[self._appender.appended :]) + dropped
        return 0

    def _record(self, draft: Draft) -> dict[str, Any]:
        ts = datetime.fromtimestamp(draft.time, UTC).isoformat(timespec="milliseconds")
        fields = {"event": draft.event, "payload": self._finish(draft.payload)}
        return {"ts": ts.replace("+00:00", "Z"), **draft.whose, **fields}

    def _fail(self, cause: str) -> None:
        self.trouble.record(
            f"The audit log in {self._where} is missing events: {cause}. Make room there, or "
            "choose another folder."
        )
