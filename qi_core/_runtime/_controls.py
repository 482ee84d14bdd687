"""What the host tells a run while it goes on."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs

from qi_core._messages import Prompt
from qi_core.errors import InvalidInput, StoreError


@attrs.frozen(eq=False)
class Queued:
    prompt: Prompt
    steers: bool
    """Whether it is for the next request, or else for the next turn."""
    letter: str | None = None
    """Its id in the inbox, if it came from another process."""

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
    """An abort, and the messages that are not yet in the session."""

    def __init__(self, errand: Errand | None = None) -> None:
        self._errand = errand
        self.aborted = False
        self.closed = False
        self.queue: list[Queued] = []
        self.on_add: Callable[[], None] = lambda: None
        self._claimed: Queued | None = None

    def check_abort(self) -> None:
        """A tool or a hook can swallow the cancellation, so the turn asks before it acts."""
        if self.aborted:
            raise asyncio.CancelledError

    def add(self, message: Queued) -> None:
        if self.aborted or self.closed:
            raise InvalidInput("This run is over. Send the message as the prompt of another.")
        self.queue.append(message)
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
        kept = [it for it in self.queue if it is self._claimed and not self.closed]
        taken, self.queue[:] = [it.prompt for it in self.queue if it not in kept], kept
        return taken

    def unsent(self) -> tuple[str, ...]:
        return tuple(message.text for message in self.queue)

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
