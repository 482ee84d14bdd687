"""Putting files back, from the changes that a session has recorded."""

import asyncio
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from qi_core import Entry, Limits, Session, Sessions, Workspace
from qi_core.errors import InvalidInput, RewindConflict, SessionBusy, WorkspaceError
from qi_core.extensions._rewind.recording import CHANGE, Change, content, digest
from qi_core.extensions._shared.git import WORKTREE_STATE
from qi_core.workspaces import locked_file

REWOUND = "qi_core.rewound"
_FILE_BYTES = 20 * Limits().file_bytes


class _Stuck(Exception):
    """A file cannot be put back, for this reason."""


class _Made(NamedTuple):
    back: int
    """How many turns ago."""
    id: str
    change: Change
    session: Session
    """The one that has its entry and its blob."""


class _Target(NamedTuple):
    """What a file holds now, and what it must hold again. None stands for no file."""

    now: bytes | None
    old: bytes | None


async def standing(session: Session, root: str) -> list[_Made]:
    """Return what is not undone, the newest first, with what subagents did in this folder.

    What was undone in a copy of its folder still stands in any other.
    """
    found, back, undone = list[_Made](), 1, set[tuple[str, str]]()
    for entry, whose in reversed(await _interleaved(session)):
        if entry.get("custom_type") == CHANGE:
            places = {(entry.id, root), (entry.id, (change := entry["data"])["root"])}
            if undone.isdisjoint(places) and (whose is session or change["root"] == root):
                found.append(_Made(back, entry.id, change, whose))
        elif whose is session and entry.get("custom_type") == REWOUND:
            undone.update((id, entry["data"]["root"]) for id in entry["data"]["changes"])
        back += whose is session and entry.starts_turn
    return found


async def _interleaved(session: Session) -> list[tuple[Entry, Session]]:
    """Return a branch, with each subagent's entries where the branch first takes note of them."""
    children = {it.id: it.session for it in await Sessions(session.store).subagents(session)}
    merged, taken = list[tuple[Entry, Session]](), dict.fromkeys(children, 0)
    for entry in session.branch():
        marks = entry.get("qi_core", {}).get("subagent", {}) if children else {}
        if child := children.get(id := marks.get("id", "")):
            count = len(child.entries) if marks.get("closed") else marks.get("billed", taken[id])
            merged += [(it, child) for it in child.entries[taken[id] : count]]
            taken[id] = count
        merged.append((entry, session))
    return merged + [
        (it, child) for id, child in children.items() for it in child.entries[taken[id] :]
    ]


def _next(left: list[_Made], now: str | None) -> _Made:
    """Take the newest change. Between sessions, only the content can tell which that is."""
    newest = {it.session.id: it for it in reversed(left)}.values()
    left.remove(found := next((it for it in newest if it.change["after"] == now), left[0]))
    return found


async def _as_it_was(data: bytes | None, made: Sequence[_Made]) -> bytes | None:
    """Take a file's content back through its changes, the newest first."""
    now = await asyncio.to_thread(digest, data)
    is_made = len({it.session.id for it in made}) > 1 and any(
        now == it.change["after"] for it in made
    )
    if now == made[-1].change["before"] and "lost" not in made[-1].change and not is_made:
        return data  # by the user's hand, or by a rewind that was cut short
    left = [*made]
    while left:
        _, _, change, session = _next(left, now)
        if now != change["after"]:
            if now == change["before"]:
                continue  # that write failed
            raise _Stuck("it has been changed since" if data is not None else "it is gone")
        if "lost" in change:
            raise _Stuck(change["lost"])
        if change["before"] is None:
            data = None
        elif (span := await session.blob(change["blob"])) is not None:
            new = data or b""
            data = new[: change["head"]] + span + new[len(new) - change["tail"] :]
        if (now := await asyncio.to_thread(digest, data)) != change["before"]:
            raise _Stuck("the store has lost its old content")
    return data


async def rewind_files(
    session: Session, workspace: Workspace, *, turns: int = 1, keep: Iterable[str] = ()
) -> list[str]:
    """Undo the changes that `rewind()` recorded in a session's last turns, and return the paths.

    The conversation stays, and the model is told. Turns count from the end each time, and there is
    no redo. The paths that it returns are relative to the workspace's root.

    Args:
        session: Its current branch counts, with what its subagents did in this workspace.
        workspace: Where the files are.
        turns: How many to undo.
        keep: Files to leave as they are, by paths that are absolute or start at the root.

    Raises:
        RewindConflict: A file cannot be put back, so nothing was changed.
        SessionBusy: A turn is running, or a subagent that may still edit.
        WorkspaceError: A write failed midway. The same call can then be made again.
    """
    if not isinstance(session, Session):
        raise InvalidInput("rewind_files takes a Session. Get one with `await sessions.open(id)`.")
    if type(turns) is not int or turns < 1 or isinstance(keep, str):
        raise InvalidInput("turns= takes a whole number from 1 up, and keep= a list of paths.")
    async with session.hold() as append:
        for child in await Sessions(session.store).subagents(session):
            apart = child.assignment.isolation and child.session.state(WORKTREE_STATE) is not False
            if child.status == "running" and not (child.assignment.read_only or apart):
                raise SessionBusy(f"The subagent {child.id} may still edit. Wait, or stop it.")
        made = await standing(session, root := workspace.root)
        # Not `resolve`: a recorded file may be a link by now, and its target is not meant.
        kept = {posixpath.relpath(posixpath.join(root, path), root) for path in keep}
        due = [it for it in made if it.back <= turns and it.change["path"] not in kept]
        by_path, ids = dict[str, list[_Made]](), [it.id for it in due]
        for it in due:
            by_path.setdefault(it.change["path"], []).append(it)
        targets = await _targets(workspace, by_path)
        await _put_back(workspace, targets)
        folders = {folder for it in due for folder in it.change.get("folders", ())}
        for folder in sorted(folders, reverse=True):
            with suppress(WorkspaceError):  # it holds something else by now
                if await workspace.resolve(f"./{folder}") == folder:
                    await workspace.list(f"./{folder}")
                    await workspace.remove(f"./{folder}")
        if ids:
            done = {"changes": ids, "paths": [*targets], "turn": session.usage().turns}
            await append(REWOUND, {**done, "root": root})
        return [*targets]


async def _put_back(workspace: Workspace, targets: dict[str, _Target]) -> None:
    for done, (path, target) in enumerate(targets.items()):
        try:
            async with locked_file(workspace, f"./{path}", limit=_FILE_BYTES) as now:
                if now != target.now:
                    raise WorkspaceError(f"{path} was changed during the rewind.")
                if target.old is None:
                    await workspace.remove(f"./{path}")
                else:
                    await workspace.write(f"./{path}", target.old)
        except WorkspaceError as error:
            so_far = ", ".join([*targets][:done]) or "nothing"
            raise WorkspaceError(
                f"{error} Put back so far: {so_far}. Mend that, and rewind again."
            ) from None


async def _targets(workspace: Workspace, by_path: dict[str, list[_Made]]) -> dict[str, _Target]:
    """Return what each file must hold again, of those that hold something else now."""
    targets, conflicts = {}, {}
    for path, changes in sorted(by_path.items()):
        try:
            if await workspace.resolve(f"./{path}") != path:
                raise _Stuck("it is a link now")
            data = await content(workspace, path, _FILE_BYTES)
            if (old := await _as_it_was(data, changes)) != data:
                targets[path] = _Target(data, old)
        except (_Stuck, WorkspaceError) as why:
            conflicts[path] = str(why).rstrip(".")
    # Another folder can stand for the turn's own, if it has something to put back.
    for path, ((_, _, change, _), *_) in sorted(by_path.items()):
        if change["root"] != workspace.root and (path in conflicts or not targets):
            conflicts[path] = f"it was changed in {change['root']}, and is not so here"
    if conflicts:
        raise RewindConflict(conflicts)
    return targets
