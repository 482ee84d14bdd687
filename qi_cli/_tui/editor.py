"""Where the user writes."""

import re

from textual import events
from textual.binding import Binding
from textual.widgets import TextArea
from textual.widgets.text_area import Selection

from qi_core import Attachment, Prompt

_FOLDED_CHARS, _FOLDED_LINES = 2000, 15
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TOKEN = re.compile(r"\[(?:paste|image) \d+: [^\]\n]*\]")
_ACTIONS = {
    **{it.key: it.action for it in Binding.make_bindings(TextArea.BINDINGS)},
    "ctrl+b": "cursor_left",
    "ctrl+f": "cursor_right",
    "alt+b": "cursor_word_left",
    "alt+f": "cursor_word_right",
    "alt+d": "delete_word_right",
    "shift+backspace": "delete_left",
    "ctrl+underscore": "undo",
    "ctrl+minus": "undo",
    "ctrl+y": "yank(False)",
    "alt+y": "yank(True)",
}
_KILLS = ("ctrl+w", "ctrl+u", "ctrl+k", "alt+d", "alt+backspace", "ctrl+backspace")


class Editor(TextArea):
    """A long paste or an image stands in the text as a token, and goes when that is deleted."""

    def __init__(self, *, id: str, placeholder: str = "") -> None:
        super().__init__(id=id, highlight_cursor_line=False, placeholder=placeholder)
        self.cursor_blink = False
        self._tokens: dict[str, str | Attachment] = {}
        self._killed: list[str] = []

    @property
    def before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    @property
    def prompt(self) -> Prompt:
        def unfold(token: re.Match[str]) -> str:
            return held if isinstance(held := self._tokens.get(token[0]), str) else token[0]

        held = map(self._tokens.get, dict.fromkeys(_TOKEN.findall(self.text)))
        images = [it for it in held if isinstance(it, Attachment)]
        return Prompt(_TOKEN.sub(unfold, self.text), attachments=images)

    async def press(self, key: events.Key) -> None:
        """Do what a key means at once. By a binding it could fall behind the keys after it."""
        before, place = self.text, self.cursor_location
        self._spare_token(_ACTIONS.get(key.key, ""))
        if key.key in ("ctrl+j", "shift+enter"):
            self.type("\n")
        elif action := _ACTIONS.get(key.key):
            if action in ("undo", "redo"):  # Textual scrolls to the cursor, whose line may go
                self.cursor_location = 0, 0
            await self.run_action(action)
            if action in ("undo", "redo") and self.text == before:
                self.cursor_location = place
        elif key.is_printable and key.character and not key.key.startswith("alt+"):
            self.type(key.character)
        if key.key in _KILLS and (count := len(before) - len(self.text)):
            self._killed = [*self._killed[-20:], before[len(self.before_cursor) :][:count]]

    def _spare_token(self, action: str) -> None:
        """A token is deleted whole or not at all, and nothing is typed into it."""
        row, column = self.cursor_location
        for found in _TOKEN.finditer(self.document[row]) if self.selection.is_empty else ():
            start, end = found.span()
            if found[0] not in self._tokens or action.startswith("cursor"):
                continue
            is_near = not self.document[row][end:column].strip() and action == "delete_word_left"
            hit_from_right = (
                action.endswith("left") and start < column and (column <= end or is_near)
            )
            if hit_from_right or (action.endswith("right") and start <= column < end):
                self.selection = Selection((row, start), (row, max(end, column)))
            elif start < column < end:
                self.cursor_location = row, end

    def action_yank(self, older: bool) -> None:
        if older and self._killed and self.before_cursor.endswith(self._killed[-1]):
            start = len(self.before_cursor) - len(self._killed[-1])
            self._killed.insert(0, self._killed.pop())
            self.replace_from(start, self._killed[-1])
        elif self._killed and not older:
            self.type(self._killed[-1])

    def type(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def replace_from(self, start: int, text: str) -> None:
        lines = self.before_cursor[:start].split("\n")
        place = len(lines) - 1, len(lines[-1])
        self.replace(text, place, self.cursor_location, maintain_selection_offset=False)

    def paste(self, text: str) -> None:
        self._spare_token("")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if len(text) > _FOLDED_CHARS or text.count("\n") > _FOLDED_LINES or _UNSAFE.search(text):
            self._tokens[token := self._token("paste", f"{len(text):,} characters")] = text
            text = token
        self.type(text)

    def attach(self, image: Attachment) -> None:
        name = "".join(c for c in image.name if c.isprintable() and c != "]")
        self._tokens[token := self._token("image", name)] = image
        self.type(f"{token} ")

    def fill(self, prompt: Prompt) -> None:
        """Replace the text, in a way that can be undone."""
        self.history.checkpoint()
        self.clear()
        self.paste(
            re.sub(f"{_TOKEN.pattern} ?", "", prompt.text).rstrip()
            if prompt.attachments
            else prompt.text
        )
        for image in prompt.attachments:
            self.type(" ")
            self.attach(image)

    def _token(self, kind: str, label: str) -> str:
        return f"[{kind} {len(self._tokens) + 1}: {label}]"
