"""The text editor in which the user writes a prompt."""

import re

from textual import events
from textual.binding import Binding
from textual.widgets import TextArea
from textual.widgets.text_area import Selection

from qi_core import Attachment, Prompt

_MAX_PASTE_CHARS = 2000
_MAX_PASTE_LINES = 15
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TOKEN = re.compile(r"\[(?:paste|image) \d+: [^\]\n]*\]")
_ACTIONS = {
    **{binding.key: binding.action for binding in Binding.make_bindings(TextArea.BINDINGS)},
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
_KILL_KEYS = ("ctrl+w", "ctrl+u", "ctrl+k", "alt+d", "alt+backspace", "ctrl+backspace")
"""The keys whose deleted text goes to the kill ring, as in Emacs."""


class Editor(TextArea):
    """A text area with Emacs keys, in which long pastes and images appear as short tokens.

    Deleting a token removes its paste or image from the prompt.
    """

    def __init__(self, *, id: str, placeholder: str = "") -> None:
        super().__init__(id=id, highlight_cursor_line=False, placeholder=placeholder)
        self.cursor_blink = False
        self._tokens: dict[str, str | Attachment] = {}
        self._kill_ring: list[str] = []

    @property
    def before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    @property
    def prompt(self) -> Prompt:
        """The text with its pastes expanded, and the images whose tokens are still in it."""

        def expand(match: re.Match[str]) -> str:
            content = self._tokens.get(match[0])
            return content if isinstance(content, str) else match[0]

        unique_tokens = dict.fromkeys(_TOKEN.findall(self.text))
        contents = [self._tokens.get(token) for token in unique_tokens]
        images = [content for content in contents if isinstance(content, Attachment)]
        return Prompt(_TOKEN.sub(expand, self.text), attachments=images)

    async def apply_key(self, key: events.Key) -> None:
        """Apply a key at once. Through a Textual binding, it could run after later keys."""
        old_text = self.text
        action = _ACTIONS.get(key.key, "")
        self._protect_token(action)
        if key.key in ("ctrl+j", "shift+enter"):
            self.type_text("\n")
        elif action in ("undo", "redo"):
            # Textual scrolls to the cursor, whose line the action may remove.
            old_location = self.cursor_location
            self.cursor_location = 0, 0
            await self.run_action(action)
            if self.text == old_text:
                self.cursor_location = old_location
        elif action:
            await self.run_action(action)
        elif key.is_printable and key.character and not key.key.startswith("alt+"):
            self.type_text(key.character)
        if key.key in _KILL_KEYS and (length := len(old_text) - len(self.text)):
            start = len(self.before_cursor)
            self._kill_ring = [*self._kill_ring[-20:], old_text[start : start + length]]

    def _protect_token(self, action: str) -> None:
        """Before an edit, select a token that it would cut, or move the cursor out of the token."""
        if not self.selection.is_empty or action.startswith("cursor"):
            return
        row, column = self.cursor_location
        line = self.document[row]
        for match in _TOKEN.finditer(line):
            if match[0] not in self._tokens:
                continue
            start, end = match.span()
            # Deleting a word also reaches the token across spaces.
            reaches_end = column <= end or (
                action == "delete_word_left" and not line[end:column].strip()
            )
            deletes_leftwards = action.endswith("left") and start < column and reaches_end
            deletes_rightwards = action.endswith("right") and start <= column < end
            if deletes_leftwards or deletes_rightwards:
                self.selection = Selection((row, start), (row, max(end, column)))
            elif start < column < end:
                self.cursor_location = row, end

    def action_yank(self, older: bool) -> None:
        """Insert the last killed text, or with `older` swap it for the one killed before."""
        if older and self._kill_ring and self.before_cursor.endswith(self._kill_ring[-1]):
            start = len(self.before_cursor) - len(self._kill_ring[-1])
            self._kill_ring.insert(0, self._kill_ring.pop())
            self.replace_from(start, self._kill_ring[-1])
        elif self._kill_ring and not older:
            self.type_text(self._kill_ring[-1])

    def type_text(self, text: str) -> None:
        """Insert text at the cursor, in place of any selection."""
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def replace_from(self, start: int, text: str) -> None:
        """Replace the text from the offset `start` up to the cursor."""
        lines = self.before_cursor[:start].split("\n")
        location = len(lines) - 1, len(lines[-1])
        self.replace(text, location, self.cursor_location, maintain_selection_offset=False)

    def paste(self, text: str) -> None:
        """Insert text, as a token if it is long or has control characters."""
        self._protect_token("")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        is_long = len(text) > _MAX_PASTE_CHARS or text.count("\n") > _MAX_PASTE_LINES
        if is_long or _CONTROL.search(text):
            text = self._add_token("paste", f"{len(text):,} characters", text)
        self.type_text(text)

    def attach(self, image: Attachment) -> None:
        name = "".join(char for char in image.name if char.isprintable() and char != "]")
        token = self._add_token("image", name, image)
        self.type_text(f"{token} ")

    def set_prompt(self, prompt: Prompt) -> None:
        """Replace the text, in a way that can be undone."""
        self.history.checkpoint()
        self.clear()
        text = prompt.text
        if prompt.attachments:  # The images get new tokens below.
            text = re.sub(f"{_TOKEN.pattern} ?", "", text).rstrip()
        self.paste(text)
        for image in prompt.attachments:
            self.type_text(" ")
            self.attach(image)

    def _add_token(self, kind: str, label: str, content: str | Attachment) -> str:
        token = f"[{kind} {len(self._tokens) + 1}: {label}]"
        self._tokens[token] = content
        return token
