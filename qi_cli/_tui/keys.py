"""What the keys do while the editor has them."""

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
    from qi_cli._tui.app import Qi

HELP = {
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
_COMMANDS = {
    "shift+tab": "/thinking next",
    "alt+p": "/mode toggle",
    "f2": "/mode toggle",
    "ctrl+l": "/model",
    "ctrl+p": "/model next",
    "ctrl+shift+p": "/model previous",
    "ctrl+x": "/copy",
}
_TWICE_SECONDS = {"escape": 0.6, "ctrl+c": 2}


class Keys:
    def __init__(self, app: "Qi") -> None:
        self.typed_at = 0.0
        self._app, self._chat, self._editor = app, app.chat, app.editor
        self._armed: tuple[str, float] | None = None
        """A key that does more if it comes again, and until when."""
        self._twice = False
        self._completed = ("", 0)
        """The text that the completions are for, and where they start in it."""
        self._recalled, self._draft = -1, Prompt("")
        self._actions: dict[str, Callable[[], Awaitable[None] | None]] = {
            "enter": self._send,
            "alt+enter": lambda: self._send(follow_up=True),
            "ctrl+q": lambda: self._send(follow_up=True),
            "alt+up": self._chat.take_back,
            "tab": self._accept,
            "escape": self._escape,
            "ctrl+c": self._cancel,
            "ctrl+z": app.pause,
            "ctrl+o": lambda: self._toggle("expanded"),
            "ctrl+t": lambda: self._toggle("thinking"),
            "ctrl+g": self._edit_outside,
            "ctrl+r": self._open_search,
            **dict.fromkeys(("ctrl+v", "alt+v", "ctrl+shift+v"), self._attach_clipboard),
            "pageup": lambda: app.transcript.page(2 - app.transcript.size.height),
            "pagedown": lambda: app.transcript.page(app.transcript.size.height - 2),
        }

    async def press(self, key: events.Key) -> None:
        app, name, before = self._app, key.key, self._editor.before_cursor
        armed, self._armed = self._armed, None
        self._twice = bool(armed and armed[0] == name and time.monotonic() < armed[1])
        if app.completions.move(name) or self._recall(name):
            return
        if name == "ctrl+d" and not self._editor.text:
            app.exit()
        elif name in _COMMANDS or (name == "ctrl+a" and not self._editor.text):
            self._chat.submit(_COMMANDS.get(name, "/agents"), typed=False)
        elif action := self._actions.get(name):
            if work := action():
                await work
        else:
            await self._editor.press(key)
            self.typed_at = time.monotonic()
        if self._editor.before_cursor != before:
            self._recalled = -1
            app.run_worker(cast(Any, self._complete), group="completion", exclusive=True)

    async def paste(self, text: str) -> None:
        for image in (images := await self._chat.dropped_images(text)):
            self._editor.attach(image)
        if not images:
            self._editor.paste(text)
        self.typed_at = time.monotonic()
        self._app.completions.offer(())

    async def _send(self, *, follow_up: bool = False) -> None:
        completions, (text, start) = self._app.completions, self._completed
        if (option := completions.chosen) and text == self._editor.before_cursor:
            word, whole = text[start:].lower(), option.value.strip().lower()
            # Most words match something loosely, so Enter takes only what is surely meant.
            is_begun = whole.startswith(word) or (word[:1] == "@" and f"/{word[1:]}" in whole)
            if completions.place or (is_begun and whole != word and word != "@"):
                return await self._accept()
        self._chat.submit(self._editor.prompt, follow_up=follow_up)
        self._editor.fill(Prompt(""))
        completions.offer(())
        self._app.transcript.following = True
        return None

    async def _complete(self) -> None:
        start, options = await self._chat.complete(text := self._editor.before_cursor)
        if text == self._editor.before_cursor and not self._app.panel.display:
            self._completed = text, start
            self._app.completions.offer(options)

    async def _accept(self) -> None:
        if self._completed[0] != self._editor.before_cursor or not self._app.completions.options:
            await self._complete()
        if option := self._app.completions.chosen:
            self._editor.replace_from(self._completed[1], option.value)
            self._app.completions.offer(())

    def _recall(self, key: str) -> bool:
        """Return whether the key was one that goes through the history."""
        editor, lines = self._editor, self._chat.recall() if key in ("up", "down") else ()
        is_at_edge = (
            editor.navigator.is_first_wrapped_line(editor.cursor_location)
            if key == "up"
            else editor.navigator.is_last_wrapped_line(editor.cursor_location)
        )
        place = self._recalled + (1 if key == "up" else -1)
        if not (lines and -1 <= place < len(lines) and (is_at_edge or self._recalled >= 0)):
            return False
        self._draft = editor.prompt if self._recalled < 0 else self._draft
        self._recalled = place
        editor.fill(self._draft if place < 0 else Prompt(lines[place]))
        return True

    async def _search_history(self) -> None:
        options = [Option(it, it) for it in self._chat.recall()]
        dialog = Dialog(
            title="Input history", options=options, field="Search", keys={"tab": "take"}
        )
        self.typed_at = 0
        if (answer := await self._app.ask(dialog)) and answer.value:
            self._editor.fill(Prompt(answer.value))

    async def _open_search(self) -> None:
        searching = self._app.run_worker(self._search_history())
        while not (self._app.panel.display or searching.is_finished):  # for the keys after it
            await asyncio.sleep(0.01)

    def _escape(self) -> None:
        action = self._app.settings.double_escape_action
        if self._app.completions.options:
            self._app.completions.offer(())
        elif self._chat.interrupt() or self._editor.text or action == "none":
            pass
        elif self._twice:
            self._chat.submit(f"/{action}", typed=False)
        else:
            self._arm("escape")

    def _cancel(self) -> None:
        if self._editor.text:
            self._editor.fill(Prompt(""))
        elif self._twice:
            self._app.exit()
        elif not self._chat.interrupt():
            self._app.hint("Press ctrl+c again to quit")
        self._arm("ctrl+c")

    def _arm(self, key: str) -> None:
        self._armed = key, time.monotonic() + _TWICE_SECONDS[key]

    def _toggle(self, name: str) -> None:
        painter = self._app.painter
        setattr(painter, name, on := not getattr(painter, name))
        what = "Tool output" if name == "expanded" else "Thinking"
        self._app.hint(f"{what} is {'shown' if on else 'hidden'}")
        self._app.transcript.paint()

    async def _attach_clipboard(self) -> None:
        for image in await self._chat.clipboard_images():
            self._editor.attach(image)

    async def _edit_outside(self) -> None:
        program, prompt = (
            os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi",
            self._editor.prompt,
        )
        with tempfile.TemporaryDirectory() as folder, self._app.stepped_aside():
            file = Path(folder, "prompt.md")
            try:
                file.write_text(prompt.text, "utf-8", "replace")
                # In a thread, so that a turn goes on meanwhile.
                await asyncio.to_thread(subprocess.check_call, [*shlex.split(program), file])
                text = file.read_text("utf-8-sig", "replace").rstrip("\n")
                self._editor.fill(attrs.evolve(prompt, text=text))
            except (OSError, ValueError, subprocess.CalledProcessError):
                problem = f"{program!r} did not edit the prompt. Check $VISUAL or $EDITOR."
                self._app.show(Block(kind="error", title=problem))
