"""Compare an append at entry 100,000 with an append at entry 100, in each store."""

import asyncio
import random
import statistics
import sys
import time
from pathlib import Path

from report import compare, heading
from sessions import LONG, TEXT, entries

from qi_core import Context, Runtime, tool
from qi_core.stores import JsonlStore, MemoryStore, PostgresStore, SqliteStore
from qi_core.testing import Call, ScriptedModel

sys.path.append(str(Path(__file__).parent.parent))
from support.postgres import Server

APPENDS = 50
SAME = 1.25
"""The largest ratio that still counts as equal, given the noise."""


async def median_seconds(appends, clock):
    times = []
    for append in appends:
        began = clock()
        await append
        times.append(clock() - began)
    return statistics.median(times)


async def seconds_of_an_append(store, id, clock):
    """Return the mean time of two kinds of append: one through a run, and one that is indexed."""

    @tool
    async def measure(ctx: Context) -> float:
        return await median_seconds((ctx.append("note", TEXT[:850]) for _ in range(APPENDS)), clock)

    model = ScriptedModel(Call("measure"), "done")
    async with Runtime(model=model, tools=[measure], store=store) as runtime:
        session = await runtime.sessions.open(id)
        await runtime.run("go", session=session)
    through_a_run = float(session.entries[-2]["result"])

    message = {"type": "message", "role": "user", "content": TEXT[:850]}
    revisions = range(len(session.entries), len(session.entries) + APPENDS)
    async with store.lease(id):
        appends = (
            store.append(id, [message], expect=revision, summary={}) for revision in revisions
        )
        return (through_a_run + await median_seconds(appends, clock)) / 2


def row(label, store, clock=time.process_time):
    async def create(count):
        id = chance.randbytes(6).hex()
        header = {"type": "session", "version": 2, "id": id, "title": ""}
        await store.create(header, [*entries(count, 1000, chance)], summary={})
        return id

    chance = random.Random(0)
    with asyncio.Runner() as loop:
        long = loop.run(create(LONG))
        return compare(
            label,
            SAME,
            lambda: loop.run(seconds_of_an_append(store, long, clock)),
            lambda: loop.run(seconds_of_an_append(store, loop.run(create(100)), clock)),
            rounds=15,
        )


def run():
    heading("at 100,000", "at 100")
    with Server(fsync=True) as server:
        return [
            row("append, MemoryStore", MemoryStore()),
            row("append, JsonlStore", JsonlStore("sessions")),
            row("append, SqliteStore", SqliteStore("sessions.db")),
            # Our own CPU time would leave out the server's.
            row("append, PostgresStore (elapsed)", PostgresStore(server.dsn), time.perf_counter),
        ]
