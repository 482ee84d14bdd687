"""What a session's log says of its mode and its plan."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from qi_core import Context, PendingCall, Session

MODE = "qi_core.mode"
PLAN = "qi_core.plan"
SUBMIT = "exit_plan_mode"
APPROVAL = "I approve the plan. Carry it out."
"""The prompt that approves a plan which is saved, but not submitted."""

NORMAL = {"mode": "normal"}
_PLANNING = {"mode": "plan"}
Ending = Literal["approved", "cancelled"]
_Append = Callable[[str, Any], Awaitable[None]]


def is_planning(session: Session) -> bool:
    """Also true if a plan's ending is stored, but has not taken hold or has another plan after it.

    A crash can come between a reply's reading and its storing, and one step can submit twice.
    """
    state: dict[str, Any] = session.state(MODE) or NORMAL
    if "plan" not in state:
        return bool(state["mode"] == "plan")
    return bool(state["turn"] > session.usage().turns or submitted(session))


async def enter(session: Session, append: _Append) -> None:
    if "plan" in (session.state(MODE) or NORMAL):  # or one that is over could be approved again
        await append(PLAN, None)
    await append(MODE, _PLANNING)


def changed_to(mode: Literal["plan", "normal"]) -> tuple[str, dict[str, str]]:
    """Return the name and the data of the event."""
    return "mode.change", {"from": "normal" if mode == "plan" else "plan", "to": mode}


async def reopen(session: Session, append: _Append) -> None:
    """Withdraw an ending that has not taken hold, before anything else is decided."""
    if is_planning(session) and session.state(MODE) != _PLANNING:
        await append(MODE, _PLANNING)


async def save(session: Session, append: _Append, plan: str) -> None:
    if plan != session.state(PLAN):
        await append(PLAN, plan)


def ended(session: Session, how: Ending, *, next_turn: bool) -> dict[str, Any]:
    """Return the state after a plan, whose ending binds one turn: this, or the one now starting."""
    return {**NORMAL, "plan": how, "turn": session.usage().turns + next_turn}


def ending(session: Session) -> str | None:
    """Return how a plan ended, if that binds the current turn."""
    state = session.state(MODE) or NORMAL
    return state["plan"] if "turn" in state and state["turn"] == session.usage().turns else None


def may_only_look(ctx: Context) -> bool:
    session = ctx.subagents.session  # in a subagent, its parent
    return is_planning(session) or ending(session) == "cancelled"


def submitted(session: Session) -> PendingCall | None:
    return next((call for call in session.pending if call.name == SUBMIT), None)
