"""What a job and each of its steps cost PostgreSQL, with a real worker and `fsync` on."""

import asyncio
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from qi_core import Runtime, tool
from qi_core.stores import PostgresStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workers import Fleet, Worker

sys.path.append(str(Path(__file__).parent.parent))
from support.postgres import Server, sql

JOBS, STEPS, SECONDS, ROUNDS = 100, 20, 15, 3
COLUMNS = "commits", "statements", "WAL kB", "tables kB", "server ms", "Python ms"
COUNTERS = """SELECT pg_current_xact_id()::text::bigint, xact_commit,
    (pg_current_wal_lsn() - '0/0')::float / 1000, pg_database_size(datname) / 1000.0::float
    FROM pg_stat_database WHERE datname = current_database()"""
SOURCE = Path(asyncio.__file__).with_name("base_events.py").read_text()
chance = random.Random(0)


def text(size):
    """Return a piece of real code, since the server compresses and indexes what it stores."""
    start = chance.randrange(len(SOURCE) - size)
    return SOURCE[start : start + size]


def counters(server):
    """Return the server's counters, which are complete only once other connections close."""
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


async def work(dsn, steps=0, read_only=False, seconds=0):
    """Run the jobs. With `seconds`, all are awaited at once, and the model takes that long."""
    ran = []

    @tool(read_only=read_only)
    async def act() -> str:
        ran.append(True)
        return text(2000)

    async def build(session, context):
        script = [Reply(text(200), calls=[Call("act")]) for _ in range(steps)]
        model = ScriptedModel(*script, lambda request: asyncio.sleep(seconds, text(500)))
        return Runtime(model=model, tools=[act])

    async with PostgresStore(dsn) as store:
        fleet, worker = Fleet(store), Worker(store, build, concurrency=JOBS if seconds else 16)
        jobs = [await fleet.submit(text(200)) for _ in range(JOBS)]
        working = asyncio.create_task(worker.run())
        for batch in [jobs] if seconds else zip(jobs):
            results = await asyncio.gather(*(job.result() for job in batch))
            assert {result.status for result in results} == {"completed"}
        worker.stop()
        await working
    assert len(ran) == JOBS * steps


def cost(server, **options):
    sql(server.dsn, "CHECKPOINT")  # After this, the WAL takes each page whole, once.
    before = counters(server)
    asyncio.run(work(server.dsn, **options))
    return [(new - old) / JOBS for old, new in zip(before, counters(server), strict=True)]


def run():
    extras = {
        "each step that reads": (STEPS, {"steps": STEPS, "read_only": True}),
        "each step that changes": (STEPS, {"steps": STEPS}),
        "each second of waiting": (SECONDS, {"seconds": SECONDS}),
    }
    rows = defaultdict(list)
    with Server(fsync=True) as server:
        cost(server)  # This creates the tables.
        for _ in range(ROUNDS):
            rows["a job with no tool call"].append(job := cost(server))
            for label, (units, options) in extras.items():
                pairs = zip(cost(server, **options), job, strict=True)
                rows[label].append([(whole - bare) / units for whole, bare in pairs])
    print(f"\n{'PostgreSQL':24}" + "".join(f"{column:>12}" for column in COLUMNS))
    for label, rounds in rows.items():
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{label:24}" + "".join(f"{median:12.3g}" for median in medians), flush=True)
    return []
