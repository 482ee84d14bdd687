"""Reading the sessions of pi, versions 1 to 3. Its tree and its entry ids are kept."""

from collections.abc import Sequence

from qi_core._messages import Reply
from qi_core._session import entry_format
from qi_core._session.tree import Tree
from qi_core._session_manager.bundle import Bundle
from qi_core._session_manager.foreign import Builder, kept, text_of, tokens
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text

_FINISH = {"stop": "stop", "length": "length", "toolUse": "tool_calls"}


def convert(records: Sequence[Json]) -> Bundle:
    header, *rest = records
    builder, title = Builder(), ""
    # Only a version 1 header has the model and the thinking level.
    if settings := [*_model(header), *_thinking_level(header)]:
        builder.add(settings, id="start", parent=None, time=header.get("timestamp"))
    root = builder.leaf
    starts: dict[str, str] = {}  # for each entry so far, the first of those that it became
    for entry in Tree(rest):
        record = entry._data
        if entry.type == "session_info":
            title = as_text(record.get("name"))
        if entry.type == "compaction":
            drafts = [_compaction(record, starts, entry.id)]
        else:
            drafts = _drafts(builder, record) or [kept("pi", record)]
        parent, time = entry.parent_id or root, record.get("timestamp")
        starts[entry.id] = builder.add(drafts, id=entry.id, parent=parent, time=time)
    return builder.bundle(
        "pi",
        id=header.get("id"),
        title=title,
        cwd=header.get("cwd"),
        created_at=header.get("timestamp"),
        parentSession=header.get("parentSession") or header.get("branchedFrom"),
    )


def _drafts(builder: Builder, record: Json) -> list[Json]:
    match record.get("type"):
        case "message":
            return _message(builder, as_object(record.get("message")))
        case "custom_message":
            return _message(builder, {**record, "role": "custom"})
        case "model_change":
            return _model(record)
        case "thinking_level_change":
            return _thinking_level(record)
        case "custom":
            return [entry_format.custom(as_text(record.get("customType")), data=record.get("data"))]
        case "branch_summary" | "label":
            return [_without(record, "timestamp")]
    return []


def _model(record: Json) -> list[Json]:
    provider, name = record.get("provider"), record.get("modelId")
    return [entry_format.model_change(f"{provider}/{name}")] if provider and name else []


def _thinking_level(record: Json) -> list[Json]:
    level = record.get("thinkingLevel")
    return [entry_format.thinking_level_change(level)] if level else []


def _compaction(record: Json, starts: dict[str, str], id: str) -> Json:
    first = starts.get(as_text(record.get("firstKeptEntryId")))
    line = record.get("firstKeptEntryIndex")  # version 1 counts lines, with the header as 0
    if first is None and isinstance(line, int) and 0 < line <= len(starts):
        first = list(starts.values())[line - 1]
    return {**_without(record, "timestamp", "firstKeptEntryIndex"), "firstKeptEntryId": first or id}


def _message(builder: Builder, message: Json) -> list[Json]:
    content = message.get("content")
    match message.get("role"):
        case "user":
            return [builder.user(content)]
        case "assistant":
            model = f"{message.get('provider')}/{message.get('model')}"
            return builder.reply(_reply(builder, message), model)
        case "toolResult":
            call, name = message.get("toolCallId"), message.get("toolName")
            failed, details = bool(message.get("isError")), message.get("details")
            return [builder.result(call, name, content, failed=failed, details=details)]
        case "custom" | "hookMessage":
            return [builder.user(content, injected_by=as_text(message.get("customType")) or "pi")]
        case "bashExecution" if not message.get("excludeFromContext"):
            command, output = as_text(message.get("command")), as_text(message.get("output"))
            ending = f"\nexit={code}" if (code := message.get("exitCode")) else ""
            return [builder.user(f"$ {command}\n{output}{ending}")]
    return []


def _reply(builder: Builder, message: Json) -> Reply:
    blocks, stop = as_objects(message.get("content")), as_text(message.get("stopReason"))
    return Reply(
        text=text_of(message.get("content")),
        thinking="\n".join(as_text(it["thinking"]) for it in blocks if it.get("thinking")),
        calls=[
            builder.call(it.get("id"), it.get("name"), it.get("arguments"))
            for it in blocks
            if it.get("type") == "toolCall" and stop not in ("aborted", "error")  # or none ran
        ],
        finish_reason=_FINISH.get(stop),
        tokens=tokens(message.get("usage"), "input", "output", "cacheRead", "cacheWrite"),
    )


def _without(record: Json, *keys: str) -> Json:
    return {key: value for key, value in record.items() if key not in keys}
