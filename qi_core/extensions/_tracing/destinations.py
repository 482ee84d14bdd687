"""Where spans are sent: to an OTLP collector or to Langfuse, and the settings for both."""

import base64
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self
from urllib.parse import urlsplit

import attrs
import pydantic

from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.extensions._shared.background import FirstError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_LANGFUSE_CLOUD = "https://cloud.langfuse.com"

_Rate = Annotated[float, pydantic.Field(ge=0, le=1)]
_Seconds = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class _OtelSettings(Section):
    """The settings under `otel`."""

    enabled: bool = False
    endpoint: str | None = pydantic.Field(default=None, repr=False)
    headers: dict[str, str] = pydantic.Field(default_factory=dict, repr=False)
    record_io: bool = False


class _LangfuseSettings(Section):
    """The settings under `langfuse`."""

    enabled: bool = False
    public_key: str = ""
    secret_key: str = pydantic.Field(default="", repr=False)
    base_url: str | None = None
    record_io: bool = False
    sample_rate: _Rate = 1
    environment: str | None = None
    release: str | None = None
    flush_at: pydantic.PositiveInt = 20
    flush_interval_seconds: _Seconds = 5
    timeout_seconds: _Seconds = 5


class Settings(Section):
    """The top-level settings that the tracing plugin reads."""

    otel: _OtelSettings = pydantic.Field(default_factory=dict, validate_default=True)
    langfuse: _LangfuseSettings = pydantic.Field(default_factory=dict, validate_default=True)


@attrs.frozen(eq=False)
class TraceExporter:
    """A tracer provider that sends its spans to one server. `Langfuse.open_exporter` returns one.

    A thread sends the spans in batches. A failure to send never raises, so check `error` after
    you call `close`.
    """

    provider: "TracerProvider"
    """The OpenTelemetry provider to make spans with."""
    _timeout: float
    _first_error: FirstError
    _failure_message: str

    @property
    def error(self) -> str | None:
        """A message for the user if any spans could not be sent, and otherwise None."""
        return self._first_error.text

    def close(self) -> None:
        """Send the remaining spans and shut the provider down. Blocks for the timeout at most."""
        thread = threading.Thread(target=self.provider.shutdown, name="qi traces", daemon=True)
        thread.start()
        thread.join(self._timeout)
        if thread.is_alive():
            self._first_error.record(self._failure_message)


@attrs.frozen(kw_only=True)
class Langfuse:
    """A Langfuse project, to pass to `tracing` or to `evals.export_to_langfuse`.

    A blank key, an invalid URL or a number out of range raises `ConfigError`.
    """

    public_key: str
    secret_key: str = attrs.field(repr=False)
    base_url: str = attrs.field(default=_LANGFUSE_CLOUD, repr=False)
    """The URL of the server; by default, Langfuse's cloud."""
    environment: str | None = None
    """A label for every span, such as "production"."""
    release: str | None = None
    """A label for every span that gives the version of your program."""
    sample_rate: float = 1
    """The share of traces to send, from 0 to 1. A trace is sent whole or not at all."""
    flush_at: int = 20
    """Spans are sent as soon as this many are waiting."""
    flush_interval: float = 5
    """The seconds after which waiting spans are sent, however few there are."""
    timeout: float = 5
    """The seconds allowed for one request with its retries, and for the last spans at close."""

    def __attrs_post_init__(self) -> None:
        keys = (self.public_key, self.secret_key)
        if not all(isinstance(key, str) and key.strip() for key in keys):
            raise ConfigError(
                "Langfuse needs both its keys. Set LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY."
            )
        check_url(self.base_url, "Langfuse's base URL")
        amounts = (self.flush_at, self.flush_interval, self.timeout)
        if not (0 <= self.sample_rate <= 1 and min(amounts) > 0):
            raise ConfigError(
                "Langfuse takes a sample_rate from 0 to 1, and a flush_at, flush_interval and "
                "timeout above 0."
            )

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the project that the `langfuse` settings and the `LANGFUSE_` variables describe.

        The setting `langfuse.enabled` makes no difference. Raises `ConfigError` if a key is
        missing.
        """
        settings = config.read(Settings).langfuse
        base_url = (
            config.variable("LANGFUSE_BASE_URL", setting=settings.base_url)
            # If this older name were ignored, a self-hosted project's traces would go to the cloud.
            or config.environ.get("LANGFUSE_HOST")
            or _LANGFUSE_CLOUD
        )
        return cls(
            public_key=config.variable("LANGFUSE_PUBLIC_KEY", setting=settings.public_key),
            secret_key=config.variable("LANGFUSE_SECRET_KEY", setting=settings.secret_key),
            base_url=base_url,
            environment=settings.environment,
            release=settings.release,
            sample_rate=settings.sample_rate,
            flush_at=settings.flush_at,
            flush_interval=settings.flush_interval_seconds,
            timeout=settings.timeout_seconds,
        )

    @property
    def auth_headers(self) -> Mapping[str, str]:
        """The headers that authenticate a request to Langfuse's API. They contain both keys."""
        credentials = f"{self.public_key.strip()}:{self.secret_key.strip()}".encode()
        return {"Authorization": f"Basic {base64.b64encode(credentials).decode()}"}

    @property
    def span_attributes(self) -> Mapping[str, str]:
        """The attributes that label a span with `environment` and `release`."""
        labels = {"langfuse.environment": self.environment, "langfuse.release": self.release}
        return {key: value for key, value in labels.items() if value}

    def open_exporter(self) -> TraceExporter:
        """Start an exporter that sends spans of your own to this project. You must close it.

        Give each span the `span_attributes`. Raises `ConfigError` if the extra `otel` is not
        installed.
        """
        return open_langfuse_exporter(self, FirstError())


def open_langfuse_exporter(langfuse: Langfuse, first_error: FirstError) -> TraceExporter:
    """Start an exporter for a Langfuse project, which records a failure in `first_error`."""
    check_extra()
    from qi_core.extensions._tracing.otlp import without_environment_headers

    headers = {**langfuse.auth_headers, "x-langfuse-ingestion-version": "4"}
    return _open_exporter(
        f"{langfuse.base_url.rstrip('/')}/api/public/otel/v1/traces",
        without_environment_headers(headers),
        first_error,
        sample_rate=langfuse.sample_rate,
        batch_size=langfuse.flush_at,
        interval=langfuse.flush_interval,
        timeout=langfuse.timeout,
    )


def open_collector_exporter(
    url: str | None, headers: Mapping[str, str], first_error: FirstError
) -> TraceExporter:
    """Start an exporter for an OTLP collector. Without a URL, the OTEL_ variables name one."""
    endpoint = url and f"{url.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    return _open_exporter(endpoint, headers, first_error)


def _open_exporter(
    endpoint: str | None,
    headers: Mapping[str, str],
    first_error: FirstError,
    *,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    interval: float | None = None,
    timeout: float = 5,
) -> TraceExporter:
    from qi_core.extensions._tracing.otlp import create_provider

    # The message names only the host, since the rest of a URL may hold a key.
    host = urlsplit(endpoint).netloc.rpartition("@")[2] if endpoint else "the collector"
    failure_message = (
        f"Some traces could not be sent to {host}. Check its address and its keys, or turn "
        "tracing off."
    )
    provider = create_provider(
        endpoint,
        headers=headers,
        sample_rate=sample_rate,
        batch_size=batch_size,
        interval=interval,
        timeout=timeout,
        on_failure=partial(first_error.record, failure_message),
    )
    return TraceExporter(provider, timeout, first_error, failure_message)


def check_extra(module: str = "opentelemetry.exporter.otlp.proto.http.trace_exporter") -> None:
    """Raise ConfigError if a module of the extra `otel` cannot be imported."""
    try:
        __import__(module)
    except ImportError:
        raise ConfigError("Traces need the extra otel. In a clone: pip install '.[otel]'") from None


def check_url(url: str, label: str) -> None:
    """Raise ConfigError unless this is an http or https URL. The message calls it `label`."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"{label} is not a valid URL. Write it as https://host/path.")
