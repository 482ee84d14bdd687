"""The ways to draw a turn's events in plain lines."""

import json
from collections.abc import Callable

from qi_cli._output import put, say, show
from qi_core import events


def as_json(event: events.Event) -> None:
    # Progress is a command's raw output, which is unbounded and may hold keys.
    inner = event.event if isinstance(event, events.SubagentEvent) else event
    if not isinstance(inner, events.ToolProgress):
        put(event.to_json() + "\n")


def as_notice(event: events.Event) -> None:
    """Say on standard error what has gone wrong, and what is waited for."""
    match event:
        case events.Notice():
            say(event.text)
        case events.SubagentEvent(event=events.Notice(text=text)):
            say(f"{event.title}: {text}")
        case events.AgentMessage(status=status) if status not in (None, "completed"):
            say(f"Subagent {event.sender} has ended as {status}. {event.text:.300}")
        case events.Retrying():
            wait = f" in {event.delay:.0f} s" if event.delay else ""
            say(f"{event.reason} Trying again{wait}.")
        case events.Compacting():
            say("Summarising older history, to make room.")


def as_answer() -> Callable[[events.Event], None]:
    """Return what prints the answer of one turn, once."""
    said, shown = "", False

    def draw(event: events.Event) -> None:
        nonlocal said, shown
        match event:
            case events.StepEnd():
                said = event.text
            case events.Compacting(reason="turn_end") if said:  # the answer need not wait for it
                show(said)
                shown = True
            case events.TurnEnd(text=text) if text and not shown:
                show(text)

    return draw


def as_progress(event: events.Event) -> None:
    """Say on standard error what a turn does, and nothing of its answer."""
    if isinstance(event, events.Notice | events.Retrying):
        as_notice(event)
    as_trace(event)


def as_trace(event: events.Event) -> None:
    if isinstance(event, events.SubagentEvent):
        if line := _traced(event.event):
            say(f"[{event.subagent}] {line}")
    elif line := _traced(event):
        say(line)


def _traced(event: events.Event) -> str | None:
    match event:
        case events.TurnStart():
            return f"session {event.session_id}, model {event.model}"
        case events.ToolStart():
            return f"{event.name} {json.dumps(event.arguments, ensure_ascii=False):.200}"
        case events.ToolEnd(result=result):
            outcome = f"failed: {result.text:.200}" if result.error else "done"
            return f"{event.name} ({event.duration_ms} ms) {outcome}"
        case events.AgentMessage():
            return f"from {event.sender}: {event.text:.200}"
        case events.Compacted():
            return f"{event.method}: from {event.tokens_before:,} tokens to {event.tokens_after:,}"
        case events.TurnEnd(usage=usage):
            tokens = f"{usage.total_tokens:,} ({usage.cache_read_tokens:,} cached)"
            cost = "unknown" if usage.cost is None else f"${usage.cost:.4f}"
            return f"{event.status}; steps: {usage.steps}; tokens: {tokens}; cost: {cost}"
    return None
