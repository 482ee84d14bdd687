"""The file tools: `read`, `ls`, `write` and `edit`."""

import asyncio
import re
from contextlib import suppress
from itertools import chain, repeat
from typing import Annotated

from annotated_types import Ge, MinLen

from qi_core import Context, ToolError, ToolResult, tool
from qi_core._util.images import is_image_path
from qi_core._util.text_and_json import valid_unicode
from qi_core.errors import WorkspaceError
from qi_core.extensions._coding import encodings
from qi_core.extensions._coding.versions import (
    FileAccess,
    equivalent_versions,
    has_seen_masked_key,
    known_file,
    path_digest,
    version_of,
)
from qi_core.extensions._shared.text import (
    find_all,
    is_large,
    iter_lines,
    mask_file,
    overwrites_key,
    split_blocks,
    text_lines,
    with_line_endings_of,
)
from qi_core.masking import Masker
from qi_core.workspaces import locked_file

_FOOTER_CHARS = 400


@tool(read_only=True, cost="high")
async def read(
    ctx: Context,
    path: str,
    start_line: Annotated[int, Ge(1)] = 1,
    end_line: int | None = None,
    encoding: str = "utf-8",
) -> ToolResult:
    """Read an image, a text file, or some of its lines, from 1 and with end_line included."""
    data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
    if is_image_path(path):
        return ToolResult(f"{path}: an image of {len(data):,} bytes.", images=[data])
    file = path
    with suppress(WorkspaceError):  # A readable file may lie outside the workspace.
        file = await ctx.workspace.resolve(path)

    def show() -> ToolResult:
        codec = encodings.codec_for(path, data, encoding)
        utf8 = encodings.to_utf8(path, data, codec)
        room = ctx.limits.result_chars - _FOOTER_CHARS
        text, lines = _excerpt(path, mask_file(utf8, ctx.mask), start_line, end_line, room)
        if not encodings.is_valid(data, codec):
            text += (
                f"\n\n[This file is not {codec.upper()}, and \ufffd stands for the bytes that do "
                "not fit. Read it again with its encoding, such as encoding=cp1252.]"
            )
        return ToolResult(
            text, details=FileAccess(file=path_digest(file), version=version_of(data), lines=lines)
        )

    return await asyncio.to_thread(show) if is_large(data) else show()


def _excerpt(
    path: str, data: bytes, start_line: int, end_line: int | None, room: int
) -> tuple[str, tuple[int, int, int]]:
    """Return the text to show, and its first line, its last line and the file's number of lines.

    The text stops at the last whole line that fits in `room` characters, though it always has one
    line. If it were longer, the runtime's limit on results would cut out its middle.
    """
    if start_line == 1 and end_line is None and len(data) < room:
        shown = text_lines(data)
        count = len(shown)
    else:
        shown, count = [], 0
        for count, line in enumerate(iter_lines(data), 1):
            if start_line <= count <= (end_line or count) and (room >= 0 or not shown):
                room -= len(line) + 1
                if room >= 0 or not shown:
                    shown.append(line)
    if not count:
        return "(empty file)", (1, 0, 0)
    if start_line > count:
        raise ToolError(f"{path} has {count} lines, so start_line cannot be {start_line}.")
    if end_line is not None and end_line < start_line:
        raise ToolError(f"end_line is {end_line}, which is before start_line.")
    text = "\n".join(shown)
    last = start_line + len(shown) - 1
    if len(shown) < count:
        more = f" Go on with start_line={last + 1}." if last < count else ""
        text += f"\n\n[Lines {start_line}-{last} of {count}.{more}]"
    elif not shown[-1]:
        text += "\n"  # Otherwise a blank last line would look like the end of the previous line.
    return text, (start_line, last, count)


@tool(read_only=True, cost="low")
async def ls(ctx: Context, path: str = ".") -> str:
    """List a folder. Folders end in /, and links in @."""
    suffixes = {"folder": "/", "link": "@"}
    items = await ctx.workspace.list(path)
    names = (item.name + suffixes.get(item.kind, "") for item in items)
    return await asyncio.to_thread("\n".join, names) or "(empty folder)"


@tool
async def write(ctx: Context, path: str, content: str, encoding: str = "utf-8") -> ToolResult:
    """Create a file, and any folders above it, or replace all of its content."""
    file = await ctx.workspace.resolve(path)
    branch = ctx.session.branch()

    def rewrite(old: bytes | None) -> bytes:
        new = valid_unicode(content).encode()
        if not old:
            _check_nothing_hidden_is_lost(ctx, path, b"", new, content, "utf-8")
            return encodings.from_utf8(path, new, encodings.codec_name(encoding))
        codec = encodings.codec_for(path, old, encoding)
        utf8 = encodings.to_utf8_exactly(path, old, codec)
        known = known_file(branch, ctx.workspace.root, file)
        if known.was_shown and utf8.endswith(b"\n") and new and not new.endswith(b"\n"):
            new += b"\n"  # `read` does not show the final newline, so the model leaves it out.
        new = with_line_endings_of(utf8, new)
        may_be_stale = new != utf8 and known.version
        if may_be_stale and known.version not in equivalent_versions(old, ctx.mask):
            raise ToolError(
                f"{path} has changed since you saw it, through the user, another agent or a "
                "command, so nothing was written. Read all of it again first, or use edit."
            )
        _check_nothing_hidden_is_lost(ctx, path, utf8, new, content, codec)
        return encodings.from_utf8(path, new, codec)

    async with locked_file(ctx.workspace, path, limit=ctx.limits.file_bytes) as old:
        data = await asyncio.to_thread(rewrite, old)
        await ctx.workspace.write(path, data)
    access = FileAccess(file=path_digest(file), version=version_of(data))
    text = f"Wrote {len(data):,} bytes to {path}."
    if data == old and data != valid_unicode(content).encode():
        text += " Nothing changed: write keeps a file's BOM and line ends. Convert with a command."
    return ToolResult(text, details=access)


@tool
async def edit(
    ctx: Context,
    path: str,
    old_text: Annotated[str, MinLen(1)],
    new_text: str,
    encoding: str = "utf-8",
) -> ToolResult:
    """Replace text in a file. old_text must match exactly one place, whitespace included."""
    needle = valid_unicode(old_text).replace("\r\n", "\n").encode()
    replacement = valid_unicode(new_text).replace("\r\n", "\n").encode()
    if needle == replacement:
        raise ToolError("old_text and new_text are the same, so there is nothing to change.")
    file = await ctx.workspace.resolve(path)

    def change(old: bytes) -> tuple[bytes, ToolResult]:
        codec = encodings.codec_for(path, old, encoding)
        has_unknown_encoding = codec == "utf-8" and not encodings.is_valid(old, codec)
        if has_unknown_encoding and _is_ascii_change(old, needle, replacement):
            utf8 = encodings.to_utf8(path, old, codec)
        else:
            utf8 = encodings.to_utf8_exactly(path, old, codec)
        new, line = _replace(path, utf8, needle, replacement)
        _check_nothing_hidden_is_lost(ctx, path, utf8, new, new_text, codec)
        data = encodings.from_utf8(path, new, codec)
        access = FileAccess(
            file=path_digest(file),
            version=version_of(data),
            before=equivalent_versions(old, ctx.mask),
        )
        return data, ToolResult(f"Edited {path} at line {line}.", details=access)

    async with locked_file(ctx.workspace, path, limit=ctx.limits.file_bytes) as old:
        if old is None:
            raise ToolError(f"{path}: No such file or directory.")
        data, result = await asyncio.to_thread(change, old)
        await ctx.workspace.write(path, data)
    return result


def _check_nothing_hidden_is_lost(
    ctx: Context, path: str, old: bytes, new: bytes, written: str, codec: str
) -> None:
    """Raise ToolError if a change would store a mark that `read` showed in place of content.

    `read` shows such marks for keys, and for bytes that it cannot decode.
    """
    if overwrites_key(old, new, written, ctx.mask):
        raise ToolError(
            f"This would put {Masker.MARK} over a key in {path}. Use edit on the text around it."
        )
    mark = Masker.MARK.encode()
    adds_mark = Masker.MARK in written and new.count(mark) > old.count(mark)
    if adds_mark and has_seen_masked_key(ctx.session.branch()):
        raise ToolError(
            f"Nothing was written to {path}, because {Masker.MARK} stands for a key that you were "
            "not shown. Use a command to copy such a line, or to write the mark itself."
        )
    if codec != "utf-8" and "\ufffd" in written and "\ufffd".encode() not in old:
        raise ToolError(
            f"This would put \ufffd over characters of {path}. Read it with encoding={codec}."
        )


def _is_ascii_change(data: bytes, needle: bytes, replacement: bytes) -> bool:
    """Return True if a change is safe in any encoding that extends ASCII, named or not.

    In Shift JIS or GBK, a byte that looks like ASCII may be the second half of a character.
    """
    starts = find_all(data, needle.partition(b"\n")[0] or b"\n")
    return (needle + replacement).isascii() and all(
        data[start - 1 : start].isascii() for start in starts
    )


def _replace(path: str, data: bytes, old: bytes, new: bytes) -> tuple[bytes, int]:
    """Replace the one occurrence of `old`, and return the new data and the line of the change.

    A line break in `old` matches both LF and CRLF. The data is never decoded, so every byte outside
    the replaced span stays as it is.
    """
    normalized = b"".join(block.replace(b"\r\n", b"\n") for block in split_blocks(data))
    starts = find_all(normalized, old)
    first_match = next(starts, None)
    if first_match is None:
        remedy = "Read the file, and copy the text exactly."
        if Masker.MARK.encode() in old:
            remedy = f"{Masker.MARK} stands for a key, so match only the text before or after it."
        raise ToolError(f"old_text is not in {path}. {remedy}")
    start, line = _locate(data, first_match)
    second_match = next(starts, None)
    if second_match is not None:
        raise ToolError(
            f"old_text matches more than one place in {path}, first at lines {line} and "
            f"{_locate(data, second_match)[1]}. Include more of the text around it."
        )
    end, _ = _locate(data, first_match + len(old))
    # New lines take the endings of the lines that they replace. Extra lines copy the nearest one.
    nearest = data.find(b"\n", start)
    if nearest < 0:
        nearest = data.rfind(b"\n")
    nearest_ending = b"\r\n" if nearest > 0 and data[nearest - 1 : nearest] == b"\r" else b"\n"
    endings = chain(re.findall(rb"\r?\n", data[start:end]), repeat(nearest_ending))
    middle = re.sub(b"\n", lambda _: next(endings), new)
    return b"".join([*split_blocks(data, 0, start), middle, *split_blocks(data, end)]), line


def _locate(data: bytes, offset: int) -> tuple[int, int]:
    """Convert an offset that counts each CRLF as one byte to a real offset and a line number."""
    end, line = 0, 1
    for block in split_blocks(data):
        normalized = block.replace(b"\r\n", b"\n")
        end += len(block)
        breaks = normalized.count(b"\n", 0, offset)
        line += breaks
        if offset <= len(normalized):
            column = offset - normalized.rfind(b"\n", 0, offset) - 1
            line_start = end - len(block.split(b"\n", breaks)[-1])
            return line_start + column, line
        offset -= len(normalized)
    return end, line
