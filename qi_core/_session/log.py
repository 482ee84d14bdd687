"""A session's entries in memory, kept in step with its store and never ahead of it."""

import asyncio
import random
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

import attrs

from qi_core._session import entry_format
from qi_core._session.entry_format import SUBAGENT, qi_fields
from qi_core._session.pending import OpenStep, PendingCall
from qi_core._session.tree import Entry, Tree
from qi_core._session.usage import BranchTotals, summarize
from qi_core._store import SessionStore, Snapshot, merge_header
from qi_core._util import MB
from qi_core._util.aio import describe, uninterrupted
from qi_core._util.json import Json, as_object, dumps, loads
from qi_core.errors import (
    Conflict,
    InvalidInput,
    QiError,
    SessionBusy,
    SessionNotFound,
    StoreError,
    StoreTooNew,
    StoreUnavailable,
)

T = TypeVar("T")

_FEW = 5000
"""Going through this many entries holds the event loop for a few milliseconds."""

_RETAKE_SECONDS = 2
"""Whoever takes a lease only for a decision, or to see if it is free, has left it by then."""


async def call_store(operation: Awaitable[T]) -> T:
    """Await a store's method, so that whatever it raises reaches the caller as a QiError."""
    try:
        return await operation
    except QiError:
        raise
    except Exception as error:
        raise StoreError(f"The session store failed: {describe(error)}") from error


class _Lease:
    """A store's lease on one session.

    On a store that has no `make_durable`, only leaving a lease makes appends survive a power cut.
    The holder then leaves it and takes it again.
    """

    def __init__(self, store: SessionStore, id: str) -> None:
        self._store = store
        self._id = id
        self._entered = AsyncExitStack()
        self._changing = asyncio.Lock()
        self._is_held = False

    async def take(self, patience: float) -> None:
        await _retry_while_busy(self._enter, patience)
        self._is_held = True

    async def leave(self) -> None:
        async with self._changing:
            self._is_held = False
            await call_store(self._entered.aclose())

    async def retake(self) -> None:
        """Leave the lease and take it again. Raises Conflict if another has it by then."""
        async with self._changing:
            if not self._is_held:
                return
            try:
                await self._entered.aclose()
                await _retry_while_busy(self._enter, _RETAKE_SECONDS)
            except SessionBusy:
                raise Conflict(
                    f"Session {self._id} was taken over by another run. "
                    "Run again to go on from what is stored."
                ) from None

    async def _enter(self) -> None:
        await self._entered.enter_async_context(self._store.lease(self._id))


async def _retry_while_busy(take: Callable[[], Awaitable[None]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await call_store(take())
        except SessionBusy:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(random.uniform(0.01, 0.05))


@asynccontextmanager
async def hold_lease(store: SessionStore, id: str, patience: float = 0) -> AsyncIterator[_Lease]:
    """Hold a store's lease, waiting that many seconds for it. A cancellation still frees it."""
    lease = _Lease(store, id)
    await lease.take(patience)
    try:
        yield lease
    finally:
        await uninterrupted(lease.leave())


async def read_header(store: SessionStore, id: str) -> Snapshot:
    """Read a session's header and revision, and none of its entries."""
    return await call_store(store.read(id, after=2**31 - 1))


def check_format(header: Json) -> None:
    version = qi_fields(header).get("format")
    if isinstance(version, int) and version > entry_format.FORMAT:
        raise StoreTooNew(
            f"Session {header['id']} has format {version}, and this qi_core reads up to "
            f"{entry_format.FORMAT}. Upgrade qi_core to open it."
        )


class _Children(dict[str, "Log"]):
    """The logs of a session's subagents. A log that is put here learns which log owns it."""

    def __init__(self, owner: "Log") -> None:
        self._owner = weakref.ref(owner)

    def __setitem__(self, key: str, child: "Log") -> None:
        child._owner = self._owner
        super().__setitem__(key, child)


class Log:
    """The tree behind a `Session`, with the write access that only a run gets.

    A log that is not `stored` is reserved: its entries wait in memory until `save`.
    """

    def __init__(self, store: SessionStore, header: Json, *, stored: bool) -> None:
        self.store = store
        self.header = header
        self.id: str = header["id"]
        self.stored = stored
        self.tree = Tree()
        self.current: str | None = None
        self.damage: Sequence[str] = ()
        self.opened_by_path = False
        """Whether `store` was made just to reach a file, and so is no place for other sessions."""
        self.children: dict[str, Log] = _Children(self)
        """The logs of its subagents, as far as `follow` has read them."""
        self.handed_back: set[str] = set()
        """The ids of queued messages that the host has taken back, until an entry says so."""
        self.held = False
        self.failure: StoreError | None = None
        """What every append raises until the next `hold`."""
        self._owner: weakref.ref[Log] | None = None
        self._lease: _Lease | None = None
        self._linked = False
        self._tally: BranchTotals | None = None
        self._carried: Json | None = None
        self._writing = asyncio.Lock()

    @classmethod
    async def open(cls, store: SessionStore, id: str) -> "Log":
        snapshot = await call_store(store.read(id))
        log = cls(store, snapshot.header, stored=True)
        await log._catch_up(snapshot)
        await log.read_subagents()
        return log

    async def latest(self) -> "Log":
        """Return a log with all that the store has by now. This one, and its position, stay.

        If the session is no longer in the store, this one is all that is left of it.
        """
        if not self.stored:
            return self
        try:
            news = await call_store(self.store.read(self.id, after=len(self.tree)))
            if not self._is_own(news.header) or (news.header == self.header and not news.entries):
                return self
            log = await Log.open(self.store, self.id)
        except SessionNotFound:
            return self
        if self.current != self.tree.leaf:
            log.move_to(self.current)
        return log

    @property
    def totals(self) -> BranchTotals:
        """The sums of the current branch."""
        if self._tally is None:
            self._tally = BranchTotals.of(self.tree.branch_data(self.current))
        return self._tally

    async def compute_totals(self) -> None:
        """Work out the `tally` of a long session in a thread, ahead of its use."""
        if self._tally is None and len(self.tree) > _FEW:
            end = self.current
            tally = await asyncio.to_thread(lambda: BranchTotals.of(self.tree.branch_data(end)))
            if self._tally is None and self.current == end:
                self._tally = tally

    def summary(self) -> Json:
        """Describe the branch on which the session opens, wherever this position is."""
        at_leaf = self.current == self.tree.leaf
        return self.totals.summary() if at_leaf else summarize(self.tree.data)

    def open_step(self) -> OpenStep:
        return OpenStep.at(self.tree, self.current, self.id)

    def open_subagents(self) -> list[str]:
        """Return the ids of this branch's subagents that may have more to say."""
        if not self._linked:  # which spares the tally of a session that is only opened
            return []
        return [id for id, link in self.totals.settings.subagents.items() if not link.get("closed")]

    async def read_subagents(self, ids: Iterable[str] | None = None) -> None:
        """Read what these subagents, or else the open ones, have stored by now."""
        if ids is None and self._linked:
            await self.compute_totals()
        for id in self.open_subagents() if ids is None else ids:
            try:
                if child := self.children.get(id):
                    await child.catch_up()
                else:
                    child = await Log.open(self.store, entry_format.owned_id(self.id, id))
                    if id not in self.children:  # another task may have opened it meanwhile
                        self.children[id] = child
            except SessionNotFound:
                self.children.pop(id, None)

    def pending(self) -> list[PendingCall]:
        """Return the calls that wait: those of the open step, then those in the background."""
        step, children = self.open_step(), self.open_subagents()
        own = {it.id: attrs.evolve(it, subagent=self.owner_key) for it in step.pending()}
        found = []
        for call in step.calls:
            if call.id in own:
                found.append(own[call.id])
            elif (id := step.delegated.get(call.id)) in self.children:
                found += self.children[id].pending()
        others = (id for id in children if id not in step.delegated.values())
        return found + [
            it for id in others if id in self.children for it in self.children[id].pending()
        ]

    def waits(self) -> bool:
        """Whether the open step can do nothing until there is a decision."""
        if not (step := self.open_step()).calls:
            return False
        child = self.children.get(step.delegated.get(first := step.calls[0].id, ""))
        return child.waits() if child else step.waits(first)

    @property
    def owner_key(self) -> str | None:
        """What its owner knows it by."""
        return qi_fields(self.header).get("key")

    def check_entry(self, id: str) -> None:
        if not self.tree.has(id):
            raise InvalidInput(f"Session {self.id} has no entry {id!r}. Use the id of an entry.")

    def move_to(self, id: str | None) -> None:
        if self.held:
            raise SessionBusy(f"Session {self.id} is running. Move when the turn has ended.")
        self.start_from(id)

    def start_from(self, id: str | None) -> None:
        """Move, as the holder may before its turn."""
        if id is not None:
            self.check_entry(id)
        self.current, self._tally = id, None

    def extend(self, entries: Sequence[Json]) -> None:
        """Take entries into the tree. The position follows them, unless it was moved away."""
        following = self.current == self.tree.leaf
        self.tree.extend(entries)
        if following and entries:
            self.current, self._tally = self.tree.leaf, None

    async def _catch_up(self, snapshot: Snapshot) -> None:
        check_format(snapshot.header)
        self.adopt_header(snapshot.header)
        if snapshot.revision != len(self.tree) + len(snapshot.entries):
            raise Conflict(f"Entries were removed from session {self.id}. Open it again.")
        self.damage = snapshot.damage
        for start in range(0, len(snapshot.entries), _FEW):
            if start:
                await asyncio.sleep(0)
            self.extend(part := snapshot.entries[start : start + _FEW])
            self._linked = self._linked or any(it.get("type") == SUBAGENT for it in part)

    async def catch_up(self) -> None:
        """Read what others have appended, which they cannot while this log is held."""
        async with self._writing:
            if self.stored and not self.held:
                await self._catch_up(
                    await call_store(self.store.read(self.id, after=len(self.tree)))
                )

    @asynccontextmanager
    async def hold(self, *, patience: float = 0) -> AsyncIterator[None]:
        """Take the lease and read what others have appended. Only the holder may append."""
        async with hold_lease(self.store, self.id, patience) as lease:
            self._lease = lease
            await self.catch_up()
            self.check_not_trashed()
            await self.compute_totals()
            await self.read_subagents()
            self.held, self.failure = True, None
            try:
                yield
            finally:
                self.held = False

    async def start_call(self, call_id: str, *, record: bool, durable: bool) -> None:
        """Do what must come just before a tool runs. If this raises, the tool must not run.

        `record` stores that the call has started, and `durable` makes the log survive a power
        cut. A subagent's call is found through its owner's log, so that is treated alike.
        Raises Conflict if either session has been taken over.
        """
        if record:
            await self.append(entry_format.tool_started(call_id))
        owner = self._owner() if self._owner else None
        logs = [owner, self] if owner else [self]
        try:
            if durable:
                for log in logs:
                    await log.save()
                    await uninterrupted(call_store(log._make_durable()))
            for log in logs:  # last, since a stall may have come during any of the above
                await call_store(log._confirm_lease())
        except StoreError as error:
            self.failure = error
            raise

    async def _make_durable(self) -> None:
        if not (self.held and self._lease):
            return  # leaving the lease has done it
        if make_durable := getattr(self.store, "make_durable", None):
            await make_durable(self.id)
            return
        async with self._writing:
            try:
                await self._lease.retake()
                await self._check_revision()  # another run may have come and gone
            except StoreError as error:  # the lease may be gone, so nothing more may be appended
                self.failure = error
                raise

    async def _confirm_lease(self) -> None:
        if not self.held:
            return
        if confirm_lease := getattr(self.store, "confirm_lease", None):
            await confirm_lease(self.id)
        elif self.stored:
            async with self._writing:
                await uninterrupted(self._probe_for_takeover())

    async def _probe_for_takeover(self) -> None:
        """Raise Conflict if the session has a new holder, using only a store's required methods."""
        try:
            # A store that checks leases on each append refuses this as soon as the lease has gone.
            nothing = self.store.append(self.id, [], expect=len(self.tree), summary=self.summary())
            await call_store(nothing)
        except (Conflict, StoreUnavailable):
            raise
        except StoreError:
            pass  # not every store takes an empty batch, and the revision tells nearly as much
        await self._check_revision()

    async def _check_revision(self) -> None:
        if (await read_header(self.store, self.id)).revision != len(self.tree):
            raise Conflict(
                f"Session {self.id} was taken over by another run. "
                "Run again to go on from what is stored."
            )

    def check_not_trashed(self) -> None:
        """What is added to a session in the trash would be purged with it."""
        if self.header.get("trashed_at"):
            raise SessionNotFound(f"Session {self.id} is in the trash. Restore it first.")

    async def append(self, *drafts: Json) -> None:
        """Store entries under the current one, and move there.

        A cancellation waits for the write, so memory and store agree afterwards. After one
        failure every append fails until the next `hold`, even if a tool swallowed the error.
        """
        await uninterrupted(self._append(drafts))

    async def branch_off(self, parent: str | None, *drafts: Json) -> None:
        """Store entries under another than the current one, and move there if that works."""
        before, self.current, self._tally = self.current, parent, None
        try:
            await self.append(*drafts)
        except QiError:
            self.current, self._tally = before, None
            raise

    async def _append(self, drafts: Sequence[Json]) -> None:
        async with self._writing:
            if not self.held:
                raise InvalidInput("The turn is over, so nothing more can be added to it.")
            if self.failure:
                raise self.failure
            try:
                await call_store(self._write(drafts))
            except StoreError as error:
                self.failure = error
                raise

    async def _write(self, drafts: Sequence[Json]) -> None:
        tally, parent, now = self.totals.copy(), self.current, entry_format.now()
        entries = []
        for draft in drafts:
            id = draft.get("id") or entry_format.new_id()
            capped, blobs = entry_format.cap(draft)
            for blob in blobs.values():
                await self.store.put_blob(self.id, blob)
            entry = {**capped, "ts": now, "id": id, "parentId": parent}
            # Through JSON and back: memory then holds just what any store would give back.
            line = dumps(entry)
            entries.append(loads(line) if len(line) < MB else await asyncio.to_thread(loads, line))
            parent = id
        tally.extend(entries)
        if self.stored:
            await self.store.append(
                self.id, entries, expect=len(self.tree), summary=tally.summary()
            )
        self.extend(entries)
        self.current, self._tally = parent, tally
        self._linked = self._linked or bool(tally.settings.subagents)

    async def save(self) -> None:
        """Create a reserved session in its store."""
        if not self.stored:
            await uninterrupted(self._create())

    async def _create(self) -> None:
        async with self._writing:
            if not self.stored:
                entries, summary = list(self.tree.data), self.summary()
                await call_store(self.store.create(self.header, entries, summary=summary))
                self.stored = True

    async def update(self, changes: Json, *, only_if: Mapping[str, Any] | None = None) -> None:
        """Change keys of the header."""
        changes = loads(dumps(changes))
        async with self._writing:  # or a change could slip in behind the first save
            if self.stored:
                # Our part of the header has the nonce, so another session under this id is spared.
                only_if = {
                    entry_format.QI_KEY: self.header.get(entry_format.QI_KEY),
                    **(only_if or {}),
                }
                self.adopt_header(
                    await call_store(self.store.update(self.id, changes, only_if=only_if))
                )
            else:
                self.header = merge_header(self.header, changes, only_if=only_if)

    def _is_own(self, header: Json) -> bool:
        return qi_fields(header).get("nonce") == qi_fields(self.header).get("nonce")

    def adopt_header(self, header: Json) -> None:
        """Take the header that the store has, or raise Conflict if it is another session's."""
        if not self._is_own(header):
            raise Conflict(f"Session {self.id} was deleted, and its id used anew. Open it again.")
        self.header = header

    async def blob(self, digest: str) -> bytes | None:
        """Return a blob from the store or, in an export that was opened in place, from an entry."""
        if (blob := await call_store(self.store.get_blob(self.id, digest))) is not None:
            return blob
        if self._carried is None:
            carried = (as_object(data.get(entry_format.CARRIED)) for data in self.tree.data)
            self._carried = {key: text for blobs in carried for key, text in blobs.items()}
        with suppress(KeyError, ValueError):
            return entry_format.decode_blob(digest, self._carried[digest])
        return None

    async def whole(self, entry: Entry) -> tuple[Json, bool]:
        """Return an entry's JSON with its capped fields restored, and whether all could be."""
        data, intact = entry._data, True
        for key, digest in as_object(qi_fields(data).get("whole")).items():
            blob = await self.blob(str(digest))
            if blob is None:
                intact = False
            else:
                data = {**data, key: loads(blob)}
        return data, intact
