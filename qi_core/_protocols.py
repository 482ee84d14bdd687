"""The contract between the loop and a language model."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs

from qi_core._messages import Request


class Model(Protocol):
    """Carries one request to a provider. Retries, deadlines and assembly happen above it.

    It may also have `price`, a `Price`; `max_tokens`, the output limit of all its requests;
    `reasoning`, whether it thinks; `vision`, whether it takes images; and `host`, its server's
    host and port. What it does not say is looked up by its name.

    It may have `secrets`, a list of the keys that it sends, which are then masked in tool results
    and recordings. A model that wraps another should pass these members on.
    """

    @property
    def provider(self) -> str:
        """Who serves the model. A session records the model as `provider/name`."""

    @property
    def name(self) -> str:
        """The model's id at that provider."""

    @property
    def context_window(self) -> int | None:
        """How many tokens a request may hold, if that was given."""

    def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Send the request once, and yield chunks in the shape of OpenAI's chat API.

        A whole reply includes a `finish_reason`. Yield `usage` only if the provider counted it.
        Raise `ModelError` on failure, with no key in the message.
        """


SandboxMode = Literal["read-only", "workspace-write", "danger-full-access"]
"""How far the tools are confined.

`read-only` and `workspace-write` run commands in a `SandboxWorkspace`, where the first may change
nothing and the second may change the workspace. `danger-full-access` uses no sandbox.
"""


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
