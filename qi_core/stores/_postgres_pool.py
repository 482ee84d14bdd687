"""Reaching PostgreSQL: pools, deadlines, the schema, and errors that show no password."""

import asyncio
import functools
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import DeadlockDetected, SerializationFailure
from psycopg.rows import AsyncRowFactory, tuple_row
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from qi_core.errors import ConfigError, StoreError, StoreUnavailable
from qi_core.stores import _sql

Connection = psycopg.AsyncConnection[Any]
Pool = AsyncConnectionPool[Any]

_MIGRATION_LOCK = int.from_bytes(b"qi_core")
_BYTES_A_SECOND = 200_000
"""The slowest that a large write may go before it counts as stuck."""


class Database:
    """Runs statements, each in a transaction of its own.

    So a process that stalls or dies between two of them holds no lock and no connection.
    """

    def __init__(
        self, source: str | Pool, migrations: Sequence[str], *, size: int, seconds: float
    ) -> None:
        self._migrations = migrations
        self._size = size
        self._seconds = seconds
        self._ready = False
        self._pools: dict[asyncio.AbstractEventLoop, tuple[Pool, AsyncGenerator[None, None]]] = {}
        self._given: Pool | None = None
        self._options: dict[str, Any] = {}
        if isinstance(source, str):
            self._options = _parse(source)
        elif isinstance(source, AsyncConnectionPool):
            self._given = source
        else:
            raise ConfigError(
                f"PostgresStore takes a DSN or an AsyncConnectionPool, not {type(source).__name__}."
            )
        place = "/".join(self._options[key] for key in ("host", "dbname") if key in self._options)
        self.name = f"PostgreSQL ({place})" if place else "PostgreSQL"

    async def run(
        self,
        statement: str,
        values: Mapping[str, Any],
        *,
        size: int = 0,
        rows: AsyncRowFactory[Any] = tuple_row,
        reading: bool = False,
    ) -> list[Any]:
        """Run a statement with `:name` parameters. A large `size`, in bytes, earns more time.

        `reading` makes no tables: a database that has none yet gives no rows.
        """
        async with self._borrowing(self._seconds + size / _BYTES_A_SECOND, reading) as connection:
            if not self._ready:
                return []
            while True:  # a database whose default isolation is stricter asks for another try
                with suppress(SerializationFailure, DeadlockDetected):
                    return await _run(connection, statement, values, rows)

    async def add_tables(self, table: str, script: str) -> None:
        """Run another library's script, unless the table that it makes is there."""
        async with self._borrowing(self._seconds) as connection:
            if not await _has_table(connection, table):
                async with _migrating(connection):
                    if not await _has_table(connection, table):
                        await connection.execute(script.encode(), prepare=False)

    @asynccontextmanager
    async def _borrowing(self, seconds: float, reading: bool = False) -> AsyncIterator[Connection]:
        try:
            async with _cancellable():
                if not self._ready:
                    await self._prepare(reading)
                async with asyncio.timeout(seconds), self._connection() as connection:
                    yield connection
        except (TimeoutError, PoolTimeout):
            raise await self._silence() from None
        except psycopg.Error as error:
            raise self._failure(error) from None  # psycopg's own may hold the password

    async def aclose(self) -> None:
        if found := self._pools.get(asyncio.get_running_loop()):
            await found[1].aclose()

    async def _silence(self) -> StoreError:
        """Explain a timeout. A pool only logs why it cannot connect, so try that once here."""
        if self._ready and not self._given:
            try:
                async with asyncio.timeout(min(self._seconds, 2)):
                    await (await Connection.connect(**self._options)).close()
            except psycopg.Error as error:
                return self._failure(error)
            except TimeoutError:
                pass
        return StoreUnavailable(
            f"{self.name} did not answer within {self._seconds:g} s. "
            "Check that it is running, or raise PostgresStore's timeout."
        )

    def _failure(self, error: psycopg.Error) -> StoreError:
        said = error.diag.message_primary or str(error).partition("\n")[0]
        if password := self._options.get("password"):
            said = said.replace(password, "***")
        cause = f"{self.name} failed: {' '.join(said.split()).rstrip('.')}."
        if isinstance(error, psycopg.OperationalError):
            return StoreUnavailable(f"{cause} Check that it is running, and the DSN.")
        return StoreError(f"{cause} Check the role's rights and the qi_ tables.")

    async def _prepare(self, reading: bool) -> None:
        """Bring the schema up to date. Only connecting has a deadline: a migration may be long."""
        async with asyncio.timeout(self._seconds) as deadline:
            # A pool would keep trying in the background, and never say what is wrong.
            first = self._connection() if self._given else await Connection.connect(**self._options)
            async with first as connection:
                due = await self._migrations_due(connection)
                if reading and len(due) == len(self._migrations):
                    return
                if due:
                    deadline.reschedule(None)
                    await self._migrate(connection)
        self._ready = True

    async def _migrations_due(self, connection: Connection) -> Sequence[str]:
        if await _run(connection, "SHOW server_encoding") != [("UTF8",)]:
            raise ConfigError(f"{self.name} is not in UTF-8. Use a database with ENCODING 'UTF8'.")
        exists = await _has_table(connection, "qi_schema")
        [(version,)] = await _run(connection, "TABLE qi_schema") if exists else [(0,)]
        return _sql.steps_due(version, self._migrations, self.name)

    async def _migrate(self, connection: Connection) -> None:
        async with _migrating(connection):
            for script in await self._migrations_due(connection):
                await _run(connection, script)
            await _run(connection, f"UPDATE qi_schema SET version = {len(self._migrations)}")

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        pool = self._given or await self._own_pool()
        while True:
            async with pool.connection(self._seconds) as connection:
                if not _is_alive(connection):
                    continue
                usual = connection.autocommit
                await connection.set_autocommit(True)
                try:
                    yield connection
                finally:
                    with suppress(psycopg.Error):  # the pool discards one that broke
                        await connection.set_autocommit(usual)
                return

    async def _own_pool(self) -> Pool:
        """Return this loop's pool. A store may be used on several, and is rarely closed."""
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            pool = Pool(
                kwargs=self._options,
                min_size=0,
                max_size=self._size,
                reconnect_timeout=self._seconds,
                num_workers=1,
                open=False,
            )
            holder = self._hold(loop, pool)
            self._pools[loop] = pool, holder
            await anext(holder)
        return self._pools[loop][0]

    async def _hold(
        self, loop: asyncio.AbstractEventLoop, pool: Pool
    ) -> AsyncGenerator[None, None]:
        """Keep a pool open until this generator is closed, as `asyncio.run` does at its end."""
        await pool.open()
        try:
            yield
        finally:
            del self._pools[loop]
            await pool.drain()  # close() stops short of this if the loop has cancelled its tasks
            with suppress(asyncio.CancelledError):
                await pool.close()


@asynccontextmanager
async def _cancellable() -> AsyncIterator[None]:
    """Raise a cancellation that the block lets slip, or a task that is told to end never would.

    On Python 3.11, psycopg's pool drops one that comes together with a connection.
    """
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    except asyncio.CancelledError:
        task = None
        raise
    finally:
        if task and task.cancelling() > before:
            await asyncio.sleep(0)  # anyio repeats its own, and would not know this one
            raise asyncio.CancelledError from None


@asynccontextmanager
async def _migrating(connection: Connection) -> AsyncIterator[None]:
    async with connection.transaction():
        await _run(connection, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        await _run(connection, f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        yield


async def _has_table(connection: Connection, name: str) -> bool:
    # Not to_regclass(), whose cache can miss a table made while we waited for the lock.
    statement = "SELECT 1 FROM pg_tables WHERE tablename = :name AND schemaname = current_schema()"
    return bool(await _run(connection, statement, {"name": name}))


async def _run(
    connection: Connection,
    statement: str,
    values: Mapping[str, Any] | None = None,
    rows: AsyncRowFactory[Any] = tuple_row,
) -> list[Any]:
    # A cursor of our own, since the host's connections may have other kinds of rows. Nothing is
    # prepared, since a pooler such as PgBouncer may give the next statement to another backend.
    async with psycopg.AsyncCursor(connection, row_factory=rows) as cursor:
        await cursor.execute(_for_psycopg(statement), values, prepare=False)
        return await cursor.fetchall() if cursor.description else []


@functools.lru_cache(maxsize=256)
def _for_psycopg(statement: str) -> bytes:
    return re.sub(r"(?<!:):(\w+)", r"%(\1)s", statement).encode()


def _is_alive(connection: Connection) -> bool:
    """Notice, with no round trip, that the server hung up while the connection was idle."""
    with suppress(psycopg.OperationalError):
        connection.pgconn.consume_input()  # its last words
        connection.pgconn.consume_input()  # the end of the stream
    return not connection.closed


def _parse(dsn: str) -> dict[str, Any]:
    options = None
    # libpq would read the rest of a password with a bare "@" or "/" as a host, and then show it.
    if not re.match(r"\s*\w+://[^?]*[@/][^?]*@", dsn):
        with suppress(psycopg.Error, ValueError):
            options = conninfo_to_dict(dsn)
    if options is None:
        raise ConfigError(
            "The PostgreSQL DSN cannot be read. Write postgresql://user:password@host/database, "
            "and percent-encode any @, /, ? or % in the password. Its parameters are libpq's; "
            "open_store also reads namespace, lease_seconds, pool_size and timeout."
        )
    return {
        "fallback_application_name": "qi_core",
        **options,
        "client_encoding": "UTF8",
        "autocommit": True,
    }
