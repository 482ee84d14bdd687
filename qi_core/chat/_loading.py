"""Making a chat's runtime, at its start and for `/reload`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import pairwise
from typing import Any

from qi_core import load_runtime
from qi_core._context import Context
from qi_core._hooks.specs import hookimpl
from qi_core._load.settings import AllChatSettings
from qi_core._messages import Attachment
from qi_core._runtime.runtime import Runtime
from qi_core._session.session import Session
from qi_core._session.transcript import Block, plain
from qi_core._subcommands import update
from qi_core._util.aio import call_off_loop
from qi_core.chat import _shell
from qi_core.chat._desk import Desk
from qi_core.chat._files import FileIndex
from qi_core.chat._history import InputHistory
from qi_core.chat._inbox import STARTING
from qi_core.config import Config
from qi_core.errors import QiError
from qi_core.events import Event


class _Plugin:
    __name__ = "chat"
    config: Config

    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    @hookimpl
    def qi_event(self, event: Event, ctx: Context) -> None:
        if ctx.assignment:
            self._desk.streams.hear(event)

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self.config = config

    @hookimpl
    def qi_attach(self, attachments: Sequence[Attachment], ctx: Context) -> list[Attachment]:
        return [*attachments, *_shell.unheard(ctx)]


class Loader:
    def __init__(
        self,
        desk: Desk,
        options: Mapping[str, Any],
        open_session: Callable[[Runtime], Awaitable[Session]] | None,
    ) -> None:
        self._desk = desk
        self._options = options
        self._open = open_session
        self._history: InputHistory | None = None
        self._loaded = AsyncExitStack()
        self._stores = AsyncExitStack()
        """They outlast a reload, since the session that is open is in one."""

    async def start(self) -> None:
        desk, marks = self._desk, {"": time.monotonic()}
        desk.doing("command", STARTING)
        await self.load()
        marks["settings and plugins"] = time.monotonic()
        try:
            if await _ask_trust(desk):
                await self.load()
            refusal = None
        except QiError as error:
            refusal = error
        desk.report(asking=False)
        marks["trust"] = time.monotonic()
        runtime = desk.runtime
        await desk.adopt(await self._open(runtime) if self._open else runtime.sessions.reserve())
        marks["session"] = time.monotonic()
        await desk.settle()
        marks["status"] = time.monotonic()
        if refusal:
            desk.fail(refusal)
        news = await asyncio.to_thread(update.version_change_notice, desk.config.user_folder)
        if news and desk.settings.version_notice:
            desk.say(news)
        try:
            await runtime.model_for(desk.session)
        except QiError as error:
            desk.warn(str(error))
        if desk.settings.startup_trace:
            for (_, began), (name, ended) in pairwise(marks.items()):
                desk.say(f"[start-up] {name}: {(ended - began) * 1000:.0f} ms")
            with suppress(QiError):  # which would come again with the first request
                now = await runtime.preview(desk.session)
                parts = (f"{name} ({tokens:,})" for name, tokens in now.instructions.items())
                desk.say(f"[start-up] the prompt's parts, in tokens: {', '.join(parts)}")
                desk.say(f"[start-up] tools: {', '.join(it.name for it in now.tools) or 'none'}")
        desk.doing("command", "")

    async def load(self) -> None:
        """If this fails, the runtime that there was goes on."""
        desk, plugin = self._desk, _Plugin(self._desk)
        extensions = [*self._options.get("extensions", ()), plugin]
        runtime = await call_off_loop(load_runtime, **{**self._options, "extensions": extensions})
        self._stores.push_async_exit(runtime._engine.owned.pop_all())
        async with AsyncExitStack() as loading:
            await loading.enter_async_context(runtime)
            settings = plugin.config.read(AllChatSettings)
            files = FileIndex(plugin.config, runtime.workspace, desk.warn)
            loading.push_async_callback(files.aclose)
            history = InputHistory(plugin.config, settings, self._history)
            with suppress(OSError):  # which is told when there is a line to add
                await asyncio.to_thread(history.load)
            desk.has_plans = any(it.name == "approve-plan" for it in await runtime.commands())
            old, self._loaded = self._loaded, loading.pop_all()
        desk.runtime, desk.config, desk.settings = runtime, plugin.config, settings
        desk.files, desk.history, self._history = files, history, history
        await old.aclose()

    async def aclose(self) -> None:
        async with self._stores:
            await self._loaded.aclose()


async def _ask_trust(desk: Desk) -> bool:
    """Ask only if there is no decision and something is ignored. Return whether it is trusted."""
    config = desk.config
    if not (config.trust_undecided and config.ignored):
        return False
    text = "\n".join(
        [
            "It would then run code and change settings. Until then this is ignored:",
            *config.ignored,
        ]
    )
    choice = await desk.choose(
        f"Do you trust {config.project}?",
        *("Not now", "Trust it", "No, and do not ask again"),
        body=[Block(kind="output", text=plain(text))],
        escape="not now",
        grants=True,
    )
    if choice:
        await desk.runtime.command("/trust yes" if choice == 1 else "/trust no")
    return choice == 1
