"""Helpers for work that shares the event loop with the host, or that outlives a single turn."""

import asyncio
import importlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

_TIME_SLICE_SECONDS = 0.005


class Pacer:
    """Keeps a long loop whose awaits may never suspend from blocking other tasks and deadlines."""

    def __init__(self) -> None:
        self._next_yield = time.monotonic() + _TIME_SLICE_SECONDS

    async def yield_if_due(self) -> None:
        """Let other tasks run if the loop has used up its time slice. Call this in every pass."""
        if time.monotonic() > self._next_yield:
            await asyncio.sleep(0)
            self._next_yield = time.monotonic() + _TIME_SLICE_SECONDS


async def preload(*modules: str) -> None:
    """Import heavy modules in a thread, so that a later import statement is instant."""
    for name in modules:
        await asyncio.to_thread(importlib.import_module, name)


class FirstError:
    """The first failure of some background work, which is reported to the user once."""

    def __init__(self) -> None:
        self.text: str | None = None
        self._reported = False

    def record(self, text: str) -> None:
        """Remember a failure, unless there has been an earlier one."""
        self.text = self.text or text

    def notices(self) -> list[str]:
        """Return the failure, if there is one, as a result for the `qi_notices` hook."""
        if not self.text:
            return []
        self._reported = True
        return [self.text]

    def close(self) -> None:
        """Log a failure that came too late for a notice, such as a short program's last write."""
        if self.text and not self._reported:
            self._reported = True
            logging.getLogger("qi_core").warning(self.text)


class SharedLifespan:
    """The lifespan of a plugin object that several runtimes may use at once.

    It counts the open runtimes, so that closing one does not release what the others still need.
    A forked child inherits the open runtimes of its parent, and never closes those.

    Args:
        end: Awaited when the last runtime closes.
        begin: Called when the first runtime opens.
        forget: Called in a forked child, to drop the resources that the parent will release. The
            child then counts from zero. Without `forget`, the child leaves `end` to its parent.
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
        self._open_runtimes = 0
        self._pid = os.getpid()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Return the context manager for the plugin's `qi_lifespan` hook."""
        if self._forget and self._pid != os.getpid():
            self._open_runtimes = 0
            self._pid = os.getpid()
            self._forget()
        if not self._open_runtimes:
            self._begin()
        self._open_runtimes += 1
        try:
            yield
        finally:
            self._open_runtimes -= 1
            if not self._open_runtimes:
                await self._end()
