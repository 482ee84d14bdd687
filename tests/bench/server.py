"""The scripted server. It keeps the text of each finished turn, for `GET /turns`.

The prompt "S C NAME" asks for S replies of C chunks each, of which all but the last call `read`.
"""

import socket
from pathlib import Path

import orjson
from aiohttp import web

FILE = Path("file.py").read_text().strip()
finished = []


def words(name, step, chunks):
    """Return a reply's chunks. The last is unique.

    The chunks vary, since litellm breaks off a stream that repeats itself.
    """
    return [*(f"word{number % 10} " for number in range(chunks - 1)), f"<{name}.{step}>"]


def event(id, delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "small"}
    return b"data: " + orjson.dumps({**chunk, "choices": choices, **more}) + b"\n\n"


async def complete(request):
    body = orjson.loads(await request.read())
    if "tools" not in body:  # `qi` asks for a title beside its turn
        return stream([event("title", {"content": "A title"}, "stop")])
    messages = body["messages"]
    prompt = [message["content"] for message in messages if message["role"] == "user"][-1]
    steps, chunks, name = prompt.split()[-3:]  # `qi` puts its facts before the prompt
    steps, chunks = int(steps), int(chunks)
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not all(FILE in result for result in results):
        raise web.HTTPBadRequest(text="A result of `read` is not the file.")
    step = len(results)
    id = f"{name}_{step}"
    events = [event(id, {"role": "assistant", "content": ""})]
    events += [event(id, {"content": word}) for word in words(name, step, chunks)]
    if step + 1 < steps:
        function = {"name": "read", "arguments": '{"path": "file.py"}'}
        call = {"index": 0, "id": f"call_{id}", "type": "function", "function": function}
        events += [event(id, {"tool_calls": [call]}), event(id, {}, "tool_calls")]
    else:
        events.append(event(id, {}, "stop"))
        finished.append(
            "".join(word for index in range(steps) for word in words(name, index, chunks))
        )
    usage = {"prompt_tokens": 1000, "completion_tokens": chunks, "total_tokens": 1000 + chunks}
    return stream([*events, event(id, usage=usage)])


async def messages(request):
    """Play the same script in Anthropic's protocol."""
    body = orjson.loads(await request.read())
    blocks = []
    for content in (message["content"] for message in body["messages"]):
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
    steps, chunks, name = blocks[0]["text"].split()
    steps, chunks = int(steps), int(chunks)
    results = [block["content"] for block in blocks if block["type"] == "tool_result"]
    if not all(
        FILE in (result if isinstance(result, str) else result[0]["text"]) for result in results
    ):
        raise web.HTTPBadRequest(text="A result of `read` is not the file.")
    step, is_last = len(results), len(results) + 1 == steps
    usage = {"input_tokens": 1000, "output_tokens": 1}
    opening = {"id": f"{name}_{step}", "type": "message", "role": "assistant", "content": []}
    events = [("message_start", {"message": {**opening, "model": body["model"], "usage": usage}})]
    deltas = [{"type": "text_delta", "text": word} for word in words(name, step, chunks)]
    events += block_events(0, {"type": "text", "text": ""}, deltas)
    if is_last:
        finished.append(
            "".join(word for index in range(steps) for word in words(name, index, chunks))
        )
    else:
        call = {"type": "tool_use", "id": f"toolu_{name}_{step}", "name": "read", "input": {}}
        arguments = {"type": "input_json_delta", "partial_json": '{"path": "file.py"}'}
        events += block_events(1, call, [arguments])
    ending = {"stop_reason": "end_turn" if is_last else "tool_use", "stop_sequence": None}
    events.append(("message_delta", {"delta": ending, "usage": {"output_tokens": chunks}}))
    lines = [
        b"event: %s\ndata: %s\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))
        for kind, fields in [*events, ("message_stop", {})]
    ]
    return stream(lines, end=b"")


def block_events(index, opening, deltas):
    return [
        ("content_block_start", {"index": index, "content_block": opening}),
        *(("content_block_delta", {"index": index, "delta": delta}) for delta in deltas),
        ("content_block_stop", {"index": index}),
    ]


def stream(events, end=b"data: [DONE]\n\n"):
    # All at once: waking for each chunk costs every contender alike, and would hide their own cost.
    body = b"".join([*events, end])
    return web.Response(body=body, content_type="text/event-stream")


async def turns(request):
    response = web.json_response(finished)
    finished.clear()
    return response


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = web.Application(client_max_size=100_000_000)
app.add_routes([web.post("/chat/completions", complete), web.post("/v1/messages", messages)])
app.add_routes([web.get("/turns", turns)])
web.run_app(app, sock=listener, print=None, backlog=1024)
