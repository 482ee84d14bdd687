"""One plugin object in several runtimes at once."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager


class Sharing:
    """Counts a plugin's open runtimes, so that one which closes takes nothing from the others.

    `begin` is called when the first opens, and `end` is awaited when the last closes.
    """

    def __init__(
        self, *, end: Callable[[], Awaitable[None]], begin: Callable[[], None] = lambda: None
    ) -> None:
        self._begin = begin
        self._end = end
        self._open = 0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """What `qi_lifespan` returns."""
        if not self._open:
            self._begin()
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                await self._end()
