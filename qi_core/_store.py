"""The contract between sessions and the place where they are kept."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, Protocol

import attrs

from qi_core.errors import InvalidInput

SESSION_ID = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def check_id(id: str) -> str:
    """Return a session id that is safe as a file name, or raise InvalidInput."""
    if not isinstance(id, str) or not SESSION_ID.fullmatch(id):
        raise InvalidInput(
            f"{id!r:.140} is not a session id. Use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit, and no '..'."
        )
    return id


@attrs.frozen(kw_only=True)
class Snapshot:
    """What `SessionStore.read` found. The caller owns the objects in it."""

    header: dict[str, Any]
    entries: Sequence[dict[str, Any]]
    revision: int
    """The number of entries in the whole session."""
    damage: Sequence[str] = ()
    """One message for each record that is kept but cannot be read."""


@attrs.frozen(kw_only=True)
class Query:
    """Which sessions to list. A session must pass every filter."""

    cwd: str | None = None
    """The header's `cwd` is this; None for any."""
    prefix: str = ""
    """The id starts with this."""
    trashed: bool = False
    """Whether the header has a `trashed_at`."""
    owner: str | None = None
    """The header's `owner` is this; None for the sessions that have no owner."""
    limit: int = 50
    cursor: str | None = None
    """The `cursor` of the page before."""


@attrs.frozen(kw_only=True)
class Listing:
    """One session in a list."""

    header: Mapping[str, Any]
    summary: Mapping[str, Any]
    updated: datetime
    """When the session was created or last appended to."""

    @property
    def id(self) -> str:
        return str(self.header["id"])


@attrs.frozen(kw_only=True)
class Page:
    """Part of a list, newest first."""

    items: Sequence[Listing]
    cursor: str | None = None
    """Where the next page starts; None on the last."""
    skipped: Sequence[str] = ()
    """One message for each thing in the store that could not be listed."""


class SessionStore(Protocol):
    """Keeps headers, entries and blobs, and knows nothing of what they mean.

    Headers, entries and summaries are JSON objects, whose strings may hold any character, NUL
    included. They come back equal to what went in. A header's `id` names the session.

    A method raises `SessionNotFound` for an id that was never created, except where it says
    otherwise, and `StoreError` when the storage fails. It must not block the event loop,
    and must bound its own waits: a run that is aborted still waits for its last write.

    A store that keeps files may add `file_of(id) -> Path | None`, for `Session.file`.
    """

    async def create(
        self,
        header: Mapping[str, Any],
        entries: Sequence[Mapping[str, Any]],
        *,
        summary: Mapping[str, Any],
    ) -> None:
        """Store a new session, whole or not at all. Raises `SessionExists` if the id is taken."""

    async def append(
        self,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        *,
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        """Add entries and replace the summary. Once this returns, they survive a process kill.

        Raises `Conflict`, and adds nothing, unless the session has exactly `expect` entries.
        A kill during the call may leave the first part of the batch.
        """

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        """Return the header and the entries past the first `after`. Never writes."""

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Merge keys into the header, and return the header as it then stands.

        None removes a key, and `id` cannot change. With `only_if`, nothing changes unless each
        of its keys has that value (None: is absent). This needs no lease, loses no concurrent
        append, and moves neither the revision nor the session's place in a list.
        """

    async def list(self, query: Query) -> Page:
        """Return one page, ordered by last append and then id, both descending."""

    async def delete(self, id: str) -> None:
        """Remove the session and its blobs for good. Blobs go even if it is not found."""

    def lease(self, id: str) -> AbstractAsyncContextManager[object]:
        """Be the session's one writer, across processes. The id need not exist yet.

        Entering raises `SessionBusy` at once if the lease is held. A holder's death frees it.
        By the time that leaving returns, what was appended survives a power cut too.
        """

    async def put_blob(self, id: str, data: bytes) -> str:
        """Keep bytes for a session that need not exist yet. Returns their SHA-256, in hex."""

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        """Return the bytes that were put under this id, or None if they are not there."""


def merge_header(
    header: Mapping[str, Any], changes: Mapping[str, Any], only_if: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the header as `SessionStore.update` leaves it."""
    if changes.get("id", header["id"]) != header["id"]:
        raise InvalidInput("A session's id cannot change. Fork the session instead.")
    if any(header.get(key) != value for key, value in (only_if or {}).items()):
        return dict(header)
    return {k: v for k, v in {**header, **changes}.items() if v is not None or k not in changes}


def paginate(listings: Iterable[Listing], query: Query, skipped: Sequence[str] = ()) -> Page:
    """Answer a query for a store that can name all of its sessions."""
    if query.limit < 1:
        raise InvalidInput(f"A page cannot hold {query.limit} sessions. Ask for at least 1.")

    def place(listing: Listing) -> str:
        return f"{listing.updated.timestamp():020.6f} {listing.id}"

    found = [
        listing
        for listing in listings
        if listing.id.startswith(query.prefix)
        and query.cwd in (None, listing.header.get("cwd"))
        and query.trashed == bool(listing.header.get("trashed_at"))
        and query.owner == listing.header.get("owner")
        and (query.cursor is None or place(listing) < query.cursor)
    ]
    found.sort(key=place, reverse=True)
    items = found[: query.limit]
    cursor = place(items[-1]) if len(found) > len(items) else None
    return Page(items=items, cursor=cursor, skipped=skipped)
