"""A loopback OTLP/HTTP receiver, which decodes what it gets with OpenTelemetry's own protobufs."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector:
    """A server that records the `spans` and `requests` that it receives.

    It answers with the HTTP status in `status`, or never if `status` is None.
    """

    def __init__(self):
        self.spans, self.requests, self.status = [], [], 200
        self._closing = threading.Event()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                request = SimpleNamespace(path=self.path, headers=self.headers, body=body)
                collector.requests.append(request)
                if collector.status is None:
                    collector._closing.wait()
                    return
                if collector.status == 200:
                    collector.spans += spans_in(body)
                self.send_response(collector.status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def hang_up(self):
        """End the requests that have had no answer."""
        self._closing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        self._server.shutdown()
        self._server.server_close()


def spans_in(body):
    """Return the spans of one OTLP request, with plain attributes and ids in hex."""
    return [
        SimpleNamespace(
            name=span.name,
            trace_id=span.trace_id.hex(),
            id=span.span_id.hex(),
            parent=span.parent_span_id.hex() or None,
            kind=span.kind,
            start=span.start_time_unix_nano,
            end=span.end_time_unix_nano,
            failed=span.status.code == span.status.STATUS_CODE_ERROR,
            message=span.status.message,
            attributes=_plain(span.attributes),
            events=[(event.name, _plain(event.attributes)) for event in span.events],
            resource=_plain(batch.resource.attributes),
        )
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in batch.scope_spans
        for span in scope.spans
    ]


def _plain(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(value):
    found = getattr(value, value.WhichOneof("value"))
    return [*map(_value, found.values)] if value.HasField("array_value") else found
