"""Lists sessions, and gives the same answer whichever of the filters a store applies.

A store only narrows down the candidates. Each one's metadata and status are checked here, so a
store that ignores those filters is slower, but never shows one user another's session.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from typing import TypeVar
from weakref import WeakKeyDictionary

import attrs

from qi_core._messages import SessionStatus
from qi_core._session.log import call_store
from qi_core._session.usage import summarize
from qi_core._session.views import ListSummary
from qi_core._session_manager.info import SessionInfo, session_info
from qi_core._store import (
    Listing,
    Page,
    Query,
    SearchableStore,
    SessionStore,
    cursor_at,
    matches_metadata,
    read_cursor,
    sort_key,
)
from qi_core._util.text_and_json import clear_gradually
from qi_core.errors import AmbiguousSession, SessionNotFound, StoreError, StoreUnavailable

T = TypeVar("T")

Progress = Callable[[int, int | None], None]
"""A callback that gets the number of sessions done so far, and the total if that is known."""

_SMALL_BATCH = 100
_LARGE_BATCH = 1000

_KnownStatuses = dict[str, tuple[datetime, SessionStatus]]
_known_statuses: WeakKeyDictionary[SessionStore, _KnownStatuses] = WeakKeyDictionary()
"""The statuses that a store could not keep, by id, each with the session's `Listing.updated`."""


async def list_sessions(store: SessionStore, query: Query) -> Page[SessionInfo]:
    """Return the page of sessions that a query asks for."""
    if not query.metadata and query.status is None:
        page = await call_store(store.list(query))
        items = [await describe(store, listing) for listing in page.items]
        return Page(items=items, cursor=page.cursor, skipped=page.skipped)

    async def describe_if_wanted(listing: Listing, skipped: list[str]) -> SessionInfo | None:
        info = await describe(store, listing)
        return info if query.status in (None, info.status) else None

    batch = max(query.limit + 1, _SMALL_BATCH)
    return await find_page(store, query, describe_if_wanted, batch=batch)


async def find_page(
    store: SessionStore,
    query: Query,
    examine: Callable[[Listing, list[str]], Awaitable[T | None]],
    *,
    batch: int,
    text: str | None = None,
    progress: Progress | None = None,
) -> Page[T]:
    """Return a full page of what `examine` makes of the query's sessions. None is left out.

    `examine` may add to the list of `skipped` messages that it gets. The store is asked for
    `batch` candidates at a time, and may leave out those that cannot contain `text`.

    The page's cursor has two parts: the sort position of the next match, and the store's cursor
    for the page of candidates that has that match. So a match is neither repeated nor missed when
    sessions are added or deleted between two calls.
    """
    position, _, rest = (query.cursor or "").partition(",")
    start = read_cursor(position if query.cursor else None)
    store_cursor = rest or None
    lists_other_users = bool(query.metadata) and not promises_to_filter(store)
    if lists_other_users:
        batch = max(batch, _LARGE_BATCH)
    found: list[T] = []
    skipped: list[str] = []
    done = 0
    while True:
        page = await _candidates(store, attrs.evolve(query, limit=batch, cursor=store_cursor), text)
        listings = [item for item in page.items if start is None or sort_key(item) <= start]
        # If an earlier call began this page, that call has reported the page's unreadable items.
        if len(listings) == len(page.items):
            skipped += page.skipped
        total = None if page.cursor else done + len(listings)
        for listing in listings:
            if (item := await examine(listing, skipped)) is not None:
                if len(found) == query.limit:
                    # Such a store's cursor may name another user's session, so it is left out.
                    resume_at = "" if lists_other_users else store_cursor or ""
                    return Page(
                        items=found, cursor=f"{cursor_at(listing)},{resume_at}", skipped=skipped
                    )
                found.append(item)
            done += 1
            if progress:
                progress(done, total)
        if page.cursor is None:
            return Page(items=found, skipped=skipped)
        store_cursor = page.cursor


async def all_listings(
    store: SessionStore, query: Query, skipped: list[str] | None = None
) -> AsyncIterator[Listing]:
    """Yield every session that matches a query, across all pages. The status is not checked."""
    query = attrs.evolve(query, limit=_LARGE_BATCH)
    while True:
        page = await _candidates(store, query)
        if skipped is not None:
            skipped += page.skipped
        for listing in page.items:
            yield listing
        if page.cursor is None:
            return
        query = attrs.evolve(query, cursor=page.cursor)


async def first_ids(store: SessionStore, query: Query) -> Page[str]:
    """Return the ids on a query's first page. This reads no session, even to learn its status."""

    async def id_of(listing: Listing, skipped: list[str]) -> str:
        return listing.id

    return await find_page(store, query, id_of, batch=query.limit + 1)


async def complete_id(store: SessionStore, query: Query) -> str:
    """Return the one id that starts with the query's prefix."""
    query = attrs.evolve(query, limit=10)
    page = await first_ids(store, query)
    if not page.items and query.trashed is False:
        # The caller will refuse a match in the trash, but can then say where it is.
        trash = await first_ids(store, attrs.evolve(query, trashed=True))
        if len(trash.items) == 1:
            page = trash
    if not page.items:
        raise SessionNotFound(f"No session's id starts with {query.prefix!r}. Check the id.")
    if len(page.items) > 1:
        matches = ", ".join([*page.items, "..."] if page.cursor else page.items)
        raise AmbiguousSession(f"{query.prefix!r} matches {matches}. Give more of the id.")
    return page.items[0]


async def _candidates(store: SessionStore, query: Query, text: str | None = None) -> Page[Listing]:
    """Return one of the store's pages, without the sessions whose metadata does not match."""
    wanted = query.metadata or {}
    store_filters = promises_to_filter(store)
    if not store_filters:
        query = attrs.evolve(query, metadata=None, status=None)
    if text is not None and isinstance(store, SearchableStore):
        page = await call_store(store.list_matching(text, query))
    else:
        page = await call_store(store.list(query))
    if not wanted:
        return page
    return Page(
        items=[listing for listing in page.items if matches_metadata(wanted, listing.metadata)],
        cursor=page.cursor,
        skipped=page.skipped if store_filters else (),
    )


def promises_to_filter(store: SessionStore) -> bool:
    """Return whether a store promises to filter by metadata and by status.

    A class with its own `list` does not inherit the promise. It may encrypt headers or summaries,
    and would then pass on a filter that nothing in the inner store matches.
    """
    lister = getattr(store.list, "__self__", None)  # a wrapper may have the inner store's method
    for cls in type(lister).__mro__:
        if "filters_by_metadata" in vars(cls):
            return bool(getattr(lister, "filters_by_metadata", False))
        if "list" in vars(cls) or "list_matching" in vars(cls):
            return False
    return False


async def describe(store: SessionStore, listing: Listing) -> SessionInfo:
    """Describe a listed session. If its summary has no status, the session is read, once."""
    summary = listing.summary
    if ListSummary(summary).status is None:
        summary = {**summary, "status": await _missing_status(store, listing)}
    return session_info(listing.header, summary)


async def _missing_status(store: SessionStore, listing: Listing) -> SessionStatus:
    """Work out a session's status from its entries, and keep it in the store or else in memory."""
    known: _KnownStatuses = {}
    with suppress(TypeError):  # a store may be unhashable, or take no weak reference
        known = _known_statuses.setdefault(store, known)
    if listing.id in known and known[listing.id][0] == listing.updated:
        return known[listing.id][1]
    try:
        entries = [*(await call_store(store.read(listing.id))).entries]
    except StoreUnavailable:
        raise
    except StoreError:  # a damaged session stays in the list, where its user can delete it
        return "unfinished"

    def read_and_free() -> SessionStatus:
        status = ListSummary(summarize(entries)).status
        clear_gradually(entries)
        return status or "empty"

    status = await asyncio.to_thread(read_and_free)
    if not await _keep_status(store, listing, status):
        known[listing.id] = listing.updated, status
    return status


async def _keep_status(store: SessionStore, listing: Listing, status: SessionStatus) -> bool:
    """Add a status to a stored summary, and return whether the store took it."""
    # A status that is unknown here is a later release's, and must stay.
    if "status" not in listing.summary and (replace := getattr(store, "replace_summary", None)):
        with suppress(StoreError):  # the store may be read-only
            return bool(await call_store(replace(listing, {**listing.summary, "status": status})))
    return False
