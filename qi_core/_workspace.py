"""The contract between tools and the machine that they act on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

import attrs

SandboxMode = Literal["read-only", "workspace-write", "danger-full-access"]


@attrs.frozen(kw_only=True)
class FileInfo:
    """One item of a folder. A link is reported as a link, never followed."""

    name: str
    kind: Literal["file", "folder", "link", "other"]


class Workspace(Protocol):
    """Files and processes. Replace it to confine or relocate every tool at once.

    Paths are relative to `root`, or absolute. Each method raises `WorkspaceError`, with a
    message for the model, if a path leads outside the workspace or the operation fails.

    Two members are optional, and a workspace that wraps another should pass them on.

    `confinement` is a list of words for the restrictions that it enforces, such as `offline`. A
    turn records them, and resumes only in a workspace that has them all, or that the host names.

    `lock_file(path)` returns an async context manager that keeps other holders of that file
    waiting. Without it, changes are serialised only among one user's processes on this machine.
    """

    @property
    def root(self) -> str:
        """The absolute path in which commands start."""

    async def resolve(self, path: str) -> str:
        """Return the path with links followed, relative to the root, with `/` between parts.

        It starts with `..` if it is in a further folder that the workspace has.
        """

    async def read(self, path: str, *, limit: int) -> bytes:
        """Return a regular file's content. A file of more than `limit` bytes is an error."""

    async def write(self, path: str, data: bytes) -> None:
        """Set a file's content, making folders as needed and keeping its links and mode.

        A failure should leave the old content or the new, never a mixture.
        """

    async def remove(self, path: str) -> None:
        """Remove a file, an empty folder or a link. What a link leads to stays, wherever it is."""

    async def list(self, path: str) -> Sequence[FileInfo]:
        """Return a folder's items, sorted by name."""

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
        """Run a program with no terminal, and return its exit code.

        `input` is all that it can read. `output` gets standard output as it comes, and standard
        error too unless there is `errors`. `env` adds variables; None removes one. `cwd`
        may be any folder that the program itself could change to.

        However the call ends (the program exits, `output` raises, the task is cancelled), the
        program and the processes that it started end with it. A program that is not installed
        gives 127, and one killed by a signal 128 plus its number, as in a shell.
        """
