"""openai-agents with `SQLiteSession`, which is written to at each step."""

import asyncio
import json
from contextlib import closing

from agents import Agent, FunctionTool, OpenAIChatCompletionsModel, Runner, SQLiteSession
from job import FUNCTIONS, SYSTEM, URL, read, work
from openai import AsyncOpenAI


async def invoke(context, arguments):
    return await read(**json.loads(arguments))


agent = Agent(
    name="coder",
    model=OpenAIChatCompletionsModel("small", AsyncOpenAI(base_url=URL, api_key="none")),
    instructions=SYSTEM,
    tools=[
        FunctionTool(
            it["name"], it["description"], it["parameters"], invoke, strict_json_schema=False
        )
        for it in FUNCTIONS
    ],
)


async def turn(prompt, session):
    with closing(SQLiteSession(session, "store/sessions.db")) as stored:
        run = Runner.run_streamed(agent, prompt, session=stored, max_turns=None)
        raw = (it.data async for it in run.stream_events() if it.type == "raw_response_event")
        return "".join([it.delta async for it in raw if it.type == "response.output_text.delta"])


asyncio.run(work(turn))
