"""The session format: what each entry holds.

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
from typing import Any, NamedTuple

from qi_core._messages import CacheMode, Reply, ThinkingLevel, ToolCall, ToolResult
from qi_core._util.json import MAX_DEPTH, Json, as_object, as_text, dumps, is_too_deep
from qi_core.errors import InvalidInput

QI_KEY = "qi_core"
FORMAT = 1
AGENT = "qi"

THINKING = "assistant_thinking"
NARRATION = "assistant_narration"
TOOL_STARTED = "qi_core.tool_started"
FACTS = "qi_core.facts"
SIDE_CALL = "qi_core.side_call"
RESUMED = "qi_core.resumed"
PAUSED = "qi_core.paused"
DECISION = "qi_core.decision"
TURN_END = "qi_core.turn_end"
QUEUED = "qi_core.queued"
UNQUEUED = "qi_core.unqueued"
CACHE_MODE = "qi_core.cache_mode"
OFFLOAD = "qi_core.offload"
CLEAR = "qi_core.clear"
COMPACTION_FAILED = "qi_core.compaction_failed"
REFUSED = "qi_core.refused"
SUBAGENT = "qi_core.subagent"
SUBAGENT_USAGE = "qi_core.bill"
ASSIGNMENT = "qi_core.assignment"
REPORT = "qi_core.report"
AGENT_MAIL = "qi_core.letter"
SHELL = "qi_core.shell"
LABEL = "qi_core.label"
JOB_END = "qi_core.job_end"
STEER = "qi_core.steer"
ABORT = "qi_core.abort"

CARRIED = "qi_core.blobs"
"""The key under which an entry of a JSONL export carries blobs, in base64 and by digest."""

OWNED = "qi_core.owned"
"""The key under which the header of a JSONL export carries the sessions that it owns."""

TEXT = "text/plain"

_UNSAVED = "qi_core.unsaved"

FIELD_CHARS = 8000
"""What qi allows in a result, its details, thinking and narration. The rest goes to a blob."""


class Attached(NamedTuple):
    name: str
    media_type: str
    data: bytes

    def listed(self) -> Json:
        return {"name": self.name, "media_type": self.media_type, "blob": digest(self.data)}


def qi_fields(data: Mapping[str, Any]) -> Json:
    """Return what an entry or header holds under our key."""
    return as_object(data.get(QI_KEY))


def blobs_of(data: Mapping[str, Any]) -> list[str]:
    """Return the digests of the blobs that an entry names."""
    digests = qi_fields(data).get("blobs")
    return [*map(as_text, digests)] if isinstance(digests, list) else []


def digest(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


def decode_blob(name: str, text: object) -> bytes:
    """Return the blob that an export holds in base64, or raise ValueError."""
    blob = base64.b64decode(str(text))
    if digest(blob) != name:
        raise ValueError(f"its blob {name:.12} has been changed")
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
        QI_KEY: {"format": FORMAT, "nonce": new_id()},
    }


def owned_id(owner: str, key: str) -> str:
    """An owner knows a session by its key, so that its entries hold under any id of its own."""
    return hashlib.sha256(dumps([owner, key])).hexdigest()[:12]


def owned_header(owner: Json, key: str, title: str) -> Json:
    made = header(owned_id(owner["id"], key), title, owner.get("cwd"))
    return {**made, "owner": owner["id"], QI_KEY: {**made[QI_KEY], "key": key}}


def link(id: str, **marks: Any) -> Json:
    """`marks` add to what the branch has recorded of that subagent."""
    return {"type": SUBAGENT, QI_KEY: {"subagent": {"id": id, **marks}}}


def link_in(data: Mapping[str, Any]) -> Json:
    return as_object(qi_fields(data).get("subagent"))


def bill(id: str, count: int, used: Json) -> Json:
    """What a subagent has used since its last bill, up to that `count` of its entries."""
    return {**link(id, billed=count), "type": SUBAGENT_USAGE, "used": used}


def model_change(model: str, given: str | None = None) -> Json:
    """Record the model of later turns. `given` is set if the host chose the model for one run."""
    provider, _, name = model.partition("/")
    source = {QI_KEY: {"given": given}} if given else {}
    return {"type": "model_change", "provider": provider, "model_id": name, **source}


def thinking_level_change(level: ThinkingLevel, *, chosen: bool = True) -> Json:
    source = {} if chosen else {QI_KEY: {"default": True}}
    return {"type": "thinking_level_change", "thinking_level": level, **source}


def cache_mode(mode: CacheMode) -> Json:
    return {"type": CACHE_MODE, "mode": mode}


def resumed(**terms: Any) -> Json:
    """`terms` replace those that the turn has had so far."""
    return {"type": RESUMED, **({QI_KEY: terms} if terms else {})}


def user_message(text: str, *, injected_by: str | None = None, **extra: Any) -> Json:
    source = {"injected_by": injected_by} if injected_by else {}
    entry = {"type": "message", "role": "user", "content": text, "agent_id": AGENT, **source}
    return {**entry, QI_KEY: extra} if extra else entry


def asked(call_id: str, final: Json, given: Json, reason: str, question: str | None) -> Json:
    """One call of a `paused` entry. Arguments are text, which keeps every number exact."""
    arguments, before = as_text(final), as_text(given)
    unvalidated = {} if before == arguments else {"given": before}
    why = {"reason": reason, "question": question}
    return {"id": call_id, "arguments": arguments, **unvalidated, **why}


def paused(calls: Iterable[Json], elapsed: float, delegated: Sequence[str]) -> Json:
    """`delegated` are the ids of calls that wait because their subagents do."""
    more = {"delegated": [*delegated]} if delegated else {}
    return {"type": PAUSED, "calls": list(calls), **more, QI_KEY: {"elapsed": elapsed}}


def turn_end(status: str, elapsed: float, **why: str) -> Json:
    """Record how a turn ended. A final answer and a pause are entries already, and need none."""
    return {"type": TURN_END, "status": status, **why, QI_KEY: {"elapsed": elapsed}}


def unqueued(ids: Iterable[str]) -> Json:
    """Record that queued messages will not be sent."""
    return {"type": UNQUEUED, QI_KEY: {"unqueues": [*ids]}}


def decision(call_id: str, session_id: str, allow: bool, reason: str, answer: str = "") -> Json:
    said = {"allow": allow, "reason": reason, "answer": answer}
    return {"type": DECISION, "call_id": call_id, "session": session_id, **said}


def facts(changed: Mapping[str, str]) -> Json:
    return {"type": FACTS, "facts": dict(changed)}


def custom(custom_type: str, **fields: Any) -> Json:
    return {"type": "custom", "custom_type": custom_type, "agent": AGENT, **fields}


def plugin_entry(custom_type: str, data: Any, source: str, blobs: Sequence[bytes]) -> Json:
    if not (isinstance(custom_type, str) and custom_type.strip()):
        raise InvalidInput("An entry's type must be a name, such as my_plugin.state.")
    if custom_type in (THINKING, NARRATION):
        raise InvalidInput(f"{custom_type} is the model's. Use a type such as my_plugin.state.")
    if is_too_deep(data):
        raise InvalidInput(f"An entry's data may be nested {MAX_DEPTH} levels deep. Flatten it.")
    try:
        dumps(data)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"An entry's data must be JSON: {error}.") from None
    if not all(isinstance(blob, bytes) for blob in blobs):
        raise InvalidInput("blobs= takes a list of bytes objects.")
    return with_blobs(custom(custom_type, source=source, data=data), blobs)


def thinking(reply: Reply, model: str) -> list[Json]:
    """The entry that goes before a reply's own, if the model reasoned."""
    if not (reply.thinking or reply.signed or reply.think_tags[0]):
        return []
    extra: Json = {"model": model, "field": reply.thinking_field, "signed": reply.signed}
    if reply.think_tags[0]:
        extra["tags"] = [*reply.think_tags]
    return [custom(THINKING, content=reply.thinking, **{QI_KEY: extra})]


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
    return custom(NARRATION, content=reply.text, **{QI_KEY: {**step(reply, model), "calls": calls}})


def answer(reply: Reply, model: str) -> Json:
    """The reply that ends a turn."""
    extra = step(reply, model)
    extra["interrupted"] = reply.finish_reason is None
    content = reply.text
    if not content.strip():
        # qi would send an empty message to its provider, which refuses it.
        content, extra["empty"] = "(no text output)", True
    entry = {"type": "message", "role": "assistant", "content": content, "agent_id": AGENT}
    return {**entry, QI_KEY: extra}


def step(reply: Reply, model: str) -> Json:
    """Return what an entry records, under our key, of the request that a reply answered."""
    record: Json = {"model": model, "finish_reason": reply.finish_reason, **reply.notes}
    if reply.finish_detail:
        record["finish_detail"] = reply.finish_detail
    if reply.finish_reason or reply.text or reply.thinking:
        record["usage"] = reply.tokens
    return record


def side_call(reply: Reply, model: str, purpose: str) -> Json:
    """A call that was paid for, and whose reply is no part of the conversation."""
    return {"type": SIDE_CALL, "purpose": purpose, QI_KEY: step(reply, model)}


def paid(summary: Json, reply: Reply, model: str) -> Json:
    """Add to the entry of a summary what it used, in qi's place too."""
    return {**summary, "usage": reply.tokens, QI_KEY: {**qi_fields(summary), **step(reply, model)}}


def offload(results: Mapping[str, int], tool: str | None) -> Json:
    """`results` says how many characters of each are still shown, by the id of its entry."""
    return {"type": OFFLOAD, "results": dict(results), "tool": tool}


def clear(results: Iterable[str], tool: str | None) -> Json:
    return {"type": CLEAR, "results": dict.fromkeys(results, 0), "tool": tool}


def compaction(
    summary: str,
    *,
    first_kept: str | None,
    tokens: int,
    prompt: str | None,
    facts: Mapping[str, str],
) -> Json:
    """`prompt` is the id of an entry before the first kept one that is kept all the same."""
    id = new_id()
    return {
        "type": "compaction",
        "id": id,
        "summary": summary,
        # If this named no entry of the branch, qi would drop all later messages too.
        "firstKeptEntryId": first_kept or id,
        "tokensBefore": tokens,
        QI_KEY: {"prompt": prompt, "facts": {name: text for name, text in facts.items() if text}},
    }


def compaction_failed(count: int) -> Json:
    return {"type": COMPACTION_FAILED, "count": count}


def refused(model: str, part: str) -> Json:
    """Record that a model is no longer sent a part of the history, as `History.holding` names."""
    return {"type": REFUSED, "model": model, "part": part}


def branch_summary(summary: str, left: str) -> Json:
    return {"type": "branch_summary", "summary": summary, "fromId": left}


def tool_started(call_id: str) -> Json:
    return {"type": TOOL_STARTED, "call_id": call_id}


def tool_result(call: ToolCall, result: ToolResult, duration_ms: int, **extra: Any) -> Json:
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
        QI_KEY: {"call_id": call.id, **extra},
    }


def with_blobs(draft: Json, blobs: Iterable[bytes], **extra: Any) -> Json:
    """Add blobs, which `cap` then hands over, and `extra` under our key."""
    named = {digest(blob): blob for blob in blobs}
    if not named:
        return draft
    named = {**draft.get(_UNSAVED, {}), **named}
    return {**draft, QI_KEY: {**qi_fields(draft), **extra, "blobs": [*named]}, _UNSAVED: named}


def with_full_text(draft: Json, full: str, shown: str) -> Json:
    """Keep all of a text as a blob, if the entry shows only part of it."""
    if shown == full:
        return draft
    blob = full.encode(errors="replace")
    return with_blobs(draft, [blob], full=digest(blob))


def with_images(draft: Json, images: Sequence[tuple[str, bytes]]) -> Json:
    """Add a result's images, each with its media type."""
    listed = [{"blob": digest(data), "media_type": kind} for kind, data in images]
    return with_blobs(draft, [data for _, data in images], images=listed)


def with_attachments(draft: Json, attached: Sequence[Attached]) -> Json:
    listed = [it.listed() for it in attached]
    return with_blobs(draft, [it.data for it in attached], attachments=listed)


def cap(draft: Json) -> tuple[Json, dict[str, bytes]]:
    """Cut the fields that qi caps. Returns the entry, and the blobs of the whole, by digest."""
    if _UNSAVED in draft:
        entry, blobs = cap({key: value for key, value in draft.items() if key != _UNSAVED})
        return entry, {**draft[_UNSAVED], **blobs}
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
    whole = {key: digest(body) for key, body in bodies.items()}
    extra = {**qi_fields(draft), "whole": whole, "blobs": [*blobs_of(draft), *whole.values()]}
    return {**draft, **capped, QI_KEY: extra}, {whole[key]: body for key, body in bodies.items()}


def _cut(text: str) -> str:
    return text[:FIELD_CHARS] + "…(truncated)"
