"""Rules allow, ask about or deny commands, and a callback decides those that need approval."""

import asyncio
import tempfile

from qi_core import Deny, PendingCall, Runtime, events
from qi_core.extensions import coding, permissions
from qi_core.testing import Call, ScriptedModel

policy = permissions(allow=["bash(echo)"], deny=["bash(rm)"])
commands = ["echo hello", "echo hello && touch notes", "echo hello; rm notes"]
model = ScriptedModel(*(Call("bash", {"command": command}) for command in commands), "Done.")


def approve(call: PendingCall) -> bool | Deny:
    """A plain function runs in a thread, so this one could call input()."""
    print(f"asked about: {call.arguments['command']}")
    return Deny("Leave the files alone.")


async def main(folder: str) -> None:
    async with (
        Runtime(model=model, cwd=folder, extensions=[coding(), policy]) as runtime,
        runtime.stream("Say hello.", approve=approve) as run,
    ):
        results = [event.result async for event in run if isinstance(event, events.ToolEnd)]
    print(*(result.text.strip() for result in results), sep="\n")


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
