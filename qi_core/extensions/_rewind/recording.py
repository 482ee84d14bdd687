"""Storing what it takes to undo a write, before the write."""

import asyncio
import bisect
import hashlib
import posixpath
from contextlib import suppress
from itertools import islice
from typing import Any, NotRequired, TypedDict

from qi_core import Context, Workspace
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.paths import kind_at
from qi_core.extensions._shared.text import iter_lines, mask_file

CHANGE = "qi_core.file_change"


class Change(TypedDict):
    """A write or a removal. The old content is a blob, between the new one's `head` and `tail`."""

    root: str
    """That of the workspace."""
    path: str
    before: str | None
    """The SHA-256 of the content, or None for no file."""
    after: str | None
    head: NotRequired[int]
    tail: NotRequired[int]
    blob: NotRequired[str]
    folders: NotRequired[list[str]]
    """Those that the write creates, the deepest first."""
    lost: NotRequired[str]
    """Why the old content could not be kept."""


def digest(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


async def missing(workspace: Workspace, path: str) -> list[str]:
    """Return a resolved path and the folders above it, as far as they do not exist."""
    try:
        return [] if await kind_at(workspace, path) else [path]
    except WorkspaceError:
        folder = posixpath.dirname(path)
        if not folder or not (above := await missing(workspace, folder)):
            raise
        return [path, *above]


async def content(workspace: Workspace, path: str, limit: int) -> bytes | None:
    """Return None if there is no such file. Raises WorkspaceError if one cannot be read."""
    try:
        return await workspace.read(f"./{path}", limit=limit)
    except WorkspaceError:
        if await missing(workspace, path):
            return None
        raise


class Recording:
    """A workspace that is another in all but this: it stores each change first."""

    def __init__(self, inner: Workspace, ctx: Context) -> None:
        self._inner = inner
        self._ctx = ctx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def write(self, path: str, data: bytes) -> None:
        await self._record(await self._inner.resolve(path), data)
        await self._inner.write(path, data)

    async def remove(self, path: str) -> None:
        if link := await _link_at(self._inner, path):
            change = Change(root=self._inner.root, path=link, before=None, after=None)
            await self._ctx.append(CHANGE, {**change, "lost": "it was a link"})
        else:
            await self._record(await self._inner.resolve(path), None)
        await self._inner.remove(path)

    async def _record(self, path: str, new: bytes | None) -> None:
        after = await asyncio.to_thread(digest, new)
        change, blobs = Change(root=self._inner.root, path=path, before=None, after=after), []
        try:
            old = await content(self._inner, path, self._ctx.limits.file_bytes)
        except WorkspaceError:
            if await _is_no_file(self._inner, path):
                return  # a folder, which has no content to keep
            change["lost"] = "it was too large to keep, or could not be read"
        else:
            if old == new:
                return
            if old is None:
                change["folders"] = (await missing(self._inner, path))[1:]
            else:
                blobs = await asyncio.to_thread(self._compare, change, old, new or b"")
        await self._ctx.append(CHANGE, change, blobs=blobs)

    def _compare(self, change: Change, old: bytes, new: bytes) -> list[bytes]:
        """Fill the change in, and return the old lines from the first that differs to the last."""
        head, tail = _shared_ends(old, new)
        span = old[head : len(old) - tail]
        change["before"] = digest(old)
        if self._has_key(old, head, span):
            change["lost"] = "its old lines held a key, which no session may"
            return []
        change.update({"head": head, "tail": tail, "blob": hashlib.sha256(span).hexdigest()})
        return [span]

    def _has_key(self, old: bytes, head: int, span: bytes) -> bool:
        """Whether the lines of a span hold any part of a key, which may start or end outside it."""
        plain = old.replace(b"\0", b"")  # so that a key is found in UTF-16 too
        if not span or (hidden := mask_file(plain, self._ctx.mask)) is plain:
            return False
        first = old.count(b"\n", 0, head)
        lines = zip(iter_lines(plain), iter_lines(hidden), strict=False)
        end = first + span.count(b"\n", 0, -1) + 1
        return any(real != shown for real, shown in islice(lines, first, end))


def _shared_ends(old: bytes, new: bytes) -> tuple[int, int]:
    """Return how many bytes, in whole lines of the old, both start with and both end with."""
    view, most = memoryview(old), min(len(old), len(new))
    head = bisect.bisect(range(most), False, key=lambda it: not new.startswith(view[: it + 1]))
    head = old.rfind(b"\n", 0, head) + 1
    tail = bisect.bisect(range(most - head), False, key=lambda it: not new.endswith(view[~it:]))
    end = old.find(b"\n", max(len(old) - tail - 1, 0))
    return head, 0 if end < 0 else len(old) - end - 1


async def _link_at(workspace: Workspace, path: str) -> str | None:
    """If a path ends in a link, return where the link itself is."""
    folder, name = posixpath.split(path.rstrip("/"))
    with suppress(WorkspaceError):
        place = posixpath.normpath(posixpath.join(await workspace.resolve(folder or "."), name))
        if await kind_at(workspace, place) == "link":
            return place
    return None


async def _is_no_file(workspace: Workspace, path: str) -> bool:
    try:
        return await kind_at(workspace, path) != "file"
    except WorkspaceError:
        return True
