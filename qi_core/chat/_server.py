"""A chat at work: it takes what the user sends, in order, and has a command or a turn do it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, Self

import attrs

from qi_core._messages import Prompt
from qi_core._runtime.commands import is_meant
from qi_core._runtime.runtime import Runtime
from qi_core._session.session import Session
from qi_core._session.transcript import Block
from qi_core._util.aio import uninterrupted
from qi_core.chat import _commands, _completion, _decisions, _shell
from qi_core.chat._desk import Desk
from qi_core.chat._inbox import Inbox, Sent, join_prompts
from qi_core.chat._loading import Loader
from qi_core.chat._turns import Turns
from qi_core.chat._view import Option, View
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError, SessionBusy

_WATCH_SECONDS = 0.5
_SETTING = re.compile(r"/(?:model|mode|thinking|cache|output-style) ")
_SUBCOMMANDS = {"settings": "config", "login": "auth login", "logout": "auth logout"}


class Server:
    """It does one job at a time, which may open dialogs. A turn runs beside that."""

    def __init__(
        self,
        view: View,
        inbox: Inbox,
        options: Mapping[str, Any],
        open_session: Callable[[Runtime], Awaitable[Session]] | None,
        keys: Mapping[str, str],
    ) -> None:
        self._own = {
            **_commands.COMMANDS,
            "reload": _commands.Own("Read settings, plugins and skills anew", self._reload, True),
            "hotkeys": _commands.Own("List the keys", partial(_commands.hotkeys, keys)),
            "quit": _commands.Own("Leave", self._quit),
        }
        own = {name: it.description for name, it in self._own.items()}
        self.desk = Desk(view, inbox.starting(), own, self._may_leave)
        self._inbox = inbox
        self._loader = Loader(self.desk, options, open_session)
        self._turns = Turns(self.desk, inbox.stirred.set)
        self._job: asyncio.Task[None] | None = None
        self._quitting = self._leaving = False

    async def __aenter__(self) -> Self:
        try:
            await self._loader.start()
        except BaseException:
            await uninterrupted(self._loader.aclose())
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await uninterrupted(self._close())

    async def serve(self) -> None:
        self._ask_pending()
        await self._turns.warm()
        while not self._quitting:
            self._inbox.stirred.clear()
            job = self._next_job()
            self.report_queue()
            await (self._attempt(job) if job else self._rest())

    def interrupt(self) -> bool:
        self._turns.abort()
        if self._job and not self._job.done():
            # Not before it has begun, or it could not give its prompt back.
            self._job.get_loop().call_soon(self._cancel, self._job)
            return True
        return self._turns.busy

    def _cancel(self, job: asyncio.Task[None]) -> None:
        job.cancel()
        self._turns.abort()  # which it may just have started
        self._give_back()

    def withdraw(self, *, settings: bool = False) -> list[Prompt]:
        """Take out what waits for the turn, and return what the user would miss of it.

        A change of model or mode stays, unless the `settings` are wanted too.
        """
        held = [*self._inbox.held]
        kept = [it for it in held if not settings and _SETTING.match(it.prompt.text)]
        self._inbox.held.clear()
        self._inbox.held.extend(kept)
        taken = [it.prompt for it in held if it.by != "key" and it not in kept]
        return [*self._turns.withdraw(), *taken]

    def report_queue(self) -> None:
        waiting = [it.prompt.text for it in (*self._inbox.held, *self._inbox.new)]
        self.desk.report(queued=[*map(self.desk.gist, [*self._turns.queued, *waiting])])

    async def earlier(self) -> Sequence[Block]:
        try:
            return await self.desk.live.page()
        except QiError as error:
            self.desk.fail(error)
            return []

    async def complete(self, text: str) -> tuple[int, Sequence[Option]]:
        with suppress(QiError):  # which is told when the command is sent
            return await _completion.complete(self.desk, text)
        return 0, []

    def _next_job(self) -> Coroutine[Any, Any, None] | None:
        desk, inbox, turns = self.desk, self._inbox, self._turns
        if turns.ending:
            return self._after_turn()
        if inbox.held and not turns.busy:
            return self._take(inbox.held.popleft(), is_new=False)
        if inbox.new:
            return self._take(inbox.new.popleft(), is_new=True)
        if unasked := {it.id for it in desk.session.pending if it.subagent} - desk.asked:
            desk.asked |= unasked
            return self._decide_for_subagents()
        return None

    async def _rest(self) -> None:
        if not self._turns.busy:
            self._inbox.idle.set()
        try:
            async with asyncio.timeout(_WATCH_SECONDS if self.desk.status.subagents else None):
                await self._inbox.stirred.wait()
        except TimeoutError:
            await self.desk.refresh_progress()

    async def _attempt(self, work: Coroutine[Any, Any, None]) -> None:
        """Do something that the user may interrupt, and that may fail, and then show its effect."""
        desk, self._job, self._leaving = self.desk, asyncio.create_task(work), False
        self._inbox.idle.clear()
        await asyncio.wait([self._job])
        desk.doing("command", "")
        desk.report(asking=False)
        if not self._job.cancelled() and (error := self._job.exception()):
            desk.fail(error)
        if self._turns.busy:
            await desk.refresh_progress()
        elif not self._quitting:
            await desk.settle()
            await self._turns.warm()

    async def _take(self, sent: Sent, *, is_new: bool) -> None:
        desk, text = self.desk, sent.prompt.text
        try:
            if is_new and sent.by == "typing":
                await desk.remember(text)
            kind = await self._kind_of(sent)
            if kind == "prompt":
                return await self._send(sent)
        except BaseException:
            desk.view.edit(sent.prompt)
            raise
        if kind == "command" and is_new and sent.by == "typing":
            desk.view.show(Block(kind="user", title="Command", text=desk.gist(text)))
        if kind == "command":
            return await self._command(sent)
        if self._turns.busy:
            return self._inbox.held.append(sent)
        desk.doing("command", "Running your command")
        return await _shell.run(desk, text)

    async def _kind_of(self, sent: Sent) -> Literal["prompt", "shell", "command"]:
        text = sent.prompt.text
        if sent.by == "command":
            return "prompt"
        if text.startswith("!"):
            return "shell"
        is_slashed = text.startswith("/") and is_meant(await self._names(text), text)
        return "command" if is_slashed or text.strip() == "exit" else "prompt"

    async def _names(self, text: str) -> Mapping[str, object]:
        """Our own commands must work while a plugin's fail, so that the user can /reload."""
        is_own = text.split()[0].removeprefix("/") in self._own
        return self._own if is_own else await _commands.descriptions(self.desk)

    async def _send(self, sent: Sent) -> None:
        if not self._turns.busy:
            if sent.by == "command" or await _decisions.offer_plan(self.desk, sent.prompt.text):
                return self._turns.start(sent.prompt)
            return self.desk.view.edit(sent.prompt)
        # Steering must not pass a command that waits: it may be the one that turns plan mode on.
        if sent.follow_up or any(not it.follow_up for it in self._inbox.held):
            return self._inbox.held.append(sent)
        return self._turns.steer(sent.prompt)

    async def _command(self, sent: Sent) -> None:
        desk, text = self.desk, sent.prompt.text.strip()
        text = "/quit" if text == "exit" else text
        name, arguments, *_ = *text[1:].split(maxsplit=1), ""
        if name not in (names := await self._names(text)):
            raise InvalidInput(f"There is no command /{name:.60}. {_advice(name, names)}")
        own = self._own.get(name)
        if self._turns.busy and ((own and own.between_turns) or _SETTING.match(text)):
            return self._inbox.held.append(sent)
        desk.doing("command", f"Running /{name}")
        try:
            result = await (
                own.function(desk, arguments) if own else _commands.of_plugin(desk, text)
            )
        except SessionBusy:
            if not self._turns.busy:
                raise
            return self._inbox.held.append(sent)
        if isinstance(result, Outcome) and (made := result.prompt):
            attachments = [*made.attachments, *sent.prompt.attachments]
            result = attrs.evolve(result, prompt=attrs.evolve(made, attachments=attachments))
        return await self._go_on(result)

    async def _go_on(self, result: Outcome | str | None) -> None:
        """Do what a command has asked of the front end."""
        desk = self.desk
        if not isinstance(result, Outcome):
            return await self._command(Sent(Prompt(result))) if result else None
        if result.session and not await self._switch(result.session):
            return None
        desk.warn(*result.notices)
        desk.draw(result)
        if result.reload:
            await self._go_on("/reload")
        if result.choices:
            return await self._go_on(await desk.pick(result))
        if result.confirm and await desk.choose(result.confirm.label, "No", "Yes"):
            await self._go_on(result.confirm.command)
        elif result.prompt:
            await self._send(Sent(result.prompt, "command", follow_up=True))
        elif result.resume and self._turns.busy:
            self._inbox.held.append(Sent(Prompt("/continue")))
        elif result.resume:
            self._turns.start(None)
        return None

    async def _after_turn(self) -> None:
        """What is queued goes on only after a turn that did, or it could deny a waiting call."""
        desk, status = self.desk, await self._turns.finish()
        try:
            await desk.settle()
            if status == "paused":
                await self._go_on(await _decisions.decide(desk))
        finally:
            if status == "completed":
                late = [Sent(it, "typing") for it in self._turns.withdraw()]
                self._inbox.held.extendleft(reversed(late))
            elif not self._turns.busy:
                self._give_back()

    def _give_back(self) -> None:
        if waiting := self.withdraw():
            self.desk.view.edit(join_prompts(*waiting))

    async def _decide_for_subagents(self) -> None:
        await self._go_on(await _decisions.decide(self.desk, only_background=True))

    async def _may_leave(self) -> bool:
        """Ask about the work that goes on in this session, once a job, and end it as told."""
        desk, here = self.desk, self.desk.session
        if self._leaving:
            return True
        in_turn = self._turns.busy and not self._turns.ending
        if (
            in_turn
            and await desk.choose("A turn is running.", "Interrupt it, and switch", "Stay") != 0
        ):
            return False
        self._turns.abort()
        await self._turns.finish()
        self._give_back()
        self._inbox.held.clear()
        if not here._log.header.get("trashed_at") and (running := await desk.running_subagents()):
            names = ", ".join(it.assignment.title for it in running)
            title = f"Subagents are running: {names}. To see them later: /resume {here.id}"
            labels = "Leave them running, and switch", "Stop them, and switch"
            if (choice := await desk.choose(title, *labels)) is None:
                return False
            for it in running if choice else ():
                await desk.runtime.subagents(here).stop(it.id)
        self._leaving = True
        return True

    async def _switch(self, session: Session) -> bool:
        here = self.desk.session
        if session.id == here.id and session.store is here.store:
            return True
        if not await self._may_leave():
            return False
        await self.desk.adopt(session)
        switch = {"from": here.id, "to": session.id}
        await self.desk.runtime.emit("session.switch", switch, session=session)
        self._ask_pending()
        return True

    def _ask_pending(self) -> None:
        if self.desk.session.pending:
            self._inbox.new.appendleft(Sent(Prompt("/pending")))

    async def _reload(self, desk: Desk, arguments: str) -> Outcome | None:
        question = "That interrupts the subagents that are running. /continue takes them up again."
        if await desk.running_subagents() and not await desk.choose(question, "Cancel", "Reload"):
            return None
        await self._loader.load()
        return Outcome(text="The settings, plugins, skills and MCP servers are loaded anew.")

    async def _quit(self, desk: Desk, arguments: str) -> None:
        self._quitting = True

    async def _close(self) -> None:
        self.interrupt()
        if self._job:
            await asyncio.wait([self._job])
        self._turns.abort()  # which the job may have started
        await self._turns.finish()
        with suppress(QiError):
            await self.desk.live.catch_up()
        await self._loader.aclose()


def _advice(name: str, names: Iterable[str]) -> str:
    if name in _SUBCOMMANDS:
        return f"Run qi {_SUBCOMMANDS[name]} in a shell, and then /reload."
    close = get_close_matches(name, names, 1, 0.7)
    return f"Is /{close[0]} meant?" if close else "See /help."
