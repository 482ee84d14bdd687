"""Measure the CPU seconds and peak bytes of some work at one size, and at ten times that size.

Each case sets the work up and returns it. Memory is traced in a round of its own, since that slows
the work down. The sizes take turns, so that a busy moment on the machine hits them alike.
"""

import asyncio
import gc
import json
import random
import sys
import tempfile
import time
import tracemalloc
from contextlib import chdir
from pathlib import Path

from scale_holds import header, message
from scale_memory import WORD, agent, reports, together
from sessions import entries

from qi_core import Sessions
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel

ROUNDS = 3


async def long_session(size):
    store = JsonlStore("sessions")
    await store.create(header("long"), [*entries(size, 1000, random.Random(0))], summary={})
    return Sessions(store)


async def open_session(size):
    async def work():
        assert len((await sessions.open("long")).entries) == size

    sessions = await long_session(size)
    return work


async def fork(size):
    async def work():
        assert len((await sessions.fork("long")).entries) == size

    sessions = await long_session(size)
    return work


async def export(size, format="jsonl"):
    async def work():
        assert (await sessions.export("long", format=format)).count("every row") >= size

    sessions = await long_session(size)
    return work


async def export_markdown(size):
    return await export(size, "md")


async def step(size):
    async def work():
        assert (await runtime.run("text 1", session=session)).text == WORD

    await long_session(size)
    session = await (runtime := agent()).sessions.open("long")
    return work


async def list_sessions(size):
    async def work():
        assert len((await Sessions(store).list(limit=size)).items) == size

    store = JsonlStore("sessions")
    for number in range(size):
        await store.create(header(f"s{number}"), [message("Hello.")], summary={})
    return work


async def at_once(size):
    async def work():
        with chdir(tempfile.mkdtemp(dir=".")):  # Each round needs an empty store.
            async with agent() as runtime:
                await together(runtime, size)

    return work


async def answer(size):
    async def work():
        assert (await runtime.run(f"text {size}")).text == WORD * size

    runtime = agent()
    return work


async def arguments(size):
    async def work():
        await runtime.run(f"arguments {size}")
        assert Path("out.txt").read_text() == WORD * size
        Path("out.txt").unlink()

    runtime = agent()
    return work


async def shell(size):
    async def work():
        assert (await runtime.run("go")).text == "done"

    turn = Call("bash", {"command": f"yes | head -c {size}"}), reports("job 1")
    runtime = agent(ScriptedModel(*turn * (ROUNDS + 2)))
    return work


async def seconds(work):
    began = time.process_time()
    await work()
    return time.process_time() - began


async def peak_bytes(work):
    tracemalloc.start()
    await work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


async def main(case, size):
    works = {}
    for amount in (int(size), 10 * int(size)):
        with chdir(folder := tempfile.mkdtemp(dir=".")):
            works[folder] = await globals()[case](amount)
            if len(works) == 1:
                await works[folder]()  # for the imports
    for measure in [peak_bytes, *[seconds] * ROUNDS]:
        figures = []
        for folder, work in works.items():
            gc.collect()
            with chdir(folder):
                figures.append(await measure(work))
        print(json.dumps(figures))


asyncio.run(main(*sys.argv[1:]))
