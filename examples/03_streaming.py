"""Show a turn as it happens, on any compatible server. Needs OPENAI_BASE_URL and OPENAI_MODEL."""

import asyncio
import os

from qi_core import Runtime, events
from qi_core.extensions import coding
from qi_core.models import ChatCompletions


async def main() -> None:
    model = ChatCompletions(
        os.environ["OPENAI_MODEL"],
        base_url=os.environ["OPENAI_BASE_URL"],
        api_key=os.environ.get("OPENAI_API_KEY"),
    )
    async with (
        Runtime(model=model, extensions=[coding(tools=["read", "ls"])]) as runtime,
        runtime.stream("What is in this folder?") as run,
    ):
        async for event in run:
            match event:
                case events.TextDelta(text=text):
                    print(text, end="", flush=True)
                case events.ToolStart(name=name):
                    print(f"[{name}]")
                case events.Retrying():
                    print("\n[starting this reply again]")
                case events.TurnEnd(status=status):
                    print(f"\n[{status}]")


asyncio.run(main())
