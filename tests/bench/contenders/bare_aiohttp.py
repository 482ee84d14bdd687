"""A minimal agent loop: no validation, no storage, no events, no retries."""

import asyncio

import aiohttp
import orjson
from job import SYSTEM, TOOLS, URL, read, work


async def main():
    async def turn(prompt, session):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
        said = []
        while True:
            body = {"model": "small", "messages": messages, "tools": TOOLS, "stream": True}
            text, calls, rest = [], [], b""
            async with client.post(f"{URL}/chat/completions", data=orjson.dumps(body)) as response:
                async for data in response.content.iter_any():
                    *events, rest = (rest + data).split(b"\n\n")
                    for event in events:
                        if event.startswith(b"data: {"):
                            for choice in orjson.loads(event[6:])["choices"]:
                                text.append(choice["delta"].get("content", ""))
                                calls += choice["delta"].get("tool_calls", ())
            said.append("".join(text))
            if not calls:
                return "".join(said)
            messages.append({"role": "assistant", "content": said[-1], "tool_calls": calls})
            for call in calls:
                result = await read(**orjson.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async with aiohttp.ClientSession() as client:
        await work(turn)


asyncio.run(main())
