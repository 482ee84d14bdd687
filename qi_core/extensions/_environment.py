"""The plugin that tells the model the date and the state of the git repository."""

import asyncio
import datetime
import re
from collections.abc import Callable, Mapping

from qi_core import Context, Workspace, hookimpl
from qi_core.errors import WorkspaceError

_GIT_SECONDS = 3

_STATUS = ("status", "--porcelain", "--branch", "--no-renames", "--ignore-submodules=all")
_CAREFUL = {"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none", "LC_ALL": "C"}


class _Environment:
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
    # `git status` would run the programs that a repository's own configuration names.
    config = bytearray()
    if await _git(workspace, config.extend, {}, "config", "--list", "--show-scope", "--name-only"):
        return ""
    names = config.decode(errors="surrogateescape")
    filters = re.findall(r"^(?:local|worktree)\t(filter\..*)", names, re.M)
    env = {"GIT_CONFIG_COUNT": str(len(filters) + 1)}
    for number, key in enumerate([*filters, "core.fsmonitor"]):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": ""}
    status = bytearray()
    if await _git(workspace, status.extend, env, *_STATUS):
        return ""
    lines = status.decode(errors="replace").split("\n")
    heads = [line[3:].partition("...")[0] for line in lines if line.startswith("## ")] or ["?"]
    changed = sum(bool(re.match(r"[ MTADU?]{2} ", line)) for line in lines)
    state = f"{changed:,} changed file{'s' * (changed > 1)}" if changed else "clean"
    branch = heads[0].removeprefix("No commits yet on ")
    return f"When the user last wrote: branch {branch:.200}, {state}."


async def _git(
    workspace: Workspace, output: Callable[[bytes], None], env: Mapping[str, str], *arguments: str
) -> int:
    return await workspace.run(["git", *arguments], output=output, env={**_CAREFUL, **env})


def environment() -> object:
    """Return the plugin that gives the date and git's state as changing facts, with each prompt."""
    return _Environment()
