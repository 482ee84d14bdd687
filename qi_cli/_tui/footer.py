"""What is shown of the status: the work in progress above the editor, and the footer below."""

import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from qi_cli._output import compact
from qi_cli._tui.painter import Painter, one_line
from qi_core.chat import Status

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TASKS = {"completed": ("✓ ", "muted"), "in_progress": ("▶ ", "accent")}
_SHOWN = 4


class Lines(Widget):
    """Text in the painter's styles, as high as it needs to be."""

    def __init__(self, painter: Painter, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._painter = painter
        self._parts: Sequence[RenderableType] = ()
        self._drawn: dict[int, list[Strip]] = {}

    def draw(self, *parts: RenderableType) -> None:
        self._parts, self._drawn, self.display = parts, {}, bool(parts)
        self.refresh(layout=len(self._at(self.size.width)) != self.size.height)

    def _at(self, width: int) -> list[Strip]:
        if width not in self._drawn:
            self._drawn[width] = self._painter.draw(Group(*self._parts), width)
        return self._drawn[width]

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._at(width))

    def render_line(self, y: int) -> Strip:
        line = [*self._at(self.size.width)[y:], Strip([])][0]
        return line.apply_style(self.rich_style).crop_extend(0, self.size.width, self.rich_style)


def progress(status: Status, since: float) -> Iterator[Text]:
    tasks, seconds = status.tasks, time.monotonic() - since
    if left := [number for number, (_, state) in enumerate(tasks) if state != "completed"]:
        yield one_line((f"Tasks: {len(tasks) - len(left)} of {len(tasks)} done", "muted"))
        for task, state in tasks[max(min(left[0] - 1, len(tasks) - _SHOWN), 0) :][:_SHOWN]:
            mark, style = _TASKS.get(state, ("○ ", ""))
            yield one_line((f"  {mark}{task}", style))
    if status.activity:
        spinner = _SPINNER[int(seconds * 8) % len(_SPINNER)]
        clock = f" · {seconds:.0f} s · esc interrupts" if seconds >= 1 else ""
        yield one_line((f"{spinner} {status.activity}", "accent"), (clock, "muted"))
    elif status.pending:
        yield one_line((f"Calls that wait for you: {status.pending}. See /pending", "warn"))
    if status.subagents:
        yield one_line((f"Subagents at work: {status.subagents} · ctrl+a shows them", "muted"))
    for text in status.queued[:_SHOWN]:
        yield one_line((f"↳ {text}", "muted"))
    if status.queued:
        yield one_line((f"  {len(status.queued)} queued · alt+up takes that back", "muted"))


def footer(status: Status, hint: str) -> Iterator[RenderableType]:
    share = status.tokens / status.window if status.window else 0
    context = compact(status.tokens)
    context += f"/{compact(status.window)} ({share:.0%})" if status.window else " tokens"
    cost = "$?" if status.cost is None else f"${status.cost:.{2 if status.cost >= 1 else 4}f}"
    level = f" · {status.thinking}" if status.thinking else ""
    mode = (status.mode, "bold" if status.mode == "plan" else "muted")
    if status.mode:
        yield _ends(
            one_line(status.model or "no model"), one_line((f"{level} · ", "muted"), mode), True
        )
    yield _ends(
        one_line(
            (hint, "warn")
            if hint
            else (" · ".join(filter(None, [status.folder, status.session])), "muted")
        ),
        one_line((f" {context}", "warn" if share >= 0.8 else "muted"), (f" · {cost}", "muted"))
        if status.mode
        else Text(),
        False,
    )
    if status.details:
        yield Text(status.details, "muted")


def _ends(left: Text, right: Text, adjoining: bool) -> Table:
    """In a narrow window it is the left that is cut."""
    row = Table.grid(expand=not adjoining)
    row.add_column(ratio=1)
    row.add_column(no_wrap=True)
    row.add_row(left, right)
    return row
