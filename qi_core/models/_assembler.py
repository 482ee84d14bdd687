"""Assembles a stream of chunks into one reply: its text, reasoning, calls, usage and finish reason.

Chunks have the shape of OpenAI's chat API, whichever transport they come from. Providers differ in
how they split a reply and in what they call its finish reason, and this module evens that out.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from qi_core._messages import (
    CALL_SIGNATURES,
    CUT_ENDINGS,
    LAYOUT_FIELDS,
    THINKING_FIELDS,
    RawCall,
    Reply,
    new_call_id,
    parse_arguments,
)
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text, dumps, valid_unicode
from qi_core.errors import ContextOverflow, ModelError

_OPEN_TAG = "<think>"
_CLOSE_TAG = "</think>"

_REASON_SYNONYMS = {
    "stop": "stop end end_turn stop_sequence eos eos_token complete completed finished normal",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "length": (
        "length max_tokens max_output_tokens max_messages model_length continuation "
        "reasoning_deadline_exceeded"
    ),
    "content_filter": (
        "content_filter content_filtered refusal sensitive guardrail_intervened error_toxic safety "
        "recitation language blocklist prohibited_content spii escalation model_armor "
        "pup_limited_disabled image_safety image_prohibited_content image_recitation"
    ),
}
"""The four standard finish reasons, each with the names that providers have for it."""
_STANDARD_REASONS = {
    synonym: standard
    for standard, synonyms in _REASON_SYNONYMS.items()
    for synonym in synonyms.split()
}
_FAILURE_REASONS = {
    "abort",
    "error",
    "finish_reason_unspecified",
    "insufficient_system_resource",
    "malformed_function_call",
    "malformed_model_output",
    "malformed_response",
    "malformed_tool_use",
    "missing_thought_signature",
    "network_error",
    "schema_enforcement_failed",
    "steered",
    "too_many_tool_calls",
    "unexpected_tool_call",
}
_WINDOW_FULL = "model_context_window_exceeded"
_PAUSED = "pause_turn"


class CallPiece(NamedTuple):
    """The next piece of a tool call's arguments, with the id that the finished call will have."""

    call_id: str
    name: str
    text: str


class Assembler:
    """Collects the chunks of one attempt at a request, and can return the reply so far at any time.

    Args:
        splits_tags: Whether `<think>…</think>` at the start of the text counts as reasoning.
        keeps_call_pieces: Whether to fill `call_pieces`.
    """

    def __init__(self, *, splits_tags: bool, keeps_call_pieces: bool = False) -> None:
        self.finish_reason: str | None = None
        self.call_pieces: list[CallPiece] = []
        """The pieces of tool calls that have arrived, until the caller takes them out."""
        self._keeps_call_pieces = keeps_call_pieces
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._thinking_blocks: list[Json] = []
        self._reasoning_details: list[Json] = []
        self._layouts: Json = {}
        self._tags = _ThinkTagSplitter()
        self._tags.done = not splits_tags
        self._refused = False
        self._finish_detail = ""
        self._calls: list[_PartialCall] = []
        self._calls_by_index: dict[object, _PartialCall] = {}
        self._usage: Json = {}

    @property
    def has_output(self) -> bool:
        return bool(
            self._text
            or self._thinking
            or self._calls
            or self._thinking_blocks
            or self._reasoning_details
        )

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def is_counted(self) -> bool:
        """Whether the provider's last counts have arrived. With an error, they may be its first."""
        has_ended = self.finish_reason not in (None, "error")
        return has_ended and bool(self._usage.get("prompt_tokens"))

    def written(self) -> str:
        """Return all that the model has written: its reasoning, its text and its calls."""
        calls = (call.name + "".join(call.arguments) for call in self._calls)
        return "".join([*self._thinking, *self._text, *calls])

    def add(self, chunk: Mapping[str, Any]) -> tuple[str, str]:
        """Add a chunk to the reply, and return the chunk's new reasoning and new text."""
        if usage := chunk.get("usage"):
            self._usage = as_object(usage)
        choices = chunk.get("choices")
        if not choices:
            return "", ""
        choice = choices[0]
        delta = choice.get("delta") or {}
        text = delta.get("content") or ""
        if not isinstance(text, str):
            text = "".join(as_text(part.get("text")) for part in as_objects(text))
        if reason := choice.get("finish_reason"):
            self.finish_reason = standard_reason(as_text(reason))
            self._finish_detail = as_text(choice.get("finish_detail"))
        elif text and len(delta) == 1 and self._tags.done:
            # This is the fast path: nearly every chunk holds nothing but text.
            self._text.append(text)
            return "", text
        if refusal := as_text(delta.get("refusal")):
            text += refusal
            self._refused = True
        for piece in as_objects(delta.get("tool_calls")):
            self._add_call_piece(piece)
        if reason and self._keeps_call_pieces:
            self._take_last_pieces()
        self._add_signed_fields(delta)
        thinking = self._read_thinking(delta)
        if not self._tags.done:
            thinking, text = self._split_tags(text)
        if thinking:
            self._thinking.append(thinking)
        if text:
            self._text.append(text)
        return thinking, text

    def reply(self) -> Reply:
        """Return the reply so far. Its calls are left out until a finish reason has arrived."""
        reason = self.finish_reason
        # The provider would refuse a block with no signature if we sent it back.
        blocks = [
            block for block in self._thinking_blocks if block.get("signature") or block.get("data")
        ]
        signed = {
            "thinking_blocks": blocks,
            "reasoning_details": self._reasoning_details,
            **self._layouts,
        }
        return Reply(
            text=valid_unicode("".join(self._text)),
            thinking=valid_unicode("".join(self._thinking)),
            thinking_field=self._thinking_field,
            think_tags=(self._tags.opening, self._tags.closing),
            signed={field: value for field, value in signed.items() if value},
            calls=[call.to_raw_call() for call in self._calls] if reason else [],
            finish_reason="content_filter" if reason and self._refused else reason,
            finish_detail=self._finish_detail,
            tokens=_token_counts(self._usage),
            cost=_reported_cost(self._usage),
        )

    def _split_tags(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer in a piece of text that may have think tags."""
        tags = self._tags
        thinking, text = tags.split(text, is_last=bool(self.finish_reason))
        if self.finish_reason == "stop" and tags.opening and not (tags.closing or self._calls):
            # The tag never closed, so it was part of the answer after all.
            answer = "".join([tags.opening, *self._thinking, thinking])
            self._thinking = []
            tags.opening = ""
            tags.done = True
            return "", answer
        return thinking, text

    def _read_thinking(self, delta: Mapping[str, Any]) -> str:
        """Return a delta's reasoning text, and remember which field the server uses for it."""
        for field in THINKING_FIELDS:
            text = delta.get(field)
            if text and isinstance(text, str):
                self._thinking_field = field
                self._tags.done = True  # This server separates the reasoning itself.
                return text
        return ""

    def _add_signed_fields(self, delta: Mapping[str, Any]) -> None:
        """Collect the fields that must go back to the provider unchanged."""
        for field in delta:
            if field == "thinking_blocks":
                for piece in as_objects(delta[field]):
                    self._add_thinking_block(piece)
            elif field == "reasoning_details":
                for piece in as_objects(delta[field]):
                    self._add_reasoning_detail(piece)
            elif field in LAYOUT_FIELDS:
                self._layouts.setdefault(field, []).extend(as_objects(delta[field]))

    def _add_thinking_block(self, piece: Json) -> None:
        """Add reasoning in Anthropic's form.

        A block arrives as pieces of text and ends with a signature. A redacted block arrives whole.
        """
        if piece.get("type") != "thinking":
            self._thinking_blocks.append(piece)
            return
        block = self._thinking_blocks[-1] if self._thinking_blocks else {}
        if block.get("type") != "thinking" or block["signature"]:
            block = {"type": "thinking", "thinking": "", "signature": ""}
            self._thinking_blocks.append(block)
        block["thinking"] += piece.get("thinking") or ""
        block["signature"] = piece.get("signature") or ""
        if piece.get("text_offset"):  # litellm notes here where in the text the block came.
            block["text_offset"] = piece["text_offset"]

    def _add_reasoning_detail(self, piece: Json) -> None:
        """Add reasoning in OpenRouter's form, where the pieces of an item share type and index."""
        item = self._reasoning_details[-1] if self._reasoning_details else {}
        if "data" in piece or any(item.get(key) != piece.get(key) for key in ("type", "index")):
            self._reasoning_details.append(dict(piece))
            return
        for key, value in piece.items():
            if value and key in ("text", "summary"):
                item[key] = (item.get(key) or "") + value
            elif value:
                item[key] = value

    def _add_call_piece(self, piece: Json) -> None:
        """Add a piece of a tool call to the call that it belongs to, or start a new call."""
        function = as_object(piece.get("function"))
        call_id = as_text(piece.get("id"))
        name = as_text(function.get("name"))
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = dumps(arguments).decode()
        index = piece.get("index")
        call = self._find_call(index, call_id)
        if call is None or call.is_ended_by(call_id, name, arguments):
            call = _PartialCall(index)
            self._calls.append(call)
        self._calls_by_index[index] = call
        call.id = call.id or call_id
        call.name = call.name or name
        call.arguments.append(arguments)
        call.signatures.update({key: piece[key] for key in CALL_SIGNATURES if piece.get(key)})
        if self._keeps_call_pieces:
            self.call_pieces += call.take_piece(is_last=bool(self.finish_reason))

    def _take_last_pieces(self) -> None:
        for call in self._calls:
            self.call_pieces += call.take_piece(is_last=True)

    def _find_call(self, index: object, call_id: str) -> "_PartialCall | None":
        """Return the call with this index and id, or else the current call at this index."""
        current = self._calls_by_index.get(index)
        if call_id and current and current.id != call_id:
            for call in reversed(self._calls):
                if call.id == call_id and call.index == index:
                    return call
        return current


class _PartialCall:
    """A tool call whose pieces are still arriving."""

    def __init__(self, index: object) -> None:
        self.index = index
        self.id = ""
        self.name = ""
        self.arguments: list[str] = []
        self.signatures: Json = {}
        self._own_id = new_call_id()
        self._taken = 0
        """How many items of `arguments` have been given out by `take_piece`."""

    def take_piece(self, *, is_last: bool) -> list[CallPiece]:
        """Return the arguments that are new, if any. A call's first piece may have no text.

        Text is held back until the call has a name, and while it ends in half a surrogate pair.
        """
        text = "".join(self.arguments[self._taken :])
        is_whole = self.name and not "\ud800" <= text[-1:] <= "\udbff"
        if not (is_whole or is_last) or (self._taken and not text):
            return []
        self._taken = len(self.arguments)
        return [CallPiece(self._own_id, self.name, valid_unicode(text))]

    def is_ended_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Return whether a piece with this call's index starts another call.

        Some servers give all calls the same index, or none.
        """
        if not name or not self.name:
            return False
        if name != self.name or (call_id and self.id and call_id != self.id):
            return True
        # Some servers repeat the name on every piece, so only a second JSON object is a new call.
        if not arguments.lstrip().startswith("{") and (call_id or arguments):
            return False
        arguments_so_far = "".join(self.arguments)
        try:
            parse_arguments(arguments_so_far)
        except ValueError:
            return False
        return bool(arguments_so_far.strip())

    def to_raw_call(self) -> RawCall:
        """Return the finished call under our own id. The provider's id is kept to be sent back."""
        replay = {"id": self.id, **self.signatures} if self.id else self.signatures
        return RawCall(self._own_id, self.name, valid_unicode("".join(self.arguments)), replay)


class _ThinkTagSplitter:
    """Separates the reasoning that a model writes as `<think>…</think>` at the start of its text.

    The text arrives in pieces. The splitter holds back only what may turn out to be a tag.
    """

    def __init__(self) -> None:
        self.done = False
        """Whether all further text is the answer, and so need not go through `split`."""
        self.opening = ""
        """The opening tag as the model wrote it, with any whitespace before it."""
        self.closing = ""
        """The closing tag as the model wrote it, with any whitespace after it."""
        self._held_back = ""

    def split(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer in the next piece of text."""
        text = self._held_back + text
        self._held_back = ""
        thinking = ""
        if not self.opening:
            stripped = text.lstrip()
            if not stripped.startswith(_OPEN_TAG):
                if _OPEN_TAG.startswith(stripped) and not is_last:
                    self._held_back = text
                    return "", ""
                self.done = True
                return "", text
            whitespace, _, text = text.partition(_OPEN_TAG)
            self.opening = whitespace + _OPEN_TAG
        if not self.closing:
            thinking, self.closing, text = text.partition(_CLOSE_TAG)
            if not self.closing:
                tail = thinking[max(thinking.rfind("<"), 0) :]
                if _CLOSE_TAG.startswith(tail) and not is_last:
                    self._held_back = tail
                return thinking.removesuffix(self._held_back), ""
        answer = text.lstrip()
        self.closing += text.removesuffix(answer)
        self.done = bool(answer)
        return thinking, answer


def _token_counts(usage: Json) -> dict[str, int]:
    """Return the token counts that the provider reported, under our names for them."""
    prompt = as_object(usage.get("prompt_tokens_details"))
    completion = as_object(usage.get("completion_tokens_details"))
    counts = {
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "total_tokens": usage.get("total_tokens"),
        "cache_read_tokens": prompt.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
        "cache_write_tokens": prompt.get("cache_write_tokens"),
        "reasoning_tokens": completion.get("reasoning_tokens") or None,
    }
    return {name: count for name, count in counts.items() if type(count) is int}


def _reported_cost(usage: Json) -> float | None:
    """Return the cost in US dollars if the provider reports one, as OpenRouter does."""
    cost = usage.get("cost")
    if not isinstance(cost, int | float) or not 0 <= cost < math.inf:
        return None
    # With the user's own key for the upstream provider, `cost` is only OpenRouter's fee.
    upstream = as_object(usage.get("cost_details")).get("upstream_inference_cost")
    return cost + upstream if usage.get("is_byok") and isinstance(upstream, int | float) else cost


def standard_reason(reason: str) -> str:
    """Return the chat API's name for a finish reason, or the provider's name if there is none."""
    # Google's chat API writes "content_filter: SAFETY" and "function_call_filter: MALFORMED_…".
    kind, _, detail = reason.partition(": ")
    return _STANDARD_REASONS.get(kind.lower()) or detail or reason


def prefer_native_reason(gateway_reason: str, *native_reasons: str | None) -> str:
    """Return the upstream provider's finish reason if it shows a failure or a cut-off reply.

    A gateway may hide those behind a reason such as "stop". In every other case, the gateway's
    reason is returned.
    """
    for native in native_reasons:
        if native:
            reason = standard_reason(native)
            if is_failure(reason) or reason in CUT_ENDINGS:
                return reason
    return gateway_reason


def is_failure(reason: str | None, *, has_calls: bool = False) -> bool:
    """Return whether a reply with this finish reason, or with none, cannot be used.

    An unknown reason is accepted for a reply of only text. Calls run only after a standard reason.
    """
    if reason is None or (has_calls and reason not in _REASON_SYNONYMS):
        return True
    return reason.lower() in _FAILURE_REASONS or reason in (_WINDOW_FULL, _PAUSED)


def error_for_reason(model: str, reason: str | None) -> ModelError:
    """Return the error to raise for a finish reason that is a failure."""
    if reason == _WINDOW_FULL:
        return ContextOverflow(f"The reply of {model} ran into the end of its context window.")
    if reason == _PAUSED:
        return ModelError(
            f"{model} paused its reply while it used the provider's own tools (pause_turn), and "
            "qi_core cannot continue such a reply. Lower max_uses of those tools, or remove them."
        )
    detail = f" ({reason})" if reason else ""
    return ModelError(f"{model} broke off before the end of its reply{detail}.", retryable=True)
