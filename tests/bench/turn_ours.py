"""A coding agent as a program would embed it: all tools, files on disk, every event read."""

import asyncio
import os

from timing import measure

from qi_core import Runtime
from qi_core.extensions import coding
from qi_core.models import ChatCompletions
from qi_core.stores import JsonlStore


async def main():
    async def turn(prompt):
        async with runtime.stream(prompt) as run:
            async for _ in run:
                pass
            return (await run.result()).text

    model = ChatCompletions("small", base_url=os.environ["OPENAI_BASE_URL"])
    async with Runtime(model=model, extensions=[coding()], store=JsonlStore("sessions")) as runtime:
        await measure(turn)


asyncio.run(main())
