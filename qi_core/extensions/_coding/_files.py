"""Reading and changing files."""

import asyncio
import re
from itertools import chain, repeat
from typing import Annotated

from annotated_types import Ge, MinLen

from qi_core import Context, ToolError, ToolResult, tool
from qi_core.extensions._text import (
    blocks,
    each_line,
    encodable,
    is_binary,
    is_large,
    names_image,
    places,
    text_lines,
)

_FOOTER_CHARS = 200


@tool(read_only=True, cost="high")
async def read(
    ctx: Context,
    path: str,
    start_line: Annotated[int, Ge(1)] = 1,
    end_line: int | None = None,
) -> str | ToolResult:
    """Read an image, a text file, or some of its lines, from 1 and with end_line included."""
    data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
    if names_image(path):
        return ToolResult(f"{path}: an image of {len(data):,} bytes.", images=[data])
    if is_binary(data):
        raise ToolError(f"{path} is binary or UTF-16 ({len(data):,} bytes). Use a command on it.")
    room = ctx.limits.result_chars - _FOOTER_CHARS
    if is_large(data):
        return await asyncio.to_thread(_excerpt, path, data, start_line, end_line, room)
    if start_line == 1 and end_line is None and len(data) < room and (lines := text_lines(data)):
        return "\n".join(lines)
    return _excerpt(path, data, start_line, end_line, room)


def _excerpt(path: str, data: bytes, start_line: int, end_line: int | None, room: int) -> str:
    """Stop at a whole line: the gate's own cap would take out the middle instead."""
    shown, count = list[str](), 0
    for count, line in enumerate(each_line(data), 1):
        if start_line <= count <= (end_line or count) and (room >= 0 or not shown):
            room -= len(line) + 1
            if room >= 0 or not shown:
                shown.append(line)
    if not count:
        return "(empty file)"
    if start_line > count:
        raise ToolError(f"{path} has {count} lines, so start_line cannot be {start_line}.")
    if end_line is not None and end_line < start_line:
        raise ToolError(f"end_line is {end_line}, which is before start_line.")
    text, last = "\n".join(shown), start_line + len(shown) - 1
    if len(shown) == count:
        return text
    more = f" Go on with start_line={last + 1}." if last < count else ""
    return f"{text}\n\n[Lines {start_line}-{last} of {count}.{more}]"


@tool(read_only=True, cost="low")
async def ls(ctx: Context, path: str = ".") -> str:
    """List a folder. Folders end in /, and links in @."""
    marks = {"folder": "/", "link": "@"}
    items = await ctx.workspace.list(path)
    names = (item.name + marks.get(item.kind, "") for item in items)
    return await asyncio.to_thread("\n".join, names) or "(empty folder)"


@tool
async def write(ctx: Context, path: str, content: str) -> str:
    """Create a file, and any folders above it, or replace all of its content."""
    data = encodable(content).encode()
    await ctx.workspace.write(path, data)
    return f"Wrote {len(data):,} bytes to {path}."


@tool
async def edit(ctx: Context, path: str, old_text: Annotated[str, MinLen(1)], new_text: str) -> str:
    """Replace text in a file. old_text must match exactly one place, whitespace included."""
    data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
    old, new = (encodable(it).replace("\r\n", "\n").encode() for it in (old_text, new_text))
    if old == new:
        raise ToolError("old_text and new_text are the same, so there is nothing to change.")
    changed, line = await asyncio.to_thread(_replace, path, data, old, new)
    await ctx.workspace.write(path, changed)
    return f"Edited {path} at line {line}."


def _replace(path: str, data: bytes, old: bytes, new: bytes) -> tuple[bytes, int]:
    """Return the changed bytes and the line of the change.

    This never decodes the file, so every byte outside the span stays, whatever its encoding.
    """
    plain = b"".join(block.replace(b"\r\n", b"\n") for block in blocks(data))
    starts = places(plain, old)
    if (found := next(starts, None)) is None:
        raise ToolError(f"old_text is not in {path}. Read the file, and copy the text exactly.")
    start, line = _locate(data, found)
    if (again := next(starts, None)) is not None:
        raise ToolError(
            f"old_text matches more than one place in {path}, first at lines {line} and "
            f"{_locate(data, again)[1]}. Include more of the text around it."
        )
    end, _ = _locate(data, found + len(old))
    # The new lines take the endings of those that they replace, and then that of the nearest.
    if (nearest := data.find(b"\n", start)) < 0:
        nearest = data.rfind(b"\n")
    further = b"\r\n" if nearest > 0 and data[nearest - 1 : nearest] == b"\r" else b"\n"
    endings = chain(re.findall(rb"\r?\n", data[start:end]), repeat(further))
    middle = re.sub(b"\n", lambda _: next(endings), new)
    return b"".join([*blocks(data, 0, start), middle, *blocks(data, end)]), line


def _locate(data: bytes, offset: int) -> tuple[int, int]:
    """Return the true offset, and the line, of an offset that counts each CRLF as one byte."""
    end, line = 0, 1
    for block in blocks(data):
        plain, end = block.replace(b"\r\n", b"\n"), end + len(block)
        breaks = plain.count(b"\n", 0, offset)
        line += breaks
        if offset <= len(plain):
            column = offset - plain.rfind(b"\n", 0, offset) - 1
            return end - len(block.split(b"\n", breaks)[-1]) + column, line
        offset -= len(plain)
    return end, line
