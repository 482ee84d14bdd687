"""Sessions in a SQLite database.

Leases are file locks in a folder beside the database, so that a holder's death frees one at once.
"""

import hashlib
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qi_core._store import Listing, Page, Query, Snapshot, check_id, merge_header
from qi_core._util import files
from qi_core._util.json import Json, loads
from qi_core.errors import ConfigError
from qi_core.stores import _refusals, _sql
from qi_core.stores._closing import Closing
from qi_core.stores._forks import ForkAware, watch_forks

if TYPE_CHECKING:
    from sqlite3 import Connection

MIGRATIONS = (
    """
    CREATE TABLE qi_schema (version INTEGER NOT NULL);
    INSERT INTO qi_schema VALUES (0);
    CREATE TABLE qi_sessions (
        key INTEGER PRIMARY KEY,
        namespace TEXT NOT NULL,
        id TEXT NOT NULL,
        header TEXT NOT NULL,
        summary TEXT NOT NULL,
        revision INTEGER NOT NULL,
        updated INTEGER NOT NULL,
        project TEXT NOT NULL,
        owner TEXT NOT NULL,
        trashed INTEGER NOT NULL,
        UNIQUE (namespace, id)
    );
    CREATE INDEX qi_sessions_by_time ON qi_sessions (namespace, owner, updated, id);
    CREATE INDEX qi_sessions_by_project ON qi_sessions (namespace, owner, project, updated, id);
    CREATE TABLE qi_entries (
        key INTEGER PRIMARY KEY,
        session INTEGER NOT NULL REFERENCES qi_sessions,
        number INTEGER NOT NULL,
        entry TEXT NOT NULL,
        UNIQUE (session, number)
    );
    CREATE VIRTUAL TABLE qi_search USING fts5 (
        folded, tokenize = 'trigram case_sensitive 1', detail = none, columnsize = 0
    );
    CREATE TABLE qi_blobs (
        namespace TEXT NOT NULL,
        id TEXT NOT NULL,
        digest TEXT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (namespace, id, digest)
    );
    """,
)
"""Each takes the schema to the next version. Add to these, and never change one."""

_MATCHING = """key IN (
    SELECT session FROM qi_entries
    WHERE key IN (SELECT rowid FROM qi_search WHERE qi_search MATCH :sought))"""


class SqliteStore(Closing, ForkAware):
    """A `SessionStore` in a SQLite file, which is safe across the processes of one machine.

    It makes the file, for its owner alone, or adds its `qi_` tables to one that exists, and puts
    it in WAL mode. Stores with different namespaces share nothing but the file.
    """

    def __init__(self, path: str | os.PathLike[str], *, namespace: str = "default") -> None:
        from qi_core.stores._sqlite_file import Database

        if os.fspath(path) in ("", ":memory:"):
            raise ConfigError("SqliteStore needs a file. Give a path, or use MemoryStore().")
        self._namespace = _sql.check_namespace(namespace)
        self._db = Database(Path(os.path.realpath(files.local_path(path))), MIGRATIONS)
        self._leased: set[str] = set()
        watch_forks(self)

    def _after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._leased = set()

    def __repr__(self) -> str:
        return f"SqliteStore({str(self._db.path)!r}, namespace={self._namespace!r})"

    @property
    def location(self) -> Path:
        """The database file, as an absolute path."""
        return self._db.path

    async def aclose(self) -> None:
        """Close the connections. Another use opens them again."""
        await self._db.aclose()

    async def create(
        self,
        header: Mapping[str, Any],
        entries: Sequence[Mapping[str, Any]],
        *,
        summary: Mapping[str, Any],
    ) -> None:
        """Store a new session, whole or not at all. Raises `SessionExists` if the id is taken."""
        id = check_id(header["id"])

        def create(db: "Connection") -> None:
            added = db.execute(
                """INSERT INTO qi_sessions VALUES
                (NULL, :namespace, :id, :header, '{}', 0, 0, :project, :owner, :trashed)
                ON CONFLICT (namespace, id) DO NOTHING""",
                {"namespace": self._namespace, "id": id, **_sql.header_columns(header)},
            )
            if not added.rowcount:
                raise _refusals.exists(id)
            self._add(db, id, entries, 0, summary)

        await self._db.write(create, sync=id not in self._leased)

    async def append(
        self,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        *,
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        """Add entries and replace the summary, or raise `Conflict` if `expect` is not the count."""
        await self._db.write(
            lambda db: self._add(db, id, entries, expect, summary), sync=id not in self._leased
        )

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        """Return the header and the entries past the first `after`, or raise `SessionNotFound`."""

        def read(db: "Connection") -> Snapshot:
            key, header, revision = self._session(db, id)
            rows = db.execute(
                """SELECT CAST(entry AS BLOB) FROM qi_entries
                WHERE session = ? AND number >= ? ORDER BY number""",
                (key, after),
            )
            entries = [loads(entry) for (entry,) in rows]
            return Snapshot(header=loads(header.encode()), entries=entries, revision=revision)

        return await self._db.read(read)

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Merge keys into the header as `merge_header` does, and return the result."""

        def update(db: "Connection") -> Json:
            key, old, _ = self._session(db, id)
            header = merge_header(loads(old.encode()), changes, only_if=only_if)
            db.execute(
                """UPDATE qi_sessions
                SET header = :header, project = :project, owner = :owner, trashed = :trashed
                WHERE key = :key""",
                {"key": key, **_sql.header_columns(header)},
            )
            return header

        return await self._db.write(update, sync=True)

    async def list(self, query: Query) -> Page[Listing]:
        """Return one page of the sessions that pass the query, the one last added to first."""
        return await self._page(query)

    async def list_matching(self, text: str, query: Query) -> Page[Listing]:
        """Do as `list` does, but leave out sessions that the index shows cannot have this text."""
        sought = _indexed(text)
        trigrams = {sought[i : i + 3].replace('"', '""') for i in range(len(sought) - 2)}
        if not trigrams:
            return await self._page(query)
        return await self._page(query, _MATCHING, sought=" ".join(f'"{it}"' for it in trigrams))

    async def delete(self, id: str) -> None:
        """Remove a session and its blobs. Raises `SessionNotFound` if there is none."""

        def delete(db: "Connection") -> int:
            named = (self._namespace, check_id(id))
            session = "SELECT key FROM qi_sessions WHERE namespace = ? AND id = ?"
            entries = f"SELECT key FROM qi_entries WHERE session = ({session})"
            db.execute("DELETE FROM qi_blobs WHERE namespace = ? AND id = ?", named)
            db.execute(f"DELETE FROM qi_search WHERE rowid IN ({entries})", named)
            db.execute(f"DELETE FROM qi_entries WHERE session = ({session})", named)
            return db.execute(f"DELETE FROM qi_sessions WHERE key = ({session})", named).rowcount

        if not await self._db.write(delete, sync=True):
            raise _refusals.not_found(id)

    @asynccontextmanager
    async def lease(self, id: str) -> AsyncIterator[None]:
        """Be the session's one writer, or raise `SessionBusy` at once.

        It is a lock on a file beside the database, so the holder's death frees it at once. Leaving
        syncs what was appended to the disk.
        """
        name = hashlib.sha256(f"{self._namespace}/{check_id(id)}".encode()).hexdigest()
        lock = self._db.try_lock(name)
        if lock is None:
            raise _refusals.busy(id)
        self._leased.add(id)
        try:
            yield
        finally:
            try:
                await self._db.sync()
            finally:
                self._leased.discard(id)
                lock.remove()
                lock.close()

    async def confirm_lease(self, id: str) -> None:
        """Do nothing, since a lease lasts as long as its holder."""

    async def make_durable(self, id: str) -> None:
        """Sync the database's write-ahead log to the disk."""
        await self._db.sync()

    async def put_blob(self, id: str, data: bytes) -> str:
        """Keep bytes for a session that need not exist yet. Returns their SHA-256, in hex."""

        def put(db: "Connection") -> str:
            digest = hashlib.sha256(data).hexdigest()
            row = (self._namespace, check_id(id), digest, len(data))
            added = db.execute("INSERT OR IGNORE INTO qi_blobs VALUES (?, ?, ?, zeroblob(?))", row)
            if added.rowcount and added.lastrowid:
                # Unlike a parameter or a column, a handle copies the bytes without the GIL.
                with db.blobopen("qi_blobs", "data", added.lastrowid) as blob:
                    blob.write(data)
            return digest

        return await self._db.write(put, sync=False)  # the log keeps it ahead of the entry

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        """Return the bytes that were put under this id, or None if they are not there."""

        def get(db: "Connection") -> bytes | None:
            row = db.execute(
                "SELECT rowid FROM qi_blobs WHERE namespace = ? AND id = ? AND digest = ?",
                (self._namespace, check_id(id), digest),
            ).fetchone()
            if row is None:
                return None
            with db.blobopen("qi_blobs", "data", row[0], readonly=True) as blob:
                return blob.read()

        return await self._db.read(get)

    async def _page(self, query: Query, *conditions: str, **more: str) -> Page[Listing]:
        statement, values = _sql.list_statement(query, *conditions)
        values.update(more, namespace=self._namespace)
        return await self._db.read(lambda db: _sql.page(db.execute(statement, values), query))

    def _session(self, db: "Connection", id: str) -> tuple[int, str, int]:
        row: tuple[int, str, int] | None = db.execute(
            "SELECT key, header, revision FROM qi_sessions WHERE namespace = ? AND id = ?",
            (self._namespace, check_id(id)),
        ).fetchone()
        if row is None:
            raise _refusals.not_found(id)
        return row

    def _add(
        self,
        db: "Connection",
        id: str,
        entries: Sequence[Mapping[str, Any]],
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        key, _, revision = self._session(db, id)
        if revision != expect:
            raise _refusals.conflict(id, revision, expect)
        for number, entry in enumerate(entries, revision):
            row = (key, number, _sql.text(entry))
            added = db.execute("INSERT INTO qi_entries VALUES (NULL, ?, ?, ?)", row)
            if text := _indexed(entry.get("content")):
                statement = "INSERT INTO qi_search (rowid, folded) VALUES (?, ?)"
                db.execute(statement, (added.lastrowid, text))
        db.execute(
            "UPDATE qi_sessions SET revision = ?, summary = ?, updated = ? WHERE key = ?",
            (revision + len(entries), _sql.text(summary), time.time_ns() // 1000, key),
        )


def _indexed(content: object) -> str:
    return _sql.folded(content).decode("latin-1")  # one character for each byte
