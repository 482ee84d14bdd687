"""The contract between sessions and the place where they are kept."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

import attrs

from qi_core.errors import InvalidInput

T = TypeVar("T")

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)

SESSION_ID = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def check_id(id: str) -> str:
    """Return a session id that is safe as a file name, or raise InvalidInput."""
    if not isinstance(id, str) or not SESSION_ID.fullmatch(id):
        refuse_address(str(id))
        raise InvalidInput(
            f"{id!r:.140} is not a session id. Use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit, and no '..'."
        )
    return id


def refuse_address(given: str) -> None:
    """Call this before an error would show an id or a path, since an address has a password."""
    if re.search(r"://|:/[^/]*@|password=", given):  # a Path makes "://" into ":/"
        raise InvalidInput(
            "That is a store's address, not a session. Give it to --store, or to open_store()."
        ) from None


@attrs.frozen(kw_only=True)
class Snapshot:
    """What `SessionStore.read` found. The caller owns the objects in it."""

    header: dict[str, Any]
    entries: Sequence[dict[str, Any]]
    """Those past the first `after`, oldest first."""
    revision: int
    """The number of entries in the whole session."""
    damage: Sequence[str] = ()
    """One message for each record that is kept but cannot be read."""


@attrs.frozen(kw_only=True)
class Listing:
    """One session in a store's list."""

    header: Mapping[str, Any]
    summary: Mapping[str, Any]
    """The one that was last given to `create` or `append`."""
    updated: datetime
    """When the session was created or last appended to, with a time zone."""

    @property
    def id(self) -> str:
        """The session's id, from its header."""
        return str(self.header["id"])


@attrs.frozen(kw_only=True)
class Page(Generic[T]):
    """Part of a list, newest first."""

    items: Sequence[T]
    cursor: str | None = None
    """Where the next page starts; None on the last."""
    skipped: Sequence[str] = ()
    """One message for each thing that belongs in this part, but could not be read."""


@attrs.frozen(kw_only=True)
class Query:
    """Which sessions to list. A session must pass every filter."""

    cwd: str | None = None
    """The header's `cwd` is this; None for any."""
    prefix: str = ""
    """The id starts with this, in this case."""
    trashed: bool | None = False
    """Whether the header has a `trashed_at`; None for either."""
    owner: str | None = None
    """The header's `owner` is this; None for the sessions that have no owner."""
    limit: int = 50
    """The most sessions that the page may have."""
    cursor: str | None = None
    """The `cursor` of the page before."""

    def __attrs_post_init__(self) -> None:
        if self.limit < 1:
            raise InvalidInput(f"A page cannot hold {self.limit} sessions. Ask for at least 1.")

    def page(self, listings: Iterable[Listing]) -> Page[Listing]:
        """Filter, order and cut: all of `list`, for a store that can name its sessions."""
        start = read_cursor(self.cursor)
        found = [
            listing
            for listing in listings
            if admits(self, listing.header) and (start is None or sort_key(listing) < start)
        ]
        found.sort(key=sort_key, reverse=True)
        return cut_page(found, self.limit)


class SessionStore(Protocol):
    """Keeps headers, entries and blobs, and knows nothing of what they mean.

    Headers, entries and summaries are JSON objects, whose strings may hold any character, NUL
    included. They come back equal to what went in. A header's `id` names the session.
    `Sessions` passes only ids of letters, digits, '.', '_' and '-', which are safe as file names.

    A method raises `SessionNotFound` for an id that was never created, except where it says
    otherwise, and `StoreError` when the storage fails. It must not block the event loop,
    and must bound its own waits: a run that is aborted still waits for its last write.

    Later abilities come as optional members, never as required ones: see `DurableStore`,
    `LeaseCheckingStore`, `LocalStore` and `SearchableStore`. A store may also have
    `file_of(id) -> Path | None`, which gives `Session.file`. `qi_core.testing.store_checks` tests
    this contract, except for the power cut, the bounded waits and the event loop.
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
        That must hold between writers that have no lease, too. A kill during the call may leave
        the first part of the batch. An empty batch is checked like any other.
        """

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        """Return the header and the entries past the first `after`. Never writes.

        `after` may be past the end, up to 2**31 - 1, which asks for the header alone.
        """

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Merge keys into the header, and return the header as it then stands.

        None removes a key, and `id` cannot change. With `only_if`, nothing changes unless each
        of its keys has that value (None: is absent). This needs no lease, loses no concurrent
        append, and moves neither the revision nor the session's place in a list.
        """

    async def list(self, query: Query) -> Page[Listing]:
        """Return one page, ordered by last append and then id, both descending."""

    async def delete(self, id: str) -> None:
        """Remove the session and its blobs, but not its lease. Blobs go even if it is not found."""

    def lease(self, id: str) -> AbstractAsyncContextManager[object]:
        """Be the session's one writer, across processes. The id need not exist yet.

        Entering raises `SessionBusy` at once if the lease is held. A holder keeps it for as long
        as it lives, and its death frees it, at once or within a time that the store states.
        By the time that leaving returns, what was appended survives a power cut too.
        """

    async def put_blob(self, id: str, data: bytes) -> str:
        """Keep bytes for a session that need not exist yet. Returns their SHA-256, in hex."""

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        """Return the bytes that were put under this id, or None if they are not there."""


@runtime_checkable
class SearchableStore(SessionStore, Protocol):
    """A store with an index, which saves `Sessions.search` from reading every session."""

    async def list_matching(self, text: str, query: Query) -> Page[Listing]:
        """Do as `list` does, but leave out sessions that cannot match.

        A session matches if `text`, which is casefolded, is in `content.casefold()` for an entry
        whose `content` is a string. Returning too many is harmless: the caller checks each.
        """


@runtime_checkable
class DurableStore(SessionStore, Protocol):
    """A store that can make a session survive a power cut while its lease is held.

    The runtime needs that before each tool call that changes something or was approved. On a
    store without this method, it leaves the lease and takes it again, which takes longer.
    """

    async def make_durable(self, id: str) -> None:
        """Return once the session's entries and blobs would survive a power cut.

        The caller holds the lease, and keeps it. A store whose every write is durable does nothing.
        """


@runtime_checkable
class LeaseCheckingStore(SessionStore, Protocol):
    """A store that can tell a holder whether its lease has been taken over.

    The runtime asks just before each tool call. On a store without this method, it appends an
    empty batch and reads the revision, which shows a takeover once the new holder has appended.
    """

    async def confirm_lease(self, id: str) -> None:
        """Raise `Conflict` if the lease that the caller took has passed to another holder.

        A store whose leases last as long as their holders does nothing.
        """


@runtime_checkable
class LocalStore(SessionStore, Protocol):
    """A store that keeps sessions in files on this machine."""

    @property
    def location(self) -> Path:
        """The absolute path of its folder or file, which need not exist yet.

        `load_runtime` hides it from sandboxed commands, which could otherwise approve themselves.
        """


def merge_header(
    header: Mapping[str, Any],
    changes: Mapping[str, Any],
    *,
    only_if: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return a new header, as `SessionStore.update` leaves it.

    A change to None removes its key. Nothing changes unless each key of `only_if` has that value.
    Raises `InvalidInput` for a change of `id`.
    """
    if changes.get("id", header["id"]) != header["id"]:
        raise InvalidInput("A session's id cannot change. Fork the session instead.")
    if any(header.get(key) != value for key, value in (only_if or {}).items()):
        return dict(header)
    return {k: v for k, v in {**header, **changes}.items() if v is not None or k not in changes}


def admits(query: Query, header: Mapping[str, Any]) -> bool:
    """Whether a session passes the query's filters."""
    return bool(
        header["id"].startswith(query.prefix)
        and query.cwd in (None, header.get("cwd"))
        and query.trashed in (None, bool(header.get("trashed_at")))
        and query.owner == header.get("owner")
    )


def moment(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def sort_key(listing: Listing) -> tuple[int, str]:
    """What a list is ordered by."""
    return (listing.updated - _EPOCH) // _MICROSECOND, listing.id


def cursor_at(listing: Listing) -> str:
    return "{}_{}".format(*sort_key(listing))


def cut_page(found: Sequence[Listing], limit: int, skipped: Sequence[str] = ()) -> Page[Listing]:
    """Make a page of listings in order. One past the limit shows that another page follows."""
    cursor = cursor_at(found[limit - 1]) if len(found) > limit else None
    return Page(items=found[:limit], cursor=cursor, skipped=skipped)


def read_cursor(cursor: str | None) -> tuple[int, str] | None:
    """Return the place of the listing that `cursor_at` was given."""
    if cursor is None:
        return None
    if match := re.fullmatch(rf"(-?[0-9]{{1,18}})_({SESSION_ID.pattern})", cursor):
        return int(match[1]), match[2]
    raise InvalidInput(f"{cursor!r:.60} is not a cursor. Use that of the page before.")
