"""One plugin object in several runtimes at once."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager


class Sharing:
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
