"""What a front end calls. It is light to import, so that an editor can be up before the rest."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qi_core._messages import Attachment, Prompt
from qi_core._runtime._runtime import Runtime
from qi_core._session import Session
from qi_core._tasks import call_off_loop
from qi_core._transcript import Block, plain
from qi_core.chat import _images
from qi_core.chat._inbox import Inbox, Sent, join_prompts
from qi_core.chat._view import Option, View
from qi_core.errors import QiError

if TYPE_CHECKING:
    from qi_core.chat._server import Server


class Chat:
    """One person's sessions with the runtime that `load_runtime` makes.

    They can run any shell command and reach any file, so it is for the machine's own user.

    Args:
        options: For `load_runtime`, which is called in a thread: at first, and for `/reload`.
        open_session: Returns the one to start in. By default that is a new one, which is stored
            only once the model has answered.
        keys: The front end's, each with what it does, for `/hotkeys`.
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
        """None until the chat has started."""
        return self._server.desk.session if self._server else None

    async def run(self) -> None:
        """Serve until `/quit` or a cancellation; then store what is unfinished, and close.

        Raises what keeps it from starting. Any later error is shown, and the chat goes on.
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
        """Take a prompt, a slash command or a `!command`, at any time.

        During a turn a prompt steers it, or as a `follow_up` waits for its end. So does a command
        that would change the session. What is not `typed`, such as the command behind a key, stays
        out of the input history, and out of the transcript if it is a command.
        """
        given = Prompt(prompt) if isinstance(prompt, str) else prompt
        if given.text.strip():
            self._inbox.put(Sent(given, "typing" if typed else "key", follow_up))
            self._report()

    def interrupt(self) -> bool:
        """Stop the turn and any command, and give back the queue. Returns whether there was any."""
        was_waiting = bool(self._inbox.new)
        self._take_back(settings=False)
        return bool(self._server and self._server.interrupt()) or was_waiting

    def take_back(self) -> None:
        """Give all that is queued back to the user, through `View.edit`."""
        self._take_back(settings=True)

    def _take_back(self, *, settings: bool) -> None:
        queued = self._server.withdraw(settings=settings) if self._server else []
        queued += (it.prompt for it in self._inbox.new if it.by == "typing")
        self._inbox.new.clear()
        if queued:
            self._view.edit(join_prompts(*queued))
        self._report()

    async def idle(self) -> None:
        """Wait until all that was submitted is done, dialogs included."""
        await self._inbox.idle.wait()

    async def earlier(self) -> Sequence[Block]:
        """Return the part of the transcript before what the view has, or nothing at its start."""
        return await self._server.earlier() if self._server else []

    async def complete(self, text: str) -> tuple[int, Sequence[Option]]:
        """Complete the command or the `@path` that a text ends in.

        Returns the place from which an option's value replaces the text, and the options.
        """
        return await self._server.complete(text) if self._server else (0, [])

    def recall(self) -> Sequence[str]:
        """Return the input history, newest first."""
        return self._server.desk.history.lines[::-1] if self._server else []

    async def dropped_images(self, pasted: str) -> Sequence[Attachment]:
        """Return the images, if a paste is nothing but their paths."""
        return await self._images(_images.dropped, pasted)

    async def clipboard_images(self) -> Sequence[Attachment]:
        """Return what is on the clipboard. If that is no image, the user is told."""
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
