"""A turn that outgrows its window: the model's view shrinks, and the session keeps everything."""

import asyncio

from qi_core import Compaction, Runtime, tool
from qi_core.events import Compacted
from qi_core.testing import Call, ScriptedModel


@tool(read_only=True, cost="high")
async def page(number: int) -> str:
    """Fetch a page of the report."""
    return f"Page {number} says that all is well. " * 50


async def main() -> None:
    model = ScriptedModel(
        *[Call("page", {"number": number}) for number in range(100)],
        "All is well.",
        context_window=8000,
    )
    summariser = ScriptedModel(*["Each page so far says that all is well."] * 10)
    runtime = Runtime(model=model, tools=[page], compaction=Compaction(model=summariser))
    async with runtime, runtime.stream("Read the whole report") as run:
        methods = {event.method async for event in run if isinstance(event, Compacted)}
    print(f"Room was made by: {', '.join(sorted(methods))}.")
    print(f"{run.session.usage().tools} results are in the session.")


asyncio.run(main())
