"""The one way from a model's call to a tool: judge, execute, record."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import attrs

from qi_core._hooks.specs import Stop
from qi_core._messages import RawCall, ToolCall, ToolResult, omission, parse_arguments, shorten
from qi_core._runtime.budget import Meter
from qi_core._runtime.guards import (
    Cleared,
    Guards,
    Held,
    Refused,
    as_written,
    refusal,
    settled,
    stopped,
)
from qi_core._runtime.request import Window
from qi_core._runtime.subagents.supervisor import Family
from qi_core._session import entry_format
from qi_core._session.pending import OpenStep
from qi_core._session.session import HOST, SOURCE
from qi_core._tools import Tool
from qi_core._util.aio import describe, is_own_cancellation, uninterrupted
from qi_core._util.images import MOST_IMAGES, Image, prepare
from qi_core._util.json import MAX_DEPTH, Json, clean, dumps, is_too_deep, loads
from qi_core.agents import Assignment
from qi_core.errors import ConfigError, HookError, InvalidInput, ToolError
from qi_core.events import Event, ToolEnd, ToolProgress, ToolStart
from qi_core.masking import Masker

_MAX_OVERLAP = 16
_LONG_CHARS = 100_000
"""Masking more than this would hold up the event loop."""


class _Progress:
    """The latest of what a running tool has reported, for a call that gives no result."""

    def __init__(self, limit: int) -> None:
        self._room = limit // 2
        self._pieces: deque[str] = deque()
        self._chars = self._dropped = 0

    def add(self, text: str) -> None:
        if not text:
            return
        self._pieces.append(text)
        self._chars += len(text)
        # Only whole pieces go, so that no cut is made before the text has been masked.
        while self._chars - len(self._pieces[0]) > self._room:
            self._chars -= (size := len(self._pieces.popleft()))
            self._dropped += size

    def note(self) -> str:
        if not (text := "".join(self._pieces)).strip():
            return ""
        gap = omission(self._dropped, "characters") if self._dropped else "\n"
        return f" Its output so far:{gap}{text}"


class Gate:
    """Takes the open calls of one step, in order, as far as they can go."""

    def __init__(
        self,
        step: OpenStep,
        window: Window,
        check_abort: Callable[[], None],
        meter: Meter,
        family: Family,
    ) -> None:
        tools, hooks, ctx = window.tools, window.agent.hooks, window.ctx
        self.stop = None if step.stop is None else Stop(step.stop)
        """A guard's, if one has ended the turn. Every call then has its result."""
        self.held: list[RawCall] = []
        """The calls at which the step came to a halt, since they wait for a decision."""
        self.asked: list[Json] = []
        """Those, and later ones, that have to be stored as waiting."""
        self.delegated = {**step.delegated}
        """The subagent of each call that has one."""
        self._step = step
        self._family = family
        self._guards = Guards(step, tools, hooks, ctx)
        self._check_abort = check_abort
        self._meter = meter
        self._tools = tools
        self._hooks = hooks
        self._ctx = ctx
        self._log = ctx.session._log
        self._recall = window.recall
        self._open: dict[str, _Progress] = {}
        """The calls that have started and have no result yet, with what each has reported."""
        self._met_keys: set[str] = set()
        """The calls for which something was masked. In any other result, a mark is plain text."""
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Store a result for each call, up to the first that waits."""
        groups = self._groups(self._step.calls)
        for group in groups:
            self._check_abort()
            await (self._pass(group[0]) if len(group) == 1 else self._overlap(group))
            while self.stop and self.held:
                self.asked.clear()
                await self._pass(self.held.pop(0))
            if self.held:
                if self.asked or self.delegated:
                    await self._look_ahead(call for later in groups for call in later)
                return

    async def dismiss(self, why: str, answered: Mapping[str, ToolResult]) -> None:
        """Close the step without running any call, and deny those that wait for an answer."""
        waiting = (it.id for it in self._step.pending() if it.id not in answered)
        if drafts := [entry_format.decision(id, self._log.id, False, why) for id in waiting]:
            await self._log.append(*drafts)
        for raw in self._step.calls:
            call, _ = as_written(raw)
            refused = settled(self._step, call) or refusal(call, f"Denied: {why}")
            self._announce(call)
            result = await self._abandon(call) or answered.get(call.id, refused.result)
            await self._record(call, result, time.monotonic())

    def _groups(self, calls: Sequence[RawCall]) -> Iterator[list[RawCall]]:
        """Keep the order of the calls, and let neighbours that may overlap share a group."""
        group: list[RawCall] = []
        for call in calls:
            alone = not _may_overlap(self._tools.get(call.name), call)
            if group and (alone or len(group) == _MAX_OVERLAP):
                yield group
                group = []
            if alone:
                yield [call]
            else:
                group.append(call)
        if group:
            yield group

    async def _overlap(self, group: Sequence[RawCall]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                self._tasks = [tasks.create_task(self._pass(call)) for call in group]
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            raise error from error.__cause__

    async def _look_ahead(self, calls: Iterable[RawCall]) -> None:
        """Find the later calls that will wait too, so that all can be decided in one pause."""
        for raw in calls:
            if raw.id in self._step.asked or raw.id in self.delegated:
                continue
            if raw.name not in self._tools:  # now, since a resume may offer more
                await self._pass(raw)
            elif isinstance(verdict := await self._guards.judge(*as_written(raw)), Held):
                self.asked += filter(None, [verdict.asked])

    async def _pass(self, raw: RawCall) -> None:
        began, announced, images = time.monotonic(), False, list[Image]()
        call, problem = as_written(raw)
        try:
            if call.id in self.delegated:
                announced = ran = True
                self._announce(call)
                result = await self._attend(call)
            else:
                verdict = await self._judge(call, problem)
                if isinstance(verdict, Held):
                    self.held.append(raw)
                    self.asked += filter(None, [verdict.asked])
                    return
                call, announced = verdict.call, True
                self._announce(call)
                ran = isinstance(verdict, Cleared)
                result = (
                    await self._execute(verdict) if isinstance(verdict, Cleared) else verdict.result
                )
            if result is None:
                self.held.append(raw)
                return
            result = await self._through_hooks(call, result) if ran else result
            if result.images:
                result, images = await asyncio.to_thread(_checked, result)
        except (asyncio.CancelledError, HookError) as error:
            # A call that was allowed and has not begun stays open, for a later resume.
            if announced or call.id not in self._step.asked:
                if not announced:
                    self._announce(call)
                await uninterrupted(self._cut(call, error, began))
            raise
        await self._record(call, result, began, images)

    async def _cut(self, call: ToolCall, error: BaseException, began: float) -> None:
        ended = (it for it in self._tasks if it.done() and not it.cancelled())
        if call.id in self.delegated and (self._log.failure or any(it.exception() for it in ended)):
            return await self._family.interrupt(self.delegated[call.id])  # for another's failure
        report = None if isinstance(error, HookError) else await self._abandon(call)
        started = call.id in self._open or call.id in self.delegated
        result, progress = _cut_short(error, started), self._open.get(call.id)
        if progress and not isinstance(error, HookError) and (note := progress.note()):
            with suppress(HookError):  # the hook may be there to redact, so the note stays out
                noted = attrs.evolve(result, text=result.text + note)
                result = await self._through_hooks(call, noted)
        return await self._record(call, report or result, began)

    async def _attend(self, call: ToolCall) -> ToolResult | None:
        """Return the report of the call's subagent, or None while that waits for a decision."""
        return await self._family.attend(self.delegated[call.id], "stopped" if self.stop else None)

    async def _abandon(self, call: ToolCall) -> ToolResult | None:
        """Stop the call's subagent, if it has one, and return its report."""
        id = self.delegated.get(call.id)
        if not (report := await self._family.attend(id, "stopped") if id else None):
            return None
        try:
            return await self._through_hooks(call, report)
        except HookError as error:
            return _cut_short(error, started=True)

    async def _through_hooks(self, call: ToolCall, result: ToolResult) -> ToolResult:
        """Mask a result before the hooks can cut it or pass it on, and then what they add."""
        text = await self._mask_off_loop(call, result.text)
        changed: ToolResult = await self._hooks.transform(
            "qi_tool_result",
            "result",
            call=call,
            result=_with_text(result, text),
            ctx=self._ctx,
        )
        if changed.text != text:
            text = await self._mask_off_loop(call, changed.text)
        if call.id in self._met_keys and Masker.MARK in text and Masker.NOTE not in text:
            text = f"{text}\n{Masker.NOTE}"
        return _with_text(changed, text)

    def _mask(self, call: ToolCall, text: str) -> str:
        if (masked := self._ctx.mask(text)) != text:
            self._met_keys.add(call.id)
        return masked

    async def _mask_off_loop(self, call: ToolCall, text: str) -> str:
        if len(text) > _LONG_CHARS:
            return await asyncio.to_thread(self._mask, call, text)
        return self._mask(call, text)

    async def _delegate(self, call: ToolCall, assignment: Assignment) -> ToolResult | None:
        async def assign() -> None:
            self.delegated[call.id] = (await self._family.assign(assignment, call.id)).id

        try:
            await uninterrupted(assign())
        except (ConfigError, InvalidInput) as error:
            return ToolResult(str(error), error="tool_error")
        return await self._attend(call)

    async def _judge(self, call: ToolCall, problem: str | None) -> Cleared | Refused | Held:
        if self.stop:
            return settled(self._step, call) or stopped(call, self.stop)
        verdict = await self._guards.judge(call, problem)
        if isinstance(verdict, Refused):
            self.stop = self.stop or verdict.stop
        elif self.stop:  # from a call beside this one
            return stopped(call, self.stop)
        return verdict

    def _announce(self, call: ToolCall) -> None:
        step = self._step
        self._ctx._emit(
            ToolStart(
                session_id=self._log.id,
                call_id=call.id,
                name=call.name,
                arguments=call.arguments,
                approved=not step.denies(call.id) if call.id in step.decisions else None,
            )
        )

    async def _execute(self, cleared: Cleared) -> ToolResult | None:
        call, tool, bound, answer = cleared
        workspace = await self._hooks.transform(
            "qi_workspace", "workspace", workspace=self._ctx.workspace, call=call, ctx=self._ctx
        )
        self._check_abort()
        # A call that only reads may safely run twice, unless someone had to allow it.
        await self._log.start_call(
            call.id,
            record=self._step.paused or not tool.read_only,
            durable=call.id in self._step.asked or not tool.read_only,
        )
        self._open[call.id] = progress = _Progress(self._limit(call))
        seconds = self._ctx.limits.tool_timeout if tool.timeout is None else tool.timeout
        source = SOURCE.set(self._hooks.tool_sources.get(tool.name, HOST))
        try:
            async with asyncio.timeout(seconds) as deadline:
                value = await tool._call(
                    bound,
                    lambda: attrs.evolve(
                        self._ctx,
                        workspace=workspace,
                        call_id=call.id,
                        answer=answer,
                        emit=self._emit,
                        mask=partial(self._mask, call),
                    ),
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
                return ToolResult(text + progress.note(), error="timeout")
            return ToolResult(describe(error), error="exception")
        finally:
            SOURCE.reset(source)
        if isinstance(value, Assignment):
            return await self._delegate(call, value)
        return _as_result(value)

    def _emit(self, event: Event) -> None:
        # The thread of a tool that timed out may go on reporting.
        if isinstance(event, ToolProgress):
            if event.call_id not in self._open:
                return
            self._open[event.call_id].add(event.text)
        self._ctx._emit(event)

    def _limit(self, call: ToolCall) -> int:
        tool = self._tools.get(call.name)
        return (tool and tool.max_result_chars) or self._ctx.limits.result_chars

    def _shown(self, call: ToolCall, text: str, entry_id: str) -> str:
        """Return as much of a result as the model gets at once, and how it can read the rest."""
        limit = self._limit(call)
        if len(text) <= limit:
            return text
        way_on = f'\n[{self._recall}(id="{entry_id}") pages through all of it]'
        if not self._recall or limit < 4 * len(way_on):
            way_on = ""
        return shorten(text, limit - len(way_on)) + way_on

    async def _record(
        self, call: ToolCall, result: ToolResult, began: float, images: Sequence[Image] = ()
    ) -> None:
        self._open.pop(call.id, None)
        subagent, whole, id = self.delegated.get(call.id), result.text, entry_format.new_id()
        most = max(self._ctx.limits.stored_result_chars, self._limit(call))
        whole = shorten(whole, most)
        text = self._family.preview(whole, id) if subagent else self._shown(call, whole, id)
        result = ToolResult(
            clean(text),
            error=result.error,
            details=_as_details(result.details),
            exit_code=result.exit_code,
            images=tuple(image.data for image in images),
        )
        duration = round((time.monotonic() - began) * 1000)
        try:
            entry = entry_format.tool_result(call, result, duration, elapsed=self._meter.elapsed)
            entry["id"] = id
            if self.stop:
                entry[entry_format.QI_KEY]["stop"] = self.stop.reason
            if Masker.NOTE in whole:
                entry[entry_format.QI_KEY]["masked"] = True
            if subagent:
                entry[entry_format.QI_KEY]["subagent"] = {"id": subagent, "closed": True}
            entry = entry_format.with_full_text(entry, whole, text)
            await self._log.append(entry_format.with_images(entry, images) if images else entry)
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


def _may_overlap(tool: Tool | None, call: RawCall) -> bool:
    if tool is None or not callable(tool.concurrent):
        return bool(tool and tool.concurrent)
    try:
        return tool._may_overlap(parse_arguments(call.arguments))
    except ValueError:
        return False


def _with_text(result: ToolResult, text: str) -> ToolResult:
    return result if text == result.text else attrs.evolve(result, text=text)


def _cut_short(error: BaseException, started: bool) -> ToolResult:
    if isinstance(error, HookError):
        # The hook may be there to take something out of the result, so that is not kept.
        text = "it ran, but its result is withheld" if started else "it never ran"
        return ToolResult(f"A hook failed on this call: {text}.", error="exception")
    text = "outcome unknown: it may have run in part" if started else "before it started"
    return ToolResult(f"This call was interrupted, {text}.", error="aborted")


def _checked(result: ToolResult) -> tuple[ToolResult, list[Image]]:
    """Return the images that can be sent, and the result with a note on each of the others."""
    images, lines = [], [result.text]
    for number, data in enumerate(result.images[:MOST_IMAGES], 1):
        try:
            images.append(prepare(data))
        except ValueError as why:
            lines.append(f"[Image {number} is left out: {why}.]")
    if len(result.images) > MOST_IMAGES:
        lines.append(f"[The images after the first {MOST_IMAGES} are left out.]")
    return attrs.evolve(result, text="\n".join(filter(None, lines))), images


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
        if details is None:
            return None
        if is_too_deep(value := loads(_to_json(details))):
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        return value
    except ValueError as error:
        return {"_not_json": str(error)}


def _to_json(value: Any) -> bytes:
    """Serialise JSON, and what has an evident JSON form: models, dataclasses, dates, sets."""
    try:
        return dumps(value)
    except (TypeError, RecursionError):
        import pydantic_core

        return pydantic_core.to_json(value)
