"""What the audit log records for each event. docs/audit.md lists the names and the keys."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from qi_core import Context, Usage, events
from qi_core._util.text_and_json import Json
from qi_core.extensions._shared.redaction import MAX_NAME_CHARS, PrivateValue, error_code

NamedPayload = tuple[str, Json]
"""The `event` and `payload` of a line. Text in the payload is still wrapped in `PrivateValue`."""

_SIZE_KEYS = {"text": "chars", "input": "inputChars", "output": "resultLength"}
"""The only keys of a payload that hold text, each with the key that holds the text's size."""
_MIN_STREAMING_MS = 20
"""A reply that took less time than this arrived in one piece, so it has no meaningful rate."""


def payloads_for(event: events.Event, ctx: Context) -> Iterator[NamedPayload]:
    """Yield the name and payload of each line to log for an event. There may be none."""
    scope = "subagent" if ctx.assignment else "turn"
    match event:
        case events.TurnStart():
            payload = {"model": event.model, "thinking": event.thinking, "resumed": event.resumed}
            if ctx.assignment:
                payload |= {"name": ctx.assignment.name, "toolCallId": event.parent_call}
            yield f"{scope}.start", payload
        case events.TurnEnd(usage=usage):
            counts = {"steps": usage.steps, "tools": usage.tools, **_usage_fields(usage)}
            answer = PrivateValue(event.text)
            yield f"{scope}.end", {"status": event.status, **counts, "text": answer}
        case events.TurnFailed():
            yield "error", {"error": event.error, "text": PrivateValue(event.message)}
            yield f"{scope}.end", {"status": "failed"}
        case events.Prompted() | events.Steered():
            name = "subagent.prompt" if ctx.assignment else "user.prompt"
            yield from _prompt_payloads(event, name)
        case events.ToolPending() | events.ToolStart() | events.ToolEnd():
            yield _tool_payload(event)
        case events.StepStart() | events.StepEnd() | events.Retrying() | events.SideCall():
            yield _model_payload(event)
        case events.FallingBack():
            models = {"from": event.from_model, "to": event.to_model, "purpose": event.purpose}
            yield "agent.fallback", {**models, "text": PrivateValue(event.reason)}
        case events.Compacted():
            sizes = {"tokensBefore": event.tokens_before, "tokensAfter": event.tokens_after}
            name = "context.offload" if event.method == "offload" else "context.compact"
            yield name, {"method": event.method, **sizes}
        case events.PluginEvent():
            yield event.name, plugin_payload(event)


def _prompt_payloads(event: events.Prompted | events.Steered, name: str) -> Iterator[NamedPayload]:
    yield name, {"steers": isinstance(event, events.Steered), "text": PrivateValue(event.text)}
    for attachment in event.attachments:
        payload = {
            "name": attachment["name"],
            "mediaType": attachment["media_type"],
            "bytes": attachment["bytes"],
            "sha256": attachment["blob"],
        }
        yield "user.mention", payload


def _model_payload(
    event: events.StepStart | events.StepEnd | events.Retrying | events.SideCall,
) -> NamedPayload:
    match event:
        case events.StepStart():
            return "agent.step.start", {"model": event.model}
        case events.StepEnd():
            return "agent.step.end", {
                "finishReason": event.finish_reason,
                "ttftMs": event.first_token_ms,
                "elapsedMs": event.duration_ms,
                "tokensPerSecond": _tokens_per_second(event),
                **_usage_fields(event.usage),
            }
        case events.Retrying():
            return "agent.step.retry", {
                "attempt": event.attempt,
                "delayMs": round(event.delay * 1000),
                "text": PrivateValue(event.reason),
            }
        case events.SideCall():
            return "agent.sideCall", {
                "purpose": event.purpose,
                "model": event.model,
                "elapsedMs": event.duration_ms,
                **_usage_fields(event.usage),
            }


def _tokens_per_second(event: events.StepEnd) -> float | None:
    """Return the rate of output after the first token, or None if it cannot be measured."""
    streaming_ms = event.duration_ms - (event.first_token_ms or 0)
    if streaming_ms < _MIN_STREAMING_MS:
        return None
    return round(event.usage.completion_tokens * 1000 / streaming_ms, 1) or None


def _tool_payload(event: events.ToolPending | events.ToolStart | events.ToolEnd) -> NamedPayload:
    call = {"name": event.name[:MAX_NAME_CHARS], "toolCallId": event.call_id}
    match event:
        case events.ToolPending():
            return "tool.pending", {**call, "input": PrivateValue(dict(event.arguments))}
        case events.ToolStart():
            return "tool.call", {
                **call,
                "approved": event.approved,
                "input": PrivateValue(dict(event.arguments)),
            }
        case events.ToolEnd(result=result):
            return "tool.result", {
                **call,
                "ok": not result.error,
                "error": error_code(result),
                "exitCode": result.exit_code,
                "elapsedMs": event.duration_ms,
                "output": PrivateValue(result.text),
            }


def _usage_fields(usage: Usage) -> Json:
    return {
        **({"estimated": True} if usage.estimated else {}),
        "inputTokens": usage.prompt_tokens,
        "outputTokens": usage.completion_tokens,
        "cacheReadTokens": usage.cache_read_tokens,
        "costUsd": usage.cost,
    }


def plugin_payload(event: events.PluginEvent) -> Json:
    """Return the payload for an event that a plugin or the host has emitted."""
    payload = dict(event.data)
    if event.text is not None:
        payload["text"] = PrivateValue(event.text)
    return payload


def redact(payload: Mapping[str, Any], *, mask: Callable[[str], str], keep_text: bool) -> Any:
    """Return a payload as it is written, with every string masked.

    Each text is replaced by its size and digest. With `keep_text`, the text follows those two.
    """
    redacted: Json = {}
    for key, value in payload.items():
        if isinstance(value, PrivateValue):
            size, digest = value.measure()
            redacted[_SIZE_KEYS[key]] = size
            redacted["sha256"] = digest
            if keep_text:
                redacted[key] = value.value
        else:
            redacted[key] = value
    return PrivateValue(redacted).masked(mask)
