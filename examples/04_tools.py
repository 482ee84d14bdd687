"""Give the model a tool that reaches your own objects. Uses the model that `qi` is set up with."""

import asyncio

from qi_core import Context, ToolError, load_runtime, tool
from qi_core.stores import MemoryStore


@tool(read_only=True)
async def ticket(number: int, ctx: Context) -> str:
    """Look up a ticket."""
    tickets: dict[int, str] = ctx.context
    if number not in tickets:
        raise ToolError(f"There is no ticket {number}.")
    return tickets[number]


async def main() -> None:
    tickets = {41: "The export drops the last row."}
    async with load_runtime(tools=[ticket], builtin_tools=False, store=MemoryStore()) as runtime:
        result = await runtime.run("What is ticket 41 about?", context=tickets)
    print(result.text)


asyncio.run(main())
