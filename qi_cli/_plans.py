"""What `qi` knows about plan mode, which is a plugin and may be disabled."""

from collections.abc import Callable

from qi_core import PendingCall, Runtime, Session
from qi_core.errors import InvalidInput

SUBMIT = "exit_plan_mode"
TOOLS = ("enter_plan_mode", SUBMIT)
"""The tools that may change the mode."""


async def run_mode_command(
    runtime: Runtime,
    session: Session,
    mode: str | None = None,
    *,
    notify: Callable[[str], None] | None = None,
) -> str | None:
    """Switch to `mode`, if one is given, and return the session's mode.

    Returns None if no plugin provides modes. `notify` receives the runtime's new notices, which
    come with any command and are not repeated by the next turn.
    """
    try:
        outcome = await runtime.command(f"/mode {mode or ''}", session=session)
    except InvalidInput:  # There is no such command.
        return None
    if notify:
        for notice in outcome.notices:
            notify(notice)
    # Another plugin's /mode may mean something else.
    return str(outcome.data) if outcome.data in ("plan", "normal") else None


def plan_in(call: PendingCall) -> str | None:
    """Return the plan that a pending call submits, or None for any other call."""
    return call.arguments.get("plan") if call.name == SUBMIT else None
