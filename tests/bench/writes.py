"""What a job and each of its steps cost PostgreSQL, with a real worker and `fsync` on."""

import asyncio
import os
import random
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

from qi_core import Runtime, tool
from qi_core.stores import PostgresStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workers import Fleet, Worker

sys.path.append(str(Path(__file__).parent.parent))
from postgres import Server, sql

JOBS, STEPS, ROUNDS = 100, 20, 3
COLUMNS = "commits", "statements", "WAL kB", "tables kB", "server ms", "Python ms"
COUNTERS = """SELECT pg_current_xact_id()::text::bigint, xact_commit,
    (pg_current_wal_lsn() - '0/0')::float / 1000, pg_database_size(datname) / 1000.0::float
    FROM pg_stat_database WHERE datname = current_database()"""
SOURCE = Path(asyncio.__file__).with_name("base_events.py").read_text()
chance = random.Random(0)


def text(size):
    """Real code, since the server compresses and indexes what it is given."""
    start = chance.randrange(len(SOURCE) - size)
    return SOURCE[start : start + size]


def counters(server):
    """Those of the connections that have closed, which is when they are all added up."""
    others = "SELECT 1 FROM pg_stat_activity WHERE client_addr IS NOT NULL OFFSET 1"
    while sql(server.dsn, others):
        time.sleep(0.1)
    family = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    ticks = 0
    for pid in [*family, server.pid]:
        with suppress(OSError):  # it has just ended, and so counts for its parent
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:17]))
    [found] = sql(server.dsn, COUNTERS)
    return [*found, ticks / os.sysconf("SC_CLK_TCK") * 1000, time.process_time() * 1000]


async def work(dsn, steps, read_only):
    ran = []

    @tool(read_only=read_only)
    async def act() -> str:
        ran.append(True)
        return text(2000)

    async def build(session, context):
        script = [Reply(text(200), calls=[Call("act")]) for _ in range(steps)]
        return Runtime(model=ScriptedModel(*script, text(500)), tools=[act])

    async with PostgresStore(dsn) as store:
        fleet = Fleet(store)
        jobs = [await fleet.submit(text(200)) for _ in range(JOBS)]
        working = asyncio.create_task((worker := Worker(store, build)).run())
        for job in jobs:
            assert (await job.result()).status == "completed"
        worker.stop()
        await working
    assert len(ran) == JOBS * steps


def cost(server, steps, read_only=False):
    sql(server.dsn, "CHECKPOINT")  # after which the WAL takes each page whole, once
    before = counters(server)
    asyncio.run(work(server.dsn, steps, read_only))
    return [(new - old) / JOBS for old, new in zip(before, counters(server), strict=True)]


def run():
    rows = {"a job with no tool call": [], "each step that reads": [], "each step that changes": []}
    with Server(fsync=True) as server:
        cost(server, 0)  # which makes the tables
        for _ in range(ROUNDS):
            job, reads, changes = rows.values()
            job.append(cost(server, 0))
            for row, read_only in (reads, True), (changes, False):
                pairs = zip(cost(server, STEPS, read_only), job[-1], strict=True)
                row.append([(whole - bare) / STEPS for whole, bare in pairs])
    print(f"\n{'PostgreSQL':24}" + "".join(f"{it:>12}" for it in COLUMNS))
    for label, rounds in rows.items():
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{label:24}" + "".join(f"{it:12.3g}" for it in medians), flush=True)
    return []
