"""Restoring files from the changes that a session has recorded."""

import asyncio
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from qi_core import Entry, Limits, Session, Sessions, Workspace
from qi_core.entries import CustomEntry
from qi_core.errors import InvalidInput, RewindConflict, SessionBusy, WorkspaceError
from qi_core.extensions._rewind.recorder import CHANGE_ENTRY, FileChange, digest, read_if_exists
from qi_core.extensions._shared.git import WORKTREE_STATE
from qi_core.workspaces import locked_file

REWIND_ENTRY = "qi_core.rewound"
"""The entry type that records a rewind: the changes that it undid, and their paths."""

_MAX_FILE_BYTES = 20 * Limits().file_bytes


class _CannotRestore(Exception):
    """A file cannot be restored. The message says why."""


class RecordedChange(NamedTuple):
    """A change to a file, with the place where it is recorded."""

    turns_ago: int
    """How many turns a rewind must cover to reach the change. It is 1 for the last turn."""
    entry_id: str
    change: FileChange
    session: Session
    """The session that has the change's entry and blob, which may be a subagent's."""


class _Restoration(NamedTuple):
    """A file's current content, and the content to restore. None stands for no file."""

    current: bytes | None
    original: bytes | None


async def rewind_files(
    session: Session, workspace: Workspace, *, turns: int = 1, keep: Iterable[str] = ()
) -> list[str]:
    """Undo the changes to files that `rewind()` recorded in a session's last turns.

    It returns the paths that it restored or removed, relative to the workspace's root. The
    conversation stays as it is, and the model is told which files changed. Every call counts turns
    from the end of the conversation, and there is no redo.

    Args:
        session: The changes on its current branch are undone, along with those that its subagents
            made in this workspace.
        workspace: The workspace that has the files.
        turns: How many turns to undo.
        keep: Files to leave as they are. Each path is absolute, or relative to the root.

    Raises:
        RewindConflict: A file cannot be restored, so nothing was changed.
        SessionBusy: A turn is running, or a subagent that may still edit files is running.
        WorkspaceError: A write failed partway through. The same call can be made again.
    """
    if not isinstance(session, Session):
        raise InvalidInput("rewind_files takes a Session. Get one with `await sessions.open(id)`.")
    if type(turns) is not int or turns < 1 or isinstance(keep, str):
        raise InvalidInput("turns= takes a whole number from 1 up, and keep= a list of paths.")
    root = workspace.root
    async with session.hold() as append:
        await _check_no_subagent_may_edit(session)
        # This avoids `resolve`, because a recorded file may have become a link to another file.
        kept_paths = {posixpath.relpath(posixpath.join(root, path), root) for path in keep}
        records = [
            record
            for record in await undoable_changes(session, root)
            if record.turns_ago <= turns and record.change["path"] not in kept_paths
        ]
        restorations = await _plan_restorations(workspace, records)
        await _restore(workspace, restorations)
        await _remove_created_folders(workspace, records)
        if records:
            rewind = {
                "changes": [record.entry_id for record in records],
                "paths": list(restorations),
                "turn": session.usage().turns,
                "root": root,
            }
            await append(REWIND_ENTRY, rewind)
        return list(restorations)


async def _check_no_subagent_may_edit(session: Session) -> None:
    """Raise SessionBusy if a running subagent can change the files of the session's workspace."""
    for child in await Sessions(session.store).subagents(session):
        is_isolated = (
            child.assignment.isolation and child.session.state(WORKTREE_STATE) is not False
        )
        if child.status == "running" and not (child.assignment.read_only or is_isolated):
            raise SessionBusy(f"The subagent {child.id} may still edit. Wait, or stop it.")


async def undoable_changes(session: Session, root: str) -> list[RecordedChange]:
    """Return the changes that have not been undone, newest first.

    A subagent's changes are included if it made them under `root`. A change that was undone only
    in a copy of its folder can still be undone in any other folder.
    """
    records: list[RecordedChange] = []
    undone: set[tuple[str, str]] = set()  # Each is an entry's id, and the root it was undone in.
    turns_ago = 1
    for entry, owner in reversed(await _entries_with_subagents(session)):
        view = entry.view
        is_main = owner is session
        if not isinstance(view, CustomEntry):
            if is_main and view.starts_turn:
                turns_ago += 1
        elif view.custom_type == CHANGE_ENTRY:
            change: FileChange = view.data
            is_undone = (entry.id, root) in undone or (entry.id, change["root"]) in undone
            if not is_undone and (is_main or change["root"] == root):
                records.append(RecordedChange(turns_ago, entry.id, change, owner))
        elif is_main and view.custom_type == REWIND_ENTRY:
            rewind = view.data
            undone.update((id, rewind["root"]) for id in rewind["changes"])
    return records


async def _entries_with_subagents(session: Session) -> list[tuple[Entry, Session]]:
    """Return the entries of the current branch and of its subagents, each with its session.

    A subagent's entries are placed where the branch first accounts for them, or else at the end.
    """
    subagents = await Sessions(session.store).subagents(session)
    children = {subagent.id: subagent.session for subagent in subagents}
    placed = dict.fromkeys(children, 0)  # How many entries of each subagent are in `merged`.
    merged: list[tuple[Entry, Session]] = []
    for entry in session.branch():
        link = entry.view.subagent if children else None
        if link and link.id in children:
            child = children[link.id]
            start = placed[link.id]
            end = len(child.entries) if link.closed else link.billed or start
            merged += [(child_entry, child) for child_entry in child.entries[start:end]]
            placed[link.id] = end
        merged.append((entry, session))
    for id, child in children.items():
        merged += [(child_entry, child) for child_entry in child.entries[placed[id] :]]
    return merged


async def _plan_restorations(
    workspace: Workspace, records: Sequence[RecordedChange]
) -> dict[str, _Restoration]:
    """Return, by path, the files whose content differs from what it was before the changes.

    Raises:
        RewindConflict: Some of the files cannot be restored.
    """
    records_by_path: dict[str, list[RecordedChange]] = {}
    for record in records:
        records_by_path.setdefault(record.change["path"], []).append(record)
    paths = sorted(records_by_path)
    restorations = {}
    conflicts = {}
    for path in paths:
        try:
            if await workspace.resolve(f"./{path}") != path:
                raise _CannotRestore("it is a link now")
            current = await read_if_exists(workspace, path, _MAX_FILE_BYTES)
            original = await _original_content(current, records_by_path[path])
            if original != current:
                restorations[path] = _Restoration(current, original)
        except (_CannotRestore, WorkspaceError) as error:
            conflicts[path] = str(error).rstrip(".")
    # The workspace may be a copy of the folder in which the changes were made. It is accepted as
    # one only if it has something to restore.
    for path in paths:
        changed_in = records_by_path[path][0].change["root"]
        if changed_in != workspace.root and (path in conflicts or not restorations):
            conflicts[path] = f"it was changed in {changed_in}, and this folder lacks that change"
    if conflicts:
        raise RewindConflict(conflicts)
    return restorations


async def _original_content(data: bytes | None, records: Sequence[RecordedChange]) -> bytes | None:
    """Return a file's content as it was before its changes, which are given newest first.

    Raises:
        _CannotRestore: The file was changed in some other way, or its old content is not stored.
    """
    version = await asyncio.to_thread(digest, data)
    if _is_already_restored(version, records):
        return data
    remaining = list(records)
    while remaining:
        record = _pop_newest(remaining, version)
        change = record.change
        if version != change["after"]:
            if version == change["before"]:
                continue  # That write failed after it had been recorded.
            raise _CannotRestore("it has been changed since" if data is not None else "it is gone")
        if "lost" in change:
            raise _CannotRestore(change["lost"])
        if change["before"] is None:
            data = None
        elif (old_lines := await record.session.blob(change["blob"])) is not None:
            new = data or b""
            data = new[: change["head"]] + old_lines + new[len(new) - change["tail"] :]
        version = await asyncio.to_thread(digest, data)
        if version != change["before"]:
            raise _CannotRestore("the store has lost its old content")
    return data


def _is_already_restored(version: str | None, records: Sequence[RecordedChange]) -> bool:
    """Return True if the user, or a rewind that was cut short, has already restored a file."""
    oldest = records[-1].change
    if version != oldest["before"] or "lost" in oldest:
        return False
    # The order of changes from different sessions is uncertain. If one of them produced this
    # content, the change that seems to be the oldest may not be.
    is_order_certain = len({record.session.id for record in records}) == 1
    return is_order_certain or all(version != record.change["after"] for record in records)


def _pop_newest(remaining: list[RecordedChange], version: str | None) -> RecordedChange:
    """Remove and return the newest change. Across sessions, only the content shows which it is."""
    newest_by_session = {record.session.id: record for record in reversed(remaining)}
    fitting = (record for record in newest_by_session.values() if record.change["after"] == version)
    newest = next(fitting, remaining[0])
    remaining.remove(newest)
    return newest


async def _restore(workspace: Workspace, restorations: dict[str, _Restoration]) -> None:
    restored: list[str] = []
    for path, restoration in restorations.items():
        try:
            async with locked_file(workspace, f"./{path}", limit=_MAX_FILE_BYTES) as current:
                if current != restoration.current:
                    raise WorkspaceError(f"{path} was changed during the rewind.")
                if restoration.original is None:
                    await workspace.remove(f"./{path}")
                else:
                    await workspace.write(f"./{path}", restoration.original)
        except WorkspaceError as error:
            so_far = ", ".join(restored) or "nothing"
            raise WorkspaceError(
                f"{error} Put back so far: {so_far}. Fix that, and rewind again."
            ) from None
        restored.append(path)


async def _remove_created_folders(workspace: Workspace, records: Sequence[RecordedChange]) -> None:
    """Remove the folders that the changes created, deepest first, if they are now empty."""
    folders = {folder for record in records for folder in record.change.get("folders", ())}
    for folder in sorted(folders, reverse=True):
        with suppress(WorkspaceError):
            if await workspace.resolve(f"./{folder}") == folder:
                await workspace.list(f"./{folder}")  # This raises if it is no longer a folder.
                await workspace.remove(f"./{folder}")
