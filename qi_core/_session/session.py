"""A conversation: a tree of entries, bound to a store."""

import copy
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from qi_core._messages import ThinkingLevel, Usage
from qi_core._session.entry_format import PAUSED, given_title, plugin_entry
from qi_core._session.log import Log
from qi_core._session.pending import PendingCall, decision_on, find_pending
from qi_core._session.tree import Entry
from qi_core._session.usage import BranchTotals
from qi_core._store import SessionStore
from qi_core._util.json import as_objects, as_text

HOST = "host"
SOURCE = ContextVar("qi_core.source", default=HOST)
"""The plugin whose hook or tool is running, also in the threads and tasks that it starts."""

_DECIDE_SECONDS = 5


class Append(Protocol):
    """The function that `Session.hold` gives. It works as `Context.append` does."""

    async def __call__(
        self, custom_type: str, data: Any, *, blobs: Sequence[bytes] = ()
    ) -> None: ...


class Session:
    """A tree of entries that only grows. Get one from `Sessions`.

    The model sees one branch: the path from the root to `current`. A run adds its entries under
    `current`, after reading what other processes have added since.
    """

    def __init__(self, log: Log) -> None:
        self._log = log

    def __repr__(self) -> str:
        return f"<Session {self.id} {self.label!r:.60}>"

    @property
    def id(self) -> str:
        """What `Sessions.open` takes. It never changes."""
        return self._log.id

    @property
    def title(self) -> str:
        """The title as it is stored, which may be empty. To show a session, use `label`."""
        return as_text(self._log.header.get("title"))

    @property
    def named(self) -> bool:
        """Whether the title is more than a blank or a placeholder."""
        return bool(given_title(self._log.header))

    @property
    def label(self) -> str:
        """What to show in a list: the title, else the start of the first prompt."""
        return given_title(self._log.header) or self._log.totals.first_prompt

    @property
    def cwd(self) -> str | None:
        """The project that the session belongs to. It groups sessions, and grants nothing."""
        return as_text(self._log.header.get("cwd")) or None

    @property
    def owner(self) -> str | None:
        """The id of the session that this one works for, if it is a subagent's."""
        return as_text(self._log.header.get("owner")) or None

    @property
    def store(self) -> SessionStore:
        """Where the session is kept. One from `open_file` has a store of its own."""
        return self._log.store

    @property
    def stored(self) -> bool:
        """False while the session is reserved, and so not yet in its store."""
        return self._log.stored

    @property
    def file(self) -> Path | None:
        """The session's file, if its store keeps one."""
        file_of = getattr(self._log.store, "file_of", None)
        return file_of(self.id) if file_of and self.stored else None

    @property
    def damage(self) -> Sequence[str]:
        """One message for each record that the store keeps but cannot read."""
        return tuple(self._log.damage)

    @property
    def entries(self) -> Sequence[Entry]:
        """Every entry of every branch, oldest first. The header is not one."""
        return self._log.tree.entries()

    @property
    def leaf(self) -> str | None:
        """The id of the newest entry, or None if there is none."""
        return self._log.tree.leaf

    @property
    def current(self) -> str | None:
        """The id of the entry that the next one goes under: the leaf, unless `move_to` moved it."""
        return self._log.current

    @property
    def branch_points(self) -> int:
        """How many entries have more than one child. Several roots count as one."""
        children = Counter(entry.parent_id for entry in self._log.tree)
        return sum(count > 1 for count in children.values())

    @property
    def model(self) -> str | None:
        """The latest model on the current branch, as `provider/name`."""
        return self._log.totals.settings.model

    @property
    def thinking(self) -> ThinkingLevel | None:
        """The latest thinking level on the current branch."""
        return self._log.totals.settings.thinking

    @property
    def pending(self) -> Sequence[PendingCall]:
        """The calls that wait for a decision, in the order in which they would run.

        Those of subagents are among them, and those of subagents in the background come last.
        """
        return tuple(self._log.pending())

    async def decide(
        self,
        id: str,
        *,
        allow: bool | None = None,
        reason: str | None = None,
        answer: str | None = None,
    ) -> None:
        """Store the decision on a pending call, or the `answer` to its question. It runs nothing.

        The model is told the `reason` of a denial. The first decision wins, in whichever process,
        and a later one raises `AlreadyDecided`. If a run or another decision holds the session,
        this waits five seconds for it, and then raises `SessionBusy`.
        """
        # A subagent's call needs only its own lease, so the parent's turn may be running.
        await self._log.read_subagents()
        log = _asker(self._log, id)
        while True:
            async with log.hold(patience=_DECIDE_SECONDS):
                if (asker := _asker(log, id)) is log:
                    call = find_pending(log.tree, log.id, log.pending(), id)
                    return await log.append(decision_on(call, log.id, allow, reason, answer))
            log = asker

    def state(self, custom_type: str) -> Any:
        """Return the data that a plugin last appended under this type on this branch, or None."""
        return copy.deepcopy(self._log.totals.settings.states.get(custom_type))

    async def blob(self, digest: str) -> bytes | None:
        """Return the blob that has this SHA-256, in hex, or None if the store lacks it."""
        return await self._log.blob(digest)

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[Append]:
        """Catch up with the store, and keep runs out, for a change between turns.

        It gives a function like `Context.append`. Raises `SessionBusy` during a turn.
        """
        async with self._log.hold():
            yield self._append

    async def _append(self, custom_type: str, data: Any, *, blobs: Sequence[bytes] = ()) -> None:
        await self._log.append(plugin_entry(custom_type, data, SOURCE.get(), blobs))

    def branch(self, entry_id: str | None = None) -> Sequence[Entry]:
        """Return the path from the root to an entry, by default the current one.

        Raises `InvalidInput` for an id that is not in the session, as `children` and `move_to` do.
        """
        if entry_id:
            self._log.check_entry(entry_id)
        return self._log.tree.branch(entry_id or self.current)

    def children(self, entry_id: str | None = None) -> Sequence[Entry]:
        """Return the entries directly under one, oldest first. With None, the roots."""
        if entry_id is not None:
            self._log.check_entry(entry_id)
        return tuple(entry for entry in self._log.tree if entry.parent_id == entry_id)

    def move_to(self, entry_id: str | None) -> None:
        """Make the next prompt start a branch under this entry. With None, from nothing.

        The position is not stored: a session opens at its leaf. Raises `SessionBusy` in a run.
        """
        self._log.move_to(entry_id)

    def usage(self, entries: Iterable[Entry] | None = None) -> Usage:
        """Return what the current branch has used, or what the given entries have."""
        tally = self._log.totals if entries is None else BranchTotals.of(it._data for it in entries)
        return tally.usage()


def _asker(log: Log, call_id: str) -> Log:
    """Return the log of the subagent that has asked about a call, or else this one."""
    for child in log.children.values():
        pauses = (data for data in child.tree.data if data.get("type") == PAUSED)
        if any(it.get("id") == call_id for data in pauses for it in as_objects(data.get("calls"))):
            return child
    return log
