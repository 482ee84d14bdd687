"""Searches the text of sessions.

A store's index only narrows down the candidates. The matching is done here, so that every store
gives the same results.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any

import attrs

from qi_core._session.log import call_store
from qi_core._session.tree import Tree
from qi_core._session.views import UserMessage, searchable_text
from qi_core._session_manager.info import SessionInfo, session_info
from qi_core._store import (
    Page,
    Query,
    SearchableStore,
    SessionStore,
    cursor_at,
    read_cursor,
    sort_key,
)
from qi_core._util.text_and_json import Json, clear_gradually, valid_unicode
from qi_core.errors import (
    InvalidInput,
    LimitExceeded,
    SessionNotFound,
    StoreError,
    StoreUnavailable,
)

Progress = Callable[[int, int | None], None]
"""A callback that gets the number of sessions done so far, and the total if that is known."""

_MAX_SEARCH_CHARS = 1000
_CANDIDATES_PER_PAGE = 500
_SNIPPET_MARGIN = 40
"""The number of characters that a snippet shows on each side of a match."""


@attrs.frozen(kw_only=True)
class SearchMatch:
    """A session that a search found, with details of its first matching entry."""

    session: SessionInfo
    """The description of the session."""
    count: int
    """How many of the session's entries match."""
    entry_id: str
    """The id of the first matching entry, which may be on any branch."""
    role: str
    """Who wrote the first matching entry: `user` or `assistant`."""
    time: datetime | None
    """When the first matching entry was written, if that was recorded."""
    snippet: str
    """The first match with some text around it, on one line."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with times in ISO 8601."""
        time = self.time and self.time.isoformat()
        return {**attrs.asdict(self), "session": self.session.to_dict(), "time": time}


async def search(
    store: SessionStore, text: str, query: Query, progress: Progress | None
) -> Page[SearchMatch]:
    """Return a page of the sessions in which the user or the model said some text.

    The page's cursor has two parts: the sort position of the next match, and the store's cursor
    for the page of candidates that has that match. So a match is neither repeated nor missed when
    sessions are added or deleted between two calls.
    """
    folded_text = _check_and_fold(text)
    list_candidates = (
        partial(store.list_matching, folded_text)
        if isinstance(store, SearchableStore)
        else store.list
    )
    position, _, rest = (query.cursor or "").partition(",")
    start = read_cursor(position if query.cursor else None)
    store_cursor = rest or None
    matches: list[SearchMatch] = []
    skipped: list[str] = []
    done = 0
    while True:
        page_query = attrs.evolve(query, limit=_CANDIDATES_PER_PAGE, cursor=store_cursor)
        page = await call_store(list_candidates(page_query))
        listings = [item for item in page.items if start is None or sort_key(item) <= start]
        # If an earlier call began this page, that call has reported the page's unreadable items.
        if len(listings) == len(page.items):
            skipped += page.skipped
        total = None if page.cursor else done + len(listings)
        for listing in listings:
            info = session_info(listing.header, listing.summary)
            if match := await _search_session(store, info, folded_text, skipped):
                if len(matches) == query.limit:
                    cursor = f"{cursor_at(listing)},{store_cursor or ''}"
                    return Page(items=matches, cursor=cursor, skipped=skipped)
                matches.append(match)
            done += 1
            if progress:
                progress(done, total)
        if page.cursor is None:
            return Page(items=matches, skipped=skipped)
        store_cursor = page.cursor


def _check_and_fold(text: str) -> str:
    """Return the search text in casefolded form, or raise if it is blank or too long."""
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput("There is nothing to search for. Give some text.")
    if len(text) > _MAX_SEARCH_CHARS:
        raise LimitExceeded(f"A search has a limit of {_MAX_SEARCH_CHARS:,} characters. Use fewer.")
    return valid_unicode(text).casefold()


async def _search_session(
    store: SessionStore, info: SessionInfo, folded_text: str, skipped: list[str]
) -> SearchMatch | None:
    """Read and search one session. If the session is unreadable, add the reason to `skipped`."""
    try:
        entries = [*(await call_store(store.read(info.id))).entries]
    except SessionNotFound:  # deleted since it was listed
        return None
    except StoreUnavailable:
        raise
    except StoreError as error:
        skipped.append(str(error))
        return None

    def search_and_free() -> SearchMatch | None:
        match = _search_entries(info, entries, folded_text)
        clear_gradually(entries)
        return match

    return await asyncio.to_thread(search_and_free)


def _search_entries(
    info: SessionInfo, entries: Iterable[Json], folded_text: str
) -> SearchMatch | None:
    """Look for casefolded text in what the user and the model said, on every branch."""
    matching = [
        entry for entry in Tree(entries) if folded_text in searchable_text(entry.view).casefold()
    ]
    if not matching:
        return None
    first = matching[0].view
    return SearchMatch(
        session=info,
        count=len(matching),
        entry_id=matching[0].id,
        role="user" if isinstance(first, UserMessage) else "assistant",
        time=first.time,
        snippet=_snippet(first.content, folded_text),
    )


def _snippet(text: str, folded_text: str) -> str:
    """Return the first match with the text around it, on one line."""
    # Folding can lengthen text (ß becomes ss), so the match may start earlier in the original.
    folded_start = text.casefold().find(folded_text)
    match_start = bisect_left(
        range(len(text)), folded_start, key=lambda length: len(text[:length].casefold())
    )
    start = max(match_start - _SNIPPET_MARGIN, 0)
    end = match_start + len(folded_text) + _SNIPPET_MARGIN
    snippet = " ".join(text[start:end].split())
    if start > 0:
        snippet = "…" + snippet
    if end < len(text):
        snippet += "…"
    return snippet
