"""Langfuse, as a preset of the OTLP exporter."""

import base64
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import attrs

from qi_core.errors import ConfigError
from qi_core.extensions._shared.background import FirstError

if TYPE_CHECKING:
    from qi_core.extensions._tracing.export import Exporter


def check_extra(module: str = "opentelemetry.exporter.otlp.proto.http.trace_exporter") -> None:
    try:
        __import__(module)
    except ImportError:
        raise ConfigError("Traces need the extra otel. In a clone: pip install '.[otel]'") from None


def check_url(url: str, what: str) -> None:
    try:
        fits = urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname
    except ValueError:
        fits = None
    if not fits:
        raise ConfigError(f"{what} is no address. Write it as https://host/path.")


@attrs.frozen(kw_only=True)
class Langfuse:
    """A Langfuse project, for `tracing` and for `evals.export_to_langfuse`. Times are in seconds.

    A blank key, a wrong address or a number out of range raises `ConfigError`.
    """

    public_key: str
    secret_key: str = attrs.field(repr=False)
    base_url: str = attrs.field(default="https://cloud.langfuse.com", repr=False)
    """The server's address; by default, that of Langfuse's cloud."""
    environment: str | None = None
    """A label of every span, such as "production"."""
    release: str | None = None
    """Another, for the version of your program."""
    sample_rate: float = 1
    """The share of traces to send, each whole."""
    flush_at: int = 20
    """Spans are sent when there are this many, or after `flush_interval`."""
    flush_interval: float = 5
    timeout: float = 5
    """For one request with its retries, and for what is left when the runtime closes."""

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(it, str) and it.strip() for it in (self.public_key, self.secret_key)):
            raise ConfigError(
                "Langfuse needs both its keys. Set LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY."
            )
        check_url(self.base_url, "Langfuse's base URL")
        amounts = self.flush_at, self.flush_interval, self.timeout
        if not (0 <= self.sample_rate <= 1 and min(amounts) > 0):
            raise ConfigError(
                "Langfuse takes a sample_rate from 0 to 1, and other numbers that are above 0."
            )

    @property
    def _headers(self) -> Mapping[str, str]:
        pair = f"{self.public_key.strip()}:{self.secret_key.strip()}".encode()
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}

    @property
    def _labels(self) -> Mapping[str, str]:
        """The attributes of every span."""
        labels = {"langfuse.environment": self.environment, "langfuse.release": self.release}
        return {key: value for key, value in labels.items() if value}

    def _exporter(self, trouble: FirstError | None = None) -> "Exporter":
        check_extra()
        from qi_core.extensions._tracing.export import Exporter, only

        return Exporter(
            f"{self.base_url.rstrip('/')}/api/public/otel/v1/traces",
            headers=only({**self._headers, "x-langfuse-ingestion-version": "4"}),
            sample_rate=self.sample_rate,
            batch=self.flush_at,
            interval=self.flush_interval,
            timeout=self.timeout,
            trouble=trouble,
        )
