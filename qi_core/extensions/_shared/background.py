"""Sharing the event loop with the host's other work."""

import asyncio
import importlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

_STRETCH_SECONDS = 0.005


class Pacer:
    """For a long loop that may never wait: `rest` in it lets other tasks, and deadlines, run."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _STRETCH_SECONDS

    async def yield_if_due(self) -> None:
        if time.monotonic() > self._due:
            await asyncio.sleep(0)
            self._due = time.monotonic() + _STRETCH_SECONDS


async def preload(*modules: str) -> None:
    """Import heavy modules in a thread, so that an import statement after this is instant."""
    for name in modules:
        await asyncio.to_thread(importlib.import_module, name)


class FirstError:
    """The first failure of work in the background, which the user is to hear of once."""

    def __init__(self) -> None:
        self.text: str | None = None
        self._told = False

    def record(self, text: str) -> None:
        self.text = self.text or text

    def notices(self) -> list[str]:
        """Return what `qi_notices` does."""
        text = self.text
        self._told = self._told or bool(text)
        return [text] if text else []

    def close(self) -> None:
        """Log it if it came too late for a notice, as with the last write of a short program."""
        if self.text and not self._told:
            self._told = True
            logging.getLogger("qi_core").warning(self.text)


class SharedLifespan:
    """Counts a plugin's open runtimes, so that one which closes takes nothing from the others.

    `begin` is called when the first opens, and `end` is awaited when the last closes.

    A forked child inherits the open runtimes of its parent, and never closes those. If there is a
    `forget`, it is called to drop what the parent will end, and the child counts from zero.
    Otherwise the child leaves `end` to its parent.
    """

    def __init__(
        self,
        *,
        end: Callable[[], Awaitable[None]],
        begin: Callable[[], None] = lambda: None,
        forget: Callable[[], None] | None = None,
    ) -> None:
        self._begin = begin
        self._end = end
        self._forget = forget
        self._open = 0
        self._process = os.getpid()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """What `qi_lifespan` returns."""
        if self._forget and self._process != os.getpid():
            self._open, self._process = 0, os.getpid()
            self._forget()
        if not self._open:
            self._begin()
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                await self._end()
