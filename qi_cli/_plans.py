"""All that the command knows of plan mode, which is a plugin and may be left out."""

from qi_core import PendingCall, Runtime, Session

SUBMIT = "exit_plan_mode"
TOOLS = ("enter_plan_mode", SUBMIT)
"""Those that may change the mode."""


async def has_plans(runtime: Runtime) -> bool:
    return any(it.name == "approve-plan" for it in await runtime.commands())


def plan_in(call: PendingCall) -> str | None:
    return call.arguments.get("plan") if call.name == SUBMIT else None


def stored_mode(session: Session) -> object:
    """Read it as docs/format.md says, for when there is no runtime left to ask with `/mode`."""
    state = session.state("qi_core.mode")
    return state.get("mode") if isinstance(state, dict) else "normal"
