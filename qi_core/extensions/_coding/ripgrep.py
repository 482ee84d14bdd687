"""Searching with `rg`, run through the workspace."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence

from qi_core import Context, ToolError, Workspace

Show = Callable[[str, int, str, int | None], None]
"""Takes a file, a line's number, its text, and where its first match starts (None for context)."""

_LINE = re.compile(rb"([^\0]*)\0(\d+)(?:-|(:)(?:(\d+):)?)")
"""What stands before the text: the file, the line's number, and for a match its column."""


class NotInstalled(Exception):
    """The workspace has no `rg`."""


async def files(workspace: Workspace, folder: str) -> list[str]:
    """Return the files under a folder that are not ignored, by their paths from the root."""
    found, rest = list[str](), b""

    def output(data: bytes) -> None:
        nonlocal rest
        *names, rest = (rest + data).split(b"\0")
        found.extend(_relative(workspace, os.fsdecode(name)) for name in names)

    await _run(workspace, ["--files"], folder, output)
    return found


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
    workspace, unfinished = ctx.workspace, list[bytes]()
    complaints: list[str] = []

    def output(data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished.clear()
        unfinished.append(rest)
        for line in lines:
            if found := _LINE.match(line):
                text = line[found.end() :].removesuffix(b"\r")
                before = text[: int(found[4] or 1) - 1].decode(errors="replace")
                file = _relative(workspace, found[1].decode(errors="replace"))
                start = len(before) if found[3] else None
                show(file, int(found[2]), text.decode(errors="replace"), start)
            elif line != b"--":
                complaints.append(line.decode(errors="replace"))

    arguments = [
        "--with-filename",
        "--line-number",
        "--sort=path",
        "--crlf",
        "--engine=auto",  # for look-around and back-references
        "--column",
        f"--max-columns={ctx.limits.file_bytes}",  # with no preview, which could cut a key
        "--ignore-case" if ignore_case else "--case-sensitive",
        f"--context={context}",
        f"--regexp={pattern}",
    ]
    if is_file:
        arguments.append("--text")  # a file that is named is searched even if it has a NUL
    # An unreadable file gives the same exit code as a bad pattern, but no message.
    if await _run(workspace, arguments, target, output) > 1 and complaints:
        raise ToolError("The pattern is not valid: " + "\n".join(complaints))


async def _run(
    workspace: Workspace, arguments: Sequence[str], path: str, output: Callable[[bytes], None]
) -> int:
    command = ["rg", "--no-config", "--no-messages", "--null", "--hidden", "--glob=!.git"]
    # In a repository, this flag would let a .gitignore above its root hide its files.
    if not any(item.name == ".git" for item in await workspace.list(".")):
        command.append("--no-require-git")
    # Given a relative path, ripgrep 13 misreads the rules with a slash in the folders above it.
    absolute = posixpath.normpath(posixpath.join(workspace.root, path))
    code = await workspace.run([*command, *arguments, "--", absolute], output=output)
    if code == 127:
        raise NotInstalled
    return code


def _relative(workspace: Workspace, path: str) -> str:
    inside = path.removeprefix(workspace.root.rstrip("/") + "/")
    return inside if inside != path else posixpath.relpath(path, workspace.root)
