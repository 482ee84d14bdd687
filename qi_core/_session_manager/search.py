"""Searching sessions. A store's index only narrows them down, so all stores find the same."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any

import attrs

from qi_core._session.entry_format import NARRATION, qi_fields, read_time
from qi_core._session.log import call_store
from qi_core._session.tree import Tree
from qi_core._session_manager.info import SessionInfo, describe
from qi_core._store import (
    Page,
    Query,
    SearchableStore,
    SessionStore,
    cursor_at,
    read_cursor,
    sort_key,
)
from qi_core._util.text_and_json import Json, as_text, clear_gradually, valid_unicode
from qi_core.errors import (
    InvalidInput,
    LimitExceeded,
    SessionNotFound,
    StoreError,
    StoreUnavailable,
)

_SOUGHT_CHARS = 1000
_CANDIDATES = 500
_AROUND = 40
"""The characters that a snippet has on each side of a match."""


@attrs.frozen(kw_only=True)
class SearchMatch:
    """A session that a search found, and the first of its entries that match."""

    session: SessionInfo
    count: int
    """How many of its entries match."""
    entry_id: str
    role: str
    """`user` or `assistant`."""
    time: datetime | None
    snippet: str
    """The match with some text around it, on one line."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with times in ISO 8601."""
        time = self.time and self.time.isoformat()
        return {**attrs.asdict(self), "session": self.session.to_dict(), "time": time}


async def search(
    store: SessionStore, text: str, query: Query, progress: Callable[[int, int | None], None] | None
) -> Page[SearchMatch]:
    """Our cursor is the place of the next match, and the store's cursor for the page it is on.

    So sessions that come and go between two calls make no match appear twice, or not at all.
    """
    sought = _sought(text)
    candidates = (
        partial(store.list_matching, sought) if isinstance(store, SearchableStore) else store.list
    )
    mark, _, rest = (query.cursor or "").partition(",")
    start, cursor = read_cursor(mark if query.cursor else None), rest or None
    matches: list[SearchMatch] = []
    skipped: list[str] = []
    done = 0
    while True:
        page = await call_store(candidates(attrs.evolve(query, limit=_CANDIDATES, cursor=cursor)))
        listings = [it for it in page.items if start is None or sort_key(it) <= start]
        skipped += page.skipped if len(listings) == len(page.items) else ()  # else told already
        total = None if page.cursor else done + len(listings)
        for listing in listings:
            info = describe(listing.header, listing.summary)
            if found := await _look_in(store, info, sought, skipped):
                if len(matches) == query.limit:
                    cursor = f"{cursor_at(listing)},{cursor or ''}"
                    return Page(items=matches, cursor=cursor, skipped=skipped)
                matches.append(found)
            done += 1
            if progress:
                progress(done, total)
        if page.cursor is None:
            return Page(items=matches, skipped=skipped)
        cursor = page.cursor


def _sought(text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput("There is nothing to search for. Give some text.")
    if len(text) > _SOUGHT_CHARS:
        raise LimitExceeded(f"A search has a limit of {_SOUGHT_CHARS:,} characters. Use fewer.")
    return valid_unicode(text).casefold()


async def _look_in(
    store: SessionStore, info: SessionInfo, sought: str, skipped: list[str]
) -> SearchMatch | None:
    try:
        entries = [*(await call_store(store.read(info.id))).entries]
    except SessionNotFound:  # deleted since it was listed
        return None
    except StoreUnavailable:
        raise
    except StoreError as error:
        skipped.append(str(error))
        return None

    def look() -> SearchMatch | None:
        found = _match(info, entries, sought)
        clear_gradually(entries)
        return found

    return await asyncio.to_thread(look)


def _match(session: SessionInfo, entries: Iterable[Json], sought: str) -> SearchMatch | None:
    """Look for casefolded text in what the user and the model said, on every branch."""
    found = [
        entry
        for entry in Tree(entries)
        if _speaker(entry._data)
        and isinstance(content := entry._data.get("content"), str)
        and sought in content.casefold()
    ]
    if not found:
        return None
    data = found[0]._data
    return SearchMatch(
        session=session,
        count=len(found),
        entry_id=found[0].id,
        role=_speaker(data),
        time=read_time(data.get("ts")),
        snippet=_snippet(as_text(data["content"]), sought),
    )


def _speaker(data: Json) -> str:
    if data.get("type") == "message":
        spoken = data.get("role") in ("user", "assistant") and not qi_fields(data).get("empty")
        return data["role"] if spoken else ""
    return "assistant" if data.get("custom_type") == NARRATION else ""


def _snippet(text: str, sought: str) -> str:
    # Folding can lengthen text (ß becomes ss), so the place in the original must be looked for.
    folded = text.casefold().find(sought)
    start = bisect_left(range(len(text)), folded, key=lambda end: len(text[:end].casefold()))
    first, last = max(start - _AROUND, 0), start + len(sought) + _AROUND
    return "…" * (first > 0) + " ".join(text[first:last].split()) + "…" * (last < len(text))
