"""The plugin that logs a line of JSON for each thing that an agent does.

`payloads` decides what is logged for each event, `writer` puts it on the disk, and `files` reads it
back.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from qi_core import Context, hookimpl
from qi_core._util import MB
from qi_core._util.text_and_json import Json
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.events import (
    Event,
    PluginEvent,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    ToolProgress,
    TurnStart,
)
from qi_core.extensions._audit.files import (
    AuditVerification,
    LogReader,
    RecordFilter,
    list_files,
    verify_files,
)
from qi_core.extensions._audit.payloads import payloads_for, plugin_payload, redact
from qi_core.extensions._audit.writer import Appender, BackgroundWriter, QueuedRecord, main_agent
from qi_core.extensions._shared.background import SharedLifespan

__all__ = ["AuditLog", "AuditVerification"]

_FLUSH_SECONDS = 3
_MAX_OPEN_SESSIONS = 1000
"""With more sessions than this, the one that has been idle longest is logged as ended."""


class Settings(Section):
    """The settings under `audit`."""

    enabled: bool = True
    dir: str | None = None
    pii: Literal["hash", "full"] = "hash"
    retention_days: pydantic.NonNegativeInt = 30
    max_file_bytes: pydantic.PositiveInt = 50 * MB
    max_queue_size: pydantic.PositiveInt = 1000


class AuditLog:
    """A folder of `audit-DATE.ndjson` files, and the plugin that logs a runtime's events there.

    Many runtimes and processes may share a folder. A turn never waits for the disk, and never
    fails because of it: events that cannot be written are dropped and counted, and you get one
    notice. Dates are in UTC.

    The methods that read the log raise `ConfigError` if its files cannot be read. A folder that
    does not exist counts as an empty log.

    Args:
        folder: Where to keep the files. The folder is created when the first line is written, and
            only the current user has access to it.
        text: Whether to keep prompts, answers, arguments and results as well as their digests.
        mask: A function that removes your keys from each string before it is written.
        keep_days: Files older than this are deleted. None keeps every file.
        file_bytes: The size at which the log continues in a new file for the same day.
        queue_size: How many events may wait to be written.
    """

    __name__ = "audit"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        text: bool = False,
        mask: Callable[[str], str] | None = None,
        keep_days: int | None = 30,
        file_bytes: int = 50_000_000,
        queue_size: int = 1000,
    ) -> None:
        if file_bytes < 1 or queue_size < 1 or (keep_days is not None and keep_days < 1):
            raise ConfigError(
                "AuditLog takes numbers above 0. To keep every file, give keep_days=None."
            )
        self._folder = Path(os.path.abspath(os.path.expanduser(folder)))
        self._enabled = True
        self._writer = BackgroundWriter(
            Appender(self.folder, file_bytes, keep_days),
            partial(redact, mask=mask or str, keep_text=text),
            queue_size,
        )
        self._open_sessions: dict[str, None] = {}
        """The ids of sessions whose start is logged and whose end is not, longest idle first."""
        self._lifespan = SharedLifespan(end=self._end_sessions, forget=self._reset_after_fork)

    @property
    def folder(self) -> Path:
        """The absolute path of the folder that holds the files."""
        return self._folder

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the log that the `audit` settings describe.

        If `audit.enabled` is false, the log can still be read, but writes nothing.
        """
        settings = config.read(Settings, "audit")
        log = cls(
            config.path("audit", "dir") or config.user_folder / "logs",
            text=settings.pii == "full",
            mask=config.mask,
            keep_days=settings.retention_days or None,
            file_bytes=settings.max_file_bytes,
            queue_size=settings.max_queue_size,
        )
        log._enabled = settings.enabled
        return log

    def record(
        self,
        name: str,
        data: Mapping[str, Any] | None = None,
        *,
        session: str | None = None,
        text: str | None = None,
    ) -> None:
        """Log an event when there is no runtime to `emit` it. This blocks for 3 s at most.

        `name`, `data` and `text` are as in `Context.emit`, and `session` is a session's id. A line
        that cannot be written is counted as dropped, and nothing is raised.
        """
        event = PluginEvent(session_id=session or "", name=name, data=data or {}, text=text)
        self._enqueue(event.time, main_agent(session), name, plugin_payload(event))
        self._flush()

    def read(
        self,
        *,
        last: int = 20,
        session: str | None = None,
        event: str | None = None,
        since: date = date.min,
        until: date = date.max,
    ) -> list[dict[str, Any]]:
        """Return the last records that match, oldest first. This blocks, and skips damaged lines.

        Args:
            last: The most records to return.
            session: A session's full id. The records of its subagents match too.
            event: The name of an event, in which `*` is a wildcard.
            since: The first day to read.
            until: The last day to read.
        """
        with self._explaining_read_errors():
            return LogReader(self.folder, since, until).last(last, RecordFilter(session, event))

    def follow(
        self, *, last: int = 20, session: str | None = None, event: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield what `read` returns, and then each new record, forever. This blocks as it waits."""
        with self._explaining_read_errors():
            reader = LogReader(self.folder)
            record_filter = RecordFilter(session, event)
            yield from reader.last(last, record_filter)
            yield from reader.follow(record_filter)

    def verify(self, *, since: date = date.min, until: date = date.max) -> AuditVerification:
        """Check that each line is a valid record, and that no `seq` is missing or out of order.

        The check covers the days from `since` to `until`, both included. It blocks.
        """
        with self._explaining_read_errors():
            return verify_files(self.folder, list_files(self.folder, since, until))

    @hookimpl
    def qi_event(self, event: Event, ctx: Context) -> None:
        """Queue the lines for an event. The runtime calls this."""
        if type(event) in (TextDelta, ThinkingDelta, ToolCallDelta, ToolProgress):
            return
        session = ctx.session
        actor = main_agent(session.owner or session.id)
        if ctx.assignment:
            actor["agent"] = "teammate" if "team" in ctx.assignment.data else "subagent"
            actor["subagentId"] = session.id
        elif isinstance(event, TurnStart):
            self._track_session(event, ctx)
        for name, payload in payloads_for(event, ctx):
            self._enqueue(event.time, actor, name, payload)

    @hookimpl
    def qi_notices(self) -> list[str]:
        """Report the first write that failed. The runtime calls this."""
        return self._writer.first_error.notices()

    @hookimpl
    @asynccontextmanager
    async def qi_lifespan(self) -> AsyncIterator[None]:
        """Write the queued lines at close, waiting 3 s at most. The runtime calls this."""
        try:
            async with self._lifespan.lifespan():
                yield
        finally:
            await asyncio.to_thread(self._flush)

    def _track_session(self, event: TurnStart, ctx: Context) -> None:
        """Mark a turn's session as the most recently used one, and log its start if it is new."""
        session_id = event.session_id
        if session_id in self._open_sessions:
            del self._open_sessions[session_id]
        else:
            name = "session.resume" if event.turns_before else "session.start"
            self._enqueue(event.time, main_agent(session_id), name, {"cwd": ctx.workspace.root})
        self._open_sessions[session_id] = None
        if len(self._open_sessions) > _MAX_OPEN_SESSIONS:
            self._end_oldest_session()

    def _reset_after_fork(self) -> None:
        self._open_sessions.clear()
        self._writer.reset()

    async def _end_sessions(self) -> None:
        while self._open_sessions:
            self._end_oldest_session()

    def _end_oldest_session(self) -> None:
        session_id = next(iter(self._open_sessions))
        del self._open_sessions[session_id]
        self._enqueue(time.time(), main_agent(session_id), "session.end", {})

    def _enqueue(self, time: float, actor: Json, name: str, payload: Json) -> None:
        if self._enabled:
            self._writer.put(QueuedRecord(time, actor, name, payload))

    def _flush(self) -> None:
        self._writer.flush(_FLUSH_SECONDS)
        self._writer.first_error.close()

    @contextmanager
    def _explaining_read_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename or self.folder}: {error.strerror}. Check that "
                "path and its permissions."
            ) from None


@hookimpl
def qi_setup(config: Config) -> list[object]:
    log = AuditLog.from_config(config)
    return [log] if config.read(Settings, "audit").enabled else []
