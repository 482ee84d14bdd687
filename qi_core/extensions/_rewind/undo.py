"""Restoring files from the changes that a session has recorded."""

import posixpath
import shlex
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from qi_core import Session, Sessions, Workspace
from qi_core.errors import InvalidInput, RewindConflict, SessionBusy, WorkspaceError
from qi_core.extensions._rewind.entries import REWIND_ENTRY
from qi_core.extensions._rewind.files import (
    EXECUTABLE,
    LINK,
    REGULAR,
    FileState,
    decode,
    encode,
    missing_paths,
    parents,
    run_script,
)
from qi_core.extensions._rewind.history import (
    READ_LIMIT,
    CannotRestore,
    CurrentFiles,
    RecordedChange,
    check_arguments,
    group_by_path,
    original_state,
    recorded_modes,
    undoable_changes,
)
from qi_core.extensions._shared.git import WORKTREE_STATE
from qi_core.extensions._shared.paths import kind_at
from qi_core.workspaces import locked_file


class Restoration(NamedTuple):
    """A file's current state, and the state to restore. None stands for no file."""

    current: FileState | None
    original: FileState | None

    @property
    def starts_with_removal(self) -> bool:
        """Whether the current file must go, because a write cannot turn it into the original."""
        if self.current is None:
            return False
        return self.original is None or LINK in (self.current.mode, self.original.mode)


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
    check_arguments("rewind_files", session, turns)
    if isinstance(keep, str):
        raise InvalidInput("keep= takes a list of paths, not one string.")
    return list(await undo(session, workspace, turns, keep))


async def undo(
    session: Session, workspace: Workspace, turns: int, keep: Iterable[str] = ()
) -> dict[str, Restoration]:
    """Do what `rewind_files` does, and return what was done to each file."""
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
        restorations, folders = await _plan_restorations(workspace, records)
        await _restore(workspace, restorations, folders)
        if records:
            rewind = {
                "changes": [record.entry_id for record in records],
                "paths": list(restorations),
                "turn": session.usage().turns,
                "root": root,
            }
            await append(REWIND_ENTRY, rewind)
        return restorations


async def _check_no_subagent_may_edit(session: Session) -> None:
    """Raise SessionBusy if a running subagent can change the files of the session's workspace."""
    for child in await Sessions(session.store).subagents(session):
        is_isolated = (
            child.assignment.isolation and child.session.state(WORKTREE_STATE) is not False
        )
        if child.status == "running" and not (child.assignment.read_only or is_isolated):
            raise SessionBusy(f"The subagent {child.id} may still edit. Wait, or stop it.")


async def _plan_restorations(
    workspace: Workspace, records: Sequence[RecordedChange]
) -> tuple[dict[str, Restoration], set[str]]:
    """Return the files that differ from what they were, and the folders to remove once empty.

    Raises:
        RewindConflict: Some of the files cannot be restored.
    """
    changes = group_by_path(records)
    files = CurrentFiles(workspace, changes)
    await files.read_batch()
    restorations = {}
    conflicts = {}
    for path, file_records in changes.items():
        try:
            current = await files.get(path)
            original = await original_state(current, file_records)
            if original != current:
                restorations[path] = Restoration(current, original)
        except (CannotRestore, WorkspaceError) as error:
            conflicts[path] = str(error).rstrip(".")
    folders = {folder for record in records for folder in record.change.get("folders", ())}
    removed = {path for path, (_, original) in restorations.items() if original is None}
    for path, (current, _) in restorations.items():
        if current is None and recorded_modes(changes[path]):
            try:
                if any(
                    parent in restorations and parent not in removed for parent in parents(path)
                ):
                    raise CannotRestore("its folder is a file")
                folders.update(await _folders_in_the_way(workspace, path, removed))
            except (CannotRestore, WorkspaceError) as error:
                conflicts[path] = str(error).rstrip(".")
    # The workspace may be a copy of the folder in which the changes were made. It is accepted as
    # one only if it has something to restore.
    for path, file_records in changes.items():
        changed_in = file_records[0].change["root"]
        if changed_in != workspace.root and (path in conflicts or not restorations):
            conflicts[path] = f"it was changed in {changed_in}, and this folder lacks that change"
    if conflicts:
        raise RewindConflict(dict(sorted(conflicts.items())))
    return restorations, folders


async def _folders_in_the_way(workspace: Workspace, path: str, removed: Set[str]) -> list[str]:
    """Return the folders that stand where a file is to be put back, and that will be empty.

    Raises:
        CannotRestore: Something is in the way that the rewind does not remove.
    """
    if not removed.isdisjoint(parents(path)):
        return []
    if await workspace.resolve(f"./{path}") != path:
        raise CannotRestore("its folder is a link now")
    if await missing_paths(workspace, path):
        return []
    if await kind_at(workspace, path) != "folder":
        raise CannotRestore("it has been changed since")
    folders = [path]
    for folder in folders:  # The list grows as subfolders are found.
        for item in await workspace.list(f"./{folder}"):
            if item.kind == "folder":
                folders.append(f"{folder}/{item.name}")
            elif f"{folder}/{item.name}" not in removed:
                raise CannotRestore("it is a folder now")
    return folders


async def _restore(
    workspace: Workspace, restorations: Mapping[str, Restoration], folders: Iterable[str]
) -> None:
    """Remove what is in the way, write the old contents, and then set links and modes."""
    restored: list[str] = []
    script = []
    try:
        for path, restoration in restorations.items():
            if restoration.starts_with_removal:
                await _replace(workspace, path, restoration.current, None)
            if restoration.original is None:
                restored.append(path)
        await _remove_empty_folders(workspace, folders)
        for path, restoration in restorations.items():
            if original := restoration.original:
                current = None if restoration.starts_with_removal else restoration.current
                if original.mode != LINK and (current is None or current.data != original.data):
                    await _replace(workspace, path, current, original.data)
                if command := _mode_command(path, current, original):
                    script.append(command)
                else:
                    restored.append(path)
        if script:  # A workspace has no method for links or modes.
            await run_script(workspace, "sh -e", input=encode("\n".join(script)))
    except WorkspaceError as error:
        so_far = ", ".join(restored) or "nothing"
        raise WorkspaceError(
            f"{error} Put back so far: {so_far}. Fix that, and rewind again."
        ) from None


async def _replace(
    workspace: Workspace, path: str, expected: FileState | None, data: bytes | None
) -> None:
    """Write a file, or remove it if `data` is None, unless it is no longer as expected."""
    if expected and expected.mode == LINK:  # A lock would be on the link's target.
        await workspace.remove(f"./{path}")
        return
    async with locked_file(workspace, f"./{path}", limit=READ_LIMIT) as current:
        if current != (expected.data if expected else None):
            raise WorkspaceError(f"{path} was changed during the rewind.")
        await (
            workspace.remove(f"./{path}") if data is None else workspace.write(f"./{path}", data)
        )


def _mode_command(path: str, current: FileState | None, original: FileState) -> str | None:
    """Return the shell command that makes a link or sets a mode, if one is needed."""
    name = shlex.quote(f"./{path}")
    if original.mode == LINK:
        folder = shlex.quote(f"./{posixpath.dirname(path)}")
        return f"mkdir -p {folder}; ln -s -- {shlex.quote(decode(original.data))} {name}"
    if current and current.mode == original.mode:
        return None
    if original.permissions is not None:
        return f"chmod {original.permissions & 0o777:o} {name}"
    if original.mode == EXECUTABLE:
        return f"chmod +x {name}"
    return f"chmod a-x {name}" if current and current.mode != REGULAR else None


async def _remove_empty_folders(workspace: Workspace, folders: Iterable[str]) -> None:
    """Remove those of some folders that are empty, deepest first."""
    for folder in sorted(folders, reverse=True):
        with suppress(WorkspaceError):
            if await workspace.resolve(f"./{folder}") == folder:
                await workspace.list(f"./{folder}")  # This raises if it is no longer a folder.
                await workspace.remove(f"./{folder}")
