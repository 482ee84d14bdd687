"""Listing and reading many files with a few commands, since a workspace may be far away.

The commands need a POSIX shell, `find`, `head` and `printf`. In a workspace that lacks them, or
that runs no commands, each folder is listed and each file is read separately.
"""

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from qi_core import Workspace
from qi_core._util import MB
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.background import Pacer

_NUMBER_BITS = 12
_FILES_PER_RUN = 2**_NUMBER_BITS - 1
_BYTES_PER_RUN = 32 * MB
_ARGUMENT_CHARS = 30_000
"""The length of the paths for one `find`, which keeps its arguments within every system's limit."""

_CHECK_PROGRAMS = """
[ "$(find . -prune -path . -exec printf ok%s {} +)" = ok. ] || exit 127
case $(head -n 1 /dev/null /dev/null) in '==> /dev/null <=='*) ;; *) exit 127 ;; esac
"""
_LIST = (
    r"-name .git -prune -o -type f -exec printf 'f%s\000' {} + "
    r"-o -type d -path '*/./*/*/*/*' -prune -exec printf 'd%s\000' {} +"
)
"""Prints the files of four levels under each `FOLDER/.`, and the folders at which it stops."""


class Listing(NamedTuple):
    """The first levels under some folders, as paths relative to the root."""

    files: list[str]
    deeper_folders: list[str]
    """The folders that were not looked into, each with a final slash."""


class _Enough(Exception):
    """A run has printed as much as should be held in memory."""


async def list_levels(workspace: Workspace, folders: Sequence[str]) -> Listing:
    """List a few levels under these folders, leaving out links and `.git`.

    The caller can skip an ignored folder, which may be huge, before it goes deeper. Each folder has
    a final slash, and the root is the empty string.
    """
    listing = Listing([], [])
    unfinished = b""

    def output(data: bytes) -> None:
        nonlocal unfinished
        *items, unfinished = (unfinished + data).split(b"\0")
        for item in items:
            path = os.fsdecode(item[1:]).replace("/./", "/").removeprefix("./")
            if item.startswith(b"f"):
                listing.files.append(path)
            else:
                listing.deeper_folders.append(f"{path}/")

    if await _find(workspace, [f"./{folder}." for folder in folders], _LIST, output):
        return listing
    return await _list_separately(workspace, folders)


async def _list_separately(workspace: Workspace, folders: Sequence[str]) -> Listing:
    listing = Listing([], [])
    pacer = Pacer()
    for folder in folders:
        with suppress(WorkspaceError):
            for item in await workspace.list(f"./{folder}"):
                if item.kind == "file" and item.name != ".git":
                    listing.files.append(folder + item.name)
                elif item.kind == "folder" and item.name != ".git":
                    listing.deeper_folders.append(f"{folder}{item.name}/")
                await pacer.yield_if_due()
    await _require_reachable(workspace)
    return listing


async def read_files(
    workspace: Workspace, paths: Sequence[str], *, limit: int
) -> AsyncIterator[tuple[str, bytes]]:
    """Yield each file with its content, in order, unless it is unreadable or over `limit` bytes.

    The paths must come from a listing of the workspace, because they are not checked again.
    """
    pacer = Pacer()
    while paths:
        result = await _read_in_one_run(workspace, paths[:_FILES_PER_RUN], limit)
        if result is None:
            break
        files, done_count = result
        paths = paths[done_count:]
        for file in files:
            yield file
            await pacer.yield_if_due()
    for path in paths:
        try:
            yield path, await workspace.read(f"./{path}", limit=limit)
        except WorkspaceError:
            continue
        await pacer.yield_if_due()
    if paths:
        await _require_reachable(workspace)


async def _read_in_one_run(
    workspace: Workspace, paths: Sequence[str], limit: int
) -> tuple[list[tuple[str, bytes]], int] | None:
    """Return the first files with their content, and how many of the paths that has dealt with.

    `head` is the one POSIX utility that prints many files and tells them apart, by a line
    `==> PATH <==` before each. A file could hold such a line too. So each path is spelled with a
    random number that no file can know, and then with its own number. Number 0 is /dev/null, which
    makes `head` print that line even for a single file.
    """
    secret = "/" + _spell(secrets.randbits(40), 40)
    spelled = [f".{secret}{_spell(number)}{path}" for number, path in enumerate(paths, 1)]
    action = f"-exec head -n {limit + 1} {secret}{_spell(0)}dev/null {{}} +"
    printed = bytearray()

    def output(data: bytes) -> None:
        printed.extend(data)
        if len(printed) > _BYTES_PER_RUN + limit:
            raise _Enough

    is_whole = True
    try:
        expression = f"-prune -type f -size -{limit + 1}c {action}"
        if not await _find(workspace, spelled, expression, output):
            return None
    except _Enough:
        is_whole = False
    contents = await asyncio.to_thread(_split_files, printed, secret, paths)
    done_count = len(paths)
    if not is_whole:
        # The last file may be cut short, so the next run starts with it.
        done_count = max(contents.popitem()[0], 1)
    return [(paths[index], data) for index, data in contents.items()], done_count


def _spell(number: int, bits: int = _NUMBER_BITS) -> str:
    """Return a number's bits as `//` and `./`, which do not change where a path leads."""
    return f"{number:0{bits}b}".replace("0", "//").replace("1", "./")


def _split_files(printed: bytearray, secret: str, paths: Sequence[str]) -> dict[int, bytes]:
    """Return the content of each file in the output of `head`, by the index of its path."""
    # Some versions of `head` put quotes around an unusual name.
    heading = rf"==> ['\"]?\.?{re.escape(secret)}((?:[./]/){{{_NUMBER_BITS}}})"
    _, *parts = re.split(heading.encode(), printed)
    numbers = [int(bits[::2].replace(b"/", b"0").replace(b".", b"1"), 2) for bits in parts[::2]]
    contents = {}
    for number, text, next_number in zip(numbers, parts[1::2], [*numbers[1:], 0], strict=False):
        if number:
            content = text.removeprefix(os.fsencode(paths[number - 1])).partition(b" <==\n")[2]
            # `head` adds a newline before each heading but its first.
            contents[number - 1] = content[:-1] if next_number else content
    return contents


async def _find(
    workspace: Workspace, paths: Sequence[str], expression: str, output: Callable[[bytes], None]
) -> bool:
    """Apply `find` to any number of paths in one run, and return False if that is impossible."""
    commands = (f"find {words} {expression}" for words in _quoted_batches(paths))
    script = os.fsencode("\n".join([_CHECK_PROGRAMS, *commands, "exit 0\n"]))
    try:
        code = await workspace.run(
            ["sh"], input=script, env={"LC_ALL": "C"}, output=output, errors=lambda _: None
        )
    except WorkspaceError:
        await _require_reachable(workspace)
        return False
    return code == 0


def _quoted_batches(paths: Sequence[str]) -> Iterator[str]:
    batch = ""
    for path in paths:
        if len(batch) > _ARGUMENT_CHARS:
            yield batch
            batch = ""
        batch += f" {shlex.quote(path)}"
    yield batch


async def _require_reachable(workspace: Workspace) -> None:
    """Raise WorkspaceError if the connection is lost, which must not pass for unreadable files."""
    await workspace.resolve(".")
