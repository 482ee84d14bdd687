"""Whether a call may run, and with which arguments."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs

from qi_core._context import Context
from qi_core._conversation.history import OUTCOME_UNKNOWN
from qi_core._hooks.dispatch import Hooks
from qi_core._hooks.specs import Deny, Stop
from qi_core._messages import Ask, RawCall, ToolCall, ToolResult, parse_arguments
from qi_core._session import entry_format
from qi_core._session.pending import OpenStep
from qi_core._tools import Bound, Tool
from qi_core._util.aio import describe
from qi_core._util.json import Json, as_text
from qi_core.errors import HookError

_LOCAL = {"command", "path"}
"""Arguments that mean something else in another folder."""


class Cleared(NamedTuple):
    """The call may run, with these final arguments."""

    call: ToolCall
    tool: Tool
    bound: Bound
    answer: str | None


class Refused(NamedTuple):
    """The call does not run, and the model is told `result` instead."""

    call: ToolCall
    result: ToolResult
    stop: Stop | None = None


class Held(NamedTuple):
    """The call waits for a decision."""

    asked: Json | None
    """What to store of it, unless that has been done."""


def as_written(raw: RawCall) -> tuple[ToolCall, str | None]:
    """Return the model's call, and what is wrong with its arguments if they cannot be read."""
    try:
        return ToolCall(id=raw.id, name=raw.name, arguments=parse_arguments(raw.arguments)), None
    except ValueError as error:
        return ToolCall(id=raw.id, name=raw.name, arguments={}), str(error)


def refusal(call: ToolCall, text: str, error: str = "denied") -> Refused:
    return Refused(call, ToolResult(text, error=error))


def stopped(call: ToolCall, stop: Stop) -> Refused:
    text = f"Not run, and the turn was stopped: {stop.reason}"
    return Refused(call, ToolResult(text, error="denied"), stop)


def settled(step: OpenStep, call: ToolCall) -> Refused | None:
    """Return the refusal of a call that may have run before, or that someone has denied."""
    if call.id in step.begun:
        return refusal(call, OUTCOME_UNKNOWN, "aborted")
    if step.denies(call.id):
        reason = as_text(step.decisions[call.id].get("reason"))
        return refusal(call, f"Denied: {reason or 'the user did not allow this call.'}")
    return None


class Guards:
    """Judges the calls of one step. It stores nothing, so a call can be judged ahead of time."""

    def __init__(
        self, step: OpenStep, tools: Mapping[str, Tool], hooks: Hooks, ctx: Context
    ) -> None:
        self._step = step
        self._tools = tools
        self._hooks = hooks
        self._ctx = ctx

    async def judge(self, call: ToolCall, problem: str | None) -> Cleared | Refused | Held:
        if refused := settled(self._step, call):
            return refused
        if (asked := self._step.asked.get(call.id)) and self._step.waits(call.id):
            return Held(None)
        if (tool := self._tools.get(call.name)) is None:
            offered = ", ".join(self._tools) or "none"
            return refusal(
                call, f"There is no tool {call.name!r}. Tools: {offered}.", "unknown_tool"
            )
        if problem is not None:
            text = f"The arguments are cut off or not valid JSON: {problem}. Nothing was run."
            return refusal(call, text, "invalid_arguments")
        # What was allowed is what runs, whatever the hooks would make of the call by now.
        for hook in () if asked else self._hooks["qi_tool_arguments"]:
            if isinstance(answer := await hook(call=call, ctx=self._ctx), Deny):
                return refusal(call, f"Denied: {answer.reason}")
            if answer is not None:
                call = attrs.evolve(call, arguments=answer)
        try:
            bound = _as_allowed(tool, asked) if asked else tool._bind(dict(call.arguments))
        except Exception as error:
            text = f"Invalid arguments: {error}. Nothing was run."
            return refusal(call, text, "invalid_arguments")
        return await self._ask_guards(tool, call, bound)

    async def _ask_guards(
        self, tool: Tool, given: ToolCall, bound: Bound
    ) -> Cleared | Refused | Held:
        call = ToolCall(id=given.id, name=given.name, arguments=bound.arguments)
        asks: list[Ask] = []
        if answers := await self._answers(tool, call):
            if stop := next((it for it in answers if isinstance(it, Stop)), None):
                return stopped(call, stop)
            if denial := next((it for it in answers if isinstance(it, Deny)), None):
                return refusal(call, f"Denied: {denial.reason}")
            asks = [it for it in answers if isinstance(it, Ask)]
        if call.id in self._step.asked:
            answer = as_text(self._step.decisions[call.id].get("answer"))
            return Cleared(call, tool, bound, answer or None)
        if not asks:
            return Cleared(call, tool, bound, None)
        reason = " ".join(as_text(ask.reason) for ask in asks if ask.reason)
        question = next((ask.question for ask in asks if ask.question is not None), None)
        try:
            asked = entry_format.asked(
                call.id, bound.arguments, {**given.arguments}, reason, question
            )
        except TypeError as error:
            raise HookError(f"A qi_tool_arguments hook must return JSON: {error}.") from None
        if tool._context_argument and _LOCAL & {*tool.parameters.get("properties", ())}:
            asked["root"] = self._ctx.workspace.root
        return Held(asked)

    async def _answers(self, tool: Tool, call: ToolCall) -> list[Ask | Deny | Stop]:
        answers = []
        guards: Sequence[Callable[..., Awaitable[Any]]] = self._hooks["qi_check_tool"]
        if tool.approval:
            guards = [partial(_own_answer, tool), *guards]
        for guard in guards:
            try:
                answer = await guard(call=call, ctx=self._ctx)
            except HookError as error:
                self._ctx.notify(f"A call to {call.name} was denied. {error}")
                answer = Deny("a guard could not check it")
            if answer:
                answers.append(answer)
        return answers


async def _own_answer(tool: Tool, *, call: ToolCall, ctx: Context) -> Ask | None:
    try:
        answer = tool.approval(call.arguments) if callable(tool.approval) else True
    except Exception as error:
        raise HookError(
            f"Its approval= function failed on the dict of arguments: {describe(error)}"
        ) from error
    if not isinstance(answer, bool | Ask):
        raise HookError("Its approval= function must return True, False or an Ask.")
    return Ask() if answer is True else answer or None


def _as_allowed(tool: Tool, asked: Json) -> Bound:
    """Validate again, from whichever form comes out as what was allowed.

    That is the model's own if a validator changes a value each time it sees one, and the final one
    if a default differs each time.
    """
    final = as_text(asked.get("arguments"))
    has_sets = '"uniqueItems":true' in as_text(dict(tool.parameters))
    for text in filter(None, [as_text(asked.get("given")), final]):
        bound = tool._bind(parse_arguments(text))
        now, then = parse_arguments(as_text(bound.arguments)), parse_arguments(final)
        if now == then or (has_sets and _unordered(now) == _unordered(then)):
            return bound
    raise ValueError("they no longer come out as those that were allowed")


def _unordered(value: Any) -> Any:
    """A set becomes a list in another order in each process."""
    if isinstance(value, dict):
        return {key: _unordered(item) for key, item in value.items()}
    return sorted(map(_unordered, value), key=repr) if isinstance(value, list) else value
