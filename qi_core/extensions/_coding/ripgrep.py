"""Listing and searching files with ripgrep, which runs in the workspace."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from qi_core import Context, ToolError, Workspace

LineHandler = Callable[[str, int, str, int | None], None]
"""Takes a file, a line number, the line, and its first match's offset (None for context)."""

_LINE_PREFIX = re.compile(
    rb"(?P<file>[^\0]*)\0(?P<number>\d+)(?:-|(?P<is_match>:)(?:(?P<column>\d+):)?)"
)
"""What ripgrep prints before a line: the file, the line number, and for a match its column."""


class Query(NamedTuple):
    """What to search for. Both ripgrep and its fallback take this."""

    pattern: str
    is_literal: bool
    ignore_case: bool
    before: int
    after: int
    first_match_only: bool
    """Whether the first match of each file is enough."""
    includes: Callable[[str], bool]
    """Says whether a file is searched."""
    name_globs: Sequence[str]
    """If not empty, every included file has a name that matches one of these globs."""


class NotInstalled(Exception):
    """The workspace has no `rg`."""


async def list_files(workspace: Workspace, folder: str) -> list[str]:
    """Return the files under a folder that are not ignored, as paths relative to the root."""
    files: list[str] = []
    rest = b""

    def output(data: bytes) -> None:
        nonlocal rest
        *names, rest = (rest + data).split(b"\0")
        files.extend(_relative(workspace, os.fsdecode(name)) for name in names)

    await _run(workspace, ["--files"], folder, output)
    return files


async def grep(
    ctx: Context,
    target: str,
    is_file: bool,
    query: Query,
    on_line: LineHandler,
) -> None:
    """Call `on_line` for each matching line and each line of context, in order of path."""
    workspace = ctx.workspace
    unfinished: list[bytes] = []
    errors: list[str] = []

    def output(data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished.clear()
        unfinished.append(rest)
        for line in lines:
            if prefix := _LINE_PREFIX.match(line):
                file = _relative(workspace, prefix["file"].decode(errors="replace"))
                if not query.includes(file):
                    continue
                text = line[prefix.end() :].removesuffix(b"\r")
                # The column counts bytes, and the offset counts characters.
                before_match = text[: int(prefix["column"] or 1) - 1].decode(errors="replace")
                offset = len(before_match) if prefix["is_match"] else None
                on_line(file, int(prefix["number"]), text.decode(errors="replace"), offset)
            elif line != b"--":
                errors.append(line.decode(errors="replace"))

    arguments = [
        "--with-filename",
        "--line-number",
        "--sort=path",
        "--crlf",
        "--engine=auto",  # This allows look-around and back-references.
        "--column",
        # There is no --max-columns-preview, because a preview could end in the middle of a key.
        f"--max-columns={ctx.limits.file_bytes}",
        "--ignore-case" if query.ignore_case else "--case-sensitive",
        f"--before-context={query.before}",
        f"--after-context={query.after}",
        f"--regexp={query.pattern}",
    ]
    if query.is_literal:
        arguments.append("--fixed-strings")
    if query.first_match_only:
        arguments.append("--max-count=1")
    if query.name_globs:
        # Unlike --glob, a file type does not bring back the files that git ignores.
        arguments += [*(f"--type-add=wanted:{glob}" for glob in query.name_globs), "--type=wanted"]
    if is_file:
        arguments.append("--text")  # A file that the model names is searched even if it has a NUL.
    # An unreadable file gives the same exit code as a bad pattern, but no message.
    if await _run(workspace, arguments, target, output) > 1 and errors:
        raise invalid_pattern("\n".join(errors))


def invalid_pattern(reason: str) -> ToolError:
    return ToolError(f"The pattern is not valid: {reason}\nFor plain text, give literal=true.")


async def _run(
    workspace: Workspace, arguments: Sequence[str], path: str, output: Callable[[bytes], None]
) -> int:
    """Run ripgrep on a path and return its exit code, or raise NotInstalled."""
    command = ["rg", "--no-config", "--no-messages", "--null", "--hidden", "--glob=!.git"]
    # In a repository, this flag would let a .gitignore above its root hide its files.
    if not any(item.name == ".git" for item in await workspace.list(".")):
        command.append("--no-require-git")
    # Given a relative path, ripgrep 13 misapplies a parent folder's rules that have a slash.
    absolute = posixpath.normpath(posixpath.join(workspace.root, path))
    code = await workspace.run([*command, *arguments, "--", absolute], output=output)
    if code == 127:
        raise NotInstalled
    return code


def _relative(workspace: Workspace, path: str) -> str:
    inside = path.removeprefix(workspace.root.rstrip("/") + "/")
    return inside if inside != path else posixpath.relpath(path, workspace.root)
