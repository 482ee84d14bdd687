"""A coding agent as a program would embed it: all tools, files on disk, every event read."""

import asyncio
import os

from job import CLAUDE, URL, work

from qi_core import Runtime, TextDelta
from qi_core.extensions import coding
from qi_core.models import AnthropicMessages, ChatCompletions, LiteLLM
from qi_core.stores import JsonlStore


async def main():
    async def turn(prompt, session):
        async with runtime.stream(prompt) as run:
            return "".join([event.text async for event in run if isinstance(event, TextDelta)])

    if os.environ.get("TRANSPORT") == "LiteLLM":
        model = LiteLLM("openai/small", api_base=URL, api_key="none")
    elif CLAUDE:
        model = AnthropicMessages(CLAUDE, base_url=URL, api_key="none")
    else:
        model = ChatCompletions("small", base_url=URL)
    async with Runtime(model=model, extensions=[coding()], store=JsonlStore("store")) as runtime:
        await work(turn)


asyncio.run(main())
