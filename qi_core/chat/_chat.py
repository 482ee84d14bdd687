"""The chat itself: it takes what the user sends, in order, and has a command or a turn do it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import attrs

from qi_core._messages import Attachment, Prompt
from qi_core._runtime._commands import is_meant
from qi_core._runtime._runtime import Runtime
from qi_core._session import Session
from qi_core._tasks import uninterrupted
from qi_core._transcript import Block, line
from qi_core.chat import _commands, _completion, _decisions, _images, _shell
from qi_core.chat._desk import Desk
from qi_core.chat._loading import Loader
from qi_core.chat._turns import Turns
from qi_core.chat._view import Option, View
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError, SessionBusy

_WATCH_SECONDS = 0.5


class _Sent(NamedTuple):
    prompt: Prompt
    follow_up: bool = False
    typed: bool = False
    made: bool = False
    """Whether a command made it, so that it is a prompt whatever it starts with."""


class Chat:
    """One person's sessions with the runtime that `load_runtime` makes.

    They can run any shell command and reach any file, so it is for the machine's own user.

    Args:
        options: For `load_runtime`, which is called in a thread: at first, and for `/reload`.
        open: Returns the session to start in. By default that is a new one, which is stored only
            once the model has answered.
        keys: The front end's, each with what it does, for `/hotkeys`.
    """

    def __init__(
        self,
        view: View,
        *,
        options: Mapping[str, Any] | None = None,
        open: Callable[[Runtime], Awaitable[Session]] | None = None,
        keys: Mapping[str, str] | None = None,
    ) -> None:
        self._desk = desk = Desk(view)
        self._loader = Loader(desk, options or {}, open)
        self._stirred, self._idle = asyncio.Event(), asyncio.Event()
        self._turns = Turns(desk, self._stirred.set)
        self._sent: deque[_Sent] = deque()
        self._held: deque[_Sent] = deque()
        """What waits for the end of the turn."""
        self._job: asyncio.Task[None] | None = None
        self._ready = self._quitting = False
        self._own = {
            **_commands.COMMANDS,
            "reload": _commands.Own("Read settings, plugins and skills anew", self._reload, True),
            "hotkeys": _commands.Own("List the keys", partial(_commands.hotkeys, keys or {})),
            "quit": _commands.Own("Leave", self._quit),
        }
        desk.own = {name: it.description for name, it in self._own.items()}

    @property
    def session(self) -> Session | None:
        """None until the chat has started."""
        return self._desk.session if self._ready else None

    async def run(self) -> None:
        """Serve until `/quit` or a cancellation; then store what is unfinished, and close.

        Raises what keeps it from starting. Any later error is shown, and the chat goes on.
        """
        try:
            await self._loader.start()
            self._ready = True
            self._ask_pending()
            await self._turns.warm()
            while not self._quitting:
                await self._step()
        finally:
            await uninterrupted(self._close())

    def submit(self, prompt: str | Prompt, *, follow_up: bool = False, typed: bool = True) -> None:
        """Take a prompt, a slash command or a `!command`, at any time.

        During a turn a prompt steers it, or as a `follow_up` waits for its end. So does a command
        that would change the session. Only what is `typed` is echoed, and enters the history.
        """
        given = Prompt(prompt) if isinstance(prompt, str) else prompt
        if given.text.strip():
            self._sent.append(_Sent(given, follow_up, typed))
            self._idle.clear()
            self._stirred.set()
            self._report_queue()

    def interrupt(self) -> bool:
        """Stop a command at work, or else the turn. Returns whether there was either."""
        if self._job and not self._job.done():
            self._job.cancel()
        elif self._turns.busy:
            self._turns.abort()
        elif self._sent:
            self.take_back()
        else:
            return False
        return True

    def take_back(self) -> None:
        """Give all that is queued back to the user, through `View.edit`."""
        queued = [*self._turns.withdraw(), *(it.prompt for it in (*self._held, *self._sent))]
        self._held.clear()
        self._sent.clear()
        if queued:
            attachments = [it for prompt in queued for it in prompt.attachments]
            self._desk.view.edit(
                Prompt("\n\n".join(it.text for it in queued), attachments=attachments)
            )
        self._report_queue()

    async def idle(self) -> None:
        """Wait until all that was submitted is done, dialogs included."""
        await self._idle.wait()

    async def earlier(self) -> Sequence[Block]:
        """Return the part of the transcript before what the view has, or nothing at its start."""
        return await self._desk.live.page() if self._ready else []

    async def complete(self, text: str) -> tuple[int, Sequence[Option]]:
        """Complete the command or the `@path` that a text ends in.

        Returns the place from which an option's value replaces the text, and the options.
        """
        return await _completion.complete(self._desk, text) if self._ready else (0, [])

    def recall(self) -> Sequence[str]:
        """Return the input history, newest first."""
        return self._desk.history.lines[::-1] if self._ready else []

    async def images(self, pasted: str | None = None) -> Sequence[Attachment]:
        """Return the images whose paths are all of a paste; with None, that on the clipboard."""
        try:
            if pasted is None:
                return await asyncio.to_thread(_images.on_clipboard)
            return await asyncio.to_thread(_images.dropped, pasted)
        except QiError as error:
            self._desk.fail(error)
            return []

    async def _step(self) -> None:
        self._stirred.clear()
        self._report_queue()
        if self._turns.over:
            await self._attempt(self._after_turn())
        elif self._held and not self._turns.busy:
            await self._attempt(self._take(self._held.popleft()))
        elif self._sent:
            await self._attempt(self._take(self._sent.popleft()))
        else:
            if not self._turns.busy:
                self._idle.set()
            try:
                async with asyncio.timeout(_WATCH_SECONDS if self._desk.status.subagents else None):
                    await self._stirred.wait()
            except TimeoutError:
                await self._watch_subagents()

    async def _attempt(self, work: Coroutine[Any, Any, None]) -> None:
        """Do something that the user may interrupt, and that may fail, and then show its effect."""
        desk, self._job = self._desk, asyncio.create_task(work)
        self._idle.clear()
        self._report_queue()
        await asyncio.wait([self._job])
        desk.doing("command", "")
        if self._job.cancelled():
            desk.say("Interrupted.")
        elif error := self._job.exception():
            desk.fail(error)
        if self._turns.busy:
            await desk.refresh_progress()
        elif not self._quitting:
            await desk.settle()
            await self._turns.warm()

    async def _take(self, sent: _Sent) -> None:
        desk, text = self._desk, sent.prompt.text
        if sent.typed:
            await desk.remember(text)
        if sent.made:
            self._turns.start(sent.prompt)
        elif text.startswith("!") and self._turns.busy:
            self._hold(text)
        elif text.startswith("!"):
            desk.doing("command", "Running your command")
            await _shell.run(desk, text)
        elif text.strip() == "exit":
            await self._quit(desk, "")
        elif text.startswith("/") and is_meant(await _commands.descriptions(desk), text):
            if sent.typed:
                desk.view.show(
                    Block(kind="user", title="Command", text=line(desk.config.mask(text)))
                )
            await self._command(text.strip(), sent.prompt.attachments)
        elif self._turns.busy and sent.follow_up:
            self._held.append(_Sent(sent.prompt))
        elif self._turns.busy:
            self._turns.steer(sent.prompt)
        elif await _decisions.offer_plan(desk, text):
            self._turns.start(sent.prompt)
        else:
            desk.view.edit(sent.prompt)

    async def _command(self, text: str, attachments: Sequence[Attachment] = ()) -> None:
        desk, (name, arguments, *_) = self._desk, [*text[1:].split(maxsplit=1), ""]
        if name not in (names := await _commands.descriptions(desk)):
            hints = [f"Is /{it} meant?" for it in get_close_matches(name, names, 1, 0.7)]
            raise InvalidInput(f"There is no command /{name:.60}. {[*hints, 'See /help.'][0]}")
        own = self._own.get(name)
        if own and own.between_turns and self._turns.busy:
            return self._hold(text)
        desk.doing("command", f"Running /{name}")
        try:
            result = await (own.function(desk, arguments) if own else desk.command(text))
        except SessionBusy:
            if not self._turns.busy:
                raise
            return self._hold(text)
        if isinstance(result, Outcome) and result.prompt and attachments:
            every = [*result.prompt.attachments, *attachments]
            result = attrs.evolve(result, prompt=attrs.evolve(result.prompt, attachments=every))
        return await self._go_on(result)

    async def _go_on(self, result: Outcome | str | None) -> None:
        """Do what a command has asked of the front end."""
        desk = self._desk
        if not isinstance(result, Outcome):
            return await self._command(result) if result else None
        if result.session and not await self._switch(result.session):
            return None
        desk.warn(*result.notices)
        if result.choices:
            return await self._go_on(await desk.pick(result))
        desk.draw(result)
        if result.confirm and await desk.choose(result.confirm.label, "No", "Yes"):
            await self._command(result.confirm.command)
        elif (result.prompt or result.resume) and not self._turns.busy:
            self._turns.start(result.prompt)
        elif result.prompt or result.resume:
            self._held.append(_Sent(result.prompt or Prompt("/continue"), made=bool(result.prompt)))
        return None

    def _hold(self, text: str) -> None:
        self._held.append(_Sent(Prompt(text)))

    async def _after_turn(self) -> None:
        """What is queued goes on only after a turn that did, or it could deny a waiting call."""
        desk, status = self._desk, await self._turns.finish()
        await desk.settle()
        try:
            if status == "paused":
                await self._go_on(await _decisions.decide(desk))
        finally:
            if status == "completed":
                self._held.extendleft(map(_Sent, reversed(self._turns.withdraw())))
            elif not self._turns.busy:
                self.take_back()

    async def _watch_subagents(self) -> None:
        desk = self._desk
        await desk.refresh_progress()
        if any(it.subagent and it.id not in desk.asked for it in desk.session.pending):
            await self._attempt(self._decide_for_subagents())

    async def _decide_for_subagents(self) -> None:
        await self._go_on(await _decisions.decide(self._desk, busy=self._turns.busy))

    async def _switch(self, session: Session) -> bool:
        desk, here = self._desk, self._desk.session
        if session.id == here.id and session.store is here.store:
            return True
        if self._turns.busy and not self._turns.over:
            if await desk.choose("A turn is running.", "Interrupt it, and switch", "Stay") != 0:
                return False
            self._turns.abort()
        await self._turns.finish()
        self.take_back()
        if not here._log.header.get("trashed_at") and (running := await desk.running_subagents()):
            title = f"Subagents are running: {', '.join(it.assignment.title for it in running)}."
            choice = await desk.choose(
                title, "Leave them running, and switch", "Stop them, and switch"
            )
            if choice is None:
                return False
            for it in running if choice else ():
                await desk.runtime.subagents(here).stop(it.id)
        await desk.adopt(session)
        self._ask_pending()
        return True

    def _ask_pending(self) -> None:
        if self._desk.session.pending:
            self._sent.appendleft(_Sent(Prompt("/pending")))

    async def _reload(self, desk: Desk, arguments: str) -> Outcome | None:
        question = "That interrupts the subagents that are running. /continue takes them up again."
        if await desk.running_subagents() and not await desk.choose(question, "Cancel", "Reload"):
            return None
        await self._loader.load()
        return Outcome(text="The settings, plugins, skills and MCP servers are loaded anew.")

    async def _quit(self, desk: Desk, arguments: str) -> None:
        self._quitting = True

    def _report_queue(self) -> None:
        waiting = [it.prompt.text for it in (*self._held, *self._sent)]
        self._desk.report(queued=[*map(line, [*self._turns.queued, *waiting])])

    async def _close(self) -> None:
        if self._job:
            self._job.cancel()
            await asyncio.wait([self._job])
        self._turns.abort()
        await self._turns.finish()
        await self._loader.aclose()
        self._idle.set()
