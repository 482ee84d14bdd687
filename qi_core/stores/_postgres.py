"""Sessions in PostgreSQL, for processes on any number of machines.

Each change is one statement. A lease is a row with an expiry, which its holder keeps moving.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from qi_core._store import Listing, Page, Query, Snapshot, check_id, merge_header
from qi_core._util.aio import uninterrupted
from qi_core._util.json import dumps, loads
from qi_core.errors import ConfigError, Conflict, StoreError
from qi_core.stores import _bulk, _refusals, _sql
from qi_core.stores._closing import Closing
from qi_core.stores._forks import ForkAware, watch_forks

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool

    from qi_core.stores._postgres_pool import Database

MIGRATIONS = (
    """
    CREATE TABLE qi_schema (version integer NOT NULL);
    INSERT INTO qi_schema VALUES (0);
    CREATE TABLE qi_sessions (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        namespace text COLLATE "C" NOT NULL,
        id text COLLATE "C" NOT NULL,
        header text NOT NULL,
        summary text NOT NULL,
        revision integer NOT NULL,
        updated bigint NOT NULL,
        project text COLLATE "C" NOT NULL,
        owner text COLLATE "C" NOT NULL,
        trashed boolean NOT NULL,
        UNIQUE (namespace, id)
    );
    CREATE INDEX qi_sessions_by_time ON qi_sessions (namespace, owner, updated, id);
    CREATE INDEX qi_sessions_by_project ON qi_sessions (namespace, owner, project, updated, id);
    CREATE TABLE qi_entries (
        session bigint REFERENCES qi_sessions ON DELETE CASCADE,
        number integer,
        entry text NOT NULL,
        trigrams smallint[],
        PRIMARY KEY (session, number)
    );
    CREATE INDEX qi_search ON qi_entries USING gin (trigrams) WHERE trigrams IS NOT NULL;
    CREATE TABLE qi_blobs (
        namespace text COLLATE "C",
        id text COLLATE "C",
        digest text COLLATE "C",
        data bytea NOT NULL,
        PRIMARY KEY (namespace, id, digest)
    );
    CREATE TABLE qi_leases (
        namespace text COLLATE "C",
        id text COLLATE "C",
        token text NOT NULL,
        expires timestamptz NOT NULL,
        PRIMARY KEY (namespace, id)
    );
    """,
)
"""Each takes the schema to the next version. Add to these, and never change one."""

_READ_ROWS = 1000
_READ_BYTES = 2_000_000
_INDEXED_BYTES = 100_000
"""Longer text is not indexed, but marked with the trigram -1, which every search accepts."""

# Times are the server's, since the clocks of its clients may disagree.
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
_EXPIRY = "clock_timestamp() + make_interval(secs => :seconds)"
_NAMED = "namespace = :namespace AND id = :id"
# Each column comes as lines, since psycopg would quote every item of an array on the event loop.
_ADD_ENTRIES = """added AS (
    INSERT INTO qi_entries
    SELECT key, :expect + place - 1, entry, trigrams::smallint[]
    FROM session, unnest(
        string_to_array(convert_from(:entries, 'UTF8'), chr(10)),
        string_to_array(convert_from(:trigrams, 'UTF8'), chr(10), '')
    ) WITH ORDINALITY AS given (entry, trigrams, place)
) SELECT current_setting('synchronous_commit') = 'off' FROM session"""

_CREATE = f"""WITH session AS (
    INSERT INTO qi_sessions VALUES (
        DEFAULT, :namespace, :id, :header, :summary, :revision, {_NOW}, :project, :owner, :trashed
    ) ON CONFLICT DO NOTHING RETURNING key
), {_ADD_ENTRIES}"""

_APPEND = f"""WITH session AS (
    UPDATE qi_sessions SET revision = :revision, summary = :summary, updated = {_NOW}
    WHERE {_NAMED} AND revision = :expect
        AND (:token = '' OR EXISTS (SELECT FROM qi_leases WHERE {_NAMED} AND token = :token))
    RETURNING key
), {_ADD_ENTRIES}"""

# A commit that waits for the disk takes every earlier commit with it, but only if it has written.
_FLUSH = f"""UPDATE qi_sessions SET revision = revision WHERE {_NAMED}
    RETURNING set_config('synchronous_commit', 'on', TRUE)"""

_TAKE_LEASE = f"""WITH taken AS (
    INSERT INTO qi_leases AS held VALUES (:namespace, :id, :token, {_EXPIRY})
    ON CONFLICT (namespace, id) DO UPDATE SET token = excluded.token, expires = excluded.expires
    WHERE held.expires < clock_timestamp()
    RETURNING TRUE
) SELECT EXISTS (TABLE taken), version FROM qi_schema"""

_RENEW_LEASE = f"""UPDATE qi_leases SET expires = {_EXPIRY}
    WHERE {_NAMED} AND token = :token RETURNING TRUE"""

_MATCHING = """key IN (
    SELECT session FROM qi_entries
    WHERE trigrams IS NOT NULL AND (trigrams @> :sought::smallint[] OR trigrams @> '{-1}'))"""


class _Moment(NamedTuple):
    """A time by two clocks: one stands still while the machine sleeps, and one can be set back."""

    monotonic: float
    wall: float

    @classmethod
    def now(cls) -> "_Moment":
        return cls(time.monotonic(), time.time())

    def age(self) -> float:
        return max(time.monotonic() - self.monotonic, time.time() - self.wall)


class PostgresStore(Closing, ForkAware):
    """A `SessionStore` in PostgreSQL. It needs the extra `postgres`.

    At its first write it makes its `qi_` tables, in the first schema of the search path.

    Args:
        dsn: A libpq URL or connection string, or the host's own open `AsyncConnectionPool`,
            which stays the host's to close.
        namespace: Stores with different namespaces share nothing but the tables.
        lease_seconds: How long a session stays busy after its holder has died or stalled.
        pool_size: The most connections that a pool of the store's own opens, on each event loop.
        timeout: The seconds that one call may take, with the wait for a connection.
    """

    def __init__(
        self,
        dsn: "str | AsyncConnectionPool[Any]",
        *,
        namespace: str = "default",
        lease_seconds: float = 15,
        pool_size: int = 10,
        timeout: float = 30,
    ) -> None:
        try:
            from qi_core.stores._postgres_pool import Database
        except ImportError as error:
            raise ConfigError(
                "PostgresStore needs the extra postgres. In a clone: pip install '.[postgres]'"
            ) from error
        if not all(0 < value < 1e9 for value in (lease_seconds, pool_size, timeout)):
            raise ConfigError("Give lease_seconds, pool_size and timeout as positive numbers.")
        self._namespace = _sql.check_namespace(namespace)
        self._lease_seconds = lease_seconds
        self._db = Database(dsn, MIGRATIONS, size=pool_size, seconds=timeout)
        self._tokens: dict[str, str] = {}
        """The sessions leased here, each with the token in its row."""
        self._renewed: dict[str, _Moment] = {}
        """When each of those leases was last taken or renewed."""
        self._unflushed: set[str] = set()
        """Those of them that have a commit for which the server did not wait for its disk."""
        watch_forks(self)

    def _after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._tokens, self._renewed, self._unflushed = {}, {}, set()

    def __repr__(self) -> str:
        return f"<PostgresStore on {self._db.name}, namespace {self._namespace!r}>"

    async def aclose(self) -> None:
        """Close the store's own pool on this event loop. Another use opens one again."""
        await self._db.aclose()

    async def create(
        self,
        header: Mapping[str, Any],
        entries: Sequence[Mapping[str, Any]],
        *,
        summary: Mapping[str, Any],
    ) -> None:
        """Store a new session, whole or not at all. Raises `SessionExists` if the id is taken."""
        id, columns = header["id"], _sql.header_columns(header)
        if not await self._add(_CREATE, id, entries, 0, summary, **columns):
            raise _refusals.exists(id)

    async def append(
        self,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        *,
        expect: int,
        summary: Mapping[str, Any],
    ) -> None:
        """Add entries and replace the summary, or raise `Conflict` if `expect` is not the count.

        It raises that too if this store's lease on the session has run out and been taken over.
        """
        token = self._tokens.get(id, "")
        if not await self._add(_APPEND, id, entries, expect, summary, token=token):
            _, _, revision = await self._session(id)
            if revision != expect or not token:
                raise _refusals.conflict(id, revision, expect)
            raise self._taken_over(id)

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        """Return the header and the entries past the first `after`, or raise `SessionNotFound`."""
        key, header, revision = await self._session(id)
        entries = []
        # In parts, so that other tasks get the event loop. Entries never change once stored.
        for first in range(after, revision, _READ_ROWS):
            last = min(first + _READ_ROWS, revision) - 1
            rows = await self._run(
                """SELECT entry FROM qi_entries
                WHERE session = :key AND number BETWEEN :first AND :last ORDER BY number""",
                id,
                key=key,
                first=first,
                last=last,
            )
            if not rows:
                raise _refusals.not_found(id)
            entries += [loads(entry.encode()) for (entry,) in rows]
        return Snapshot(header=loads(header.encode()), entries=entries, revision=revision)

    async def update(
        self, id: str, changes: Mapping[str, Any], *, only_if: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Merge keys into the header as `merge_header` does, and return the result."""
        while True:  # a round is lost only to another update, which has then ended
            _, old, _ = await self._session(id)
            header = merge_header(loads(old.encode()), changes, only_if=only_if)
            if await self._run(
                f"""UPDATE qi_sessions
                SET header = :header, project = :project, owner = :owner, trashed = :trashed
                WHERE {_NAMED} AND header = :old RETURNING key""",
                id,
                old=old,
                **_sql.header_columns(header),
            ):
                return header

    async def list(self, query: Query) -> Page[Listing]:
        """Return one page of the sessions that pass the query, the one last added to first."""
        return await self._page(query)

    async def list_matching(self, text: str, query: Query) -> Page[Listing]:
        """Do as `list` does, but leave out sessions that the index shows cannot have this text."""
        sought = _trigrams(_sql.folded(text)[:_INDEXED_BYTES])
        return await (self._page(query, _MATCHING, sought=sought) if sought else self._page(query))

    async def delete(self, id: str) -> None:
        """Remove a session and its blobs. Raises `SessionNotFound` if there is none."""
        if not await self._run(
            f"""WITH blobs AS (DELETE FROM qi_blobs WHERE {_NAMED})
            DELETE FROM qi_sessions WHERE {_NAMED} RETURNING key""",
            id,
        ):
            raise _refusals.not_found(id)

    @asynccontextmanager
    async def lease(self, id: str) -> AsyncIterator[None]:
        """Be the session's one writer, or raise `SessionBusy` at once.

        It is renewed in the background, and runs out within `lease_seconds` of its holder's death
        or stall.
        """
        token = os.urandom(16).hex()
        if self._tokens.setdefault(check_id(id), token) != token:
            raise _refusals.busy(id)
        renewing: asyncio.Task[None] | None = None

        async def take() -> None:
            nonlocal renewing
            seconds = self._lease_seconds
            self._renewed[id] = _Moment.now()
            [(taken, version)] = await self._run(_TAKE_LEASE, id, token=token, seconds=seconds)
            if not taken:
                raise _refusals.busy(id, f" If it has died, that takes up to {seconds:g} s.")
            renewing = asyncio.create_task(self._keep(id), name=f"qi lease {id}")
            _sql.steps_due(version, MIGRATIONS, self._db.name)  # a later release may have been here

        try:
            await uninterrupted(take())  # or a lease could be taken, and never freed
            yield
        finally:
            try:
                if renewing and self._tokens.get(id) == token:  # else this is a forked child
                    await uninterrupted(self._free(id, token, renewing))
            finally:
                self._tokens.pop(id, None)
                self._renewed.pop(id, None)
                self._unflushed.discard(id)

    async def confirm_lease(self, id: str) -> None:
        """Raise `Conflict` if the lease is lost. Only one that may have expired is looked up."""
        if id in self._renewed and self._renewed[id].age() >= self._lease_seconds:
            await self._renew(id)

    async def make_durable(self, id: str) -> None:
        """Wait for the server's disk, if `synchronous_commit` is off. Otherwise each write has."""
        if id in self._unflushed:
            self._unflushed.discard(id)
            try:
                await self._run(_FLUSH, id)
            except BaseException:
                self._unflushed.add(id)
                raise

    async def put_blob(self, id: str, data: bytes) -> str:
        """Keep bytes for a session that need not exist yet. Returns their SHA-256, in hex."""
        digest = await _bulk.digest(data)
        await self._run(
            "INSERT INTO qi_blobs VALUES (:namespace, :id, :digest, :data) ON CONFLICT DO NOTHING",
            id,
            size=len(data),
            digest=digest,
            data=data,
        )
        return digest

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        """Return the bytes that were put under this id, or None if they are not there."""
        if not digest.isalnum():  # it comes from an entry that anyone may have written
            return None
        # In parts, as entries are read; but in few, since each is decompressed from the start.
        statement = f"""SELECT substr(data, :start, greatest({_READ_BYTES}, length(data) / 8 + 1)),
            length(data) FROM qi_blobs WHERE {_NAMED} AND digest = :digest"""
        parts: list[bytes] = []
        done = 0
        while rows := await self._run(statement, id, reading=True, digest=digest, start=done + 1):
            [(part, size)] = rows
            parts.append(part)
            if (done := done + len(part)) >= size:
                return await _bulk.in_thread_if(len(parts) > 1, lambda: b"".join(parts))
        return None

    async def _run(
        self, statement: str, id: str, *, size: int = 0, reading: bool = False, **values: Any
    ) -> Sequence[tuple[Any, ...]]:
        values.update(namespace=self._namespace, id=check_id(id))
        return await self._db.run(statement, values, size=size, reading=reading)

    async def _page(self, query: Query, *conditions: str, **more: str) -> Page[Listing]:
        statement, values = _sql.list_statement(query, *conditions)
        values.update(more, namespace=self._namespace)
        return _sql.page(await self._db.run(statement, values, reading=True), query)

    async def _session(self, id: str) -> tuple[int, str, int]:
        statement = f"SELECT key, header, revision FROM qi_sessions WHERE {_NAMED}"
        if not (rows := await self._run(statement, id, reading=True)):
            raise _refusals.not_found(id)
        return rows[0]

    async def _add(
        self,
        statement: str,
        id: str,
        entries: Sequence[Mapping[str, Any]],
        expect: int,
        summary: Mapping[str, Any],
        **values: Any,
    ) -> bool:
        def columns() -> dict[str, Any]:
            texts = b"\n".join(map(dumps, entries))
            arrays = (_trigrams(_sql.folded(entry.get("content"))) or "" for entry in entries)
            trigrams = b"\n".join(array.encode() for array in arrays)
            return {"entries": texts, "trigrams": trigrams, "size": len(texts)}

        values.update(await _bulk.in_thread_if(_bulk.are_large(entries), columns))
        values.update(expect=expect, revision=expect + len(entries), summary=_sql.text(summary))
        rows = await self._run(statement, id, **values)
        if rows == [(True,)] and id in self._tokens:
            self._unflushed.add(id)
        return bool(rows)

    async def _keep(self, id: str) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / 4)
            with suppress(StoreError):  # if the lease is lost by it, the next append says so
                await self._renew(id)

    async def _renew(self, id: str) -> None:
        seconds, began = self._lease_seconds, _Moment.now()
        if not await self._run(_RENEW_LEASE, id, token=self._tokens[id], seconds=seconds):
            raise self._taken_over(id)
        self._renewed[id] = began

    def _taken_over(self, id: str) -> Conflict:
        return Conflict(
            f"Session {id} was taken over, since its lease was not renewed for "
            f"{self._lease_seconds:g} s. Run again to go on from what is stored."
        )

    async def _free(self, id: str, token: str, renewing: asyncio.Task[None]) -> None:
        renewing.cancel()
        await asyncio.wait([renewing])
        statement = f"DELETE FROM qi_leases WHERE {_NAMED} AND token = :token"
        try:
            await self.make_durable(id)
        finally:
            with suppress(StoreError, TimeoutError):  # the lease expires anyway
                async with asyncio.timeout(self._lease_seconds):
                    await self._run(statement, id, token=token)


class PostgresBackend(NamedTuple):
    """The parts of a `PostgresStore` that the workers' queue shares with it."""

    database: "Database"
    """Runs statements through the store's connection pool, under the store's deadlines."""
    namespace: str
    lease_seconds: float
    """How long a session stays busy after its holder has died or stalled."""


def backend_of(store: PostgresStore) -> PostgresBackend:
    """Return the store's database, namespace and lease time.

    This is the one internal entry point for `qi_core.workers`, which keeps its queue in the same
    database as the sessions.
    """
    return PostgresBackend(store._db, store._namespace, store._lease_seconds)


def _trigrams(text: bytes) -> str | None:
    """Return an array literal with a 15-bit hash of every three bytes. Stored rows depend on it.

    pg_trgm would have to be installed in the host's database, and has no use for two characters.
    """
    if len(text) > _INDEXED_BYTES:
        return "{-1}"
    triples = set(zip(text, text[1:], text[2:], strict=False))
    hashes = {(a << 16 | b << 8 | c) % 32749 for a, b, c in triples}
    return str(hashes) if hashes else None
