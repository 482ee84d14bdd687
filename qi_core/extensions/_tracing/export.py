"""A tracer provider of our own, which sends its spans to one OTLP endpoint."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.util.re import parse_env_headers

from qi_core.extensions._shared.background import FirstError

_QUEUED_SPANS = 2048
_OURS = ContextVar("qi_core.exporting", default=False)


class Exporter:
    """Spans leave in batches, from a thread. A failure is noted in `trouble`, and never raised.

    What is None is left to the standard OTEL_ variables.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        sample_rate: float | None = None,
        batch: int | None = None,
        interval: float | None = None,
        timeout: float = 5,
        trouble: FirstError | None = None,
    ) -> None:
        self._trouble = trouble or FirstError()
        self._timeout = timeout
        # The host alone, since the rest of a URL may hold a key.
        where = urlsplit(endpoint).netloc.rpartition("@")[2] if endpoint else "the collector"
        self._failure = (
            f"Some traces could not be sent to {where}. Check its address and its keys, or turn "
            "tracing off."
        )
        sender = _Sender(endpoint, headers=headers, timeout=timeout)
        sender.failed = lambda: self._trouble.record(self._failure)
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "qi"}))
        self.provider = TracerProvider(
            resource=resource,
            sampler=None if sample_rate is None else TraceIdRatioBased(sample_rate),
            shutdown_on_exit=False,  # which would hold the exit up for a dead collector
        )
        self.provider.add_span_processor(
            BatchSpanProcessor(
                sender,
                max_queue_size=batch and max(batch, _QUEUED_SPANS),
                max_export_batch_size=batch,
                schedule_delay_millis=interval and interval * 1000,
            )
        )

    @property
    def problem(self) -> str | None:
        return self._trouble.text

    def close(self) -> None:
        """Send what is left. It blocks for no longer than the timeout."""
        closing = threading.Thread(target=self.provider.shutdown, name="qi traces", daemon=True)
        closing.start()
        closing.join(self._timeout)
        if closing.is_alive():
            self._trouble.record(self._failure)


class _Sender(OTLPSpanExporter):
    """The SDK logs every batch that fails. For ours, one warning stands for them all."""

    failed: Callable[[], None]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(_is_anothers)
        mark = _OURS.set(True)
        try:
            result = super().export(spans)
        finally:
            _OURS.reset(mark)
        if result is not SpanExportResult.SUCCESS:
            self.failed()
        return result


def _is_anothers(record: logging.LogRecord) -> bool:
    return not _OURS.get()


def only(headers: Mapping[str, str]) -> dict[str, str]:
    """Blank the headers that the SDK adds from the environment: they are another collector's."""
    names = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
    others = (key for it in names for key in parse_env_headers(os.environ.get(it, ""), True))
    return {**dict.fromkeys(others, ""), **{key.lower(): it for key, it in headers.items()}}
