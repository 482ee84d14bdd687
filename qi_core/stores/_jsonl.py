"""Sessions as files in a folder that qi can share.

    <time>_<id>.jsonl     a session
    .trash/, .owned/      sessions that qi should not list
    .blobs/<id>/<digest>  large bodies
    .index/<id>.json      a cache of what `list` shows; safe to delete
    .locks/               one lease and one write lock for each session

The lease keeps a second run out for a whole turn. The write lock is held for a moment, around
each change to a file, so that a rename from any process cannot lose an append.
"""

import asyncio
import hashlib
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from qi_core._entries import summarize
from qi_core._json import Json, dump_line, dumps, loads
from qi_core._limits import MB
from qi_core._store import Listing, Page, Query, Snapshot, check_id, merge_header, paginate
from qi_core._tasks import uninterrupted
from qi_core.errors import LimitExceeded, StoreError
from qi_core.stores import _disk, _refusals, _session_file
from qi_core.stores._session_file import State

T = TypeVar("T")

_REMEMBERED = 10_000
_SMALL_BYTES = 256_000
"""An append up to this size takes less time than handing it to a thread would."""


class JsonlStore:
    """A `SessionStore` on a folder of JSON Lines files, which only their owner can read.

    It is safe across processes on one machine. An entry of more than `max_line_bytes` is
    refused, and a longer line in a file is reported as damage.
    """

    def __init__(self, folder: str | os.PathLike[str], *, max_line_bytes: int = 32 * MB) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._limit = max_line_bytes
        self._states: dict[str, State] = {}
        self._leases: dict[str, _disk.Lock] = {}
        """The sessions leased here, each with its write lock."""
        self._unsynced: dict[str, Mapping[str, Any]] = {}
        """The latest summary of each leased session that has appends not yet synced."""

    def __repr__(self) -> str:
        return f"JsonlStore({str(self._folder)!r})"

    def file_of(self, id: str) -> Path | None:
        """Return the file that holds a session, if there is one."""
        state = self._states.get(check_id(id))
        if state and state.path.exists():
            return state.path
        return next((path for found, path in self._files([]) if found == id), None)

    async def create(
        self,
        header: Mapping[str, Any],
        entries: Sequence[Mapping[str, Any]],
        *,
        summary: Mapping[str, Any],
    ) -> None:
        id = check_id(header["id"])

        def create() -> None:
            lines = [self._lines([header]), self._lines(entries)]
            with self._write_lock(id):
                if self.file_of(id):
                    raise _refusals.exists(id)
                path = self._shelf(header) / _session_file.file_name(id)
                _disk.replace(path, lines, mtime_ns=time.time_ns())
                state = State(path, _session_file.stamp(path.stat()), lines[0], len(entries))
                self._remember(id, state)
                if id in self._leases:
                    self._unsynced[id] = summary  # the end of the lease indexes it
                else:
                    self._index(id, state, summary)

        await self._in_thread(create)

    async def append(
        self,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        *,
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        lines = self._lines(entries)

        def write(state: State) -> None:
            if state.revision != expect:
                raise _refusals.conflict(id, state.revision, expect)
            _session_file.append(state, lines, len(entries))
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
            if lock and state and len(lines) < _SMALL_BYTES and lock.try_acquire():
                try:
                    if not state.outdated and state.holds():
                        return write(state)
                finally:
                    lock.release()
        except OSError as error:
            raise self._failure(error) from error
        return await self._in_thread(wait_and_write)

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        def read() -> Snapshot:
            state = self._states.get(id)
            entries: Sequence[Json] = ()
            revision = state.revision if state else 0  # read once: an append may be moving it
            if not (state and after >= revision and state.holds()):
                state, entries = self._scan(id)
                revision = len(entries)
            return Snapshot(
                header=loads(state.header),
                entries=list(entries[after:]),
                revision=revision,
                damage=state.damage,
            )

        return await self._in_thread(read)

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        def update() -> Json:
            self._path(id)  # before the lock, so that a wrong id leaves no lock file
            with self._write_lock(id):
                state, _ = self._scan(id)  # the clock behind a stamp is too coarse to trust here
                header = merge_header(loads(state.header), changes, only_if)
                if self._lines([header]) != state.header:
                    summary = self._listing(id, state.path).summary
                    self._index(id, self._rewrite(id, state, header), summary)
                return header

        return await self._in_thread(update)

    async def list(self, query: Query) -> Page:
        def page() -> Page:
            listings: dict[str, Listing] = {}
            skipped: MutableSequence[str] = []
            for id, path in self._files(skipped):
                if id in listings:
                    skipped.append(f"{path} is skipped: another file holds session {id}.")
                elif id.startswith(query.prefix):
                    try:
                        listings[id] = self._listing(id, path)
                    except (OSError, StoreError) as error:
                        skipped.append(str(error))
            return paginate(listings.values(), query, skipped)

        return await self._in_thread(page)

    async def delete(self, id: str) -> None:
        def delete() -> None:
            with self._write_lock(id) as lock:
                if path := self.file_of(id):
                    path.unlink()
                self._states.pop(id, None)
                self._unsynced.pop(id, None)
                self._index_file(id).unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._blobs(id))
                lock.remove()
            if path is None:
                raise _refusals.not_found(id)

        await self._in_thread(delete)

    @asynccontextmanager
    async def lease(self, id: str) -> AsyncIterator[None]:
        lease = _disk.Lock(self._folder / ".locks" / f"{check_id(id)}.lease")
        try:
            if not lease.try_acquire():
                lease.close()
                raise _refusals.busy(id)
        except OSError as error:
            raise self._failure(error) from error

        def sync() -> None:
            with self._write_lock(id):
                self._sync(id)

        self._leases[id] = self._write_lock(id)
        try:
            yield
        finally:
            try:
                if id in self._unsynced:
                    await self._in_thread(sync)
            finally:
                self._leases.pop(id).close()
                lease.remove()
                lease.close()

    async def put_blob(self, id: str, data: bytes) -> str:
        def put() -> str:
            digest = hashlib.sha256(data).hexdigest()
            _disk.replace(self._blobs(id) / digest, [data])
            return digest

        return await self._in_thread(put)

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        def get() -> bytes | None:
            # The digest comes from a file that anyone may have written, and becomes a path.
            if re.fullmatch("[0-9a-f]{64}", digest):
                with suppress(FileNotFoundError):
                    data = (self._blobs(id) / digest).read_bytes()
                    if hashlib.sha256(data).hexdigest() == digest:
                        return data
            return None

        return await self._in_thread(get)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, work))
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> StoreError:
        return StoreError(
            f"Cannot use {error.filename or self._folder}: {error.strerror or error}. "
            "Check the session folder's path, permissions and free space."
        )

    def _lines(self, objects: Sequence[Mapping[str, Any]]) -> bytes:
        lines = [dump_line(value) for value in objects]
        if lines and (longest := max(map(len, lines))) > self._limit:
            raise LimitExceeded(
                f"An entry of {longest:,} bytes is past the limit of {self._limit:,} for a "
                "session line. Store less, or raise JsonlStore's max_line_bytes."
            )
        return b"".join(lines)

    def _write_lock(self, id: str) -> _disk.Lock:
        return _disk.Lock(self._folder / ".locks" / f"{check_id(id)}.write")

    def _blobs(self, id: str) -> Path:
        return self._folder / ".blobs" / check_id(id)

    def _index_file(self, id: str) -> Path:
        return self._folder / ".index" / f"{id}.json"

    def _shelf(self, header: Mapping[str, Any]) -> Path:
        if header.get("trashed_at"):
            return self._folder / ".trash"
        return self._folder / ".owned" if header.get("owner") else self._folder

    def _files(self, skipped: MutableSequence[str]) -> Iterator[tuple[str, Path]]:
        """Yield every session's id and file: first those that have their id in their name."""
        renamed = []
        for folder in (self._folder, self._folder / ".owned", self._folder / ".trash"):
            with suppress(FileNotFoundError):
                for name in sorted(os.listdir(folder)):
                    if id := _session_file.id_in_name(name):
                        yield id, folder / name
                    elif name.endswith(".jsonl"):
                        renamed.append(folder / name)
        for path in renamed:
            try:
                state, _ = _session_file.scan(path, self._limit, header_only=True)
            except (OSError, StoreError) as error:
                skipped.append(str(error))
            else:
                yield loads(state.header)["id"], path

    def _path(self, id: str) -> Path:
        path = self.file_of(id)
        if path is None:
            raise _refusals.not_found(id)
        return path

    def _remember(self, id: str, state: State) -> None:
        if len(self._states) >= _REMEMBERED:
            self._states = {k: v for k, v in self._states.copy().items() if k in self._leases}
        self._states[id] = state

    def _scan(self, id: str) -> tuple[State, Sequence[Json]]:
        state, entries = _session_file.scan(self._path(id), self._limit)
        self._remember(id, state)
        return state, entries

    def _state(self, id: str) -> State:
        state = self._states.get(id)
        return state if state and state.holds() else self._scan(id)[0]

    def _rewrite(self, id: str, state: State, header: Json) -> State:
        _session_file.rewrite(state, header, self._limit)
        if (shelf := self._shelf(header)) != self._shelf(loads(state.header)):
            _disk.make_folder(shelf)
            os.rename(state.path, shelf / state.path.name)
        return self._scan(id)[0]

    def _sync(self, id: str) -> None:
        summary = self._unsynced.pop(id, None)
        if summary is not None:
            _disk.sync(self._path(id))
            state = self._states.get(id)
            if state and state.holds():
                with suppress(PermissionError):  # only a file's owner may set its time
                    _session_file.touch(state)
                self._index(id, state, summary)

    def _index(self, id: str, state: State, summary: Mapping[str, Any]) -> None:
        record = {"stamp": [*state.stamp], "header": loads(state.header), "summary": summary}
        with suppress(OSError):  # only a cache, and the folder may be read-only
            _disk.replace(self._index_file(id), [dumps(record)], durable=False)

    def _listing(self, id: str, path: Path) -> Listing:
        status = path.stat()
        updated = datetime.fromtimestamp(status.st_mtime, UTC)
        state, summary = self._states.get(id), self._unsynced.get(id)
        if not (state and summary is not None and state.holds()):
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = loads(self._index_file(id).read_bytes())
                if tuple(record["stamp"]) == _session_file.stamp(status):
                    return Listing(
                        header=record["header"], summary=record["summary"], updated=updated
                    )
            state, entries = _session_file.scan(path, self._limit)
            summary = summarize(entries)
            self._index(id, state, summary)
        return Listing(header=loads(state.header), summary=summary, updated=updated)


def store_for_file(path: str | os.PathLike[str]) -> tuple[JsonlStore, str]:
    """Return a store on a file's folder, and the id under which that store finds this very file."""
    path = Path(os.path.realpath(os.path.expanduser(path)))
    shelved = path.parent.name in (".trash", ".owned")
    store = JsonlStore(path.parent.parent if shelved else path.parent)
    try:
        state, _ = _session_file.scan(path, store._limit, header_only=True)
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    id = loads(state.header)["id"]
    state.stamp = _session_file.Stamp(
        0, 0, 0, 0
    )  # Only the header was read, so only the path may be relied on.
    store._remember(id, state)
    return store, id
