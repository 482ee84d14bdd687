"""What a front end calls. It is light to import, so that an editor can be up before the rest."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qi_core._messages import Attachment, Prompt
from qi_core._runtime.runtime import Runtime
from qi_core._session.session import Session
from qi_core._session.transcript import Block, plain
from qi_core._util.aio import call_off_loop
from qi_core.chat import _images
from qi_core.chat._inbox import Inbox, Sent, join_prompts
from qi_core.chat._view import Option, View
from qi_core.errors import QiError

if TYPE_CHECKING:
    from qi_core.chat._server import Server


class Chat:
    """One person's interactive conversation, on the runtime that `load_runtime` makes.

    The person can run any shell command and reach any file, so it is for the machine's own user.
    Call its methods on the event loop that `run` is on.

    Args:
        view: Draws what the chat has to show, and puts its questions.
        options: The keyword arguments for `load_runtime`, which is called in a thread: at the
            start, and for each `/reload`.
        open_session: Is given the runtime, and returns the session to start in. By default that
            is a new one, which is stored with its first prompt.
        keys: The names of the front end's keys, each with what it does, for `/hotkeys` to list.
    """

    def __init__(
        self,
        view: View,
        *,
        options: Mapping[str, Any] | None = None,
        open_session: Callable[[Runtime], Awaitable[Session]] | None = None,
        keys: Mapping[str, str] | None = None,
    ) -> None:
        self._view = view
        self._given = options or {}, open_session, keys or {}
        self._inbox = Inbox()
        self._server: Server | None = None
        """There once it has started."""
        self._starting: Server | None = None

    @property
    def session(self) -> Session | None:
        """The session that the user is in, or was in at the end. None until it has started."""
        return self._server.desk.session if self._server else None

    async def run(self) -> None:
        """Serve until `/quit` or a cancellation; then store what is unfinished, and close.

        Call it once. It raises what keeps the chat from starting, such as a `ConfigError`. Any
        later error is shown, and the chat goes on.
        """
        try:
            self._report()
            await call_off_loop(importlib.import_module, "qi_core.chat._server")
            from qi_core.chat._server import Server

            self._starting = Server(self._view, self._inbox, *self._given)
            async with self._starting as self._server:
                await self._server.serve()
        finally:
            self._inbox.close()

    def submit(self, prompt: str | Prompt, *, follow_up: bool = False, typed: bool = True) -> None:
        """Queue a prompt, a slash command or a `!command`, and return at once.

        What comes before the chat has started waits for that. Blank text is ignored, and so is
        all that comes after `run` has ended. During a turn a prompt steers it, and a `!command`,
        or a slash command that would change the session, waits for its end.

        Args:
            follow_up: The prompt waits for the end of a running turn, and does not steer it.
            typed: False for what the user has not written, such as the command behind a key. That
                stays out of the input history, and out of the transcript if it is a command.
        """
        given = Prompt(prompt) if isinstance(prompt, str) else prompt
        if given.text.strip():
            self._inbox.put(Sent(given, "typing" if typed else "key", follow_up))
            self._report()

    def interrupt(self) -> bool:
        """Stop the turn and any command, and give queued text back through `View.edit`.

        A change of model or mode that waits for the turn's end is still made. Returns whether
        anything was running or waiting.
        """
        was_waiting = bool(self._inbox.new)
        self._take_back(settings=False)
        return bool(self._server and self._server.interrupt()) or was_waiting

    def take_back(self) -> None:
        """Give all that the user has queued back through `View.edit`. The turn goes on."""
        self._take_back(settings=True)

    def _take_back(self, *, settings: bool) -> None:
        queued = self._server.withdraw(settings=settings) if self._server else []
        queued += (it.prompt for it in self._inbox.new if it.by == "typing")
        self._inbox.new.clear()
        if queued:
            self._view.edit(join_prompts(*queued))
        self._report()

    async def idle(self) -> None:
        """Wait until the chat has started and done all that was submitted, or has ended.

        That includes the answers to its dialogs, but not subagents in the background.
        """
        await self._inbox.idle.wait()

    async def earlier(self) -> Sequence[Block]:
        """Return the page of the transcript before those that the view has been given.

        Each call goes further back. The blocks are oldest first, and there are none at the start.
        """
        return await self._server.earlier() if self._server else []

    async def complete(self, text: str) -> tuple[int, Sequence[Option]]:
        """Complete the slash command or the `@path` that the text before the cursor ends in.

        Returns an index into the text, and the options, best first. To take one, replace the text
        from that index on with its `value`. There are none until the chat has started.
        """
        return await self._server.complete(text) if self._server else (0, [])

    def recall(self) -> Sequence[str]:
        """Return the input history, newest first. It is empty until the chat has started."""
        return self._server.desk.history.lines[::-1] if self._server else []

    async def dropped_images(self, pasted: str) -> Sequence[Attachment]:
        """Return the images if a paste is nothing but their absolute paths, and else none.

        That is what a terminal pastes for dropped files. If one cannot be read, the user is told.
        """
        return await self._images(_images.dropped, pasted)

    async def clipboard_images(self) -> Sequence[Attachment]:
        """Return the image on the clipboard. If there is none, the user is told."""
        return await self._images(_images.on_clipboard)

    async def _images(
        self, read: Callable[..., list[Attachment]], *given: str
    ) -> Sequence[Attachment]:
        try:
            return await asyncio.to_thread(read, *given)
        except QiError as error:
            self._view.show(Block(kind="error", title=plain(str(error))))
            return []

    def _report(self) -> None:
        if self._server:
            self._server.report_queue()
        elif self._starting:
            self._starting.desk.report(queued=self._inbox.starting().queued)
        else:
            self._view.report(self._inbox.starting())
