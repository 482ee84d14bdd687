"""The plugin that tells the model the date and the state of the git repository."""

import asyncio
import datetime
import re

from qi_core import Context, Workspace, hookimpl
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.git import Git

_GIT_SECONDS = 3

_STATUS = ("status", "--porcelain", "--branch", "--no-renames", "--ignore-submodules=all")


class _Environment:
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
    """Return the branch and the number of changed files, or nothing outside a repository."""
    git = await Git.at(workspace)
    if (status := await git(*_STATUS)).code:
        return ""
    lines = status.output.split("\n")
    heads = [line[3:].partition("...")[0] for line in lines if line.startswith("## ")] or ["?"]
    changed = sum(bool(re.match(r"[ MTADU?]{2} ", line)) for line in lines)
    state = f"{changed:,} changed file{'s' * (changed > 1)}" if changed else "clean"
    branch = heads[0].removeprefix("No commits yet on ")
    return f"When the user last wrote: branch {branch:.200}, {state}."


def environment() -> object:
    """Return the plugin that tells the model the date and git's state, with each prompt.

    That state is the workspace's branch and its number of changed files. It is left out if there
    is no repository, or if git takes over 3 s.
    """
    return _Environment()
