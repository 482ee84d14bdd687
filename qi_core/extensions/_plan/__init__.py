"""The plugin for plan mode, in which the model may only look until a plan is approved."""

import weakref
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

import pydantic
from annotated_types import MaxLen

from qi_core import (
    Ask,
    Context,
    Deny,
    PendingCall,
    Session,
    Stop,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    hookimpl,
    tool,
)
from qi_core.commands import Command
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.extensions._plan import intent as _intent
from qi_core.extensions._plan import state
from qi_core.extensions._plan.commands import COMMANDS
from qi_core.extensions._plan.state import APPROVAL, MODE, PLAN, SUBMIT

WayIn = Literal["auto", "suggest", "off"]
_Plan = Annotated[str, MaxLen(100_000)]

SUGGESTION = "This may be worth planning first: /mode plan."

_APPROVED = "The user approved the plan, and plan mode is over. Carry the plan out now."
_CANCELLED = "The user cancelled the plan. Carry none of it out; just acknowledge that."
_REVISE = "Not approved. Answer the user's message, revise the plan, and submit it again."
_PLANNING = (
    "Plan mode: you can read and search, but change nothing. Study the task, then make a plan: "
    "what will change in which files, the risks, and how you will check it. "
)
_WAITS = 'The plan still waits. Reply "go ahead" or "cancel", or use /revise-plan FEEDBACK.'


class _PlanSettings(Section):
    intent: WayIn = "auto"
    intent_model_timeout_ms: pydantic.NonNegativeInt = 3000


class Settings(Section):
    plan: _PlanSettings = pydantic.Field(default_factory=_PlanSettings)


async def _enter(ctx: Context) -> None:
    await state.enter(ctx.session, ctx.append)
    ctx.emit(*state.changed_to("plan"))


async def _end(ctx: Context, how: state.Ending, *, next_turn: bool) -> None:
    await ctx.append(MODE, state.ended(ctx.session, how, next_turn=next_turn))
    ctx.emit("plan.approve" if how == "approved" else "plan.cancel", text=ctx.session.state(PLAN))
    ctx.emit(*state.changed_to("normal"))


@tool(read_only=True, concurrent=False)
async def enter_plan_mode(ctx: Context) -> str:
    """Stop changing things until the user approves a plan. Only if they want a plan first."""
    await _enter(ctx)
    return "Plan mode is on."


@tool(read_only=True, concurrent=False)
async def plan_write(ctx: Context, content: _Plan) -> str:
    """Save the plan, in Markdown, in place of any earlier one."""
    if not state.is_planning(ctx.session):
        raise ToolError("Plan mode is over, so the plan stays as it was.")
    await ctx.append(PLAN, content.strip())
    return "The plan is saved."


@tool(read_only=True, concurrent=False, approval=lambda _: Ask("The plan needs approval."))
async def exit_plan_mode(ctx: Context, plan: _Plan = "") -> str:
    """Submit the saved plan, or this one, and wait for the user's decision."""
    await state.save(ctx.session, ctx.append, plan)
    await _end(ctx, "approved", next_turn=False)
    return _APPROVED


def first_step(intent: WayIn, session: Session, prompt: str) -> Literal["enter", "suggest"] | None:
    """Return what a prompt has to do with plan mode, before it is run."""
    if intent == "off" or state.is_planning(session):
        return None
    if _intent.asks_for_plan(prompt):
        return "enter" if intent == "auto" else "suggest"
    return "suggest" if _intent.is_large(prompt) else None


class _PlanMode:
    __name__ = "plan_mode"
    redacts_input = False

    def __init__(self, intent: WayIn, judge_timeout: float) -> None:
        self._way_in = intent
        self._judge_timeout = judge_timeout
        self._harmless: weakref.WeakKeyDictionary[Context, set[str]] = weakref.WeakKeyDictionary()

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return [enter_plan_mode, plan_write, exit_plan_mode]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        return COMMANDS

    @hookimpl(specname="qi_input", tryfirst=True)
    async def qi_input_as_given(self, prompt: str, ctx: Context) -> None:
        """An approval is stored only with its own prompt, so that it can bind no other."""
        await state.reopen(session := ctx.session, ctx.append)
        approves = prompt.partition("\n\n")[0] == APPROVAL and state.is_planning(session)
        if approves and session.state(PLAN) and not state.submitted(session):
            await _end(ctx, "approved", next_turn=True)

    @hookimpl(trylast=True)
    async def qi_input(self, prompt: str, ctx: Context) -> None:
        """See whether the prompt, as the other plugins leave it, calls for a plan."""
        if ctx.assignment:
            return
        if (step := first_step(self._way_in, ctx.session, prompt)) == "enter":
            await _enter(ctx)
            ctx.notify("Plan mode is on, as the prompt asks. /mode normal ends it.")
        elif step == "suggest":
            ctx.notify(SUGGESTION)

    @hookimpl(trylast=True)
    def qi_offer_tools(self, tools: Sequence[Tool], ctx: Context) -> list[Tool]:
        self._harmless[ctx] = {it.name for it in tools if it.read_only}
        if state.may_only_look(ctx):
            tools = [it for it in tools if it.read_only]
        planning = state.is_planning(ctx.session)
        idle = (enter_plan_mode.name,) if planning else (plan_write.name, SUBMIT)
        unwanted = (enter_plan_mode.name, plan_write.name, SUBMIT) if ctx.assignment else idle
        return [it for it in tools if it.name not in unwanted]

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Deny | None:
        """Refuse what was offered before the mode changed, or by a plugin after this one."""
        if state.may_only_look(ctx) and call.name not in self._harmless.get(ctx, ()):
            return Deny(f"{call.name} changes things, and no plan is approved.")
        return None

    @hookimpl
    def qi_context(self, tools: Sequence[Tool], ctx: Context) -> dict[str, str]:
        if state.is_planning(ctx.session):
            can_submit = any(it.name == SUBMIT for it in tools)
            how = f"Submit it with {SUBMIT}." if can_submit else "Give it as your answer."
            return {"mode": _PLANNING + how}
        # As a fact, the plan outlasts a summary of the turn that carries it out.
        if state.ending(ctx.session) == "approved":
            return {"mode": f"{_APPROVED}\n\n{ctx.session.state(PLAN)}"}
        return {"mode": ""}

    @hookimpl
    async def qi_tool_arguments(self, call: ToolCall, ctx: Context) -> dict[str, str] | Deny | None:
        """Put the plan in the call, so that whoever decides on it sees what they approve."""
        if call.name != SUBMIT:
            return None
        saved, given = ctx.session.state(PLAN), call.arguments.get("plan")
        if not (plan := (isinstance(given, str) and given.strip()) or saved):
            return Deny("there is no plan. Save one with plan_write first.")
        await state.save(ctx.session, ctx.append, plan)
        ctx.emit("plan.markReady", text=plan)
        return {"plan": plan}

    @hookimpl
    async def qi_reply(
        self, prompt: str, call: PendingCall, ctx: Context
    ) -> ToolResult | Stop | None:
        if call != state.submitted(ctx.session):  # of two plans, `/plan` shows the first
            return None
        verdict: str | None = _intent.read_reply(prompt)
        if verdict is None and self._judge_timeout:
            verdict = await _intent.judge_reply(prompt, ctx, self._judge_timeout)
            if verdict == "approve":  # a model's guess is not the user's word
                return Stop(f"That sounds like a yes, but nothing runs on a guess. {_WAITS}")
        if verdict == "revise":
            ctx.emit("plan.revise")
            return ToolResult(_REVISE)
        if verdict not in ("approve", "cancel"):
            return Stop(f"Nothing was run. {_WAITS}")
        how: state.Ending = "approved" if verdict == "approve" else "cancelled"
        await state.save(ctx.session, ctx.append, call.arguments["plan"])
        await _end(ctx, how, next_turn=True)
        return ToolResult(_APPROVED if verdict == "approve" else _CANCELLED)


def plan_mode(*, intent: WayIn = "auto", judge_timeout: float = 3) -> object:
    """Return the plugin for plan mode, in which the model may only look until a plan is approved.

    It has the tools `enter_plan_mode`, `plan_write` and `exit_plan_mode`, and the commands `/mode`,
    `/plan`, `/approve-plan` and `/revise-plan`. A submitted plan pauses the turn as a call of
    `exit_plan_mode`, and to allow that call is to approve the plan.

    Args:
        intent: What happens when a prompt asks for a plan first: "auto" enters the mode, "suggest"
            gives a notice, and "off" does nothing.
        judge_timeout: The seconds that the model has to read an unclear reply to a plan. With 0,
            it is not asked. Its reading never approves.
    """
    if intent not in get_args(WayIn):
        raise ConfigError(f"{intent!r:.60} is no way into plan mode. Use auto, suggest or off.")
    if judge_timeout < 0:
        raise ConfigError("judge_timeout= takes a number from 0 up.")
    return _PlanMode(intent, judge_timeout)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    given = config.read(Settings).plan
    return [plan_mode(intent=given.intent, judge_timeout=given.intent_model_timeout_ms / 1000)]
