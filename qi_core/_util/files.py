"""Private files, atomic replacement and locks between processes."""

import functools
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qi_core.errors import ConfigError, StoreError

LOCK_SECONDS = 30
_BUFFER_BYTES = 65_536


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuse a URL, which would become a folder with a password in its name."""
    if isinstance(path, str) and "://" in path:
        raise ConfigError("This store takes a path. For a URL, use qi_core.stores.open_store().")
    return Path(path).expanduser()


def make_folder(folder: Path) -> None:
    """Make a folder and its missing parents, for this user alone."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(PermissionError):  # a parent that may be written, but not read
            sync(folder.parent)  # or a power cut could take the folder, with all that is in it


def sync(path: Path) -> None:
    """Make a file's content, or the names in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
            import fcntl

            with suppress(OSError):  # not every file system has it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def _open(path: str | Path, flags: int) -> int:
    """Open a private file, making it and its folder if need be."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        make_folder(Path(path).parent)
        return os.open(path, flags | os.O_CREAT, 0o600)


def overwrite(path: str, data: bytes) -> None:
    """Write a file the cheap way, for a cache whose reader can tell that it is torn."""
    descriptor = _open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def replace(
    path: Path, parts: Iterable[bytes], *, mtime_ns: int | None = None, mode: int | None = None
) -> None:
    """Give a path new content. A reader, or a crash, finds all of the old or all of the new."""
    make_folder(path.parent)
    scratch = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(scratch, "xb", buffering=_BUFFER_BYTES, opener=_private) as file:
            file.writelines(parts)
            file.flush()
            if mode is not None:
                scratch.chmod(mode)
            if mtime_ns is not None:
                os.utime(scratch, ns=(mtime_ns, mtime_ns))
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    sync(path.parent)


_open_locks: set["Lock"] = set()
_opening = threading.RLock()
"""Held while a lock's file is opened or closed, and during a fork, so that the set is exact."""


@functools.cache
def guard_forks() -> None:
    """From now on, keep locks out of forked children."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_drop_locks
        )


def _drop_locks() -> None:
    """Close a forked child's copies of the locks, or they would outlast the parent's death.

    It must not unlock them, since that would unlock them for the parent too.
    """
    _opening.release()
    for lock in [*_open_locks]:
        with suppress(OSError):
            lock._close_file()


class Lock:
    """An exclusive lock on a file, which the system frees when its holder dies.

    It keeps the file open from its first use until `close`, or the end of a `with`. In a forked
    child it is not held.
    """

    def __init__(self, path: str | Path) -> None:
        from filelock import lock_descriptor, unlock_descriptor

        self._lock, self._unlock = lock_descriptor, unlock_descriptor
        self._path = path
        self._descriptor: int | None = None
        guard_forks()

    def try_acquire(self) -> bool:
        while True:
            if self._descriptor is None:
                with _opening:
                    self._descriptor = _open(self._path, os.O_RDWR)
                    _open_locks.add(self)
            if not self._lock(self._descriptor, blocking=False):
                return False
            if os.fstat(self._descriptor).st_nlink:
                return True
            self.close()  # The holder before removed the file, so this lock excludes no one.

    def release(self) -> None:
        if self._descriptor is not None:
            self._unlock(self._descriptor)

    def close(self) -> None:
        self.release()  # Closing is not enough while a starting child has the file open too.
        self._close_file()

    def _close_file(self) -> None:
        with _opening:
            descriptor, self._descriptor = self._descriptor, None
            _open_locks.discard(self)
            if descriptor is not None:
                os.close(descriptor)

    def remove(self) -> None:
        """Remove the file of a lock that is held."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.unlink(self._path)

    def __enter__(self) -> "Lock":
        deadline = time.monotonic() + LOCK_SECONDS
        while not self.try_acquire():
            if time.monotonic() > deadline:
                self.close()
                raise StoreError(
                    f"{self._path} has been locked for {LOCK_SECONDS} s. "
                    "Resume or end the process that holds it."
                )
            time.sleep(0.002)
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
