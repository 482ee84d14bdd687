"""Carrying a run's events to its reader and its observers, in bounded memory."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

import attrs

from qi_core._context import Context
from qi_core._hooks import Hook
from qi_core.errors import QiError
from qi_core.events import Event, Notice, SubagentEvent, ToolPending, ToolProgress

_BACKLOG = 1024
"""Past this many unread events, the run waits for whoever lags."""


class Channel:
    """A queue of events. Putting never blocks; a producer that can wait does so with `room`."""

    def __init__(self) -> None:
        self.full = False
        self._events: deque[Event] = deque()
        self._closed = False
        self._bounded = True
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    def put(self, event: Event) -> None:
        waiting = len(self._events)
        if not self._closed and (waiting < _BACKLOG or type(event) is not ToolProgress):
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
        return self._events.popleft()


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
            tag = {"session_id": feed.session_id, "subagent": self._id, "title": self._title}
            feed.reader.put(SubagentEvent(event=event, **tag))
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
            is_own = event.subagent == self._ctx.session._log.key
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
