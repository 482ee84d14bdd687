"""A store wrapper that cannot change a session or block a run."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import NoReturn

from qi_core import Page, SessionStore
from qi_core.errors import StoreError
from qi_core.stores import Listing, Query, Snapshot


class ReadOnlyStore:
    """A `SessionStore` that forwards reads to another store, and refuses writes."""

    def __init__(self, store: SessionStore) -> None:
        self._store = store

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        return await self._store.read(id, after=after)

    async def list(self, query: Query) -> Page[Listing]:
        return await self._store.list(query)

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        return await self._store.get_blob(id, digest)

    def lease(self, id: str) -> AbstractAsyncContextManager[None]:
        """Pretend to take the lease, since a real one could make a run find its session busy.

        `Sessions.subagents` tries the lease to see which subagents are running, so through this
        store running subagents look interrupted.
        """
        return nullcontext()

    async def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise StoreError("The dashboard only reads.")

    create = append = update = delete = put_blob = _refuse
