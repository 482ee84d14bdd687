"""The scripted server. It keeps what it said in each turn that got to its end, for `GET /turns`.

The prompt "S C NAME" asks for S replies of C chunks each, of which all but the last call `read`.
"""

import socket
from pathlib import Path

import orjson
from aiohttp import web

FILE = Path("file.py").read_text().strip()
finished = []


def words(name, step, chunks):
    """They differ, since litellm breaks off a stream that repeats itself. The last is unique."""
    return [*(f"word{it % 10} " for it in range(chunks - 1)), f"<{name}.{step}>"]


def event(id, delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "small"}
    return b"data: " + orjson.dumps({**chunk, "choices": choices, **more}) + b"\n\n"


async def complete(request):
    body = orjson.loads(await request.read())
    if "tools" not in body:  # `qi` asks for a title beside its turn
        return stream([event("title", {"content": "A title"}, "stop")])
    messages = body["messages"]
    steps, chunks, name = [it["content"] for it in messages if it["role"] == "user"][-1].split()
    steps, chunks = int(steps), int(chunks)
    results = [it["content"] for it in messages if it["role"] == "tool"]
    if not all(FILE in it for it in results):
        raise web.HTTPBadRequest(text="A result of `read` is not the file.")
    step = len(results)
    id = f"{name}_{step}"
    events = [event(id, {"role": "assistant", "content": ""})]
    events += [event(id, {"content": it}) for it in words(name, step, chunks)]
    if step + 1 < steps:
        function = {"name": "read", "arguments": '{"path": "file.py"}'}
        call = {"index": 0, "id": f"call_{id}", "type": "function", "function": function}
        events += [event(id, {"tool_calls": [call]}), event(id, {}, "tool_calls")]
    else:
        events.append(event(id, {}, "stop"))
        finished.append("".join(word for it in range(steps) for word in words(name, it, chunks)))
    usage = {"prompt_tokens": 1000, "completion_tokens": chunks, "total_tokens": 1000 + chunks}
    return stream([*events, event(id, usage=usage)])


def stream(events):
    # All at once: waking for each chunk costs every contender alike, and would hide their own cost.
    body = b"".join([*events, b"data: [DONE]\n\n"])
    return web.Response(body=body, content_type="text/event-stream")


async def turns(request):
    response = web.json_response(finished)
    finished.clear()
    return response


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = web.Application(client_max_size=100_000_000)
app.add_routes([web.post("/chat/completions", complete), web.get("/turns", turns)])
web.run_app(app, sock=listener, print=None, backlog=1024)
