"""Working out which version of a file the model has seen, from the session's current branch.

Each file tool records the file's version in the `details` of its result. That needs no entry of
its own, and it survives a resume, a new branch and a fork.
"""

import hashlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NotRequired, TypedDict, cast

from qi_core import Entry
from qi_core.entries import ToolOutcome, ToolStep, UserMessage
from qi_core.extensions._shared.text import decode_text, is_large

_FILE_TOOLS = ("read", "write", "edit", "apply_patch")


class FileAccess(TypedDict):
    """The `details` of a file tool's result. A patch has one for each file, under `files`."""

    file: str
    """The `path_digest` of the resolved path."""
    version: str
    """The version of the content that was read, or that the change produced."""
    before: NotRequired[Sequence[str]]
    """For an edit, the `equivalent_versions` of the content before the change."""
    lines: NotRequired[Sequence[int]]
    """For a read, the first line shown, the last line shown, and the file's number of lines."""


class KnownFile(NamedTuple):
    """What the model knows about a file."""

    version: str | None
    """The version that the model believes the file has, or None if it has not used the file."""
    was_shown: bool
    """Whether any part of the file was read or attached."""


def version_of(data: bytes) -> str:
    """Return the version of some content, which is its SHA-256."""
    return hashlib.sha256(data).hexdigest()


def path_digest(file: str) -> str:
    """Return a digest to store in place of a path, which might be masked and then match nothing."""
    return version_of(file.encode(errors="replace"))[:24]


def has_seen_masked_key(branch: Sequence[Entry]) -> bool:
    """Return True if a tool result on the branch showed the model a mark in place of a key."""
    views = (entry.view for entry in branch)
    return any(isinstance(view, ToolOutcome) and view.masked for view in views)


def equivalent_versions(data: bytes, mask: Callable[[str], str]) -> list[str]:
    """Return the versions that content has when a tool reads it, and when it is attached."""
    if is_large(data):  # It is too large to have been attached whole.
        return [version_of(data)]
    as_attached = mask(decode_text(data).removesuffix("\n")).encode()
    return [version_of(data), version_of(as_attached)]


def known_file(branch: Sequence[Entry], root: str, file: str) -> KnownFile:
    """Return what the model knew about a file when it wrote the calls that are now running.

    After someone else has changed the file, the model is up to date only once it has read all of
    the new content. An edit or a partial read is not enough, because the change may be elsewhere.
    """
    known_version = None
    was_shown = False
    ranges_by_version: dict[str, list[Sequence[int]]] = {}
    for access in _accesses(branch, root, file):
        version = access["version"]
        if lines := access.get("lines"):
            was_shown = True
            ranges_by_version.setdefault(version, []).append(lines)
            if known_version is None or _cover_whole_file(ranges_by_version[version]):
                known_version = version
        elif known_version is None or "before" not in access or known_version in access["before"]:
            known_version = version
    return KnownFile(known_version, was_shown)


def _cover_whole_file(ranges: Iterable[Sequence[int]]) -> bool:
    """Return True if the `lines` of some reads leave no line of the file out."""
    covered = total = 0
    for first, last, count in sorted(map(tuple, ranges)):
        if first <= covered + 1:
            covered = max(covered, last)
        total = count
    return covered >= total


def _accesses(branch: Sequence[Entry], root: str, file: str) -> Iterator[FileAccess]:
    """Yield the branch's accesses to a file, oldest first, except the reads of the current step.

    Those reads do not count, because the model wrote all of the step's calls before it saw any of
    their results.
    """
    absolute_path = posixpath.normpath(posixpath.join(root, file))
    digest = path_digest(file)
    in_step: list[FileAccess] = []
    for entry in branch:
        view = entry.view
        if isinstance(view, ToolOutcome):
            details = view.details if view.name in _FILE_TOOLS else None
            accesses = details.get("files", [details]) if isinstance(details, dict) else None
            for access in accesses if isinstance(accesses, list) else ():
                if (
                    isinstance(access, dict)
                    and access.get("file") == digest
                    and "version" in access
                ):
                    in_step.append(cast(FileAccess, access))
        elif isinstance(view, ToolStep):
            yield from in_step
            in_step = []
        elif isinstance(view, UserMessage):
            # The blob of a file that was attached whole is its text, as `read` would show it.
            for attachment in view.attachments:
                if posixpath.normpath(posixpath.join(root, attachment.name or "")) == absolute_path:
                    in_step.append(
                        FileAccess(file=digest, version=attachment.blob, lines=(1, 1, 1))
                    )
    yield from (access for access in in_step if "lines" not in access)
