"""Measure the memory of many sessions that stream at once, and of a run whose reader stalls."""

import asyncio
import json
import os
import re
import resource
import sys
import time
import tracemalloc
from pathlib import Path

from qi_core import Context, Runtime, TextDelta, sync, tool
from qi_core.events import ToolProgress
from qi_core.extensions import coding, subagents
from qi_core.models import ChatCompletions
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel

WORD, CHUNKS = "word ", 200_000


def agent(model=None, *plugins, **options):
    model = model or ChatCompletions("small", base_url=os.environ["SCALE_URL"])
    store = JsonlStore("sessions")
    return Runtime(model=model, extensions=[coding(), *plugins], store=store, **options)


async def one_of(runtime, count):
    """Run one of `count` turns. The server holds each halfway, so that all are open at once."""
    async with runtime.stream(f"together {count}") as run:
        text = "".join([event.text async for event in run if isinstance(event, TextDelta)])
    assert text == run.session.entries[-1]["content"] == WORD * 100
    return run.session.file


async def together(runtime, count):
    async with asyncio.timeout(120):
        files = await asyncio.gather(*(one_of(runtime, count) for _ in range(count)))
    assert len({*files} - {None}) == count


async def peak_bytes():
    async with agent() as runtime:
        await together(runtime, 1000)
    # Not ru_maxrss, which starts at what the parent had.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


async def errors_with_few_files():
    """Return the errors of 1,000 sessions that may open only 1,024 files.

    Once one session has failed, the rest would wait for it for ever, so they are cancelled.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    async with agent() as runtime:
        turns = [asyncio.create_task(one_of(runtime, 1000)) for _ in range(1000)]
        ended, waiting = await asyncio.wait(turns, timeout=10)
        for turn in waiting:
            turn.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
    assert ended
    return [str(task.exception()) for task in ended if task.exception()]


async def start_tracing():
    async with agent() as runtime:
        await runtime.run("text 1")  # for the imports
    tracemalloc.start()


def stall():
    """Block until the process has nothing left to do, and return the traced bytes that it holds."""
    used = -1
    while time.process_time() - used > 0.01:
        used = time.process_time()
        time.sleep(0.5)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held


async def stalled(runtime, prompt, kind, *, awaited=False):
    """Stall at the first event of a kind. Return the bytes held, and all that the model said."""
    await start_tracing()
    held, said = None, []
    async with runtime, runtime.stream(prompt) as run:
        waiting = asyncio.ensure_future(run.result()) if awaited else run.result()
        async for event in run:
            event = getattr(event, "event", event)  # Unwrap a subagent's event.
            if held is None and isinstance(event, kind):
                held = await asyncio.to_thread(stall)
            if isinstance(event, TextDelta):
                said.append(event.text)
        assert (await waiting).status == "completed"
    return held, "".join(said)


async def answer(awaited=False):
    held, said = await stalled(agent(), f"text {CHUNKS}", TextDelta, awaited=awaited)
    assert said == WORD * CHUNKS
    return held


async def answer_with_result_awaited():
    return await answer(awaited=True)


async def answer_in_stream_sync():
    def read():
        with (runtime := agent()).stream_sync(f"text {CHUNKS}") as run:
            next(event for event in run if isinstance(event, TextDelta))
            held = stall()
            assert run.result().text == WORD * CHUNKS
        sync(runtime.aclose())
        return held

    await start_tracing()
    return await asyncio.to_thread(read)


async def answer_of_a_subagent():
    held, said = await stalled(agent(None, subagents()), f"subagent {CHUNKS}", TextDelta)
    assert said == WORD * (CHUNKS + 1)
    return held


def reports(text):
    """Return a model step that says whether the last result has this text."""
    return lambda request: "done" if text in request.messages[-1]["content"] else "failed"


async def shell_output():
    model = ScriptedModel(Call("bash", {"command": "yes | head -c 250000000"}), reports("job 1"))
    held, said = await stalled(agent(model), "go", ToolProgress)
    assert said == "done"
    return held


async def progress_of_a_tool():
    @tool
    async def chatter(ctx: Context) -> str:
        for number in range(10_000):
            ctx.progress(f"{number:<100000}")
            await asyncio.sleep(0)
        return "said it all"

    model = ScriptedModel(Call("chatter"), reports("said it all"))
    held, said = await stalled(agent(model, tools=[chatter]), "go", ToolProgress)
    assert said == "done"
    return held


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]]())))
