"""A list of blocks that scrolls. Each is painted once, and only the visible lines are drawn."""

import itertools
import time
from collections.abc import Awaitable, Callable, Sequence

import attrs
from rich.cells import cell_len
from rich.style import Style
from textual import events
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip

from qi_cli._tui.painter import Painter
from qi_core.chat import Block

_FRAME_SECONDS = 1 / 30
_COMPACT = ("tool", "note", "warning")
_BLANK = Strip([])


@attrs.define(eq=False)
class _Item:
    block: Block
    flipped: bool = False
    """Whether a click has made it the opposite of the others."""
    lines: Sequence[Strip] = ()
    painted: tuple[int, bool] | None = None
    """The width of those lines, and whether they show it open."""


class Transcript(ScrollView, can_focus=False):
    """`earlier` returns what comes before the top.

    With `hand_over`, the lines of finished blocks go there, and are not kept.
    """

    def __init__(
        self,
        painter: Painter,
        *,
        earlier: Callable[[], Awaitable[Sequence[Block]]] | None = None,
        hand_over: Callable[[Sequence[Strip]], None] | None = None,
    ) -> None:
        super().__init__()
        self.following = True
        """Whether it stays at the end."""
        self._painter, self._earlier, self._hand_over = painter, earlier, hand_over
        self._items: list[_Item] = []
        self._keyed: dict[str, _Item] = {}
        self._rows: list[tuple[Strip, _Item]] = []
        self._above: _Item | None = None
        """The last that was handed over."""
        self._due = self._paging = False
        self._pause = _FRAME_SECONDS

    def reset(self, blocks: Sequence[Block], *, following: bool = True) -> None:
        self._items, self._keyed, self.following = [], {}, following
        for block in blocks:
            self.show(block)
        self.repaint()

    def show(self, block: Block) -> None:
        if item := self._keyed.get(block.key):
            if item.block != block:
                item.block, item.painted = block, None
        else:
            self._items.append(item := _Item(block))
            if block.key:
                self._keyed[block.key] = item
        self.repaint()

    def repaint(self) -> None:
        """Do so soon. A stream that is costly to paint gets fewer frames."""
        if not self._due and self.is_running:
            self._due = True
            self.set_timer(self._pause, self.paint)

    def paint(self) -> None:
        began, self._due = time.monotonic(), False
        self.hand_over_finished()
        self._rows = self._rows_of(self._items)
        self.virtual_size = Size(0, len(self._rows))
        self.refresh(layout=True)
        self.call_after_refresh(self._follow)
        self._pause = min(max(_FRAME_SECONDS, 3 * (time.monotonic() - began)), 2)

    def hand_over_finished(self) -> None:
        if self._hand_over:
            done = [*itertools.takewhile(lambda it: not it.block.running, self._items)]
            del self._items[: len(done)]
            self._keyed = {it.block.key: it for it in self._items if it.block.key}
            if rows := self._rows_of(done):
                self._above = rows[-1][1]
                self._hand_over([line for line, _ in rows])

    def _rows_of(self, items: Sequence[_Item]) -> list[tuple[Strip, _Item]]:
        rows, above = list[tuple[Strip, _Item]](), self._above
        width = self.app.size.width - 1  # for the scroll bar
        for item in items:
            look = width, self._painter.is_open(item.block) != item.flipped
            if item.painted != look:
                item.lines, item.painted = self._painter.paint(item.block, *look), look
            if item.lines:
                if above and not all(it.block.kind in _COMPACT for it in (above, item)):
                    rows.append((_BLANK, item))
                rows += ((line, item) for line in item.lines)
                above = item
        return rows

    def _follow(self) -> None:
        if self.following:
            self.scroll_to(y=self.max_scroll_y, animate=False, immediate=True)

    def page(self, lines: int) -> None:
        """Scroll down by that much, or up."""
        self.scroll_to(y=self.scroll_y + lines, animate=False, immediate=True)
        if lines < 0:
            self._page_at_top()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.following = new_value >= self.max_scroll_y or (
            self.following and new_value > old_value
        )
        if not self.following:
            self._page_at_top()

    def _page_at_top(self) -> None:
        if not self.scroll_y and self._earlier and not self._paging:
            self._paging = True
            self.call_next(self._add_earlier, self._earlier)

    async def _add_earlier(self, earlier: Callable[[], Awaitable[Sequence[Block]]]) -> None:
        if blocks := await earlier():
            self._items[:0], self.following, before = [*map(_Item, blocks)], False, len(self._rows)
            self.paint()
            self.scroll_to(y=len(self._rows) - before, animate=False)
        self._paging = False

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop().prevent_default()
        self.page(-3)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop().prevent_default()
        self.page(3)

    def on_resize(self) -> None:
        self.repaint()

    def on_click(self, event: events.Click) -> None:
        for _, item in self._rows[event.y + self.scroll_offset.y :][:1]:
            if (item.block.folded or item.block.kind == "thinking") and not self.text_selection:
                item.flipped = not item.flipped
                self.paint()

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        lines = [line.text.rstrip() for line, _ in self._rows]
        spans = ((line, selection.get_span(y)) for y, line in enumerate(lines))
        parts = [line[span[0] : None if span[1] < 0 else span[1]] for line, span in spans if span]
        return "\n".join(parts), "\n"

    def render_line(self, y: int) -> Strip:
        y, paper = y + self.scroll_offset.y, self.rich_style
        line = self._rows[y][0] if y < len(self._rows) else _BLANK
        if self.text_selection and (span := self.text_selection.get_span(y)):
            start, end = (cell_len(line.text[: it if it >= 0 else None]) for it in span)
            marked = line.crop(start, end).apply_style(Style(reverse=True))
            line = Strip.join([line.crop(0, start), marked, line.crop(end)])
        return line.apply_style(paper).crop_extend(0, self.size.width, paper).apply_offsets(0, y)
