"""Searches the text of sessions.

A store's index only narrows down the candidates. The matching is done here, so that every store
gives the same results.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Any

import attrs

from qi_core._session.log import call_store
from qi_core._session.tree import Tree
from qi_core._session.views import UserMessage, searchable_text
from qi_core._session_manager.info import SessionInfo, session_info
from qi_core._session_manager.listing import Progress, describe, find_page
from qi_core._store import Listing, Page, Query, SessionStore
from qi_core._util.text_and_json import Json, clear_gradually, valid_unicode
from qi_core.errors import (
    InvalidInput,
    LimitExceeded,
    SessionNotFound,
    StoreError,
    StoreUnavailable,
)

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
    """Return a page of the sessions in which the user or the model said some text."""
    folded_text = _check_and_fold(text)
    examine = partial(_search_session, store, folded_text)
    return await find_page(
        store, query, examine, batch=_CANDIDATES_PER_PAGE, text=folded_text, progress=progress
    )


def _check_and_fold(text: str) -> str:
    """Return the search text in casefolded form, or raise if it is blank or too long."""
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput("There is nothing to search for. Give some text.")
    if len(text) > _MAX_SEARCH_CHARS:
        raise LimitExceeded(f"A search has a limit of {_MAX_SEARCH_CHARS:,} characters. Use fewer.")
    return valid_unicode(text).casefold()


async def _search_session(
    store: SessionStore, folded_text: str, listing: Listing, skipped: list[str]
) -> SearchMatch | None:
    """Read and search one session. If the session is unreadable, add the reason to `skipped`."""
    try:
        entries = [*(await call_store(store.read(listing.id))).entries]
    except SessionNotFound:  # deleted since it was listed
        return None
    except StoreUnavailable:
        raise
    except StoreError as error:
        skipped.append(str(error))
        return None
    info = session_info(listing.header, listing.summary)

    def search_and_free() -> SearchMatch | None:
        match = _search_entries(info, entries, folded_text)
        clear_gradually(entries)
        return match

    match = await asyncio.to_thread(search_and_free)
    # Only a match is worth reading again, for a status that its summary lacks.
    return match and attrs.evolve(match, session=await describe(store, listing))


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
