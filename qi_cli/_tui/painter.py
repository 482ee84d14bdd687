"""From a block to the lines that show it. Text goes in as `Text`, and so is never markup."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text
from textual.strip import Strip

from qi_cli._tui import colours
from qi_core.chat import Block, ChatSettings

_MARKDOWN_CHARS = 50_000
_MOST_PARTS = 2000
_STREAMED_CHARS = 4000
"""A longer paragraph or code block is plain until it has ended, since it is drawn at each frame."""
_SHOWN_CHARS, _SHOWN_LINES, _OWN_LINES = 200_000, 2000, 200
_PROMPT_LINES, _PROMPT_CHARS = 12, 1500
_PROGRESS_LINES = 4
_CONTEXT_LINES = 3
_REMARKS = {"note": ("", "muted"), "warning": ("! ", "warn"), "error": ("✗ ", "bad")}


class Painter:
    def __init__(self, settings: ChatSettings, dark: bool) -> None:
        self.expanded = False
        self.thinking = not settings.hide_thinking_block
        self.console = Console(
            theme=colours.styles(dark), markup=False, emoji=False, highlight=False
        )
        self._pad = settings.output_pad
        self._code_theme = colours.code_theme(dark)
        self._part = functools.lru_cache(2 * _MOST_PARTS)(self._draw_part)

    def is_open(self, block: Block) -> bool:
        """Whether all of it shows, unless the user has clicked on it."""
        if block.kind == "thinking":
            return self.thinking
        return self.expanded or not (
            block.folded or (block.kind == "user" and _is_long(block.text))
        )

    def paint(self, block: Block, width: int, is_open: bool) -> list[Strip]:
        pad = min(self._pad, width // 4)
        if block.kind == "user" and not block.folded:
            return self.draw(Padding(_prompt(block, is_open), (0, 1), style="user"), width)
        is_void = block.kind in ("assistant", "thinking") and not block.text.strip()
        if is_void or (block.kind == "note" and not is_open):
            return []
        if block.kind == "assistant" or (block.kind in ("thinking", "aside") and is_open):
            lines = self._prose(block, width - pad - 1)
        else:
            lines = self.draw(Group(*self._pieces(block, is_open)), width - pad - 1)
        return [Strip([Segment(" " * pad), *line]) for line in lines]

    def draw(self, what: RenderableType, width: int, style: str = "none") -> list[Strip]:
        options, base = (
            self.console.options.update_width(max(width, 4)),
            self.console.get_style(style),
        )
        lines = self.console.render_lines(what, options, style=base, pad=False)
        return [Strip(map(_on_paper, line)) for line in lines]

    def _prose(self, block: Block, width: int) -> list[Strip]:
        from qi_cli._tui.markdown import parts

        style = "none" if block.kind == "assistant" else "thinking"
        lines = self.draw(Text(f"▾ {block.title}", "muted"), width) if block.kind == "aside" else []
        *whole, last = parts(block.text)
        if len(whole) > _MOST_PARTS:
            return lines + self.draw(Text(block.text), width, style)
        drawn = [self._part(it, width, style) for it in whole]
        if not block.running:
            drawn.append(self._part(last, width, style))
        elif len(last) < _STREAMED_CHARS:
            drawn.append(self._draw_part(last, width, style))
        else:
            drawn.append(self.draw(Text(last), width, style))
        for part in drawn:
            lines += [Strip([]), *part] if lines else part
        return lines

    def _draw_part(self, text: str, width: int, style: str) -> list[Strip]:
        from qi_cli._tui.markdown import prose

        drawn = prose(text, self._code_theme) if len(text) < _MARKDOWN_CHARS else Text(text)
        lines = self.draw(drawn, width, style)
        filled = [number for number, it in enumerate(lines) if it.text.strip()]
        return lines[filled[0] : filled[-1] + 1] if filled else []

    def _pieces(self, block: Block, is_open: bool) -> Iterator[RenderableType]:
        if block.kind == "tool":
            yield _headline(block, is_open)
            yield Padding(Group(*self._inside(block, is_open)), (0, 0, 0, 2), expand=False)
        elif block.kind in _REMARKS:
            mark, style = _REMARKS[block.kind]
            yield Text(mark + _clipped(block.title), style)
        elif not is_open:
            yield one_line((f"▸ {block.title}  ", "muted"), (_gist(block), "thinking"))
        else:
            yield from [Text(f"▾ {block.title}", "muted")] * bool(block.title)
            yield from [_table(block.rows)] if block.rows else ()
            yield from [Text(_clipped(block.text).rstrip("\n"))] * bool(block.text)

    def _inside(self, block: Block, is_open: bool) -> Iterator[RenderableType]:
        if not is_open:
            tail = block.text.rstrip().split("\n")[-_PROGRESS_LINES:] if block.running else ()
            yield from (one_line((line, "muted")) for line in tail if line)
            return
        from qi_cli._tui.markdown import code

        if _has_long_command(block):
            yield code(block.command, "bash", self._code_theme)
        if block.details:
            yield code(block.details, "json", self._code_theme)
        yield from _diff(block.diff)
        if block.text.strip():
            text = _clipped(block.text.rstrip("\n"), _SHOWN_LINES if block.folded else _OWN_LINES)
            yield Text(text, "bad" if block.problem else "muted")


def _on_paper(segment: Segment) -> Segment:
    """The highlighter asks for the terminal's background, which is not a painted theme's."""
    style = segment.style
    if style and style.bgcolor and style.bgcolor.is_default:
        return Segment(segment.text, style.without_color + Style(color=style.color))
    return segment


def one_line(*pieces: str | tuple[str, str]) -> Text:
    return Text.assemble(*pieces, no_wrap=True, overflow="ellipsis")


def _is_long(text: str) -> bool:
    return len(text) > _PROMPT_CHARS or text.count("\n") >= _PROMPT_LINES


def _has_long_command(block: Block) -> bool:
    """Whether it gets lines of its own, with colours."""
    return bool(block.command) and (block.command != block.subject or len(block.command) > 40)


def _clipped(text: str, most: int = _SHOWN_LINES) -> str:
    if (count := text.count("\n") + 1 - most) > 0:
        lines = text.split("\n")
        lines[most // 2 : -most // 2] = [f"… {count:,} more lines; see /export"]
        text = "\n".join(lines)
    more = len(text) - _SHOWN_CHARS
    return f"{text[:_SHOWN_CHARS]}\n… {more:,} more characters; see /export" if more > 0 else text


def _gist(block: Block) -> str:
    return " ".join(block.text[:300].split()) if block.kind != "thinking" else ""


def _prompt(block: Block, is_open: bool) -> Text:
    text = block.text.rstrip()
    start = "\n".join(text[:_PROMPT_CHARS].split("\n")[:_PROMPT_LINES])
    drawn = Text.assemble(("› ", "chosen"), _clipped(text) if is_open else start)  # noqa: RUF001
    if not is_open and start != text:
        drawn.append(f"\n… {len(text) - len(start):,} more characters (ctrl+o)", "muted")
    for name in block.attachments:
        drawn.append(f"\n+ {name}", "muted")
    return drawn


def _headline(block: Block, is_open: bool) -> Text:
    mark = ("○ ", "warn") if block.running else ("✗ ", "bad") if block.problem else ("✓ ", "good")
    subject = "" if is_open and _has_long_command(block) else f" {block.subject}"
    line = (Text.assemble if is_open else one_line)(mark, (block.title, "bold"), subject)
    for sign, style in (("+", "good"), ("-", "bad")):
        if count := sum(it[:1] == sign for it in block.diff):
            line.append(f" {sign}{count:,}", style)
    if block.problem:
        why = "" if is_open or block.running else f": {_gist(block)}".rstrip(": ")
        line.append(f"  {block.problem}{why}", "warn" if block.running else "bad")
    elif not (is_open or block.running or block.diff) and "\n" in block.text.strip():
        line.append(f"  {block.text.strip().count(chr(10)) + 1:,} lines", "muted")
    return line


def _diff(lines: Sequence[str]) -> Iterator[Text]:
    for sign, group in itertools.groupby(lines, lambda it: it[:1]):
        run = [f"{sign} {line[1:]}" for line in group]
        if sign == " " and len(run) > 2 * _CONTEXT_LINES + 1:
            run[_CONTEXT_LINES:-_CONTEXT_LINES] = [f"  … {len(run) - 2 * _CONTEXT_LINES:,} lines"]
        yield Text("\n".join(run), {"+": "added", "-": "removed"}.get(sign, "muted"))


def _table(rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=None, show_header=any(rows[0]), pad_edge=False, header_style="muted")
    for number, name in enumerate(rows[0]):
        style = "" if number or any(rows[0]) else "accent"
        table.add_column(Text(name), overflow="fold", style=style)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    return table
