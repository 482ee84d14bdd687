"""The slash commands of plan mode: `/mode`, `/plan`, `/approve-plan` and `/revise-plan`."""

from collections.abc import Callable

from qi_core import PendingCall, Prompt, Session
from qi_core._util.text_and_json import as_text
from qi_core.commands import (
    Choice,
    Command,
    CommandUI,
    Invocation,
    Outcome,
    PluginStatus,
    Question,
)
from qi_core.errors import InvalidInput
from qi_core.extensions._plan import state
from qi_core.extensions._plan.state import MODE, NORMAL, PLAN
from qi_core.extensions._shared.commands import (
    NEW_SESSION_NOTICE,
    new_session_notices,
    require_session,
)

SUGGESTION_NOTICE = "This may be worth planning first: /mode plan."

_MODE_WORDS = ("plan", "normal", "toggle")
_SUGGESTION = Question(
    title="This looks like a large change. Plan it first?",
    choices=[
        Choice(label="Plan first", command="/mode plan", detail="nothing changes until you approve")
    ],
)
_PLAN_CHOICES = (
    Choice(label="Approve, and carry it out", command="/approve-plan"),
    Choice(label="Have it revised", command="/revise-plan", asks="What should change?"),
    Choice(label="Drop it, and leave plan mode", command="/mode normal"),
)


async def _mode_command(call: Invocation) -> Outcome:
    if call.arguments not in ("", *_MODE_WORDS):
        raise InvalidInput("Use /mode, /mode plan, /mode normal or /mode toggle.")
    if call.arguments:
        await _set_mode(call)
    if call.session and state.is_planning(call.session):
        return Outcome(text="Plan mode: nothing is changed until you approve a plan.", data="plan")
    return Outcome(text="Normal mode.", data="normal")


async def _set_mode(call: Invocation) -> None:
    """Switch to the mode that the arguments name. Leaving plan mode denies any waiting plan."""
    session = require_session(call)
    async with session.hold() as append:
        await state.withdraw_stale_decision(session, append)
        was_planning = state.is_planning(session)
        if was_planning and call.arguments in ("normal", "toggle"):
            await append(MODE, NORMAL)
            await call.runtime.emit(*state.mode_change_event("normal"), session=session)
        elif not was_planning and call.arguments in ("plan", "toggle"):
            await state.start_planning(session, append)
            await call.runtime.emit(*state.mode_change_event("plan"), session=session)
    if not state.is_planning(session):
        await _deny_submissions(session, "the user left plan mode without approving the plan.")


async def _plan_command(call: Invocation) -> Outcome:
    if call.arguments:
        raise InvalidInput("/plan only shows the plan. To have one made, use /mode plan, and ask.")
    plan = submission = None
    if call.session:
        submission = state.pending_submission(call.session)
        plan = submission.arguments["plan"] if submission else call.session.state(PLAN)
    notices = ["It waits for /approve-plan, or /revise-plan FEEDBACK."] if submission else []
    return Outcome(
        text=plan or "There is no plan. /mode plan starts planning.",
        notices=notices + new_session_notices(call),
        data={"plan": plan, "waiting": submission is not None},
    )


async def _approve_command(call: Invocation) -> Outcome:
    if call.arguments:
        raise InvalidInput(
            "/approve-plan takes the plan as it is. To change it, use /revise-plan FEEDBACK."
        )
    session = require_session(call)
    async with session.hold() as append:
        _require_open_plan(session)
        await state.withdraw_stale_decision(session, append)
        submission = state.pending_submission(session)
    if submission is None:  # The plan is only saved, so there is no call to allow.
        return Outcome(prompt=Prompt(state.APPROVAL_PROMPT))
    await session.decide(submission.id, allow=True)
    return Outcome(resume=True)


async def _revise_command(call: Invocation) -> Outcome:
    if not call.arguments:
        raise InvalidInput("Say what to change: /revise-plan FEEDBACK.")
    session = require_session(call)
    async with session.hold() as append:
        _require_open_plan(session)
        await state.withdraw_stale_decision(session, append)
    await _deny_submissions(session, "the user wants the plan revised. Submit it again when it is.")
    await call.runtime.emit("plan.revise", session=session)
    return Outcome(prompt=Prompt(call.arguments))


def _require_open_plan(session: Session) -> None:
    """Raise `InvalidInput` unless the session is in plan mode and has a plan."""
    if state.is_planning(session):
        if session.state(PLAN):
            return
        remedy = "Ask the model to submit one, or leave the mode with /mode normal."
    elif state.current_decision(session) == "approved":
        remedy = "The last one is approved; if its turn was cut short, use /continue."
    else:
        remedy = "Use /mode plan, and ask for one." if session.entries else NEW_SESSION_NOTICE
    raise InvalidInput(f"No plan is open. {remedy}")


async def _deny_submissions(session: Session, reason: str) -> None:
    """Deny every waiting call of `exit_plan_mode`. The model reads the reason."""
    while submission := state.pending_submission(session):
        await session.decide(submission.id, allow=False, reason=reason)


def _mode_status(session: Session) -> PluginStatus:
    # Outside plan mode this names no mode, so that another plugin's mode can be shown.
    return PluginStatus(mode="plan" if state.is_planning(session) else "")


def _review_plan(call: PendingCall) -> Question | None:
    """Return the dialog for a call that submits a plan."""
    if call.name != state.SUBMIT_TOOL:
        return None
    plan = as_text(call.arguments.get("plan"))
    return Question(title="The plan", text=plan, choices=_PLAN_CHOICES, takes_reply=True)


def plan_commands(should_suggest: Callable[[Session, str], bool]) -> list[Command]:
    """Return the commands. `should_suggest` says whether to offer plan mode for a prompt."""

    def suggest(session: Session, prompt: str) -> Question | None:
        return _SUGGESTION if should_suggest(session, prompt) else None

    return [
        Command(
            name="mode",
            description="Show the mode, or set it: plan, normal, toggle",
            function=_mode_command,
            is_setting=True,
            completions=_MODE_WORDS,
            ui=CommandUI(status=_mode_status, suggest=suggest, replaces_notice=SUGGESTION_NOTICE),
        ),
        Command(name="plan", description="Show the plan", function=_plan_command),
        Command(
            name="approve-plan",
            description="Have the plan carried out",
            function=_approve_command,
            ui=CommandUI(review=_review_plan),
        ),
        Command(
            name="revise-plan",
            description="Have the plan changed as you say",
            function=_revise_command,
        ),
    ]
