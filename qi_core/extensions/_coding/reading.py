"""The tools `read` and `ls`."""

import asyncio
from contextlib import suppress
from typing import Annotated, NamedTuple

from annotated_types import Ge

from qi_core import Context, ToolError, ToolResult, tool
from qi_core._util import pdfs
from qi_core._util.images import is_image_path
from qi_core.errors import WorkspaceError
from qi_core.extensions._coding import encodings, hints, notebooks
from qi_core.extensions._coding.versions import FileAccess, path_digest, version_of
from qi_core.extensions._shared import argument_names
from qi_core.extensions._shared.text import is_large, iter_lines, mask_file, text_lines

_FOOTER_CHARS = 400
_MIN_PIECE_CHARS = 20
_PDF_PAGES = 20
"""The most pages of a PDF that one call shows."""


class _Selection(NamedTuple):
    """The part of a file that the model asks for. Lines and columns count from 1."""

    start_line: int
    end_line: int | None
    start_column: int
    line_numbers: bool


@tool(read_only=True, cost="high", normalize=argument_names.READ)
async def read(
    ctx: Context,
    path: str,
    start_line: Annotated[int, Ge(1)] = 1,
    end_line: int | None = None,
    start_column: Annotated[int, Ge(1)] | None = None,
    line_numbers: bool = False,
    encoding: str = "utf-8",
) -> ToolResult:
    """Read text, an image, a PDF or a notebook. Line ranges are 1-based, inclusive."""
    try:
        data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
    except WorkspaceError as error:
        raise await hints.with_similar_files(ctx.workspace, path, error) from None
    if is_image_path(path):
        return ToolResult(f"{path}: an image of {len(data):,} bytes.", images=[data])
    if pdfs.is_pdf(data):
        try:
            return await asyncio.to_thread(_show_pages, path, data, start_line, end_line)
        except ValueError as why:
            raise ToolError(f"{path} cannot be read: {why}.") from None
    file = path
    with suppress(WorkspaceError):  # A readable file may lie outside the workspace.
        file = await ctx.workspace.resolve(path)
    selection = _Selection(start_line, end_line, start_column or 1, line_numbers)

    def show() -> ToolResult:
        codec = encodings.codec_for(path, data, encoding)
        utf8 = encodings.to_utf8(path, data, codec)
        if (cells := notebooks.cells_of(path, utf8)) is not None:
            utf8 = notebooks.render(cells, ctx.mask).encode(errors="replace")
        room = ctx.limits.result_chars - _FOOTER_CHARS
        text, lines = _excerpt(path, mask_file(utf8, ctx.mask), selection, room)
        if not encodings.is_valid(data, codec):
            text += (
                f"\n\n[This file is not {codec.upper()}, and \ufffd stands for the bytes that do "
                "not fit. Read it again with its encoding, such as encoding=cp1252.]"
            )
        return ToolResult(
            text, details=FileAccess(file=path_digest(file), version=version_of(data), lines=lines)
        )

    return await asyncio.to_thread(show) if is_large(data) else show()


def _show_pages(path: str, data: bytes, first: int, last: int | None) -> ToolResult:
    """Return some pages of a PDF, for which `start_line` and `end_line` count pages."""
    count = pdfs.count_pages(data)
    if first > count:
        raise ToolError(f"In a PDF, start_line is a page, and {path} ends at page {count}.")
    if last is not None and last < first:
        raise ToolError(f"end_line is {last}, which is before start_line.")
    last = min(last or count, count, first + _PDF_PAGES - 1)
    text = f"{path}: a PDF, pages {first}-{last} of {count}."
    if last < count:
        text += f" In a PDF, start_line and end_line count pages. Go on with start_line={last + 1}."
    is_whole = (first, last) == (1, count)
    return ToolResult(text, pdfs=[data if is_whole else pdfs.select_pages(data, first, last)])


def _excerpt(
    path: str, data: bytes, selection: _Selection, room: int
) -> tuple[str, tuple[int, int, int]]:
    """Return the text to show, and its first line, its last line and the file's number of lines.

    The text stops at the last whole line that fits in `room` characters, or inside a first line
    that does not fit. If it were longer, the runtime's limit on results would cut out its middle.
    """
    start_line, end_line, start_column, line_numbers = selection
    shown, count = _whole_lines(data, selection, room)
    if not count:
        return "(empty file)", (1, 0, 0)
    if start_line > count:
        raise ToolError(f"{path} has {count} lines, so start_line cannot be {start_line}.")
    if end_line is not None and end_line < start_line:
        raise ToolError(f"end_line is {end_line}, which is before start_line.")
    length = len(shown[0])
    if start_column > max(length, 1):
        raise ToolError(f"Line {start_line} of {path} has only {length} characters.")
    end_column = start_column - 1 + max(room, _MIN_PIECE_CHARS)
    shown[0] = shown[0][start_column - 1 : end_column]
    ends_blank = not shown[-1]
    if line_numbers:
        shown = [f"{number}\t{line}" for number, line in enumerate(shown, start_line)]
    text = "\n".join(shown)
    last = start_line + len(shown) - 1
    if end_column < length:
        text += (
            f"\n\n[Line {start_line} of {count}, characters {start_column}-{end_column} of {length}"
            f". Go on with start_line={start_line}, start_column={end_column + 1}.]"
        )
        last -= 1  # The model has not seen all of that line.
    elif len(shown) < count:
        more = f" Go on with start_line={last + 1}." if last < count else ""
        text += f"\n\n[Lines {start_line}-{last} of {count}.{more}]"
    elif ends_blank and not line_numbers:
        text += "\n"  # Otherwise a blank last line would look like the end of the previous line.
    return text, (start_line, last, count)


def _whole_lines(data: bytes, selection: _Selection, room: int) -> tuple[list[str], int]:
    """Return the selected lines that fit in `room`, at least one, and the number of all lines."""
    start_line, end_line, start_column, line_numbers = selection
    if start_line == 1 and end_line is None and not line_numbers and len(data) < room:
        lines = text_lines(data)
        return lines, len(lines)
    room += start_column - 1
    shown: list[str] = []
    count = 0
    for count, line in enumerate(iter_lines(data), 1):
        if start_line <= count <= (end_line or count) and (room >= 0 or not shown):
            room -= len(line) + 1
            if line_numbers:
                room -= len(str(count)) + 1
            if room >= 0 or not shown:
                shown.append(line)
    return shown, count


@tool(read_only=True, cost="low", normalize=argument_names.LS)
async def ls(ctx: Context, path: str = ".") -> str:
    """List a folder. Folders end in /, and links in @."""
    suffixes = {"folder": "/", "link": "@"}
    try:
        items = await ctx.workspace.list(path)
    except WorkspaceError as error:
        raise await hints.with_similar_files(ctx.workspace, path, error) from None
    names = (item.name + suffixes.get(item.kind, "") for item in items)
    return await asyncio.to_thread("\n".join, names) or "(empty folder)"
