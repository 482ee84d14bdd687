"""Carrying a run's events to its reader and its observers, in bounded memory."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import attrs

from qi_core._context import Context
from qi_core._hooks.dispatch import Hook
from qi_core.errors import QiError
from qi_core.events import (
    Event,
    Notice,
    SubagentEvent,
    TextDelta,
    ThinkingDelta,
    ToolPending,
    ToolProgress,
)

_BACKLOG = 1024
"""Past this many unread events, the run waits for whoever lags."""
_PROGRESS_CHARS = 1_000_000
"""Past this much unread progress, or past the backlog, more is dropped: a tool never waits."""
_JOINED_CHARS = 4096


class Channel:
    """A queue of events. Putting never blocks; a producer that can wait does so with `room`."""

    def __init__(self) -> None:
        self.full = False
        self._events: deque[Event] = deque()
        self._progress_chars = 0
        self._closed = False
        self._bounded = True
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    def put(self, event: Event) -> None:
        if self._closed:
            return
        waiting = len(self._events)
        if type(event) is not TextDelta and (progress := _progress_in(event)):
            if waiting >= _BACKLOG or self._progress_chars >= _PROGRESS_CHARS:
                return
            self._progress_chars += len(progress.text)
        # With nothing to hold the model, an event for each token would outweigh the text manyfold.
        if waiting >= _BACKLOG and not self._bounded and (both := _join(self._events[-1], event)):
            self._events[-1] = both
            return
        self._events.append(event)
        self.full = self._bounded and waiting + 1 >= _BACKLOG
        if not waiting:
            self._filled.set()

    def unbind(self) -> None:
        """Hold the producer no more: the reader may never come."""
        self._bounded = self.full = False
        self._emptied.set()

    def close(self) -> None:
        self._closed = True
        self._filled.set()
        self.unbind()

    async def room(self) -> None:
        while self.full:
            self._emptied.clear()
            await self._emptied.wait()

    async def get(self) -> Event | None:
        """Return the next event, or None after the last."""
        while not self._events:
            if self._closed:
                return None
            self._filled.clear()
            await self._filled.wait()
        if len(self._events) == 1:
            self.full = False
            self._emptied.set()
        event = self._events.popleft()
        if self._progress_chars and (progress := _progress_in(event)):
            self._progress_chars -= len(progress.text)
        return event


def _progress_in(event: Event) -> ToolProgress | None:
    if type(event) is SubagentEvent:
        return _progress_in(event.event)
    return event if type(event) is ToolProgress else None


def _join(first: Event, second: Event) -> Event | None:
    """Return one delta that says what two in a row do, if there is such a one."""
    if type(first) is SubagentEvent and type(second) is SubagentEvent:
        both = _join(first.event, second.event)
        return both and attrs.evolve(first, event=both)
    if isinstance(first, TextDelta | ThinkingDelta) and isinstance(second, type(first)):
        fits = first.session_id == second.session_id and len(first.text) < _JOINED_CHARS
        return attrs.evolve(first, text=first.text + second.text) if fits else None
    return None


class Relay(Channel):
    """Stands in for a subagent's reader: what is put here goes to the reader of its parent."""

    def __init__(self, id: str, title: str, parent: Callable[[], "Feed"]) -> None:
        super().__init__()
        self._id = id
        self._title = title
        self._parent = parent

    def put(self, event: Event) -> None:
        feed = self._parent()
        if type(event) is ToolPending:
            return feed.announce(attrs.evolve(event, session_id=feed.session_id))
        if type(event) is Notice:
            feed.notices.append(f"{self._title}: {event.text}")
        if not (feed.reader.full and type(event) is ToolProgress):
            id, title = self._id, self._title
            feed.reader.put(
                SubagentEvent(session_id=feed.session_id, subagent=id, title=title, event=event)
            )
        self.full = feed.reader.full
        return None

    async def room(self) -> None:
        await self._parent().reader.room()
        self.full = False


class Feed:
    """Where a run's events go. Observers get theirs in a task of their own."""

    _ctx: Context

    def __init__(self, observers: Sequence[Hook], reader: Channel | None = None) -> None:
        self.reader = reader or Channel()
        self._announced: set[str] = set()
        self.notices: list[str] = []
        self._observers = list(observers)
        self._observed = Channel()
        self._observing: asyncio.Task[None] | None = None

    def observe(self, ctx: Context) -> None:
        """Call the observers, from now on with this context."""
        self._ctx = ctx
        if self._observers and not self._observing:
            self._observing = asyncio.create_task(self._observe())

    @asynccontextmanager
    async def observing(self, ctx: Context) -> AsyncIterator[None]:
        """Observe and then close, for work that is no turn."""
        self.observe(ctx)
        try:
            yield
        finally:
            await self.close(ctx.session.id, None, ctx.limits.hook_timeout)

    def emit(self, event: Event) -> None:
        if type(event) is Notice:
            self.notices.append(event.text)
        self.reader.put(event)
        if self._observers:
            self._observed.put(event)

    def announce(self, event: ToolPending) -> None:
        """Tell of a waiting call, once. The observers hear of a subagent's in its own run."""
        if event.call_id not in self._announced:
            self._announced.add(event.call_id)
            is_own = event.subagent == self._ctx.session._log.owner_key
            (self.emit if is_own else self.reader.put)(event)

    @property
    def session_id(self) -> str:
        return self._ctx.session.id

    @property
    def full(self) -> bool:
        return self.reader.full or self._observed.full

    async def room(self) -> None:
        """Wait until nobody lags."""
        await self.reader.room()
        await self._observed.room()

    async def close(self, session_id: str, last: Event | None, seconds: float) -> None:
        """Send any last event. The reader gets it once the observers are done, or out of time."""
        if last:
            self._observed.put(last)
        self._observed.close()
        try:
            if self._observing:
                await asyncio.wait_for(self._observing, seconds)
        except TimeoutError:
            text = f"qi_event hooks missed events: they were {seconds:g} s behind the turn."
            self.emit(Notice(session_id=session_id, text=text))
        finally:
            if last:
                self.reader.put(last)
            self.reader.close()

    async def _observe(self) -> None:
        failed: set[Hook] = set()
        while event := await self._observed.get():
            for hook in self._observers:
                try:
                    await hook(event=event, ctx=self._ctx)
                except QiError as error:
                    if hook not in failed:  # once a turn, or the notice would feed itself
                        failed.add(hook)
                        self._ctx.notify(str(error))
