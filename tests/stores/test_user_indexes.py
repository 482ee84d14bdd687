"""What the release stored is migrated, and the filters by metadata and status use indexes."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest
from support import DATA, everything, ids, load_sample, talk
from support.postgres import sql
from support.wrapping_store import Wrapped
from test_databases import databases, execute

from qi_core import Sessions
from qi_core.errors import SessionNotFound, StoreError
from qi_core.stores import JsonlStore, MemoryStore, PostgresStore, Query, SqliteStore, _sqlite_file
from qi_core.workers import Fleet

FORMAT_1 = DATA / "format-1"
ANN = {"user": "ann"}

released_stores = pytest.mark.parametrize("factory", ["jsonl", "sqlite", "postgres"], indirect=True)


def count_whole_reads(store):
    """Return a list that gets the id of each session that is read from its start."""
    read, reads = store.read, []

    async def counting(id, *, after=0):
        if not after:
            reads.append(id)
        return await read(id, after=after)

    store.read = counting
    return reads


async def places(store):
    return [(item.id, item.updated) for item in (await store.list(Query())).items]


async def add_as_released(store, name):
    """Store a sample file's session as the release did, with no status in its summary."""
    header, *entries = map(json.loads, (FORMAT_1 / f"{name}.jsonl").read_bytes().splitlines())
    await store.create(header, entries, summary={"first_prompt": "q1", "turns": 1})


@released_stores
@pytest.mark.parametrize(
    ("sample", "id", "status"), [("", "full", "completed"), ("worked", "worked", "paused")]
)
async def test_a_released_store_gains_statuses_and_metadata(factory, sample, id, status):
    load_sample(factory, FORMAT_1 / sample)
    stores = [factory() for _ in range(4)]
    pages = await asyncio.gather(*(Sessions(store).list(status=status) for store in stores))
    await asyncio.gather(*(store.aclose() for store in stores))
    assert [[(info.id, info.status) for info in page.items] for page in pages] == [
        [(id, status)]
    ] * 4

    await Sessions(exported := MemoryStore()).import_file(FORMAT_1 / sample / "export.json")
    async with factory() as store:
        assert await everything(store, id) == await everything(exported, id)
        sessions, reads = Sessions(store), count_whole_reads(store)
        assert await ids(sessions.list(status=status)) == [id]
        assert await ids(store.list(Query(status="failed"))) == []
        assert (await ids(sessions.list(metadata=ANN)), reads) == ([], [])
        await sessions.set_metadata(id, ANN)
        assert await ids(sessions.list(metadata=ANN, status=status)) == [id]
        assert await sessions.delete_all(metadata=ANN) == [id]
    if factory.func is not JsonlStore:
        assert execute(factory, "SELECT version FROM qi_schema") == [(2,)]
        for table in ("sessions", "entries", "blobs", "metadata"):
            assert execute(factory, f"SELECT count(*) FROM qi_{table}") == [(0,)]


@pytest.mark.parametrize("wrap", [lambda store: store, Wrapped], ids=["plain", "wrapped"])
async def test_a_summary_without_a_status_costs_one_read_and_keeps_its_place(store, wrap):
    store = wrap(store)
    for name in ("paused", "compacted"):
        await add_as_released(store, name)
    await talk(await Sessions(store).new(id="new"), "q", "a")
    before, reads = await places(store), count_whole_reads(store)
    for _ in range(2):
        assert await ids(Sessions(store).list(status="paused")) == ["paused"]
        statuses = [info.status for info in (await Sessions(store).list()).items]
        assert statuses == ["completed", "completed", "paused"]
    assert (sorted(reads), await places(store)) == (["compacted", "paused"], before)

    # A process of the release moves the session on, and again stores no status.
    answer = {"type": "message", "role": "assistant", "content": "Paid."}
    await store.append("paused", [answer], expect=(await store.read("paused")).revision, summary={})
    assert await ids(Sessions(store).list(status="paused")) == []


async def test_a_released_file_with_no_index_is_listed_as_paused(folder):
    folder.mkdir()
    shutil.copy(FORMAT_1 / "paused.jsonl", folder)
    assert await ids(Sessions(JsonlStore(folder)).list(status="paused")) == ["paused"]


@databases
async def test_metadata_that_the_release_imported_is_indexed_by_the_migration(store, factory):
    load_sample(factory, FORMAT_1)
    added = json.dumps({"qi_core_metadata": json.dumps(ANN)})[:-1]
    execute(factory, f"UPDATE qi_sessions SET header = '{added},' || substr(header, 2)")
    assert await ids(Sessions(store).list(metadata=ANN)) == ["full"]


async def test_the_releases_statements_keep_the_indexes_right(dsn):
    """A process of the release can be in the middle of a turn while PostgreSQL is migrated."""
    sql(dsn, (FORMAT_1 / "worked/postgres.sql").read_text())
    async with PostgresStore(dsn) as store:
        sessions = Sessions(store)
        await sessions.set_metadata("worked", ANN)
        assert await ids(sessions.list(status="paused")) == ["worked"]
        sql(
            dsn,
            """WITH session AS (
                UPDATE qi_sessions SET revision = revision + 1, summary = '{"turns":3}',
                    updated = updated + 1
                WHERE id = 'worked' RETURNING key, revision
            ) INSERT INTO qi_entries
            SELECT key, revision - 1, '{"type":"message","role":"assistant"}', NULL FROM session;
            INSERT INTO qi_sessions VALUES
                (DEFAULT, 'default', 'new', '{"id":"new"}', '{}', 0, 1, '', '', FALSE)""",
        )
        assert await ids(sessions.list(metadata=ANN, status="completed")) == ["worked"]
        assert await ids(sessions.list(status="empty")) == ["new"]
        sql(dsn, "DELETE FROM qi_sessions WHERE id = 'worked'")
    assert sql(dsn, "SELECT count(*) FROM qi_metadata") == [(0,)]


async def fill(store, factory):
    """Store one session of Ann's, and 5,000 completed ones of other users."""
    await Sessions(store).new(id="a", metadata=ANN)
    columns = "namespace, id, header, summary, revision, updated, project, owner, trashed"
    execute(
        factory,
        f"""WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 5000)
        INSERT INTO qi_sessions ({columns})
        SELECT 'default', 's' || n, '{{}}', '{{"status":"completed"}}', 0, n, '', '', FALSE
        FROM numbers""",
    )
    execute(factory, "INSERT INTO qi_metadata SELECT key, id FROM qi_sessions WHERE id <> 'a'")


FILTERS = pytest.mark.parametrize(
    ("filters", "index"),
    [
        ({"metadata": ANN}, "qi_metadata_by_pair"),
        ({"metadata": ANN, "status": "completed"}, "qi_metadata_by_pair"),
        ({"status": "empty"}, "qi_sessions_by_status"),
    ],
)


@FILTERS
@pytest.mark.parametrize("factory", ["sqlite"], indirect=True)
async def test_sqlite_filters_with_an_index(store, factory, monkeypatch, filters, index):
    await fill(store, factory)
    execute(factory, "UPDATE qi_sessions SET status = 'completed' WHERE id <> 'a'")
    statements, connect = [], _sqlite_file.Database._connect

    def tracing(self):
        (connection := connect(self)).set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(_sqlite_file.Database, "_connect", tracing)
    await Sessions(store).list(**filters)
    [statement] = [statement for statement in statements if "ORDER BY updated" in statement]
    plan = str(execute(factory, f"EXPLAIN QUERY PLAN {statement}"))
    assert (index in plan, "SCAN" in plan, "qi_sessions_by_time" in plan) == (True, False, False)


@FILTERS
@pytest.mark.parametrize("factory", ["postgres"], indirect=True)
async def test_postgres_filters_with_an_index(store, factory, monkeypatch, filters, index):
    await fill(store, factory)
    execute(factory, "ANALYZE qi_sessions, qi_metadata")
    calls, run = [], psycopg.AsyncCursor.execute

    def tracing(self, statement, values=None, **options):
        calls.append((statement, values))
        return run(self, statement, values, **options)

    monkeypatch.setattr(psycopg.AsyncCursor, "execute", tracing)
    await Sessions(store).list(**filters)
    [(statement, values)] = calls
    with psycopg.connect(*factory.args) as connection:
        plan = str(connection.execute(b"EXPLAIN " + statement, values).fetchall())
    assert (index in plan, "Seq Scan" in plan, "qi_sessions_by_time" in plan) == (
        True,
        False,
        False,
    )


@databases
async def test_a_damaged_row_is_reported_only_to_its_user_and_stops_an_erasure(store, factory):
    sessions = Sessions(store)
    for id in "ab":
        await sessions.new(id=id, metadata=ANN)
    execute(factory, "UPDATE qi_sessions SET header = '{' WHERE id = 'b'")
    assert [*(await sessions.list(metadata={"user": "bob"})).skipped] == []
    with pytest.raises(StoreError, match="Session b has a damaged header"):
        await sessions.delete_all(metadata=ANN)
    assert execute(factory, "SELECT id FROM qi_sessions") == [("b",)]


@databases
async def test_the_same_metadata_in_another_namespace_is_apart(store, factory):
    await Sessions(store).new(id="a", metadata=ANN)
    async with factory(namespace="other") as other:
        await Sessions(other).new(id="b", metadata=ANN)
        assert await Sessions(other).delete_all(metadata=ANN) == ["b"]
    assert await ids(Sessions(store).list(metadata=ANN)) == ["a"]


async def test_erasing_a_user_takes_their_prompts_out_of_the_queue(dsn):
    async with PostgresStore(dsn) as store:
        fleet = Fleet(store)
        job = await fleet.submit("private", session=await fleet.sessions.new(metadata=ANN))
        kept = await fleet.submit("another user's")
        await fleet.sessions.delete_all(metadata=ANN)
        assert sql(dsn, "SELECT args->>'id' FROM procrastinate_jobs") == [(kept.id,)]
        with pytest.raises(SessionNotFound):
            await job.result()


async def test_erasing_in_sqlite_ends_although_the_host_is_reading(tmp_path):
    async with SqliteStore(tmp_path / "app.db") as store:
        await talk(await Sessions(store).new(id="a", metadata=ANN), "q", "a")
        with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as host:
            host.execute("BEGIN")
            host.execute("SELECT * FROM qi_sessions").fetchall()
            assert await Sessions(store).delete_all(metadata=ANN) == ["a"]
