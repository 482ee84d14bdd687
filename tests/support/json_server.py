"""A loopback server for a JSON API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    """A request that the server received."""

    method: str
    path: str
    """The path and the query, exactly as they were sent."""
    headers: object
    body: object


class Service:
    """A server that sends the replies in `script`, and then those that `answer` returns.

    A reply is a status, a body and optionally headers.
    """

    def __init__(self):
        self.requests, self.script, self.closing = [], [], threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def answer(self, asked):
        return 404, {}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        if not self.closing.is_set():
            self.closing.set()
            self._server.shutdown()
            self._server.server_close()


SILENCE = object()
"""A reply that makes the server never answer."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        service = self.server.service
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        asked = Asked(self.command, self.path, self.headers, json.loads(data or "null"))
        service.requests.append(asked)
        reply = service.script.pop(0) if service.script else service.answer(asked)
        if reply is SILENCE:
            service.closing.wait()
            return
        status, body, headers = (*reply, {})[:3]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
