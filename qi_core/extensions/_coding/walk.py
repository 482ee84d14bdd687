"""Listing and searching files without ripgrep, using only the workspace's file operations."""

import asyncio
import codecs
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from qi_core import Context, Workspace
from qi_core._util import MB
from qi_core.errors import WorkspaceError
from qi_core.extensions._coding.ripgrep import LineHandler, Query, invalid_pattern
from qi_core.extensions._shared.background import Pacer, preload
from qi_core.extensions._shared.paths import compile_globs, kind_at
from qi_core.extensions._shared.text import iter_lines, text_lines

if TYPE_CHECKING:
    import pathspec
    import regex

_IgnoreRules = Sequence[tuple[str, "pathspec.GitIgnoreSpec"]]
"""The .gitignore files that apply, nearest first, each with the prefix of its folder."""

_IGNORE_BYTES = MB
_LINE_SECONDS = 2


async def kind_of(workspace: Workspace, path: str) -> str | None:
    """Return "file" or "folder" for a resolved path, or None if it is neither."""
    # This comes first because `kind_at` lists the parent, which is out of reach for a root.
    with suppress(WorkspaceError):
        await workspace.list(f"./{path}")
        return "folder"
    kind = await kind_at(workspace, path)
    return kind if kind in ("file", "folder") else None


async def list_files(workspace: Workspace, folder: str) -> AsyncIterator[str]:
    """Yield the files under a folder that are not ignored, as paths relative to the root."""
    rules: _IgnoreRules = ()
    prefix = ""
    for part in [] if folder == "." else folder.split("/"):
        rules = await _add_gitignore(workspace, prefix, rules)
        prefix += f"{part}/"
    if _is_ignored(prefix, rules):
        rules = ()  # An ignored folder is still searched if the model names it.
    async for file in _descend(workspace, prefix, rules):
        yield file


async def _descend(workspace: Workspace, prefix: str, rules: _IgnoreRules) -> AsyncIterator[str]:
    try:
        items = await workspace.list(f"./{prefix}")
    except WorkspaceError:
        return
    if any(item.name == ".gitignore" for item in items):
        rules = await _add_gitignore(workspace, prefix, rules)
    pacer = Pacer()
    for item in items:
        await pacer.yield_if_due()
        path = f"{prefix}{item.name}/" if item.kind == "folder" else prefix + item.name
        if item.name == ".git" or _is_ignored(path, rules):
            continue
        if item.kind == "file":
            yield path
        elif item.kind == "folder":
            async for file in _descend(workspace, path, rules):
                yield file


async def _add_gitignore(workspace: Workspace, prefix: str, rules: _IgnoreRules) -> _IgnoreRules:
    """Return the rules with a folder's .gitignore in front, if that file can be read."""
    try:
        data = await workspace.read(f"./{prefix}.gitignore", limit=_IGNORE_BYTES)
    except WorkspaceError:
        return rules
    return [(prefix, await asyncio.to_thread(compile_globs, text_lines(data))), *rules]


def _is_ignored(path: str, rules: _IgnoreRules) -> bool:
    """Return True if the nearest .gitignore that mentions the path ignores it."""
    for prefix, spec in rules:
        is_ignored = spec.check_file(path.removeprefix(prefix)).include
        if is_ignored is not None:
            return is_ignored
    return False


async def grep(
    ctx: Context,
    target: str,
    is_file: bool,
    query: Query,
    on_line: LineHandler,
) -> None:
    """Call `on_line` for each matching line and each line of context, in order of path."""
    await preload("regex")
    # Unlike `re`, `regex` takes a timeout and releases the GIL, so the event loop keeps running.
    import regex

    pattern = regex.escape(query.pattern) if query.is_literal else query.pattern
    flags = regex.I if query.ignore_case else 0
    try:
        compiled = await asyncio.to_thread(regex.compile, pattern, flags)
    except (regex.error, RecursionError) as error:
        raise invalid_pattern(str(error)) from None
    finished = threading.Event()  # This stops the thread after a timeout or a cancellation.

    async def visit(file: str) -> None:
        data = await _read_for_search(ctx, file)
        if is_file or b"\0" not in data:
            await asyncio.to_thread(_search_file, file, data, compiled, query, on_line, finished)

    try:
        if is_file:
            return await visit(target)
        async for file in list_files(ctx.workspace, target):
            if query.includes(file):
                with suppress(WorkspaceError):
                    await visit(file)
    finally:
        finished.set()


def _search_file(
    file: str,
    data: bytes,
    compiled: "regex.Pattern[str]",
    query: Query,
    on_line: LineHandler,
    finished: threading.Event,
) -> None:
    before = deque[str](maxlen=query.before)
    context_end = 0
    for number, line in enumerate(iter_lines(data), 1):
        if finished.is_set():
            return
        if match := compiled.search(line, concurrent=True, timeout=_LINE_SECONDS):
            while before:
                on_line(file, number - len(before), before.popleft(), None)
            on_line(file, number, line, match.start())
            if query.first_match_only:
                return
            context_end = number + query.after
        elif number <= context_end:
            on_line(file, number, line, None)
        else:
            before.append(line)


async def _read_for_search(ctx: Context, file: str) -> bytes:
    """Return a file's content, converted if its BOM says UTF-16, as ripgrep does."""
    data = await ctx.workspace.read(f"./{file}", limit=ctx.limits.file_bytes)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data
