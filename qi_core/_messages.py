"""The values that pass between models, tools and sessions."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args

import attrs

from qi_core._util.text_and_json import MAX_DEPTH, Json, is_too_deep
from qi_core.errors import ConfigError, InvalidInput

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
"""How hard a model is asked to think. One that lacks a level gets the nearest that it has."""
THINKING_LEVELS: tuple[ThinkingLevel, ...] = get_args(ThinkingLevel)

CacheMode = Literal["auto", "on", "off"]
"""Whether a Claude's requests get cache marks: where they are known to work, always, or never."""
CACHE_MODES: tuple[CacheMode, ...] = get_args(CacheMode)

THINKING_FIELDS = ("reasoning_content", "reasoning")
"""The fields of an assistant message in which servers give its reasoning as plain text."""
LAYOUT_FIELDS = ("anthropic_content", "responses_output", "gemini_parts", "litellm_fields")
"""The fields in which a transport keeps what the chat shape has no place for: the order of a
reply's parts, with their signatures and ids. Only the transport that wrote a field reads it."""
SIGNED_FIELDS = ("thinking_blocks", "reasoning_details", *LAYOUT_FIELDS)
"""The fields of an assistant message that must go back unchanged or not at all."""
CALL_SIGNATURES = ("provider_specific_fields", "extra_content")
"""The fields of a tool call in which servers give its signature."""

CUT_ENDINGS: Mapping[str | None, "TurnStatus"] = {"length": "limit", "content_filter": "blocked"}
"""The finish reasons of a reply that was cut short, and the status with which each ends a turn."""

CompactionReason = Literal["full", "turn_end", "overflow", "manual", "branch"]

TurnStatus = Literal["completed", "paused", "aborted", "blocked", "limit"]
"""How a turn has ended. One that fails raises instead."""

SubagentStatus = Literal[
    "running", "paused", "interrupted", "completed", "failed", "stopped", "blocked", "limit"
]
"""How a subagent stands. With any but the first three, it has made its report."""


def check_thinking(level: str | None) -> ThinkingLevel | None:
    """Return the level, or raise InvalidInput with the choices."""
    if level is None or level in THINKING_LEVELS:
        return level
    raise InvalidInput(f"{level!r} is not a thinking level. Use {', '.join(THINKING_LEVELS)}.")


def check_cache(mode: str) -> CacheMode:
    """Return the mode, or raise InvalidInput with the choices."""
    if mode in CACHE_MODES:
        return mode
    raise InvalidInput(f"{mode!r:.60} is not a cache mode. Use {', '.join(CACHE_MODES)}.")


@attrs.frozen(kw_only=True)
class Usage:
    """What a step, a turn or a branch used. Tokens are the provider's counts, never estimates."""

    turns: int = 0
    """Prompts from the user. Steering, or a plugin's prompt, starts no turn."""
    steps: int = 0
    """Replies from the model."""
    llm_calls: int = 0
    """Steps, and requests beside the conversation, such as for a summary or a title."""
    tools: int = 0
    """Tool calls that have a result."""
    tool_failures: int = 0
    """Tool calls whose result is an error, a denial included."""
    prompt_tokens: int = 0
    """All input, cache reads and writes included."""
    completion_tokens: int = 0
    """All output, reasoning included."""
    total_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    context_tokens: int = 0
    """The size of the latest prompt. This one is not a sum."""
    cost: float | None = 0.0
    """In US dollars. None if a call had no known price, or the provider did not count it."""
    cache_saving: float | None = 0.0
    """How much more it would have cost with no cache. Writes that were never read make it less."""


@attrs.frozen(kw_only=True)
class Request:
    """What a model is asked. `messages` and `tools` have the shape of OpenAI's chat API.

    The messages are shared with later requests: replace one, never change it in place.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    thinking: ThinkingLevel | None = None
    """None leaves the choice to the provider."""
    thinking_budget: int | None = None
    """The tokens that the host allows for that level, for a model that takes a number."""
    max_tokens: int | None = None
    """The longest reply, thinking included; None leaves that to the provider too."""
    cache: CacheMode = "off"
    """Whether to mark the request for a provider that caches only what is marked."""
    cache_key: str | None = attrs.field(default=None, eq=False)
    """The same for all steps of a session, for a provider that routes requests to a cache."""
    failed_calls: Collection[str] = attrs.field(default=(), eq=False)
    """The ids of the calls whose results are errors, for a provider that marks such results."""


@attrs.frozen(kw_only=True)
class ToolCall:
    """A call as hooks see it. `id` is ours, and unique whatever the provider sent."""

    id: str
    name: str
    arguments: Mapping[str, Any]


@attrs.frozen
class ToolResult:
    """What a tool answered. Return one from a tool to say more than text."""

    text: str = attrs.field(validator=attrs.validators.instance_of(str))
    """What the model reads."""
    error: str | None = attrs.field(default=None, kw_only=True)
    """None for success. Else a short code: the gate's own are `tool_error`, `exception`,
    `invalid_arguments`, `unknown_tool`, `denied`, `timeout` and `aborted`."""
    details: Any = attrs.field(default=None, kw_only=True)
    """JSON for the host and for front ends. It is stored, and never sent to the model."""
    exit_code: int | None = attrs.field(default=None, kw_only=True)
    """That of the program which the tool ran, if it ran one."""
    images: Sequence[bytes] = attrs.field(
        default=(),
        kw_only=True,
        repr=False,
        validator=attrs.validators.deep_iterable(attrs.validators.instance_of(bytes)),
    )
    """The content of image files, for a model that can see. Another is told that there are some."""


@attrs.frozen
class Attachment:
    """What the model gets beside the words of a prompt. It is stored as a blob."""

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    content: str | bytes = attrs.field(
        repr=False, validator=attrs.validators.instance_of((str, bytes))
    )
    """Text, or the content of an image file."""
    path: str | None = attrs.field(default=None, kw_only=True)
    """The file that it was read from, for a policy to judge."""


@attrs.frozen
class Prompt:
    """A prompt with attachments, or with terms that hold for its own turn, pauses included."""

    text: str
    attachments: Sequence[Attachment] = attrs.field(default=(), kw_only=True)
    model: str | None = attrs.field(default=None, kw_only=True)
    """Who answers, unless the host gave a model for the run or fixed the runtime's."""
    tools: Sequence[str] | None = attrs.field(default=None, kw_only=True)
    """The only tools to offer, of those that there are. A name may have `*` in it."""


@attrs.frozen
class Ask:
    """A guard's answer: run this call only if someone allows it. The turn pauses until then."""

    reason: str = ""
    """Why, for whoever decides."""
    question: str | None = attrs.field(default=None, kw_only=True)
    """To ask for text in place of a yes or a no. The tool gets it as `ctx.answer`."""


@attrs.define
class RawCall:
    """A call as the model wrote it."""

    id: str
    name: str = ""
    arguments: str = ""
    replay: Json = attrs.Factory(dict)
    """The provider's own id and signature, which only the same model gets back."""


@attrs.define
class Reply:
    """One answer of a model, whole or cut short."""

    text: str = ""
    thinking: str = ""
    thinking_field: str = ""
    """The field that the reasoning came in, and goes back in."""
    think_tags: tuple[str, str] = ("", "")
    """The tags around the reasoning, if it came at the start of the text."""
    signed: Json = attrs.Factory(dict)
    """Signed or encrypted reasoning, by field."""
    calls: list[RawCall] = attrs.Factory(list)
    finish_reason: str | None = None
    finish_detail: str = ""
    """The provider's own word on why it filtered or refused the reply."""
    cost: float | None = None
    """What the provider says that it charged, in US dollars."""
    tokens: dict[str, int] = attrs.Factory(dict)
    """The counts that the provider gave, under the names in `Usage`."""
    notes: Json = attrs.Factory(dict)
    """What its entry records besides: the cost, and what is known of the request."""


def new_call_id(seed: str | None = None) -> str:
    """Make an id of nine letters and digits, the one form that every provider accepts."""
    bits = os.urandom(9) if seed is None else hashlib.sha256(seed.encode(errors="replace")).digest()
    return base64.b64encode(bits, b"xy")[:9].decode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def parse_arguments(text: str) -> Json:
    """Return a call's arguments, or raise ValueError. Blank text means none."""
    try:
        arguments = _STRICT_JSON.decode(text) if text.strip() else {}
        # Counting brackets is quicker than walking, and rules out nearly every call.
        too_deep = text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(arguments)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"they are nested too deeply, past the limit of {MAX_DEPTH} levels")
    if not isinstance(arguments, dict):
        raise ValueError("they must be a JSON object")
    return arguments


@attrs.frozen(kw_only=True)
class Price:
    """US dollars for a million tokens. Cached tokens with no price of their own cost `input`."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ConfigError(f"Price.{name} is {value!r}. Give a number, from 0 up.")


def charge(price: Price, tokens: Mapping[str, int]) -> tuple[float, float]:
    """Return what a call cost, and how much more it would have cost with no cache."""
    saving = 0.0
    if price.cache_read is not None:
        saving += tokens.get("cache_read_tokens", 0) * (price.input - price.cache_read)
    if price.cache_write is not None:
        saving += tokens.get("cache_write_tokens", 0) * (price.input - price.cache_write)
    prompt = tokens["prompt_tokens"]
    # Some providers leave reasoning out of the completion, but not out of the total or the bill.
    output = max(tokens.get("completion_tokens", 0), tokens.get("total_tokens", 0) - prompt)
    uncached = prompt * price.input + output * price.output
    return round((uncached - saving) / 1e6, 10), round(saving / 1e6, 10)
