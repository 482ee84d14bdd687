"""Redirect a turn while it runs, queue the next one, and get back what an abort leaves unsent."""

import asyncio

from qi_core import Request, Runtime, events
from qi_core.testing import ScriptedModel


def repeat(request: Request) -> str:
    return f"You said: {request.messages[-1]['content']}"


async def main() -> None:
    async with Runtime(model=ScriptedModel(*[repeat] * 4)) as runtime:
        async with runtime.stream("Use tabs.") as run:
            run.steer("No, use spaces.")
            run.follow_up("Now add a test.")
            async for event in run:
                if isinstance(event, events.TurnEnd):
                    print(event.text)

        async with runtime.stream("Rewrite it all.", session=run.session) as run:
            run.follow_up("Then publish it.")
            print("Not sent:", *run.abort())


asyncio.run(main())
