"""Keep a conversation on disk, pick it up in another runtime, and branch it."""

import asyncio
import tempfile

from qi_core import Request, Runtime
from qi_core.stores import JsonlStore
from qi_core.testing import ScriptedModel


def recite(request: Request) -> str:
    prompts = [message["content"] for message in request.messages if message["role"] == "user"]
    return "So far: " + ", ".join(prompts)


async def main(folder: str) -> None:
    async with Runtime(model=ScriptedModel(recite), store=JsonlStore(folder)) as runtime:
        session = await runtime.sessions.new(id="lunch")
        await runtime.run("soup", session=session)

    # This could be another process, on another day.
    async with Runtime(model=ScriptedModel(recite, recite), store=JsonlStore(folder)) as runtime:
        session = await runtime.sessions.open("lunch")
        after_soup = session.leaf
        print((await runtime.run("cake", session=session)).text)

        session.move_to(after_soup)
        print((await runtime.run("fruit", session=session)).text)
        print(f"Both are kept: {len(session.children(after_soup))} branches.")


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
