"""Where spans are sent: to an OTLP collector or to Langfuse, and the settings for both."""

from typing import Annotated, Self
from urllib.parse import urlsplit

import attrs
import pydantic

from qi_core.config import Config, Section
from qi_core.errors import ConfigError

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


def check_url(url: str, label: str) -> None:
    """Raise ConfigError unless this is an http or https URL. The message calls it `label`."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"{label} is not a valid URL. Write it as https://host/path.")
