"""A tracer provider that sends spans to an OTLP endpoint. Only this module imports the SDK."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.util.re import parse_env_headers

_MIN_QUEUE_SIZE = 2048
_HEADER_VARIABLES = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
_IN_OUR_EXPORT = ContextVar("qi_core.exporting", default=False)


def create_provider(
    endpoint: str | None,
    *,
    headers: Mapping[str, str],
    sample_rate: float | None,
    batch_size: int | None,
    interval: float | None,
    timeout: float,
    on_failure: Callable[[], None],
) -> TracerProvider:
    """Return a provider whose thread sends spans in batches, and calls `on_failure` if one fails.

    For an argument that is None, the standard OTEL_ variables apply. Times are in seconds.
    """
    exporter = _QuietExporter(endpoint, headers=headers, timeout=timeout)
    exporter.on_failure = on_failure
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "qi"}))
    provider = TracerProvider(
        resource=resource,
        sampler=None if sample_rate is None else TraceIdRatioBased(sample_rate),
        shutdown_on_exit=False,  # Otherwise a dead collector would delay the exit.
    )
    provider.add_span_processor(
        BatchSpanProcessor(
            exporter,
            max_queue_size=None if batch_size is None else max(batch_size, _MIN_QUEUE_SIZE),
            max_export_batch_size=batch_size,
            schedule_delay_millis=None if interval is None else interval * 1000,
        )
    )
    return provider


class _QuietExporter(OTLPSpanExporter):
    """An exporter that calls `on_failure` where the SDK's would log each batch that fails.

    The user then gets one warning for all of the failures. The host's own exporters still log.
    """

    on_failure: Callable[[], None]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(_is_from_another_exporter)
        token = _IN_OUR_EXPORT.set(True)
        try:
            result = super().export(spans)
        finally:
            _IN_OUR_EXPORT.reset(token)
        if result is not SpanExportResult.SUCCESS:
            self.on_failure()
        return result


def _is_from_another_exporter(record: logging.LogRecord) -> bool:
    return not _IN_OUR_EXPORT.get()


def without_environment_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers, with a blank for each one that the SDK would add from the environment.

    The headers in the environment are meant for another collector, and may hold its key.
    """
    blanks = {
        name: ""
        for variable in _HEADER_VARIABLES
        for name in parse_env_headers(os.environ.get(variable, ""), True)
    }
    return blanks | {name.lower(): value for name, value in headers.items()}
