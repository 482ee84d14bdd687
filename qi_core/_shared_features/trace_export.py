"""Sending spans to Langfuse or to an OTLP collector, for the tracing plugin and for evals.

A failure to send never raises. The exporter calls `report_failure` with a message for the user,
from any thread. The module `otlp` imports OpenTelemetry's SDK, so it is imported only when needed.
"""

import base64
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import attrs

from qi_core.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from qi_core.extensions import Langfuse


@attrs.frozen(eq=False)
class TraceExporter:
    """A tracer provider whose thread sends its spans to one server, in batches."""

    provider: "TracerProvider"
    _timeout: float
    _on_failure: Callable[[], None]

    def close(self) -> None:
        """Send the remaining spans and shut the provider down. Blocks for the timeout at most."""
        thread = threading.Thread(target=self.provider.shutdown, name="qi traces", daemon=True)
        thread.start()
        thread.join(self._timeout)
        if thread.is_alive():
            self._on_failure()


def langfuse_headers(langfuse: "Langfuse") -> dict[str, str]:
    """Return the headers that authenticate a request to Langfuse's API. They contain both keys."""
    credentials = f"{langfuse.public_key.strip()}:{langfuse.secret_key.strip()}".encode()
    return {"Authorization": f"Basic {base64.b64encode(credentials).decode()}"}


def langfuse_labels(langfuse: "Langfuse") -> dict[str, str]:
    """Return the attributes that label a span with the project's `environment` and `release`."""
    labels = {"langfuse.environment": langfuse.environment, "langfuse.release": langfuse.release}
    return {key: value for key, value in labels.items() if value}


def open_langfuse_exporter(
    langfuse: "Langfuse", report_failure: Callable[[str], None]
) -> TraceExporter:
    """Start an exporter for a Langfuse project. You must close it."""
    check_extra()
    from qi_core._shared_features.otlp import without_environment_headers

    headers = {**langfuse_headers(langfuse), "x-langfuse-ingestion-version": "4"}
    return _open_exporter(
        f"{langfuse.base_url.rstrip('/')}/api/public/otel/v1/traces",
        without_environment_headers(headers),
        report_failure,
        sample_rate=langfuse.sample_rate,
        batch_size=langfuse.flush_at,
        interval=langfuse.flush_interval,
        timeout=langfuse.timeout,
    )


def open_collector_exporter(
    url: str | None, headers: Mapping[str, str], report_failure: Callable[[str], None]
) -> TraceExporter:
    """Start an exporter for an OTLP collector. Without a URL, the OTEL_ variables name one."""
    endpoint = url and f"{url.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    return _open_exporter(endpoint, headers, report_failure)


def _open_exporter(
    endpoint: str | None,
    headers: Mapping[str, str],
    report_failure: Callable[[str], None],
    *,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    interval: float | None = None,
    timeout: float = 5,
) -> TraceExporter:
    from qi_core._shared_features.otlp import create_provider

    # The message names only the host, since the rest of a URL may hold a key.
    host = urlsplit(endpoint).netloc.rpartition("@")[2] if endpoint else "the collector"
    failure_message = (
        f"Some traces could not be sent to {host}. Check its address and its keys, or turn "
        "tracing off."
    )
    on_failure = partial(report_failure, failure_message)
    provider = create_provider(
        endpoint,
        headers=headers,
        sample_rate=sample_rate,
        batch_size=batch_size,
        interval=interval,
        timeout=timeout,
        on_failure=on_failure,
    )
    return TraceExporter(provider, timeout, on_failure)


def check_extra(module: str = "opentelemetry.exporter.otlp.proto.http.trace_exporter") -> None:
    """Raise ConfigError if a module of the extra `otel` cannot be imported."""
    try:
        __import__(module)
    except ImportError:
        raise ConfigError("Traces need the extra otel. In a clone: pip install '.[otel]'") from None
