"""Carries a run's events to its reader and to the `qi_event` hooks, in bounded memory."""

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
    ToolCallDelta,
    ToolPending,
    ToolProgress,
)

_MAX_BACKLOG = 1024
"""With this many unread events, the run waits for the slow reader or observer."""
_MAX_PROGRESS_CHARS = 1_000_000
"""Past this much unread progress, or past the backlog, more is dropped. A tool never waits."""
_MAX_JOINED_CHARS = 4096

_Delta = TextDelta | ThinkingDelta | ToolCallDelta


class EventQueue:
    """A queue of events. `put` never blocks, and a producer that can wait calls `wait_for_room`."""

    def __init__(self) -> None:
        self.is_full = False
        self._events: deque[Event] = deque()
        self._progress_chars = 0
        self._closed = False
        self._bounded = True
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    @property
    def is_read(self) -> bool:
        """Whether anyone can still get an event that is put here."""
        return not self._closed

    def put(self, event: Event) -> None:
        if self._closed:
            return
        backlog = len(self._events)
        if type(event) is not TextDelta and (progress := _progress_in(event)):
            if backlog >= _MAX_BACKLOG or self._progress_chars >= _MAX_PROGRESS_CHARS:
                return
            self._progress_chars += len(progress.text)
        # If nothing holds the model back, an event for each token would far outweigh the text.
        if (
            backlog >= _MAX_BACKLOG
            and not self._bounded
            and (joined := _join(self._events[-1], event))
        ):
            self._events[-1] = joined
            return
        self._events.append(event)
        self.is_full = self._bounded and backlog + 1 >= _MAX_BACKLOG
        if not backlog:
            self._filled.set()

    def lift_limit(self) -> None:
        """Stop holding the producer back, because the reader may never come."""
        self._bounded = self.is_full = False
        self._emptied.set()

    def close(self) -> None:
        self._closed = True
        self._filled.set()
        self.lift_limit()

    async def wait_for_room(self) -> None:
        while self.is_full:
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
            self.is_full = False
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
    """Return one delta with the text of two deltas, or None if they cannot be joined."""
    if type(first) is SubagentEvent and type(second) is SubagentEvent:
        joined = _join(first.event, second.event)
        return joined and attrs.evolve(first, event=joined)
    if isinstance(first, _Delta) and isinstance(second, type(first)):
        fits = first.session_id == second.session_id and len(first.text) < _MAX_JOINED_CHARS
        fits &= getattr(first, "call_id", None) == getattr(second, "call_id", None)
        return attrs.evolve(first, text=first.text + second.text) if fits else None
    return None


class SubagentRelay(EventQueue):
    """The reader of a subagent's events, which passes them on to the reader of the parent's."""

    def __init__(self, id: str, title: str, parent: Callable[[], "EventBus"]) -> None:
        super().__init__()
        self._id = id
        self._title = title
        self._parent_bus = parent

    @property
    def is_read(self) -> bool:
        return self._parent_bus().reader.is_read

    def put(self, event: Event) -> None:
        bus = self._parent_bus()
        if type(event) is ToolPending:
            bus.announce(attrs.evolve(event, session_id=bus.session_id))
            return
        if type(event) is Notice:
            bus.notices.append(f"{self._title}: {event.text}")
        if not (bus.reader.is_full and type(event) is ToolProgress):
            id, title = self._id, self._title
            bus.reader.put(
                SubagentEvent(session_id=bus.session_id, subagent=id, title=title, event=event)
            )
        self.is_full = bus.reader.is_full

    async def wait_for_room(self) -> None:
        await self._parent_bus().reader.wait_for_room()
        self.is_full = False


class EventBus:
    """Sends each event of a run to its reader, and in a separate task to the observing hooks."""

    _ctx: Context

    def __init__(
        self, observers: Sequence[Hook[..., None]], reader: EventQueue | None = None
    ) -> None:
        self.reader = reader or EventQueue()
        self._announced: set[tuple[str, bool]] = set()
        self.notices: list[str] = []
        """The text of every `Notice` so far."""
        self._observers = list(observers)
        self._for_observers = EventQueue()
        self._observer_task: asyncio.Task[None] | None = None

    def observe(self, ctx: Context) -> None:
        """Start calling the observers, or carry on calling them with a new context."""
        self._ctx = ctx
        if self._observers and not self._observer_task:
            self._observer_task = asyncio.create_task(self._observe())

    @asynccontextmanager
    async def observing(self, ctx: Context) -> AsyncIterator[None]:
        """Observe during the block and then close. This is for work outside a turn."""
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
            self._for_observers.put(event)

    def announce(self, event: ToolPending) -> None:
        """Emit a waiting call, once. The observers get a subagent's call in the subagent's run."""
        wait = event.call_id, event.external  # a call can wait for approval, and then for a result
        if wait not in self._announced:
            self._announced.add(wait)
            is_own = event.subagent == self._ctx.session._log.owner_key
            if is_own:
                self.emit(event)
            else:
                self.reader.put(event)

    @property
    def session_id(self) -> str:
        return self._ctx.session.id

    @property
    def has_audience(self) -> bool:
        """Whether a reader or an observer would get an event."""
        return bool(self._observers) or self.reader.is_read

    @property
    def is_full(self) -> bool:
        return self.reader.is_full or self._for_observers.is_full

    async def wait_for_room(self) -> None:
        """Wait until the reader and the observers have caught up."""
        await self.reader.wait_for_room()
        await self._for_observers.wait_for_room()

    async def close(self, session_id: str, last_event: Event | None, timeout: float) -> None:
        """Send any last event. The reader gets it once the observers are done, or out of time."""
        if last_event:
            self._for_observers.put(last_event)
        self._for_observers.close()
        try:
            if self._observer_task:
                await asyncio.wait_for(self._observer_task, timeout)
        except TimeoutError:
            text = f"qi_event hooks missed events: they were {timeout:g} s behind the turn."
            self.emit(Notice(session_id=session_id, text=text))
        finally:
            if last_event:
                self.reader.put(last_event)
            self.reader.close()

    async def _observe(self) -> None:
        failed: set[Hook[..., None]] = set()
        while event := await self._for_observers.get():
            for hook in self._observers:
                try:
                    await hook(event=event, ctx=self._ctx)
                except QiError as error:
                    if hook not in failed:  # once a turn, or each notice would cause another
                        failed.add(hook)
                        self._ctx.notify(str(error))
