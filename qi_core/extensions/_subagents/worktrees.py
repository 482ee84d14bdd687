"""A git worktree for a subagent, which is removed only if that is sure to lose nothing."""

import asyncio
import os
import posixpath
import re
from contextlib import suppress
from typing import Literal, TypedDict, cast

from qi_core import Context, Session, Stop, Workspace
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.git import WORKTREE_STATE, WORKTREES_FOLDER, Git
from qi_core.extensions._subagents.subfolder import Subfolder

_NAME = re.compile(r"[0-9a-f]{8}")
_CACHES = re.compile(r"!! (.*/)?(__pycache__|\.pytest_cache|\.mypy_cache|\.ruff_cache)/.*")
_SHARED = "There is no worktree, since git finds no repository with a commit from here."


class Worktree(TypedDict):
    name: str
    path: str
    branch: str
    base: str
    """The commit that it was made from."""
    session: str
    """A fork has a copy of the subagent, which must not act in the original's."""
    status: Literal["creating", "in_use", "kept", "removed"]


def standing_worktree(session: Session) -> Worktree | None:
    """Return a subagent's worktree, if it has one at present."""
    tree = _recorded(session)
    return tree if tree and tree["status"] in ("in_use", "kept") else None


def _recorded(session: Session) -> Worktree | None:
    found = session.state(WORKTREE_STATE)
    # The name becomes a path, and the session may have been imported.
    is_sound = isinstance(found, dict) and _NAME.fullmatch(str(found.get("name")))
    return cast(Worktree, found) if is_sound else None


class Worktrees:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        """git can trip over a worktree that is half made or half removed."""

    async def enter(self, workspace: Workspace, ctx: Context) -> Workspace | Stop:
        """Return the subagent's own, as it left it or anew; or, with a warning, the one given."""
        git, tree = await Git.at(workspace), _recorded(ctx.session)
        is_own = tree and tree["session"] == ctx.session.id
        is_there = tree and is_own and await _is_there(git, workspace, tree)
        if tree and tree["status"] == "in_use" and not is_there:
            await ctx.append(WORKTREE_STATE, None)
            why = "is gone or broken" if is_own else "is that of the session that this is a copy of"
            return Stop(f"It cannot go on: its worktree {tree['path']} ({tree['branch']}) {why}.")
        if not (place := await _place(git)):
            if ctx.session.state(WORKTREE_STATE) is not False:
                ctx.notify(f"{_SHARED} The subagent works in {workspace.root}.")
                await ctx.append(WORKTREE_STATE, False)
            return workspace
        prefix, head = place
        if not (tree and is_there and tree["status"] in ("in_use", "kept")):
            # Under the same name, the paths in its history still hold.
            name = tree["name"] if tree and is_own and tree["status"] == "removed" else None
            async with self._lock:
                tree = await _create(git, ctx, workspace, name or os.urandom(4).hex(), head)
        if tree["status"] != "in_use":
            await ctx.append(WORKTREE_STATE, {**tree, "status": "in_use"})
        folder = posixpath.normpath(f"{_folder(tree)}/{prefix}")
        if prefix:  # which git has not made, if it tracks nothing there
            await workspace.run(["mkdir", "-p", folder], output=lambda _: None)
        return cast(Workspace, Subfolder(workspace, await workspace.resolve(folder)))

    async def leave(self, ctx: Context) -> str | None:
        """Remove it if it is untouched. Otherwise, return what the parent must know."""
        if ctx.session.state(WORKTREE_STATE) is False:
            return f"{_SHARED} Any changes are in the shared folder."
        if not (tree := standing_worktree(ctx.session)):
            return None
        removed = False
        if tree["session"] == ctx.session.id:
            with suppress(WorkspaceError):
                async with self._lock:
                    removed = await _remove_if_untouched(ctx.workspace, tree)
        await ctx.append(WORKTREE_STATE, {**tree, "status": "removed" if removed else "kept"})
        kept = f"Its work is in the worktree {tree['path']}, on the branch {tree['branch']}."
        return None if removed else f"{kept} It is not merged, and may not be committed."


async def _place(git: Git) -> tuple[str, str] | None:
    """Return the workspace's path in its repository, and the commit. None if either is lacking."""
    found = await git("rev-parse", "--show-prefix")
    if found.code and "not a git repository (or any" in found.errors:
        return None
    prefix, head = found.checked(), await git("rev-parse", "--verify", "-q", "HEAD^{commit}")
    return None if head.code == 1 else (prefix, head.checked())


def _folder(tree: Worktree) -> str:
    return f"{WORKTREES_FOLDER}/{tree['name']}"


def _branch(name: str) -> str:
    return f"qi-agent-{name}"


async def _create(git: Git, ctx: Context, workspace: Workspace, name: str, base: str) -> Worktree:
    for it in git.filters:  # the subagent's own git would run it, on files that never passed it
        if (await git("ls-files", "--", f":(top,attr:filter={it})")).checked():
            raise WorkspaceError(
                f"A worktree's checkout would run the filter {it}, which this repository's own "
                "configuration names. Move that to your global one, or use no worktree."
            )
    path, branch = posixpath.join(workspace.root, WORKTREES_FOLDER, name), _branch(name)
    tree = Worktree(
        name=name, path=path, branch=branch, base=base, session=ctx.session.id, status="creating"
    )
    await ctx.append(WORKTREE_STATE, tree)
    await workspace.write(f"{WORKTREES_FOLDER}/.gitignore", b"/*\n")
    (await git("worktree", "add", "--quiet", "-b", branch, _folder(tree), base)).checked()
    return tree


async def _is_there(git: Git, workspace: Workspace, tree: Worktree) -> bool:
    """In a folder that has lost its `.git`, git would answer for the repository around it."""
    try:
        await workspace.list(_folder(tree))
        found = await git("rev-parse", "--show-prefix", cwd=_folder(tree))
    except WorkspaceError:
        return False
    return (found.code, found.output) == (0, "\n")


async def _remove_if_untouched(workspace: Workspace, tree: Worktree) -> bool:
    """Whatever cannot be checked counts as work."""
    folder, ref = _folder(tree), f"refs/heads/{_branch(tree['name'])}"
    if not await _is_there(git := await Git.at(workspace, folder), workspace, tree):
        return False
    untracked = ("--untracked-files=all", "--ignored=matching", "--ignore-submodules=none")
    status, marks, tips, visited = checks = [
        await git(*arguments, cwd=folder)
        for arguments in (
            ("status", "--porcelain", *untracked),
            ("ls-files", "-v"),  # a file that is marked as unchanged is not in the status
            ("rev-parse", "HEAD", ref),
            ("reflog", "--format=%H"),  # a commit that it made and then left
        )
    ]
    if (
        any(it.code for it in checks)
        or not all(map(_CACHES.fullmatch, status.output.splitlines()))
        or re.search(r"^[^H]", marks.output.rstrip("\n"), re.M)
        or {*tips.output.split(), *visited.output.split()} != {tree["base"]}
        or (await git("worktree", "remove", folder)).code
    ):
        return False
    await git("update-ref", "-d", ref, tree["base"])
    return True
