"""A folder on this machine."""

import asyncio
import heapq
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

from qi_core._protocols import FileInfo
from qi_core._util.aio import describe, uninterrupted
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces._changing import disk_lock, wait_for
from qi_core.workspaces._process import run_process
from qi_core.workspaces._replacing import write_whole

_INHERITED = ("PATH", "HOME", "LANG", *(("SYSTEMROOT", "PATHEXT") if os.name == "nt" else ()))
_SMALL_BYTES = 64_000
"""Reading a file up to this size takes less time than handing it to a thread would."""
_SORTED_AT_ONCE = 10_000
"""A sort keeps the GIL, so a long one would hold the event loop even from a thread."""


class LocalWorkspace:
    """A `Workspace` whose file operations stay inside `root`, links resolved.

    Commands start in `root` but are not confined: they can do whatever this process can. They
    get PATH, HOME, LANG and `env`, and none of the host's other variables. `readable` names
    files and folders outside the root that `read` may also reach, and `writable` folders that
    count as part of it. A path that leads elsewhere, or an operation that fails, raises
    `WorkspaceError`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        env: Mapping[str, str] | None = None,
        readable: Iterable[str | os.PathLike[str]] = (),
        writable: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        if isinstance(readable, str) or isinstance(writable, str):
            raise ConfigError("readable= and writable= each take a list of paths, not one string.")
        self._writable = [os.path.realpath(os.path.expanduser(path)) for path in writable]
        for folder in (it for it in self._writable if not os.path.isdir(it)):
            raise ConfigError(f"{folder} is not a folder, so it cannot be added to the workspace.")
        self._readable = [os.path.realpath(os.path.expanduser(path)) for path in readable]
        try:
            self._root = os.path.realpath(os.path.expanduser(root))
        except FileNotFoundError:
            raise ConfigError("The current folder no longer exists. Change to another.") from None
        if not os.path.isdir(self._root):
            raise ConfigError(f"The workspace {root} is not a folder. Create it, or give another.")
        self._env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._env.update(env or {})
        for name, value in self._env.items():
            if not isinstance(value, str | os.PathLike):
                raise ConfigError(f"env= has a {type(value).__name__} for {name}. Give a string.")
        self._stamps: dict[str, tuple[int, ...]] = {}
        """The `_stamp` that each locked file had when it was locked."""

    def __repr__(self) -> str:
        return f"LocalWorkspace({self.root!r})"

    @property
    def root(self) -> str:
        """The absolute path of the folder, with links resolved."""
        return self._root

    async def resolve(self, path: str) -> str:
        """Return the path with links followed, relative to the root. It need not exist."""
        with self._at(path) as real:
            inside = real.removeprefix(self._root + os.sep)  # much faster than relpath
            relative = inside if inside != real else os.path.relpath(real, self._root)
            return relative.replace(os.sep, "/")

    async def read(self, path: str, *, limit: int) -> bytes:
        """Return a regular file's content. A file of more than `limit` bytes is an error."""
        with self._at(path, self._readable) as real:
            size = _regular(path, real).st_size
            if size > limit:
                raise WorkspaceError(
                    f"{path} has {size:,} bytes, past the limit of {limit:,} for a file. "
                    "Use a command to work on part of it."
                )
            if size > _SMALL_BYTES:
                return await asyncio.to_thread(Path(real).read_bytes)
            with open(real, "rb", buffering=0) as file:
                return file.readall()

    async def write(self, path: str, data: bytes) -> None:
        """Set a file's content, making folders as needed, and keep its links, owner and mode.

        A failure or a kill leaves the old content or the new.
        """

        def write(real: str, expected: tuple[int, ...] | None) -> None:
            def check() -> None:
                if expected is not None and _stamp(real) != expected:
                    raise WorkspaceError(
                        f"{path} was changed by another program just now. Read it again."
                    )

            if os.path.exists(real):
                _regular(path, real)
            os.makedirs(os.path.dirname(real), exist_ok=True)
            write_whole(Path(real), data, check=check)

        if path.endswith("/"):
            raise WorkspaceError(f"{path} names a folder. Give the name of a file in it.")
        with self._at(path) as real:
            await uninterrupted(asyncio.to_thread(write, real, self._stamps.pop(real, None)))

    @asynccontextmanager
    async def lock_file(self, path: str) -> AsyncIterator[None]:
        """Keep other processes from changing a file, as `locked_file` asks.

        An editor takes no such lock, so the next `write` is refused if one saves meanwhile.
        """
        with ExitStack() as lock:
            with self._at(path) as real:
                await wait_for(lock.enter_context(disk_lock(real)))
                self._stamps[real] = _stamp(real)
            try:
                yield
            finally:
                self._stamps.pop(real, None)

    async def remove(self, path: str) -> None:
        """Remove a file, an empty folder or a link. What a link leads to stays, wherever it is."""
        with self._at(path, follow=False) as real:
            if real in (self._root, *self._writable):
                raise WorkspaceError("The root of the workspace cannot be removed.")
            (os.rmdir if stat.S_ISDIR(os.lstat(real).st_mode) else os.unlink)(real)

    async def list(self, path: str) -> Sequence[FileInfo]:
        """Return a folder's items, sorted by name."""

        def items(real: str) -> Sequence[FileInfo]:
            runs = []
            with os.scandir(real) as found:
                while run := [(it.name, _kind(it)) for it in islice(found, _SORTED_AT_ONCE)]:
                    runs.append(sorted(run))
            return [FileInfo(name=name, kind=kind) for name, kind in heapq.merge(*runs)]

        with self._at(path) as real:
            return await asyncio.to_thread(items, real)

    async def run(
        self,
        command: Sequence[str],
        *,
        output: Callable[[bytes], None],
        cwd: str = ".",
        env: Mapping[str, str | None] | None = None,
        input: bytes = b"",
        errors: Callable[[bytes], None] | None = None,
    ) -> int:
        """Run a program with no terminal, as `Workspace.run` says, and return its exit code.

        It is not confined. What it started ends with it, but for a daemon that has left its
        session.
        """
        merged = {**self._env, **(env or {})}
        variables = {name: value for name, value in merged.items() if value is not None}
        try:
            folder = os.path.join(self.root, cwd)
            return await run_process(command, folder, variables, input, output, errors)
        except (OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and error.filename == command[0]:
                (errors or output)(f"{command[0]}: command not found\n".encode())
                return 127
            raise WorkspaceError(f"Cannot run {command[0]}: {describe(error)}") from error

    def _real(self, path: str) -> str:
        """Resolve links. The root has none, so a plain path is only looked at from there down."""
        place = self._root.rstrip(os.sep)
        for name in path.split(os.sep):
            place += os.sep + name
            if name in ("", ".", "..") or "\0" in name or os.path.islink(place):
                return os.path.realpath(os.path.join(self._root, path))
        return place

    def _itself(self, path: str) -> str:
        """Resolve links, but not one that the path ends in."""
        folder, name = os.path.split(path.rstrip(os.sep))
        place = os.path.join(self._real(folder), name)
        return place if os.path.islink(place) else self._real(path)

    @contextmanager
    def _at(self, path: str, others: Sequence[str] = (), *, follow: bool = True) -> Iterator[str]:
        """Give the real location of a path inside the root, and word any failure for the model."""
        try:
            real = (self._real if follow else self._itself)(os.path.expanduser(path))
            if not any(_is_in(real, it) for it in (self._root, *self._writable, *others)):
                raise WorkspaceError(
                    f"{path} leads outside the workspace. Use a path inside {self._root}."
                )
            yield real
        except OSError as error:
            raise WorkspaceError(f"{path}: {error.strerror}.") from error
        except ValueError as error:
            raise WorkspaceError(f"{path!r} is not a valid path: {error}.") from error


def _is_in(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _regular(path: str, real: str | Path) -> os.stat_result:
    status = os.stat(real)
    if not stat.S_ISREG(status.st_mode):  # opening a pipe or a device could block for ever
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
        raise WorkspaceError(f"{path} is {what}, not a file.")
    return status


def _stamp(real: str) -> tuple[int, ...]:
    """Return a value that changes when a file does."""
    try:
        status = os.stat(real)
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _kind(item: os.DirEntry[str]) -> Literal["file", "folder", "link", "other"]:
    if item.is_symlink():
        return "link"
    return "folder" if item.is_dir() else "file" if item.is_file() else "other"
