"""How others reach a session while it is busy."""

import asyncio
import random
from contextlib import suppress

from qi_core import _entries
from qi_core._json import Json, dumps, loads
from qi_core._log import Log, peek, storing
from qi_core.errors import Conflict, SessionExists, StoreError

_KEY = "inbox"
_TRIES = 200


class Inbox:
    """A small session that another owns. It has many writers, and no lease.

    Until it is made, the other methods raise SessionNotFound.
    """

    def __init__(self, owner: Log) -> None:
        self.id = _entries.owned_id(owner.id, _KEY)
        self._owner = owner
        self._store = owner.store

    async def make(self) -> None:
        header = _entries.owned_header(self._owner.header, _KEY, "")
        with suppress(SessionExists):
            await storing(self._store.create(header, [], summary={}))

    async def read(self, after: int = 0) -> list[Json]:
        return [*(await storing(self._store.read(self.id, after=after))).entries]

    async def post(self, draft: Json) -> str:
        """Add a letter, and return its id. Unlike on a transcript, a conflict is tried again."""
        id = _entries.new_id()
        entries = [loads(dumps({**draft, "ts": _entries.now(), "id": id}))]
        for _ in range(_TRIES):
            count = (await peek(self._store, self.id)).revision
            try:
                await storing(self._store.append(self.id, entries, expect=count, summary={}))
                return id
            except Conflict:
                await asyncio.sleep(random.uniform(0, 0.02))
        raise StoreError(f"The inbox of session {self._owner.id} has too many writers. Try again.")
