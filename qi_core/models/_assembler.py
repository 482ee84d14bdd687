"""From a stream of chunks to one reply, however the provider cut it up."""

import math
from collections.abc import Mapping
from typing import Any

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
from qi_core._util.json import Json, as_object, as_objects, as_text, clean, dumps
from qi_core.errors import ContextOverflow, ModelError


class Assembler:
    """Takes the chunks of one try, and can give the reply so far at any time."""

    def __init__(self, *, splits_tags: bool) -> None:
        """`splits_tags`: whether `<think>…</think>` at the start of the text is reasoning."""
        self.finish_reason: str | None = None
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._blocks: list[Json] = []
        self._details: list[Json] = []
        self._layouts: Json = {}
        self._tags = ThinkTags()
        self._tags.done = not splits_tags
        self._refused = False
        self._finish_detail = ""
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._usage: Json = {}

    @property
    def has_output(self) -> bool:
        return bool(self._text or self._thinking or self._calls or self._blocks or self._details)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add(self, chunk: Mapping[str, Any]) -> tuple[str, str]:
        """Take a chunk, and return its new reasoning and its new text."""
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
            self.finish_reason = usual_name(as_text(reason))
            self._finish_detail = as_text(choice.get("finish_detail"))
        elif text and len(delta) == 1 and self._tags.done:  # nearly every chunk
            self._text.append(text)
            return "", text
        if refusal := as_text(delta.get("refusal")):
            text, self._refused = text + refusal, True
        for piece in as_objects(delta.get("tool_calls")):
            self._add_call(piece)
        self._add_signed(delta)
        thinking = self._thinking_in(delta)
        if not self._tags.done:
            thinking, text = self._split_tags(text)
        if thinking:
            self._thinking.append(thinking)
        if text:
            self._text.append(text)
        return thinking, text

    def _split_tags(self, text: str) -> tuple[str, str]:
        tags = self._tags
        thinking, text = tags.split(text, last=bool(self.finish_reason))
        if self.finish_reason == "stop" and tags.opening and not (tags.closing or self._calls):
            # The tag never closed, so it was part of the answer after all.
            text, thinking = "".join([tags.opening, *self._thinking, thinking]), ""
            self._thinking, tags.opening, tags.done = [], "", True
        return thinking, text

    def _thinking_in(self, delta: Mapping[str, Any]) -> str:
        for field in THINKING_FIELDS:
            if (text := delta.get(field)) and isinstance(text, str):
                self._thinking_field = field
                self._tags.done = True  # the server separates the reasoning itself
                return text
        return ""

    def _add_signed(self, delta: Mapping[str, Any]) -> None:
        for field in delta:
            if field == "thinking_blocks":
                for piece in as_objects(delta[field]):
                    self._add_block(piece)
            elif field == "reasoning_details":
                for piece in as_objects(delta[field]):
                    self._add_detail(piece)
            elif field in LAYOUT_FIELDS:
                self._layouts.setdefault(field, []).extend(as_objects(delta[field]))

    def _add_block(self, piece: Json) -> None:
        """Anthropic's form: pieces of text that a signature closes, or one redacted block."""
        if piece.get("type") != "thinking":
            self._blocks.append(piece)
            return
        last = self._blocks[-1] if self._blocks else {}
        if last.get("type") != "thinking" or last["signature"]:
            last = {"type": "thinking", "thinking": "", "signature": ""}
            self._blocks.append(last)
        last["thinking"] += piece.get("thinking") or ""
        last["signature"] = piece.get("signature") or ""
        if piece.get("text_offset"):  # litellm's note of where in the text the block came
            last["text_offset"] = piece["text_offset"]

    def _add_detail(self, piece: Json) -> None:
        """OpenRouter's form: pieces of one item share their type and index."""
        last = self._details[-1] if self._details else {}
        if "data" in piece or any(last.get(key) != piece.get(key) for key in ("type", "index")):
            self._details.append(dict(piece))
            return
        for key, value in piece.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value

    def _add_call(self, piece: Json) -> None:
        function = as_object(piece.get("function"))
        id, name = as_text(piece.get("id")), as_text(function.get("name"))
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = dumps(arguments).decode()
        index = piece.get("index")
        call = self._by_index.get(index)
        if id and call and call.id != id:
            call = next((c for c in reversed(self._calls) if (c.id, c.index) == (id, index)), call)
        if call is None or call.is_over(id, name, arguments):
            call = _Call(index)
            self._calls.append(call)
        self._by_index[index] = call
        call.id, call.name = call.id or id, call.name or name
        call.arguments.append(arguments)
        call.signatures.update({key: piece[key] for key in CALL_SIGNATURES if piece.get(key)})

    def reply(self) -> Reply:
        """Return the reply. Until there is a finish reason, it has no calls."""
        reason = self.finish_reason
        # A block with no signature would be refused.
        blocks = [block for block in self._blocks if block.get("signature") or block.get("data")]
        signed = {"thinking_blocks": blocks, "reasoning_details": self._details, **self._layouts}
        return Reply(
            text=clean("".join(self._text)),
            thinking=clean("".join(self._thinking)),
            thinking_field=self._thinking_field,
            think_tags=(self._tags.opening, self._tags.closing),
            signed={field: value for field, value in signed.items() if value},
            calls=[call.raw() for call in self._calls] if reason else [],
            finish_reason="content_filter" if reason and self._refused else reason,
            finish_detail=self._finish_detail,
            tokens=_tokens(self._usage),
            cost=_reported_cost(self._usage),
        )


class _Call:
    def __init__(self, index: object) -> None:
        self.index = index
        self.id = self.name = ""
        self.arguments: list[str] = []
        self.signatures: Json = {}

    def is_over(self, id: str, name: str, arguments: str) -> bool:
        """Whether a piece with this call's index starts another call, as some servers do."""
        if not name or not self.name:
            return False
        if name != self.name or (id and self.id and id != self.id):
            return True
        # Some servers repeat the name on every piece: only a second object is a second call.
        if not arguments.lstrip().startswith("{") and (id or arguments):
            return False
        so_far = "".join(self.arguments)
        try:
            parse_arguments(so_far)
        except ValueError:
            return False
        return bool(so_far.strip())

    def raw(self) -> RawCall:
        replay = {"id": self.id, **self.signatures} if self.id else self.signatures
        return RawCall(new_call_id(), self.name, clean("".join(self.arguments)), replay)


def _tokens(usage: Json) -> dict[str, int]:
    details = as_object(usage.get("prompt_tokens_details"))
    output = usage.get("completion_tokens_details")
    counts = {
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "total_tokens": usage.get("total_tokens"),
        "cache_read_tokens": details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
        "cache_write_tokens": details.get("cache_write_tokens"),
        "reasoning_tokens": as_object(output).get("reasoning_tokens") or None,
    }
    return {name: count for name, count in counts.items() if type(count) is int}


def _reported_cost(usage: Json) -> float | None:
    """Return what the provider says that it charged, in US dollars, as OpenRouter does."""
    cost = usage.get("cost")
    if not isinstance(cost, int | float) or not 0 <= cost < math.inf:
        return None
    # With the user's own key for the upstream provider, `cost` is only OpenRouter's fee.
    upstream = as_object(usage.get("cost_details")).get("upstream_inference_cost")
    return cost + upstream if usage.get("is_byok") and isinstance(upstream, int | float) else cost


_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Takes a reply's text in pieces, and holds back only what may turn out to be a tag."""

    def __init__(self) -> None:
        self.done = False
        """Whether all further text is the answer, and so need not pass through here."""
        self.opening = self.closing = ""
        """The tags as they were written, with the whitespace outside them."""
        self._held = ""

    def split(self, text: str, *, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer in the next piece of text."""
        text, self._held, thinking = self._held + text, "", ""
        if not self.opening:
            start = text.lstrip()
            if not start.startswith(_OPEN):
                if _OPEN.startswith(start) and not last:
                    self._held = text
                    return "", ""
                self.done = True
                return "", text
            before, _, text = text.partition(_OPEN)
            self.opening = before + _OPEN
        if not self.closing:
            thinking, self.closing, text = text.partition(_CLOSE)
            if not self.closing:
                tail = thinking[max(thinking.rfind("<"), 0) :]
                self._held = tail if _CLOSE.startswith(tail) and not last else ""
                return thinking.removesuffix(self._held), ""
        answer = text.lstrip()
        self.closing += text.removesuffix(answer)
        self.done = bool(answer)
        return thinking, answer


_WHOLE = "stop end end_turn stop_sequence eos eos_token complete completed finished normal"
_CALLING = "tool_calls tool_call tool_use function_call"
_CUT = "length max_tokens max_output_tokens max_messages model_length continuation"
_FILTERED = (
    "content_filter content_filtered refusal sensitive guardrail_intervened error_toxic safety "
    "recitation language blocklist prohibited_content spii escalation model_armor "
    "pup_limited_disabled image_safety image_prohibited_content image_recitation"
)
_USUAL_NAMES = {
    **dict.fromkeys(_WHOLE.split(), "stop"),
    **dict.fromkeys(_CALLING.split(), "tool_calls"),
    "reasoning_deadline_exceeded": "length",
    **dict.fromkeys(_CUT.split(), "length"),
    **dict.fromkeys(_FILTERED.split(), "content_filter"),
}
_BROKEN = {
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


def usual_name(reason: str) -> str:
    """Return the name that OpenAI's chat API has for a finish reason, or else the reason."""
    # Google's chat API writes "content_filter: SAFETY" and "function_call_filter: MALFORMED_…".
    kind, _, detail = reason.partition(": ")
    return _USUAL_NAMES.get(kind.lower()) or detail or reason


def true_reason(reported: str, *native: str | None) -> str:
    """Return the upstream provider's reason, if a gateway's own would hide a failure or a cut."""
    for reason in map(usual_name, filter(None, native)):
        if is_failure(reason) or reason in CUT_ENDINGS:
            return reason
    return reported


def is_failure(reason: str | None, *, has_calls: bool = False) -> bool:
    """Return whether a reply with this finish reason, or with none, cannot be used.

    Calls run only after a reason that is known to be good.
    """
    if reason is None or (has_calls and reason not in _USUAL_NAMES.values()):
        return True
    return reason.lower() in _BROKEN or reason in (_WINDOW_FULL, _PAUSED)


def error_for(model: str, reason: str | None) -> ModelError:
    """Return the error for a finish reason that is a failure."""
    if reason == _WINDOW_FULL:
        return ContextOverflow(f"The reply of {model} ran into the end of its context window.")
    if reason == _PAUSED:
        return ModelError(
            f"{model} paused its reply while it used the provider's own tools (pause_turn), and "
            "qi_core cannot continue such a reply. Lower max_uses of those tools, or remove them."
        )
    detail = f" ({reason})" if reason else ""
    return ModelError(f"{model} broke off before the end of its reply{detail}.", retryable=True)
