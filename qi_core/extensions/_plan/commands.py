"""The slash commands of plan mode."""

from qi_core import Prompt, Session
from qi_core.commands import Command, Invocation, Outcome
from qi_core.errors import InvalidInput
from qi_core.extensions._plan import state
from qi_core.extensions._plan.state import MODE, NORMAL, PLAN
from qi_core.extensions._shared.commands import (
    NEW_SESSION_NOTICE,
    new_session_notices,
    require_session,
)


async def _mode(call: Invocation) -> Outcome:
    if call.arguments not in ("", "plan", "normal", "toggle"):
        raise InvalidInput("Use /mode, /mode plan, /mode normal or /mode toggle.")
    if call.arguments:
        async with (session := require_session(call)).hold() as append:
            await state.reopen(session, append)
            was = state.is_planning(session)
            if was != {"plan": True, "normal": False, "toggle": not was}[call.arguments]:
                await (append(MODE, NORMAL) if was else state.enter(session, append))
                event = state.changed_to("normal" if was else "plan")
                await call.runtime.emit(*event, session=session)
        if not state.is_planning(session):
            await _turn_down(session, "the user left plan mode without approving the plan.")
    if call.session and state.is_planning(call.session):
        return Outcome(text="Plan mode: nothing is changed until you approve a plan.", data="plan")
    return Outcome(text="Normal mode.", data="normal")


async def _show(call: Invocation) -> Outcome:
    if call.arguments:
        raise InvalidInput("/plan only shows the plan. To have one made, use /mode plan, and ask.")
    waiting = call.session and state.submitted(call.session)
    plan = waiting.arguments["plan"] if waiting else call.session and call.session.state(PLAN)
    waits = waiting is not None
    return Outcome(
        text=plan or "There is no plan. /mode plan starts planning.",
        notices=["It waits for /approve-plan, or /revise-plan FEEDBACK."] * waits
        + new_session_notices(call),
        data={"plan": plan, "waiting": waits},
    )


async def _approve(call: Invocation) -> Outcome:
    if call.arguments:
        raise InvalidInput("/approve-plan takes the plan as it is. Else use /revise-plan FEEDBACK.")
    async with (session := require_session(call)).hold() as append:
        _check_has_plan(session)
        await state.reopen(session, append)
        if not (waiting := state.submitted(session)):
            return Outcome(prompt=Prompt(state.APPROVAL))
    await session.decide(waiting.id, allow=True)
    return Outcome(resume=True)


async def _revise(call: Invocation) -> Outcome:
    if not call.arguments:
        raise InvalidInput("Say what to change: /revise-plan FEEDBACK.")
    async with (session := require_session(call)).hold() as append:
        _check_has_plan(session)
        await state.reopen(session, append)
    await _turn_down(session, "the user wants the plan revised. Submit it again when it is.")
    await call.runtime.emit("plan.revise", session=session)
    return Outcome(prompt=Prompt(call.arguments))


def _check_has_plan(session: Session) -> None:
    if state.is_planning(session):
        if session.state(PLAN):
            return
        remedy = "Ask the model to submit one, or leave the mode with /mode normal."
    elif state.ending(session) == "approved":
        remedy = "The last one is approved; if its turn was cut short, use /continue."
    else:
        remedy = "Use /mode plan, and ask for one." if session.entries else NEW_SESSION_NOTICE
    raise InvalidInput(f"No plan is open. {remedy}")


async def _turn_down(session: Session, reason: str) -> None:
    while waiting := state.submitted(session):
        await session.decide(waiting.id, allow=False, reason=reason)


COMMANDS = [
    Command(
        name="mode", description="Show the mode, or set it: plan, normal, toggle", function=_mode
    ),
    Command(name="plan", description="Show the plan", function=_show),
    Command(name="approve-plan", description="Have the plan carried out", function=_approve),
    Command(name="revise-plan", description="Have the plan changed as you say", function=_revise),
]
