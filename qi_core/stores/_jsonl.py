"""Sessions as files in a folder that qi can share.

The lease keeps a second run out for a whole turn. The write lock is held for a moment, around
each change to a file, so that a rename from any process cannot lose an append.
"""

import asyncio
import hashlib
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from qi_core._session.usage import summarize
from qi_core._store import (
    Listing,
    Page,
    Query,
    Snapshot,
    admits,
    check_id,
    cut_page,
    merge_header,
    moment,
    read_cursor,
    refuse_address,
)
from qi_core._util import files
from qi_core._util.aio import uninterrupted
from qi_core._util.json import Json, discard, dump_line, loads
from qi_core.errors import LimitExceeded, StoreError
from qi_core.stores import _bulk, _jsonl_file, _refusals
from qi_core.stores._closing import Closing
from qi_core.stores._forks import ForkAware, watch_forks
from qi_core.stores._jsonl_file import Stamp, State
from qi_core.stores._jsonl_folder import LINE_BYTES, SessionFolder, unreadable

T = TypeVar("T")

_REMEMBERED = 10_000


class JsonlStore(Closing, ForkAware):
    """A `SessionStore` on a folder of JSON Lines files, which only their owner can read.

    It is safe across processes on one machine. An entry of more than `max_line_bytes` is
    refused, and a longer line in a file is reported as damage.
    """

    def __init__(self, folder: str | os.PathLike[str], *, max_line_bytes: int = LINE_BYTES) -> None:
        self._folder = SessionFolder(files.local_path(folder).absolute(), max_line_bytes)
        self._limit = max_line_bytes
        self._states: dict[str, State] = {}
        self._leases: dict[str, files.Lock] = {}
        """The sessions leased here, each with its write lock."""
        self._unsynced: dict[str, Mapping[str, Any]] = {}
        """The latest summary of each leased session that has appends not yet synced."""
        watch_forks(self)

    def _after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._leases, self._unsynced = {}, {}

    def __repr__(self) -> str:
        return f"JsonlStore({str(self._folder.path)!r})"

    @property
    def location(self) -> Path:
        """The folder, as an absolute path."""
        return self._folder.path

    def file_of(self, id: str) -> Path | None:
        """Return the file that holds a session, if there is one."""
        state = self._states.get(check_id(id))
        if state and state.path.exists():
            return state.path
        return self._folder.find(id)

    async def create(
        self,
        header: Mapping[str, Any],
        entries: Sequence[Mapping[str, Any]],
        *,
        summary: Mapping[str, Any],
    ) -> None:
        """Store a new session, whole or not at all. Raises `SessionExists` if the id is taken."""
        id = check_id(header["id"])

        def create() -> None:
            lines = [self._lines([header]), self._lines(entries)]
            with self._write_lock(id):
                if self.file_of(id):
                    raise _refusals.exists(id)
                path = self._folder.shelf(header) / _jsonl_file.file_name(id)
                files.replace(path, lines, mtime_ns=time.time_ns())
                state = State(path, _jsonl_file.stamp(path.stat()), lines[0], len(entries))
                self._remember(id, state)
                if id in self._leases:
                    self._unsynced[id] = summary  # the end of the lease indexes it
                else:
                    self._folder.index(id, state, summary)

        await self._in_thread(create)

    async def append(
        self,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        *,
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        """Add entries and replace the summary, or raise `Conflict` if `expect` is not the count."""
        lines = await _bulk.in_thread_if(_bulk.are_large(entries), lambda: self._lines(entries))

        def write(state: State) -> None:
            if state.revision != expect:
                raise _refusals.conflict(id, state.revision, expect)
            _jsonl_file.append(state, lines, len(entries))
            self._unsynced[id] = summary

        def wait_and_write() -> None:
            with self._write_lock(id):
                state = self._state(id)
                if state.outdated and state.revision == expect:
                    state = self._rewrite(id, state, loads(state.header))
                write(state)
                if id not in self._leases:
                    self._sync(id)

        # The usual case stays on the event loop: it neither waits, nor reads, nor syncs.
        lock, state = self._leases.get(id), self._states.get(id)
        try:
            if lock and state and len(lines) < _bulk.SMALL_BYTES and lock.try_acquire():
                try:
                    if not state.outdated and state.holds():
                        return write(state)
                finally:
                    lock.release()
        except OSError as error:
            raise self._failure(error) from error
        return await self._in_thread(wait_and_write)

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        """Return the header and the entries past the first `after`, or raise `SessionNotFound`.

        Lines that cannot be read are skipped, and named in `damage`.
        """

        def read() -> Snapshot:
            state = self._states.get(id)
            entries: Sequence[Json] = []
            revision = state.revision if state else 0  # read once: an append may be moving it
            if not (state and after >= revision and state.holds()):
                state, entries = self._scan(id, after)
                # An append may have moved the state on since the scan, too.
                revision = after + len(entries) if entries else min(state.revision, after)
            return Snapshot(
                header=loads(state.header),
                entries=entries,
                revision=revision,
                damage=state.damage,
            )

        return await self._in_thread(read)

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Merge keys into the header as `merge_header` does, and return the result.

        The file is replaced atomically, and moves to or from `.trash` with `trashed_at`.
        """

        def update() -> Json:
            self._path(id)  # before the lock, so that a wrong id leaves no lock file
            with self._write_lock(id):
                state, _ = self._scan(id)  # the clock behind a stamp is too coarse to trust here
                header = merge_header(loads(state.header), changes, only_if=only_if)
                if self._lines([header]) != state.header:
                    summary = {} if state.hollow else self._listed(id, state.path, state.stamp)[1]
                    self._folder.index(id, self._rewrite(id, state, header), summary)
                return header

        return await self._in_thread(update)

    async def list(self, query: Query) -> Page[Listing]:
        """Return one page of the sessions that pass the query, the one last added to first.

        A file that cannot be read is named in `skipped`. This may refresh the cache in `.index`.
        """
        start = read_cursor(query.cursor)

        def page() -> Page[Listing]:
            found: list[Listing] = []
            skipped: list[str] = []
            # Files that have no place in the order are named once, on the first page.
            for place, path, stamp in self._folder.newest_first(query, [] if start else skipped):
                if start and place >= start:
                    continue
                try:
                    header, summary = self._listed(place[1], path, stamp)
                except (OSError, StoreError) as error:
                    skipped.append(unreadable(path, error))
                    continue
                if admits(query, header):
                    found.append(Listing(header=header, summary=summary, updated=moment(place[0])))
                    if len(found) > query.limit:
                        break
            return cut_page(found, query.limit, skipped)

        return await self._in_thread(page)

    async def delete(self, id: str) -> None:
        """Remove a session and its blobs. Raises `SessionNotFound` if there is none."""

        def delete() -> None:
            with self._write_lock(id) as lock:
                if path := self.file_of(id):
                    path.unlink()
                self._states.pop(id, None)
                self._unsynced.pop(id, None)
                self._folder.forget(id)
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._folder.blobs(id))
                lock.remove()
            if path is None:
                raise _refusals.not_found(id)

        await self._in_thread(delete)

    @asynccontextmanager
    async def lease(self, id: str) -> AsyncIterator[None]:
        """Be the session's one writer, or raise `SessionBusy` at once.

        It is a lock on a file, so the holder's death frees it at once. Leaving syncs what was
        appended to the disk.
        """
        lease = self._folder.lock(id, "lease")
        try:
            if not lease.try_acquire():
                lease.close()
                raise _refusals.busy(id)
        except OSError as error:
            raise self._failure(error) from error

        def sync() -> None:
            with self._write_lock(id):
                self._sync(id)

        self._leases[id] = write_lock = self._write_lock(id)
        try:
            yield
        finally:
            try:
                if id in self._unsynced:
                    await self._in_thread(sync)
            finally:
                self._leases.pop(id, None)
                write_lock.close()
                lease.remove()
                lease.close()

    async def confirm_lease(self, id: str) -> None:
        """Do nothing, since a lease lasts as long as its holder."""

    async def make_durable(self, id: str) -> None:
        """Sync the session's file to the disk. Its blobs were synced when they were put."""

        def sync() -> None:
            with self._write_lock(id):  # or an update could move the file meanwhile
                files.sync(self._path(id))

        await self._in_thread(sync)

    async def put_blob(self, id: str, data: bytes) -> str:
        """Keep bytes for a session that need not exist yet. Returns their SHA-256, in hex."""

        def put() -> str:
            digest = hashlib.sha256(data).hexdigest()
            files.replace(self._folder.blobs(id) / digest, [data])
            return digest

        return await self._in_thread(put)

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        """Return the bytes that were put under this id, or None if they are not there."""
        return await self._in_thread(lambda: self._folder.blob(id, digest))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, work))
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> StoreError:
        place, cause = error.filename or self._folder.path, error.strerror or error
        usual = "Check the session folder's path, permissions and free space."
        return StoreError(f"Cannot use {place}: {cause}. {_refusals.remedy(error, usual)}")

    def _lines(self, objects: Sequence[Mapping[str, Any]]) -> bytes:
        lines = [dump_line(value) for value in objects]
        if lines and (longest := max(map(len, lines))) > self._limit:
            raise LimitExceeded(
                f"An entry of {longest:,} bytes is past the limit of {self._limit:,} for a "
                "session line. Store less, or raise JsonlStore's max_line_bytes."
            )
        return b"".join(lines)

    def _write_lock(self, id: str) -> files.Lock:
        return self._folder.lock(id, "write")

    def _path(self, id: str) -> Path:
        path = self.file_of(id)
        if path is None:
            raise _refusals.not_found(id)
        return path

    def _remember(self, id: str, state: State) -> None:
        if len(self._states) >= _REMEMBERED:
            self._states = {k: v for k, v in self._states.copy().items() if k in self._leases}
        self._states[id] = state

    def _scan(self, id: str, after: int = sys.maxsize) -> tuple[State, Sequence[Json]]:
        try:
            state, entries = _jsonl_file.scan(self._path(id), self._limit, after=after)
        except FileNotFoundError:  # it has just been moved to the trash, or out of it
            state, entries = _jsonl_file.scan(self._path(id), self._limit, after=after)
        self._remember(id, state)
        return state, entries

    def _state(self, id: str) -> State:
        state = self._states.get(id)
        return state if state and state.holds() else self._scan(id)[0]

    def _rewrite(self, id: str, state: State, header: Json) -> State:
        _jsonl_file.rewrite(state, header, self._limit)
        if (shelf := self._folder.shelf(header)) != self._folder.shelf(loads(state.header)):
            files.make_folder(shelf)
            os.rename(state.path, shelf / state.path.name)
        return self._scan(id)[0]

    def _sync(self, id: str) -> None:
        summary = self._unsynced.pop(id, None)
        if summary is not None:
            files.sync(self._path(id))
            state = self._states.get(id)
            if state and state.holds():
                with suppress(PermissionError):  # only a file's owner may set its time
                    _jsonl_file.touch(state)
                self._folder.index(id, state, summary)

    def _listed(self, id: str, path: str | Path, stamp: Stamp) -> tuple[Json, Mapping[str, Any]]:
        """Return a session's header and summary, reading its file only if nothing else has them."""
        state, summary = self._states.get(id), self._unsynced.get(id)
        if not (state and summary is not None and state.stamp == stamp):
            if known := self._folder.indexed(id, stamp):
                return known
            state, entries = _jsonl_file.scan(Path(path), self._limit)
            if state.hollow:
                raise StoreError(f"{path} is skipped: it has no header and no messages.")
            summary = summarize(entries)
            discard(entries)
            self._folder.index(id, state, summary)
        return loads(state.header), summary


def store_for_file(path: str | os.PathLike[str]) -> tuple[JsonlStore, str]:
    """Return a store on a file's folder, and the id under which that store finds this very file."""
    path = Path(os.path.realpath(os.path.expanduser(path)))
    store = JsonlStore(SessionFolder.of(path).path)
    try:
        state, _ = _jsonl_file.scan(path, store._limit, header_only=True)
    except OSError as error:
        refuse_address(str(path))
        raise StoreError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    id = loads(state.header)["id"]
    state.stamp = Stamp(0, 0, 0, 0)  # Only the header was read, so only the path may be relied on.
    store._remember(id, state)
    return store, id
