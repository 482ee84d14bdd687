"""A few lines of a list of options, however long that is."""

from collections.abc import Sequence

from rich.text import Text
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from qi_cli._tui.painter import Painter
from qi_core.chat import Option

_DEEPEST = 8


class Options(Widget):
    def __init__(self, painter: Painter, *, id: str, most: int) -> None:
        super().__init__(id=id)
        self.options: Sequence[Option] = ()
        self.place = 0
        """That of the highlight, or -1 for none."""
        self.most = most
        self._painter = painter

    @property
    def chosen(self) -> Option | None:
        return self.options[self.place] if self.options and self.place >= 0 else None

    def offer(self, options: Sequence[Option], selected: str | None = None) -> None:
        self.options = options
        self.place = next((n for n, it in enumerate(options) if it.value == selected), 0)
        self.display = bool(options)
        self.refresh(layout=True)

    def highlight(self, place: int) -> None:
        self.place = place
        self.refresh()

    def move(self, key: str) -> bool:
        """Return whether the key is one that moves the highlight."""
        steps = {"up": -1, "down": 1, "pageup": -self.most, "pagedown": self.most}
        if not (self.options and key in steps):
            return False
        place, count = self.place + steps[key], len(self.options)
        if self.place < 0:
            place = 0 if key == "down" else count - 1
        self.place = place % count if abs(steps[key]) == 1 else max(min(place, count - 1), 0)
        self.refresh()
        return True

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return min(len(self.options), self.most)

    def render_line(self, y: int) -> Strip:
        width, height = self.size
        top = max(min(self.place - height // 2, len(self.options) - height), 0)
        shown = self.options[top : top + height]
        line = self._line(shown, y, top + y == self.place) if y < len(shown) else Text()
        if len(self.options) > height and top + y == self.place:
            count = f" {self.place + 1:,}/{len(self.options):,}"
            line.truncate(width - len(count), overflow="ellipsis", pad=True)
            line.append(count, "muted")
        line.truncate(width, overflow="ellipsis")
        drawn = [*self._painter.draw(line, width), Strip([])][0]
        return drawn.apply_style(self.rich_style).crop_extend(0, width, self.rich_style)

    def _line(self, shown: Sequence[Option], y: int, is_chosen: bool) -> Text:
        least, marks = min(it.depth for it in shown), any(it.current for it in shown)

        def label(it: Option) -> Text:
            indent = "  " * min(it.depth - least, _DEEPEST)
            mark = ("* " if it.current else "  ") * marks
            return Text.assemble((mark + indent, "muted"), (it.label, "strike" if it.gone else ""))

        name = label(shown[y])
        if shown[y].detail:
            room = min(max(label(it).cell_len for it in shown), self.size.width * 3 // 5)
            name.truncate(room, overflow="ellipsis", pad=True)
        name.style = "chosen" if is_chosen else ""
        pointer = ("❯ " if is_chosen else "  ", "chosen")  # noqa: RUF001
        detail = (f"  {shown[y].detail}" if shown[y].detail else "", "muted")
        return Text.assemble(pointer, name, detail, no_wrap=True)
