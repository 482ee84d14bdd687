"""Searching with `rg`, run through the workspace."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence

from qi_core import ToolError, Workspace

Show = Callable[[str, int, str, bool], None]
"""Takes a file, a line's number, its text, and whether it is a match or only context."""

_LINE = re.compile(r"(.*?)\0(\d+)([:-])(.*?)\r?", re.DOTALL)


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
    workspace: Workspace, target: str, pattern: str, ignore_case: bool, context: int, show: Show
) -> None:
    """Call `show` for each line found, in the order of the paths."""
    rest = b""
    complaints: list[str] = []

    def output(data: bytes) -> None:
        nonlocal rest
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            text = line.decode(errors="replace")
            if found := _LINE.fullmatch(text):
                show(_relative(workspace, found[1]), int(found[2]), found[4], found[3] == ":")
            elif text != "--":
                complaints.append(text)

    arguments = [
        "--with-filename",
        "--line-number",
        "--sort=path",
        "--crlf",
        "--engine=auto",  # for look-around and back-references
        "--max-columns=2100",
        "--max-columns-preview",
        "--ignore-case" if ignore_case else "--case-sensitive",
        f"--context={context}",
        f"--regexp={pattern}",
    ]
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
