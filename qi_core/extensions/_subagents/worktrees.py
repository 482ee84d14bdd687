"""Gives a subagent a git worktree of its own, and removes it only if that is sure to lose nothing.

The worktree is recorded in the subagent's session, under `WORKTREE_STATE`. That state is False
if there was no repository, so that the subagent had to share its parent's folder.
"""

import asyncio
import os
import posixpath
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Literal, TypedDict, cast

from qi_core import Context, Session, Stop, Workspace
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.git import WORKTREE_STATE, WORKTREES_FOLDER, Git
from qi_core.workspaces import FileInfo

_NAME_PATTERN = re.compile(r"[0-9a-f]{8}")
_IGNORED_CACHE = re.compile(r"!! (.*/)?(__pycache__|\.pytest_cache|\.mypy_cache|\.ruff_cache)/.*")
"""Matches a line of `git status` for a tool's cache, which does not count as work."""
_NO_REPOSITORY = "There is no worktree, since git finds no repository with a commit from here."


class Worktree(TypedDict):
    """The record of a worktree, as it is stored in a subagent's session."""

    name: str
    path: str
    branch: str
    base: str
    """The commit that the worktree was made from."""
    session: str
    """The id of the owning session. A fork's copy of the subagent must not use the worktree."""
    status: Literal["creating", "in_use", "kept", "removed"]


def current_worktree(session: Session) -> Worktree | None:
    """Return a subagent's worktree, if it has one that is in use or was kept."""
    worktree = _recorded_worktree(session)
    return worktree if worktree and worktree["status"] in ("in_use", "kept") else None


def _recorded_worktree(session: Session) -> Worktree | None:
    """Return a session's latest valid record of a worktree, whatever its status."""
    record = session.state(WORKTREE_STATE)
    # The name becomes a path, and the session may have been imported from anywhere.
    is_valid = isinstance(record, dict) and _NAME_PATTERN.fullmatch(str(record.get("name")))
    return cast(Worktree, record) if is_valid else None


class WorktreeManager:
    """Creates, reopens and removes the worktrees of one runtime's subagents."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        """Held during a change, since git can fail on a half-made or half-removed worktree."""

    async def enter(self, workspace: Workspace, ctx: Context) -> Workspace | Stop:
        """Return a workspace in the subagent's worktree, which is created if it does not exist.

        With no repository, give a notice and return `workspace` itself. Return `Stop` if the
        subagent is resuming, and the worktree that it was using is gone or is another session's.
        """
        git = await Git.at(workspace)
        worktree = _recorded_worktree(ctx.session)
        is_owner = worktree and worktree["session"] == ctx.session.id
        is_usable = worktree and is_owner and await _is_intact(git, workspace, worktree)
        if worktree and worktree["status"] == "in_use" and not is_usable:
            await ctx.append(WORKTREE_STATE, None)
            problem = (
                "is gone or broken" if is_owner else "is that of the session that this is a copy of"
            )
            path, branch = worktree["path"], worktree["branch"]
            return Stop(f"It cannot go on: its worktree {path} ({branch}) {problem}.")

        location = await _prefix_and_head(git)
        if location is None:
            if ctx.session.state(WORKTREE_STATE) is not False:
                ctx.notify(f"{_NO_REPOSITORY} The subagent works in {workspace.root}.")
                await ctx.append(WORKTREE_STATE, False)
            return workspace
        prefix, head = location

        if not (worktree and is_usable and worktree["status"] in ("in_use", "kept")):
            if worktree and is_owner and worktree["status"] == "removed":
                name = worktree["name"]  # so that the paths in the subagent's history stay valid
            else:
                name = os.urandom(4).hex()
            async with self._lock:
                worktree = await _create(git, ctx, workspace, name, head)
        if worktree["status"] != "in_use":
            await ctx.append(WORKTREE_STATE, {**worktree, "status": "in_use"})
        folder = posixpath.normpath(f"{_folder(worktree)}/{prefix}")
        if prefix:  # git does not create a folder in which it tracks nothing
            await workspace.run(["mkdir", "-p", folder], output=lambda _: None)
        return cast(Workspace, _SubfolderWorkspace(workspace, await workspace.resolve(folder)))

    async def leave(self, ctx: Context) -> str | None:
        """Remove the subagent's worktree if it is untouched.

        Otherwise, return a note for the parent that says where the subagent's work is.
        """
        if ctx.session.state(WORKTREE_STATE) is False:
            return f"{_NO_REPOSITORY} Any changes are in the shared folder."
        worktree = current_worktree(ctx.session)
        if not worktree:
            return None
        removed = False
        if worktree["session"] == ctx.session.id:
            with suppress(WorkspaceError):
                async with self._lock:
                    removed = await _remove_if_untouched(ctx.workspace, worktree)
        await ctx.append(WORKTREE_STATE, {**worktree, "status": "removed" if removed else "kept"})
        if removed:
            return None
        return (
            f"Its work is in the worktree {worktree['path']}, on the branch {worktree['branch']}. "
            "It is not merged, and may not be committed."
        )


async def _prefix_and_head(git: Git) -> tuple[str, str] | None:
    """Return the workspace's path within its repository, and the current commit.

    Return None if there is no repository, or if the repository has no commit yet.
    """
    result = await git("rev-parse", "--show-prefix")
    if result.code and "not a git repository (or any" in result.errors:
        return None
    prefix = result.checked()
    head = await git("rev-parse", "--verify", "-q", "HEAD^{commit}")
    return None if head.code == 1 else (prefix, head.checked())


def _folder(worktree: Worktree) -> str:
    """Return a worktree's path, relative to the parent's workspace."""
    return f"{WORKTREES_FOLDER}/{worktree['name']}"


def _branch(name: str) -> str:
    return f"qi-agent-{name}"


async def _create(git: Git, ctx: Context, workspace: Workspace, name: str, base: str) -> Worktree:
    """Record a new worktree in the subagent's session, and then check it out on a new branch."""
    # Our checkout has the repository's filters turned off. The subagent's own git commands would
    # then run such a filter on files that never passed through it.
    for filter_name in git.filters:
        if (await git("ls-files", "--", f":(top,attr:filter={filter_name})")).checked():
            raise WorkspaceError(
                f"A worktree's checkout would run the filter {filter_name}, which this "
                "repository's own configuration names. Move that to your global one, or use no "
                "worktree."
            )
    branch = _branch(name)
    worktree = Worktree(
        name=name,
        path=posixpath.join(workspace.root, WORKTREES_FOLDER, name),
        branch=branch,
        base=base,
        session=ctx.session.id,
        status="creating",
    )
    await ctx.append(WORKTREE_STATE, worktree)
    await workspace.write(f"{WORKTREES_FOLDER}/.gitignore", b"/*\n")
    (await git("worktree", "add", "--quiet", "-b", branch, _folder(worktree), base)).checked()
    return worktree


async def _is_intact(git: Git, workspace: Workspace, worktree: Worktree) -> bool:
    """Return whether a worktree's folder exists, and is still the root of a checkout."""
    try:
        await workspace.list(_folder(worktree))
        result = await git("rev-parse", "--show-prefix", cwd=_folder(worktree))
    except WorkspaceError:
        return False
    # In a folder that has lost its `.git`, git answers for the outer repository, with a prefix.
    return result.code == 0 and result.output == "\n"


async def _remove_if_untouched(workspace: Workspace, worktree: Worktree) -> bool:
    """Remove a worktree and its branch unless they hold work. Return whether they were removed."""
    folder = _folder(worktree)
    ref = f"refs/heads/{_branch(worktree['name'])}"
    git = await Git.at(workspace, folder)
    if not await _is_intact(git, workspace, worktree):
        return False
    if await _may_hold_work(git, folder, ref, worktree["base"]):
        return False
    if (await git("worktree", "remove", folder)).code:
        return False
    await git("update-ref", "-d", ref, worktree["base"])
    return True


async def _may_hold_work(git: Git, folder: str, ref: str, base: str) -> bool:
    """Return whether a worktree has changes or commits. A check that fails counts as work."""
    show_everything = ("--untracked-files=all", "--ignored=matching", "--ignore-submodules=none")
    status = await git("status", "--porcelain", *show_everything, cwd=folder)
    file_flags = await git("ls-files", "-v", cwd=folder)
    tips = await git("rev-parse", "HEAD", ref, cwd=folder)
    reflog = await git("reflog", "--format=%H", cwd=folder)
    if any(result.code for result in (status, file_flags, tips, reflog)):
        return True
    if not all(_IGNORED_CACHE.fullmatch(line) for line in status.output.splitlines()):
        return True
    # The status leaves out a file that is marked as unchanged. "H" is the flag of an unmarked file.
    if re.search(r"^[^H]", file_flags.output.rstrip("\n"), re.M):
        return True
    # The reflog also shows a commit that the subagent made and then moved away from.
    return {*tips.output.split(), *reflog.output.split()} != {base}


class _SubfolderWorkspace:
    """A workspace that is one folder of a parent workspace, whose sandbox and machine it shares."""

    def __init__(self, parent: Workspace, folder: str) -> None:
        """`folder` is a path that `parent.resolve` returned."""
        self.root = posixpath.join(parent.root, folder)
        self._parent = parent
        self._folder = folder

    async def resolve(self, path: str) -> str:
        try:
            resolved = await self._parent.resolve(self._parent_path(path))
        except WorkspaceError:  # Its message would point the model at the parent's root.
            resolved = ""
        if not f"{resolved}/".startswith(f"{self._folder}/"):
            raise WorkspaceError(f"{path} leads outside your worktree. Use a path in {self.root}.")
        return posixpath.relpath(resolved, self._folder)

    async def read(self, path: str, *, limit: int) -> bytes:
        # The parent may allow reading some places outside its root, so it decides on those.
        parent_path = self._parent_path(path)
        try:
            is_outside_parent = (await self._parent.resolve(parent_path)).startswith("../")
        except WorkspaceError:
            is_outside_parent = True
        if is_outside_parent:
            return await self._parent.read(parent_path, limit=limit)
        return await self._parent.read(await self._confined_path(path), limit=limit)

    async def write(self, path: str, data: bytes) -> None:
        await self._parent.write(await self._confined_path(path), data)

    @asynccontextmanager
    async def lock_file(self, path: str) -> AsyncIterator[None]:
        lock_file = getattr(self._parent, "lock_file", nullcontext)
        async with lock_file(await self._confined_path(path)):
            yield

    async def remove(self, path: str) -> None:
        # Removing a link leaves its target alone, so check the folder that the link is in.
        folder, name = posixpath.split(path.rstrip("/"))
        if name in ("", ".", "..") or path.startswith("~"):
            await self.resolve(path)
        else:
            await self.resolve(folder or ".")
        await self._parent.remove(self._parent_path(path))

    async def list(self, path: str) -> Sequence[FileInfo]:
        return await self._parent.list(await self._confined_path(path))

    async def run(self, command: Sequence[str], *, cwd: str = ".", **options: Any) -> int:
        return await self._parent.run(command, cwd=posixpath.join(self._folder, cwd), **options)

    async def _confined_path(self, path: str) -> str:
        """Return the parent's form of a path. Raise `WorkspaceError` if it leaves this folder."""
        await self.resolve(path)
        return self._parent_path(path)

    def _parent_path(self, path: str) -> str:
        return path if path.startswith("~") else posixpath.join(self._folder, path)
