"""The plugin for plan mode, in which the model can change nothing until a plan is approved.

The model submits a plan by calling `exit_plan_mode`. That call needs approval, so the turn pauses.
The user then allows the call, runs one of the `commands`, or replies in words that `intent`
classifies. `state` keeps the mode and the plan in the session.
"""

import weakref
from collections.abc import Sequence, Set
from typing import Annotated, Literal, NamedTuple, cast, get_args

import attrs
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
    Workspace,
    hookimpl,
    tool,
)
from qi_core.commands import Command
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.extensions._coding.shell import is_posix_shell_tool
from qi_core.extensions._plan import state
from qi_core.extensions._plan.commands import SUGGESTION_NOTICE, plan_commands
from qi_core.extensions._plan.intent import (
    asks_for_plan,
    classify_reply,
    is_large_change,
    judge_reply,
)
from qi_core.extensions._plan.state import APPROVAL_PROMPT, PLAN, SUBMIT_TOOL
from qi_core.extensions._shared.read_only import (
    ALLOWED_COMMANDS,
    ReadOnlyWorkspace,
    why_not_read_only,
)
from qi_core.types import Withheld

TOOL_NAMES = ("enter_plan_mode", "plan_write", "exit_plan_mode")

PlanIntent = Literal["auto", "suggest", "off"]
"""What happens when a prompt asks for a plan: enter plan mode, suggest it, or do nothing."""

_PlanText = Annotated[str, MaxLen(100_000)]

_APPROVED = "The user approved the plan, and plan mode is over. Carry the plan out now."
_CANCELLED = "The user cancelled the plan. Carry none of it out; just acknowledge that."
_REVISE = "Not approved. Answer the user's message, revise the plan, and submit it again."
_PLAN_MODE_RULES = (
    "Plan mode: you can read and search, but change nothing. Study the task, then make a plan: "
    "what will change in which files, the risks, and how you will check it. "
)
_SHELL_RULE = "The shell runs only read-only commands, such as git log, and no tests. "
_STILL_WAITING = 'The plan still waits. Reply "go ahead" or "cancel", or use /revise-plan FEEDBACK.'


class _PlanSettings(Section):
    """The settings under `plan`."""

    intent: PlanIntent = "auto"
    intent_model_timeout_ms: pydantic.NonNegativeInt = 3000


class Settings(Section):
    """The settings that this plugin reads."""

    plan: _PlanSettings = pydantic.Field(default_factory=_PlanSettings)


class _UsableTools(NamedTuple):
    """The names of the tools of a request that can be used while changes are forbidden."""

    read_only: Set[str] = frozenset()
    shells: Set[str] = frozenset()
    """Our own `bash` tool, whose commands are judged one by one."""
    is_restricted: bool = False
    """Whether changes were forbidden at the request. Then they stay so for its calls."""


def _why_no_changes(ctx: Context) -> str:
    if state.is_planning(ctx.subagents.session):
        return "plan mode is on, and no plan is approved"
    if state.is_read_only(ctx):
        return "the user has just cancelled the plan of plan mode"
    return "plan mode was still on when you made this call"


def _why_withheld(name: str, ctx: Context) -> str:
    return f"{name} changes things, but {_why_no_changes(ctx)}."


async def _start_planning(ctx: Context) -> None:
    """Turn plan mode on, and emit the event for that."""
    await state.start_planning(ctx.session, ctx.append)
    ctx.emit(*state.mode_change_event("plan"))


async def _finish_planning(ctx: Context, decision: state.Decision, *, next_turn: bool) -> None:
    """Store the decision that ends plan mode, and emit the events for that."""
    await state.save_decision(ctx.session, ctx.append, decision, next_turn=next_turn)
    event = "plan.approve" if decision == "approved" else "plan.cancel"
    ctx.emit(event, text=ctx.session.state(PLAN))
    ctx.emit(*state.mode_change_event("normal"))


@tool(read_only=True, concurrent=False)
async def enter_plan_mode(ctx: Context) -> str:
    """Stop changing things until the user approves a plan. Only if they want a plan first."""
    await _start_planning(ctx)
    return "Plan mode is on."


@tool(read_only=True, concurrent=False)
async def plan_write(ctx: Context, content: _PlanText) -> str:
    """Save the plan, in Markdown, in place of any earlier one."""
    if not state.is_planning(ctx.session):
        raise ToolError("Plan mode is over, so the plan stays as it was.")
    await ctx.append(PLAN, content.strip())
    return "The plan is saved."


@tool(read_only=True, concurrent=False, approval=lambda _: Ask("The plan needs approval."))
async def exit_plan_mode(ctx: Context, plan: _PlanText = "") -> str:
    """Submit the saved plan, or this one, and wait for the user's decision."""
    # This runs only after the user has allowed the call.
    await state.save_plan(ctx.session, ctx.append, plan)
    await _finish_planning(ctx, "approved", next_turn=False)
    return _APPROVED


def _action_for_prompt(
    intent: PlanIntent, session: Session, prompt: str
) -> Literal["enter", "suggest"] | None:
    """Return whether to enter plan mode before a prompt runs, to suggest it, or to do neither."""
    if intent == "off" or state.is_planning(session):
        return None
    if asks_for_plan(prompt):
        return "enter" if intent == "auto" else "suggest"
    return "suggest" if is_large_change(prompt) else None


class _PlanModePlugin:
    """Withholds the tools that change things while planning, and handles replies to a plan."""

    __name__ = "plan_mode"
    redacts_input = False

    def __init__(self, intent: PlanIntent, judge_timeout: float) -> None:
        self._intent = intent
        self._judge_timeout = judge_timeout
        self._usable_tools = weakref.WeakKeyDictionary[Context, _UsableTools]()
        """For each running turn, those among the tools that it was last offered."""
        self._read_only_shells = weakref.WeakKeyDictionary[Tool, Tool]()

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return [enter_plan_mode, plan_write, exit_plan_mode]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        return plan_commands(self._should_suggest)

    def _should_suggest(self, session: Session, prompt: str) -> bool:
        return _action_for_prompt(self._intent, session, prompt) == "suggest"

    @hookimpl(specname="qi_input", tryfirst=True)
    async def qi_input_as_given(self, prompt: str, ctx: Context) -> None:
        """Approve a saved plan if this is the prompt that `/approve-plan` sends.

        The approval is stored here and not by the command, so it cannot apply to another prompt.
        """
        session = ctx.session
        await state.withdraw_stale_decision(session, ctx.append)
        approves = prompt.partition("\n\n")[0] == APPROVAL_PROMPT and state.is_planning(session)
        if approves and session.state(PLAN) and not state.pending_submission(session):
            await _finish_planning(ctx, "approved", next_turn=True)

    @hookimpl(trylast=True)
    async def qi_input(self, prompt: str, ctx: Context) -> None:
        """Enter or suggest plan mode if the prompt, as other plugins leave it, calls for a plan."""
        if ctx.assignment:
            return
        action = _action_for_prompt(self._intent, ctx.session, prompt)
        if action == "enter":
            await _start_planning(ctx)
            ctx.notify("Plan mode is on, as the prompt asks. /mode normal ends it.")
        elif action == "suggest":
            ctx.notify(SUGGESTION_NOTICE)

    @hookimpl(trylast=True)
    def qi_offer_tools(self, tools: Sequence[Tool], ctx: Context) -> list[Tool | Withheld]:
        self._usable_tools[ctx] = usable = _UsableTools(
            read_only={tool.name for tool in tools if tool.read_only},
            shells={tool.name for tool in tools if is_posix_shell_tool(tool)},
            is_restricted=state.is_read_only(ctx),
        )
        reasons: dict[str, str] = {}
        if ctx.assignment:  # A subagent has no user to approve a plan.
            tools = [tool for tool in tools if tool.name not in TOOL_NAMES]
        elif state.is_planning(ctx.session):
            reasons = {enter_plan_mode.name: "plan mode is already on."}
        else:
            reasons = dict.fromkeys((plan_write.name, SUBMIT_TOOL), "plan mode is off.")
        if usable.is_restricted:
            tools = [
                self._as_read_only(tool) if tool.name in usable.shells else tool for tool in tools
            ]
            changing = {tool.name for tool in tools} - usable.read_only - usable.shells
            reasons |= {name: _why_withheld(name, ctx) for name in changing}
        return [
            Withheld(tool.name, reasons[tool.name]) if tool.name in reasons else tool
            for tool in tools
        ]

    def _as_read_only(self, shell: Tool) -> Tool:
        """Mark the shell as read-only, so that a subagent that starts now stays read-only."""
        if shell not in self._read_only_shells:
            self._read_only_shells[shell] = attrs.evolve(shell, read_only=True)
        return self._read_only_shells[shell]

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Deny | None:
        """Deny a command or a tool that may change things while planning.

        Such a tool may have been offered before the mode changed, or by a later plugin.
        """
        usable = self._usable_tools.get(ctx, _UsableTools())
        if not (usable.is_restricted or state.is_read_only(ctx)):
            return None
        if call.name not in usable.shells:
            return None if call.name in usable.read_only else Deny(_why_withheld(call.name, ctx))
        if part := why_not_read_only(call.arguments):
            return Deny(
                f"{_why_no_changes(ctx)}, so only commands that are known to be read-only can "
                f"run. That rules out {part}. You can use {ALLOWED_COMMANDS}"
            )
        return None

    @hookimpl(trylast=True)
    def qi_workspace(self, workspace: Workspace, call: ToolCall, ctx: Context) -> Workspace | None:
        """Run an allowed command so that no configuration can make it write or run something."""
        usable = self._usable_tools.get(ctx, _UsableTools())
        if call.name in usable.shells and (usable.is_restricted or state.is_read_only(ctx)):
            return cast(Workspace, ReadOnlyWorkspace(workspace))
        return None

    @hookimpl
    def qi_context(self, tools: Sequence[Tool], ctx: Context) -> dict[str, str]:
        if state.is_planning(ctx.session):
            can_submit = any(tool.name == SUBMIT_TOOL for tool in tools)
            how = f"Submit it with {SUBMIT_TOOL}." if can_submit else "Give it as your answer."
            shell_rule = _SHELL_RULE if any(map(is_posix_shell_tool, tools)) else ""
            return {"mode": _PLAN_MODE_RULES + shell_rule + how}
        # As a fact, the plan survives a compaction during the turn that carries it out.
        if state.current_decision(ctx.session) == "approved":
            return {"mode": f"{_APPROVED}\n\n{ctx.session.state(PLAN)}"}
        return {"mode": ""}

    @hookimpl
    async def qi_tool_arguments(self, call: ToolCall, ctx: Context) -> dict[str, str] | Deny | None:
        """Put the plan in the submitting call, so that whoever decides sees what they approve."""
        if call.name != SUBMIT_TOOL:
            return None
        argument = call.arguments.get("plan")
        if isinstance(argument, str) and argument.strip():
            plan = argument.strip()
        else:
            plan = ctx.session.state(PLAN)
        if not plan:
            return Deny("there is no plan. Save one with plan_write first.")
        await state.save_plan(ctx.session, ctx.append, plan)
        ctx.emit("plan.markReady", text=plan)
        return {"plan": plan}

    @hookimpl
    async def qi_reply(
        self, prompt: str, call: PendingCall, ctx: Context
    ) -> ToolResult | Stop | None:
        """Treat a prompt that arrives while a plan is waiting as the user's reply to that plan."""
        if call != state.pending_submission(ctx.session):  # Of two plans, `/plan` shows the first.
            return None
        verdict: str | None = classify_reply(prompt)
        if verdict is None and self._judge_timeout:
            verdict = await judge_reply(prompt, ctx, self._judge_timeout)
            if verdict == "approve":  # Only the user can approve, never a model's guess.
                return Stop(
                    f"That sounds like a yes, but nothing runs on a guess. {_STILL_WAITING}"
                )
        if verdict == "revise":
            ctx.emit("plan.revise")
            return ToolResult(_REVISE)
        if verdict not in ("approve", "cancel"):
            return Stop(f"Nothing was run. {_STILL_WAITING}")
        decision: state.Decision = "approved" if verdict == "approve" else "cancelled"
        await state.save_plan(ctx.session, ctx.append, call.arguments["plan"])
        await _finish_planning(ctx, decision, next_turn=True)
        return ToolResult(_APPROVED if verdict == "approve" else _CANCELLED)


def plan_mode(*, intent: PlanIntent = "auto", judge_timeout: float = 3) -> object:
    """Return the plugin for plan mode, in which the model can only read until a plan is approved.

    The plugin has the tools `enter_plan_mode`, `plan_write` and `exit_plan_mode`, and the commands
    `/mode`, `/plan`, `/approve-plan` and `/revise-plan`. The model submits a plan by calling
    `exit_plan_mode`, which pauses the turn. Allowing that call approves the plan.

    Args:
        intent: What happens when a prompt asks for a plan first: "auto" enters the mode, "suggest"
            gives a notice, and "off" does nothing.
        judge_timeout: How many seconds the model has to interpret an unclear reply to a plan.
            With 0, the model is not asked. Its interpretation can never approve a plan.
    """
    if intent not in get_args(PlanIntent):
        raise ConfigError(f"{intent!r:.60} is not a plan intent. Use auto, suggest or off.")
    if judge_timeout < 0:
        raise ConfigError("judge_timeout= takes a number from 0 up.")
    return _PlanModePlugin(intent, judge_timeout)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings).plan
    judge_timeout = settings.intent_model_timeout_ms / 1000
    return [plan_mode(intent=settings.intent, judge_timeout=judge_timeout)]


def mode_of(session: Session) -> Literal["plan", "normal"]:
    """Return a session's mode, as `/mode` does, for a hook or a host with no runtime to ask."""
    return "plan" if state.is_planning(session) else "normal"
