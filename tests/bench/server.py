"""The scripted server. The prompt "S C" asks for S calls to `read`, then an answer in C chunks."""

import socket

import orjson
from aiohttp import web


def event(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = {"id": "c", "object": "chat.completion.chunk", "model": "small", "choices": choices}
    return b"data: " + orjson.dumps({**chunk, **more}) + b"\n\n"


async def complete(request):
    messages = orjson.loads(await request.read())["messages"]
    prompt = next(it["content"] for it in messages[1:] if not it["content"].startswith("<context"))
    steps, chunks = map(int, prompt.split())
    results = [message["content"] for message in messages if message["role"] == "tool"]
    assert all(result.startswith("print(") for result in results)
    if len(results) < steps:
        function = {"name": "read", "arguments": '{"path": "file.py"}'}
        call = {"index": 0, "id": f"call_{len(results)}", "type": "function", "function": function}
        events = [event({"content": "word "})] * chunks
        events += [event({"tool_calls": [call]}), event({}, "tool_calls")]
    else:
        events = [event({"content": "word "})] * chunks + [event({}, "stop")]
    usage = {"prompt_tokens": 1000, "completion_tokens": chunks, "total_tokens": 1000 + chunks}
    # All at once: waking for each chunk costs both sides alike, and would flatter the ratio.
    body = b"".join([*events, event(usage=usage), b"data: [DONE]\n\n"])
    return web.Response(body=body, content_type="text/event-stream")


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
app = web.Application()
app.router.add_post("/v1/chat/completions", complete)
web.run_app(app, sock=listener, print=None)
