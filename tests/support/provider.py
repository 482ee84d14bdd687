"""A loopback server that plays a provider from a script, and the streams of three protocols."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()
"""A part of a response that makes the server send only comments from then on."""
DROP = object()
"""A part of a response that makes the server close the socket."""


@dataclass
class Response:
    """A scripted response. Each part is bytes, a JSON event, `HANG` or `DROP`."""

    parts: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "text/event-stream"})


@dataclass
class Received:
    """A request that the provider received, with the client's port."""

    path: str
    headers: object
    body: dict
    port: int


class Provider:
    """A server that sends the responses queued by `will`, and then those that `answer` returns."""

    def __init__(self, tls=None):
        self.script, self.requests = [], []
        self.answer = lambda body: refusal(418, "No more script.")
        # A request for a title races with the turn's own, so it has a script of its own.
        self.titles, self.title_requests = [], []
        self.closing, self.hung_up = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
            self.url = self.url.replace("http", "https")
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def will(self, *responses):
        self.script += responses

    @property
    def last(self):
        return self.requests[-1]

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except OSError:
            self.server.provider.hung_up.set()

    def do_GET(self):
        self._respond({})

    def do_POST(self):
        self._respond(json.loads(self.rfile.read(int(self.headers["Content-Length"])).decode()))

    def _respond(self, body):
        provider = self.server.provider
        script, requests = provider.script, provider.requests
        if "Write a title for" in str(body):
            script, requests = provider.titles, provider.title_requests
        requests.append(Received(self.path, self.headers, body, self.client_address[1]))
        response = script.pop(0) if script else provider.answer(body)
        self.send_response(response.status)
        for name, value in {**response.headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for part in response.parts:
            while part is HANG and not provider.closing.wait(0.02):
                self._send(b": still here\n\n")
            if part in (HANG, DROP):
                self.close_connection = True
                return
            self._send(part if isinstance(part, bytes) else sse(part))
        self._send(b"")

    def _send(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


def sse(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def refusal(status, message, **headers):
    """Return an HTTP error response."""
    body = json.dumps({"error": {"message": message, "type": "error"}}).encode()
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response([body], status, {"Content-Type": "application/json", **named})


def page(body, kind="text/html", **headers):
    """Return a response that serves a web page."""
    data = body if isinstance(body, bytes) else body.encode()
    return Response([data], headers={"Content-Type": kind, **headers})


def redirect(url):
    return Response([], 302, {"Location": url})


def chunk(finish=None, **delta):
    """Return one chunk of a chat completions stream."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    kind = "chat.completion.chunk"
    return {"id": "c", "object": kind, "created": 1, "model": "m", "choices": [choice]}


def piece(name=None, arguments="", **more):
    """Return a chunk with one piece of a tool call."""
    function = {"arguments": arguments, **({"name": name} if name else {})}
    return chunk(tool_calls=[{"type": "function", "function": function, **more}])


def openai(*chunks, finish="stop", usage=None):
    counted = [{**chunk(), "choices": [], "usage": usage}] if usage else []
    return Response([*chunks, chunk(finish), *counted, b"data: [DONE]\n\n"])


def says(text, **options):
    """Return a chat completions stream that answers with a text."""
    return openai(chunk(content=text), **options)


def calls(name, /, **arguments):
    """Return a chat completions stream that calls one tool."""
    return openai(piece(name, json.dumps(arguments), index=0, id="call_1"), finish="tool_calls")


def responses(item, delta):
    """Return a stream of OpenAI's Responses API, with one item of output."""
    whole = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
    place, empty = {"output_index": 0}, {"arguments": "", "content": []}
    ending = {**whole, "status": "completed", "output": [item], "usage": usage}
    return Response(
        [
            {"type": "response.created", "response": whole},
            {"type": "response.output_item.added", **place, "item": {**item, **empty}},
            {**delta, **place, "item_id": item["id"], "content_index": 0},
            {"type": "response.output_item.done", **place, "item": item},
            {"type": "response.completed", "response": ending},
        ]
    )


def anthropic(*blocks, stop="end_turn"):
    """Return an Anthropic stream. Each block is a list of its opening and its deltas."""
    usage = {"input_tokens": 100, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 10}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "model": "m"}
    parts = [{"type": "message_start", "message": {**message, "usage": usage}}]
    for index, (opening, *deltas) in enumerate(blocks):
        parts.append({"type": "content_block_start", "index": index, "content_block": opening})
        parts += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        parts.append({"type": "content_block_stop", "index": index})
    ending = {"delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}}
    return Response([*parts, {"type": "message_delta", **ending}, {"type": "message_stop"}])


def anthropic_text(text):
    return [{"type": "text", "text": ""}, {"type": "text_delta", "text": text}]


def gemini(*parts):
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 20, "candidatesTokenCount": 5, "totalTokenCount": 25}
    return Response([{"candidates": [candidate], "usageMetadata": usage}])
