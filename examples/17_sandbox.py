"""Commands that can change the project and nothing else. Needs Linux and bubblewrap."""

import asyncio
import tempfile

from qi_core import Runtime, events
from qi_core.extensions import coding
from qi_core.testing import Call, ScriptedModel
from qi_core.workspaces import SandboxWorkspace

model = ScriptedModel(
    Call("bash", {"command": "touch notes.txt"}),
    Call("bash", {"command": "touch ../notes.txt"}),
    "Done.",
)


async def main(project: str) -> None:
    workspace = SandboxWorkspace(project)
    async with (
        Runtime(model=model, workspace=workspace, extensions=[coding()]) as runtime,
        runtime.stream("Take notes.") as run,
    ):
        async for event in run:
            if isinstance(event, events.ToolStart):
                print(event.arguments["command"], end=": ")
            elif isinstance(event, events.ToolEnd):
                print("refused" if event.result.error else "done")


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(tempfile.mkdtemp(dir=folder)))
