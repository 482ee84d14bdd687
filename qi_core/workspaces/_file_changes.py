"""The one way to change a file: take its locks, read it, and replace its whole content.

There are two locks, and neither leaves anything in the project. The path lock is named after the
file's path, so it works for any workspace, and for files that do not exist yet. The disk lock is on
the file system that holds the file, so it also covers other users, containers and hard links.
"""

import asyncio
import errno
import hashlib
import os
import posixpath
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from pathlib import Path

from qi_core._protocols import Workspace
from qi_core._util import files
from qi_core.errors import WorkspaceError
from qi_core.workspaces._atomic_write import write_atomically

_LOCK_SECONDS = 60
_POLL_SECONDS = 0.005
_STREAM_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_ENCLOSING_LOCKS = ContextVar[tuple[set[str], ...]]("qi_core.disk_locks", default=())
"""The disk locks of the enclosing blocks, so that a task can lock two files in the same folder."""


@asynccontextmanager
async def locked_file(
    workspace: Workspace, path: str, *, limit: int
) -> AsyncIterator[bytes | None]:
    """Lock a file against other changes, and yield its content, or None if it does not exist.

    Call `workspace.write` or `workspace.remove` inside the block, and keep the block short. Raises
    `WorkspaceError` if the file has more than `limit` bytes, cannot be read, or is still locked
    after a minute.
    """
    async with locked_files(workspace, [path], limit=limit) as contents:
        yield contents[path]


@asynccontextmanager
async def locked_files(
    workspace: Workspace, paths: Iterable[str], *, limit: int
) -> AsyncIterator[dict[str, bytes | None]]:
    """Lock several files as `locked_file` does, and yield the content of each by its path.

    Use this and not nested blocks, in which two changes could wait for each other's locks.
    """
    resolved = {path: await workspace.resolve(path) for path in paths}
    path_of = {file: path for path, file in resolved.items()}
    # Everyone takes path locks before disk locks, and each kind in the order of the folders.
    files = sorted(path_of, key=lambda file: posixpath.split(_absolute(workspace, file)))
    async with AsyncExitStack() as locks:
        for file in files:
            try:
                await acquire(locks.enter_context(_path_lock(_absolute(workspace, file))))
            except OSError as error:
                problem = f"{path_of[file]} cannot be locked: {error.strerror}."
                raise WorkspaceError(problem) from error
        if lock_file := getattr(workspace, "lock_file", None):
            for file in files:
                await locks.enter_async_context(lock_file(path_of[file]))
        contents = {file: await _content(workspace, path_of[file], file, limit) for file in files}
        yield {path: contents[file] for path, file in resolved.items()}


def _absolute(workspace: Workspace, file: str) -> str:
    return posixpath.normpath(posixpath.join(workspace.root, file))


async def _content(workspace: Workspace, path: str, resolved: str, limit: int) -> bytes | None:
    try:
        return await workspace.read(path, limit=limit)
    except WorkspaceError as error:
        is_missing = isinstance(error.__cause__, FileNotFoundError)
        if not is_missing and await _may_exist(workspace, resolved):
            raise
        return None


def replace_file(
    path: str | os.PathLike[str],
    data: bytes,
    *,
    expected: bytes | None = None,
    private: bool = False,
) -> None:
    """Set the content of a file on this machine, under the locks that the file tools take.

    A failure or a kill leaves the old content or the new. Links, owner and mode are kept, and
    folders are created as needed. This function blocks, and raises `OSError` on failure.

    Args:
        path: The file. If it is a pipe, a device or a name such as /dev/stdout, `data` is appended.
        expected: The content that the file must still have. If it has other content, the file is
            left alone and `OSError` is raised. A missing file counts as empty.
        private: Whether a new file is accessible only to its owner.
    """
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if is_special or os.fspath(path).startswith(_STREAM_PATHS):
        with open(path, "ab") as stream:
            stream.write(data)
        return
    real_path = os.path.realpath(path)
    file = Path(real_path)

    def check() -> None:
        if expected is None:
            return
        content = file.read_bytes() if file.exists() else b""
        if content != expected:
            raise OSError(errno.EAGAIN, "Another program has just changed it", real_path)

    os.makedirs(file.parent, exist_ok=True)
    with ExitStack() as locks:
        for lock in (_path_lock(real_path), disk_lock(real_path)):
            for delay in _retry_delays(locks.enter_context(lock)):
                time.sleep(delay)
        write_atomically(file, data, private=private, check=check)


async def acquire(try_acquire: Callable[[], bool]) -> None:
    """Take a lock without blocking the event loop, or raise TimeoutError."""
    for delay in _retry_delays(try_acquire):
        await asyncio.sleep(delay)


def _retry_delays(try_acquire: Callable[[], bool]) -> Iterator[float]:
    """Try a lock until it is taken, and yield how long to sleep between the tries."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while not try_acquire():
        if time.monotonic() > deadline:
            cause = f"Another process has held its lock for {_LOCK_SECONDS} s. Try again later"
            raise TimeoutError(errno.ETIMEDOUT, cause)
        yield _POLL_SECONDS


@contextmanager
def _path_lock(path: str) -> Iterator[Callable[[], bool]]:
    """Yield a function that tries to take this user's lock on an absolute path."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    name = hashlib.sha256(os.path.normpath(path).encode(errors="replace")).hexdigest()[:32]
    lock = files.Lock(Path(tempfile.gettempdir(), f"qi-{user}-{name}.lock"))
    held = False

    def try_acquire() -> bool:
        nonlocal held
        held = lock.try_acquire()
        return held

    try:
        yield try_acquire
    finally:
        if held:
            lock.remove()
        lock.close()


@contextmanager
def disk_lock(real_path: str) -> Iterator[Callable[[], bool]]:
    """Yield a function that tries to lock a file's folder, or the file itself if it has hard links.

    Only a file with hard links is changed in place. Any other file is replaced by a new one, so a
    lock on the file itself would be lost.
    """
    from filelock import lock_descriptor, unlock_descriptor

    try:
        is_linked = os.path.isfile(real_path) and os.stat(real_path).st_nlink > 1
        target = real_path if is_linked else os.path.dirname(real_path)
        is_already_held = any(target in locked for locked in _ENCLOSING_LOCKS.get())
        descriptor = None if is_already_held else os.open(target, os.O_RDONLY)
    except OSError:  # the folder does not exist yet, or this is Windows
        descriptor = None
    held = set[str]()
    token = _ENCLOSING_LOCKS.set((*_ENCLOSING_LOCKS.get(), held))

    def try_acquire() -> bool:
        try:
            if descriptor is not None and lock_descriptor(descriptor, blocking=False):
                held.add(target)
            return descriptor is None or bool(held)
        except OSError:  # the file system has no locks, so the path lock has to be enough
            return True

    try:
        yield try_acquire
    finally:
        _ENCLOSING_LOCKS.reset(token)
        if descriptor is not None:
            if held:
                # A task that was started in the block may outlive it, and still sees this set.
                held.clear()
                # Closing is not enough, since a forked child may have the descriptor too.
                unlock_descriptor(descriptor)
            os.close(descriptor)


async def _may_exist(workspace: Workspace, resolved: str) -> bool:
    """Return False only if the path certainly does not exist.

    A workspace's errors do not distinguish a missing file, so this lists the path's folder.
    """
    folder, name = posixpath.split(resolved)
    try:
        items = await workspace.list(f"./{folder}")
    except WorkspaceError:
        return not folder or await _may_exist(workspace, folder)
    return name in (".", "..") or any(item.name == name for item in items)
