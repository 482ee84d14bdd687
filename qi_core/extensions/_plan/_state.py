"""What a session's log says of its mode and its plan."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from qi_core import PendingCall, Session

MODE = "qi_core.mode"
PLAN = "qi_core.plan"
SUBMIT = "exit_plan_mode"

NORMAL = {"mode": "normal"}
Ending = Literal["approved", "cancelled"]


def is_planning(session: Session) -> bool:
    return bool((session.state(MODE) or NORMAL)["mode"] == "plan")


async def enter(session: Session, append: Callable[[str, Any], Awaitable[None]]) -> None:
    if "plan" in (session.state(MODE) or NORMAL):  # or one that is over could be approved again
        await append(PLAN, None)
    await append(MODE, {"mode": "plan"})


def ended(session: Session, how: Ending, *, next_turn: bool) -> dict[str, Any]:
    """Return the state after a plan, whose ending binds one turn: this, or the next to start."""
    return {**NORMAL, "plan": how, "turn": session.usage().turns + next_turn}


def ending(session: Session) -> str | None:
    """Return how a plan ended, if that binds the current turn."""
    state = session.state(MODE) or NORMAL
    return state["plan"] if "turn" in state and state["turn"] == session.usage().turns else None


def submitted(session: Session) -> PendingCall | None:
    return next((call for call in session.pending if call.name == SUBMIT), None)
