"""The search tools. ripgrep does the work where it is installed, and `_walk` elsewhere."""

import asyncio
import heapq
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from annotated_types import Ge, Le, MinLen

from qi_core import Context, ToolError, Workspace, tool
from qi_core.extensions import _globs
from qi_core.extensions._coding import _ripgrep, _walk
from qi_core.extensions._pacing import Pace

_MAX_FILES = 1000
_LINE_CHARS = 500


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
        return folder, await _ripgrep.files(workspace, folder)
    except _ripgrep.NotInstalled:
        return folder, [file async for file in _walk.files(workspace, folder)]


@tool(read_only=True, cost="low")
async def find(ctx: Context, pattern: Annotated[str, MinLen(1)], path: str = ".") -> str:
    """Find files by a glob: *.{py,md} at any depth, or src/**/*.py from path. Obeys .gitignore."""
    async with in_time(ctx):
        folder, files = await files_under(ctx.workspace, path)
        prefix = "" if folder == "." else f"{folder}/"
        anchored = re.sub(rf"^(\.|{re.escape(ctx.workspace.root)})/", "/", pattern)
        glob = await asyncio.to_thread(_globs.compile_globs, _globs.readings(anchored))
        found, pace = [], Pace()
        for file in files:
            if glob.match_file(file.removeprefix(prefix)):
                found.append(file)
            await pace.rest()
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

    def show(file: str, number: int, text: str, is_match: bool) -> None:
        nonlocal matches, chars
        mark, cut = ":" if is_match else "-", "..." * (len(text) > _LINE_CHARS)
        line = f"{file}{mark}{number}{mark}{text[:_LINE_CHARS]}{cut}"
        matches, chars = matches + is_match, chars + len(line) + 1
        if matches > max_count or chars > ctx.limits.result_chars - 100:
            raise _Enough
        shown.append(line)

    try:
        async with in_time(ctx):
            target = await ctx.workspace.resolve(path)
            await _walk.kind_of(ctx.workspace, target)  # to say so if there is nothing to search
            try:
                await _ripgrep.grep(ctx.workspace, target, pattern, ignore_case, context, show)
            except _ripgrep.NotInstalled:
                await _walk.grep(ctx, target, pattern, ignore_case, context, show)
    except _Enough:
        shown.append("[There are more matches. Narrow the search, or raise max_count.]")
    return "\n".join(shown) or "No matches."
