"""The workspace that is a folder behind a command, in a container or on another machine."""

import errno
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from qi_core._protocols import FileInfo
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces import _scripts as scripts
from qi_core.workspaces._connection import VARIABLE_NAME, Connection
from qi_core.workspaces._process import split_long_script

_MESSAGES = {
    "no-root": "The workspace {root} is not a folder where {program} leads. Create it there.",
    "no-folder": "Cannot run a command in {path}: it is not a folder that can be entered.",
    "outside": "{path} leads outside the workspace. Use a path inside {root}.",
    "is-root": "The root of the workspace cannot be removed.",
    "folder": "{path} is a folder, not a file.",
    "special": "{path} is a pipe, socket or device, not a file.",
    "damaged": "{path} could not be written or put back. Its old content is in {detail}.",
}
"""The message for each status with which a script reports a failure."""
_MAX_SHELL_NUMBER = 2**63 - 1


class CommandWorkspace:
    """A `Workspace` behind a command, such as `docker exec -i NAME` or `ssh HOST`.

    The far side needs only a POSIX shell and the POSIX utilities. Each operation runs the command
    once, and a failed connection raises `WorkspaceError`. File operations stay inside `root`, even
    through symbolic links. Programs can do whatever the far side's user can.

    Args:
        prefix: The command, as a list of words. With `sh` added, it must run that shell on the far
            side and connect its standard streams, with no terminal. It gets this process's
            environment, and never a chance to ask for a password.
        root: The absolute path of an existing folder on the far side.
        env: Variables for programs, which otherwise have only those of the far side.
        timeout: The time limit in seconds for a file operation, and for reaching the far side to
            run a program.
    """

    def __init__(
        self,
        prefix: Sequence[str | os.PathLike[str]],
        *,
        root: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
    ) -> None:
        words = list(prefix) if isinstance(prefix, Sequence) and not isinstance(prefix, str) else []
        if not words or not all(map(_is_text, words)):
            raise ConfigError('The prefix must be a list of words, such as ["ssh", "HOST"].')
        if not (_is_text(root) and posixpath.isabs(root)):
            raise ConfigError(f"root= must be an absolute path on the far side, and is {root!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError("timeout= must be a positive number of seconds.")
        for name, value in (env or {}).items():
            if not VARIABLE_NAME.fullmatch(name):
                raise ConfigError(_bad_name_message(name))
            if not _is_text(value):
                raise ConfigError(f"env= must have a string with no NUL for {name}.")
        self._root = "/" + posixpath.normpath(root).lstrip("/")
        self._env = dict(env or {})
        self._connection = Connection([os.fspath(word) for word in words], timeout)

    def __repr__(self) -> str:
        return f"CommandWorkspace([{self._connection.program!r}, ...], root={self._root!r})"

    @property
    def root(self) -> str:
        """The absolute path of the folder on the far side."""
        return self._root

    @property
    def confinement(self) -> Sequence[str]:
        """The one word `remote`, so that a paused turn does not resume on this machine."""
        return ["remote"]

    async def resolve(self, path: str) -> str:
        """Return the path with links followed, relative to the root. The path need not exist."""
        return os.fsdecode(await self._use_file(path, scripts.RESOLVE)).lstrip("/") or "."

    async def read(self, path: str, *, limit: int) -> bytes:
        """Return a regular file's content. A file of more than `limit` bytes is an error."""
        variables = scripts.assign(limit=str(int(min(limit, _MAX_SHELL_NUMBER))))
        return await self._use_file(path, variables + scripts.READ, limit=limit)

    async def write(self, path: str, data: bytes) -> None:
        """Set a file's content, making folders as needed, and keep its links, owner and mode.

        A failure or a lost connection leaves the old content or the new.
        """
        if path.endswith("/"):
            raise WorkspaceError(f"{path} names a folder. Give the name of a file in it.")
        content = await scripts.content_function(data)
        await self._use_file(path, content + scripts.assign(size=str(len(data))) + scripts.WRITE)

    async def remove(self, path: str) -> None:
        """Remove a file, an empty folder or a link. A link's target is never removed."""
        await self._use_file(path, scripts.REMOVE)

    async def list(self, path: str) -> Sequence[FileInfo]:
        """Return a folder's items, sorted by name."""
        listing = os.fsdecode(await self._use_file(path, scripts.LIST))
        items = (item.split("/") for item in listing.split("\0")[:-1])
        kinds = {name: kind for kind, name in items}
        return [FileInfo(name=name, kind=cast(Any, kinds[name])) for name in sorted(kinds)]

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
        """Run a program on the far side, as `Workspace.run` describes, and return its exit code.

        The program and the processes that it started also end if this process is killed.
        """
        try:
            parts = [
                scripts.assign(qi_root=self._root, qi_folder=posixpath.join(self._root, cwd)),
                scripts.assign(qi_has_input="yes" if input else ""),
                _start_function(command, {**self._env, **(env or {})}, merge_errors=not errors),
            ]
        except ValueError as error:
            raise WorkspaceError(f"Cannot run the command: {error}") from None
        parts += [await scripts.content_function(input), scripts.ENTER_ROOT, scripts.RUN]
        status, messages = await self._connection.run(
            b"".join(parts), output, errors, may_take_long=True
        )
        if not status.startswith("exit "):
            raise self._error(cwd, status, messages)
        return int(status.removeprefix("exit "))

    async def _use_file(self, path: str, script: bytes, *, limit: int | None = None) -> bytes:
        """Run the script of a file operation, and return its output of at most `limit` bytes."""
        try:
            variables = scripts.assign(qi_root=self._root, given=path)
        except ValueError as error:
            raise WorkspaceError(f"{path!r} is not a valid path: {error}.") from error
        printed = bytearray()

        def check_size(size: int) -> None:
            if limit is not None and size > limit:
                raise WorkspaceError(
                    f"{path} has {size:,} bytes, past the limit of {limit:,} for a file. "
                    "Use a command to work on part of it."
                )

        def output(data: bytes) -> None:
            printed.extend(data)
            check_size(len(printed))  # A file can grow while it is read.

        status, messages = await self._connection.run(
            b"".join([variables, scripts.ENTER_ROOT, scripts.PATHS, script]), output
        )
        if status.startswith("large "):
            check_size(int(status.removeprefix("large ")))
        if status != "ok":
            raise self._error(path, status, messages)
        return bytes(printed)

    def _error(self, path: str, status: str, messages: str) -> WorkspaceError:
        """Return the error for a script's status, in the words that `LocalWorkspace` uses."""
        word, _, detail = status.partition(" ")
        if message := _MESSAGES.get(word):
            program = self._connection.program
            return WorkspaceError(
                message.format(path=path, root=self._root, program=program, detail=detail)
            )
        if number := getattr(errno, word, None):
            error = WorkspaceError(f"{path}: {os.strerror(number)}.")
            error.__cause__ = OSError(number, os.strerror(number))
            return error
        # A utility's message ends with the cause, as in "rmdir: x: Directory not empty".
        last_line = messages.strip().rpartition("\n")[2]
        cause = last_line if last_line.endswith("not found") else last_line.rpartition(": ")[2]
        return WorkspaceError(f"{path}: {cause or 'The operation failed'}.")


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in str(value)


def _bad_name_message(name: str) -> str:
    # What follows an = would be a value, which may be a key.
    shown = name.partition("=")[0]
    return f"A shell cannot set the variable {shown!r}. Use only letters, digits and _ in a name."


def _start_function(
    command: Sequence[str], env: Mapping[str, str | None], *, merge_errors: bool
) -> bytes:
    """Return the definition of the shell function `start`, which becomes the program."""
    if not command:
        raise ValueError("it is empty.")
    lines = [b"start() {", b"exec 2>&1 4>&-" if merge_errors else b"exec 2>&4 4>&-"]
    for name, value in env.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise ValueError(_bad_name_message(name))
        if value is None:
            lines.append(b"unset " + name.encode())
        else:
            lines.append(b"export %s=%s" % (name.encode(), scripts.quote(value)))
    # Some shells would take such a name for an option of `exec`, and others do not know `--`.
    words = ["env", "--", *command] if command[0].startswith("-") else split_long_script(command)
    return b"\n".join([*lines, b" ".join([b"exec", *map(scripts.quote, words)]), b"}\n"])
