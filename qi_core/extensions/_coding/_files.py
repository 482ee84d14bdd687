"""Reading and changing files."""

import asyncio
import re
from itertools import chain, repeat
from typing import Annotated

from annotated_types import Ge, MinLen

from qi_core import Context, ToolError, ToolResult, tool
from qi_core.extensions._text import is_binary, names_image, text_lines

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
    lines = text_lines(data) if len(data) < 1_000_000 else await asyncio.to_thread(text_lines, data)
    if not lines:
        return "(empty file)"
    if start_line > len(lines):
        raise ToolError(f"{path} has {len(lines)} lines, so start_line cannot be {start_line}.")
    if end_line is not None and end_line < start_line:
        raise ToolError(f"end_line is {end_line}, which is before start_line.")
    if start_line == 1 and end_line is None and len(data) < ctx.limits.result_chars - _FOOTER_CHARS:
        return "\n".join(lines)
    # Stop at a whole line: the gate's own cap would take out the middle instead.
    room, shown = ctx.limits.result_chars - _FOOTER_CHARS, list[str]()
    for line in lines[start_line - 1 : end_line]:
        room -= len(line) + 1
        if room < 0 and shown:
            break
        shown.append(line)
    text, last = "\n".join(shown), start_line + len(shown) - 1
    if len(shown) == len(lines):
        return text
    more = f" Go on with start_line={last + 1}." if last < len(lines) else ""
    return f"{text}\n\n[Lines {start_line}-{last} of {len(lines)}.{more}]"


@tool(read_only=True, cost="low")
async def ls(ctx: Context, path: str = ".") -> str:
    """List a folder. Folders end in /, and links in @."""
    marks = {"folder": "/", "link": "@"}
    items = await ctx.workspace.list(path)
    return "\n".join(item.name + marks.get(item.kind, "") for item in items) or "(empty folder)"


@tool
async def write(ctx: Context, path: str, content: str) -> str:
    """Create a file, and any folders above it, or replace all of its content."""
    data = content.encode()
    await ctx.workspace.write(path, data)
    return f"Wrote {len(data):,} bytes to {path}."


@tool
async def edit(ctx: Context, path: str, old_text: Annotated[str, MinLen(1)], new_text: str) -> str:
    """Replace text in a file. old_text must match exactly one place, whitespace included."""
    data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
    old, new = (text.replace("\r\n", "\n").encode() for text in (old_text, new_text))
    if old == new:
        raise ToolError("old_text and new_text are the same, so there is nothing to change.")
    changed, line = await asyncio.to_thread(_replace, path, data, old, new)
    await ctx.workspace.write(path, changed)
    return f"Edited {path} at line {line}."


def _replace(path: str, data: bytes, old: bytes, new: bytes) -> tuple[bytes, int]:
    """Return the changed bytes and the line of the change.

    This never decodes the file, so every byte outside the span stays, whatever its encoding.
    """
    plain = data.replace(b"\r\n", b"\n")

    def line_at(offset: int) -> int:
        return plain.count(b"\n", 0, offset) + 1

    def in_data(offset: int) -> int:
        column = offset - plain.rfind(b"\n", 0, offset) - 1
        return len(data) - len(data.split(b"\n", line_at(offset) - 1)[-1]) + column

    found = plain.find(old)
    if found < 0:
        raise ToolError(f"old_text is not in {path}. Read the file, and copy the text exactly.")
    if (again := plain.find(old, found + 1)) >= 0:
        raise ToolError(
            f"old_text matches more than one place in {path}, first at lines {line_at(found)} and "
            f"{line_at(again)}. Include more of the text around it."
        )
    start, end = in_data(found), in_data(found + len(old))
    # The new lines take the endings of those that they replace, and then that of the nearest.
    nearest = data.find(b"\n", start) if b"\n" in data[start:] else data.rfind(b"\n")
    further = b"\r\n" if nearest > 0 and data[nearest - 1 : nearest] == b"\r" else b"\n"
    endings = chain(re.findall(rb"\r?\n", data[start:end]), repeat(further))
    return data[:start] + re.sub(b"\n", lambda _: next(endings), new) + data[end:], line_at(found)
