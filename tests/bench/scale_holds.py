"""Measure how long each operation of one store, or one tool, holds up the event loop.

A task asks to be woken every millisecond. The hold is the longest gap between two wakings, less
the time for which the loop's thread was ready and had no core. If the system took a core from any
thread, or a hypervisor from the system, the gap counts only as far as the process used CPU in it.
So a busy machine adds little, while a blocking call, a thread that keeps the GIL and a garbage
collection all show.
"""

import asyncio
import gc
import json
import os
import random
import resource
import sys
import time
from contextlib import asynccontextmanager

from sessions import LONG, MANY, entries

from qi_core import Runtime, Sessions
from qi_core.extensions import code_search, coding, rewind, web
from qi_core.stores import MemoryStore, open_store
from qi_core.testing import Call, ScriptedModel

MB = 1_000_000


@asynccontextmanager
async def watched(label):
    """Print the longest hold in the block, and the longest without full garbage collections."""
    holds, collections = [], []
    files = [os.open(f"/proc/{name}", os.O_RDONLY) for name in ("thread-self/schedstat", "stat")]

    def on_collection(_, about):
        if about["generation"] == 2:  # Collections of younger generations are brief.
            collections.append(time.process_time())

    def clocks():
        thread, system = (os.pread(descriptor, 200, 0).split() for descriptor in files)
        queued, stolen = int(thread[1]) / 1e9, int(system[8])
        # A collection in another thread lets us run before it can report its end.
        marks = [*collections, cpu := time.process_time()]
        collected = sum(end - start for start, end in zip(marks[::2], marks[1::2], strict=False))
        preempted = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw + stolen
        return time.perf_counter() - queued, cpu, preempted, collected

    async def tick():
        then = clocks()
        while True:
            await asyncio.sleep(0.001)
            now = clocks()
            elapsed, cpu, preempted, collected = (a - b for a, b in zip(now, then, strict=True))
            hold, then = min(elapsed, cpu) if preempted else elapsed, now
            holds.append((hold, hold - collected))

    gc.collect()
    gc.callbacks.append(on_collection)
    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    yield
    await asyncio.sleep(0.002)  # Let the ticker measure the last gap.
    ticker.cancel()
    gc.callbacks.remove(on_collection)
    for file in files:
        os.close(file)
    print(json.dumps([label, *map(max, zip(*holds, strict=True))]), flush=True)


def header(id):
    return {"type": "session", "version": 2, "id": id, "title": ""}


def message(text):
    return {"type": "message", "role": "user", "content": text}


async def long_session(store, sessions, size):
    given = [*entries(size, 1000, random.Random(0))]
    async with watched(f"create a session of {size:,} entries"):
        await store.create(header("long"), given, summary={})
    del given
    async with watched("  rename it"):
        await sessions.rename("long", "Long")
    async with watched("  search it"):
        assert (await sessions.search("every row")).items[0].count == size // 2
    async with watched("  open it"):
        session = await sessions.open("long")
    assert (len(session.entries), session.title) == (size, "Long")
    async with watched("  fork it"):
        fork = await sessions.fork(session)
    assert len(fork.entries) == size
    async with watched("  delete both"):
        await sessions.delete("long")
        await sessions.delete(fork.id)
    assert not (await sessions.list()).items


async def large_values(store):
    await store.create(header("large"), [], summary={})
    prompt, blob = message("a long prompt " * 700_000), random.Random(0).randbytes(50 * MB)
    async with watched("append a prompt of 10 MB"), store.lease("large"):
        await store.append("large", [prompt], expect=0, summary={})
    async with watched("  read it"):
        assert (await store.read("large")).entries == [prompt]
    async with watched("put a blob of 50 MB"):
        digest = await store.put_blob("large", blob)
    async with watched("  get it"):
        got = await store.get_blob("large", digest)
    assert got == blob
    await store.delete("large")


async def many_sessions(store, sessions):
    for number in range(MANY):
        await store.create(header(f"s{number}"), [message(f"topic {number}.")], summary={})
    async with watched("list 3,000 sessions"):
        assert len((await sessions.list(limit=MANY)).items) == MANY
    async with watched("  search them"):
        assert len((await sessions.search("topic 7.")).items) == 1


async def use_store(url):
    async with MemoryStore() if url == "memory" else open_store(url) as store:
        assert not (await Sessions(store).list()).items  # This opens the connection.
        await long_session(store, Sessions(store), LONG // 10)
        await long_session(store, Sessions(store), LONG)
        await large_values(store)
        await many_sessions(store, Sessions(store))


async def use_tool(label, cwd, *steps):
    """Measure a turn. Each step is a call, as JSON, with the text that its result must have."""
    steps = [*map(json.loads, steps)]
    for _, arguments, _ in steps:
        if isinstance(arguments.get("content"), int):  # too long for a command line
            arguments["content"] = "a line of a written file\n" * (arguments["content"] // 25)
    calls = [Call(name, json.dumps(arguments)) for name, arguments, _ in steps]
    model = ScriptedModel(Call("ls", {"path": "empty"}), "ready", *calls, "done")
    plugins = [coding(), code_search(), rewind(), web(allow=["127.0.0.1"])]
    async with Runtime(model=model, cwd=cwd, extensions=plugins) as runtime:
        await runtime.run("The first turn pays for the runtime's own imports.")
        async with watched(label):
            await runtime.run("go")
    results = [sent["content"] for sent in model.requests[-1].messages if sent["role"] == "tool"]
    for result, (*_, wanted) in zip(results, steps, strict=True):
        assert wanted in result, result[:1000]


if __name__ == "__main__":
    asyncio.run({"store": use_store, "tool": use_tool}[sys.argv[1]](*sys.argv[2:]))
