"""The plugin that tells the model the date and the state of the git repository."""

import asyncio
import datetime
import re

from qi_core import Context, Workspace, hookimpl
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.git import Git

_GIT_SECONDS = 3

_STATUS_ARGUMENTS = ("status", "--porcelain", "--branch", "--no-renames", "--ignore-submodules=all")


class _Environment:
    """The plugin that `environment` returns."""

    __name__ = "environment"

    @hookimpl
    async def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        if prompt is None:
            return None
        try:
            async with asyncio.timeout(_GIT_SECONDS):
                git = await _git_state(ctx.workspace)
        except (TimeoutError, WorkspaceError):
            git = ""
        return {"date": datetime.date.today().isoformat(), "git": git}


async def _git_state(workspace: Workspace) -> str:
    """Return the branch and the number of changed files, or "" outside a repository."""
    git = await Git.at(workspace)
    status = await git(*_STATUS_ARGUMENTS)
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
    """Return the plugin that tells the model the date and git's state with each prompt.

    Git's state is the workspace's branch and its number of changed files. That state is left out if
    there is no repository, or if git takes more than 3 seconds.
    """
    return _Environment()
