"""The runtime behind qi-coding-agent's command, with its own tools and its session files."""

import asyncio

from job import SYSTEM, work
from qi_agent.runtime import QiRuntime

runtime = QiRuntime(session_dir_path="store", base_prompt_override=SYSTEM)


async def turn(prompt, session):
    # The session gets a title, or the runtime would ask the model for one.
    events = runtime.stream(prompt, runtime.sessions.create(session, cwd=runtime.cwd))
    return "".join([event.text async for event in events if event.kind == "text_delta"])


asyncio.run(work(turn))
