"""How others reach a session while it is busy."""

import asyncio
import random
from contextlib import suppress

from qi_core._session import entry_format
from qi_core._session.log import Log, call_store, read_header
from qi_core._util.json import Json, dumps, loads
from qi_core.errors import Conflict, SessionExists, StoreError

_KEY = "inbox"
_TRIES = 200


class Inbox:
    """A small session that another owns. It has many writers, and no lease.

    Until it is made, the other methods raise SessionNotFound.
    """

    def __init__(self, owner: Log) -> None:
        self.id = entry_format.owned_id(owner.id, _KEY)
        self._owner = owner
        self._store = owner.store

    async def make(self) -> None:
        header = entry_format.owned_header(self._owner.header, _KEY, "")
        with suppress(SessionExists):
            await call_store(self._store.create(header, [], summary={}))

    async def read(self, after: int = 0) -> list[Json]:
        return [*(await call_store(self._store.read(self.id, after=after))).entries]

    async def post(self, draft: Json) -> str:
        """Add a letter, and return its id. Unlike on a transcript, a conflict is tried again."""
        id = entry_format.new_id()
        entries = [loads(dumps({**draft, "ts": entry_format.now(), "id": id}))]
        for _ in range(_TRIES):
            count = (await read_header(self._store, self.id)).revision
            try:
                await call_store(self._store.append(self.id, entries, expect=count, summary={}))
                return id
            except Conflict:
                await asyncio.sleep(random.uniform(0, 0.02))
        raise StoreError(f"The inbox of session {self._owner.id} has too many writers. Try again.")
