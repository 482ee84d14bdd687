"""A process dies inside a tool. Another finishes its turn, and does not run that call again."""

import asyncio
import os
import subprocess
import sys
import tempfile

from qi_core import Runtime, tool
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel


@tool
async def deploy() -> None:
    """Deploy the site."""
    print("Deploying.", flush=True)
    os._exit(1)


async def doomed(folder: str) -> None:
    runtime = Runtime(model=ScriptedModel(Call("deploy")), tools=[deploy], store=JsonlStore(folder))
    await runtime.run("Deploy the site.", session=await runtime.sessions.new(id="release"))


async def survivor(folder: str) -> None:
    model = ScriptedModel(lambda request: f"I was told: {request.messages[-1]['content']}")
    async with Runtime(model=model, tools=[deploy], store=JsonlStore(folder)) as runtime:
        result = await runtime.resume(await runtime.sessions.open("release"))
    print(result.text)


if len(sys.argv) > 1:
    asyncio.run(doomed(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, folder], check=False)
        asyncio.run(survivor(folder))
