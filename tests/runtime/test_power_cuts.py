"""A call that changes something, or was approved, never runs twice, wherever the power is cut."""

import asyncio
import os
import subprocess
import sys
from functools import partial

import pytest
from support import ROOT, need, power_cut, talk
from support.postgres import Server, sql
from support.wrapping_store import Wrapped

from qi_core import Runtime, Sessions, tool
from qi_core.stores import JsonlStore, PostgresStore, SqliteStore
from qi_core.testing import Call, ScriptedModel


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("The simulation needs LD_PRELOAD and /proc.")
    path = tmp_path_factory.mktemp("library") / "hear_syncs.so"
    command = [need("cc"), "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-ldl"]
    subprocess.run(command, input=power_cut.LIBRARY.encode(), check=True)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("prompt", power_cut.PROMPTS)
@pytest.mark.parametrize("kind", ["jsonl", "sqlite", "wrapped jsonl", "wrapped sqlite"])
async def test_a_call_runs_at_most_once_after_a_power_cut_at_any_write(
    library, tmp_path, kind, prompt
):
    root, images = tmp_path / "disk", tmp_path / "images"
    root.mkdir()
    images.mkdir()
    command = [sys.executable, "-m", power_cut.__name__, kind, root, images, prompt]
    env = {**os.environ, "LD_PRELOAD": str(library), "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run(command, env=env, check=True)

    runs = {}
    for image in sorted(images.iterdir()):
        before, after = int(image.name.rpartition("-")[2]), []
        await power_cut.finish(kind, image, prompt, partial(after.append, 1))
        runs[image.name] = before, len(after)
    assert {name: counts for name, counts in runs.items() if sum(counts) > 1} == {}
    assert {(0, 1), (1, 0)} <= {*runs.values()}


@pytest.mark.parametrize("wrap", [lambda store: store, Wrapped], ids=["plain", "wrapped"])
@pytest.mark.parametrize("kind", [JsonlStore, SqliteStore])
async def test_read_only_calls_pay_for_no_sync(folder, monkeypatch, kind, wrap):
    syncs, seen, fsync = [], [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append(fsync(descriptor)))
    look = tool(lambda: seen.append(len(syncs)), name="look", read_only=True)
    change = tool(lambda: seen.append(len(syncs)), name="change")
    model = ScriptedModel(*map(Call, ["look", "look", "look", "change"]), "Done.")
    async with kind(folder) as store:
        await Runtime(model=model, tools=[look, change], store=wrap(store)).run("go")
    assert seen[0] == seen[1] == seen[2] < seen[3]


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["in a call", "after a turn"])
async def test_entries_survive_a_postgres_crash_with_synchronous_commit_off(moment):
    """A server that is stopped at once loses the commits that it had kept in memory."""

    async def pay():
        await asyncio.to_thread(crash)
        async with PostgresStore(server.dsn) as other:
            survived.extend((await Sessions(other).open("s")).entries)

    def crash():
        server.stop()
        server.start()

    with Server() as server:
        sql(server.dsn, "ALTER SYSTEM SET wal_writer_delay = '10s'")
        sql(server.dsn, "SELECT pg_reload_conf()")
        async with PostgresStore(server.dsn) as store:
            await Sessions(store).new(id="s")
        async with PostgresStore(f"{server.dsn}?options=-csynchronous_commit%3Doff") as store:
            session, survived = await Sessions(store).open("s"), []
            if moment == "in a call":
                model = ScriptedModel(Call("pay"), "Paid.")
                await Runtime(model=model, tools=[tool(pay)]).run("go", session=session)
                assert survived[-1].type == "qi_core.tool_started"
            else:
                await talk(session, "q", "a")
                await pay()
                assert [entry.id for entry in survived] == [entry.id for entry in session.entries]
