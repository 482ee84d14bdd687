"""agno with `SqliteDb`, which by default is written to once a turn."""

import asyncio

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.run.agent import RunContentEvent
from agno.tools import Function
from job import CLAUDE, FUNCTIONS, SYSTEM, URL, read, work

if CLAUDE:
    from agno.models.anthropic import Claude

    model = Claude(id=CLAUDE, api_key="none", client_params={"base_url": URL})
else:
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id="small", base_url=URL, api_key="none")

agent = Agent(
    model=model,
    system_message=SYSTEM,
    tools=[
        Function(**function, entrypoint=read, skip_entrypoint_processing=True)
        for function in FUNCTIONS
    ],
    db=SqliteDb(db_file="store/sessions.db"),
    add_history_to_context=True,
    telemetry=False,
)


async def turn(prompt, session):
    events = agent.arun(prompt, session_id=session, stream=True)
    return "".join(
        [event.content or "" async for event in events if isinstance(event, RunContentEvent)]
    )


asyncio.run(work(turn))
