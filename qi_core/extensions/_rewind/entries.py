"""The entries that record changes, and how a change is described in one."""

import bisect
import hashlib
from collections.abc import Callable
from itertools import islice
from typing import Literal, NotRequired, TypedDict

from qi_core.extensions._rewind.files import FileState
from qi_core.extensions._rewind.patch import can_compare, changes_type, compare
from qi_core.extensions._shared.text import iter_lines, mask_file
from qi_core.masking import Masker

CHANGE_ENTRY = "qi_core.file_change"
"""The entry type whose data is a `FileChange`."""
COMMAND_ENTRY = "qi_core.command"
"""The entry type whose data is a `CommandRecord`."""
REWIND_ENTRY = "qi_core.rewound"
"""The entry type that records a rewind: the changes that it undid, and their paths."""

_MAX_HUNK_CHARS = 20_000
_SHAPES = Masker(shapes=True)
"""Masks a key that no one has seen yet, such as one that `ssh-keygen` has just written."""


class FileChange(TypedDict):
    """The record of one change to a file.

    Only the old lines that differ are stored. The old content is the first `head` bytes of the new
    content, then the `blob`, then the last `tail` bytes of the new content.
    """

    root: str
    """The workspace's root."""
    path: str
    before: str | None
    """The SHA-256 of the old content, or None if there was no file or it could not be read."""
    after: str | None
    """The SHA-256 of the new content, or None if the file was removed."""
    head: NotRequired[int]
    tail: NotRequired[int]
    blob: NotRequired[str]
    folders: NotRequired[list[str]]
    """The folders that the change creates, deepest first."""
    lost: NotRequired[str]
    """Why the change cannot be undone."""
    modes: NotRequired[list[str | None]]
    """The old and the new mode as git writes them, with None for no file. A write has none."""
    permissions: NotRequired[int]
    """The old file's permission bits, if they are known and the mode changed."""
    hunks: NotRequired[str]
    """The masked diff of this change. It is shown if the file itself can no longer give one."""
    has_keys: NotRequired[bool]
    """Whether either version has a key. A later reader may not know that key, so uses `hunks`."""


class CommandRecord(TypedDict):
    """The record that a command is about to run, or that its changes have all been stored."""

    root: str
    call: str
    """The id of the tool call that ran the command."""
    status: Literal["started", "ended"]
    gaps: NotRequired[list[str]]
    """A sentence for each kind of change that was not recorded."""


def digest(data: bytes | None) -> str | None:
    """Return the SHA-256 of a file's content, or None for no file."""
    return None if data is None else hashlib.sha256(data).hexdigest()


def is_before_known(change: FileChange) -> bool:
    """Return False if `before` is None only because the old file could not be read."""
    return "lost" not in change or change["before"] is not None or "modes" in change


def describe_modes(change: FileChange, old: FileState | None, new: FileState | None) -> None:
    """Fill in the fields of `change` that describe the modes."""
    old_mode, new_mode = old.mode if old else None, new.mode if new else None
    change["modes"] = [old_mode, new_mode]
    if old and old.permissions is not None and old_mode != new_mode:
        change["permissions"] = old.permissions


def describe_content(
    change: FileChange,
    old: bytes | None,
    new: bytes | None,
    mask: Callable[[str], str],
    *,
    with_hunks: bool = True,
) -> list[bytes]:
    """Fill in the fields of `change` that describe the content, and return its blobs.

    The one blob has the old lines from the first that differs to the last that differs. This
    blocks, so run it in a thread.
    """
    change["before"], change["after"] = digest(old), digest(new)
    new = new or b""

    def mask_more(text: str) -> str:
        return _SHAPES.mask(mask(text))

    if can_compare(old or b"", new):
        if with_hunks:
            hunks, has_keys = compare(old or b"", new, mask_more)
        else:
            hunks, has_keys = (
                None,
                any(mask_file(data, mask) is not data for data in (old or b"", new)),
            )
        is_one_patch = not changes_type(*change.get("modes", (None, None)))
        if hunks is not None and len(hunks) <= _MAX_HUNK_CHARS and is_one_patch:
            change["hunks"] = hunks
        if has_keys:
            change["has_keys"] = True
    if old is None:
        return []
    head, tail = _common_ends(old, new)
    span = old[head : len(old) - tail]
    if _has_key(old, head, span, mask):
        change["lost"] = "its old lines held a key, which no session may"
        return []
    change.update({"head": head, "tail": tail, "blob": hashlib.sha256(span).hexdigest()})
    return [span]


def _has_key(old: bytes, head: int, span: bytes, mask: Callable[[str], str]) -> bool:
    """Return True if a span's lines hold any part of a key, even one that extends beyond it."""
    if not span:
        return False
    without_nuls = old.replace(b"\0", b"")  # This finds a key in UTF-16 too.
    masked = mask_file(without_nuls, mask)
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
