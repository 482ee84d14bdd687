"""A server for the loads that server.py does not make. The prompt chooses the load.

text N       an answer in N chunks
arguments N  a call to `write` whose arguments come in N chunks, and then an answer
subagent N   a call to `agent` that asks for `text N`, and then an answer
together N   an answer that stops halfway until N of them have got that far
"""

import asyncio
import socket

import orjson
from aiohttp import web

WORD = "word "
PAGE = "<p>A paragraph with <b>bold</b> words in it, and some more.</p>\n" * 78_000
barriers = {}


def event(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return b"data: " + orjson.dumps({"choices": [choice]}) + b"\n\n"


def piece(**function):
    return event({"tool_calls": [{"index": 0, "function": function}]})


async def complete(request):
    last = orjson.loads(await request.read())["messages"][-1]
    kind, count = last["content"].split() if last["role"] == "user" else ("text", 1)
    count, word = int(count), event({"content": WORD})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    if kind == "text":
        await response.write(word * count)
    elif kind == "arguments":
        await response.write(piece(name="write", arguments='{"path": "out.txt", "content": "'))
        await response.write(piece(arguments=WORD) * count + piece(arguments='"}'))
    elif kind == "subagent":
        arguments = f'{{"prompt": "text {count}", "description": "talk"}}'
        await response.write(piece(name="agent", arguments=arguments))
    else:
        await response.write(word * 50)
        await barriers.setdefault(count, asyncio.Barrier(count)).wait()
        await response.write(word * 50)
    await response.write(event({}, "stop") + b"data: [DONE]\n\n")
    return response


async def page(request):
    return web.Response(text=PAGE, content_type="text/html")


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = web.Application(client_max_size=100_000_000)
app.add_routes([web.post("/chat/completions", complete), web.get("/page", page)])
web.run_app(app, sock=listener, print=None, backlog=4096, handler_cancellation=True)
