"""Functions that print a turn's events as plain lines, for `qi -p` and `qi exec`."""

import json
from collections.abc import Callable

from qi_cli._output import print_notice, print_result, write_stdout
from qi_core import events


def print_json_line(event: events.Event) -> None:
    """Print an event as one line of JSON."""
    # Progress is a command's raw output, which is unbounded and may hold keys.
    inner = event.event if isinstance(event, events.SubagentEvent) else event
    if not isinstance(inner, events.ToolProgress):
        write_stdout(event.to_json() + "\n")


def fallback_notice(event: events.Event) -> str | None:
    """Return the notice for an event that says that another model is asked, or else None."""
    match event:
        # A `Retrying` or a `Notice` has just given the reason for these.
        case events.FallingBack(purpose="step" | "summary"):
            return f"Asking {event.to_model} in place of {event.from_model}."
        case (events.FallingBack() as move) | events.SubagentEvent(
            event=events.FallingBack() as move
        ):
            return f"{move.reason} Asking {move.to_model} in place of {move.from_model}."
    return None


def print_problems(event: events.Event) -> None:
    """Print problems and the reasons for waits on standard error."""
    match event:
        case events.Notice():
            print_notice(event.text)
        case events.SubagentEvent(event=events.Notice(text=text)):
            print_notice(f"{event.title}: {text}")
        case events.AgentMessage(status=status) if status not in (None, "completed"):
            print_notice(f"Subagent {event.sender} has ended as {status}. {event.text:.300}")
        case events.Retrying():
            wait = f" in {event.delay:.0f} s" if event.delay else ""
            print_notice(f"{event.reason} Trying again{wait}.")
        case events.Compacting():
            print_notice("Summarising older history, to make room.")
        case _ if notice := fallback_notice(event):
            print_notice(notice)


def answer_printer() -> Callable[[events.Event], None]:
    """Return an event handler that prints the answer of one turn exactly once."""
    last_reply = ""
    is_printed = False

    def print_answer(event: events.Event) -> None:
        nonlocal last_reply, is_printed
        match event:
            case events.StepEnd():
                last_reply = event.text
            case events.Compacting(reason="turn_end") if last_reply:
                # The answer is complete, so the user need not wait for the compaction.
                print_result(last_reply)
                is_printed = True
            case events.TurnEnd(text=text) if text and not is_printed:
                print_result(text)

    return print_answer


def print_progress(event: events.Event) -> None:
    """Print notices, retries and the trace on standard error, but not the answer."""
    if isinstance(event, events.Notice | events.Retrying) or fallback_notice(event):
        print_problems(event)
    print_trace(event)


def print_trace(event: events.Event) -> None:
    """Print tool calls, messages between agents, compactions and usage on standard error."""
    if isinstance(event, events.SubagentEvent):
        if line := _trace_line(event.event):
            print_notice(f"[{event.subagent}] {line}")
    elif line := _trace_line(event):
        print_notice(line)


def _trace_line(event: events.Event) -> str | None:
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
