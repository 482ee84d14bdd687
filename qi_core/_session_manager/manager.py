"""Managing the sessions of one store."""

import asyncio
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import attrs

from qi_core._session import entry_format
from qi_core._session.entry_format import QI_KEY, check_id, qi_fields
from qi_core._session.log import Log, call_store, hold_lease, read_header
from qi_core._session.session import Session, id_in_store
from qi_core._session.tree import Entry, linked_data
from qi_core._session_manager import bundle as _bundle
from qi_core._session_manager import owning
from qi_core._session_manager.children import list_subagents
from qi_core._session_manager.info import SessionInfo, describe
from qi_core._session_manager.search import SearchMatch, search
from qi_core._store import Page, Query, SessionStore
from qi_core._util import MB
from qi_core._util.text_and_json import Json, valid_unicode
from qi_core.agents import Subagent
from qi_core.errors import (
    AmbiguousSession,
    ConfigError,
    InvalidInput,
    SessionBusy,
    SessionExists,
    SessionNotFound,
)
from qi_core.stores._jsonl import store_for_file

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int | None], None]

_PLACE = ("trashed_at", "owner")
"""The keys of a header that hide a session, which a new one made from it must not inherit."""


class Sessions:
    """The sessions of one store. `cwd` is the project of new sessions that name none.

    A method that takes a session takes a `Session` or an exact id. Those that only read it take
    a `Session` of any store, and see what others have added since it was opened, except `fork`.
    Only `resolve`, `open_file` and `import_file` guess or touch a path, so the rest are safe to
    call with an id from a web request. `progress` hears how many sessions are done, and of how
    many if that is known.
    """

    def __init__(self, store: SessionStore, *, cwd: StrPath | None = None) -> None:
        self._store = _check_store(store, "Sessions()")
        self._cwd = _project(cwd)

    @property
    def store(self) -> SessionStore:
        """The store that was given."""
        return self._store

    async def new(
        self, *, id: str | None = None, title: str = "", cwd: StrPath | None = None
    ) -> Session:
        """Create a session in the store, at once. Raises `SessionExists` if the id is taken."""
        session = self.reserve(id=id, cwd=cwd)
        try:
            await self.rename(session, title)
        except SessionExists:
            raise _bundle.taken((await read_header(self._store, session.id)).header) from None
        return session

    def reserve(self, *, id: str | None = None, cwd: StrPath | None = None) -> Session:
        """Return a session that reaches the store with its first prompt, or when named."""
        id = entry_format.new_id() if id is None else check_id(id)
        header = entry_format.header(id, cwd=_project(cwd) or self._cwd)
        return Session(Log(self._store, header, stored=False))

    async def open(self, id: str) -> Session:
        """Read the session with exactly this id. Raises `SessionNotFound`, also for the trash."""
        log = await self._log(id)
        await owning.check_not_trashed(log)
        return Session(log)

    async def open_file(self, path: StrPath) -> Session:
        """Read a session file, wherever it is and whatever its name. Runs append to that file."""
        store, id = await asyncio.to_thread(store_for_file, path)
        log = await Log.open(store, id)
        log.opened_by_path = True
        return Session(log)

    async def resolve(self, prefix: str, *, trashed: bool = False) -> Session:
        """Open the session that a person means by an id, the start of an id, or its file's name.

        An exact id wins. Raises `AmbiguousSession` if several others match. With `trashed`, the
        trash is looked in too; a session from there can be read and restored, but not run.
        """
        start = re.sub(r"^\d{8}T\d{6}_(?=.)|\.jsonl$", "", check_id(prefix))
        for id in dict.fromkeys([prefix, start]):
            with suppress(SessionNotFound):
                log = await self._log(id)
                break
        else:
            log = await self._log(await self._complete(start, trashed))
        if not trashed:
            await owning.check_not_trashed(log)
        return Session(log)

    async def _complete(self, prefix: str, trashed: bool) -> str:
        # Even if it is not wanted, a match in the trash makes for a better error than none.
        for where in [None] if trashed else [False, True]:
            page = await call_store(self._store.list(Query(prefix=prefix, trashed=where, limit=10)))
            if len(page.items) == 1:
                return page.items[0].id
            if page.items and where is not True:
                matches = ", ".join(it.id for it in page.items) + (", ..." if page.cursor else "")
                raise AmbiguousSession(f"{prefix!r} matches {matches}. Give more of the id.")
        raise SessionNotFound(f"No session's id starts with {prefix!r}. Check the id.")

    async def latest(self, *, cwd: StrPath | None = None) -> Session | None:
        """Open the session that was last added to, in one project or in any; or return None."""
        page = await self.list(cwd=cwd, limit=1)
        return await self.open(page.items[0].id) if page.items else None

    async def list(
        self,
        *,
        cwd: StrPath | None = None,
        trashed: bool = False,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[SessionInfo]:
        """Return a page of one project's sessions or of all, the one last added to first.

        `trashed` lists the trash instead, and `cursor` is that of the page before. The sessions of
        subagents are never among them.
        """
        query = Query(cwd=_project(cwd), trashed=trashed, limit=limit, cursor=cursor)
        page = await call_store(self._store.list(query))
        items = [describe(listing.header, listing.summary) for listing in page.items]
        return Page(items=items, cursor=page.cursor, skipped=page.skipped)

    async def search(
        self,
        text: str,
        *,
        cwd: StrPath | None = None,
        limit: int = 20,
        cursor: str | None = None,
        progress: Progress | None = None,
    ) -> Page[SearchMatch]:
        """Find the sessions in which the user or the model said this text, in any case.

        The text is taken as it is: no character in it is special. The order is that of `list`.
        """
        query = Query(cwd=_project(cwd), limit=limit, cursor=cursor)
        return await search(self._store, text, query, progress)

    async def info(self, session: Session | str) -> SessionInfo:
        """Describe a session, which may be in the trash."""
        await (log := await self._log(session)).compute_totals()
        return describe(log.header, log.summary())

    async def subagents(self, session: Session | str) -> Sequence[Subagent]:
        """Describe the subagents of a session's current branch, oldest first, from any process."""
        return await list_subagents(await self._log(session))

    async def rename(self, session: Session | str, title: str) -> None:
        """Set the title, also while the session runs elsewhere. A reserved session is stored."""
        await self._update(session, {"title": _text(title, "title")})

    async def tag(self, session: Session | str, tags: Iterable[str]) -> None:
        """Replace the tags, also while the session runs elsewhere. A reserved session is stored."""
        given = (_text(it, "tag") for it in ([tags] if isinstance(tags, str) else tags))
        await self._update(session, {"tags": [*dict.fromkeys(given)] or None})

    async def fork(
        self,
        session: Session | str,
        *,
        at: str | None = None,
        id: str | None = None,
        title: str | None = None,
        cwd: StrPath | None = None,
    ) -> Session:
        """Copy one branch, up to `at` or the current entry, into a new session in this store.

        The entries keep their ids, and their blobs and subagents come along. The source does not
        change. The default title is the source's label and "@fork".
        """
        source = session if isinstance(session, Session) else Session(await self._log(session))
        branch = await asyncio.to_thread(source.branch, at)
        title = await _title_after(source, "@fork") if title is None else title
        return await self._derive(source, branch, id, title, cwd)

    async def clone(
        self,
        session: Session | str,
        *,
        id: str | None = None,
        title: str | None = None,
        cwd: StrPath | None = None,
    ) -> Session:
        """Do as `fork` does, but with every branch. The default title ends in "(copy)"."""
        source = Session(await self._log(session))
        title = await _title_after(source, "(copy)") if title is None else title
        return await self._derive(source, source.entries, id, title, cwd)

    async def _derive(
        self,
        source: Session,
        entries: Sequence[Entry],
        id: str | None,
        title: str,
        cwd: StrPath | None,
    ) -> Session:
        fresh = self.reserve(id=id, cwd=cwd or source.cwd)._log.header
        header = {
            **_unplaced(source._log.header),
            **fresh,
            "title": _text(title, "title"),
            "parentSession": valid_unicode(str(source.file or source.id)),
            QI_KEY: {**qi_fields(fresh), "forked_from": source.id},
        }
        data = await asyncio.to_thread(lambda: [*map(linked_data, entries)])
        bundle = await _bundle.pack_entries(source._log, header, data)
        owned = await _bundle.pack_subagents(source._log, data, header["id"])
        return await self._add(attrs.evolve(bundle, owned=owned))

    async def _add(self, bundle: _bundle.Bundle) -> Session:
        await _bundle.unpack(bundle, self._store, extend=False)
        return await self.open(bundle.header["id"])

    async def copy(self, session: Session | str, *, to: SessionStore) -> None:
        """Put a session in another store under the same id, with its blobs and all that it owns.

        An earlier copy there gets the entries that it lacks, and keeps its own header. Any other
        session with that id is left as it is, and `SessionExists` raised.
        """
        _check_store(to, "to=")
        await _bundle.unpack(await _bundle.pack(await self._log(session)), to, extend=True)

    async def export(
        self, session: Session | str, *, format: Literal["md", "html", "json", "jsonl"] = "md"
    ) -> str:
        """Return a session as a document.

        `md` and `html` are for people, and hold the current branch and nothing else. `json` and
        `jsonl` hold all that `copy` would carry, and `import_file` reads them back.
        """
        from qi_core._session_manager.exporting import export

        return await export(await self._log(session), format)

    async def import_file(
        self,
        path: StrPath,
        *,
        id: str | None = None,
        cwd: StrPath | None = None,
        max_bytes: int = 1000 * MB,
    ) -> Session:
        """Add the session in a `json` or `jsonl` export, or in a file of qi, pi or q-code.

        It keeps its own id and project, unless others are given. Raises `SessionExists` if the
        id is taken. The `damage` of the result names the lines that could not be read.
        """
        from qi_core._session_manager.importing import read

        bundle, damage = await asyncio.to_thread(read, Path(os.path.expanduser(path)), max_bytes)
        header = _unplaced(bundle.header)
        if cwd is not None:
            header["cwd"] = _project(cwd)
        bundle = attrs.evolve(bundle, header=header)
        session = await self._add(bundle if id is None else _bundle.with_id(bundle, check_id(id)))
        session._log.damage = damage
        return session

    async def trash(self, session: Session | str) -> None:
        """Hide a session and all that it owns until it is restored or purged.

        Raises `SessionBusy` during its turn, or while a subagent of its is running.
        """
        async with hold_lease(self._store, id := id_in_store(session, self._store)):
            await owning.check_none_runs(self._store, id)
            await self._update(
                session, {"trashed_at": entry_format.now()}, only_if={"trashed_at": None}
            )

    async def restore(self, session: Session | str) -> None:
        """Take a session out of the trash, if it is there."""
        id = id_in_store(session, self._store)
        if (await read_header(self._store, id)).header.get("trashed_at"):
            async with hold_lease(
                self._store, id
            ):  # or a purge that has just checked could take it
                await self._update(session, {"trashed_at": None})

    async def delete(self, session: Session | str) -> None:
        """Remove a session for good, with all that it owns. Raises `SessionBusy` in its turn."""
        id = id_in_store(session, self._store)
        async with hold_lease(self._store, id):
            if isinstance(session, Session):
                session._log.adopt_header((await read_header(self._store, id)).header)
            await owning.delete(self._store, id)

    async def purge(
        self,
        *,
        older_than: timedelta = timedelta(days=30),
        cwd: StrPath | None = None,
        only: Collection[str] | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Sequence[SessionInfo]:
        """Delete the sessions that have been in the trash this long, and return them.

        `dry_run` deletes nothing. To delete no more than it showed, pass those ids as `only`.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta():
            raise InvalidInput("Give older_than as a timedelta of zero or more.")
        only = [only] if isinstance(only, str) else only

        def is_due(info: SessionInfo) -> bool:
            return info.trashed_at is not None and datetime.now(UTC) - info.trashed_at >= older_than

        listings = _bundle.listings(self._store, Query(cwd=_project(cwd), trashed=True))
        found = [describe(it.header, it.summary) async for it in listings]
        due = [info for info in found if is_due(info) and (only is None or info.id in only)]
        if dry_run:
            return due
        purged = []
        for done, info in enumerate(due, 1):
            with suppress(SessionBusy, SessionNotFound):  # another is restoring or deleting it
                async with hold_lease(self._store, info.id):
                    if is_due(describe((await read_header(self._store, info.id)).header, {})):
                        await owning.delete(self._store, info.id)
                        purged.append(info)
            if progress:
                progress(done, len(due))
        return purged

    async def _log(self, session: Session | str) -> Log:
        if isinstance(session, Session):
            return await session._log.latest()
        return await Log.open(self._store, check_id(session))

    async def _update(
        self, session: Session | str, changes: Json, *, only_if: Json | None = None
    ) -> None:
        id = id_in_store(session, self._store)
        if isinstance(session, Session):
            await session._log.update(changes, only_if=only_if)
            await session._log.save()
        else:
            await call_store(self._store.update(id, changes, only_if=only_if))


def _check_store(store: SessionStore, where: str) -> SessionStore:
    if not hasattr(store, "lease"):
        raise ConfigError(
            f"{where} takes a store, not {type(store).__name__}. "
            "For a folder or a URL, use qi_core.stores.open_store()."
        )
    return store


def _text(given: object, what: str) -> str:
    if not isinstance(given, str):
        raise InvalidInput(f"The {what} is a {type(given).__name__}. Give it as a string.")
    return valid_unicode(given)


async def _title_after(source: Session, mark: str) -> str:
    if not source.named:  # its label is then its first prompt
        await source._log.compute_totals()
    return f"{source.label} {mark}".strip()


def _unplaced(header: Json) -> Json:
    kept = {key: value for key, value in header.items() if key not in _PLACE}
    if "key" in qi_fields(kept):
        kept[QI_KEY] = {key: value for key, value in qi_fields(kept).items() if key != "key"}
    return kept


def _project(cwd: StrPath | None) -> str | None:
    return None if cwd is None else valid_unicode(os.path.realpath(os.path.expanduser(cwd)))
