"""Reaching a SQLite file: threads, transactions, the schema, locks and errors."""

import asyncio
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from qi_core._util import files
from qi_core._util.aio import uninterrupted
from qi_core.errors import ConfigError, StoreError, StoreUnavailable
from qi_core.stores import _refusals, _sql
from qi_core.stores._forks import ForkAware, watch_forks

T = TypeVar("T")

_FORK_WAIT_SECONDS = 1
"""How long a fork waits for a transaction, which may itself be waiting for the forking thread."""


class _Lane(ForkAware):
    """A connection, and the one thread that uses it.

    That is not a thread of the loop's own pool, which waiting for the write lock would use up.
    SQLite's locks do not survive a fork, and a child that used or closed the connection could
    damage the file. So it is closed before a fork, and each process opens its own afterwards.
    """

    def __init__(self) -> None:
        self.connection: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "qi sqlite")
        self._in_use = threading.Lock()
        self._paused_by: int | None = None
        """The thread that keeps the lane idle while it forks."""
        self.forked_in_use = False
        watch_forks(self)

    async def run(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with self._in_use:
                return work()

        return await uninterrupted(asyncio.wrap_future(self._thread.submit(run)))

    @property
    def is_open(self) -> bool:
        return self.connection is not None and not self.forked_in_use

    def close(self) -> None:
        if self.connection and self.is_open:
            self.connection.close()
            self.connection = None

    def _before_fork(self) -> None:
        if self._in_use.acquire(timeout=_FORK_WAIT_SECONDS):
            self._paused_by = threading.get_ident()
            self.close()

    def _after_fork(self, *, in_child: bool) -> None:
        was_paused = self._paused_by == threading.get_ident()
        if in_child:
            self.forked_in_use |= not was_paused and self._in_use.locked()
            self._thread = ThreadPoolExecutor(1, "qi sqlite")
            self._in_use, self._paused_by = threading.Lock(), None
        elif was_paused:
            self._paused_by = None
            self._in_use.release()


class Database:
    """Runs functions off the event loop, each in a transaction. It connects on first use."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        if sqlite3.sqlite_version_info < (3, 34):
            raise ConfigError(
                f"SqliteStore needs SQLite 3.34, and this Python has {sqlite3.sqlite_version}. "
                "Upgrade it, or use another store."
            )
        self.path = path
        self._locks = Path(f"{path}-locks")
        self._migrations = migrations
        # Two, so that reading a long session does not hold up the appends of others.
        self._reader, self._writer = _Lane(), _Lane()
        for lane in (self._reader, self._writer):
            weakref.finalize(self, lane.close)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._transact(self._reader, "BEGIN", work)

    async def write(self, work: Callable[[sqlite3.Connection], T], *, sync: bool) -> T:
        """A commit survives a kill. To survive a power cut it needs a sync, now or later."""
        result = await self._transact(self._writer, "BEGIN IMMEDIATE", work)
        if sync:
            await self.sync()
        return result

    async def sync(self) -> None:
        # What has left the write-ahead log was synced on its way out.
        with self._translating(), suppress(FileNotFoundError):
            await uninterrupted(asyncio.to_thread(files.sync, Path(f"{self.path}-wal")))

    def try_lock(self, name: str) -> files.Lock | None:
        lock = files.Lock(self._locks / name)
        with self._translating():
            if lock.try_acquire():
                return lock
        lock.close()
        return None

    async def aclose(self) -> None:
        for lane in (self._reader, self._writer):
            if lane.is_open:
                await lane.run(lane.close)

    async def _transact(
        self, lane: _Lane, begin: str, work: Callable[[sqlite3.Connection], T]
    ) -> T:
        def transact() -> T:
            connect = self._open_to_write if lane is self._writer else self._open_to_read
            lane.connection = lane.connection or connect()
            if lane.connection is None:
                with closing(sqlite3.connect(":memory:")) as empty:
                    empty.executescript(";".join(self._migrations))
                    return work(empty)
            with lane.connection as db:
                db.execute(begin)
                self._migrations_due(db)  # a later release may have been here meanwhile
                return work(db)

        if self._reader.forked_in_use or self._writer.forked_in_use:
            raise StoreError(
                "This SqliteStore was in a long transaction when the process forked, so the child "
                "cannot use it. Fork while the store is idle, or start the child with spawn."
            )
        with self._translating():
            return await lane.run(transact)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path, timeout=files.LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _open_to_read(self) -> sqlite3.Connection | None:
        """Return None where our tables are missing. Only a migration changes the file."""
        if not self.path.exists():
            return None
        with closing(self._connect()) as db:
            if not _has_tables(db):
                return None
            due = self._migrations_due(db)
        return self._open_to_write() if due else self._connect()

    def _open_to_write(self) -> sqlite3.Connection:
        with ExitStack() as locked, ExitStack() as cleanup:
            try:  # a lock of our own, so that two processes do not both find migrations due
                locked.enter_context(files.Lock(self._locks / "setup"))
            except StoreError as error:  # its holder is itself waiting for the database
                raise self._busy() from error
            with suppress(FileExistsError):
                self.path.touch(0o600, exist_ok=False)
                files.sync(self.path.parent)
            db = cleanup.enter_context(closing(self._connect()))
            due = self._migrations_due(db) if _has_tables(db) else self._migrations
            _use_wal(db)
            if due:
                version = f"UPDATE qi_schema SET version = {len(self._migrations)}"
                db.executescript(";".join(["BEGIN IMMEDIATE", *due, version, "COMMIT"]))
            cleanup.pop_all()
        return db

    def _migrations_due(self, db: sqlite3.Connection) -> Sequence[str]:
        [(version,)] = db.execute("SELECT version FROM qi_schema")
        return _sql.steps_due(version, self._migrations, str(self.path))

    def _busy(self) -> StoreUnavailable:
        return StoreUnavailable(
            f"{self.path} has been locked for {files.LOCK_SECONDS} s. "
            "Resume or end the process that holds it."
        )

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if _is_busy(error):
                raise self._busy() from error
            cause = getattr(error, "strerror", None) or error
            remedy = _refusals.remedy(error, "Check the path, permissions and free space.")
            raise StoreError(f"Cannot use {self.path}: {cause}. {remedy}") from error


def _has_tables(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'qi_schema'").fetchall())


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _use_wal(db: sqlite3.Connection) -> None:
    """Wait for a host's transaction by trying again.

    SQLite's own wait would fail at once behind a writer, and lock the host out behind a reader.
    """
    deadline = time.monotonic() + files.LOCK_SECONDS
    db.execute("PRAGMA busy_timeout = 0")
    while True:
        try:
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            break
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
    db.execute(f"PRAGMA busy_timeout = {files.LOCK_SECONDS * 1000:.0f}")
