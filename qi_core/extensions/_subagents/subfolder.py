"""A workspace that is one folder of another, and so keeps that one's sandbox and machine."""

import posixpath
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from qi_core import Workspace
from qi_core.errors import WorkspaceError
from qi_core.workspaces import FileInfo


class Subfolder:
    """`folder` is a resolved path of `whole`."""

    def __init__(self, whole: Workspace, folder: str) -> None:
        self.root = posixpath.join(whole.root, folder)
        self._whole = whole
        self._folder = folder

    async def resolve(self, path: str) -> str:
        try:
            real = await self._whole.resolve(self._from_here(path))
        except WorkspaceError:  # whose message would send the model to the whole
            real = ""
        if not f"{real}/".startswith(f"{self._folder}/"):
            raise WorkspaceError(f"{path} leads outside your worktree. Use a path in {self.root}.")
        return posixpath.relpath(real, self._folder)

    async def read(self, path: str, *, limit: int) -> bytes:
        try:
            is_extra = (await self._whole.resolve(self._from_here(path))).startswith("../")
        except WorkspaceError:  # it may be one of the extra places that can be read
            is_extra = True
        if is_extra:
            return await self._whole.read(self._from_here(path), limit=limit)
        return await self._whole.read(await self._checked(path), limit=limit)

    async def write(self, path: str, data: bytes) -> None:
        await self._whole.write(await self._checked(path), data)

    @asynccontextmanager
    async def lock_file(self, path: str) -> AsyncIterator[None]:
        lock_file = getattr(self._whole, "lock_file", nullcontext)
        async with lock_file(await self._checked(path)):
            yield

    async def remove(self, path: str) -> None:
        # What counts is where a link is, since what it leads to stays.
        folder, name = posixpath.split(path.rstrip("/"))
        await self.resolve(path if name in ("", ".", "..") or path[0] == "~" else folder or ".")
        await self._whole.remove(self._from_here(path))

    async def list(self, path: str) -> Sequence[FileInfo]:
        return await self._whole.list(await self._checked(path))

    async def run(self, command: Sequence[str], *, cwd: str = ".", **options: Any) -> int:
        return await self._whole.run(command, cwd=posixpath.join(self._folder, cwd), **options)

    async def _checked(self, path: str) -> str:
        await self.resolve(path)
        return self._from_here(path)

    def _from_here(self, path: str) -> str:
        return path if path.startswith("~") else posixpath.join(self._folder, path)
