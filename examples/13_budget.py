"""A turn stops at its budget, and resumes with a larger one."""

import asyncio

from qi_core import Budget, Runtime, tool
from qi_core.models import Price
from qi_core.testing import Call, Reply, ScriptedModel


@tool(read_only=True)
async def page(number: int) -> str:
    """Read a page of the report."""
    return f"Page {number}."


used = {"prompt_tokens": 10_000, "completion_tokens": 0}
steps = [Reply(calls=[Call("page", {"number": n})], usage=used) for n in range(5)]
model = ScriptedModel(*steps, Reply("All read.", usage=used), price=Price(input=3, output=15))


async def main() -> None:
    async with Runtime(model=model, tools=[page], budget=Budget(cost=0.05, seconds=60)) as runtime:
        result = await runtime.run("Read the report.")
        print(f"{result.status} at ${result.usage.cost}: {result.notices[-1]}")
        result = await runtime.resume(result.session, budget=Budget(cost=1))
        print(f"{result.status} at ${result.usage.cost}: {result.text}")


asyncio.run(main())
