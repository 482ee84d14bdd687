"""What the host tells a run while it goes on: an abort, steering and follow-ups.

A queued message is stored as soon as the plugins have passed it, so that a kill does not lose it.
A later entry says that it was sent or handed back. A run takes up the messages that have neither.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import attrs

from qi_core import _entries
from qi_core._hookspecs import Stop
from qi_core._json import Json
from qi_core._messages import Prompt
from qi_core._runtime import _prompting
from qi_core._runtime._prompting import Accepted, Screened
from qi_core._runtime._window import Window
from qi_core._tally import unqueued_by
from qi_core._tasks import uninterrupted
from qi_core.errors import InvalidInput, StoreError


@attrs.define(eq=False)
class Queued:
    """A message that is not yet part of the conversation."""

    prompt: Prompt
    steers: bool
    """Whether it is for the next request, or else for the next turn."""
    letter: str | None = None
    """Its id in the inbox, if it came from another process."""
    recovered: bool = False
    """Whether an earlier run queued it, and was killed."""
    screened: Screened | Stop | Exception | None = None
    """What came of showing it to the plugins, once that is done."""
    id: str = attrs.Factory(_entries.new_id)
    """The id of its `qi_core.queued` entry, if it gets one."""

    @property
    def text(self) -> str:
        return self.prompt.text


@attrs.frozen
class Errand:
    """A turn that another process has asked for. Whoever runs it holds the session already."""

    job: str
    steering: Callable[[], Awaitable[Sequence[Queued]]]
    """Returns the messages that have come since it was last called."""


class Controls:
    """The abort and the queue of messages of one run."""

    def __init__(self, errand: Errand | None = None) -> None:
        self._errand = errand
        self.aborted = False
        self.closed = False
        self.queue: list[Queued] = []
        self.on_add: Callable[[], None] = lambda: None
        self._claimed: Queued | None = None
        self._window: Window | None = None
        self._withdrawn: list[Queued] = []
        self._screening = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    async def attach(self, window: Window) -> None:
        """Serve a turn. The run's first turn takes up what a killed run has left queued."""
        is_first, self._window = self._window is None, window
        log = window.ctx.session._log
        if not (is_first and (left := log.tally.in_force.queued)):
            return
        for entry in log.tree.branch(log.current):
            # A fork, or a move back in the tree, must not send a message for a second time.
            if entry.id not in left or entry.get("session") != log.id:
                continue
            if not any(entry.id in unqueued_by(data) for data in log.tree.after(entry.id)):
                prompt, screened = await _prompting.read_queued(log, entry._data)
                steers = entry.get("steers") is True
                self.queue.append(
                    Queued(prompt, steers, recovered=True, screened=screened, id=entry.id)
                )

    def check_abort(self) -> None:
        """A tool or a hook can swallow the cancellation, so the turn asks before it acts."""
        if self.aborted:
            raise asyncio.CancelledError

    def add(self, message: Queued) -> None:
        if self.aborted or self.closed:
            raise InvalidInput("This run is over. Send the message as the prompt of another.")
        self.queue.append(message)
        self._save_soon()
        self.on_add()

    async def collect(self) -> None:
        """Queue what other processes have sent."""
        if self._errand:
            self.queue += await self._errand.steering()

    def steering(self) -> Queued | None:
        self._claimed = next((message for message in self.queue if message.steers), None)
        return self._claimed

    def withdraw(self) -> list[Prompt]:
        """Take the messages out, but for one that the turn has begun to store."""
        sending = None if self.closed else self._claimed
        taken = [message for message in self._own() if message is not sending]
        self.queue[:] = [message for message in self.queue if message not in taken]
        self._withdrawn += taken
        self._save_soon()
        return [message.prompt for message in taken]

    def unsent(self) -> tuple[str, ...]:
        return tuple(message.text for message in self._own())

    def _own(self) -> list[Queued]:
        """Return the messages that can be handed back. A recovered one waits for the next run."""
        return [message for message in self.queue if not message.recovered]

    async def accept(self, message: Queued) -> Accepted | None:
        """Return a message as the plugins leave it, or None if one of them refuses it."""
        assert self._window
        async with self._screening:
            if message.screened is None:
                message.screened = await _prompting.screen(self._window, message.prompt)
        if isinstance(message.screened, Exception):
            raise message.screened
        if isinstance(message.screened, Stop):
            self._window.ctx.notify(message.screened.reason)
            return None
        return await _prompting.accept(self._window, message.screened)

    def marks(self, message: Queued) -> Json:
        """Return what ties a message's entry to its place in the queue or in the inbox."""
        if message.letter:
            return {"steer": message.letter}
        return {"unqueues": [message.id]} if self._is_stored(message) else {}

    @contextmanager
    def storing(self, message: Queued) -> Iterator[None]:
        """Take a message out for the block that appends it: it is stored or unsent, never both."""
        self.check_abort()
        if (place := self.queue.index(message) if message in self.queue else None) is not None:
            del self.queue[place]
        try:
            yield
        except StoreError:
            if place is not None:
                self.queue.insert(place, message)
            raise

    def drop_recovered_follow_ups(self) -> list[str]:
        """Give up the follow-ups of a killed run, and return their texts."""
        dropped = [message for message in self.queue if message.recovered and not message.steers]
        self.queue[:] = [message for message in self.queue if message not in dropped]
        self._withdrawn += dropped
        self._save_soon()
        return [message.text for message in dropped]

    async def finish(self) -> None:
        """Record that the messages which are still queued go back to the host."""
        if self._saver and self._saver.cancel():
            await uninterrupted(asyncio.wait([self._saver]))
        self._withdrawn += self._own()
        await self._record_withdrawn()

    def _is_stored(self, message: Queued) -> bool:
        return self._window is not None and self._window.ctx.session._log.tree.has(message.id)

    def _save_soon(self) -> None:
        has_work = self._withdrawn or self._unsaved()
        if has_work and not self.closed and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save(), name="qi queue")

    def _unsaved(self) -> list[Queued]:
        return [queued for queued in self.queue if queued.screened is None and not queued.letter]

    async def _save(self) -> None:
        """Bring the log up to date with the queue, while the turn is busy with something else."""
        with suppress(StoreError):  # the turn's next append raises it too
            while not self.closed and (self._withdrawn or self._unsaved()):
                async with self._screening:
                    await self._record_withdrawn()
                    if unsaved := self._unsaved():
                        await self._save_one(unsaved[0])

    async def _save_one(self, message: Queued) -> None:
        assert self._window
        log = self._window.ctx.session._log
        try:
            screened = await _prompting.screen(
                self._window, message.prompt, for_later_turn=not message.steers
            )
        except Exception as error:  # the turn raises it when it comes to this message
            message.screened = error
            return
        message.screened = screened
        if isinstance(screened, Screened):
            entry = _prompting.queued_entry(message.prompt, screened)
            await log.append(
                {**entry, "id": message.id, "session": log.id, "steers": message.steers}
            )

    async def _record_withdrawn(self) -> None:
        withdrawn, self._withdrawn = self._withdrawn, []
        if self._window and (ids := [queued.id for queued in withdrawn if self._is_stored(queued)]):
            await self._window.ctx.session._log.append(_entries.unqueued(ids))
