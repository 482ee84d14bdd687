"""What a hook or a tool can reach while it runs."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from qi_core._limits import Limits
from qi_core._messages import ThinkingLevel
from qi_core._protocols import Model, Workspace
from qi_core._session.session import Session
from qi_core._util.aio import uninterrupted
from qi_core._util.text_and_json import Json, valid_unicode
from qi_core.agents import Assignment, Subagents
from qi_core.errors import InvalidInput
from qi_core.events import Event, Notice, PluginEvent, TitleSet, ToolProgress


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Context:
    """The run that a hook or a tool serves. Ask for it with an argument named `ctx`."""

    session: Session
    workspace: Workspace
    """Where to act. In a tool, it is the one that the `qi_workspace` hooks gave its call."""
    context: Any
    """Whatever the host passed to the run as `context=`."""
    model: Model
    """The turn's. To put a question to it, use `ask`, which counts the cost."""
    thinking: ThinkingLevel | None
    limits: Limits
    subagents: Subagents
    assignment: Assignment | None = None
    """What this session has been given to do, if it is a subagent's."""
    call_id: str | None = None
    """The call being served, in a tool."""
    answer: str | None = None
    """In a tool, the text that came with the decision to allow its call."""

    _emit: Callable[[Event], None]
    _ask: Callable[["Context", list[Json]], Awaitable[str]]
    _mask: Callable[[str], str]
    _loop: asyncio.AbstractEventLoop = attrs.field(init=False, factory=asyncio.get_running_loop)
    _thread: int = attrs.field(init=False, factory=threading.get_ident)

    def mask(self, text: str) -> str:
        """Return text without the model's keys, and those that the `qi_mask` hooks know.

        Safe from any thread. Call it before you cut or reformat text, because part of a key
        may not be recognised.
        """
        return self._mask(text)

    def progress(self, text: str) -> None:
        """Report a tool's progress as a `ToolProgress` event. Safe from any thread."""
        if self.call_id is None:
            raise InvalidInput("Only a tool has progress to report. In a hook, use ctx.notify().")
        text = self.mask(valid_unicode(text))
        self._send(ToolProgress(session_id=self.session.id, call_id=self.call_id, text=text))

    def notify(self, text: str, *, suggests: str = "") -> None:
        """Tell the user something, as a `Notice` event. Safe from any thread.

        If a command's `suggest` says the same thing in a dialog, pass the command's name as
        `suggests`, so that the user of a chat is not told twice.
        """
        text = self.mask(valid_unicode(text))
        self._send(Notice(session_id=self.session.id, text=text, suggests=suggests))

    def emit(
        self, name: str, data: Mapping[str, Any] | None = None, *, text: str | None = None
    ) -> None:
        """Tell the run's reader and observers of something, as a `PluginEvent`. It is not stored.

        Safe from any thread.
        """
        self._send(PluginEvent(session_id=self.session.id, name=name, data=data or {}, text=text))

    async def append(self, custom_type: str, data: Any, *, blobs: Sequence[bytes] = ()) -> None:
        """Store JSON in the session as a `custom` entry, which the model never sees.

        Its `source` is the plugin that calls. `Session.state` gives the newest of a type back, and
        `Session.blob` one of the `blobs`, which go wherever the entry does.
        """
        await self.session._append(custom_type, data, blobs=blobs)

    async def ask(self, prompt: str, *, instructions: str | None = None) -> str:
        """Put a question to the turn's model, apart from the conversation, and return the answer.

        The model gets no tools and does not think. Only its usage is stored. Raises `ModelError`.
        """
        system = (
            [{"role": "system", "content": valid_unicode(instructions)}] if instructions else []
        )
        messages = [*system, {"role": "user", "content": valid_unicode(prompt)}]
        return await self._ask(self, messages)

    async def suggest_title(self, title: str) -> None:
        """Name the session, and emit `TitleSet`, unless it has a name from anywhere."""
        log, title = self.session._log, valid_unicode(title)
        unchanged = {"title": log.header.get("title")}

        async def suggest() -> None:
            await log.update({"title": title}, only_if=unchanged)
            if self.session.title == title:
                self._emit(TitleSet(session_id=log.id, title=title))

        if not self.session.named:
            await uninterrupted(suggest())

    def _send(self, event: Event) -> None:
        if threading.get_ident() == self._thread:
            self._emit(event)
        else:
            with suppress(RuntimeError):  # an abandoned tool's thread can outlive the loop
                self._loop.call_soon_threadsafe(self._emit, event)
