"""Measure what a step pays, in each store, to sync the start of a call that changes something."""

import asyncio
import itertools
import statistics
import sys
import time
from pathlib import Path

from report import milliseconds

from qi_core import Runtime, tool
from qi_core.stores import JsonlStore, PostgresStore, SqliteStore
from qi_core.testing import Call, ScriptedModel

sys.path.append(str(Path(__file__).parent.parent))
from support.postgres import Server
from support.wrapping_store import Wrapped

STEPS = 40
ROUNDS = 15


class WithoutSync(Wrapped):
    def __init__(self, store):
        super().__init__(store)
        self.confirm_lease = store.confirm_lease

    async def make_durable(self, id):
        pass


async def seconds_of_a_step(store):
    """Return the median time from one call of a tool that does nothing to the next."""
    times = []

    async def act():
        times.append(time.perf_counter())

    model = ScriptedModel(*[Call("act")] * STEPS, "done")
    async with Runtime(model=model, tools=[tool(act)], store=store) as runtime:
        await runtime.run("go")
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


async def row(label, store):
    async with store:
        kinds = WithoutSync(store), store, Wrapped(store)
        rounds = [[await seconds_of_a_step(kind) for kind in kinds] for _ in range(ROUNDS)]
    medians = (milliseconds(statistics.median(times)) for times in zip(*rounds, strict=True))
    print(f"{label:40}{''.join(medians)}", flush=True)


def run():
    """Print the times. There is no target, since they depend on the disk."""
    print(f"\n{'Elapsed, ms':40}{'no sync':>12}{'sync':>12}{'wrapped':>12}")
    asyncio.run(row("JsonlStore", JsonlStore("sessions")))
    asyncio.run(row("SqliteStore", SqliteStore("sessions.db")))
    with Server(fsync=True) as server:
        asyncio.run(row("PostgresStore", PostgresStore(server.dsn)))
        lazy = PostgresStore(f"{server.dsn}?options=-csynchronous_commit%3Doff")
        asyncio.run(row("PostgresStore, synchronous_commit off", lazy))
    return []
