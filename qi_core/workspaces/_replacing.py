"""Giving a file on this machine new content, so that a failure or a kill leaves the old or the new.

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

from qi_core._util import files

_OVERWRITE = """
file=$1 copies=$2
put() { cat "$copies/$1" 1<>"$file" && dd if=/dev/null of="$file" bs=1 seek="$2" 2>/dev/null; }
put new "$3" && { rm -r "$copies"; exit 0; }
put old "$4" && rm -r "$copies"
exit 1
"""
"""Copies `new` over the file, or else `old` back. dd sets the length only afterwards, so the old
content's blocks are still the file's own when the disk turns out to be full."""


def write_whole(
    file: Path, data: bytes, *, check: Callable[[], None], private: bool = False
) -> None:
    """Set the content of a regular or new file, and keep its hard links, owner and mode.

    Args:
        file: A path with its symbolic links resolved.
        check: Called at the last moment before the change, which it stops by raising.
        private: Whether a new file is for its owner alone.
    """
    if not file.exists():
        return _rename_into_place(file, data, 0o600 if private else 0o666, check)
    if not os.access(file, os.W_OK):  # a rename would ask only the folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if file.stat().st_nlink == 1:
        try:
            return _rename_into_place(file, data, 0o600, check)
        except OSError as error:
            # The folder is read-only, the owner cannot be kept, or the file is a mount point.
            refusals = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL, errno.EBUSY)
            if error.errno not in refusals:
                raise
    return _overwrite(file, data, check)


def _rename_into_place(file: Path, data: bytes, mode: int, check: Callable[[], None]) -> None:
    draft = file.with_name(f".qi-{os.urandom(8).hex()}.tmp")

    def fill(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
        if file.exists():
            _copy_attributes(file, descriptor)
        os.fsync(descriptor)

    try:
        if not _draft_unnamed(draft, mode, fill):
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as named:
                fill(named.fileno())
        check()
        os.replace(draft, file)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    with suppress(OSError):  # the change is made, and not every system can sync a folder
        files.sync(file.parent)


def _draft_unnamed(draft: Path, mode: int, fill: Callable[[int], None]) -> bool:
    """Write a file that gets its name only once it is whole, so that a kill leaves no litter.

    Returns False where the system or the disk has no such files.
    """
    try:
        descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, mode)
    except (AttributeError, OSError):
        return False
    try:
        fill(descriptor)
        with suppress(OSError):
            # The path is absolute, but only with a descriptor does Python follow the link.
            os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
            return True
        return False
    finally:
        os.close(descriptor)


def _copy_attributes(file: Path, descriptor: int) -> None:
    """Set only what differs, since some disks refuse any change of owner or mode."""
    old, new = file.stat(), os.fstat(descriptor)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        os.fchown(descriptor, old.st_uid, old.st_gid)
    for name, value in _extended_attributes(file) - _extended_attributes(descriptor):
        os.setxattr(descriptor, name, value)  # access control lists are among them
    if old.st_mode != new.st_mode and hasattr(os, "fchmod"):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _extended_attributes(file: Path | int) -> set[tuple[str, bytes]]:
    try:
        return {(name, os.getxattr(file, name)) for name in os.listxattr(file)}
    except (AttributeError, OSError):  # the system or the disk has none
        return set()


def _overwrite(file: Path, data: bytes, check: Callable[[], None]) -> None:
    """Change a file in place, from a process of its own that finishes even if this one is killed.

    No system call replaces the content behind all of a file's names at once.
    """
    old = file.read_bytes()
    # Not beside the file, where a sandboxed command could swap the copies for links.
    copies = Path(tempfile.mkdtemp(prefix="qi-write-"))
    try:
        (copies / "old").write_bytes(old)
        (copies / "new").write_bytes(data)
        check()
        done = subprocess.run(
            ["/bin/sh", "-c", _OVERWRITE, "sh", file, copies, str(len(data)), str(len(old))],
            input=b"",
            capture_output=True,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
    except Exception:
        shutil.rmtree(copies, ignore_errors=True)
        raise
    if done.returncode:
        cause = done.stderr.decode(errors="replace").partition("\n")[0].rpartition(": ")[2]
        backup = f". Its old content is in {copies / 'old'}" if copies.exists() else ""
        raise OSError(errno.EIO, (cause or "The write failed") + backup)
    files.sync(file)
