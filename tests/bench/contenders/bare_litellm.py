"""A minimal agent loop on litellm."""

import asyncio
import json

import litellm
from job import SYSTEM, TOOLS, URL, read, work


async def turn(prompt, session):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    said = []
    while True:
        text, calls = [], []
        async for chunk in await litellm.acompletion(
            model="openai/small",
            messages=messages,  # If positional, litellm would keep foreign signatures.
            tools=TOOLS,
            stream=True,
            stream_options={"include_usage": True},
            api_base=URL,
            api_key="none",
        ):
            for choice in chunk.choices:
                text.append(choice.delta.content or "")
                calls += [piece.model_dump() for piece in choice.delta.tool_calls or ()]
        said.append("".join(text))
        if not calls:
            return "".join(said)
        messages.append({"role": "assistant", "content": said[-1], "tool_calls": calls})
        for call in calls:
            result = await read(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


asyncio.run(work(turn))
