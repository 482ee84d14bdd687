"""Converts the sessions of pi, versions 1 to 3, keeping their trees and their entry ids."""

from collections.abc import Sequence

from qi_core._messages import Reply
from qi_core._session import entry_format
from qi_core._session.tree import Tree
from qi_core._session_manager.bundle import Bundle
from qi_core._session_manager.importers.builder import (
    SessionBuilder,
    reply_drafts,
    text_of,
    token_counts,
    unconverted_draft,
    user_draft,
)
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text

_FINISH_REASONS = {"stop": "stop", "length": "length", "toolUse": "tool_calls"}
"""Our finish reason for each of pi's stop reasons."""


def convert(records: Sequence[Json]) -> Bundle:
    """Return the session in the records of a pi file. The first record is the header."""
    header, *body = records
    builder = SessionBuilder()
    # Only a version 1 header has the model and the thinking level.
    if settings := [*_model_drafts(header), *_thinking_level_drafts(header)]:
        builder.add(settings, id="start", parent=None, time=header.get("timestamp"))
    root = builder.leaf
    title = ""
    first_ids: dict[str, str] = {}  # for each record's id, the first entry that the record became
    # pi links its records as we do, so `Tree` can give each one an id and a parent.
    for node, record in zip(Tree(body), body, strict=True):
        kind = record.get("type")
        if kind == "session_info":
            title = as_text(record.get("name"))
        if kind == "compaction":
            drafts = [_compaction_draft(record, node.id, first_ids)]
        else:
            drafts = _record_drafts(builder, record) or [unconverted_draft("pi", record)]
        first_ids[node.id] = builder.add(
            drafts, id=node.id, parent=node.parent_id or root, time=record.get("timestamp")
        )
    return builder.bundle(
        "pi",
        id=header.get("id"),
        title=title,
        cwd=header.get("cwd"),
        created_at=header.get("timestamp"),
        parent_session=header.get("parentSession") or header.get("branchedFrom"),
    )


def _record_drafts(builder: SessionBuilder, record: Json) -> list[Json]:
    """Return the drafts that a record becomes, or none if our format has no type for it."""
    match record.get("type"):
        case "message":
            return _message_drafts(builder, as_object(record.get("message")))
        case "custom_message":
            return _message_drafts(builder, {**record, "role": "custom"})
        case "model_change":
            return _model_drafts(record)
        case "thinking_level_change":
            return _thinking_level_drafts(record)
        case "custom":
            return [entry_format.custom(as_text(record.get("customType")), data=record.get("data"))]
        case "branch_summary" | "label":  # these have the same fields in both formats
            return [_without_keys(record, "timestamp")]
    return []


def _model_drafts(record: Json) -> list[Json]:
    provider, name = record.get("provider"), record.get("modelId")
    return [entry_format.model_change(f"{provider}/{name}")] if provider and name else []


def _thinking_level_drafts(record: Json) -> list[Json]:
    level = record.get("thinkingLevel")
    return [entry_format.thinking_level_change(level)] if level else []


def _compaction_draft(record: Json, id: str, first_ids: dict[str, str]) -> Json:
    """Return a compaction, which has the same fields in both formats, pointing at our entry."""
    first_kept = first_ids.get(as_text(record.get("firstKeptEntryId")))
    line = record.get("firstKeptEntryIndex")  # version 1 counts lines, with the header as 0
    if first_kept is None and isinstance(line, int) and 0 < line <= len(first_ids):
        first_kept = list(first_ids.values())[line - 1]
    draft = _without_keys(record, "timestamp", "firstKeptEntryIndex")
    return {**draft, "firstKeptEntryId": first_kept or id}


def _message_drafts(builder: SessionBuilder, message: Json) -> list[Json]:
    content = message.get("content")
    match message.get("role"):
        case "user":
            return [user_draft(content)]
        case "assistant":
            model = f"{message.get('provider')}/{message.get('model')}"
            return reply_drafts(_read_reply(builder, message), model)
        case "toolResult":
            result = builder.result_draft(
                message.get("toolCallId"),
                message.get("toolName"),
                content,
                failed=bool(message.get("isError")),
                details=message.get("details"),
            )
            return [result]
        case "custom" | "hookMessage":
            return [user_draft(content, injected_by=as_text(message.get("customType")) or "pi")]
        case "bashExecution" if not message.get("excludeFromContext"):
            text = f"$ {as_text(message.get('command'))}\n{as_text(message.get('output'))}"
            if exit_code := message.get("exitCode"):
                text += f"\nexit={exit_code}"
            return [user_draft(text)]
    return []


def _read_reply(builder: SessionBuilder, message: Json) -> Reply:
    blocks = as_objects(message.get("content"))
    stop_reason = as_text(message.get("stopReason"))
    calls = []
    if stop_reason not in ("aborted", "error"):  # pi runs none of the calls of such a reply
        calls = [
            builder.call(block.get("id"), block.get("name"), block.get("arguments"))
            for block in blocks
            if block.get("type") == "toolCall"
        ]
    return Reply(
        text=text_of(message.get("content")),
        thinking="\n".join(as_text(block["thinking"]) for block in blocks if block.get("thinking")),
        calls=calls,
        finish_reason=_FINISH_REASONS.get(stop_reason),
        tokens=token_counts(
            message.get("usage"),
            input="input",
            output="output",
            cache_read="cacheRead",
            cache_write="cacheWrite",
        ),
    )


def _without_keys(record: Json, *keys: str) -> Json:
    return {key: value for key, value in record.items() if key not in keys}
