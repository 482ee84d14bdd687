"""Writing a local file so that a failure or a kill leaves either the old content or the new.

Everything here blocks, and raises OSError.
"""

import errno
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from qi_core._util import files

_OVERWRITE_SCRIPT = """
file=$1 copies=$2
put() { cat "$copies/$1" 1<>"$file" && dd if=/dev/null of="$file" bs=1 seek="$2" 2>/dev/null; }
put new "$3" && { rm -r "$copies"; exit 0; }
put old "$4" && rm -r "$copies"
exit 1
"""
"""Copies `new` over the file, and restores `old` if that fails.

dd sets the length only after the copy. So if the disk turns out to be full, the file still has the
blocks that the old content needs.
"""

_CANNOT_RENAME = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL, errno.EBUSY)
"""The errors for a read-only folder, an owner that cannot be kept, and a mount point."""


def write_atomically(
    file: Path, data: bytes, *, check: Callable[[], None], private: bool = False
) -> None:
    """Set the content of a regular or new file, and keep its hard links, owner and mode.

    Args:
        file: A path with its symbolic links resolved.
        check: Called just before the file changes. It can raise to prevent the change.
        private: Whether a new file is accessible only to its owner.
    """
    if not file.exists():
        return _rename_into_place(file, data, 0o600 if private else 0o666, check)
    if not os.access(file, os.W_OK):  # a rename would check only the folder's permissions
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if file.stat().st_nlink == 1:  # a rename would leave any other hard link with the old content
        try:
            return _rename_into_place(file, data, 0o600, check)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
    return _overwrite_in_place(file, data, check)


def _rename_into_place(file: Path, data: bytes, mode: int, check: Callable[[], None]) -> None:
    """Write a new file with the old one's attributes, and rename it over the old one."""

    def write(stream: BinaryIO) -> None:
        stream.write(data)
        stream.flush()  # a later write would clear the setuid and setgid bits
        if file.exists():
            _copy_attributes(file, stream.fileno())

    with files.replacing(file) as temporary:
        if not _create_via_unnamed_file(temporary, mode, write):
            with files.create_synced(temporary, mode) as stream:
                write(stream)
        check()
    with suppress(OSError):  # the change is already made, and not every system can sync a folder
        files.sync(file.parent)


def _create_via_unnamed_file(path: Path, mode: int, write: Callable[[BinaryIO], None]) -> bool:
    """Write and sync a file that gets its name only when complete, so a kill leaves no stray file.

    Returns False if the system or the file system does not support unnamed files. `write` may have
    been called by then.
    """
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
    except (AttributeError, OSError):
        return False
    try:
        with open(descriptor, "wb", closefd=False) as stream:
            write(stream)
        os.fsync(descriptor)
        with suppress(OSError):
            # The path is absolute, but Python follows the link only if `src_dir_fd` is given.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
            return True
        return False
    finally:
        os.close(descriptor)


def _copy_attributes(file: Path, descriptor: int) -> None:
    """Copy a file's owner, extended attributes and mode to an open file.

    Only what differs is set, since some file systems refuse any change of owner or mode.
    """
    old = file.stat()
    new = os.fstat(descriptor)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        os.fchown(descriptor, old.st_uid, old.st_gid)
    for name, value in _extended_attributes(file) - _extended_attributes(descriptor):
        os.setxattr(descriptor, name, value)  # access control lists are among them
    if old.st_mode != new.st_mode and hasattr(os, "fchmod"):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _extended_attributes(file: Path | int) -> set[tuple[str, bytes]]:
    try:
        return {(name, os.getxattr(file, name)) for name in os.listxattr(file)}
    except (AttributeError, OSError):  # the system or the file system has none
        return set()


def _overwrite_in_place(file: Path, data: bytes, check: Callable[[], None]) -> None:
    """Change a file in place, from a separate process that finishes even if this one is killed.

    This is needed because no system call replaces the content of all a file's hard links at once.
    """
    old = file.read_bytes()
    # The copies are not beside the file, where a sandboxed command could swap them for links.
    copies = Path(tempfile.mkdtemp(prefix="qi-write-"))
    try:
        (copies / "old").write_bytes(old)
        (copies / "new").write_bytes(data)
        check()
        result = subprocess.run(
            ["/bin/sh", "-c", _OVERWRITE_SCRIPT, "sh", file, copies, str(len(data)), str(len(old))],
            input=b"",
            capture_output=True,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
    except Exception:
        shutil.rmtree(copies, ignore_errors=True)
        raise
    if result.returncode:
        first_line = result.stderr.decode(errors="replace").partition("\n")[0]
        cause = first_line.rpartition(": ")[2]
        backup = f". Its old content is in {copies / 'old'}" if copies.exists() else ""
        raise OSError(errno.EIO, (cause or "The write failed") + backup)
    files.sync(file)
