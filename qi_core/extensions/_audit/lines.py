"""Which lines the audit log has for each event."""

from collections.abc import Iterator, Mapping
from typing import Any

from qi_core import Context, Usage, events
from qi_core.extensions._shared.redaction import MAX_NAME_CHARS, Mask, PrivateValue, error_code

Line = tuple[str, dict[str, Any]]
"""An event's name and its payload, in which text is still `Private`."""

_SIZES = {"text": "chars", "input": "inputChars", "output": "resultLength"}
"""The only keys that hold text, each with the key of its size."""
_TIMEABLE_MS = 20
"""A reply that is written in less has come in one piece, and has no rate."""


def lines_of(event: events.Event, ctx: Context) -> Iterator[Line]:
    turn = "subagent" if ctx.assignment else "turn"
    match event:
        case events.TurnStart():
            about = {"model": event.model, "thinking": event.thinking, "resumed": event.resumed}
            if ctx.assignment:
                about |= {"name": ctx.assignment.name, "toolCallId": event.parent_call}
            yield f"{turn}.start", about
        case events.TurnEnd(usage=usage):
            counts = {"steps": usage.steps, "tools": usage.tools, **_tokens(usage)}
            yield (
                f"{turn}.end",
                {"status": event.status, **counts, "text": PrivateValue(event.text)},
            )
        case events.TurnFailed():
            yield "error", {"error": event.error, "text": PrivateValue(event.message)}
            yield f"{turn}.end", {"status": "failed"}
        case events.Prompted() | events.Steered():
            yield from _prompt(event, "subagent.prompt" if ctx.assignment else "user.prompt")
        case _ if line := _of_model(event) or _of_tool(event) or _of_others(event):
            yield line


def _prompt(event: events.Prompted | events.Steered, name: str) -> Iterator[Line]:
    yield name, {"steers": isinstance(event, events.Steered), "text": PrivateValue(event.text)}
    for it in event.attachments:
        about = {"name": it["name"], "mediaType": it["media_type"], "bytes": it["bytes"]}
        yield "user.mention", {**about, "sha256": it["blob"]}


def _of_model(event: events.Event) -> Line | None:
    match event:
        case events.StepStart():
            return "agent.step.start", {"model": event.model}
        case events.StepEnd(usage=usage, first_token_ms=first):
            writing = event.duration_ms - (first or 0)
            rate = usage.completion_tokens * 1000 / writing if writing >= _TIMEABLE_MS else 0
            return "agent.step.end", {
                "finishReason": event.finish_reason,
                "ttftMs": first,
                "elapsedMs": event.duration_ms,
                "tokensPerSecond": round(rate, 1) or None,
                **_tokens(usage),
            }
        case events.Retrying():
            wait = {"attempt": event.attempt, "delayMs": round(event.delay * 1000)}
            return "agent.step.retry", {**wait, "text": PrivateValue(event.reason)}
        case events.SideCall():
            about = {"purpose": event.purpose, "model": event.model, "elapsedMs": event.duration_ms}
            return "agent.sideCall", {**about, **_tokens(event.usage)}
    return None


def _of_tool(event: events.Event) -> Line | None:
    if not isinstance(event, events.ToolPending | events.ToolStart | events.ToolEnd):
        return None
    call: dict[str, Any] = {"name": event.name[:MAX_NAME_CHARS], "toolCallId": event.call_id}
    if isinstance(event, events.ToolPending):
        return "tool.pending", {**call, "input": PrivateValue(dict(event.arguments))}
    if isinstance(event, events.ToolStart):
        call["approved"] = event.approved
        return "tool.call", {**call, "input": PrivateValue(dict(event.arguments))}
    result = event.result
    ending = {"ok": not result.error, "error": error_code(result), "exitCode": result.exit_code}
    return "tool.result", {
        **call,
        **ending,
        "elapsedMs": event.duration_ms,
        "output": PrivateValue(result.text),
    }


def _of_others(event: events.Event) -> Line | None:
    match event:
        case events.Compacted():
            sizes = {"tokensBefore": event.tokens_before, "tokensAfter": event.tokens_after}
            name = "context.offload" if event.method == "offload" else "context.compact"
            return name, {"method": event.method, **sizes}
        case events.PluginEvent():
            return event.name, payload_of(event)
    return None


def _tokens(usage: Usage) -> dict[str, Any]:
    return {
        "inputTokens": usage.prompt_tokens,
        "outputTokens": usage.completion_tokens,
        "cacheReadTokens": usage.cache_read_tokens,
        "costUsd": usage.cost,
    }


def payload_of(event: events.PluginEvent) -> dict[str, Any]:
    return (
        {**event.data} if event.text is None else {**event.data, "text": PrivateValue(event.text)}
    )


def finished(payload: Mapping[str, Any], mask: Mask, *, text: bool) -> Any:
    """Return a payload as it is written: with sizes and digests, and with `text` if asked."""
    done: dict[str, Any] = {}
    for key, value in payload.items():
        if isinstance(value, PrivateValue):
            done[_SIZES[key]], done["sha256"] = value.measure()
            done |= {key: value.value} if text else {}
        else:
            done[key] = value
    return PrivateValue(done).masked(mask)
