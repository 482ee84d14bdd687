"""The session format: what each entry holds, and what is counted from it.

The outer fields are those of qi's version 2. What qi does not record goes under the key
`qi_core`, or in entry types with that prefix. docs/format.md is the reference.
"""

import base64
import functools
import hashlib
import os
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs

from qi_core._json import Json, as_object, as_text, dumps
from qi_core._messages import (
    THINKING_LEVELS,
    Reply,
    ThinkingLevel,
    ToolCall,
    ToolResult,
    Usage,
)
from qi_core._tree import last_branch

OURS = "qi_core"
FORMAT = 1
AGENT = "qi"

THINKING = "assistant_thinking"
NARRATION = "assistant_narration"
TOOL_STARTED = "qi_core.tool_started"
FACTS = "qi_core.facts"
SIDE_CALL = "qi_core.side_call"

CARRIED = "qi_core.blobs"
"""The key under which an entry of a JSONL export carries blobs, in base64 and by digest."""

FIELD_CHARS = 8000
"""What qi allows in a result, its details, thinking and narration. The rest goes to a blob."""

TOKENS = (
    "prompt_tokens",
    "completion_tokens",
    "total_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
)
_SUMMED = frozenset({"llm_calls", *TOKENS})


def ours(data: Mapping[str, Any]) -> Json:
    """Return what an entry or header holds under our key."""
    return as_object(data.get(OURS))


def blobs_of(data: Mapping[str, Any]) -> list[str]:
    """Return the digests of the blobs that an entry names."""
    digests = ours(data).get("blobs")
    return [*map(as_text, digests)] if isinstance(digests, list) else []


def decode_blob(digest: str, text: object) -> bytes:
    """Return the blob that an export holds in base64, or raise ValueError."""
    blob = base64.b64decode(str(text))
    if hashlib.sha256(blob).hexdigest() != digest:
        raise ValueError(f"its blob {digest:.12} has been changed")
    return blob


def given_title(header: Mapping[str, Any]) -> str:
    title = as_text(header.get("title")).strip()
    return "" if title == "tui" else title  # which early versions of qi gave every session


def read_time(value: object) -> datetime | None:
    """Read an ISO 8601 time. One with no offset, as qi writes them, is local."""
    try:
        return datetime.fromisoformat(as_text(value)).astimezone()
    except (ValueError, OverflowError):
        return None


def new_id() -> str:
    return os.urandom(6).hex()


def now() -> str:
    return _written(int(time.time()))


@functools.lru_cache(maxsize=1)
def _written(second: int) -> str:
    # Local time, because qi shows the digits and ignores the offset.
    return datetime.fromtimestamp(second, UTC).astimezone().isoformat()


def header(id: str, title: str = "", cwd: str | None = None) -> Json:
    place = {"cwd": cwd} if cwd else {}
    return {
        "type": "session",
        "version": 2,
        "id": id,
        "title": title,
        "created_at": now(),
        **place,
        OURS: {"format": FORMAT, "nonce": new_id()},
    }


def model_change(model: str) -> Json:
    provider, _, name = model.partition("/")
    return {"type": "model_change", "provider": provider, "model_id": name}


def thinking_level_change(level: ThinkingLevel) -> Json:
    return {"type": "thinking_level_change", "thinking_level": level}


def user_message(text: str, *, injected_by: str | None = None) -> Json:
    source = {"injected_by": injected_by} if injected_by else {}
    return {"type": "message", "role": "user", "content": text, "agent_id": AGENT, **source}


def facts(changed: Mapping[str, str]) -> Json:
    return {"type": FACTS, "facts": dict(changed)}


def custom(custom_type: str, **fields: Any) -> Json:
    return {"type": "custom", "custom_type": custom_type, "agent": AGENT, **fields}


def thinking(reply: Reply, model: str) -> list[Json]:
    """The entry that goes before a reply's own, if the model reasoned."""
    if not reply.thinking and not reply.signed:
        return []
    extra = {"model": model, "field": reply.thinking_field, "signed": reply.signed}
    return [custom(THINKING, content=reply.thinking, **{OURS: extra})]


def narration(reply: Reply, model: str, read_only: Container[str]) -> Json:
    """A reply that calls tools. `read_only` names the tools whose start is not recorded."""
    calls = [
        {
            "id": call.id,
            "name": call.name,
            "arguments": call.arguments,
            "read_only": call.name in read_only,
            "replay": call.replay,
        }
        for call in reply.calls
    ]
    return custom(NARRATION, content=reply.text, **{OURS: {**_step(reply, model), "calls": calls}})


def answer(reply: Reply, model: str, earlier: Iterable[Json]) -> Json:
    """The reply that ends a turn. qi wants the usage of the turn's `earlier` steps on it too."""
    extra = _step(reply, model)
    extra["interrupted"] = reply.finish_reason is None
    content = reply.text
    if not content.strip():
        # qi would send an empty message to its provider, which refuses it.
        content, extra["empty"] = "(no text output)", True
    entry = {"type": "message", "role": "assistant", "content": content, "agent_id": AGENT}
    tally = Tally.of(earlier)
    tally.extend([{**entry, OURS: extra}])
    counts = tally.counts
    usage = {key: counts[key] for key in ("llm_calls", "context_tokens", *TOKENS) if counts[key]}
    return {**entry, "usage": {"turns": counts["steps"], **usage}, OURS: extra}


def _step(reply: Reply, model: str) -> Json:
    step: Json = {"model": model, "finish_reason": reply.finish_reason}
    if reply.finish_reason or reply.text or reply.thinking:
        step["usage"] = reply.tokens
    return step


def side_call(reply: Reply, model: str) -> Json:
    return {"type": SIDE_CALL, OURS: _step(reply, model)}


def step_usage(reply: Reply) -> Usage:
    prompt, completion = (reply.tokens.get(key, 0) for key in TOKENS[:2])
    counts = {"total_tokens": prompt + completion, **reply.tokens}
    return Usage(steps=1, llm_calls=1, context_tokens=prompt, **counts)


def tool_started(call_id: str) -> Json:
    return {"type": TOOL_STARTED, "call_id": call_id}


def tool_result(call: ToolCall, result: ToolResult, duration_ms: int) -> Json:
    return {
        "type": "tool",
        "agent": AGENT,
        "tool": call.name,
        "args": dict(call.arguments),
        "status": "ok" if result.error is None else "error",
        "duration_ms": duration_ms,
        "exit_code": result.exit_code,
        "error": result.error,
        "details": result.details,
        "result": result.text,
        OURS: {"call_id": call.id},
    }


def cap(draft: Json) -> tuple[Json, dict[str, bytes]]:
    """Cut the fields that qi caps. Returns the entry, and the blobs of the whole, by digest."""
    capped: Json = {}
    if draft["type"] == "tool":
        if len(draft["result"]) > FIELD_CHARS:
            capped["result"] = _cut(draft["result"])
        if draft["details"] and (size := len(dumps(draft["details"]).decode())) > FIELD_CHARS:
            capped["details"] = {"_truncated": True, "_full_chars": size}
    elif draft["type"] == "custom" and len(draft.get("content", "")) > FIELD_CHARS:
        capped["content"] = _cut(draft["content"])
    if not capped:
        return draft, {}
    bodies = {key: dumps(draft[key]) for key in capped}
    whole = {key: hashlib.sha256(body).hexdigest() for key, body in bodies.items()}
    extra = {**ours(draft), "whole": whole, "blobs": [*blobs_of(draft), *whole.values()]}
    return {**draft, **capped, OURS: extra}, {whole[key]: body for key, body in bodies.items()}


def _cut(text: str) -> str:
    return text[:FIELD_CHARS] + "…(truncated)"


@attrs.define
class Tally:
    """What a run of entries adds up to, kept current as more of them come."""

    counts: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(attrs.fields_dict(Usage), 0))
    messages: int = 0
    first_prompt: str = ""
    model: str | None = None
    thinking: ThinkingLevel | None = None
    time: object = None
    """The `ts` of the last entry."""

    @classmethod
    def of(cls, entries: Iterable[Json]) -> "Tally":
        tally = cls()
        tally.extend(entries)
        return tally

    def copy(self) -> "Tally":
        counts = dict(self.counts)
        return Tally(counts, self.messages, self.first_prompt, self.model, self.thinking, self.time)

    def extend(self, entries: Iterable[Json]) -> None:
        counts, data = self.counts, None
        for data in entries:
            kind = data.get("type")
            if kind == "tool":
                counts["tools"] += 1
                if data.get("status") == "error":
                    counts["tool_failures"] += 1
            elif kind == "message":
                self.messages += 1
                if (role := data.get("role")) == "user":
                    counts["turns"] += 1
                    self.first_prompt = self.first_prompt or _opening(data)
                elif role == "assistant" and OURS not in data:
                    self._add_usage(as_object(data.get("usage")))
            elif kind == "model_change" and data.get("provider") and data.get("model_id"):
                self.model = f"{data['provider']}/{data['model_id']}"
            elif kind == "thinking_level_change" and data.get("thinking_level") in THINKING_LEVELS:
                self.thinking = data["thinking_level"]
            # Our steps are counted one by one, so that a turn that never ended counts too.
            if OURS in data and isinstance(call := ours(data).get("usage"), dict):
                # On any other entry it is a side call: paid for, but no step of the conversation.
                is_step = kind == "message" or data.get("custom_type") == NARRATION
                step = {"turns": 1, "context_tokens": call.get("prompt_tokens")} if is_step else {}
                self._add_usage({**call, "llm_calls": 1, **step})
        if data is not None:
            self.time = data.get("ts")

    def _add_usage(self, usage: Json) -> None:
        counts, total = self.counts, usage.get("total_tokens")
        has_total = type(total) is int and total != 0
        for key, value in usage.items():
            if type(value) is not int:
                continue
            if key in _SUMMED:
                counts[key] += value
                if not has_total and key in ("prompt_tokens", "completion_tokens"):
                    counts["total_tokens"] += value
            elif key == "turns":  # as qi calls steps
                counts["steps"] += value
            elif key == "context_tokens" and value:
                counts[key] = value

    def usage(self) -> Usage:
        return Usage(**self.counts)

    def summary(self) -> Json:
        """What a list shows of a session."""
        return {
            "first_prompt": self.first_prompt,
            "messages": self.messages,
            "turns": self.counts["turns"],
            "tools": self.counts["tools"],
            "total_tokens": self.counts["total_tokens"],
            "model": self.model,
            "time": self.time,
        }


def _opening(message: Json) -> str:
    return " ".join(as_text(message.get("content"))[:1000].split())[:200]


def summarize(entries: Sequence[Json]) -> Json:
    """Compute the summary of a whole session, which describes the branch of its last entry."""
    return Tally.of(last_branch(entries)).summary()
