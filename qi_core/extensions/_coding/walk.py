"""Listing and searching files without ripgrep."""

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
from qi_core.extensions._coding.many_files import list_levels, read_files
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
    """Yield the files under a folder that are not ignored, as sorted paths relative to the root."""
    top = "" if folder == "." else f"{folder}/"
    ignores = _Ignores(top, await _inherited_rules(workspace, top))
    files: list[str] = []
    folders = [top]
    pacer = Pacer()
    while folders:
        listing = await list_levels(workspace, folders)
        gitignores = [file for file in listing.files if f"/{file}".endswith("/.gitignore")]
        async for file, data in read_files(workspace, gitignores, limit=_IGNORE_BYTES):
            ignores.specs[file.removesuffix(".gitignore")] = await _compile_gitignore(data)
        folders = []
        for path in (*listing.files, *listing.deeper_folders):
            if not ignores.hides(path):
                (folders if path.endswith("/") else files).append(path)
            await pacer.yield_if_due()
    # With NUL for the slash, a folder's files come before those of a folder with a longer name.
    for file in await asyncio.to_thread(sorted, files, key=lambda file: file.replace("/", "\0")):
        yield file
        await pacer.yield_if_due()


class _Ignores:
    """The .gitignore files in and under one folder, and the rules that the folder inherits."""

    def __init__(self, top: str, inherited: _IgnoreRules) -> None:
        self.specs: dict[str, pathspec.GitIgnoreSpec] = {}
        """Each .gitignore by the prefix of its folder. Add one before asking about that folder."""
        self._top = top
        self._inherited = inherited
        self._rules_by_folder: dict[str, _IgnoreRules | None] = {}

    def hides(self, path: str) -> bool:
        """Return True if a path or a folder above it is ignored. A folder has a final slash."""
        rules = self._rules_in(_parent_prefix(path))
        return rules is None or _is_ignored(path, rules)

    def _rules_in(self, folder: str) -> _IgnoreRules | None:
        """Return the rules that apply in a folder, or None if the folder is itself ignored."""
        if folder not in self._rules_by_folder:
            rules: _IgnoreRules | None = self._inherited
            if folder != self._top:
                rules = None if self.hides(folder) else self._rules_in(_parent_prefix(folder))
            if rules is not None and folder in self.specs:
                rules = [(folder, self.specs[folder]), *rules]
            self._rules_by_folder[folder] = rules
        return self._rules_by_folder[folder]


def _parent_prefix(path: str) -> str:
    return path[: path.rfind("/", 0, -1) + 1]


async def _inherited_rules(workspace: Workspace, folder: str) -> _IgnoreRules:
    """Return the rules of the .gitignore files above a folder, up to the root."""
    rules: _IgnoreRules = ()
    prefix = ""
    for part in folder.split("/")[:-1]:
        with suppress(WorkspaceError):
            data = await workspace.read(f"./{prefix}.gitignore", limit=_IGNORE_BYTES)
            rules = [(prefix, await _compile_gitignore(data)), *rules]
        prefix += f"{part}/"
    # An ignored folder is still searched if the model names it.
    return () if _is_ignored(folder, rules) else rules


async def _compile_gitignore(data: bytes) -> "pathspec.GitIgnoreSpec":
    return await asyncio.to_thread(compile_globs, text_lines(data))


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

    async def visit(file: str, content: bytes) -> None:
        data = _convert_utf16(content)
        if is_file or b"\0" not in data:
            await asyncio.to_thread(_search_file, file, data, compiled, query, on_line, finished)

    workspace, limit = ctx.workspace, ctx.limits.file_bytes
    try:
        if is_file:
            return await visit(target, await workspace.read(f"./{target}", limit=limit))
        files = [file async for file in list_files(workspace, target) if query.includes(file)]
        async for file, content in read_files(workspace, files, limit=limit):
            await visit(file, content)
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


def _convert_utf16(data: bytes) -> bytes:
    """Return a file's content, converted if its BOM says UTF-16, as ripgrep does."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data
