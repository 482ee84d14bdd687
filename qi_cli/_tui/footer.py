"""The chat's status: the progress lines above the editor, and the footer below it."""

import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from qi_cli._output import compact_number
from qi_cli._tui.painter import Painter, single_line
from qi_core.chat import Status

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TASK_MARKS = {"completed": ("✓ ", "muted"), "in_progress": ("▶ ", "accent")}
_MAX_LISTED = 4


class Lines(Widget):
    """A widget that shows text in the painter's styles, and is as tall as that text."""

    def __init__(self, painter: Painter, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._painter = painter
        self._parts: Sequence[RenderableType] = ()
        self._lines_by_width: dict[int, list[Strip]] = {}

    def draw(self, *parts: RenderableType) -> None:
        """Replace the content. With no parts, the widget is hidden."""
        self._parts = parts
        self._lines_by_width = {}
        self.display = bool(parts)
        self.refresh(layout=len(self._render_at(self.size.width)) != self.size.height)

    def _render_at(self, width: int) -> list[Strip]:
        if width not in self._lines_by_width:
            self._lines_by_width[width] = self._painter.draw(Group(*self._parts), width)
        return self._lines_by_width[width]

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._render_at(width))

    def render_line(self, y: int) -> Strip:
        lines = self._render_at(self.size.width)
        line = lines[y] if y < len(lines) else Strip([])
        return line.apply_style(self.rich_style).crop_extend(0, self.size.width, self.rich_style)


def progress_lines(status: Status, busy_since: float) -> Iterator[Text]:
    """Yield the lines about tasks, the current activity, subagents and queued messages."""
    yield from _task_lines(status.tasks)
    if status.activity:
        seconds = time.monotonic() - busy_since
        spinner = _SPINNER[int(seconds * 8) % len(_SPINNER)]
        clock = f" · {seconds:.0f} s · esc interrupts" if seconds >= 1 else ""
        yield single_line((f"{spinner} {status.activity}", "accent"), (clock, "muted"))
    elif status.pending:
        yield single_line((f"Calls waiting for you: {status.pending}. See /pending", "warn"))
    if status.subagents:
        yield single_line((f"Subagents running: {status.subagents} · ctrl+a shows them", "muted"))
    for text in status.queued[:_MAX_LISTED]:
        yield single_line((f"↳ {text}", "muted"))
    if status.queued:
        yield single_line((f"  {len(status.queued)} queued · alt+up takes that back", "muted"))


def _task_lines(tasks: Sequence[tuple[str, str]]) -> Iterator[Text]:
    """Yield a count and a few tasks, starting just before the first unfinished one, if any."""
    unfinished = [index for index, (_, state) in enumerate(tasks) if state != "completed"]
    if not unfinished:
        return
    yield single_line((f"Tasks: {len(tasks) - len(unfinished)} of {len(tasks)} done", "muted"))
    start = max(min(unfinished[0] - 1, len(tasks) - _MAX_LISTED), 0)
    for task, state in tasks[start : start + _MAX_LISTED]:
        mark, style = _TASK_MARKS.get(state, ("○ ", ""))
        yield single_line((f"  {mark}{task}", style))


def footer_lines(status: Status, hint: str) -> Iterator[RenderableType]:
    """Yield the model and mode, then the session and its usage. A hint replaces the session."""
    is_loaded = bool(status.mode)
    if is_loaded:
        level = f" · {status.thinking}" if status.thinking else ""
        mode = (status.mode, "muted" if status.mode == "normal" else "bold")
        model = single_line(status.model or "no model")
        yield _two_columns(model, single_line((f"{level} · ", "muted"), mode), spread=False)
    if hint:
        left = single_line((hint, "warn"))
    else:
        left = single_line((" · ".join(filter(None, [status.folder, status.session])), "muted"))
    yield _two_columns(left, _usage_text(status) if is_loaded else Text(), spread=True)
    if status.details:
        yield Text(status.details, "muted")


def _usage_text(status: Status) -> Text:
    """Return the size of the context and the session's cost."""
    share = status.tokens / status.window if status.window else 0
    context = compact_number(status.tokens)
    context += f"/{compact_number(status.window)} ({share:.0%})" if status.window else " tokens"
    cost = "$?"
    if status.cost is not None:
        cost = f"${status.cost:.2f}" if status.cost >= 1 else f"${status.cost:.4f}"
    return single_line(
        (f" {context}", "warn" if share >= 0.8 else "muted"), (f" · {cost}", "muted")
    )


def _two_columns(left: Text, right: Text, *, spread: bool) -> Table:
    """Put two texts on one line, at its two ends if `spread`. A narrow window cuts the left one."""
    row = Table.grid(expand=spread)
    row.add_column(ratio=1)
    row.add_column(no_wrap=True)
    row.add_row(left, right)
    return row
