"""Sessions that last as long as the process."""

import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any

import attrs

from qi_core._store import Listing, Page, Query, Snapshot, check_id, merge_header
from qi_core._util.json import dumps, loads
from qi_core.stores import _bulk, _refusals
from qi_core.stores._closing import Closing
from qi_core.stores._forks import ForkAware, watch_forks

_FEW_SESSIONS = 500


@attrs.define
class _Record:
    # Held as bytes, so that no caller shares an object with the store.
    header: bytes
    entries: list[bytes]
    summary: bytes
    updated: datetime


class MemoryStore(Closing, ForkAware):
    """A `SessionStore` in memory. It writes nothing to disk."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._blobs: dict[str, dict[str, bytes]] = {}
        self._leased: set[str] = set()
        self._lock = threading.Lock()
        watch_forks(self)

    def _after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._leased, self._lock = set(), threading.Lock()

    def _record(self, id: str) -> _Record:
        if check_id(id) not in self._records:
            raise _refusals.not_found(id)
        return self._records[id]

    async def create(
        self,
        header: Mapping[str, Any],
        entries: Sequence[Mapping[str, Any]],
        *,
        summary: Mapping[str, Any],
    ) -> None:
        """Store a new session, whole or not at all. Raises `SessionExists` if the id is taken."""
        id = check_id(header["id"])
        record = _Record(dumps(header), await _dumped(entries), dumps(summary), datetime.now(UTC))
        if self._records.setdefault(id, record) is not record:
            raise _refusals.exists(id)

    async def append(
        self,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        *,
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        """Add entries and replace the summary, or raise `Conflict` if `expect` is not the count."""
        dumped = await _dumped(entries)
        with self._lock:
            record = self._record(id)
            if len(record.entries) != expect:
                raise _refusals.conflict(id, len(record.entries), expect)
            record.entries += dumped
            record.summary, record.updated = dumps(summary), datetime.now(UTC)

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        """Return the header and the entries past the first `after`, or raise `SessionNotFound`."""
        with self._lock:
            record = self._record(id)
            header, revision, wanted = record.header, len(record.entries), record.entries[after:]
        large = sum(map(len, wanted)) > _bulk.SMALL_BYTES
        entries = await _bulk.in_thread_if(large, lambda: [loads(it) for it in wanted])
        return Snapshot(header=loads(header), entries=entries, revision=revision)

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Merge keys into the header as `merge_header` does, and return the result."""
        with self._lock:
            record = self._record(id)
            header = merge_header(loads(record.header), changes, only_if=only_if)
            record.header = dumps(header)
            return header

    async def list(self, query: Query) -> Page[Listing]:
        """Return one page of the sessions that pass the query, the one last added to first."""
        records = tuple(self._records.values())
        listings = (
            Listing(header=loads(it.header), summary=loads(it.summary), updated=it.updated)
            for it in records
        )
        return await _bulk.in_thread_if(len(records) > _FEW_SESSIONS, lambda: query.page(listings))

    async def delete(self, id: str) -> None:
        """Remove a session and its blobs. Raises `SessionNotFound` if there is none."""
        with self._lock:
            self._blobs.pop(id, None)
            self._record(id)
            del self._records[id]

    @asynccontextmanager
    async def lease(self, id: str) -> AsyncIterator[None]:
        """Be the session's one writer, or raise `SessionBusy` at once."""
        with self._lock:
            if check_id(id) in self._leased:
                raise _refusals.busy(id)
            self._leased.add(id)
        try:
            yield
        finally:
            self._leased.discard(id)

    async def confirm_lease(self, id: str) -> None:
        """Do nothing, since a lease lasts as long as its holder."""

    async def make_durable(self, id: str) -> None:
        """Do nothing, since nothing in memory can survive a power cut."""

    async def put_blob(self, id: str, data: bytes) -> str:
        """Keep bytes for a session that need not exist yet. Returns their SHA-256, in hex."""
        digest = await _bulk.digest(data)
        self._blobs.setdefault(check_id(id), {})[digest] = data
        return digest

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        """Return the bytes that were put under this id, or None if they are not there."""
        return self._blobs.get(check_id(id), {}).get(digest)


async def _dumped(entries: Sequence[Mapping[str, Any]]) -> list[bytes]:
    return await _bulk.in_thread_if(_bulk.are_large(entries), lambda: [*map(dumps, entries)])
