"""The least that an agent loop can do: no validation, no storage, no events, no retries."""

import asyncio
import os

import aiohttp
import orjson
from timing import measure


async def main():
    with open("preamble.json", "rb") as file:
        system, tools = orjson.loads(file.read())
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"

    async def turn(prompt):
        messages = [system, {"role": "user", "content": prompt}]
        while True:
            body = {"model": "small", "messages": messages, "tools": tools, "stream": True}
            text, calls, rest = [], [], b""
            async with client.post(url, data=orjson.dumps(body)) as response:
                async for data in response.content.iter_any():
                    *events, rest = (rest + data).split(b"\n\n")
                    for event in events:
                        if event.startswith(b"data: {"):
                            for choice in orjson.loads(event[6:])["choices"]:
                                text.append(choice["delta"].get("content", ""))
                                calls += choice["delta"].get("tool_calls", ())
            if not calls:
                return "".join(text)
            messages.append({"role": "assistant", "content": "".join(text), "tool_calls": calls})
            for call in calls:
                with open(orjson.loads(call["function"]["arguments"])["path"]) as file:
                    result = {"role": "tool", "tool_call_id": call["id"], "content": file.read()}
                messages.append(result)

    async with aiohttp.ClientSession() as client:
        await measure(turn)


asyncio.run(main())
