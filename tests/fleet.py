"""What the worker processes of the tests run: `qi worker fleet:build`.

The prompt "NAME TOOL N" has the model call that tool N times, and then answer with NAME. Each
call that runs leaves a line in `ledger`, in the workers' folder.
"""

import asyncio
import os
import signal
from pathlib import Path

from qi_core import Context, Runtime, hookimpl, tool
from qi_core.testing import Call, ScriptedModel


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
    async def qi_check_tool(self, ctx):
        if ctx.context == "stall" and not Path("stalled").exists():
            Path("stalled").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)


def reply(request):
    messages = request.messages
    start = max(place for place, it in enumerate(messages) if is_prompt(it))
    name, called, steps = messages[start]["content"].split()
    step = sum(it["role"] == "tool" for it in messages[start:])
    return Call(called, {"name": name, "step": step}) if step < int(steps) else name


def is_prompt(message):
    return message["role"] == "user" and len(message["content"].split()) == 3


async def build(session, context):
    model = ScriptedModel(*[reply] * 100)
    return Runtime(model=model, tools=[mark, wait, die, look], extensions=[StallsOnce()])
