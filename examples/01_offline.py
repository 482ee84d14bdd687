"""A whole turn with no key and no network: the tools are real, and the model is a script."""

import asyncio
import tempfile

from qi_core import Runtime
from qi_core.extensions import coding
from qi_core.testing import Call, ScriptedModel

model = ScriptedModel(
    Call("write", {"path": "answer.sh", "content": "echo $((6 * 7))\n"}),
    Call("bash", {"command": "bash answer.sh"}),
    lambda request: f"I wrote answer.sh, and it printed {request.messages[-1]['content'].strip()}.",
)


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(model=model, cwd=folder, extensions=[coding()]) as runtime:
            result = await runtime.run("Write a script that multiplies 6 by 7, and run it.")
    print(result.text)
    print(f"{result.status}: {result.usage.steps} steps, {result.usage.tools} tool calls")


asyncio.run(main())
