"""A dialog, which takes the editor's place while it waits."""

import asyncio
from contextlib import suppress

import attrs
from rich.columns import Columns
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import VerticalGroup

from qi_cli._tui._editor import Editor
from qi_cli._tui._footer import Lines
from qi_cli._tui._options import Options
from qi_cli._tui._painter import Painter
from qi_cli._tui._transcript import Transcript
from qi_core import Prompt
from qi_core.chat import Answer, Dialog

_REFRESH_SECONDS = 0.5
LINGER_SECONDS = 0.15
"""How long it stays after an answer, so that it does not flicker between two questions."""


class Panel(VerticalGroup):
    def __init__(self, painter: Painter) -> None:
        super().__init__()
        self.field = Editor(id="field")
        self._title, self._hints = Lines(painter), Lines(painter)
        self._body = Transcript(painter)
        self._options = Options(painter, id="options", most=12)
        self._dialog = Dialog(title="")
        self._answer: asyncio.Future[Answer | None] | None = None
        self._asking = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield from (self._title, self._body, self.field, self._options, self._hints)

    async def ask(self, dialog: Dialog) -> Answer | None:
        self._answer = answer = asyncio.Future[Answer | None]()
        self.field.fill(Prompt(dialog.text))
        self._body.reset((), following=dialog.refresh is not None)
        self._body.scroll_home(animate=False)
        self._present(dialog, dialog.selected)
        self._asking.set()
        try:
            while (
                dialog.refresh and not (await asyncio.wait([answer], timeout=_REFRESH_SECONDS))[0]
            ):
                chosen = self._options.chosen
                self._present(dialog := await dialog.refresh(), chosen.value if chosen else None)
            return await answer
        finally:
            self._asking.clear()

    async def is_asking(self) -> bool:
        """After an answer another question often comes at once, so this waits a little."""
        if self.display:
            await self.opened()
        return self._asking.is_set()

    async def opened(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                await self._asking.wait()

    def _present(self, dialog: Dialog, selected: str | None) -> None:
        self._dialog, height = dialog, self.app.size.height
        self._title.draw(Text(dialog.title, "bold"))
        for number, block in enumerate(dialog.body):
            self._body.show(block if block.key else attrs.evolve(block, key=str(number)))
        self._body.display, self.field.display = bool(dialog.body), bool(dialog.field)
        self._body.styles.max_height = max(height - 9 - min(len(dialog.options), 6), 3)
        self._options.most = max(min(12, height - 10), 3)
        self.field.placeholder = dialog.field
        self._search(selected)

    def _search(self, selected: str | None = None) -> None:
        dialog = self._dialog
        self._options.offer(found := dialog.matching(self.field.text), selected)
        keys = {
            **dialog.keys,
            "esc": dialog.escape,
            **({"pgup/pgdn": "scroll"} if dialog.body else {}),
        }
        pairs = (Text.assemble((key, "accent"), (f" {it}", "muted")) for key, it in keys.items())
        hints = Columns(pairs, padding=(0, 2))
        is_empty = not found and bool(dialog.options or (dialog.keys and not dialog.body))
        self._hints.draw(*[Text("  There is nothing to show.", "muted")] * is_empty, hints)

    def paste(self, text: str) -> None:
        if self._dialog.field:
            self.field.paste(text)
            self._search()

    async def press(self, key: events.Key) -> None:
        dialog, name, chosen = self._dialog, key.key, self._options.chosen
        value, text = chosen.value if chosen else "", self.field.prompt.text
        is_writing = bool(dialog.field) and not (dialog.options or dialog.keys)
        page = self._body.size.height - 1 or 1
        scrolls = {"pageup": -page, "pagedown": page, "end": 10**9} if dialog.body else {}
        scrolls |= (
            {"up": -1, "down": 1} if dialog.body and not (dialog.options or dialog.field) else {}
        )
        if name in dialog.keys or (name == "enter" and (chosen or is_writing)):
            self._give(Answer(key=name, value=value, text=text))
        elif name in ("escape", "ctrl+c"):
            self._give(None)
        elif name in scrolls and not (name == "end" and dialog.field):
            self._body.page(scrolls[name])
        elif not self._options.move(name) and dialog.field:
            await self.field.press(key)
            if self.field.prompt.text != text:
                self._search()

    def _give(self, answer: Answer | None) -> None:
        self._asking.clear()
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)
