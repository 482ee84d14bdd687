"""A folder on this machine."""

import asyncio
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from qi_core._tasks import describe
from qi_core._workspace import FileInfo
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces._process import run_process

T = TypeVar("T")

_INHERITED = ("PATH", "HOME", "LANG")


class LocalWorkspace:
    """A `Workspace` whose file operations stay inside `root`, links resolved.

    Commands start in `root` but are not confined: they can do whatever this process can. They
    get PATH, HOME, LANG and `env`, and none of the host's other variables.
    """

    def __init__(self, root: str | os.PathLike[str], *, env: Mapping[str, str] | None = None):
        self._root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self._root.is_dir():
            raise ConfigError(f"The workspace {root} is not a folder. Create it, or give another.")
        self._env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._env.update(env or {})

    def __repr__(self) -> str:
        return f"LocalWorkspace({self.root!r})"

    @property
    def root(self) -> str:
        return str(self._root)

    async def resolve(self, path: str) -> str:
        return await self._at(path, lambda real: real.relative_to(self._root).as_posix())

    async def read(self, path: str, *, limit: int) -> bytes:
        def read(real: Path) -> bytes:
            size = _regular(path, real).st_size
            if size > limit:
                raise WorkspaceError(
                    f"{path} has {size:,} bytes, past the limit of {limit:,} for a file. "
                    "Use a command to work on part of it."
                )
            return real.read_bytes()

        return await self._at(path, read)

    async def write(self, path: str, data: bytes) -> None:
        def write(real: Path) -> None:
            real.parent.mkdir(parents=True, exist_ok=True)
            if not real.exists():
                real.touch()
            size = _regular(path, real).st_size
            # In place, which keeps hard links, owner and mode. The part that needs new room goes
            # first, so that a full disk leaves the old content as it was.
            try:
                with open(real, "ab") as file:
                    file.write(data[size:])
            except OSError:
                os.truncate(real, size)
                raise
            with open(real, "r+b") as file:
                file.write(data[:size])
                file.truncate(len(data))

        await self._at(path, write)

    async def list(self, path: str) -> Sequence[FileInfo]:
        def items(real: Path) -> Sequence[FileInfo]:
            with os.scandir(real) as found:
                ordered = sorted(found, key=lambda item: item.name)
                return [FileInfo(name=item.name, kind=_kind(item)) for item in ordered]

        return await self._at(path, items)

    async def run(
        self,
        command: Sequence[str],
        *,
        output: Callable[[bytes], None],
        env: Mapping[str, str | None] | None = None,
    ) -> int:
        merged = {**self._env, **(env or {})}
        variables = {name: value for name, value in merged.items() if value is not None}
        try:
            return await run_process(command, cwd=self.root, env=variables, output=output)
        except (OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and error.filename == command[0]:
                output(f"{command[0]}: command not found\n".encode())
                return 127
            raise WorkspaceError(f"Cannot run {command[0]}: {describe(error)}") from error

    async def _at(self, path: str, work: Callable[[Path], T]) -> T:
        """Do blocking work on the real location of a path that is inside the root."""

        def confined() -> T:
            try:
                real = Path(os.path.realpath(self._root / os.path.expanduser(path)))
                if not real.is_relative_to(self._root):
                    raise WorkspaceError(
                        f"{path} leads outside the workspace. Use a path inside {self._root}."
                    )
                return work(real)
            except OSError as error:
                raise WorkspaceError(f"{path}: {error.strerror}.") from error
            except ValueError as error:
                raise WorkspaceError(f"{path!r} is not a valid path: {error}.") from error

        return await asyncio.to_thread(confined)


def _regular(path: str, real: Path) -> os.stat_result:
    status = real.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe or a device could block for ever
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
        raise WorkspaceError(f"{path} is {what}, not a file.")
    return status


def _kind(item: os.DirEntry[str]) -> Literal["file", "folder", "link", "other"]:
    if item.is_symlink():
        return "link"
    return "folder" if item.is_dir() else "file" if item.is_file() else "other"
