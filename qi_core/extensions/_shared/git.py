"""Running git in a workspace, without the programs that a repository's own files name.

A model that may write files but run no command could have put those there.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qi_core import Workspace
from qi_core.errors import WorkspaceError

WORKTREES_FOLDER = ".qi-worktrees"
"""The folder, in a workspace's root, that has the worktrees of subagents."""
WORKTREE_STATE = "qi_core.worktree"
"""The entry type in which a subagent has its worktree, or False if it had to do without."""

_CAREFUL = {
    **dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")),
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_ALLOW_PROTOCOL": "none",
    "LC_ALL": "C",
}


class GitResult(NamedTuple):
    code: int
    output: str
    errors: str

    def checked(self) -> str:
        """Return the output without its last newline, or raise WorkspaceError with git's words."""
        if self.code:
            raise WorkspaceError(f"git failed: {self.errors:.500}")
        return self.output.removesuffix("\n")


class Git:
    def __init__(
        self, workspace: Workspace, env: Mapping[str, str | None], filters: Sequence[str] = ()
    ) -> None:
        self.filters = filters
        """The names of those that are turned off."""
        self._workspace = workspace
        self._env = env

    @classmethod
    async def at(cls, workspace: Workspace, cwd: str = ".") -> "Git":
        """Raises WorkspaceError if git is missing, or cannot read its configuration there."""
        listed = await cls(workspace, _CAREFUL)(
            "config", "-l", "--show-scope", "--name-only", cwd=cwd
        )
        listed.checked()
        filters = re.findall(r"^(?:local|worktree)\t(filter\..*)", listed.output, re.M)
        settings = {**dict.fromkeys([*filters, "core.fsmonitor"], ""), "core.hooksPath": os.devnull}
        env = {**_CAREFUL, "GIT_CONFIG_COUNT": str(len(settings))}
        for number, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        names = {key.removeprefix("filter.").rpartition(".")[0] for key in filters}
        return cls(workspace, env, sorted(names))

    async def __call__(self, *arguments: str, cwd: str = ".") -> GitResult:
        output, errors = bytearray(), bytearray()
        code = await self._workspace.run(
            ["git", *arguments], output=output.extend, errors=errors.extend, env=self._env, cwd=cwd
        )
        return GitResult(code, os.fsdecode(bytes(output)), errors.decode(errors="replace").strip())


class Remote(NamedTuple):
    """A repository's address, without its user or password."""

    host: str
    path: str
    """Such as `group/project`."""
    url: str


async def origin_remote(git: Git) -> Remote | None:
    """Return the remote `origin`, unless there is none or it is a local folder."""
    url = (await git("remote", "get-url", "origin")).output.strip()
    found = re.fullmatch(r"(\w[\w+]*://)(?:.*@)?((\[.*?\]|[^/:]+)(?::\d*)?/([^?#]+)).*", url)
    found = found or re.fullmatch(r"()(?:[^/]*@)?(([^/:]+):(?!//)(.+))", url)  # as scp has it
    if not found:
        return None
    scheme, rest, host, path = found.groups()
    return Remote(host.strip("[]").lower(), path.strip("/").removesuffix(".git"), scheme + rest)
