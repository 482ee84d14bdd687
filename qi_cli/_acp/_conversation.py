"""One open session of a client: its prompts, its questions and its mode."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import acp
import attrs
from acp import schema

from qi_cli import _output
from qi_cli._acp import _content
from qi_cli._acp._updates import Updates
from qi_cli._driven import Replaced
from qi_core import PendingCall, Prompt, Runtime, Session, events
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError, SessionBusy

_MODES = {
    "normal": ("Normal", "Reads, edits and runs commands"),
    "plan": ("Plan", "Changes nothing until you approve a plan"),
}
_STOPS: dict[str | None, schema.StopReason] = {
    "aborted": "cancelled",
    "limit": "max_turn_requests",
    "blocked": "refusal",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_THE_CLIENTS = ("sessions",)
"""Commands for what the client does itself."""


class Conversation:
    def __init__(
        self,
        client: acp.Client,
        runtime: Runtime,
        session: Session,
        replaced: Replaced,
        takes_notices: bool,
    ) -> None:
        self.session = session
        self._client, self._runtime = client, runtime
        self._updates = Updates(client, runtime, session, replaced, takes_notices)
        self.replay = self._updates.replay
        self._work: asyncio.Task[schema.StopReason] | None = None
        self._greeting: asyncio.Task[None] | None = None
        self._mode: str | None = None
        """As the client last heard it."""
        self._wanted_mode: str | None = None
        self._told: set[str] = set()

    async def modes(self) -> schema.SessionModeState | None:
        if all(it.name != "approve-plan" for it in await self._runtime.commands()):
            return None
        self._mode = mode = (await self._runtime.command("/mode", session=self.session)).data
        every = [
            schema.SessionMode(id=id, name=it[0], description=it[1]) for id, it in _MODES.items()
        ]
        return schema.SessionModeState(current_mode_id=mode, available_modes=every)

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
        """During a turn, the change is made when that has ended."""
        if mode not in _MODES or self._mode is None:
            raise InvalidInput(f"There is no mode {mode!r:.60}. Use one that the session lists.")
        self._mode = self._wanted_mode = mode
        if not self._work:
            await self._settle_mode()

    async def prompt(self, blocks: Sequence[Any]) -> schema.StopReason:
        if self._work:
            raise SessionBusy("This session is still at its last prompt. Wait, or cancel that.")
        self._work = work = asyncio.create_task(self._answer(_content.prompt_of(blocks)))
        try:
            try:
                await asyncio.wait([work])
            finally:
                await self._wind_up(work)
        finally:
            self._work = None
        return "cancelled" if work.cancelled() else work.result()

    def cancel(self) -> None:
        if self._work:
            self._work.cancel()

    async def aclose(self) -> None:
        for task in filter(None, [self._work, self._greeting]):
            task.cancel()
            await asyncio.wait([task])
        self._mode = None  # nothing more is asked of the runtime
        await self._runtime.aclose()

    async def _wind_up(self, work: asyncio.Task[Any]) -> None:
        work.cancel()
        await asyncio.wait([work])
        with suppress(QiError, ConnectionError):
            subagents = self._runtime.subagents(self.session)
            for it in await subagents.list() if work.cancelled() else ():
                if it.status == "running":
                    await subagents.stop(it.id)
        with suppress(QiError, ConnectionError):
            await self._updates.end_turn(keep={it.id for it in self.session.pending})
            await self._settle_mode()
            now = await self._runtime.preview(self.session)
            await self._updates.usage(now.tokens, now.window)

    async def _settle_mode(self) -> None:
        """Make the change that the client wants, or tell it of one that the turn has made."""
        if self._mode is not None:
            wanted, self._wanted_mode = self._wanted_mode or "", None
            mode = (await self._runtime.command(f"/mode {wanted}", session=self.session)).data
            await self._tell_mode(mode)

    async def _tell_mode(self, mode: str) -> None:
        if mode != self._mode:
            self._mode = mode
            await self._updates.send(schema.CurrentModeUpdate(current_mode_id=mode))

    async def _answer(self, prompt: Prompt) -> schema.StopReason:
        runtime, session = self._runtime, self.session
        await self._tell(await runtime.notices())
        if await runtime.is_command(prompt.text):
            outcome = await self._command(prompt.text.strip())
            if made := outcome.prompt:
                every = [*made.attachments, *prompt.attachments]
                return await self._turn(attrs.evolve(made, attachments=every))
            return await self._turn(None) if outcome.resume else "end_turn"
        if session.pending and session.pending[0].question is not None:
            await session.decide(session.pending[0].id, answer=prompt.text)
            return await self._turn(None)
        return await self._turn(prompt)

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
            parts.insert(0, _content.fenced(_output.as_columns([table.columns, *table.rows])))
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
            start = partial(runtime.stream, prompt) if prompt else runtime.stream_resume
            async with start(session=self.session, wait_for_subagents=True) as run:
                async for event in run:
                    if not (isinstance(event, events.Notice) and event.text in self._told):
                        await updates.hear(event)
                    await self._follow(event, window)
                status = (await run.result()).status
            if status != "paused":
                return _STOPS.get(
                    updates.finish_reason if status == "completed" else status, "end_turn"
                )
            if not await self._decide():
                return "end_turn"
            prompt = None

    async def _follow(self, event: events.Event, window: int | None) -> None:
        if isinstance(event, events.StepEnd) and (used := event.usage).prompt_tokens:
            await self._updates.usage(used.prompt_tokens + used.completion_tokens, window)
        may_change = isinstance(event, events.ToolEnd) and event.name.endswith("_plan_mode")
        if may_change and self._mode and not self._wanted_mode:
            await self._settle_mode()

    async def _decide(self) -> bool:
        """Ask about the calls that wait, and return whether the turn can go on."""
        while pending := self.session.pending:
            call = pending[0]
            if call.question is not None:  # the protocol has no answer in words but the next prompt
                await self._updates.say("assistant", call.question)
                return False
            is_plan = _output.plan_in(call) is not None
            allowed = await self._permits(call, is_plan)
            if is_plan and not allowed:
                await self._updates.say("assistant", "What should change in the plan?")
                return False
            await self.session.decide(call.id, allow=allowed)
        return True

    async def _permits(self, call: PendingCall, is_plan: bool) -> bool:
        yes, no = ("Approve the plan", "Keep planning") if is_plan else ("Allow", "Deny")
        response = await self._client.request_permission(
            session_id=self.session.id,
            tool_call=await self._updates.propose(call),
            options=[
                schema.PermissionOption(option_id="allow", name=yes, kind="allow_once"),
                schema.PermissionOption(option_id="deny", name=no, kind="reject_once"),
            ],
        )
        if not isinstance(response.outcome, schema.AllowedOutcome):  # which only means "chosen"
            raise asyncio.CancelledError
        return response.outcome.option_id == "allow"
