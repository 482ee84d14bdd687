"""The sizes and deadlines that a host can change."""

import attrs

from qi_core.errors import ConfigError

MB = 1_000_000


@attrs.frozen(kw_only=True)
class Limits:
    """Bounds on a run. `math.inf` lifts a deadline."""

    prompt_bytes: int = 10 * MB
    """The longest prompt, as UTF-8."""
    result_chars: int = 50_000
    """How much of a tool's result the model sees: the first 60% of this, then the tail."""
    file_bytes: int = 50 * MB
    """The largest file that the file tools load."""
    output_bytes: int = 256 * MB
    """How much a command may print before it is stopped."""
    search_seconds: float = 30
    """The deadline of one `find` or `grep`."""
    tool_seconds: float = 3600
    """The deadline of a tool that sets none of its own."""
    hook_seconds: float = 60
    """The deadline of one call to a hook."""

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if value <= 0:
                raise ConfigError(f"Limits.{name} is {value}; give a positive number.")


@attrs.frozen(kw_only=True)
class Retry:
    """How a request to a model is retried. Times are in seconds."""

    max_retries: int = 3
    """Tries after the first."""
    base_delay: float = 1
    """The first wait. It doubles each time, less up to a quarter at random."""
    max_delay: float = 120
    """The longest wait. A provider that asks for a longer one fails the run instead."""
    idle_timeout: float = 300
    """How long a model may send nothing, before its first chunk or between two."""
