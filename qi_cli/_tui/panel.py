"""A dialog, which takes the editor's place while it waits."""

import asyncio
import itertools
import time

from rich.columns import Columns
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import VerticalGroup

from qi_cli._tui.editor import Editor
from qi_cli._tui.footer import Lines
from qi_cli._tui.options import Options
from qi_cli._tui.painter import Painter
from qi_cli._tui.transcript import Transcript
from qi_core import Prompt
from qi_core.chat import Answer, Dialog

_TICK_SECONDS = 0.1
_TICKS = 4
"""Between two refreshes, and until the first option of a dialog that grants is highlighted."""
_DEAF_SECONDS = _TICKS * _TICK_SECONDS


class Panel(VerticalGroup):
    """In a dialog that grants something, stray typing goes to `editor`, and never answers."""

    def __init__(self, painter: Painter, editor: Editor) -> None:
        super().__init__()
        self._editor = editor
        self._arming = False
        """Whether the first option is still to be highlighted."""
        self.field = Editor(id="field")
        self._title, self._more, self._hints = Lines(painter), Lines(painter), Lines(painter)
        self._body = Transcript(painter)
        self._options = Options(painter, id="options", most=12)
        self._dialog = Dialog(title="")
        self._answer: asyncio.Future[Answer | None] | None = None
        self._is_asking = False
        self._deaf_until = 0.0

    def compose(self) -> ComposeResult:
        yield from (self._title, self._body, self._more, self.field, self._options, self._hints)

    async def ask(self, dialog: Dialog) -> Answer | None:
        self._answer = answer = asyncio.Future[Answer | None]()
        self.field.fill(Prompt(dialog.text))
        self._body.following = dialog.refresh is not None
        if not dialog.refresh:
            self._body.scroll_home(animate=False, immediate=True)
            self._body.following = False
        self._present(dialog, dialog.selected)
        self._arming = dialog.grants and not self._editor.text
        if dialog.grants:
            self._options.highlight(-1)
        self._is_asking = True
        self._deaf_until = time.monotonic() + dialog.grants * _DEAF_SECONDS
        try:
            for tick in itertools.count(1):
                if (await asyncio.wait([answer], timeout=_TICK_SECONDS))[0]:
                    break
                self._say_what_is_hidden()
                if tick % _TICKS == 0 and self._arming:
                    self._arming = False
                    self._options.highlight(0)
                if tick % _TICKS == 0 and dialog.refresh:
                    dialog, chosen = await dialog.refresh(), self._options.chosen
                    self._present(dialog, chosen.value if chosen else None)
            return answer.result()
        finally:
            self._is_asking = False

    async def settled(self) -> None:
        """Wait, between two questions, until there is the next or the panel has gone."""
        while self.display and not self._is_asking:
            await asyncio.sleep(0.01)

    def _present(self, dialog: Dialog, selected: str | None) -> None:
        is_changed, height = dialog.body != self._dialog.body, self.app.size.height
        self._dialog = dialog
        self._title.draw(Text(dialog.title, "bold"))
        if is_changed:
            self._body.reset(dialog.body, following=self._body.following)
        self._body.display, self.field.display = bool(dialog.body), bool(dialog.field)
        self._body.styles.max_height = max(height - 12 - min(len(dialog.options), 6), 2)
        self._options.most = max(min(12, height - 10), 3)
        self.field.placeholder = dialog.field
        self._more.draw()
        self._search(selected)

    def _say_what_is_hidden(self) -> None:
        lines = []
        if self._dialog.body and (below := round(self._body.max_scroll_y - self._body.scroll_y)):
            lines.append(Text(f"↓ {below:,} more lines: pgdn", "warn"))
        if self._dialog.grants and not (self._arming or self._options.chosen):
            lines.append(Text("Choose with up and down. What you type is kept for later.", "muted"))
        self._more.draw(*lines)

    def _search(self, selected: str | None = None) -> None:
        dialog = self._dialog
        self._options.offer(found := dialog.matching(self.field.text), selected)
        keys = {**dialog.keys, "esc": dialog.escape}
        pairs = (Text.assemble((key, "accent"), (f" {it}", "muted")) for key, it in keys.items())
        hints = Columns(pairs, padding=(0, 2))
        is_empty = not found and bool(dialog.options or (dialog.keys and not dialog.body))
        self._hints.draw(*[Text("  There is nothing to show.", "muted")] * is_empty, hints)

    def paste(self, text: str) -> None:
        if self._dialog.field:
            self.field.paste(text)
            self._search()
        elif self._dialog.grants:
            self._stray()
            self._editor.paste(text)

    async def press(self, key: events.Key) -> None:
        dialog, name, chosen = self._dialog, key.key, self._options.chosen
        value, text = chosen.value if chosen else "", self.field.prompt.text
        is_writing = bool(dialog.field) and not (dialog.options or dialog.keys)
        is_letter = len(name) == 1 and bool(text)  # of a search, once that has begun
        if (name in dialog.keys and not is_letter) or (name == "enter" and (chosen or is_writing)):
            self._give(Answer(key=name, value=value, text=text))
        elif name in ("escape", "ctrl+c"):
            self._give(None)
        elif lines := self._scrolls().get(name):
            self._body.page(lines)
        elif name in ("up", "down") and time.monotonic() < self._deaf_until:
            self._stray()
        elif self._options.move(name):
            self._arming = False
        elif dialog.field:
            await self.field.press(key)
            if self.field.prompt.text != text:
                self._search()
        elif dialog.grants and (key.is_printable or name == "backspace"):
            self._stray()
            await self._editor.press(key)

    def _stray(self) -> None:
        self._arming = False
        self._options.highlight(-1)

    def _scrolls(self) -> dict[str, int]:
        """Return by how many lines each key moves the body."""
        dialog, page = self._dialog, max(self._body.size.height - 1, 1)
        if not dialog.body:
            return {}
        alone = {"up": -1, "down": 1, "end": self._body.max_scroll_y}
        return {
            "pageup": -page,
            "pagedown": page,
            **({} if dialog.options or dialog.field else alone),
        }

    def _give(self, answer: Answer | None) -> None:
        self._is_asking = False
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)
