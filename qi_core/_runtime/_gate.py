"""The one way from a model's call to a tool: prepare, execute, record."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from qi_core import _entries
from qi_core._context import Context
from qi_core._hooks import Deny, Hooks, Stop
from qi_core._json import clean, dumps, loads
from qi_core._messages import RawCall, ToolCall, ToolResult, parse_arguments, shorten
from qi_core._tasks import describe, is_own_cancellation
from qi_core._tools import Bound, Tool
from qi_core.errors import HookError, ToolError
from qi_core.events import Event, ToolEnd, ToolProgress, ToolStart

_MAX_OVERLAP = 16


class _Refused(Exception):
    """A call will not run, and the model is told this instead."""

    def __init__(self, text: str, error: str) -> None:
        self.result = ToolResult(text, error=error)


class Gate:
    """Runs the calls of one reply, with the tools that its request offered."""

    def __init__(
        self, tools: Mapping[str, Tool], hooks: Hooks, ctx: Context, check_abort: Callable[[], None]
    ) -> None:
        self._check_abort = check_abort
        self._tools = tools
        self._hooks = hooks
        self._ctx = ctx
        self._log = ctx.session._log
        self._open: set[str] = set()
        self._stop: Stop | None = None

    async def run(self, calls: Sequence[RawCall]) -> Stop | None:
        """Store a result for each call. Returns a guard's `Stop`, if one ended the turn."""
        for group in self._groups(calls):
            self._check_abort()
            if len(group) == 1:
                await self._pass(group[0])
                continue
            try:
                async with asyncio.TaskGroup() as tasks:
                    for call in group:
                        tasks.create_task(self._pass(call))
            except ExceptionGroup as errors:
                error = errors.exceptions[0]
                raise error from error.__cause__
        return self._stop

    def _groups(self, calls: Sequence[RawCall]) -> Iterator[list[RawCall]]:
        """Keep the order of the calls, and let neighbours that may overlap share a group."""
        group: list[RawCall] = []
        for call in calls:
            tool = self._tools.get(call.name)
            alone = tool is None or not tool.concurrent
            if group and (alone or len(group) == _MAX_OVERLAP):
                yield group
                group = []
            if alone:
                yield [call]
            else:
                group.append(call)
        if group:
            yield group

    async def _pass(self, raw: RawCall) -> None:
        began = time.monotonic()
        try:
            arguments, problem = parse_arguments(raw.arguments), None
        except ValueError as error:
            arguments, problem = {}, str(error)
        call = ToolCall(id=raw.id, name=raw.name, arguments=arguments)
        session_id, tool = self._ctx.session.id, self._tools.get(call.name)
        self._ctx._emit(
            ToolStart(session_id=session_id, call_id=call.id, name=call.name, arguments=arguments)
        )
        try:
            tool, call, bound = await self._prepare(tool, call, problem)
            result = await self._execute(tool, call, bound)
            result = await self._hooks.transform(
                "qi_tool_result", "result", call=call, result=result, ctx=self._ctx
            )
        except _Refused as refusal:
            result = refusal.result
        except asyncio.CancelledError:
            started = call.id in self._open
            text = "outcome unknown: it may have run in part" if started else "before it started"
            result = ToolResult(f"This call was interrupted, {text}.", error="aborted")
            await self._record(tool, call, result, began)
            raise
        except HookError:
            # The hook may be there to take something out of the result, so that is not kept.
            text = "it ran, but its result is withheld" if call.id in self._open else "it never ran"
            result = ToolResult(f"A hook failed on this call: {text}.", error="exception")
            await self._record(tool, call, result, began)
            raise
        await self._record(tool, call, result, began)

    async def _prepare(
        self, tool: Tool | None, call: ToolCall, problem: str | None
    ) -> tuple[Tool, ToolCall, Bound]:
        """Return the call with its final arguments, or raise _Refused."""
        if tool is None:
            offered = ", ".join(self._tools) or "none"
            raise _Refused(f"There is no tool {call.name!r}. Tools: {offered}.", "unknown_tool")
        if problem is not None:
            text = f"The arguments are cut off or not valid JSON: {problem}. Nothing was run."
            raise _Refused(text, "invalid_arguments")
        self._check_not_stopped()
        for hook in self._hooks["qi_tool_arguments"]:
            if (arguments := await hook(call=call, ctx=self._ctx)) is not None:
                call = attrs.evolve(call, arguments=arguments)
        try:
            bound = tool._bind(dict(call.arguments))
        except Exception as error:
            raise _Refused(f"Invalid arguments: {error}. Nothing was run.", "invalid_arguments")  # noqa: B904
        call = ToolCall(id=call.id, name=call.name, arguments=bound.arguments)
        await self._ask_guards(call)
        return tool, call, bound

    async def _ask_guards(self, call: ToolCall) -> None:
        denial = None
        for guard in self._hooks["qi_check_tool"]:
            try:
                answer = await guard(call=call, ctx=self._ctx)
            except HookError as error:
                self._ctx.notify(f"A call to {call.name} was denied. {error}")
                answer = Deny("a guard could not check it")
            if isinstance(answer, Stop):
                self._stop = self._stop or answer
            denial = denial or answer
        self._check_not_stopped()
        if denial:
            raise _Refused(f"Denied: {denial.reason}", "denied")

    def _check_not_stopped(self) -> None:
        if self._stop:
            raise _Refused(f"Not run, and the turn was stopped: {self._stop.reason}", "denied")

    async def _execute(self, tool: Tool, call: ToolCall, bound: Bound) -> ToolResult:
        self._check_abort()
        if not tool.read_only:
            await self._log.append(_entries.tool_started(call.id))
        self._open.add(call.id)
        seconds = self._ctx.limits.tool_seconds if tool.timeout is None else tool.timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                value = await tool._call(
                    bound, lambda: attrs.evolve(self._ctx, call_id=call.id, emit=self._emit)
                )
        except ToolError as error:
            return ToolResult(str(error), error="tool_error")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if is_own_cancellation(error):
                raise
            if deadline.expired():
                text = (
                    f"Timed out after {seconds:g} s. It may have run in part, or still be running."
                )
                return ToolResult(text, error="timeout")
            return ToolResult(describe(error), error="exception")
        return _as_result(value)

    def _emit(self, event: Event) -> None:
        # The thread of a tool that timed out may go on reporting.
        if not isinstance(event, ToolProgress) or event.call_id in self._open:
            self._ctx._emit(event)

    async def _record(
        self, tool: Tool | None, call: ToolCall, result: ToolResult, began: float
    ) -> None:
        self._open.discard(call.id)
        limit = (tool and tool.max_result_chars) or self._ctx.limits.result_chars
        result = ToolResult(
            clean(shorten(result.text, limit)),
            error=result.error,
            details=_as_details(result.details),
            exit_code=result.exit_code,
        )
        duration = round((time.monotonic() - began) * 1000)
        try:
            await self._log.append(_entries.tool_result(call, result, duration))
        finally:
            self._ctx._emit(
                ToolEnd(
                    session_id=self._ctx.session.id,
                    call_id=call.id,
                    name=call.name,
                    result=result,
                    duration_ms=duration,
                )
            )


def _as_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str):
        return ToolResult(value or "")
    try:
        return ToolResult(_to_json(value).decode())
    except ValueError as error:
        return ToolResult(
            f"The tool ran, but what it returned is not JSON: {error}", error="exception"
        )


def _as_details(details: Any) -> Any:
    try:
        return None if details is None else loads(_to_json(details))
    except ValueError as error:
        return {"_not_json": str(error)}


def _to_json(value: Any) -> bytes:
    """Serialise JSON, and what has an evident JSON form: models, dataclasses, dates, sets."""
    import pydantic_core

    try:
        return dumps(value)
    except (TypeError, RecursionError):
        return pydantic_core.to_json(value)
