"""The settings `otel` and `langfuse`."""

from typing import Annotated

import pydantic

from qi_core.config import Config, Section
from qi_core.extensions._tracing.langfuse import Langfuse

_Rate = Annotated[float, pydantic.Field(ge=0, le=1)]
_Seconds = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]

_VARIABLES = {
    "public_key": "LANGFUSE_PUBLIC_KEY",
    "secret_key": "LANGFUSE_SECRET_KEY",
    "base_url": "LANGFUSE_BASE_URL",
}


class _OtelSettings(Section):
    enabled: bool = False
    endpoint: str | None = pydantic.Field(default=None, repr=False)
    headers: dict[str, str] = pydantic.Field(default_factory=dict, repr=False)
    record_io: bool = False


class _LangfuseSettings(Section):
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
    otel: _OtelSettings = pydantic.Field(default_factory=dict, validate_default=True)
    langfuse: _LangfuseSettings = pydantic.Field(default_factory=dict, validate_default=True)


def langfuse_in(config: Config) -> Langfuse:
    """Return the project, whether or not it is enabled. Raises ConfigError without its keys."""
    given, environ = config.read(Settings).langfuse, config.environ
    found = {
        key: config.variable(name, setting=getattr(given, key)) for key, name in _VARIABLES.items()
    }
    # Its older name. Passed over, a self-hosted project's traces would go to the cloud.
    url = found.pop("base_url") or environ.get("LANGFUSE_HOST")
    return Langfuse(
        **found,
        **{"base_url": url} if url else {},
        environment=given.environment,
        release=given.release,
        sample_rate=given.sample_rate,
        flush_at=given.flush_at,
        flush_interval=given.flush_interval_seconds,
        timeout=given.timeout_seconds,
    )
