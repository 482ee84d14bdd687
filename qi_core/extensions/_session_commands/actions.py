"""What each action of `/sessions` does. Each takes the options that `_grammar` gives it."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import attrs

from qi_core import Page, Session, Sessions
from qi_core.commands import Choice, Invocation, Outcome
from qi_core.errors import InvalidInput, QiError, SessionExists, SessionNotFound, StoreUnavailable
from qi_core.extensions._session_commands import views
from qi_core.extensions._session_commands.grammar import FORMATS
from qi_core.stores import open_store
from qi_core.workspaces import replace_file

_OTHER_SUFFIXES = {"htm": "html", "markdown": "md"}


class Actions:
    def __init__(self, call: Invocation, extensions: Sequence[object]) -> None:
        self._sessions = call.sessions
        self._current = call.session
        self._here = call.workspace.root
        self._progress = call.progress
        self._extensions = extensions

    async def listing(
        self, everywhere: bool, trash: bool, limit: int, cursor: str | None
    ) -> Outcome:
        cwd = self._scope(everywhere)
        page = await self._sessions.list(cwd=cwd, trashed=trash, limit=limit, cursor=cursor)
        current = self._current.id if self._current else None
        table = views.listing(page.items, current=current, projects=everywhere)
        return Outcome(
            table=table if page.items else None,
            text=_footer(page, "No sessions" + " in the trash" * trash, everywhere),
            notices=page.skipped,
            choices=views.choices(page.items),
            data=_paged(page, sessions=[it.to_dict() for it in page.items]),
        )

    async def search(
        self, text: list[str], everywhere: bool, limit: int, cursor: str | None
    ) -> Outcome:
        cwd, sought = self._scope(everywhere), " ".join(text)
        page = await self._sessions.search(
            sought, cwd=cwd, limit=limit, cursor=cursor, progress=self._progress
        )
        return Outcome(
            table=views.matches(page.items) if page.items else None,
            text=_footer(page, "No matches", everywhere),
            notices=page.skipped,
            choices=views.choices([it.session for it in page.items]),
            data=_paged(page, matches=[it.to_dict() for it in page.items]),
        )

    async def info(self, id: str | None) -> Outcome:
        session = await self._to_read(id)
        info = await self._sessions.info(session)
        more = {
            "entries": len(session.entries),
            "branch_points": session.branch_points,
            "file": session.file and str(session.file),
        }
        table = views.details(info, more)
        return Outcome(table=table, notices=session.damage, data={**info.to_dict(), **more})

    async def switch(self, id: str) -> Outcome:
        session = await self._sessions.resolve(id)
        info = await self._sessions.info(session)
        text = f"Opened {_named(session)}. Messages so far: {info.messages:,}."
        return Outcome(text=text, notices=session.damage, session=session, data=info.to_dict())

    async def new(self, name: list[str]) -> Outcome:
        session = await self._sessions.new(title=" ".join(name), cwd=self._here)
        info = await self._sessions.info(session)
        return Outcome(text=f"Started {_named(session)}.", session=session, data=info.to_dict())

    async def rename(self, id: str, name: list[str]) -> Outcome:
        session = await self._to_change(id)
        await self._sessions.rename(session, " ".join(name))
        info = await self._sessions.info(session)
        return Outcome(text=f"Renamed {session.id} to {session.title!r}.", data=info.to_dict())

    async def delete(self, ids: list[str], force: bool) -> Outcome:
        async def delete(id: str) -> Session:
            session = await self._to_change(id)
            if force and session.id != id:
                raise InvalidInput(
                    f"{id!r} is the start of {_named(session)}. "
                    "To delete that for good, give its whole id."
                )
            await (self._sessions.delete if force else self._sessions.trash)(session)
            return session

        done = "Deleted {} for good." if force else "Moved {} to the trash."
        outcome = await self._each(ids, delete, "deleted" if force else "trashed", done)
        if self._current and self._current.id in outcome.data["deleted" if force else "trashed"]:
            return attrs.evolve(outcome, session=self._sessions.reserve(cwd=self._here))
        return outcome

    async def restore(self, ids: list[str]) -> Outcome:
        async def restore(id: str) -> Session:
            session = await self._to_change(id)
            await self._sessions.restore(session)
            return session

        return await self._each(ids, restore, "restored", "Restored {}.")

    async def purge(
        self, ids: list[str], older_than: timedelta, everywhere: bool, yes: bool, dry_run: bool
    ) -> Outcome:
        for_real, everywhere = yes and not dry_run, everywhere or bool(ids)
        due = await self._sessions.purge(
            older_than=older_than,
            cwd=self._scope(everywhere),
            only=set(ids) or None,
            dry_run=not for_real,
            progress=self._progress,
        )
        data = {"sessions": [it.to_dict() for it in due], "purged": for_real}
        count, found = views.sessions(len(due)), {it.id for it in due}
        missed = [
            f"{id} is not the whole id of a session that has been in the trash that long."
            for id in ids
            if id not in found
        ]
        shown = Outcome(data=data, notices=missed, failed=bool(missed))
        if not due:
            text = _footer(Page(items=()), "Nothing that old is in the trash", everywhere)
            return attrs.evolve(shown, text=text)
        if for_real:
            return attrs.evolve(shown, text=f"Deleted {count} for good.")
        table = views.listing(due, current=None, projects=everywhere)
        if dry_run:
            return attrs.evolve(shown, table=table, text=f"A purge would delete {count} for good.")
        # By id, so that what goes to the trash while the question waits is not swept up.
        age, only = older_than // timedelta(seconds=1), " ".join(it.id for it in due)
        command = f"/sessions purge --yes --older-than {age}s {only}"
        confirm = Choice(label=f"Delete {count} for good?", command=command)
        return attrs.evolve(shown, table=table, confirm=confirm)

    async def export(self, id: str | None, format: Any, out: str | None, force: bool) -> Outcome:
        session = await self._to_read(id)
        suffix = Path(out or "").suffix[1:].lower()
        format = format or (suffix if suffix in FORMATS else _OTHER_SUFFIXES.get(suffix, "md"))
        text = await self._sessions.export(session, format=format)
        data = {"id": session.id, "format": format}
        if out == "-":
            return Outcome(text=text, notices=session.damage, data={**data, "text": text})
        path = self._path(out or "exports")
        if not out or out.endswith("/") or os.path.isdir(path):
            path, force = path / f"{session.id}.{format}", True  # so named, it is an older export
        await asyncio.to_thread(_write, path, text, session.file, replace=force)
        return Outcome(
            text=f"Exported {session.id} to {path}",
            notices=session.damage,
            data={**data, "path": str(path)},
        )

    async def import_files(self, files: list[str], id: str | None, here: bool) -> Outcome:
        if id is not None and len(files) > 1:
            raise InvalidInput("--id names one session. Import one file with it.")
        cwd = self._here if here else None

        elsewhere: list[str] = []

        async def add(file: str) -> Session:
            try:
                session = await self._sessions.import_file(self._path(file), id=id, cwd=cwd)
            except SessionExists as error:
                raise SessionExists(f"{str(error).rstrip('.')} with --id.") from None
            if session.cwd != self._here:
                elsewhere.append(session.id)
            return session

        outcome = await self._each(files, add, "imported", "Imported {}.", damage=True)
        if not elsewhere:
            return outcome
        hint = (
            "Without --here, a session keeps its own project. To list every project's, add --all."
        )
        return attrs.evolve(outcome, text=f"{outcome.text}\n{hint}")

    async def copy(self, ids: list[str], to: str, everywhere: bool) -> Outcome:
        async def copy(id: str) -> Session:
            session = await self._sessions.resolve(id, trashed=True)
            await self._sessions.copy(session, to=store)
            return session

        store = open_store(to, extensions=self._extensions, relative_to=self._here)
        async with AsyncExitStack() as closing:
            if hasattr(store, "aclose"):
                closing.push_async_callback(store.aclose)
            await Sessions(store).list(limit=1)  # so that a bad store fails once, not for each
            ids, skipped = (ids, []) if ids else await self._all_ids(everywhere)
            if not ids and not skipped:
                await self._check_store_has_sessions()
            outcome = await self._each(ids, copy, "copied", "Copied {}.", damage=True)
        notices = [*skipped, *outcome.notices]
        return attrs.evolve(outcome, notices=notices, failed=outcome.failed or bool(skipped))

    async def _check_store_has_sessions(self) -> None:
        """A wrong folder, database or namespace must not pass for a finished backup."""
        for trashed in (False, True):
            if (await self._sessions.list(trashed=trashed, limit=1)).items:
                return
        raise SessionNotFound(
            "The store to copy from has no sessions. Check its folder, or its URL and namespace."
        )

    async def _all_ids(self, everywhere: bool) -> tuple[list[str], list[str]]:
        """Return the ids, oldest first so that their copies list alike, and what was skipped."""
        ids: list[str] = []
        skipped: list[str] = []
        for trashed in (False, True):
            more, cursor = True, None
            while more:
                page = await self._sessions.list(
                    cwd=self._scope(everywhere), trashed=trashed, limit=1000, cursor=cursor
                )
                ids += (it.id for it in page.items)
                skipped += page.skipped
                more, cursor = page.cursor is not None, page.cursor
        return ids[::-1], [*dict.fromkeys(skipped)]

    async def _each(
        self,
        names: Sequence[str],
        act: Callable[[str], Awaitable[Session]],
        key: str,
        sentence: str,
        *,
        damage: bool = False,
    ) -> Outcome:
        """Act on each name, even if some fail. `sentence` tells of those that did not."""
        done: list[str] = []
        notices: list[str] = []
        failures: list[str] = []
        only = ""
        for number, name in enumerate(names, 1):
            try:
                session = await act(name)
            except QiError as error:
                if len(names) == 1 or isinstance(error, StoreUnavailable):
                    raise
                notices.append(str(error))
                failures.append(name)
            else:
                done.append(session.id)
                notices += session.damage if damage else ()
                only = _named(session)
            self._progress(number, len(names))
        return Outcome(
            text=sentence.format(only if len(done) == 1 else views.sessions(len(done))),
            notices=notices,
            failed=bool(failures),
            data={key: done, "failed": failures},
        )

    async def _to_read(self, id: str | None) -> Session:
        if id is not None:
            return await self._sessions.resolve(id, trashed=True)
        if session := self._current or await self._sessions.latest(cwd=self._here):
            return session
        raise SessionNotFound("This project has no sessions. Give the id of another's.")

    async def _to_change(self, id: str) -> Session:
        """Prefer the front end's own object, so that it shows the change."""
        current = self._current
        if current and current.id == id and not current.stored:
            return current
        found = await self._sessions.resolve(id, trashed=True)
        if current and current.id == found.id and current.store is found.store:
            return current
        return found

    def _scope(self, everywhere: bool) -> str | None:
        return None if everywhere else self._here

    def _path(self, given: str) -> Path:
        return Path(self._here, os.path.expanduser(given))


def _named(session: Session) -> str:
    return f"{session.id} ({session.label[:60]!r})" if session.label else session.id


def _footer(page: Page[Any], nothing: str, everywhere: bool) -> str:
    if page.cursor:
        return f"For the next page, add --cursor={page.cursor}"
    if page.items:
        return ""
    return f"{nothing}." if everywhere else f"{nothing} for this project. Add --all for every one."


def _paged(page: Page[Any], **items: object) -> dict[str, object]:
    return {**items, "cursor": page.cursor, "skipped": list(page.skipped)}


def _write(path: Path, text: str, source: Path | None, *, replace: bool) -> None:
    """Write a file that, like the session, only its owner can read."""
    try:
        if source and path.exists() and path.samefile(source):
            raise InvalidInput(f"{path} is the session's own file. Export to another.")
        if not replace and path.is_file() and path.stat().st_size:
            raise InvalidInput(f"{path} exists. Choose another path, or add --force to replace it.")
        replace_file(path, text.encode(), private=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidInput(f"Cannot write {path}: {cause}. Choose another path.") from None
