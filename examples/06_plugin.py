"""A plugin that instructs the model, guards its calls and watches the turn."""

import asyncio
import tempfile

from qi_core import Context, Deny, Runtime, ToolCall, events, hookimpl
from qi_core.extensions import coding
from qi_core.testing import Call, ScriptedModel


class DocsOnly:
    @hookimpl
    def qi_instructions(self) -> str:
        return "Change only files under docs/."

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Deny | None:
        if call.name not in ("write", "edit"):
            return None
        path = await ctx.workspace.resolve(call.arguments["path"])
        return None if path.startswith("docs/") else Deny(f"{path} is not under docs/.")

    @hookimpl
    def qi_event(self, event: events.Event) -> None:
        if isinstance(event, events.ToolEnd):
            print(f"{event.name}: {event.result.text}")


model = ScriptedModel(
    Call("write", {"path": "docs/../setup.py", "content": ""}),
    Call("write", {"path": "docs/intro.md", "content": "# Hello\n"}),
    "Done.",
)


async def main(folder: str) -> None:
    # A shell could write anywhere, so a guard on paths means leaving it out.
    async with Runtime(
        model=model, cwd=folder, extensions=[coding(), DocsOnly()], exclude_tools=["bash"]
    ) as runtime:
        await runtime.run("Write an introduction.")


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
