"""From a stream of chunks to one reply, however the provider cut it up."""

from collections.abc import Mapping
from typing import Any

from qi_core._json import Json, as_object, as_objects, as_text, clean, dumps
from qi_core._messages import RawCall, Reply, new_call_id, parse_arguments

_THINKING_FIELDS = ("reasoning_content", "reasoning")
_CALL_SIGNATURES = ("provider_specific_fields", "extra_content")


class Assembler:
    """Takes the chunks of one try, and can give the reply so far at any time."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._blocks: list[Json] = []
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._usage: Json = {}

    @property
    def has_output(self) -> bool:
        return bool(self._text or self._thinking or self._calls or self._blocks or self._details)

    def add(self, chunk: Mapping[str, Any]) -> tuple[str, str]:
        """Take a chunk, and return its new reasoning and its new text."""
        if usage := chunk.get("usage"):
            self._usage = as_object(usage)
        choices = chunk.get("choices")
        if not choices:
            return "", ""
        choice = choices[0]
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = choice.get("delta") or {}
        text = delta.get("content") or delta.get("refusal") or ""
        if not isinstance(text, str):
            text = "".join(as_text(part.get("text")) for part in as_objects(text))
        if text:
            self._text.append(text)
            if len(delta) == 1:  # nearly every chunk
                return "", text
        elif not delta:
            return "", ""
        for piece in as_objects(delta.get("tool_calls")):
            self._add_call(piece)
        return self._add_thinking(delta), text

    def _add_thinking(self, delta: Mapping[str, Any]) -> str:
        for piece in as_objects(delta.get("thinking_blocks")):
            self._add_block(piece)
        for piece in as_objects(delta.get("reasoning_details")):
            self._add_detail(piece)
        for field in _THINKING_FIELDS:
            if (text := delta.get(field)) and isinstance(text, str):
                self._thinking.append(text)
                self._thinking_field = field
                return text
        return ""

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
        call.signatures.update({key: piece[key] for key in _CALL_SIGNATURES if piece.get(key)})

    def reply(self) -> Reply:
        """Return the reply. Until there is a finish reason, it has no calls."""
        calls = [call.raw() for call in self._calls] if self.finish_reason else []
        if calls and self.finish_reason == "length" and not calls[-1].arguments.strip():
            calls[-1].arguments = "{"  # cut before they began, which is not the same as none
        # A block with no signature would be refused.
        blocks = [block for block in self._blocks if block.get("signature") or block.get("data")]
        signed = {"thinking_blocks": blocks, "reasoning_details": self._details}
        return Reply(
            text=clean("".join(self._text)),
            thinking=clean("".join(self._thinking)),
            thinking_field=self._thinking_field,
            signed={field: value for field, value in signed.items() if value},
            calls=calls,
            finish_reason=self.finish_reason,
            tokens=_tokens(self._usage),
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
