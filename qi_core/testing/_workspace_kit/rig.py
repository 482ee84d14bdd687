"""The helpers that every workspace check uses."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from qi_core._protocols import Workspace
from qi_core.errors import WorkspaceError
from qi_core.testing._store_kit.rig import require

WorkspaceFactory = Callable[[], Workspace]
"""A function that returns a workspace. Every workspace that it returns must have the same root."""

T = TypeVar("T")

AWKWARD_TEXTS = (
    " two  spaces ",
    'it\'s "quoted"',
    "line\nbreak\n",
    "$(touch ran) `touch ran` $HOME; touch ran",
    "*",
    "[a-z]?{1,2}",
    "-rf",
    "-",
    "~nobody-at-all",
    "back\\slash\\n %s\t\x01\x7f",
    "a -> b",
    "会话 ß 𠮷",
)
"""Texts that are valid as names of files, and that a shell or a utility would interpret."""


class Rig(AsyncExitStack):
    """The test rig for one check: a workspace, a way to make more, and their cleanup."""

    def __init__(self, factory: WorkspaceFactory, patience: float) -> None:
        super().__init__()
        self._factory = factory
        self._patience = patience
        self.workspace = self.new_workspace()

    def new_workspace(self) -> Workspace:
        """Return one more workspace on the same root."""
        workspace = self._factory()
        if hasattr(workspace, "aclose"):
            self.push_async_callback(workspace.aclose)
        return workspace

    async def run(self, command: Sequence[str], **options: Any) -> tuple[int, bytes]:
        """Run a program, and return its exit code and its output."""
        printed: list[bytes] = []
        code = await self.workspace.run(command, output=printed.append, **options)
        return code, b"".join(printed)

    async def sh(self, script: str, *arguments: str, **options: Any) -> bytes:
        """Run a script that must succeed, and return its output."""
        code, printed = await self.run(["sh", "-ec", script, "sh", *arguments], **options)
        require(f"The script {script!r:.200} succeeds (it printed {printed!r:.200})", code, 0)
        return printed

    async def read(self, path: str) -> bytes:
        return await self.workspace.read(path, limit=10_000_000)

    async def names(self, path: str = ".") -> list[str]:
        return [item.name for item in await self.workspace.list(path)]

    async def soon(self, rule: str, operation: Awaitable[T]) -> T:
        """Await an operation, and raise an AssertionError that states the rule if it hangs."""
        try:
            async with asyncio.timeout(self._patience):
                return await operation
        except TimeoutError:
            raise AssertionError(f"{rule}: still waiting after {self._patience:g} s.") from None

    async def refused(self, rule: str, operation: Awaitable[object]) -> str:
        """Return the message of the WorkspaceError that the operation must raise."""
        try:
            await self.soon(rule, operation)
        except WorkspaceError as error:
            require("An error has a message", bool(str(error)))
            return str(error)
        raise AssertionError(f"{rule}: expected WorkspaceError, but nothing was raised.")
