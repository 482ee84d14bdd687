"""Searching with nothing but the workspace's file operations."""

import asyncio
import codecs
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from qi_core import Context, ToolError, Workspace
from qi_core.errors import WorkspaceError
from qi_core.extensions._coding.ripgrep import Show
from qi_core.extensions._shared.background import Pacer, preload
from qi_core.extensions._shared.paths import compile_globs, kind_at
from qi_core.extensions._shared.text import iter_lines, text_lines

if TYPE_CHECKING:
    import pathspec

_Rules = Sequence[tuple[str, "pathspec.GitIgnoreSpec"]]
"""The .gitignore files that apply, nearest first, each with the prefix of its folder."""

_IGNORE_BYTES = 1_000_000
_LINE_SECONDS = 2


async def kind_of(workspace: Workspace, path: str) -> str:
    """Say whether a resolved path is a "file" or a "folder", or raise ToolError."""
    with suppress(WorkspaceError):  # the folder above a root may be out of reach
        await workspace.list(f"./{path}")
        return "folder"
    if (kind := await kind_at(workspace, path)) in ("file", "folder"):
        return kind
    raise ToolError(f"{path}: No such file or folder.")


async def files(workspace: Workspace, folder: str) -> AsyncIterator[str]:
    """Yield the files under a folder that are not ignored, by their paths from the root."""
    rules: _Rules = ()
    prefix = ""
    for part in [] if folder == "." else folder.split("/"):
        rules = await _with_rules(workspace, prefix, rules)
        prefix += f"{part}/"
    if _ignored(prefix, rules):
        rules = ()  # a folder that is asked for by name is searched all the same
    async for file in _descend(workspace, prefix, rules):
        yield file


async def _descend(workspace: Workspace, prefix: str, rules: _Rules) -> AsyncIterator[str]:
    try:
        items = await workspace.list(f"./{prefix}")
    except WorkspaceError:
        return
    if any(item.name == ".gitignore" for item in items):
        rules = await _with_rules(workspace, prefix, rules)
    pace = Pacer()
    for item in items:
        await pace.yield_if_due()
        path = prefix + item.name + "/" * (item.kind == "folder")
        if item.name == ".git" or _ignored(path, rules):
            continue
        if item.kind == "file":
            yield path
        elif item.kind == "folder":
            async for file in _descend(workspace, path, rules):
                yield file


async def _with_rules(workspace: Workspace, prefix: str, rules: _Rules) -> _Rules:
    try:
        data = await workspace.read(f"./{prefix}.gitignore", limit=_IGNORE_BYTES)
    except WorkspaceError:
        return rules
    return [(prefix, await asyncio.to_thread(compile_globs, text_lines(data))), *rules]


def _ignored(path: str, rules: _Rules) -> bool:
    verdicts = (spec.check_file(path.removeprefix(prefix)).include for prefix, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


async def grep(
    ctx: Context,
    target: str,
    is_file: bool,
    pattern: str,
    ignore_case: bool,
    context: int,
    show: Show,
) -> None:
    """Call `show` for each line found, in the order of the paths."""
    await preload("regex")
    # Unlike `re`, it takes a deadline and lets go of the GIL, so the event loop keeps running.
    import regex

    try:
        compiled = await asyncio.to_thread(regex.compile, pattern, regex.I if ignore_case else 0)
    except (regex.error, RecursionError) as error:
        raise ToolError(f"The pattern is not valid: {error}") from None
    over = threading.Event()

    def search(file: str, data: bytes) -> None:
        before, shown_to = deque[str](maxlen=context), 0
        for number, line in enumerate(iter_lines(data), 1):
            if over.is_set():
                return
            if match := compiled.search(line, concurrent=True, timeout=_LINE_SECONDS):
                while before:
                    show(file, number - len(before), before.popleft(), None)
                show(file, number, line, match.start())
                shown_to = number + context
            elif number <= shown_to:
                show(file, number, line, None)
            else:
                before.append(line)

    async def visit(file: str) -> None:
        data = await _searchable(ctx, file)
        if is_file or b"\0" not in data:
            await asyncio.to_thread(search, file, data)

    try:
        if is_file:
            return await visit(target)
        async for file in files(ctx.workspace, target):
            with suppress(WorkspaceError):
                await visit(file)
    finally:
        over.set()


async def _searchable(ctx: Context, file: str) -> bytes:
    """Return a file's content, converted if its BOM says UTF-16, as ripgrep does."""
    data = await ctx.workspace.read(f"./{file}", limit=ctx.limits.file_bytes)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data
