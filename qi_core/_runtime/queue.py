"""What the host tells a run while it goes on: an abort, steering and follow-ups.

A queued message is stored at once, so that a kill does not lose it. A later entry says that it was
sent, or that the host has it back. A run takes up the stored messages that have no such entry.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import attrs

from qi_core._hooks.specs import Stop
from qi_core._messages import Prompt
from qi_core._runtime import prompting
from qi_core._runtime.prompting import Accepted, Screened
from qi_core._runtime.request import Window
from qi_core._session import entry_format
from qi_core._session.usage import unqueued_by
from qi_core._util.aio import uninterrupted
from qi_core._util.json import Json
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
    """Whether an earlier run queued it, and neither sent it nor handed it back."""
    needs_saving: bool = False
    screened: Screened | Stop | Exception | None = None
    """What came of showing it to the plugins, once that is done."""
    id: str = attrs.Factory(entry_format.new_id)
    """The id of its `qi_core.queued` entry, if it gets one."""

    @property
    def text(self) -> str:
        return self.prompt.text


@attrs.frozen
class WorkerLink:
    """A turn that another process has asked for. Whoever runs it holds the session already."""

    job: str
    steering: Callable[[], Awaitable[Mapping[str, str]]]
    """Returns the messages that have come since it was last called, by their ids."""


class Controls:
    """The abort and the queue of messages of one run."""

    def __init__(self, errand: WorkerLink | None = None) -> None:
        self._errand = errand
        self.aborted = False
        self.closed = False
        self.queue: list[Queued] = []
        self.on_add: Callable[[], None] = lambda: None
        self._claimed: Queued | None = None
        self._window: Window | None = None
        self.hands_back_at_end = True
        """Whether the host reads `Result.unsent`, and so has those messages when the run ends."""
        self._screening = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    async def attach(self, window: Window) -> None:
        """Serve a turn. The run's first turn takes up what an earlier run has left queued."""
        is_first, self._window = self._window is None, window
        log = window.ctx.session._log
        if not (is_first and (left := log.totals.settings.queued)):
            return
        for entry in log.tree.branch(log.current):
            # A fork, or a move back in the tree, must not send a message for a second time.
            if entry.id not in left - log.handed_back or entry.get("session") != log.id:
                continue
            if not any(entry.id in unqueued_by(data) for data in log.tree.after(entry.id)):
                prompt, screened = await prompting.read_queued(log, entry._data)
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
        message.needs_saving = True
        self.queue.append(message)
        self._save_soon()
        self.on_add()

    async def collect(self) -> None:
        """Queue what other processes have sent."""
        if self._errand:
            new = await self._errand.steering()
            self.queue += [Queued(Prompt(new[id]), steers=True, letter=id) for id in new]

    def steering(self) -> Queued | None:
        self._claimed = next((message for message in self.queue if message.steers), None)
        return self._claimed

    def withdraw(self) -> list[Prompt]:
        """Take the messages out, but for one that the turn has begun to store."""
        sending = None if self.closed else self._claimed
        taken = [message for message in self._own() if message is not sending]
        self._take_out(taken)
        return [message.prompt for message in taken]

    def unsent(self) -> tuple[str, ...]:
        return tuple(message.text for message in self._own())

    def hand_back(self) -> tuple[str, ...]:
        """Return the unsent messages, which no later run is then to send."""
        self._release(self._own())
        if self.aborted and self._saver:  # an abort need not wait for a hook to read one of them
            self._saver.cancel()
        return self.unsent()

    def _own(self) -> list[Queued]:
        """Return the messages that can be handed back. A recovered one waits for the next run."""
        return [message for message in self.queue if not message.recovered]

    async def accept(self, message: Queued) -> Accepted | None:
        """Return a message as the plugins leave it, or None if one of them refuses it."""
        assert self._window
        async with self._screening:
            message.needs_saving = False
            if message.screened is None:
                message.screened = await prompting.screen(self._window, message.prompt)
        if isinstance(message.screened, Exception):
            raise message.screened
        if isinstance(message.screened, Stop):
            self._window.ctx.notify(message.screened.reason)
            self._release([message])  # or every later run would take it up again
            return None
        return await prompting.accept(self._window, message.screened)

    def marks(self, message: Queued) -> Json:
        """Return what ties a message's entry to its place in the queue or in the inbox."""
        if message.letter:
            return {"steer": message.letter}
        return {"unqueues": [message.id]} if self._is_stored(message.id) else {}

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
        """Give up the follow-ups of an earlier run, and return their texts."""
        dropped = [message for message in self.queue if message.recovered and not message.steers]
        self._take_out(dropped)
        return [message.text for message in dropped]

    async def finish(self) -> None:
        """Store what is still to be stored of the queue, before the session is freed."""
        if self._saver:
            await uninterrupted(asyncio.wait([self._saver]))
        await self._save()

    def _take_out(self, messages: Sequence[Queued]) -> None:
        self.queue[:] = [message for message in self.queue if message not in messages]
        self._release(messages)
        self._save_soon()

    def _release(self, messages: Sequence[Queued]) -> None:
        """Note that messages will not be sent. Once this run is over, the next stores that."""
        for message in messages:
            message.needs_saving = False
        if self._window:
            self._window.ctx.session._log.handed_back.update(message.id for message in messages)

    def _is_stored(self, id: str) -> bool:
        return self._window is not None and self._window.ctx.session._log.tree.has(id)

    def _save_soon(self) -> None:
        if not self.closed and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save(), name="qi queue")

    async def _save(self) -> None:
        """Bring the log up to date with the queue, while the turn is busy with something else."""
        if not (window := self._window):
            return
        log = window.ctx.session._log
        with suppress(StoreError):  # the turn's next append raises it too
            while log.handed_back or any(message.needs_saving for message in self.queue):
                async with self._screening:
                    ids, log.handed_back = log.handed_back, set()
                    if stored := sorted(filter(self._is_stored, ids)):
                        await log.append(entry_format.unqueued(stored))
                    if unsaved := [queued for queued in self.queue if queued.needs_saving]:
                        await self._save_one(window, unsaved[0])

    async def _save_one(self, window: Window, message: Queued) -> None:
        """Store a message, but nothing that a plugin would take out of it."""
        message.needs_saving, prompt, screened = False, message.prompt, None
        may_be_redacted = prompting.may_be_redacted(window, prompt)
        if may_be_redacted and not message.steers:
            return  # the hooks judge it by the state of the session when its turn begins
        if may_be_redacted or prompt.attachments:
            try:
                message.screened = await prompting.screen(window, prompt)
            except Exception as error:  # the turn raises it when it comes to this message
                message.screened = error
            if not isinstance(message.screened, Screened):
                return
            screened = message.screened
        else:
            text = await asyncio.to_thread(window.ctx.mask, prompt.text)
            prompt = attrs.evolve(prompt, text=text)
        log = window.ctx.session._log
        marks = {"id": message.id, "session": log.id, "steers": message.steers}
        await log.append({**prompting.queued_entry(prompt, screened), **marks})
