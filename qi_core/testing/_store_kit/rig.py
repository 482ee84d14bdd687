"""What every check works with. There is no `assert` here, since `python -O` would remove it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from qi_core._store import Query, SessionStore
from qi_core._util.json import Json
from qi_core.errors import SessionBusy

Factory = Callable[[], SessionStore]


class Rig(AsyncExitStack):
    """The storage under test, and what must be closed after a check."""

    def __init__(self, factory: Factory, lease_seconds: float) -> None:
        super().__init__()
        self.factory = factory
        self.lease_seconds = lease_seconds
        self.store = self.another()

    def another(self) -> SessionStore:
        """Return one more store on the same storage."""
        store = self.factory()
        if hasattr(store, "aclose"):
            self.push_async_callback(store.aclose)
        return store

    async def create(self, id: str, *entries: Json, **more: Any) -> None:
        await self.store.create(header(id, **more), entries, summary={})
        await self.tick()

    async def tick(self) -> None:
        """Let even a coarse clock move on."""
        await asyncio.sleep(0.015)

    async def entries(self, id: str) -> list[Json]:
        """Read through a new store, which can have nothing in a cache."""
        return list((await self.another().read(id)).entries)

    async def listed(self, **filters: Any) -> list[str]:
        return [listing.id for listing in (await self.store.list(Query(**filters))).items]


def header(id: str, **more: Any) -> Json:
    return {"type": "session", "version": 2, "id": id, "title": "", **more}


def entry(number: int, text: str = "hello") -> Json:
    parent = f"e{number - 1}" if number else None
    return {"type": "message", "id": f"e{number}", "parentId": parent, "content": text}


async def is_leased(store: SessionStore, id: str) -> bool:
    try:
        async with asyncio.timeout(10), store.lease(id):
            return False
    except SessionBusy:
        return True
    except TimeoutError:
        raise AssertionError("A lease that is held must be refused at once.") from None


def require(rule: str, found: object, expected: object = True) -> None:
    if found != expected:
        raise AssertionError(f"{rule}.\n  expected: {expected!r:.400}\n  found:    {found!r:.400}")


async def refused(rule: str, error: type[Exception], operation: Awaitable[object]) -> None:
    try:
        await operation
    except error:
        return
    raise AssertionError(f"{rule}: expected {error.__name__}, but nothing was raised.")
