"""The search tools. ripgrep does the work where it is installed, and `_walk` elsewhere."""

import asyncio
import heapq
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated

from annotated_types import Ge, Le, MinLen

from qi_core import Context, ToolError, Workspace, tool
from qi_core.extensions._coding import ripgrep, walk
from qi_core.extensions._shared import paths
from qi_core.extensions._shared.background import Pacer

_MAX_FILES = 1000
_LINE_CHARS = 500
_MARGIN_CHARS = 100


class _Enough(Exception):
    """The search has found all that can be shown."""


@asynccontextmanager
async def in_time(ctx: Context) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(ctx.limits.search_timeout):
            yield
    except TimeoutError:
        raise ToolError(
            "The search took too long. Give a narrower path or a simpler pattern."
        ) from None


async def files_under(workspace: Workspace, path: str) -> tuple[str, list[str]]:
    """Return a folder and its files that are not ignored, all by their paths from the root."""
    await workspace.list(path)  # to say so if it is not a folder
    folder = await workspace.resolve(path)
    try:
        return folder, await ripgrep.files(workspace, folder)
    except ripgrep.NotInstalled:
        return folder, [file async for file in walk.files(workspace, folder)]


@tool(read_only=True, cost="low")
async def find(ctx: Context, pattern: Annotated[str, MinLen(1)], path: str = ".") -> str:
    """Find files by a glob: *.{py,md} at any depth, or src/**/*.py from path. Obeys .gitignore."""
    async with in_time(ctx):
        folder, files = await files_under(ctx.workspace, path)
        prefix = "" if folder == "." else f"{folder}/"
        anchored = re.sub(rf"^(\.|{re.escape(ctx.workspace.root)})/", "/", pattern)
        glob = await asyncio.to_thread(paths.compile_globs, paths.glob_variants(anchored))
        found, pace = [], Pacer()
        for file in files:
            if glob.match_file(file.removeprefix(prefix)):
                found.append(file)
            await pace.yield_if_due()
    shown = await asyncio.to_thread(heapq.nsmallest, _MAX_FILES, found)
    if len(found) > _MAX_FILES:
        shown.append(f"[{len(found) - _MAX_FILES:,} more files. Narrow the search.]")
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

    def show(file: str, number: int, text: str, start: int | None) -> None:
        nonlocal matches, chars
        mark = "-" if start is None else ":"
        line = f"{file}{mark}{number}{mark}{_window(text, start or 0, ctx.mask)}"
        matches, chars = matches + (start is not None), chars + len(line) + 1
        if matches > max_count or chars > ctx.limits.result_chars - 100:
            raise _Enough
        shown.append(line)

    try:
        async with in_time(ctx):
            target = await ctx.workspace.resolve(path)
            is_file = await walk.kind_of(ctx.workspace, target) == "file"
            try:
                await ripgrep.grep(ctx, target, is_file, pattern, ignore_case, context, show)
            except ripgrep.NotInstalled:
                await walk.grep(ctx, target, is_file, pattern, ignore_case, context, show)
    except _Enough:
        shown.append("[There are more matches. Narrow the search, or raise max_count.]")
    return "\n".join(shown) or "No matches."


def _window(line: str, start: int, mask: Callable[[str], str]) -> str:
    """Return a line without its keys, and of a long line the part that has the match at `start`."""
    if (hidden := mask(line)) != line:
        start = min(len(mask(line[:start])), len(hidden))
    fits = len(hidden) <= _LINE_CHARS or start <= _LINE_CHARS - _MARGIN_CHARS
    first = 0 if fits else start - _MARGIN_CHARS
    end = first + _LINE_CHARS
    text = hidden[first:end].replace("\0", "\N{SYMBOL FOR NULL}")
    return "..." * (first > 0) + text + "..." * (end < len(hidden))
