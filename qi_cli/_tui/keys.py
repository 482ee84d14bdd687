"""Keyboard handling while the editor is shown. During a dialog, `panel` gets the keys."""

import asyncio
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import attrs
from textual import events

from qi_core import Prompt
from qi_core.chat import Block, Dialog, Option

if TYPE_CHECKING:
    from qi_cli._tui.app import ChatApp

KEY_HELP = {
    "enter": "Send. During a turn, steer it",
    "alt+enter, ctrl+q": "Send once the turn has ended",
    "alt+up": "Take back what is queued",
    "shift+enter, ctrl+j": "Add a line",
    "tab": "Complete a command or an @path",
    "up, down, ctrl+r": "Recall earlier input; search it",
    "escape": "Interrupt. Twice on an empty editor: the session's tree",
    "ctrl+c": "Clear the editor, or else interrupt; twice: quit",
    "ctrl+d": "Quit, if the editor is empty",
    "ctrl+z": "Suspend",
    "ctrl+o": "Expand the tool cards. A click expands one",
    "ctrl+t": "Show or hide thinking",
    "shift+tab": "The next thinking level",
    "alt+p, f2": "Plan mode on or off",
    "ctrl+l": "Choose a model",
    "ctrl+p, ctrl+shift+p": "The next model; the one before",
    "ctrl+a": "Watch the subagents, if the editor is empty",
    "ctrl+x": "Copy the last answer. Dragging copies any text",
    "ctrl+g": "Write in $VISUAL or $EDITOR",
    "ctrl+v, alt+v": "Attach the image on the clipboard",
    "pageup, pagedown": "Scroll",
    "ctrl+b/f/w/u/k/y, alt+b/f/d/y, ctrl+-": "Move, cut, paste and undo, as in Emacs",
}
_KEY_COMMANDS = {
    "shift+tab": "/thinking next",
    "alt+p": "/mode toggle",
    "f2": "/mode toggle",
    "ctrl+l": "/model",
    "ctrl+p": "/model next",
    "ctrl+shift+p": "/model previous",
    "ctrl+x": "/copy",
}
_DOUBLE_PRESS_SECONDS = {"escape": 0.6, "ctrl+c": 2}


class KeyHandler:
    """Runs the action that a key is bound to, and passes any other key to the editor."""

    def __init__(self, app: "ChatApp") -> None:
        self.typed_at = 0.0
        self._app = app
        self._chat = app.chat
        self._editor = app.editor
        self._double_press_key: str | None = None
        """The last key, if pressing it again before the deadline has another meaning."""
        self._double_press_deadline = 0.0
        self._is_double_press = False
        self._completion_text = ""
        """The text before the cursor for which the completions were computed."""
        self._completion_start = 0
        """The offset in that text from which a completion replaces it."""
        self._history_index = -1
        """The position of the recalled line in the history, or -1 for the user's own draft."""
        self._draft = Prompt("")
        self._actions: dict[str, Callable[[], Awaitable[None] | None]] = {
            "enter": self._send,
            "alt+enter": lambda: self._send(follow_up=True),
            "ctrl+q": lambda: self._send(follow_up=True),
            "alt+up": self._chat.take_back,
            "tab": self._accept_completion,
            "escape": self._on_escape,
            "ctrl+c": self._on_ctrl_c,
            "ctrl+z": app.suspend_process,
            "ctrl+o": self._toggle_tool_output,
            "ctrl+t": self._toggle_thinking,
            "ctrl+g": self._open_external_editor,
            "ctrl+r": self._open_search,
            **dict.fromkeys(("ctrl+v", "alt+v", "ctrl+shift+v"), self._attach_clipboard),
            "pageup": lambda: app.transcript.scroll_lines(2 - app.transcript.size.height),
            "pagedown": lambda: app.transcript.scroll_lines(app.transcript.size.height - 2),
        }

    async def apply_key(self, key: events.Key) -> None:
        app = self._app
        name = key.key
        before = self._editor.before_cursor
        is_in_time = time.monotonic() < self._double_press_deadline
        self._is_double_press = name == self._double_press_key and is_in_time
        self._double_press_key = None
        if app.completions.move_highlight(name) or self._browse_history(name):
            return
        if name == "ctrl+d" and not self._editor.text:
            app.exit()
        elif name == "ctrl+a" and not self._editor.text:
            self._chat.submit("/agents", typed=False)
        elif name in _KEY_COMMANDS:
            self._chat.submit(_KEY_COMMANDS[name], typed=False)
        elif action := self._actions.get(name):
            if awaitable := action():
                await awaitable
        else:
            await self._editor.apply_key(key)
            self.typed_at = time.monotonic()
        if self._editor.before_cursor != before:
            self._history_index = -1
            app.run_worker(cast(Any, self._update_completions), group="completion", exclusive=True)

    async def paste(self, text: str) -> None:
        """Paste text, or attach images if the text is the paths of dropped image files."""
        images = await self._chat.dropped_images(text)
        for image in images:
            self._editor.attach(image)
        if not images:
            self._editor.paste(text)
        self.typed_at = time.monotonic()
        self._app.completions.clear()

    async def _send(self, *, follow_up: bool = False) -> None:
        if self._enter_accepts_completion():
            await self._accept_completion()
            return
        self._chat.submit(self._editor.prompt, follow_up=follow_up)
        self._editor.set_prompt(Prompt(""))
        self._app.completions.clear()
        self._app.transcript.following = True

    def _enter_accepts_completion(self) -> bool:
        """Return whether Enter should complete a word rather than send the prompt.

        Most words match some option loosely, so Enter takes only an option that is surely meant.
        """
        completions = self._app.completions
        option = completions.highlighted
        if not option or self._completion_text != self._editor.before_cursor:
            return False
        if completions.index != 0:  # The user has moved the highlight.
            return True
        word = self._completion_text[self._completion_start :].lower()
        completed = option.value.strip().lower()
        if word in ("@", completed):
            return False
        starts_file_name = word.startswith("@") and f"/{word[1:]}" in completed
        return completed.startswith(word) or starts_file_name

    async def _update_completions(self) -> None:
        text = self._editor.before_cursor
        start, options = await self._chat.complete(text)
        if text == self._editor.before_cursor and not self._app.panel.display:
            self._completion_text = text
            self._completion_start = start
            self._app.completions.set_options(options)

    async def _accept_completion(self) -> None:
        completions = self._app.completions
        if self._completion_text != self._editor.before_cursor or not completions.options:
            await self._update_completions()
        if option := completions.highlighted:
            self._editor.replace_from(self._completion_start, option.value)
            completions.clear()

    def _browse_history(self, key: str) -> bool:
        """Recall an older or newer input for Up or Down, and return whether the key was used."""
        if key not in ("up", "down"):
            return False
        editor = self._editor
        history = self._chat.recall()
        if key == "up":
            index = self._history_index + 1
            is_at_edge = editor.navigator.is_first_wrapped_line(editor.cursor_location)
        else:
            index = self._history_index - 1
            is_at_edge = editor.navigator.is_last_wrapped_line(editor.cursor_location)
        is_browsing = self._history_index >= 0
        if not (history and -1 <= index < len(history) and (is_at_edge or is_browsing)):
            return False
        if not is_browsing:
            self._draft = editor.prompt
        self._history_index = index
        editor.set_prompt(self._draft if index < 0 else Prompt(history[index]))
        return True

    async def _search_history(self) -> None:
        options = [Option(line, line) for line in self._chat.recall()]
        dialog = Dialog(
            title="Input history", options=options, field="Search", keys={"tab": "take"}
        )
        self.typed_at = 0  # The dialog need not wait for a pause in typing.
        answer = await self._app.ask(dialog)
        if answer and answer.value:
            self._editor.set_prompt(Prompt(answer.value))

    async def _open_search(self) -> None:
        worker = self._app.run_worker(self._search_history())
        # Wait for the dialog, so that the next keys go to it.
        while not (self._app.panel.display or worker.is_finished):
            await asyncio.sleep(0.01)

    def _on_escape(self) -> None:
        action = self._app.settings.double_escape_action
        if self._app.completions.options:
            self._app.completions.clear()
        elif self._chat.interrupt() or self._editor.text or action == "none":
            pass
        elif self._is_double_press:
            self._chat.submit(f"/{action}", typed=False)
        else:
            self._expect_second_press("escape")

    def _on_ctrl_c(self) -> None:
        if self._editor.text:
            self._editor.set_prompt(Prompt(""))
        elif self._is_double_press:
            self._app.exit()
        elif not self._chat.interrupt():
            self._app.hint("Press ctrl+c again to quit")
        self._expect_second_press("ctrl+c")

    def _expect_second_press(self, key: str) -> None:
        self._double_press_key = key
        self._double_press_deadline = time.monotonic() + _DOUBLE_PRESS_SECONDS[key]

    def _toggle_tool_output(self) -> None:
        painter = self._app.painter
        painter.expands_all = not painter.expands_all
        self._app.hint("Tool output is shown" if painter.expands_all else "Tool output is hidden")
        self._app.transcript.paint()

    def _toggle_thinking(self) -> None:
        painter = self._app.painter
        painter.shows_thinking = not painter.shows_thinking
        self._app.hint("Thinking is shown" if painter.shows_thinking else "Thinking is hidden")
        self._app.transcript.paint()

    async def _attach_clipboard(self) -> None:
        for image in await self._chat.clipboard_images():
            self._editor.attach(image)

    async def _open_external_editor(self) -> None:
        program = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        prompt = self._editor.prompt
        with tempfile.TemporaryDirectory() as folder, self._app.suspended():
            file = Path(folder, "prompt.md")
            try:
                file.write_text(prompt.text, "utf-8", "replace")
                # The editor is awaited in a thread, so that a running turn continues.
                await asyncio.to_thread(subprocess.check_call, [*shlex.split(program), file])
                text = file.read_text("utf-8-sig", "replace").rstrip("\n")
                self._editor.set_prompt(attrs.evolve(prompt, text=text))
            except (OSError, ValueError, subprocess.CalledProcessError):
                problem = f"{program!r} did not edit the prompt. Check $VISUAL or $EDITOR."
                self._app.show(Block(kind="error", title=problem))
