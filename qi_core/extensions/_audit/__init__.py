"""The plugin that keeps a line of JSON for each thing that an agent does."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from qi_core import Context, hookimpl
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.events import Event, PluginEvent, TextDelta, ThinkingDelta, ToolProgress, TurnStart
from qi_core.extensions._audit.folder import Appender, files_in
from qi_core.extensions._audit.lines import finished, lines_of, payload_of
from qi_core.extensions._audit.reading import AuditVerification, Filter, Tail, verify
from qi_core.extensions._audit.writer import NOBODYS, Draft, Writer
from qi_core.extensions._shared.background import SharedLifespan

__all__ = ["AuditLog", "AuditVerification"]

_FLUSH_SECONDS = 3
_OPEN_SESSIONS = 1000
"""Past this many, the one that has been idle longest counts as ended."""


class Settings(Section):
    enabled: bool = True
    dir: str | None = None
    pii: Literal["hash", "full"] = "hash"
    retention_days: pydantic.NonNegativeInt = 30
    max_file_bytes: pydantic.PositiveInt = 50_000_000
    max_queue_size: pydantic.PositiveInt = 1000


class AuditLog:
    """A folder of `audit-DATE.ndjson` files. As a plugin, it writes a runtime's events there.

    Many runtimes and processes may share a folder. No turn waits for the disk or fails with it:
    events are then dropped and counted, with one notice. Days are those of UTC. A method that reads
    raises `ConfigError` if the files cannot be read, and finds nothing if the folder is not there.

    Args:
        folder: It is made with the first line, for this user alone.
        text: Whether to keep prompts, answers, arguments and results beside their digests.
        mask: Takes your keys out of each string that is written.
        keep_days: Files older than this are deleted. With None, none is.
        file_bytes: The size at which a day's next file is begun.
        queue_size: How many events may wait for the disk.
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
        if min(file_bytes, queue_size, 1 if keep_days is None else keep_days) < 1:
            raise ConfigError("AuditLog takes numbers above 0. To keep all, give keep_days=None.")
        self._folder = Path(os.path.abspath(os.path.expanduser(folder)))
        self._enabled = True
        self._writer = Writer(
            Appender(self.folder, file_bytes, keep_days),
            lambda payload: finished(payload, mask or str, text=text),
            queue_size,
            str(self.folder),
        )
        self._open: dict[str, None] = {}
        self._sharing = SharedLifespan(end=self._end_sessions, forget=self._forget)

    @property
    def folder(self) -> Path:
        """Where the files are, as an absolute path."""
        return self._folder

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the log that the `audit` settings describe. If they turn it off, it only reads."""
        given = config.read(Settings, "audit")
        log = cls(
            config.path("audit", "dir") or config.user_folder / "logs",
            text=given.pii == "full",
            mask=config.mask,
            keep_days=given.retention_days or None,
            file_bytes=given.max_file_bytes,
            queue_size=given.max_queue_size,
        )
        log._enabled = given.enabled
        return log

    def record(
        self,
        name: str,
        data: Mapping[str, Any] | None = None,
        *,
        session: str | None = None,
        text: str | None = None,
    ) -> None:
        """Write a line where there is no runtime to `emit` it. It blocks, for 3 s at most.

        `name`, `data` and `text` are as in `Context.emit`, and `session` is a session's id. A line
        that cannot be written is counted as dropped, and raises nothing.
        """
        event = PluginEvent(session_id=session or "", name=name, data=data or {}, text=text)
        self._put(event.time, _of_session(session), name, payload_of(event))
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
        """Return the last records that match, oldest first. It blocks, and skips damaged lines.

        Args:
            last: How many, at most.
            session: A session's whole id. Its records include those of its subagents.
            event: The name of an event, which may have `*` in it.
            since: The first day to look at.
            until: The last.
        """
        with self._reading():
            return Tail(self.folder, since, until).last(last, Filter(session, event))

    def follow(
        self, *, last: int = 20, session: str | None = None, event: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield what `read` returns, and then each new record, for ever. It blocks in between."""
        with self._reading():
            tail, wanted = Tail(self.folder), Filter(session, event)
            yield from tail.last(last, wanted)
            yield from tail.follow(wanted)

    def verify(self, *, since: date = date.min, until: date = date.max) -> AuditVerification:
        """Check that each line of these days is a record, and that no `seq` is out of place.

        Returns the numbers of `files`, `events`, `dropped` events and `faults`, and as `problems`
        a message for each of the first 1,000 faults. Both days count. It blocks.
        """
        with self._reading():
            return verify(self.folder, files_in(self.folder, since, until))

    @hookimpl
    def qi_event(self, event: Event, ctx: Context) -> None:
        """Queue the lines for an event. The runtime calls this."""
        if type(event) in (TextDelta, ThinkingDelta, ToolProgress):
            return
        session = ctx.session
        whose = _of_session(session.owner or session.id)
        if ctx.assignment:
            agent = "teammate" if "team" in ctx.assignment.data else "subagent"
            whose |= {"agent": agent, "subagentId": session.id}
        elif isinstance(event, TurnStart):
            self._begin(event, ctx)
        for name, payload in lines_of(event, ctx):
            self._put(event.time, whose, name, payload)

    @hookimpl
    def qi_notices(self) -> list[str]:
        """Tell of the first write that failed. The runtime calls this."""
        return self._writer.trouble.notices()

    @hookimpl
    @asynccontextmanager
    async def qi_lifespan(self) -> AsyncIterator[None]:
        """Write what is queued at close, for 3 s at most. The runtime calls this."""
        try:
            async with self._sharing.lifespan():
                yield
        finally:
            await asyncio.to_thread(self._flush)

    def _begin(self, event: TurnStart, ctx: Context) -> None:
        if (id := event.session_id) not in self._open:
            name = "session.resume" if event.turns_before else "session.start"
            self._put(event.time, _of_session(id), name, {"cwd": ctx.workspace.root})
        self._open[id] = self._open.pop(id, None)
        if len(self._open) > _OPEN_SESSIONS:
            self._end_oldest()

    def _forget(self) -> None:
        self._open.clear()
        self._writer.reset()

    async def _end_sessions(self) -> None:
        while self._open:
            self._end_oldest()

    def _end_oldest(self) -> None:
        del self._open[id := next(iter(self._open))]
        self._put(time.time(), _of_session(id), "session.end", {})

    def _put(self, time: float, whose: dict[str, Any], name: str, payload: dict[str, Any]) -> None:
        if self._enabled:
            self._writer.put(Draft(time, whose, name, payload))

    def _flush(self) -> None:
        self._writer.flush(_FLUSH_SECONDS)
        self._writer.trouble.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename or self.folder}: {error.strerror}. Check that "
                "path and its permissions."
            ) from None


def _of_session(id: str | None) -> dict[str, Any]:
    return {**NOBODYS, "sessionId": id}


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [log] if (log := AuditLog.from_config(config))._enabled else []
