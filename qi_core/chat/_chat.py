"""`Chat`, the object that a front end calls.

This module is quick to import, so that an editor can appear before the rest has loaded.
"""

import asyncio
import importlib
import io
import os
import shlex
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from qi_core import Attachment, Limits, Prompt, Runtime, Session
from qi_core._session.transcript import Block, printable
from qi_core._util.aio import call_off_loop
from qi_core._util.images import is_image_path
from qi_core.chat._queue import InputQueue, Submission, join_prompts
from qi_core.chat._view import Option, View
from qi_core.errors import InvalidInput, QiError

if TYPE_CHECKING:
    from qi_core.chat._controller import ChatController

_MAX_DROP_CHARS = 10_000


class Chat:
    """One person's interactive conversation, on a runtime that `load_runtime` makes.

    The user can run any shell command and reach any file, so a chat is only for the machine's own
    user. Call its methods on the event loop on which `run` is running.

    Args:
        view: Draws what the chat shows, and asks the chat's questions.
        options: The keyword arguments for `load_runtime`. That function is called in a thread, at
            the start and for each `/reload`.
        open_session: Takes the runtime, and returns the session to start in. The default is a new
            session, which is stored with its first prompt.
        keys: The front end's keys and what each one does, for `/hotkeys` to list.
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
        self._options = options or {}
        self._open_session = open_session
        self._keys = keys or {}
        self._queue = InputQueue()
        self._starting: ChatController | None = None
        """The controller, from the moment that it exists."""
        self._controller: ChatController | None = None
        """The same controller, once it has loaded the runtime and opened the session."""

    @property
    def session(self) -> Session | None:
        """The session that the user is in, or was in at the end. None until the chat starts."""
        return self._controller.state.session if self._controller else None

    async def run(self) -> None:
        """Run until `/quit` or a cancellation. Then store any unfinished work, and close.

        Call this once. It raises an error that keeps the chat from starting, such as a
        `ConfigError`. Any later error is shown in the view, and the chat continues.
        """
        try:
            self._report_queue()
            await call_off_loop(importlib.import_module, "qi_core.chat._controller")
            from qi_core.chat._controller import ChatController

            self._starting = ChatController(
                self._view, self._queue, self._options, self._open_session, self._keys
            )
            async with self._starting as controller:
                self._controller = controller
                await controller.serve()
        finally:
            self._queue.close()

    def submit(self, prompt: str | Prompt, *, follow_up: bool = False, typed: bool = True) -> None:
        """Queue a prompt, a slash command or a `!command`, and return at once.

        Input that arrives before the chat has started waits for the start. Blank text is ignored,
        and so is all input after `run` has ended. During a turn, a prompt steers the turn. A
        `!command`, or a slash command that would change the session, waits for the turn to end.

        Args:
            follow_up: Whether the prompt waits for a running turn to end, instead of steering it.
            typed: Pass False for input that the user did not write, such as the command behind a
                key. That input stays out of the input history, and a command also stays out of
                the transcript.
        """
        if isinstance(prompt, str):
            prompt = Prompt(prompt)
        if prompt.text.strip():
            self._queue.put(Submission(prompt, "typed" if typed else "key", follow_up=follow_up))
            self._report_queue()

    def interrupt(self) -> bool:
        """Stop the turn and any command, and give queued text back through `View.edit`.

        A change of a setting, such as the model or the mode, that waits for the end of the turn is
        still made. Returns whether anything was running or waiting.
        """
        was_waiting = bool(self._queue.new)
        self._take_back(include_settings=False)
        was_running = self._controller is not None and self._controller.interrupt()
        return was_running or was_waiting

    def take_back(self) -> None:
        """Give all that the user has queued back through `View.edit`. The turn continues."""
        self._take_back(include_settings=True)

    async def idle(self) -> None:
        """Wait until the chat has started and has handled all that was submitted, or has ended.

        This also waits for the answers to dialogs, but not for subagents in the background.
        """
        await self._queue.idle.wait()

    async def earlier(self) -> Sequence[Block]:
        """Return the page of the transcript that comes before the blocks that the view has.

        Each call goes further back. The blocks are oldest first. The result is empty once the
        start of the session is reached.
        """
        return await self._controller.earlier() if self._controller else []

    async def complete(self, text: str) -> tuple[int, Sequence[Option]]:
        """Complete the slash command or the `@path` at the end of the text before the cursor.

        Returns an index into the text, and the options with the best first. To apply an option,
        replace the text from that index on with the option's `value`. There are no options until
        the chat has started.
        """
        return await self._controller.complete(text) if self._controller else (0, [])

    def recall(self) -> Sequence[str]:
        """Return the input history, newest first. It is empty until the chat has started."""
        return self._controller.state.input_history.lines[::-1] if self._controller else []

    async def dropped_images(self, pasted: str) -> Sequence[Attachment]:
        """Return the images that a paste names, if it has nothing but their absolute paths.

        A terminal pastes such paths when files are dropped on it. If an image cannot be read, the
        view shows an error.
        """
        return await self._read_images(partial(_dropped_images, pasted))

    async def clipboard_images(self) -> Sequence[Attachment]:
        """Return the image on the clipboard. If there is none, the view shows an error."""
        return await self._read_images(_clipboard_images)

    async def _read_images(self, read: Callable[[], list[Attachment]]) -> Sequence[Attachment]:
        try:
            return await asyncio.to_thread(read)
        except QiError as error:
            self._view.show(Block(kind="error", title=printable(str(error))))
            return []

    def _take_back(self, *, include_settings: bool) -> None:
        prompts = []
        if self._controller:
            prompts = self._controller.withdraw(include_settings=include_settings)
        prompts += self._queue.withdraw_new()
        if prompts:
            self._view.edit(join_prompts(*prompts))
        self._report_queue()

    def _report_queue(self) -> None:
        if self._controller:
            self._controller.report_queue()
        elif self._starting:
            self._starting.state.update_status(queued=self._queue.starting_status().queued)
        else:
            self._view.report(self._queue.starting_status())


def _dropped_images(pasted: str) -> list[Attachment]:
    if len(pasted) > _MAX_DROP_CHARS:
        return []
    try:
        words = [pasted.strip()] if os.path.isfile(pasted.strip()) else shlex.split(pasted)
    except ValueError:
        return []
    paths = [
        unquote(word.removeprefix("file://")) if word.startswith("file://") else word
        for word in words
    ]
    if all(os.path.isabs(path) and is_image_path(path) and os.path.isfile(path) for path in paths):
        return [_read_image(path) for path in paths]
    return []


def _read_image(path: str) -> Attachment:
    try:
        with open(path, "rb") as file:
            # With one byte more than the limit, the runtime refuses an image that is cut here.
            data = file.read(Limits().prompt_image_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    return Attachment(os.path.basename(path), data)


def _clipboard_images() -> list[Attachment]:
    from PIL import Image, ImageGrab

    try:
        content = ImageGrab.grabclipboard()
    except (OSError, NotImplementedError):
        raise InvalidInput(
            "The clipboard cannot be read here. Install wl-paste or xclip, or drag the file in."
        ) from None
    if not isinstance(content, Image.Image):
        raise InvalidInput(
            "There is no image on the clipboard. For text, use the terminal's paste."
        )
    file = io.BytesIO()
    content.save(file, "PNG")
    return [Attachment("clipboard.png", file.getvalue())]
