"""The sizes, deadlines and budgets that a host can change."""

import math
from collections.abc import Callable, Iterable, Sequence

import attrs

from qi_core._protocols import Model
from qi_core._util import MB
from qi_core.errors import ConfigError


def _check(
    options: attrs.AttrsInstance, names: Iterable[str], fits: Callable[[float], bool], wanted: str
) -> None:
    """Raise ConfigError for a field that is no such number. None passes where it is the default."""
    fields = attrs.fields_dict(type(options))
    for name in names:
        if (value := getattr(options, name)) is fields[name].default:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not fits(value):
            raise ConfigError(f"{type(options).__name__}.{name} is {value!r}; give {wanted}.")


@attrs.frozen(kw_only=True)
class Limits:
    """Bounds on a run. Timeouts are in seconds, and `math.inf` lifts one."""

    prompt_bytes: int = 10 * MB
    """The longest prompt, as UTF-8, with the text that the host attaches."""
    prompt_images: int = 4
    """How many images one prompt may have."""
    prompt_image_bytes: int = 20 * MB
    """For all the images of one prompt. One alone may have 10 MB."""
    result_chars: int = 50_000
    """How much of a tool's result the model sees: the first 60% of this, then the tail."""
    stored_result_chars: int = 10 * MB
    """How much of a longer result is stored, for the model to page through."""
    file_bytes: int = 50 * MB
    """The largest file that the file tools load."""
    output_bytes: int = 256 * MB
    """How much a command may print before it is stopped."""
    search_timeout: float = 30
    """The deadline of one `find` or `grep`."""
    tool_timeout: float = 3600
    """The deadline of a tool that sets none of its own."""
    hook_timeout: float = 60
    """The deadline of one call to a hook."""
    approval_timeout: float = 3600
    """How long an `approve=` callback may take before the turn pauses instead."""
    output_tries: int = 3
    """How many answers may miss the type in `output=` before the turn fails."""
    reply_tokens: int | None = None
    """The output limit of a request. None is 8,000, or an eighth of a smaller window; or no
    limit, if the window is not known."""
    long_reply_tokens: int = 64_000
    """The limit of the one retry after a reply was cut off."""
    subagents: int = 8
    """How many of one session's may run at once."""
    report_chars: int = 6000
    """How much of a subagent's report its parent is shown. It can read the rest."""
    message_chars: int = 10_000
    """The longest message to or from a subagent."""

    def __attrs_post_init__(self) -> None:
        _check(self, attrs.fields_dict(Limits), lambda it: it > 0, "a positive number")


@attrs.frozen(kw_only=True)
class Budget:
    """What one turn may use, over all of its pauses and resumes. Then it ends as `limit`.

    Steps, tokens and cost are checked before each request, so the last one can go past them.
    """

    steps: int | None = None
    """Replies from the model."""
    tokens: int | None = None
    """Input and output of every call, cached input and summaries included."""
    cost: float | None = None
    """US dollars. It needs a model whose price is known."""
    seconds: float | None = None
    """Time at work, which waiting for a decision is not. It cuts a request or a tool short."""

    def __attrs_post_init__(self) -> None:
        names = attrs.fields_dict(Budget)
        _check(self, names, lambda it: 0 < it < math.inf, "a positive int or float")


@attrs.frozen(kw_only=True)
class Retry:
    """How a request to a model is retried. Times are in seconds."""

    max_retries: int = 3
    """Tries after the first."""
    stream_retries: int | None = None
    """In place of that, when the failure came after the reply had begun."""
    base_delay: float = 1
    """The first wait. It doubles each time, less up to a quarter at random."""
    max_delay: float = 120
    """The longest wait. A provider that asks for a longer one fails the run instead."""
    idle_timeout: float = 300
    """How long a model may send nothing, before its first chunk or between two."""
    total_timeout: float | None = None
    """How long one try may take, to the end of its reply. None sets no limit."""
    wait_notices: Sequence[float] = (10, 30, 60)
    """After how long with no first token the user is told."""

    def __attrs_post_init__(self) -> None:
        from_zero = ("max_retries", "stream_retries", "base_delay", "max_delay")
        _check(self, from_zero, lambda it: it >= 0, "a number, from 0 up")
        _check(self, ["idle_timeout", "total_timeout"], lambda it: it > 0, "a positive number")


@attrs.frozen(kw_only=True)
class Compaction:
    """When a conversation is made smaller, and how. The ratios are of the model's window."""

    enabled: bool = True
    """False leaves it to `Runtime.compact`."""
    model: Model | str | None = None
    """Who writes summaries; by default, the session's model."""
    reserve_tokens: int | None = None
    """Compact once less than this is free. None is 16,384, or a quarter of a smaller window."""
    keep_recent_tokens: int = 20_000
    """How much of the newest history stays as it is, if the window has room for that."""
    summary_tokens: int = 20_000
    """The output limit of a summary, likewise."""
    branch_reserve_tokens: int | None = None
    """How much of the window the summary of a branch keeps free of its transcript."""
    warn_ratio: float = 0.80
    """How full the window is when the user is told. It moves down with `reserve_tokens`."""
    compact_ratio: float = 0.85
    """How full it is when the history is compacted, unless `reserve_tokens` comes first."""
    block_ratio: float = 0.98
    """How full it is when a request is not sent, unless the room for a reply comes first."""

    def __attrs_post_init__(self) -> None:
        names = attrs.fields_dict(Compaction)
        sizes, ratios = ([it for it in names if it.endswith(end)] for end in ("_tokens", "_ratio"))
        _check(self, sizes, lambda it: it > 0, "a positive number")
        _check(self, ratios, lambda it: 0 < it <= 1, "over 0, and up to 1")
