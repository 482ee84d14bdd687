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
            function["name"],
            function["description"],
            function["parameters"],
            invoke,
            strict_json_schema=False,
        )
        for function in FUNCTIONS
    ],
)


async def turn(prompt, session):
    with closing(SQLiteSession(session, "store/sessions.db")) as stored:
        run = Runner.run_streamed(agent, prompt, session=stored, max_turns=None)
        raw = (
            event.data async for event in run.stream_events() if event.type == "raw_response_event"
        )
        return "".join(
            [event.delta async for event in raw if event.type == "response.output_text.delta"]
        )


asyncio.run(work(turn))
