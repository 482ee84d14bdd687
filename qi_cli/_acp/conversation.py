"""One open session of a client: its prompts and its questions."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import acp
import attrs
from acp import schema

from qi_cli import _output, _plans
from qi_cli._acp import content
from qi_cli._acp.mode import Mode
from qi_cli._acp.updates import Updates
from qi_core import PendingCall, Prompt, Runtime, Session, ToolResult, events, hookimpl
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError, SessionBusy

_STOPS: dict[str | None, schema.StopReason] = {
    "aborted": "cancelled",
    "limit": "max_turn_requests",
    "blocked": "refusal",
}
_THE_CLIENTS = ("sessions",)
"""Commands for what the client does itself."""


class Answers:
    """A plugin. The protocol has no answer in words, so the next prompt is that to a question."""

    @hookimpl
    def qi_reply(self, call: PendingCall) -> ToolResult | None:
        return None if call.question is None else ToolResult("The answer is the next message.")


def _cancel(task: asyncio.Task[Any] | None) -> None:
    """Only once, or its tidying up would be cut short."""
    if task and not task.cancelling():
        task.cancel()


class Conversation:
    def __init__(
        self, client: acp.Client, runtime: Runtime, session: Session, updates: Updates
    ) -> None:
        self.session, self.replay = session, updates.replay
        self.mode = Mode(runtime, session, updates)
        self._client, self._runtime, self._updates = client, runtime, updates
        self._work: asyncio.Task[schema.StopReason] | None = None
        self._greeting: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()
        """Held by whatever may change the session: a prompt, or a change of mode."""
        self._told: set[str] = set()

    def greet(self) -> None:
        """List the commands, after the response from which the client learns of the session."""

        async def greet() -> None:
            await asyncio.sleep(0.05)
            hint = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="arguments"))
            with suppress(QiError, ConnectionError):
                commands = [
                    schema.AvailableCommand(name=it.name, description=it.description, input=hint)
                    for it in await self._runtime.commands()
                    if it.name not in _THE_CLIENTS
                ]
                await self._updates.send(
                    schema.AvailableCommandsUpdate(available_commands=commands)
                )

        self._greeting = asyncio.create_task(greet())

    async def set_mode(self, mode: str) -> None:
        """During a turn, the change is made when that next pauses or ends."""
        self.mode.want(mode)
        if not self._changing.locked():
            async with self._changing:
                await self.mode.settle()

    async def prompt(self, blocks: Sequence[Any]) -> schema.StopReason:
        if self._work and not (self._work.done() or self._work.cancelling()):
            raise SessionBusy("This session is still at its last prompt. Wait, or cancel that.")
        self._work = work = asyncio.create_task(self._serve(content.prompt_of(blocks)))
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:  # the request itself is
            _cancel(work)
            raise
        return "cancelled" if work.cancelled() else work.result()

    def cancel(self) -> None:
        _cancel(self._work)

    async def aclose(self) -> None:
        _cancel(self._greeting)
        self.cancel()
        async with self._changing, AsyncExitStack() as closing:
            closing.push_async_callback(self._runtime.aclose)
            if self.mode.wanted:
                await self.mode.settle()

    async def _serve(self, prompt: Prompt) -> schema.StopReason:
        async with self._changing:
            try:
                await self.mode.settle()
                return await self._answer(prompt)
            except asyncio.CancelledError:
                with suppress(QiError):
                    await self._call_off()
                raise
            finally:
                with suppress(QiError, ConnectionError):
                    await self._wind_up()

    async def _call_off(self) -> None:
        """A cancel leaves nothing at work, and nothing waiting."""
        subagents = self._runtime.subagents(self.session)
        for it in await subagents.list():
            if it.report is None:
                await subagents.stop(it.id)
        for call in self.session.pending:
            await self.session.decide(call.id, allow=False, reason="the user cancelled the turn.")

    async def _wind_up(self) -> None:
        await self._updates.end_turn(keep={it.id for it in self.session.pending})
        now = await self._runtime.preview(self.session)
        await self._updates.usage(now.tokens, now.window)
        await self.mode.settle()

    async def _answer(self, prompt: Prompt) -> schema.StopReason:
        await self._tell(await self._runtime.notices())
        if not await self._runtime.is_command(prompt.text):
            return await self._turn(prompt)
        outcome = await self._command(prompt.text.strip())
        if made := outcome.prompt:
            every = [*made.attachments, *prompt.attachments]
            return await self._turn(attrs.evolve(made, attachments=every))
        return await self._turn(None) if outcome.resume else "end_turn"

    async def _tell(self, notices: Sequence[str]) -> None:
        """Those of the runtime come again with its next turn or command, and are told once."""
        for notice in notices:
            if notice not in self._told:
                self._told.add(notice)
                await self._updates.notice(notice)

    async def _command(self, line: str) -> Outcome:
        if line.split()[0][1:] in _THE_CLIENTS:
            raise InvalidInput(
                "Here the editor manages the sessions. Or run qi sessions in a shell."
            )
        outcome = await self._runtime.command(line, session=self.session)
        await self._tell(outcome.notices)
        parts = [outcome.text]
        if table := outcome.table:
            parts.insert(0, content.fenced(_output.as_columns([table.columns, *table.rows])))
        if outcome.confirm:
            parts.append(f"{outcome.confirm.label} To go ahead, send: {outcome.confirm.command}")
        if shown := "\n\n".join(filter(None, parts)):
            await self._updates.say(
                "assistant", shown.replace("\n", "  \n") if not table else shown
            )
        return outcome

    async def _turn(self, prompt: Prompt | None) -> schema.StopReason:
        """Run a prompt, or with None the rest of the last turn, through all its approvals."""
        runtime, updates = self._runtime, self._updates
        window = (await runtime.preview(self.session)).window
        while True:
            await self.mode.settle()
            start = partial(runtime.stream, prompt) if prompt else runtime.stream_resume
            async with start(session=self.session, wait_for_subagents=True) as run:
                async for event in run:
                    if not (isinstance(event, events.Notice) and event.text in self._told):
                        await updates.hear(event)
                    await self._follow(event, window)
                status = (await run.result()).status
            if status != "paused":
                is_cut = status == "limit" and updates.finish_reason == "length"
                return "max_tokens" if is_cut else _STOPS.get(status, "end_turn")
            if not await self._decide():
                return "end_turn"
            prompt = None

    async def _follow(self, event: events.Event, window: int | None) -> None:
        if isinstance(event, events.StepEnd) and (used := event.usage).prompt_tokens:
            await self._updates.usage(used.prompt_tokens + used.completion_tokens, window)
        if isinstance(event, events.ToolEnd) and event.name in _plans.TOOLS:
            await self.mode.follow()

    async def _decide(self) -> bool:
        """Ask about the calls that wait, and return whether the turn can go on."""
        while pending := self.session.pending:
            call = pending[0]
            if call.question is not None:
                await self._updates.say("assistant", call.question)
                return False
            is_plan = _plans.plan_in(call) is not None
            allowed = await self._permits(call, is_plan)
            if is_plan and not allowed:
                await self._updates.say("assistant", "What should change in the plan?")
                return False
            if is_plan and self.mode.wanted == "normal":
                self.mode.wanted = None  # the approved call ends plan mode, and must still run
            await self.session.decide(call.id, allow=allowed)
        return True

    async def _permits(self, call: PendingCall, is_plan: bool) -> bool:
        yes, no = ("Approve the plan", "Keep planning") if is_plan else ("Allow", "Deny")
        options = [
            schema.PermissionOption(option_id="allow", name=yes, kind="allow_once"),
            schema.PermissionOption(option_id="deny", name=no, kind="reject_once"),
        ]
        shown = await self._updates.propose(call)
        try:
            response = await self._client.request_permission(
                session_id=self.session.id, tool_call=shown, options=options
            )
        except (acp.RequestError, ValueError):
            raise QiError(
                f"The client gave no valid answer, so {call.name} waits. Use /approve or /deny."
            ) from None
        if not isinstance(response.outcome, schema.AllowedOutcome):  # which only means "chosen"
            raise asyncio.CancelledError
        return response.outcome.option_id == "allow"
