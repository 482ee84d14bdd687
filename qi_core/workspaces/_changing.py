"""The one way to change a file: take its locks, read it, and replace it whole.

There are two locks, and neither leaves anything in the project. One goes by the file's path, so
it serves any workspace, and files that do not exist yet. The other is on the disk that has the
file, so other users, containers and hard links meet at it too.
"""

import asyncio
import errno
import hashlib
import os
import posixpath
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from pathlib import Path

from qi_core._protocols import Workspace
from qi_core._util import files
from qi_core.errors import WorkspaceError
from qi_core.workspaces._replacing import write_whole

_LOCK_SECONDS = 60
_POLL_SECONDS = 0.005
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_ENCLOSING = ContextVar[tuple[set[str], ...]]("qi_core.disk_locks", default=())
"""What the enclosing blocks have locked, so that one may take two files of the same folder."""


@asynccontextmanager
async def locked_file(
    workspace: Workspace, path: str, *, limit: int
) -> AsyncIterator[bytes | None]:
    """Keep other changes of a file waiting, and give its content, or None if it does not exist.

    Call `workspace.write` or `workspace.remove` inside the block. Keep the block short, and
    nest blocks in the order of their paths. Raises `WorkspaceError` if the file has more than
    `limit` bytes or cannot be read, or after a minute's wait.
    """
    resolved = await workspace.resolve(path)
    async with AsyncExitStack() as locks:
        try:
            absolute = posixpath.join(workspace.root, resolved)
            await wait_for(locks.enter_context(_path_lock(absolute)))
        except OSError as error:
            raise WorkspaceError(f"{path} cannot be locked: {error.strerror}.") from error
        if lock_file := getattr(workspace, "lock_file", None):
            await locks.enter_async_context(lock_file(path))
        try:
            content = await workspace.read(path, limit=limit)
        except WorkspaceError as error:
            is_missing = isinstance(error.__cause__, FileNotFoundError)
            if not is_missing and await _exists(workspace, resolved):
                raise
            content = None
        yield content


def replace_file(
    path: str | os.PathLike[str],
    data: bytes,
    *,
    expected: bytes | None = None,
    private: bool = False,
) -> None:
    """Set the content of a file on this machine, under the locks that the file tools take.

    A failure or a kill leaves the old content or the new. Links, owner and mode are kept, and
    folders are made as needed. It blocks, and raises `OSError`.

    Args:
        path: A pipe, a device or a name such as /dev/stdout is appended to.
        expected: What the file must still hold, or it is left alone. A missing file holds nothing.
        private: Whether a new file is for its owner alone.
    """
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if is_special or os.fspath(path).startswith(_DESCRIPTORS):
        with open(path, "ab") as stream:
            stream.write(data)
        return
    file = Path(real := os.path.realpath(path))

    def check() -> None:
        if expected is not None and expected != (file.read_bytes() if file.exists() else b""):
            raise OSError(errno.EAGAIN, "Another program has just changed it", real)

    os.makedirs(file.parent, exist_ok=True)
    with ExitStack() as locks:
        for lock in (_path_lock(real), disk_lock(real)):
            for pause in _pauses(locks.enter_context(lock)):
                time.sleep(pause)
        write_whole(file, data, private=private, check=check)


async def wait_for(try_acquire: Callable[[], bool]) -> None:
    """Take a lock without holding up the event loop, or raise TimeoutError."""
    for pause in _pauses(try_acquire):
        await asyncio.sleep(pause)


def _pauses(try_acquire: Callable[[], bool]) -> Iterator[float]:
    """Try a lock until it is taken, and yield how long to sleep between the tries."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while not try_acquire():
        if time.monotonic() > deadline:
            cause = f"Another process has held its lock for {_LOCK_SECONDS} s. Try again later"
            raise TimeoutError(errno.ETIMEDOUT, cause)
        yield _POLL_SECONDS


@contextmanager
def _path_lock(path: str) -> Iterator[Callable[[], bool]]:
    """Give the function that tries to take this user's lock on an absolute path."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    name = hashlib.sha256(os.path.normpath(path).encode(errors="replace")).hexdigest()[:32]
    lock, held = files.Lock(Path(tempfile.gettempdir(), f"qi-{user}-{name}.lock")), False

    def try_acquire() -> bool:
        nonlocal held
        return (held := lock.try_acquire())

    try:
        yield try_acquire
    finally:
        if held:
            lock.remove()
        lock.close()


@contextmanager
def disk_lock(real: str) -> Iterator[Callable[[], bool]]:
    """Give the function that tries to lock a file's folder, or the file if it has hard links.

    Only a file with hard links is changed in place. Any other is replaced, along with its lock.
    """
    from filelock import lock_descriptor, unlock_descriptor

    try:
        is_linked = os.path.isfile(real) and os.stat(real).st_nlink > 1
        target = real if is_linked else os.path.dirname(real)
        is_ours = any(target in locked for locked in _ENCLOSING.get())
        descriptor = None if is_ours else os.open(target, os.O_RDONLY)
    except OSError:  # the folder is still to be made, or this is Windows
        descriptor = None
    held = set[str]()
    token = _ENCLOSING.set((*_ENCLOSING.get(), held))

    def try_acquire() -> bool:
        try:
            if descriptor is not None and lock_descriptor(descriptor, blocking=False):
                held.add(target)
            return descriptor is None or bool(held)
        except OSError:  # a disk without locks, on which the lock on the path has to do
            return True

    try:
        yield try_acquire
    finally:
        _ENCLOSING.reset(token)
        if descriptor is not None:
            if held:
                held.clear()  # for a task that was started in the block, and outlives it
                unlock_descriptor(descriptor)  # a forked child may have the descriptor too
            os.close(descriptor)


async def _exists(workspace: Workspace, resolved: str) -> bool:
    """Whether a path may exist. A workspace's errors do not say, so this looks in its folder."""
    folder, name = posixpath.split(resolved)
    try:
        items = await workspace.list(f"./{folder}")
    except WorkspaceError:
        return not folder or await _exists(workspace, folder)
    return name in (".", "..") or any(item.name == name for item in items)
