"""The commands that list pending calls, and that decide on them and resume the turn."""

import json
from collections.abc import Sequence

import attrs

from qi_core import PendingCall, Session
from qi_core.commands import Invocation, Outcome, Table
from qi_core.entries import Decision, SuppliedResult
from qi_core.errors import AlreadyDecided, InvalidInput
from qi_core.extensions._shared.commands import require_session


def list_pending(session: Session) -> Outcome:
    """Return what `/pending` shows: the calls that wait for a decision or an answer."""
    calls = session.pending
    rows = [
        (
            call.id,
            _tool_label(call),
            call.question or json.dumps(call.arguments, ensure_ascii=False),
        )
        for call in calls
    ]
    reasons = [f"{call.id}: {call.reason}" for call in calls if call.reason]
    return Outcome(
        table=Table(columns=("Id", "Tool", "Asks"), rows=rows) if rows else None,
        text="\n".join(reasons) if rows else "No call is waiting.",
        data=[attrs.asdict(call) for call in calls],
    )


def _tool_label(call: PendingCall) -> str:
    label = f"{call.name} (external)" if call.external else call.name
    return f"{label}, in subagent {call.subagent}" if call.subagent else label


def _needs_text(call: PendingCall) -> bool:
    return call.external or call.question is not None


async def approve_command(invocation: Invocation) -> Outcome:
    """Run `/approve [ID|all]`."""
    session = require_session(invocation)
    approvable = [call for call in session.pending if not _needs_text(call)]
    calls, rest = _select_calls(session, invocation.arguments, approvable)
    if rest:
        raise InvalidInput(f"No call {rest!r:.60} is waiting. See /pending.")
    for call in calls:
        await session.decide(call.id, allow=True)
    return _resume_after(calls)


async def deny_command(invocation: Invocation) -> Outcome:
    """Run `/deny [ID|all] [REASON]`."""
    session = require_session(invocation)
    calls, reason = _select_calls(session, invocation.arguments, session.pending)
    for call in calls:
        await session.decide(call.id, allow=False, reason=reason)
    return _resume_after(calls)


async def answer_command(invocation: Invocation) -> Outcome:
    """Run `/answer [ID] TEXT`. For an external call, the text is the result."""
    session = require_session(invocation)
    questions = [call for call in session.pending if _needs_text(call)]
    calls, text = _select_calls(session, invocation.arguments, questions, allow_all=False)
    if not calls[0].external:
        await session.decide(calls[0].id, answer=text)
    elif text:
        await session.complete(calls[0].id, text)
    else:
        raise InvalidInput(f"Call {calls[0].id} waits for its result. Write it after /answer.")
    return _resume_after(calls)


def _select_calls(
    session: Session, arguments: str, candidates: Sequence[PendingCall], *, allow_all: bool = True
) -> tuple[Sequence[PendingCall], str]:
    """Return the calls that a command's arguments select, and the rest of the arguments.

    The first word may be the id of any pending call, or "all" for all of the candidates. With
    neither, there must be exactly one candidate.
    """
    words = arguments.split(maxsplit=1)
    first = words[0] if words else ""
    rest = words[1] if len(words) > 1 else ""
    if named := [call for call in session.pending if call.id == first]:
        return named, rest
    # Without this, a command that is sent twice would decide another call, with the id as reason.
    if _is_decided(session, first):
        raise AlreadyDecided(f"Call {first} has been decided already. See /pending, or /continue.")
    if not session.entries:
        raise InvalidInput("This session is new, so nothing waits. Choose the one that paused.")
    if not candidates:
        raise InvalidInput("No call is waiting for that. See /pending, or /continue.")
    if allow_all and first == "all":
        return candidates, rest
    if len(candidates) > 1:
        choices = [call.id for call in candidates]
        if allow_all:
            choices.append("all")
        raise InvalidInput(f"Several calls are waiting. Say which: {', '.join(choices)}.")
    return candidates, arguments


def _is_decided(session: Session, call_id: str) -> bool:
    views = (entry.view for entry in session.entries)
    settled = (view for view in views if isinstance(view, Decision | SuppliedResult))
    return any(view.call_id == call_id for view in settled)


def _resume_after(calls: Sequence[PendingCall]) -> Outcome:
    return Outcome(resume=True, data={"decided": [call.id for call in calls]})
