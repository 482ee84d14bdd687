"""The `Context` through which a hook or a tool reaches the run that called it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic

import attrs

from qi_core._limits import Limits
from qi_core._messages import ThinkingLevel
from qi_core._protocols import Model, Workspace
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._util.aio import uninterrupted
from qi_core._util.text_and_json import Json, valid_unicode
from qi_core.agents import Assignment, Subagents
from qi_core.errors import InvalidInput
from qi_core.events import Event, Notice, PluginEvent, TitleSet, ToolProgress

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", covariant=True, default=Any)
else:
    from typing import TypeVar

    Deps = TypeVar("Deps", covariant=True)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Context(Generic[Deps]):
    """What a hook or a tool can see and do during a run.

    To receive the context, give the hook or the tool an argument named `ctx`. Annotate it as
    `Context[YourClass]` to have a type checker check `ctx.context`, which is otherwise `Any`.
    """

    session: Session
    """The session that is running."""
    workspace: Workspace
    """The workspace in which to use files and run programs. In a tool, this is the workspace
    that the `qi_workspace` hooks chose for the call."""
    context: Deps
    """The value that the host passed to the run as `context=`."""
    model: Model
    """The model of this turn. To ask the model a question, use `ask`, which records the cost."""
    thinking: ThinkingLevel | None
    """The thinking level of this turn, or None if the provider chooses."""
    limits: Limits
    """The runtime's limits on sizes and times."""
    subagents: Subagents
    """The means to start, list, message and stop the session's subagents."""
    assignment: Assignment | None = None
    """In a subagent, the task that it was given. None in any other session."""
    call_id: str | None = None
    """In a tool, the id of the call that is running."""
    answer: str | None = None
    """In a tool, the user's answer to the `Ask.question` that the call waited on."""

    _emit: Callable[[Event], None]
    _ask: Callable[["Context", list[Json]], Awaitable[str]]
    _mask: Callable[[str], str]
    _loop: asyncio.AbstractEventLoop = attrs.field(init=False, factory=asyncio.get_running_loop)
    _thread: int = attrs.field(init=False, factory=threading.get_ident)

    def mask(self, text: str) -> str:
        """Return the text with the model's keys, and the secrets of the `qi_mask` hooks, hidden.

        Mask text before you cut or reformat it, because part of a key may not be recognised. You
        can call this from any thread.
        """
        return self._mask(text)

    def progress(self, text: str) -> None:
        """Report a tool's progress as a `ToolProgress` event. You can call this from any thread."""
        if self.call_id is None:
            raise InvalidInput("Only a tool can report progress. In a hook, use ctx.notify().")
        text = self.mask(valid_unicode(text))
        self._send(ToolProgress(session_id=self.session.id, call_id=self.call_id, text=text))

    def notify(self, text: str) -> None:
        """Send the user a `Notice` event. You can call this from any thread."""
        self._send(Notice(session_id=self.session.id, text=self.mask(valid_unicode(text))))

    def emit(
        self, name: str, data: Mapping[str, Any] | None = None, *, text: str | None = None
    ) -> None:
        """Send a `PluginEvent` to the code that reads the run's events, and to its observers.

        The event is not stored in the session. You can call this from any thread.
        """
        self._send(PluginEvent(session_id=self.session.id, name=name, data=data or {}, text=text))

    async def append(self, custom_type: str, data: Any, *, blobs: Sequence[bytes] = ()) -> None:
        """Store JSON in the session as a `custom` entry, which the model never sees.

        The entry's `source` is the name of the calling plugin. `Session.state` returns the newest
        data of a type. The `blobs` stay with the entry through forks, copies and exports, and
        `Session.blob` reads them back.
        """
        await self.session._append(custom_type, data, blobs=blobs)

    async def ask(self, prompt: str, *, instructions: str | None = None) -> str:
        """Ask the turn's model a question outside the conversation, and return its answer.

        The request has no tools, and thinking is off. The session stores only the usage, not the
        question or the answer. Raises `ModelError` if the request fails.
        """
        system = (
            [{"role": "system", "content": valid_unicode(instructions)}] if instructions else []
        )
        messages = [*system, {"role": "user", "content": valid_unicode(prompt)}]
        return await self._ask(self, messages)

    async def suggest_title(self, title: str) -> None:
        """Set the session's title and emit `TitleSet`, unless the session already has a title."""
        log = self.session._log
        title = valid_unicode(title)
        if_unchanged = entry_format.same_title(log.header)

        async def suggest() -> None:
            await log.update(entry_format.title_change(title), only_if=if_unchanged)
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
