"""pydantic-ai ships no store that lasts, so each turn's conversation goes to a file of JSON."""

import asyncio
from pathlib import Path

from job import CLAUDE, FUNCTIONS, SYSTEM, URL, read, work
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, Tool
from pydantic_ai.conversation import ConversationTypeAdapter
from pydantic_ai.run import AgentRunResultEvent
from pydantic_ai.usage import UsageLimits

if CLAUDE:
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(CLAUDE, provider=AnthropicProvider(base_url=URL, api_key="none"))
else:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("small", provider=OpenAIProvider(base_url=URL, api_key="none"))

agent = Agent(
    model,
    instructions=SYSTEM,
    tools=[
        Tool.from_schema(read, function["name"], function["description"], function["parameters"])
        for function in FUNCTIONS
    ],
)


async def turn(prompt, session):
    said = []
    async with agent.run_stream_events(prompt, usage_limits=UsageLimits(request_limit=None)) as run:
        async for event in run:
            match event:
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    said.append(text)
                case PartStartEvent(part=TextPart(content=text)):
                    said.append(text)
                case AgentRunResultEvent(result=result):
                    stored = ConversationTypeAdapter.dump_json(result.conversation)
                    Path("store", f"{session}.json").write_bytes(stored)
    return "".join(said)


asyncio.run(work(turn))
