"""A whole session as a value, on its way from one store or file to another."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import attrs

from qi_core._session.entry_format import blobs_of, link_in, owned_id, qi_fields
from qi_core._session.log import Log, call_store, check_format, hold_lease
from qi_core._session.tree import Entry, Tree, linked_data
from qi_core._session.usage import summarize
from qi_core._store import Listing, Query, SessionStore
from qi_core._util.text_and_json import Json, as_text, dumps
from qi_core.errors import SessionExists, SessionNotFound

_PAGE = 1000


@attrs.frozen(kw_only=True)
class Bundle:
    header: Json
    entries: Sequence[Json]
    blobs: dict[str, bytes] = attrs.Factory(dict)
    owned: Sequence["Bundle"] = ()
    """The sessions whose `owner` is this one."""


async def listings(store: SessionStore, query: Query) -> AsyncIterator[Listing]:
    """Yield all that a query finds, page after page."""
    query = attrs.evolve(query, limit=_PAGE)
    while True:
        page = await call_store(store.list(query))
        for listing in page.items:
            yield listing
        if page.cursor is None:
            return
        query = attrs.evolve(query, cursor=page.cursor)


async def owned_by(store: SessionStore, id: str) -> list[str]:
    """Return the ids of the sessions that one owns, oldest first."""
    return [it.id async for it in listings(store, Query(owner=id, trashed=None))][::-1]


async def pack_entries(log: Log, header: Json, entries: Sequence[Json]) -> Bundle:
    """Bundle some of a session's entries, with those of their blobs that its store has."""
    blobs = {}
    for digest in await asyncio.to_thread(lambda: {it for e in entries for it in blobs_of(e)}):
        if (blob := await log.blob(digest)) is not None:
            blobs[digest] = blob
    return Bundle(header=header, entries=entries, blobs=dict(sorted(blobs.items())))


async def pack(log: Log, above: Sequence[str] = ()) -> Bundle:
    """Bundle a session, with all of its branches and the sessions that it owns."""
    header, entries = log.header, log.tree.entries()
    data = await asyncio.to_thread(lambda: [*map(portable, entries)])
    bundle = await pack_entries(log, header, data)
    above = [*above, log.id]  # edited headers could make two sessions own each other
    ids = [id for id in await owned_by(log.store, log.id) if id not in above]
    owned = [await pack(await Log.open(log.store, id), above) for id in ids]
    return attrs.evolve(bundle, owned=owned)


def with_id(bundle: Bundle, id: str, **more: str) -> Bundle:
    """Give a session another id. Those that it owns get others too, the same on each try."""
    if id == bundle.header["id"]:
        return bundle
    owned = [_under(id, it) for it in bundle.owned]
    return attrs.evolve(bundle, header={**bundle.header, "id": id, **more}, owned=owned)


def _under(owner: str, bundle: Bundle) -> Bundle:
    key = qi_fields(bundle.header).get("key") or bundle.header["id"]
    return with_id(bundle, owned_id(owner, key), owner=owner)


async def pack_subagents(log: Log, entries: Sequence[Json], owner: str) -> list[Bundle]:
    """Bundle the subagents that some of a session's entries name, for a session with another id."""
    named = (id for data in entries if (id := as_text(link_in(data).get("id"))))
    ids = await asyncio.to_thread(dict.fromkeys, named)
    await log.read_subagents(ids)
    found = [child for id in ids if (child := log.children.get(id))]
    return [_under(owner, await pack(child, [log.id])) for child in found]


def portable(entry: Entry) -> Json:
    """Return an entry as it is stored, but with an id and a parent if it is of version 1."""
    return entry._data if "id" in entry._data and "parentId" in entry._data else linked_data(entry)


async def unpack(bundle: Bundle, store: SessionStore, *, extend: bool) -> None:
    """Put a bundle in a store, or raise SessionExists before anything is written.

    With `extend`, an earlier copy of the session is brought up to date. The session itself is
    written last, so it is never there without its parts, and a failed try can be repeated.
    """
    id = bundle.header["id"]
    check_format(bundle.header)
    async with hold_lease(store, id):
        have = await _already_there(bundle, store, extend)
        for owned in bundle.owned:
            await unpack(owned, store, extend=True)
        for blob in bundle.blobs.values():
            await call_store(store.put_blob(id, blob))
        summary = await asyncio.to_thread(summarize, bundle.entries)
        if have is None:
            await call_store(store.create(bundle.header, bundle.entries, summary=summary))
        elif rest := bundle.entries[have:]:
            await call_store(store.append(id, rest, expect=have, summary=summary))


async def _already_there(bundle: Bundle, store: SessionStore, extend: bool) -> int | None:
    """Return how many of the entries the store has, or None if it lacks the session."""
    id = bundle.header["id"]
    try:
        there = await call_store(store.read(id))
    except SessionNotFound:
        return None
    if not extend:
        raise taken(there.header)

    def is_copy() -> bool:
        shared = min(there.revision, len(bundle.entries))
        # As JSON, in which NaN is equal to itself.
        start = dumps([*map(portable, Tree(there.entries[:shared]))])
        origin = ("created_at", "owner", "qi_core")
        return start == dumps(bundle.entries[:shared]) and all(
            there.header.get(key) == bundle.header.get(key) for key in origin
        )

    if not await asyncio.to_thread(is_copy):
        raise SessionExists(
            f"The store has a session {id} with other entries, which is left as it is. "
            "To have both there, export this one as JSON, and import it under another id."
        )
    return there.revision


def taken(header: Json) -> SessionExists:
    remedy = (
        "is in the trash. Restore it" if header.get("trashed_at") else "exists already. Open it"
    )
    return SessionExists(f"Session {header['id']} {remedy}, or choose another id.")
