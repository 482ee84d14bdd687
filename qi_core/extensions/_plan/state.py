"""Reads and writes the two entry types that hold a session's mode and its plan.

The latest `MODE` entry has one of three shapes:

    {"mode": "plan"}                                    plan mode is on
    {"mode": "normal"}                                  plan mode is off, and no plan was decided
    {"mode": "normal", "plan": "approved", "turn": 3}   the plan was approved, or "cancelled"

A decision applies only to the turn that it names. The latest `PLAN` entry holds the plan's text.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from qi_core import Context, PendingCall, Session

MODE = "qi_core.mode"
PLAN = "qi_core.plan"
SUBMIT_TOOL = "exit_plan_mode"
APPROVAL_PROMPT = "I approve the plan. Carry it out."
"""The prompt that approves a plan which is saved, but not submitted."""

NORMAL = {"mode": "normal"}
_PLANNING = {"mode": "plan"}

Decision = Literal["approved", "cancelled"]
_Append = Callable[[str, Any], Awaitable[None]]


def is_planning(session: Session) -> bool:
    """Return whether the session is in plan mode.

    Storing a decision does not always end the mode. The turn that the decision names may never
    have started, since a crash can come between reading the user's reply and storing that reply.
    Another plan may also be waiting, since one step can submit twice.
    """
    mode: dict[str, Any] = session.state(MODE) or NORMAL
    if "plan" not in mode:
        return bool(mode["mode"] == "plan")
    return bool(mode["turn"] > session.usage().turns or pending_submission(session))


def is_read_only(ctx: Context) -> bool:
    """Return whether changes are forbidden: in plan mode, and in the turn that cancels a plan."""
    session = ctx.subagents.session  # In a subagent, this is the parent's session.
    return is_planning(session) or current_decision(session) == "cancelled"


def pending_submission(session: Session) -> PendingCall | None:
    """Return the first call of `exit_plan_mode` that waits for the user's decision."""
    return next((call for call in session.pending if call.name == SUBMIT_TOOL), None)


def current_decision(session: Session) -> str | None:
    """Return "approved" or "cancelled" if a decision on a plan applies to the current turn."""
    mode = session.state(MODE) or NORMAL
    return mode["plan"] if "turn" in mode and mode["turn"] == session.usage().turns else None


async def start_planning(session: Session, append: _Append) -> None:
    """Turn plan mode on. A plan that was decided is dropped, so it cannot be approved again."""
    if "plan" in (session.state(MODE) or NORMAL):
        await append(PLAN, None)
    await append(MODE, _PLANNING)


async def save_plan(session: Session, append: _Append, plan: str) -> None:
    """Store the plan's text, unless it is unchanged."""
    if plan != session.state(PLAN):
        await append(PLAN, plan)


async def save_decision(
    session: Session, append: _Append, decision: Decision, *, next_turn: bool
) -> None:
    """Store a decision on the plan, for the current turn or for the one that is about to start."""
    turn = session.usage().turns
    if next_turn:
        turn += 1
    await append(MODE, {**NORMAL, "plan": decision, "turn": turn})


async def withdraw_stale_decision(session: Session, append: _Append) -> None:
    """Undo a stored decision that never took effect. Call this before deciding anything else."""
    if is_planning(session) and session.state(MODE) != _PLANNING:
        await append(MODE, _PLANNING)


def mode_change_event(mode: Literal["plan", "normal"]) -> tuple[str, dict[str, str]]:
    """Return the name and the data of the event that reports a change to this mode."""
    return "mode.change", {"from": "normal" if mode == "plan" else "plan", "to": mode}
