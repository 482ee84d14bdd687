"""Working out what has changed in a repository since a snapshot of it.

A snapshot holds in memory only the files that differ from git's index. The old content of any other
file is fetched from git, once that file has changed.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

import attrs

from qi_core import Workspace
from qi_core._util import MB
from qi_core.errors import WorkspaceError
from qi_core.extensions._rewind.files import (
    LINK,
    REGULAR,
    FileState,
    parents,
    read_states,
    with_parents,
)
from qi_core.extensions._rewind.repository import (
    Index,
    IndexEntry,
    Status,
    is_content_of,
    read_status,
    read_tracked,
    stashed_files,
)

MAX_FILE_BYTES = 8 * MB
MAX_SNAPSHOT_BYTES = 32 * MB
_MAX_SNAPSHOT_FILES = 2000
_MAX_CHANGED_FILES = 7000


class Difference(NamedTuple):
    """A file's state at the snapshot and now. None stands for no file."""

    old: FileState | None
    new: FileState | None
    lost: str = ""
    """Why the old state is unknown, if it is. `old` is then None, although there was a file."""


@attrs.define(eq=False, repr=False)
class Comparison:
    """What has changed since a snapshot."""

    status: Status | None
    """The repository's status now, or None if git can no longer tell."""
    files: dict[str, Difference] = attrs.Factory(dict)
    """The files that were compared, including those that turned out to be the same."""
    unread: list[str] = attrs.Factory(list)
    """The files that have changed, or may have, and could not be compared."""
    stashed: dict[str, str] = attrs.Factory(dict)
    """The files of the stash entries that are new, each with its entry's commit."""
    unstashed: dict[str, str] = attrs.Factory(dict)
    """The files of the stash entries that are gone, each with its entry's commit."""


class Snapshot:
    """The state of a repository's files at one moment. Get one from `take`."""

    def __init__(
        self,
        workspace: Workspace,
        status: Status,
        file_bytes: int,
        is_excluded: Callable[[str], object],
    ) -> None:
        self.status = status
        self.unread: list[str] = []
        """The files that differ from the index, but were too large or too many to hold."""
        self._workspace = workspace
        self._is_excluded = is_excluded
        self._file_bytes = min(file_bytes, MAX_FILE_BYTES)
        self._files: dict[str, FileState | None] = dict.fromkeys(
            filterfalse(is_excluded, status.deleted)
        )

    @classmethod
    async def take(
        cls,
        workspace: Workspace,
        known: Index | None,
        file_bytes: int,
        is_excluded: Callable[[str], object],
        recorded: Iterable[str],
    ) -> "Snapshot":
        """Return a snapshot, or raise WorkspaceError if git cannot list the workspace's files.

        Args:
            known: An index that was read earlier, and may still be current.
            file_bytes: The size of the largest file to read.
            is_excluded: Says whether to leave a path out of the snapshot and its comparisons.
            recorded: The files that have recorded changes, oldest first. They are held even if git
                ignores them, because one change that is missed keeps the others from being undone.
        """
        status = await read_status(workspace, known, folders=True)
        snapshot = cls(workspace, status, file_bytes, is_excluded)
        # In a sparse checkout, the skipped files are those that are not there.
        skipped = [] if status.settings.get("core.sparsecheckout") else status.index.skipped
        untracked = _shallow_first(status.untracked)
        differing = [*status.modified, *skipped, *status.index.unchecked, *untracked]
        needed = list(filterfalse(is_excluded, differing))
        dirty = set(needed)
        recorded = [
            path
            for path in filterfalse(is_excluded, recorded)
            if path in dirty or path not in status.index.entries
        ]
        first = dict.fromkeys(recorded[-_MAX_CHANGED_FILES:])
        # Git has the staged files too, but a reset and a prune would take them away.
        others = dict.fromkeys([*needed, *filterfalse(is_excluded, status.staged)])
        paths = [*first, *[path for path in others if path not in first][:_MAX_SNAPSHOT_FILES]]
        snapshot._files |= await snapshot._read(paths, MAX_SNAPSHOT_BYTES)
        snapshot.unread = [path for path in needed if path not in snapshot._files]
        return snapshot

    async def _read(self, paths: Sequence[str], total_bytes: int) -> dict[str, FileState | None]:
        return await read_states(
            self._workspace, paths, file_bytes=self._file_bytes, total_bytes=total_bytes
        )

    @cached_property
    def _unknown(self) -> set[str]:
        """The files and folders that existed, but whose content the snapshot cannot give."""
        return {*self.status.ignored, *self.status.repositories, *self.unread}

    @cached_property
    def existing(self) -> set[str]:
        """The files and folders that are known to have existed."""
        status = self.status
        tracked = status.index.entries.keys() - status.deleted
        untracked = [*status.untracked, *status.untracked_folders]
        return with_parents([*tracked, *untracked, *status.ignored, *status.repositories])

    def _covers(self, path: str) -> bool:
        """Return True if the snapshot knows whether there was a file, and what it held."""
        if path in self._files or (path in self.status.index.entries and path not in self._unknown):
            return True
        return path not in self._unknown and self._unknown.isdisjoint(parents(path))

    async def compare(self, also: Iterable[str]) -> Comparison:
        """Compare the files that may have changed, and those in `also`, with the snapshot."""
        try:
            now = await read_status(self._workspace, self.status.index, folders=False)
        except WorkspaceError:
            now = None  # The files that the snapshot holds can still be compared.
        suspects = await asyncio.to_thread(self._suspects, now, list(also))
        paths = [*self._files, *suspects]
        current = await self._read(
            paths[: len(self._files) + _MAX_CHANGED_FILES], 3 * MAX_SNAPSHOT_BYTES
        )
        comparison = Comparison(now, unread=[path for path in paths if path not in current])
        if now:  # Git does not say whether a file outside a sparse checkout was there before.
            absent = set(self.status.index.skipped).difference(paths)
            appeared = absent.intersection(now.modified) | absent.difference(now.index.skipped)
            comparison.unread += sorted(appeared)
            made = [commit for commit in now.stash if commit not in self.status.stash]
            dropped = [commit for commit in self.status.stash if commit not in now.stash]
            comparison.stashed = await stashed_files(self._workspace, now.git, made)
            comparison.unstashed = await stashed_files(self._workspace, now.git, dropped)
        clean = {}
        for path, new in current.items():
            if path in self._files or path not in self.status.index.entries:
                comparison.files[path] = Difference(self._files.get(path), new)
            else:
                clean[path] = new
        comparison.files |= await self._compare_with_index(clean, now or self.status)
        if self.status.settings.get("core.ignorecase"):
            self._drop_changes_of_case(comparison)
        return comparison

    def _suspects(self, now: Status | None, also: Sequence[str]) -> list[str]:
        """Return the files that may have changed, besides those that the snapshot holds."""
        paths = list(also)
        if now:
            paths += [*now.modified, *now.deleted]
            if now.index is not self.status.index:
                old, new = self.status.index.entries, now.index.entries
                paths += [path for path, entry in old.items() if new.get(path) != entry]
                paths += [path for path in new if path not in old]
                # A command may have marked a file so that `git status` skips it.
                paths += now.index.unchecked
                paths += set(now.index.skipped).difference(self.status.index.skipped)
            paths += _shallow_first(now.untracked)
        absent = set(self.status.index.skipped)
        unique = dict.fromkeys(
            path for path in filterfalse(self._is_excluded, paths) if path not in absent
        )
        return [path for path in unique if path not in self._files and self._covers(path)]

    async def _compare_with_index(
        self, current: Mapping[str, FileState | None], now: Status
    ) -> dict[str, Difference]:
        """Compare files with the entries that they matched at the snapshot."""
        index = self.status.index
        contents, wanted = await asyncio.to_thread(self._sort_by_source, current)
        with suppress(WorkspaceError):  # The command may have removed the repository.
            contents |= await read_tracked(self._workspace, now.git, wanted)
        differences = {}
        for path, new in current.items():
            if path in contents:
                old = FileState(contents[path], self._old_mode(index.entries[path], new))
                differences[path] = Difference(old, new)
            elif path in index.filtered:
                differences[path] = Difference(None, new, "git has it only through a filter")
            elif path in wanted:
                differences[path] = Difference(None, new, "git lacks its exact old content")
            else:
                differences[path] = Difference(None, new, "it was too large to keep")
        return differences

    def _sort_by_source(
        self, current: Mapping[str, FileState | None]
    ) -> tuple[dict[str, bytes], dict[str, IndexEntry]]:
        """Return the contents that have not changed, and the entries to fetch from git."""
        unchanged, wanted = {}, {}
        room = 2 * MAX_SNAPSHOT_BYTES
        for path, new in current.items():
            entry = self.status.index.entries[path]
            if path in self.status.index.filtered:
                continue
            if new and is_content_of(entry, new.data):
                unchanged[path] = new.data
            elif entry.size <= min(self._file_bytes, room):
                wanted[path] = entry
                room -= entry.size
        return unchanged, wanted

    def _old_mode(self, entry: IndexEntry, new: FileState | None) -> str:
        """Return a file's old mode. Some settings make git keep a mode that the file lacks."""
        setting = "core.symlinks" if entry.mode == LINK else "core.filemode"
        if self.status.settings.get(setting, True):
            return entry.mode
        if new and new.mode != LINK:
            return new.mode
        return REGULAR if entry.mode == LINK else entry.mode

    def _drop_changes_of_case(self, comparison: Comparison) -> None:
        """Leave out a file that seems new only because its name is now in another case."""
        old_names = {path.casefold() for path in self.existing}
        for path, (old, new, _) in list(comparison.files.items()):
            if new and not old and path not in self.existing and path.casefold() in old_names:
                del comparison.files[path]
                comparison.unread.append(path)


def _shallow_first(paths: Iterable[str]) -> list[str]:
    """Sort paths so that a limit leaves out a tree such as node_modules before anything else."""
    return sorted(paths, key=lambda path: path.count("/"))
