"""Workers for tests: in this process, and as `qi worker support.workers:build`.

For the latter, the prompt "NAME TOOL N" has the model call that tool N times, and then answer with
NAME. A "parent" has a subagent do so. Each call that runs leaves a line in the file `ledger`.
"""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path

from qi_core import Context, Runtime, hookimpl, tool
from qi_core.extensions import subagents
from qi_core.testing import Call, ScriptedModel
from qi_core.workers import Worker


@asynccontextmanager
async def running(worker):
    """Run a worker for the length of the block, and then stop it with no drain."""
    task = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        worker.stop(timeout=0)
        await task


def working(store, model, concurrency=16, queue="default", **options):
    """Run a worker that builds a runtime with this model and these options for each job."""

    def build(session, context):
        return Runtime(model=model, **options)

    return running(Worker(store, build, concurrency=concurrency, queue=queue))


class BlockingTool:
    """A tool named `blocker`, which runs until the test sets `released`."""

    def __init__(self):
        self.entered, self.released = asyncio.Event(), asyncio.Event()

        async def blocker():
            self.entered.set()
            await self.released.wait()

        self.tool = tool(blocker)


def note(ctx, name, step):
    with open("ledger", "a") as ledger:
        ledger.write(f"{ctx.session.id} {name} {step} {ctx.call_id} {os.getpid()}\n")


@tool
async def mark(name: str, step: int, ctx: Context) -> str:
    note(ctx, name, step)
    await asyncio.sleep(0.02)
    return "marked"


@tool
async def wait(name: str, step: int, ctx: Context) -> str:
    """Lasts until there is a file `go`."""
    note(ctx, name, step)
    while not Path("go").exists():
        await asyncio.sleep(0.02)
    return "waited"


@tool
async def die(name: str, step: int, ctx: Context) -> None:
    note(ctx, name, step)
    os.kill(os.getpid(), signal.SIGKILL)


@tool(read_only=True)
async def look(name: str, step: int, ctx: Context) -> str:
    note(ctx, name, step)
    return "looked"


class StallsOnce:
    """Stops the process in a guard: after the call is stored, and before it starts."""

    @hookimpl
    async def qi_check_tool(self, call, ctx):
        if ctx.context == "stall" and call.name != "agent" and not Path("stalled").exists():
            Path("stalled").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)


def reply(request):
    messages = request.messages
    start = max(place for place, message in enumerate(messages) if is_prompt(message))
    name, called, steps = messages[start]["content"].split()
    step = sum(message["role"] == "tool" for message in messages[start:])
    if name == "parent":
        work = {"prompt": f"child {called} {steps}", "description": "work"}
        return name if step else Call("agent", work)
    return Call(called, {"name": name, "step": step}) if step < int(steps) else name


def is_prompt(message):
    return message["role"] == "user" and len(message["content"].split()) == 3


async def build(session, context):
    model = ScriptedModel(*[reply] * 100)
    return Runtime(
        model=model, tools=[mark, wait, die, look], extensions=[StallsOnce(), subagents()]
    )
