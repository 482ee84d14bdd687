"""A bundle holds a whole session in memory while it is forked, copied, exported or imported."""

import asyncio
from collections.abc import Iterable, Sequence

import attrs

from qi_core._session import entry_format
from qi_core._session.log import Log, call_store, check_format, hold_lease
from qi_core._session.tree import Tree, portable_data
from qi_core._session.usage import summarize
from qi_core._session.views import Header, read_entry
from qi_core._session_manager.listing import all_listings
from qi_core._store import Query, SessionStore, Snapshot
from qi_core._util.text_and_json import Json, dumps
from qi_core.errors import SessionExists, SessionNotFound

_CREATE_SECONDS = 5
"""How long to wait for another caller who is creating a session with the same id."""


@attrs.frozen(kw_only=True)
class Bundle:
    """A session with everything that belongs to it, independent of any store."""

    header: Json
    entries: Sequence[Json]
    blobs: dict[str, bytes] = attrs.Factory(dict)
    """The blobs that the entries name, by digest."""
    owned: Sequence["Bundle"] = ()
    """The sessions that this session owns."""

    @property
    def id(self) -> str:
        return Header(self.header).id

    def with_id(self, id: str, owner: str | None = None) -> "Bundle":
        """Return the bundle under another id.

        The owned sessions get new ids too. Those derive from `id`, so a retry gives the same ids.
        """
        if id == self.id:
            return self
        header = entry_format.header_with_id(self.header, id, owner)
        owned = [bundle.with_owner(id) for bundle in self.owned]
        return attrs.evolve(self, header=header, owned=owned)

    def with_owner(self, owner: str) -> "Bundle":
        """Return an owned session's bundle with the id that it has under another owner."""
        key = Header(self.header).owner_key or self.id
        return self.with_id(entry_format.owned_id(owner, key), owner)


async def owned_ids(store: SessionStore, id: str) -> list[str]:
    """Return the ids of the sessions that a session owns, oldest first."""
    query = Query(owner=id, trashed=None)
    newest_first = [listing.id async for listing in all_listings(store, query)]
    return newest_first[::-1]


def blob_digests(entries: Iterable[Json]) -> set[str]:
    """Return the digests of all the blobs that the entries name."""
    return {digest for entry in entries for digest in read_entry(entry).blobs}


async def pack(log: Log, owners: Sequence[str] = ()) -> Bundle:
    """Bundle a session, with all of its branches and the sessions that it owns.

    `owners` are the ids of the sessions above this one. They are skipped, because edited headers
    could make two sessions own each other.
    """
    header = log.header
    entries = log.tree.entries()
    data = await asyncio.to_thread(lambda: [*map(portable_data, entries)])
    bundle = await _pack_entries(log, header, data)
    owners = [*owners, log.id]
    owned = []
    for id in await owned_ids(log.store, log.id):
        if id not in owners:
            owned.append(await pack(await Log.open(log.store, id), owners))
    return attrs.evolve(bundle, owned=owned)


async def pack_fork(log: Log, header: Json, entries: Sequence[Json]) -> Bundle:
    """Bundle some of a session's entries under a new header, with the subagents that they name."""
    bundle = await _pack_entries(log, header, entries)
    ids = await asyncio.to_thread(_subagent_ids, entries)
    await log.read_subagents(ids)
    children = [log.children[id] for id in ids if id in log.children]
    owned = [(await pack(child, [log.id])).with_owner(bundle.id) for child in children]
    return attrs.evolve(bundle, owned=owned)


async def _pack_entries(log: Log, header: Json, entries: Sequence[Json]) -> Bundle:
    """Bundle entries with their blobs. A blob that the store has lost is left out."""
    blobs = {}
    for digest in sorted(await asyncio.to_thread(blob_digests, entries)):
        blob = await log.blob(digest)
        if blob is not None:
            blobs[digest] = blob
    return Bundle(header=header, entries=entries, blobs=blobs)


def _subagent_ids(entries: Iterable[Json]) -> list[str]:
    """Return the ids of the subagents that the entries name, in order and without repeats."""
    links = (read_entry(entry).subagent for entry in entries)
    return [*dict.fromkeys(link.id for link in links if link and link.id)]


async def unpack(bundle: Bundle, store: SessionStore, *, extend: bool) -> None:
    """Write a bundle to a store, or raise SessionExists before anything is written.

    With `extend`, an earlier copy of the session is brought up to date. The session itself is
    written last, so it never exists without its parts, and a failed attempt can be repeated.
    """
    id = entry_format.check_unreserved_id(bundle.id)
    check_format(bundle.header)
    if not extend:  # before the lease, so that a taken id is SessionExists even during a turn
        await _count_stored_entries(bundle, store, extend)
    async with hold_lease(store, id, patience=0 if extend else _CREATE_SECONDS):
        stored_count = await _count_stored_entries(bundle, store, extend)
        for owned in bundle.owned:
            await unpack(owned, store, extend=True)
        for blob in bundle.blobs.values():
            await call_store(store.put_blob(id, blob))
        summary = await asyncio.to_thread(summarize, bundle.entries)
        if stored_count is None:
            await call_store(store.create(bundle.header, bundle.entries, summary=summary))
        elif missing := bundle.entries[stored_count:]:
            await call_store(store.append(id, missing, expect=stored_count, summary=summary))


async def _count_stored_entries(bundle: Bundle, store: SessionStore, extend: bool) -> int | None:
    """Return how many entries the store's copy has, or None if the store lacks the session.

    Raises SessionExists if the store has a session with this id that may not be extended.
    """
    try:
        stored = await call_store(store.read(bundle.id))
    except SessionNotFound:
        return None
    if not extend:
        raise id_taken_error(stored.header)
    if not await asyncio.to_thread(_is_copy, stored, bundle):
        raise SessionExists(
            f"The store has a session {bundle.id} with other entries, which is left as it is. "
            "To have both there, export this one as JSON, and import it under another id."
        )
    return stored.revision


def _is_copy(stored: Snapshot, bundle: Bundle) -> bool:
    """Return whether a stored session is the bundle's session, at an earlier or later point."""
    shared_count = min(stored.revision, len(bundle.entries))
    stored_entries = [*map(portable_data, Tree(stored.entries[:shared_count]))]
    # The entries are compared as JSON text, in which NaN is equal to itself.
    if dumps(stored_entries) != dumps(bundle.entries[:shared_count]):
        return False
    return Header(stored.header).has_same_origin(Header(bundle.header))


def id_taken_error(stored_header: Json) -> SessionExists:
    """Return the error for a new session whose id belongs to the session with this header."""
    header = Header(stored_header)
    remedy = "is in the trash. Restore it" if header.is_trashed else "exists already. Open it"
    return SessionExists(f"Session {header.id} {remedy}, or choose another id.")
