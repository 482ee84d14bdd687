"""The commands that decide on pending calls, and go on with the turn."""

import json
from collections.abc import Sequence

import attrs

from qi_core import PendingCall, Session
from qi_core.commands import Outcome, Table
from qi_core.errors import AlreadyDecided, InvalidInput


def pending(session: Session) -> Outcome:
    rows = [
        (call.id, _asker(call), call.question or json.dumps(call.arguments, ensure_ascii=False))
        for call in session.pending
    ]
    reasons = (f"{call.id}: {call.reason}" for call in session.pending if call.reason)
    return Outcome(
        table=Table(columns=("Id", "Tool", "Asks"), rows=rows) if rows else None,
        text="\n".join(reasons) if rows else "No call is waiting.",
        data=[attrs.asdict(call) for call in session.pending],
    )


def _asker(call: PendingCall) -> str:
    return f"{call.name}, in subagent {call.subagent}" if call.subagent else call.name


async def approve(session: Session, arguments: str) -> Outcome:
    calls, rest = _chosen(session, arguments, [it for it in session.pending if it.question is None])
    if rest:
        raise InvalidInput(f"No call {rest!r:.60} is waiting. See /pending.")
    for call in calls:
        await session.decide(call.id, allow=True)
    return _decided(calls)


async def deny(session: Session, arguments: str) -> Outcome:
    calls, reason = _chosen(session, arguments, session.pending)
    for call in calls:
        await session.decide(call.id, allow=False, reason=reason)
    return _decided(calls)


async def answer(session: Session, arguments: str) -> Outcome:
    questions = [call for call in session.pending if call.question is not None]
    calls, text = _chosen(session, arguments, questions, every=None)
    await session.decide(calls[0].id, answer=text)
    return _decided(calls)


def _chosen(
    session: Session, arguments: str, fitting: Sequence[PendingCall], every: str | None = "all"
) -> tuple[Sequence[PendingCall], str]:
    """Return the calls that the first word names, or else the only one; and the other words."""
    first, rest, *_ = *arguments.split(maxsplit=1), "", ""
    if named := [call for call in session.pending if call.id == first]:
        return named, rest
    # Or a command that is sent twice would decide on another call, with the id as its reason.
    if any(it.type == "qi_core.decision" and it.get("call_id") == first for it in session.entries):
        raise AlreadyDecided(f"Call {first} has been decided already. See /pending, or /continue.")
    if not session.entries:
        raise InvalidInput("This session is new, so nothing waits. Choose the one that paused.")
    if not fitting:
        raise InvalidInput("No call is waiting for that. See /pending, or /continue.")
    if first == every:
        return fitting, rest
    if len(fitting) > 1:
        choices = ", ".join(filter(None, [*(call.id for call in fitting), every]))
        raise InvalidInput(f"Several calls are waiting. Say which: {choices}.")
    return fitting, arguments


def _decided(calls: Sequence[PendingCall]) -> Outcome:
    return Outcome(resume=True, data={"decided": [call.id for call in calls]})
