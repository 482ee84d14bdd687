"""Reading a workspace's files: one at a time, or many with their modes in one round trip."""

import asyncio
import io
import posixpath
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import attrs

from qi_core import Workspace
from qi_core._util import MB
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.paths import kind_at

# The modes of a file, as git writes them.
REGULAR = "100644"
EXECUTABLE = "100755"
LINK = "120000"

_MAX_OUTPUT_BYTES = 200 * MB

_READ_SCRIPT = r"""
xargs -0 sh -c '
  size=$1; shift
  printf "\000" >&2
  find "$@" -prune \( -type f -o -type l \) -print0 >&2 2>/dev/null
  find . -prune -print0 >&2
  exec 2>/dev/null
  find "$@" -prune \( -type l -o -type f -size -100000c -size "-${size}c" \) -exec tar cf - {} +
  find "$@" -prune -type f -size +99999c -size "-${size}c" -exec tar cf - {} +
  exit 0
' sh "$1" | head -c "$2"
"""
"""Prints tar archives of the paths on standard input, and lists those that exist as errors.

Small files go first, so that a few large ones do not use up the limit. The list is whole even if
the archives are cut short, and the `.` in it shows that `find` has run.
"""
_TAR_ENV = {
    # GNU tar would take a backslash in a name for an escape.
    "TAR_OPTIONS": "--no-unquote",
    "COPYFILE_DISABLE": "1",  # macOS would add a file for each file's attributes.
    "LC_ALL": "C",
}


@attrs.frozen(repr=False)
class FileState:
    """A file's content and mode. The content of a link is its target."""

    data: bytes
    mode: str = REGULAR
    permissions: int | None = attrs.field(default=None, eq=False)


class ScriptResult(NamedTuple):
    """The standard output and standard error of a script that succeeded."""

    output: bytes
    errors: bytes


def decode(data: bytes) -> str:
    """Decode a path, or a list of paths, so that `encode` gives the same bytes back."""
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a relative path, deepest first."""
    while path := path.rpartition("/")[0]:
        yield path


async def run_script(
    workspace: Workspace,
    script: str,
    *arguments: str,
    env: Mapping[str, str | None] | None = None,
    input: bytes = b"",
) -> ScriptResult:
    """Run a POSIX shell script in the workspace's root. Raises WorkspaceError if it fails."""
    output, errors = bytearray(), bytearray()

    def collect(data: bytes) -> None:
        output.extend(data)
        if len(output) > _MAX_OUTPUT_BYTES:
            raise WorkspaceError("The workspace has too many files.")

    command = ["sh", "-c", script, "sh", *arguments]
    code = await workspace.run(command, output=collect, errors=errors.extend, env=env, input=input)
    if code:
        reason = errors.decode(errors="replace").strip().partition("\n")[0]
        raise WorkspaceError(reason or f"A script exited with {code}.")
    return ScriptResult(bytes(output), bytes(errors))


async def read_states(
    workspace: Workspace, paths: Sequence[str], *, file_bytes: int, total_bytes: int
) -> dict[str, FileState | None]:
    """Return each file's content and mode, with None where there is neither a file nor a link.

    A path is left out if it cannot be read, is past either limit, or is outside the root. No link
    is followed, so there is nothing under a link to a folder.
    """
    paths = [path for path in paths if not {"", ".", ".."}.intersection(path.split("/"))]
    if not paths:
        return {}
    folders = {folder for path in paths for folder in parents(path)}
    names = encode("".join(f"./{path}\0" for path in [*paths, *folders]))
    archives, listing = await run_script(
        workspace, _READ_SCRIPT, str(file_bytes + 1), str(total_bytes), env=_TAR_ENV, input=names
    )
    existing = {name.removeprefix("./") for name in decode(listing).split("\0")}
    if "." not in existing:
        raise WorkspaceError("The workspace lacks xargs or find.")
    found = await asyncio.to_thread(_unpack, archives)
    states: dict[str, FileState | None] = {}
    for path in paths:
        if path not in existing or existing.intersection(parents(path)):
            states[path] = None
        elif path in found:
            states[path] = found[path]
    return states


def _unpack(archives: bytes) -> dict[str, FileState]:
    """Return the files in a series of tar archives, up to where the series was cut short."""
    states: dict[str, FileState] = {}
    with (
        suppress(tarfile.TarError),
        tarfile.open(
            fileobj=io.BytesIO(archives), mode="r:", ignore_zeros=True, encoding="utf-8"
        ) as archive,
    ):
        for member in archive:
            path = member.name.removeprefix("./")
            if member.issym():
                states[path] = FileState(encode(member.linkname), LINK)
            elif member.islnk():  # A hard link names an earlier member.
                if first := states.get(member.linkname.removeprefix("./")):
                    states[path] = first
            elif member.isfile() and (content := archive.extractfile(member)):
                mode = EXECUTABLE if member.mode & stat.S_IXUSR else REGULAR
                states[path] = FileState(content.read(), mode, member.mode & 0o777)
    return states


def with_parents(paths: Iterable[str]) -> set[str]:
    """Return some paths together with all the folders above them."""
    found = set(paths)
    folders = {path.rpartition("/")[0] for path in found} - {""}
    return found.union(folders, *map(parents, folders))


async def missing_paths(workspace: Workspace, path: str) -> list[str]:
    """Return those of a resolved path and its parent folders that do not exist, deepest first."""
    try:
        return [] if await kind_at(workspace, path) else [path]
    except WorkspaceError:
        folder = posixpath.dirname(path)
        missing_folders = await missing_paths(workspace, folder) if folder else []
        if not missing_folders:
            raise
        return [path, *missing_folders]


async def read_if_exists(workspace: Workspace, path: str, limit: int) -> bytes | None:
    """Return a file's content, or None for no file. Raises WorkspaceError if it is unreadable."""
    try:
        return await workspace.read(f"./{path}", limit=limit)
    except WorkspaceError:
        if await missing_paths(workspace, path):
            return None
        raise
