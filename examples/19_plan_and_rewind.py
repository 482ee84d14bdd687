"""Approve a plan before anything changes, and then take the change back."""

import asyncio
import tempfile
from pathlib import Path

from qi_core import Runtime
from qi_core.extensions import coding, plan_mode, rewind, rewind_files
from qi_core.testing import Call, ScriptedModel

model = ScriptedModel(
    Call("exit_plan_mode", {"plan": "Write a greeting to hello.txt."}),
    Call("write", {"path": "hello.txt", "content": "Hello."}),
    "Done.",
)


async def main(folder: str) -> None:
    plugins = [coding(), plan_mode(), rewind()]
    async with Runtime(model=model, cwd=folder, extensions=plugins) as runtime:
        session = await runtime.sessions.new()
        await runtime.command("/mode plan", session=session)

        result = await runtime.run("Greet our visitors.", session=session)
        print(f"{result.status}: {session.pending[0].arguments['plan']}")

        await runtime.run("Looks good, go ahead.", session=session)
        print(Path(folder, "hello.txt").read_text())

        print("Undone:", *await rewind_files(session, runtime.workspace))


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
