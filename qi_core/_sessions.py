"""Making, finding and copying the sessions of one store."""

import asyncio
import os
import re
from contextlib import suppress

from qi_core import _entries
from qi_core._entries import OURS, ours
from qi_core._json import as_text, clean
from qi_core._log import Log, storing
from qi_core._session import Session
from qi_core._store import Page, Query, SessionStore, check_id
from qi_core.errors import AmbiguousSession, SessionNotFound
from qi_core.stores._jsonl import store_for_file


class Sessions:
    """The sessions of one store. `cwd` is the project of new sessions that name none.

    Only `resolve` and `open_file` guess or touch a path. The rest take exact ids, and are safe
    to call with an id from a web request.
    """

    def __init__(self, store: SessionStore, *, cwd: str | os.PathLike[str] | None = None) -> None:
        self._store = store
        self._cwd = _project(cwd)

    async def new(
        self, *, id: str | None = None, title: str = "", cwd: str | os.PathLike[str] | None = None
    ) -> Session:
        """Create a session in the store, at once. Raises `SessionExists` if the id is taken."""
        session = self.reserve(id=id, cwd=cwd)
        await self.rename(session, title)
        return session

    def reserve(
        self, *, id: str | None = None, cwd: str | os.PathLike[str] | None = None
    ) -> Session:
        """Return a session that reaches the store at the model's first output, or when named."""
        id = _entries.new_id() if id is None else check_id(id)
        header = _entries.header(id, cwd=_project(cwd) or self._cwd)
        return Session(Log(self._store, header, stored=False))

    async def open(self, id: str) -> Session:
        """Read the session with exactly this id, or raise `SessionNotFound`."""
        return Session(await Log.open(self._store, check_id(id)))

    async def open_file(self, path: str | os.PathLike[str]) -> Session:
        """Read a session file, wherever it is and whatever its name. Runs append to that file."""
        store, id = await asyncio.to_thread(store_for_file, path)
        return Session(await Log.open(store, id))

    async def resolve(self, prefix: str) -> Session:
        """Open the session that a person means by an id, or by the start of an id or file name.

        An exact id wins. Raises `AmbiguousSession` if several others match.
        """
        with suppress(SessionNotFound):
            return await self.open(prefix)
        start = re.sub(r"^\d{8}T\d{6}_(?=.)|\.jsonl$", "", prefix)
        page = await storing(self._store.list(Query(prefix=start, limit=10)))
        ids = [listing.id for listing in page.items]
        if not ids:
            raise SessionNotFound(f"No session's id starts with {prefix!r}. Check the id.")
        if len(ids) > 1 and start not in ids:
            matches = ", ".join(ids) + (", ..." if page.cursor else "")
            raise AmbiguousSession(f"{prefix!r} matches {matches}. Give more of the id.")
        return await self.open(start if start in ids else ids[0])

    async def latest(self, *, cwd: str | os.PathLike[str] | None = None) -> Session | None:
        """Open the session that was last added to, in one project or in any."""
        page = await self.list(cwd=cwd, limit=1)
        return await self.open(page.items[0].id) if page.items else None

    async def list(
        self,
        *,
        cwd: str | os.PathLike[str] | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page:
        """Return a page of sessions, newest first, of one project or of all."""
        return await storing(self._store.list(Query(cwd=_project(cwd), limit=limit, cursor=cursor)))

    async def rename(self, session: Session | str, title: str) -> None:
        """Set the title, also while the session runs elsewhere. A reserved session is stored."""
        if isinstance(session, str):
            await storing(self._store.update(check_id(session), {"title": clean(title)}))
        else:
            await session._log.update({"title": title})
            await session._log.save()

    async def fork(
        self,
        session: Session | str,
        *,
        at: str | None = None,
        id: str | None = None,
        title: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> Session:
        """Copy one branch, up to `at` or the current entry, into a new session in this store.

        The entries keep their ids, and their blobs come along. The source may be in another
        store, and does not change.
        """
        source = await self.open(session) if isinstance(session, str) else session
        entries = [_entries.linked_data(entry) for entry in source.branch(at)]
        log = self.reserve(id=id, cwd=cwd or source.cwd)._log
        log.header = {
            **{key: value for key, value in source._log.header.items() if key != "trashed_at"},
            **log.header,
            "title": clean(f"{source.label} @fork".strip() if title is None else title),
            "parentSession": clean(str(source.file or source.id)),
            OURS: {**ours(log.header), "forked_from": source.id},
        }
        for entry in entries:
            digests = ours(entry).get("blobs")
            for digest in digests if isinstance(digests, list) else ():
                blob = await storing(source._log.store.get_blob(source.id, as_text(digest)))
                if blob is not None:
                    await storing(self._store.put_blob(log.id, blob))
        log.extend(entries)
        await log.save()
        return Session(log)


def _project(cwd: str | os.PathLike[str] | None) -> str | None:
    return None if cwd is None else clean(os.path.realpath(os.path.expanduser(cwd)))
