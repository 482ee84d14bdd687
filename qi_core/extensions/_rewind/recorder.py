"""Recording how to undo a change to a file, before the change is made."""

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

CHANGE_ENTRY = "qi_core.file_change"
"""The entry type whose data is a `FileChange`."""


class FileChange(TypedDict):
    """The record of one write or removal.

    Only the old lines that differ are stored. The old content is the first `head` bytes of the new
    content, then the `blob`, then the last `tail` bytes of the new content.
    """

    root: str
    """The workspace's root."""
    path: str
    before: str | None
    """The SHA-256 of the old content, or None if there was no file."""
    after: str | None
    """The SHA-256 of the new content, or None if the file was removed."""
    head: NotRequired[int]
    tail: NotRequired[int]
    blob: NotRequired[str]
    folders: NotRequired[list[str]]
    """The folders that the write creates, deepest first."""
    lost: NotRequired[str]
    """Why the old content could not be kept."""


def digest(data: bytes | None) -> str | None:
    """Return the SHA-256 of a file's content, or None for no file."""
    return None if data is None else hashlib.sha256(data).hexdigest()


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


class RecordingWorkspace:
    """A wrapper around a workspace that stores each write and removal in the session first."""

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
            change = FileChange(root=self._inner.root, path=link, before=None, after=None)
            await self._ctx.append(CHANGE_ENTRY, {**change, "lost": "it was a link"})
        else:
            await self._record(await self._inner.resolve(path), None)
        await self._inner.remove(path)

    async def _record(self, path: str, new: bytes | None) -> None:
        after = await asyncio.to_thread(digest, new)
        change = FileChange(root=self._inner.root, path=path, before=None, after=after)
        blobs = []
        try:
            old = await read_if_exists(self._inner, path, self._ctx.limits.file_bytes)
        except WorkspaceError:
            if await _is_not_a_file(self._inner, path):
                return  # A folder has no content to keep.
            change["lost"] = "it was too large to keep, or could not be read"
        else:
            if old == new:
                return
            if old is None:
                change["folders"] = (await missing_paths(self._inner, path))[1:]
            else:
                blobs = await asyncio.to_thread(self._describe_difference, change, old, new or b"")
        await self._ctx.append(CHANGE_ENTRY, change, blobs=blobs)

    def _describe_difference(self, change: FileChange, old: bytes, new: bytes) -> list[bytes]:
        """Fill in the fields of `change` that describe the old content, and return its blobs.

        The one blob has the old lines from the first that differs to the last that differs.
        """
        head, tail = _common_ends(old, new)
        span = old[head : len(old) - tail]
        change["before"] = digest(old)
        if self._has_key(old, head, span):
            change["lost"] = "its old lines held a key, which no session may"
            return []
        change.update({"head": head, "tail": tail, "blob": hashlib.sha256(span).hexdigest()})
        return [span]

    def _has_key(self, old: bytes, head: int, span: bytes) -> bool:
        """Return True if a span's lines hold any part of a key, even one that extends beyond it."""
        if not span:
            return False
        without_nuls = old.replace(b"\0", b"")  # This finds a key in UTF-16 too.
        masked = mask_file(without_nuls, self._ctx.mask)
        if masked is without_nuls:
            return False
        first = old.count(b"\n", 0, head)
        lines = zip(iter_lines(without_nuls), iter_lines(masked), strict=False)
        end = first + span.count(b"\n", 0, -1) + 1
        return any(real != shown for real, shown in islice(lines, first, end))


def _common_ends(old: bytes, new: bytes) -> tuple[int, int]:
    """Return the lengths of the common prefix and suffix, cut back to whole lines of `old`."""
    view = memoryview(old)
    shorter = min(len(old), len(new))

    def prefix_differs(index: int) -> bool:
        return not new.startswith(view[: index + 1])

    def suffix_differs(index: int) -> bool:
        return not new.endswith(view[-1 - index :])

    # A binary search compares the bytes in C, which is much faster than a loop over them.
    head = bisect.bisect(range(shorter), False, key=prefix_differs)
    head = old.rfind(b"\n", 0, head) + 1
    tail = bisect.bisect(range(shorter - head), False, key=suffix_differs)
    line_end = old.find(b"\n", max(len(old) - tail - 1, 0))
    return head, 0 if line_end < 0 else len(old) - line_end - 1


async def _link_at(workspace: Workspace, path: str) -> str | None:
    """Return the path of the link itself if the last part of a path is a link, or else None."""
    folder, name = posixpath.split(path.rstrip("/"))
    with suppress(WorkspaceError):
        link = posixpath.normpath(posixpath.join(await workspace.resolve(folder or "."), name))
        if await kind_at(workspace, link) == "link":
            return link
    return None


async def _is_not_a_file(workspace: Workspace, path: str) -> bool:
    try:
        return await kind_at(workspace, path) != "file"
    except WorkspaceError:
        return True
