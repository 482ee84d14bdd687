"""The `find` and `grep` tools. They use ripgrep if it is installed, and `walk` otherwise."""

import asyncio
import heapq
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated

from annotated_types import Ge, Le, MinLen

from qi_core import Context, ToolError, Workspace, tool
from qi_core.extensions._coding import ripgrep, walk
from qi_core.extensions._shared.background import Pacer
from qi_core.extensions._shared.paths import compile_globs, glob_variants

_MAX_FILES = 1000
_LINE_CHARS = 500
_MARGIN_CHARS = 100


class _ResultFull(Exception):
    """The search has found as many lines as the result can hold."""


@asynccontextmanager
async def search_deadline(ctx: Context) -> AsyncIterator[None]:
    """Raise ToolError if the block takes longer than `Limits.search_timeout`."""
    try:
        async with asyncio.timeout(ctx.limits.search_timeout):
            yield
    except TimeoutError:
        raise ToolError(
            "The search took too long. Give a narrower path or a simpler pattern."
        ) from None


async def list_files(workspace: Workspace) -> list[str]:
    """Return a workspace's files as `find` sees them, without those that git ignores.

    The paths are relative to the workspace's root. A front end can complete `@path` with them.
    """
    _, files = await files_under(workspace, ".")
    return files


async def files_under(workspace: Workspace, path: str) -> tuple[str, list[str]]:
    """Return a folder's path and its files that are not ignored, all relative to the root."""
    await workspace.list(path)  # This raises if the path is not a folder.
    folder = await workspace.resolve(path)
    try:
        return folder, await ripgrep.list_files(workspace, folder)
    except ripgrep.NotInstalled:
        return folder, [file async for file in walk.list_files(workspace, folder)]


@tool(read_only=True, cost="low")
async def find(ctx: Context, pattern: Annotated[str, MinLen(1)], path: str = ".") -> str:
    """Find files by a glob: *.{py,md} at any depth, or src/**/*.py from path. Obeys .gitignore."""
    async with search_deadline(ctx):
        folder, files = await files_under(ctx.workspace, path)
        prefix = "" if folder == "." else f"{folder}/"
        anchored = re.sub(rf"^(\.|{re.escape(ctx.workspace.root)})/", "/", pattern)
        glob = await asyncio.to_thread(compile_globs, glob_variants(anchored))
        matches = []
        pacer = Pacer()
        for file in files:
            if glob.match_file(file.removeprefix(prefix)):
                matches.append(file)
            await pacer.yield_if_due()
    shown = await asyncio.to_thread(heapq.nsmallest, _MAX_FILES, matches)
    if len(matches) > _MAX_FILES:
        shown.append(f"[{len(matches) - _MAX_FILES:,} more files. Narrow the search.]")
    return "\n".join(shown) or "No files match."


@tool(read_only=True, cost="medium")
async def grep(
    ctx: Context,
    pattern: Annotated[str, MinLen(1)],
    path: str = ".",
    ignore_case: bool = False,
    context: Annotated[int, Ge(0), Le(100)] = 0,
    max_count: Annotated[int, Ge(1)] = 100,
) -> str:
    """Search a file or a folder for a regular expression. Respects .gitignore.

    context is the number of lines to show around each match.
    """
    shown: list[str] = []
    matches = chars = 0

    def on_line(file: str, number: int, text: str, start: int | None) -> None:
        nonlocal matches, chars
        separator = "-" if start is None else ":"
        line = f"{file}{separator}{number}{separator}{_clip_line(text, start or 0, ctx.mask)}"
        if start is not None:
            matches += 1
        chars += len(line) + 1
        if matches > max_count or chars > ctx.limits.result_chars - 100:
            raise _ResultFull
        shown.append(line)

    try:
        async with search_deadline(ctx):
            target = await ctx.workspace.resolve(path)
            is_file = await walk.kind_of(ctx.workspace, target) == "file"
            try:
                await ripgrep.grep(ctx, target, is_file, pattern, ignore_case, context, on_line)
            except ripgrep.NotInstalled:
                await walk.grep(ctx, target, is_file, pattern, ignore_case, context, on_line)
    except _ResultFull:
        shown.append("[There are more matches. Narrow the search, or raise max_count.]")
    return "\n".join(shown) or "No matches."


def _clip_line(line: str, start: int, mask: Callable[[str], str]) -> str:
    """Return a line with its keys masked. A long line is cut to the part around offset `start`."""
    masked = mask(line)
    if masked != line:
        start = min(len(mask(line[:start])), len(masked))
    fits = len(masked) <= _LINE_CHARS or start <= _LINE_CHARS - _MARGIN_CHARS
    first = 0 if fits else start - _MARGIN_CHARS
    end = first + _LINE_CHARS
    text = masked[first:end].replace("\0", "\N{SYMBOL FOR NULL}")
    opening = "..." if first > 0 else ""
    closing = "..." if end < len(masked) else ""
    return opening + text + closing
