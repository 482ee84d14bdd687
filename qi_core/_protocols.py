"""The two protocols through which the loop reaches the outside world: `Model` and `Workspace`."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs

from qi_core._messages import Request


class Model(Protocol):
    """The protocol for a language model, which sends one request and streams back the reply.

    The runtime takes care of retries and deadlines, and assembles the chunks into a reply.

    A model may also have these attributes: `price`, a `Price`; `max_tokens`, the output limit of
    all its requests; `reasoning`, whether it thinks; `vision`, whether it takes images; `pdf`,
    whether it takes PDFs, which come as OpenAI's `file` parts; and `host`, its server's host and
    port. Facts that the model does not give are looked up by its name.

    A model may also have `secrets`, a list of the keys that it sends, which are then masked in tool
    results and recordings. A model that wraps another should pass all of these attributes on.
    """

    @property
    def provider(self) -> str:
        """The name of the provider. A session records the model as `provider/name`."""

    @property
    def name(self) -> str:
        """The model's id at that provider."""

    @property
    def context_window(self) -> int | None:
        """The most tokens that a request may hold, or None to look that up by the model's name."""

    def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Send the request once, and yield chunks in the format of OpenAI's chat API.

        A complete reply must include a `finish_reason`. Yield `usage` only if the provider counted
        the tokens. On failure, raise `ModelError` with no API key in its message.
        """


SandboxMode = Literal["read-only", "workspace-write", "danger-full-access"]
"""How far the tools are confined.

`read-only` and `workspace-write` run commands in a `SandboxWorkspace`, where the first may change
nothing and the second may change the workspace. `danger-full-access` uses no sandbox.
"""


@attrs.frozen(kw_only=True)
class FileInfo:
    """One item in a folder, as `Workspace.list` returns it."""

    name: str
    """The item's name, without the folder's path."""
    kind: Literal["file", "folder", "link", "other"]
    """What the item is. A symbolic link is reported as `link`, and is never followed."""


class Workspace(Protocol):
    """The protocol through which tools use files and run programs.

    Give the runtime another workspace to confine or relocate every tool at once. Paths are
    absolute, or relative to `root`. Each method raises `WorkspaceError`, with a message for the
    model, if a path leads outside the workspace or the operation fails.

    Two members are optional, and a workspace that wraps another should pass them on.

    `confinement` is a list of words for the restrictions that the workspace enforces, such as
    `offline`. A turn records these words. It resumes only in a workspace that has them all, or in
    one that the host passes explicitly.

    `lock_file(path)` returns an async context manager that holds an exclusive lock on the file.
    Without this method, changes to a file are serialised only among one user's processes on this
    machine.

    `qi_core.testing.workspace_checks` tests a workspace against this contract.
    """

    @property
    def root(self) -> str:
        """The absolute path of the folder in which commands start."""

    async def resolve(self, path: str) -> str:
        """Return the path with links followed, relative to the root, with `/` between parts.

        The result starts with `..` if the path is in one of the workspace's additional folders.
        """

    async def read(self, path: str, *, limit: int) -> bytes:
        """Return a regular file's content. A file of more than `limit` bytes is an error."""

    async def write(self, path: str, data: bytes) -> None:
        """Set a file's content, creating folders as needed and keeping the file's links and mode.

        A failure should leave the old content or the new, never a mixture.
        """

    async def remove(self, path: str) -> None:
        """Remove a file, an empty folder or a link. The target of a link is never removed."""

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

        `input` is the program's whole standard input, which is /dev/null if `input` is empty.
        `output` is called with standard output as it arrives. Standard error goes to `errors` if
        that is given, and otherwise to `output`. `env` adds environment variables, and a value of
        None removes one. `cwd` may be any folder that the program itself could change to.

        However the call ends (the program exits, `output` raises, or the task is cancelled), the
        program and the processes that it started end too. As in a shell, the exit code is 127 for a
        program that is not installed, and 128 plus the signal's number for one that was killed.
        """
