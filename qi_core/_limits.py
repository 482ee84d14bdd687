"""The sizes, deadlines and budgets that a host can change."""

import math
from collections.abc import Callable, Iterable, Sequence

import attrs

from qi_core._protocols import Model
from qi_core._util import MB
from qi_core.errors import ConfigError


def _check_numbers(
    options: attrs.AttrsInstance,
    names: Iterable[str],
    is_valid: Callable[[float], bool],
    expected: str,
) -> None:
    """Raise ConfigError unless each named field is a valid number, or is left at its default."""
    fields = attrs.fields_dict(type(options))
    for name in names:
        value = getattr(options, name)
        if value is fields[name].default:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not is_valid(value):
            raise ConfigError(f"{type(options).__name__}.{name} is {value!r}; give {expected}.")


@attrs.frozen(kw_only=True)
class Limits:
    """Limits on sizes and times in a run. Timeouts are in seconds, and `math.inf` turns one off."""

    prompt_bytes: int = 10 * MB
    """The largest prompt in bytes of UTF-8, including the text that the host attaches."""
    prompt_images: int = 4
    """The most images that one prompt may have."""
    prompt_image_bytes: int = 20 * MB
    """The most bytes for all the images and PDFs of one prompt. An image may have up to 10 MB."""
    result_chars: int = 50_000
    """The most characters of a tool's result that the model sees. A longer result loses its
    middle: 60% of the limit goes to the start, and the rest to the end."""
    stored_result_chars: int = 10 * MB
    """The most characters of a long result that are stored for the model to page through."""
    file_bytes: int = 50 * MB
    """The size of the largest file that the file tools will load."""
    output_bytes: int = 256 * MB
    """The most bytes that a command may print before it is stopped."""
    search_timeout: float = 30
    """The time limit for one call of the `find` or `grep` tool."""
    tool_timeout: float = 3600
    """The time limit for a call of any tool that has no `timeout` of its own."""
    hook_timeout: float = 60
    """The time limit for one call of a hook."""
    approval_timeout: float = 3600
    """The time limit for an `approve=` callback. After that, the turn pauses instead."""
    output_tries: int = 3
    """How many tries the model gets to answer with the type in `output=` before the turn fails."""
    reply_tokens: int | None = None
    """The most tokens in one reply. None means 8,000, or an eighth of the context window if that
    is less. If the window is not known, None sets no limit."""
    long_reply_tokens: int = 64_000
    """The output limit for the single retry of a reply that was cut off."""
    subagents: int = 8
    """The most subagents that one session may run at once."""
    report_chars: int = 6000
    """The most characters of a subagent's report that the parent is shown. The parent can ask to
    read the rest."""
    message_chars: int = 10_000
    """The most characters in a message to or from a subagent."""

    def __attrs_post_init__(self) -> None:
        _check_numbers(
            self, attrs.fields_dict(Limits), lambda value: value > 0, "a positive number"
        )


@attrs.frozen(kw_only=True)
class Budget:
    """The most that one turn may use. A turn that reaches its budget ends with the status `limit`.

    The budget covers the whole turn, across all of its pauses and resumes. Steps, tokens and cost
    are checked before each request, so the last request can exceed them. None means no limit.
    """

    steps: int | None = None
    """The most replies from the model."""
    tokens: int | None = None
    """The most input and output tokens over all requests, including cached input and summaries."""
    cost: float | None = None
    """The most US dollars to spend. The model's price must be known."""
    seconds: float | None = None
    """The longest running time, not counting waits for approval. When the time is up, a running
    request or tool is interrupted."""

    def __attrs_post_init__(self) -> None:
        names = attrs.fields_dict(Budget)
        _check_numbers(self, names, lambda value: 0 < value < math.inf, "a positive int or float")


@attrs.frozen(kw_only=True)
class Retry:
    """How a failed request to a model is retried. Times are in seconds."""

    max_retries: int = 3
    """The most retries after the first attempt."""
    stream_retries: int | None = None
    """The most retries for a failure that comes after the reply has begun. None uses
    `max_retries`."""
    base_delay: float = 1
    """The wait before the first retry. The wait doubles for each further retry, and is shortened
    at random by up to a quarter."""
    max_delay: float = 120
    """The longest wait between attempts. If the provider asks for a longer wait, the run fails."""
    idle_timeout: float = 300
    """How long the model may send nothing, before its first chunk or between two chunks."""
    total_timeout: float | None = None
    """How long one attempt may take, up to the end of its reply. None sets no limit."""
    wait_notices: Sequence[float] = (10, 30, 60)
    """The times after which the user gets a notice that no token has arrived yet."""

    def __attrs_post_init__(self) -> None:
        may_be_zero = ("max_retries", "stream_retries", "base_delay", "max_delay")
        _check_numbers(self, may_be_zero, lambda value: value >= 0, "a number that is 0 or more")
        _check_numbers(
            self, ["idle_timeout", "total_timeout"], lambda value: value > 0, "a positive number"
        )


@attrs.frozen(kw_only=True)
class Compaction:
    """When and how a long conversation is made smaller, so that it fits the model's window.

    Each ratio is a fraction of the model's context window.
    """

    enabled: bool = True
    """Whether to compact automatically. If False, only `Runtime.compact` does it."""
    model: Model | str | None = None
    """The model that writes summaries. The default is the session's model."""
    reserve_tokens: int | None = None
    """Compaction starts when fewer than this many tokens of the window are free. None means
    16,384, or a quarter of the window if that is less."""
    keep_recent_tokens: int = 20_000
    """How many tokens of the newest history stay unchanged, if the window has room for them."""
    summary_tokens: int = 20_000
    """The most tokens in a summary, if the window has room for them."""
    branch_reserve_tokens: int | None = None
    """How many tokens of the window to leave free when a branch's transcript is sent to be
    summarised."""
    warn_ratio: float = 0.80
    """How full the window is when the user gets a warning. If `reserve_tokens` makes compaction
    start earlier, the warning comes earlier too."""
    compact_ratio: float = 0.85
    """How full the window is when compaction starts, unless `reserve_tokens` is reached first."""
    block_ratio: float = 0.98
    """How full the window is when a request is too large to send. A request that leaves no room
    for a reply is not sent either."""

    def __attrs_post_init__(self) -> None:
        names = attrs.fields_dict(Compaction)
        sizes = [name for name in names if name.endswith("_tokens")]
        ratios = [name for name in names if name.endswith("_ratio")]
        _check_numbers(self, sizes, lambda value: value > 0, "a positive number")
        _check_numbers(self, ratios, lambda value: 0 < value <= 1, "a number above 0 and at most 1")
