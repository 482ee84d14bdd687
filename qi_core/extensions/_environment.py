"""The plugin that tells the model the date, the platform, the project's files and git's state."""

import asyncio
import datetime
import json
import platform
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from qi_core import Context, Workspace, hookimpl
from qi_core._util import MB
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.git import WORKTREES_FOLDER, Git
from qi_core.extensions._shared.paths import compile_globs
from qi_core.extensions._shared.text import text_lines
from qi_core.workspaces import LocalWorkspace

_PROJECT_ENTRY = "qi_core.project"
_SECONDS = 3

_STATUS_ARGUMENTS = ("status", "--porcelain", "--branch", "--no-renames", "--ignore-submodules=all")

_MAX_NAMES = 50
_MAX_LISTING_CHARS = 1200
_MAX_CHECKED_NAMES = 300
_JUNK = {
    *(".git", ".hg", ".svn", ".DS_Store", "node_modules", ".venv", "__pycache__"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", WORKTREES_FOLDER),
}
"""The names that are left out of the listing even if the project does not ignore them."""


class _Environment:
    """The plugin that `environment` returns."""

    __name__ = "environment"

    @hookimpl
    async def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        if prompt is None:
            return None
        workspace = ctx.workspace
        project = ctx.session.state(_PROJECT_ENTRY)
        if project and project["root"] == workspace.root:
            git = await _in_time(partial(_git_state, workspace))
        else:
            async with asyncio.TaskGroup() as tasks:
                system = tasks.create_task(_in_time(partial(_platform, workspace)))
                files = tasks.create_task(_in_time(partial(_listing, ctx)))
                git = await _in_time(partial(_git_state, workspace))
            # The text is stored so that it stays the same, and so is not told again.
            text = "\n".join(filter(None, [system.result(), files.result()]))
            project = {"root": workspace.root, "text": text}
            if text:
                await ctx.append(_PROJECT_ENTRY, project)
        return {"date": datetime.date.today().isoformat(), "project": project["text"], "git": git}


async def _in_time(describe: Callable[[], Awaitable[str]]) -> str:
    """Return a description of the workspace, or "" if it fails or takes too long."""
    with suppress(TimeoutError, WorkspaceError):
        async with asyncio.timeout(_SECONDS):
            return await describe()
    return ""


async def _platform(workspace: Workspace) -> str:
    """Describe the machine on which the workspace's commands run."""
    if type(workspace) is LocalWorkspace:
        name = f"{platform.system()} {platform.machine()}"
    else:
        output = bytearray()
        if await workspace.run(["uname", "-sm"], output=output.extend, errors=lambda _: None):
            return ""
        name = " ".join(re.findall(r"[\w.-]+", output.decode(errors="replace")))
    return f"Platform: {name.replace('Darwin', 'macOS'):.60}"


async def _listing(ctx: Context) -> str:
    """Name the first folders and files in the workspace's root that are not ignored."""
    items = [item for item in await ctx.workspace.list(".") if item.name not in _JUNK]
    items.sort(key=lambda item: (item.name.startswith("."), item.kind != "folder"))
    checked = items[:_MAX_CHECKED_NAMES]
    names = [f"{item.name}/" if item.kind == "folder" else item.name for item in checked]
    ignored = await _ignored(ctx.workspace, names)
    if len(ignored) == len(names):  # The workspace itself lies in an ignored folder.
        ignored = set()
    shown: list[str] = []
    room = _MAX_LISTING_CHARS
    for name in [_as_text(ctx.mask(name)) for name in names if name not in ignored][:_MAX_NAMES]:
        if (room := room - len(name)) < 0:
            break
        shown.append(name)
    if left_out := len(items) - len(ignored) - len(shown):
        shown.append(f"and {left_out:,} more")
    return f"At the start, the working directory held: {', '.join(shown) or 'nothing'}"


async def _ignored(workspace: Workspace, names: Sequence[str]) -> set[str]:
    """Return the names that git ignores, or outside a repository those that .gitignore lists."""
    with suppress(WorkspaceError):
        git = await Git.at(workspace)
        # With the "./", a name that starts with a colon is not taken for a pathspec's magic.
        paths = {f"./{name.removesuffix('/')}": name for name in names}
        result = await git.inspect("check-ignore", "-z", "--stdin", input="\0".join(paths))
        if result.code in (0, 1):  # It exits with 1 if nothing is ignored.
            return {paths[path] for path in result.output.split("\0") if path in paths}
    with suppress(WorkspaceError):
        lines = text_lines(await workspace.read(".gitignore", limit=MB))
        return await asyncio.to_thread(lambda: {*filter(compile_globs(lines).match_file, names)})
    return set()


def _as_text(name: str) -> str:
    """Quote a file's name if it could pass for several names, a sentence or a tag."""
    if re.fullmatch(r"[\w.@+/-]+", name):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable()).replace("<", r"\u003c")


async def _git_state(workspace: Workspace) -> str:
    """Return the branch and the number of changed files, or "" outside a repository."""
    git = await Git.at(workspace)
    status = await git.inspect(*_STATUS_ARGUMENTS)
    if status.code:
        return ""
    lines = status.output.split("\n")
    header = next((line for line in lines if line.startswith("## ")), "## ?")
    branch = header.removeprefix("## ").partition("...")[0].removeprefix("No commits yet on ")
    changed = sum(1 for line in lines if re.match(r"[ MTADU?]{2} ", line))
    noun = "file" if changed == 1 else "files"
    state = f"{changed:,} changed {noun}" if changed else "clean"
    return f"When the user last wrote: branch {branch:.200}, {state}."


def environment() -> object:
    """Return the plugin that tells the model where and when it works.

    The first prompt comes with the workspace's platform, and up to 50 of the names in its root that
    are not ignored. Each prompt comes with the date, and with git's branch and number of changed
    files, if those have changed. Whatever takes more than 3 seconds to find out is left out.
    """
    return _Environment()
