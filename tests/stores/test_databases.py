"""What the two database stores promise beyond the contract of every store."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
from support import (
    DATA,
    contents,
    everything,
    full_session,
    ids,
    load_sample,
    next_messages,
    said,
    talk,
)
from support.postgres import sql

from qi_core import Sessions
from qi_core.errors import ConfigError, SessionNotFound, StoreError, StoreTooNew, StoreUnavailable
from qi_core.stores import MemoryStore, SqliteStore, _postgres, _sqlite

FORMAT_1 = DATA / "format-1"

databases = pytest.mark.parametrize("factory", ["sqlite", "postgres"], indirect=True)


def execute(factory, statement):
    [place] = factory.args
    if factory.func is not SqliteStore:
        return sql(place, statement)
    with closing(sqlite3.connect(place, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


@pytest.fixture
def add_migration(monkeypatch):
    """Simulate a later release by adding a migration, which takes a private name."""

    def add(script):
        for module in (_sqlite, _postgres):
            monkeypatch.setattr(module, "MIGRATIONS", (*module.MIGRATIONS, script))

    return add


@pytest.mark.parametrize("factory", ["jsonl", "sqlite", "postgres"], indirect=True)
async def test_format_1_opens_whole_and_can_be_continued(store, factory):
    load_sample(factory, FORMAT_1)
    sessions, exported = Sessions(store), MemoryStore()
    await Sessions(exported).import_file(FORMAT_1 / "export.json")
    assert await everything(store, "full") == await everything(exported, "full")
    assert (await sessions.list(cwd="/project")).items == [await Sessions(exported).info("full")]
    assert [match.role for match in (await sessions.search("登录")).items] == ["user"]
    messages = await next_messages(await sessions.open("full"))
    assert "button { color: grey }\n" * 400 in contents(messages)
    assert (await sessions.new()).stored


@databases
async def test_migration_runs_once_however_many_stores_start(factory, add_migration):
    load_sample(factory, FORMAT_1)
    add_migration("ALTER TABLE qi_sessions ADD COLUMN later INTEGER")
    stores = [factory() for _ in range(6)]
    opened = await asyncio.gather(*(Sessions(store).open("full") for store in stores))
    await asyncio.gather(*(store.aclose() for store in stores))
    expected = json.loads((FORMAT_1 / "export.json").read_text())["entries"]
    assert all([*map(dict, session.entries)] == expected for session in opened)
    assert execute(factory, "SELECT version, later FROM qi_schema, qi_sessions") == [(3, None)]


@databases
async def test_migration_that_fails_changes_nothing(factory, add_migration):
    load_sample(factory, FORMAT_1)
    add_migration("DELETE FROM qi_blobs; SELECT * FROM missing")
    async with factory() as store:
        with pytest.raises(StoreError, match="missing"):
            await store.read("full")
    assert execute(factory, "SELECT version, id FROM qi_schema, qi_blobs") == [(1, "full")]


@databases
async def test_newer_schema_is_refused_also_by_a_store_that_is_open(store, factory):
    session = await Sessions(store).new()
    execute(factory, "UPDATE qi_schema SET version = 99")
    async with factory() as fresh:
        for use in (Sessions(fresh).list(), talk(session, "q", "a")):
            with pytest.raises(StoreTooNew, match=r"version 99.*Upgrade qi_core"):
                await use
    assert execute(factory, "SELECT count(*) FROM qi_entries") == [(0,)]


@databases
async def test_damaged_row_is_named_and_the_rest_is_listed(store, factory):
    sessions = Sessions(store)
    for id in "abc":
        await sessions.new(id=id)
    execute(factory, "UPDATE qi_sessions SET header = '{' WHERE id = 'b'")
    first = await sessions.list(limit=2)
    assert ([info.id for info in first.items], len(first.skipped)) == (["c"], 1)
    assert first.skipped[0].startswith("Session b has a damaged header")
    assert await ids(sessions.list(cursor=first.cursor)) == ["a"]
    await sessions.delete("b")
    assert (await sessions.list()).skipped == []


@databases
async def test_namespaces_share_nothing(store, factory):
    await full_session(store)
    before = await everything(store, "full")
    async with factory(namespace="' OR ''='") as other, store.lease("full"):
        sessions = Sessions(other)
        assert (await ids(sessions.list()), (await sessions.search("q1")).items) == ([], [])
        for use in (sessions.open, sessions.resolve, sessions.delete):
            with pytest.raises(SessionNotFound):
                await use("full")
        [[digest]] = execute(factory, "SELECT digest FROM qi_blobs WHERE id = 'full'")
        assert await other.get_blob("full", digest) is None

        await talk(await sessions.new(id="full", title="Theirs"), "their q", "their a")
        assert said(await sessions.open("full")) == ["their q", "their a"]
        await sessions.trash("full")
        await sessions.delete("full")
    assert await everything(store, "full") == before


@databases
@pytest.mark.parametrize("namespace", ["", "a\0", "n" * 201, None])
def test_invalid_namespace_is_refused(factory, namespace):
    with pytest.raises(ConfigError, match="not a namespace"):
        factory(namespace=namespace)


async def test_sqlite_file_is_private_and_in_wal_mode(folder):
    factory = partial(SqliteStore, folder / "a.db")
    async with factory() as store:
        await Sessions(store).new()
        assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}
    assert execute(factory, "PRAGMA journal_mode") == [("wal",)]


async def test_sqlite_shares_a_database_with_its_host(tmp_path):
    factory = partial(SqliteStore, tmp_path / "app.db")
    execute(factory, "CREATE TABLE sessions AS SELECT 1")
    execute(factory, "PRAGMA user_version = 7")
    before = (tmp_path / "app.db").read_bytes()
    async with factory() as store:
        assert await ids(Sessions(store).list()) == []
        assert (tmp_path / "app.db").read_bytes() == before
        await Sessions(store).new(id="s")
        assert await ids(Sessions(store).list()) == ["s"]
    assert execute(factory, "SELECT * FROM sessions, pragma_user_version") == [(1, 7)]


async def test_first_write_waits_for_the_hosts_transaction(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as host:
        host.executescript("CREATE TABLE orders (id); BEGIN; INSERT INTO orders VALUES (1)")
        async with SqliteStore(tmp_path / "app.db") as store:
            write = asyncio.create_task(Sessions(store).new(id="s"))
            await asyncio.wait([write], timeout=0.3)
            host.execute("COMMIT")
            await write
            assert await ids(Sessions(store).list()) == ["s"]
        assert host.execute("SELECT * FROM orders").fetchall() == [(1,)]


async def test_host_is_not_locked_out_while_the_first_write_waits(tmp_path):
    factory = partial(SqliteStore, tmp_path / "app.db")
    with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as host:
        host.executescript("CREATE TABLE orders (id); BEGIN; SELECT * FROM orders")
        async with factory() as store:
            write = asyncio.create_task(Sessions(store).new(id="s"))
            await asyncio.wait([write], timeout=0.3)
            assert execute(factory, "SELECT * FROM orders") == []
            host.execute("COMMIT")
            await write
            assert await ids(Sessions(store).list()) == ["s"]


async def test_each_store_is_unavailable_while_the_hosts_transaction_stays_open(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("qi_core._util.files.LOCK_SECONDS", 0.2)
    with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as host:
        host.executescript("CREATE TABLE orders (id); BEGIN; INSERT INTO orders VALUES (1)")
        writes = (Sessions(SqliteStore(tmp_path / "app.db")).new() for _ in range(4))
        errors = await asyncio.gather(*writes, return_exceptions=True)
    assert {*map(type, errors)} == {StoreUnavailable}


async def test_reading_leaves_a_sqlite_backup_as_it_is(tmp_path, folder):
    factory, backup = partial(SqliteStore, folder / "a.db"), tmp_path / "backup.db"
    async with factory() as store:
        await Sessions(store).new(id="s")
    execute(factory, f"VACUUM INTO '{backup}'")
    before = backup.read_bytes()
    async with SqliteStore(backup) as store:
        assert await ids(Sessions(store).list()) == ["s"]
        assert (backup.read_bytes(), [*tmp_path.glob("backup*")]) == (before, [backup])
        await Sessions(store).new(id="t")
        assert await ids(Sessions(store).list()) == ["t", "s"]


async def test_file_that_is_not_a_database_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes " * 50)
    with pytest.raises(StoreError, match=r"notes\.txt: file is not a database"):
        await Sessions(SqliteStore(tmp_path / "notes.txt")).new()
    assert (tmp_path / "notes.txt").read_text() == "my notes " * 50


async def test_reading_makes_no_sqlite_file(tmp_path):
    async with SqliteStore(tmp_path / "typo" / "a.db") as store:
        assert (await ids(Sessions(store).list()), await store.get_blob("s", "0")) == ([], None)
        with pytest.raises(SessionNotFound):
            await store.read("s")
        assert not (tmp_path / "typo").exists()
        await Sessions(store).new(id="s")
        assert await ids(Sessions(store).list()) == ["s"]


async def test_full_disk_fails_the_turn_and_leaves_the_sqlite_session_usable(tmp_path):
    program = """
import asyncio, resource, sys
from qi_core import Runtime, errors, stores, testing
async def main():
    model = testing.ScriptedModel("x" * 2_000_000)
    runtime = Runtime(model=model, store=stores.SqliteStore(sys.argv[1]))
    session = await runtime.sessions.new(id="s")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
    try:
        await runtime.run("q1", session=session)
    except errors.StoreError as error:
        print(len(session.entries), error)
asyncio.run(main())
"""
    command = [sys.executable, "-B", "-c", program, tmp_path / "a.db"]
    output = subprocess.check_output(command, text=True)
    async with SqliteStore(tmp_path / "a.db") as store:
        session = await Sessions(store).open("s")
        assert output.startswith(f"{len(session.entries)} Cannot use")
        assert ("free space" in output, session.damage) == (True, ())
        assert said(await talk(session, "q2", "a2")) == ["q1", "q2", "a2"]
