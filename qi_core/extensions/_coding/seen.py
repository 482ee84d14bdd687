"""Which content of a file the model knows, going by the session's current branch.

Each file tool notes the version of the file in the `details` of its result, so this costs no
entry of its own, and follows a resume, a branch and a fork.
"""

import hashlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NotRequired, TypedDict, cast

from qi_core import Entry
from qi_core.extensions._shared.text import decode_text, is_large

_FILE_TOOLS = ("read", "write", "edit")


class Seen(TypedDict):
    """The `details` of a file tool's result."""

    file: str
    """The `name_of` the resolved path."""
    version: str
    """That of the content which was read, or which the change left."""
    before: NotRequired[Sequence[str]]
    """Of an edit, the `versions_of` the content that it changed."""
    lines: NotRequired[Sequence[int]]
    """Of a read, the first line shown, the last, and how many the file has."""


class Knowledge(NamedTuple):
    version: str | None
    """The one that the model takes the file to have, or None if it has not met the file."""
    was_shown: bool
    """Whether any of the file was read or attached."""


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def name_of(file: str) -> str:
    """Return a digest of a path. The path itself could be masked, and then match no other."""
    return version_of(file.encode(errors="replace"))[:24]


def has_seen_marks(branch: Sequence[Entry]) -> bool:
    """Whether a result on this branch has shown the model a mark in the place of a key."""
    results = (entry for entry in branch if entry.type == "tool")
    return any(result.get("qi_core", {}).get("masked") for result in results)


def versions_of(data: bytes, mask: Callable[[str], str]) -> list[str]:
    """Return the versions by which the model may know content: from a tool, or as an attachment."""
    if is_large(data):  # too large to be attached whole
        return [version_of(data)]
    return [version_of(data), version_of(mask(decode_text(data).removesuffix("\n")).encode())]


def knowledge_of(branch: Sequence[Entry], root: str, file: str) -> Knowledge:
    """Work out what the model knew of a file when it wrote the calls that are now running.

    Once the file has changed behind its back, only reading all of the new content catches up.
    An edit or a part does not, since the change may be anywhere else.
    """
    known, was_shown, parts = None, False, dict[str, list[Sequence[int]]]()
    for seen in _sightings(branch, root, file):
        if lines := seen.get("lines"):
            was_shown = True
            parts.setdefault(seen["version"], []).append(lines)
            if known is None or _cover_all(parts[seen["version"]]):
                known = seen["version"]
        elif known is None or known in seen.get("before", [known]):
            known = seen["version"]
    return Knowledge(known, was_shown)


def _cover_all(parts: Iterable[Sequence[int]]) -> bool:
    reached = total = 0
    for first, last, count in sorted(map(tuple, parts)):
        if first <= reached + 1:
            reached = max(reached, last)
        total = count
    return reached >= total


def _sightings(branch: Sequence[Entry], root: str, file: str) -> Iterator[Seen]:
    """Yield what the branch notes of a file, oldest first, but not the reads of the open step.

    The model wrote all the calls of that step before it saw the result of any.
    """
    step, absolute = list[Seen](), posixpath.normpath(posixpath.join(root, file))
    name = name_of(file)
    for entry in branch:
        if entry.type == "tool":
            details = entry.get("details") if entry.get("tool") in _FILE_TOOLS else None
            if isinstance(details, dict) and details.get("file") == name and "version" in details:
                step.append(cast(Seen, details))
        elif entry.get("custom_type") == "assistant_narration":
            yield from step
            step = []
        elif entry.get("role") == "user":
            # The blob of a file that was attached whole is its text, as `read` would show it.
            for attached in entry.get("qi_core", {}).get("attachments", ()):
                if posixpath.normpath(posixpath.join(root, attached["name"])) == absolute:
                    step.append(Seen(file=name, version=attached["blob"], lines=(1, 1, 1)))
    yield from (seen for seen in step if "lines" not in seen)
