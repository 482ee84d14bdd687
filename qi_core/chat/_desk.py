"""What a chat's commands and turns share: the runtime, the session, and the user's view of them."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import attrs

from qi_core._load.settings import AllChatSettings
from qi_core._runtime.runtime import Runtime
from qi_core._session.session import Session
from qi_core._session.transcript import Block, line, plain
from qi_core._session_manager.manager import Sessions
from qi_core._util.aio import describe
from qi_core.agents import Subagent
from qi_core.chat._files import FileIndex
from qi_core.chat._history import InputHistory
from qi_core.chat._live import Live, Streams
from qi_core.chat._view import Answer, Dialog, Option, Status, View
from qi_core.commands import Outcome
from qi_core.config import Config
from qi_core.errors import QiError
from qi_core.extensions import _tasks
from qi_core.extensions._plan.state import is_planning

_GIST_CHARS = 10_000
"""Far more than is shown, so that a key is whole when it is masked."""

_logger = logging.getLogger("qi_core.chat")


class Desk:
    """The `Loader` provides the first five, and `adopt` the last."""

    runtime: Runtime
    config: Config
    settings: AllChatSettings
    files: FileIndex
    history: InputHistory
    live: Live

    def __init__(
        self,
        view: View,
        status: Status,
        own: Mapping[str, str],
        may_leave: Callable[[], Awaitable[bool]],
    ) -> None:
        self.view = view
        self.may_leave = may_leave
        """A command calls this before it makes a session to switch to."""
        self.status = status
        self.detailed = self.has_plans = False
        self.own = own
        """What each of the chat's own commands does."""
        self.streams = Streams()
        self.asked: set[str] = set()
        """The calls that the user has been asked about."""
        self._activities: dict[str, str] = {}
        self._cache = "auto"
        self._running: set[str] = set()

    @property
    def session(self) -> Session:
        return self.live.session

    @property
    def sessions(self) -> Sessions:
        """Those that the user can switch to."""
        if self.session._log.opened_by_path:
            return self.runtime.sessions
        return Sessions(self.session.store, cwd=self.runtime.workspace.root)

    def say(self, text: str, kind: Literal["note", "warning", "error"] = "note") -> None:
        self.view.show(Block(kind=kind, title=plain(text)))

    def warn(self, *texts: str) -> None:
        for text in texts:
            self.say(text, "warning")

    def gist(self, typed: str) -> str:
        return line(self.config.mask(typed[:_GIST_CHARS]))

    def fail(self, error: BaseException, advice: str = "") -> None:
        text = str(error) if isinstance(error, QiError) else describe(error)
        self.say(self.config.mask(text) + advice, "error")
        # With no handler, Python would print the traceback over the screen.
        if _logger.hasHandlers() and not isinstance(error, QiError | OSError):
            _logger.error("The chat goes on after an unexpected error.", exc_info=error)

    async def remember(self, text: str) -> None:
        try:
            await asyncio.to_thread(self.history.add, text)
        except (OSError, QiError) as error:
            self.history.on = False
            self.warn(f"The input history cannot be saved, and is off. {describe(error)}")

    def draw(self, outcome: Outcome) -> None:
        if table := outcome.table:
            rows = [[line(cell, 2000) for cell in row] for row in (table.columns, *table.rows)]
            self.view.show(Block(kind="output", rows=rows, text=plain(outcome.text)))
        elif outcome.text:
            self.view.show(Block(kind="output", text=plain(outcome.text)))

    def report(self, **changes: Any) -> None:
        if (status := attrs.evolve(self.status, **changes)) != self.status:
            self.status = status
            self.view.report(status)

    def doing(self, who: str, what: str) -> None:
        """Say what the turn or a command is at, or with "" that it is done."""
        self._activities[who] = what
        self.report(activity=line(" · ".join(filter(None, self._activities.values()))))

    async def ask(self, dialog: Dialog) -> Answer | None:
        self.report(asking=True)
        return await self.view.ask(dialog)

    async def choose(self, title: str, *labels: str, **more: Any) -> int | None:
        """Return the place of the label that the user takes. `more` is for the `Dialog`."""
        options = [Option(label, str(number)) for number, label in enumerate(labels)]
        answer = await self.ask(Dialog(title=title, options=options, **more))
        return int(answer.value) if answer else None

    async def write(
        self, title: str, field: str, *, text: str = "", body: Sequence[Block] = ()
    ) -> str | None:
        answer = await self.ask(Dialog(title=title, field=field, text=text, body=body))
        return self.config.mask(answer.text.strip()) if answer else None

    async def pick(self, outcome: Outcome) -> str | None:
        """Return the command of the choice that the user takes."""
        rows = outcome.table.rows if outcome.table else [()] * len(outcome.choices)
        options = [
            Option(
                it.label,
                it.command,
                detail=" · ".join(cell for cell in row if cell not in ("", "*", it.label)),
                current="*" in row,
            )
            for it, row in zip(outcome.choices, rows, strict=False)
        ]
        dialog = Dialog(title="Choose one", options=options, field="Search")
        answer = await self.ask(dialog)
        return answer.value if answer else None

    async def command(self, text: str) -> Outcome:
        """Run a plugin's command, and show nothing of it but its notices."""

        def progress(done: int, total: int | None) -> None:
            self.doing("command", f"{done:,} of {total:,}" if total else f"{done:,} done")

        outcome = await self.runtime.command(text, session=self.session, progress=progress)
        self.warn(*outcome.notices)
        return attrs.evolve(outcome, notices=())

    async def adopt(self, session: Session) -> None:
        """Show a session, or this one from where it now is."""
        await self.runtime._engine.keepalive.stop()  # or the one that is left would stay the newest
        self.live = Live(session, self.view.show, lambda text: self.config.mask(text))
        self._running = set()
        self.view.reset(await self.live.page())
        folder = line(os.path.basename(self.runtime.workspace.root))
        self.report(folder=folder, session=line(session.label))
        if session.cwd not in (None, root := self.runtime.workspace.root):
            self.warn(f"This session was begun in {session.cwd}, but tools act in {root}.")

    async def settle(self) -> None:
        """Between turns, show what is stored and what the next request would be."""
        with suppress(QiError):  # which would come again with that request
            await self.live.catch_up()
            self.warn(*await self.runtime._engine.agent.hooks.news())
            now = await self.runtime.preview(self.session)
            self._cache, level = now.cache, now.thinking if now.thinks else None
            self.report(
                model=line(now.model), thinking=level or "", tokens=now.tokens, window=now.window
            )
        await self.refresh_progress()

    async def refresh_progress(self) -> None:
        """Find out what any step may change."""
        session, used = self.session, self.session.usage()
        with suppress(QiError):
            running = {it.id for it in await self.running_subagents()}
            ended, self._running = self._running - running, running
            self.report(subagents=len(running))
            if ended and not self._activities.get("turn"):
                await self._tell_of(ended)
        details = (
            f"{session.id} · turn {used.turns:,} · {used.prompt_tokens:,} in "
            f"({used.cache_read_tokens:,} cached) · {used.completion_tokens:,} out · "
            f"cache {self._cache}"
        )
        self.report(
            session=line(session.label),
            mode="plan" if self.has_plans and is_planning(session) else "normal",
            cost=used.cost,
            tasks=self._tasks(),
            pending=len(session.pending),
            details=details if self.detailed else "",
        )

    def _tasks(self) -> list[tuple[str, str]]:
        try:
            return [
                (line(subject), line(state))
                for subject, state in _tasks.task_progress(self.session)
            ]
        except (KeyError, TypeError):  # in a file that someone has changed
            return []

    async def _tell_of(self, ended: set[str]) -> None:
        for it in await self.runtime.subagents(self.session).list():
            if it.id in ended and it.report is not None:
                self.say(
                    f"The subagent {it.assignment.title!r} has ended as {it.status}. "
                    "The model gets its report with your next prompt."
                )

    async def running_subagents(self) -> list[Subagent]:
        if not self.session._log.open_subagents():
            return []
        found = await self.runtime.subagents(self.session).list()
        return [it for it in found if it.status == "running"]
