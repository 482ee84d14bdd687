"""Running git in a workspace, without running any program that the repository configures.

A model that may write files, but may not run commands, could have set up such a hook or filter.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qi_core import Workspace
from qi_core.errors import WorkspaceError

WORKTREES_FOLDER = ".qi-worktrees"
"""The folder in a workspace's root that holds the worktrees of subagents."""
WORKTREE_STATE = "qi_core.worktree"
"""The entry type that records a subagent's worktree. Its data is False if none could be made."""

_SAFE_ENV = {
    **dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")),
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_ALLOW_PROTOCOL": "none",
    "LC_ALL": "C",
}


class GitResult(NamedTuple):
    """The exit code, standard output and standard error of a git command."""

    code: int
    output: str
    errors: str

    def checked(self) -> str:
        """Return the output without its last newline, or raise WorkspaceError if git failed."""
        if self.code:
            raise WorkspaceError(f"git failed: {self.errors:.500}")
        return self.output.removesuffix("\n")


class Git:
    """Runs git commands with hooks, filters and network access turned off. Get one from `at`."""

    def __init__(
        self, workspace: Workspace, env: Mapping[str, str | None], filters: Sequence[str] = ()
    ) -> None:
        self.filters = filters
        """The names of the repository's filters, which are turned off."""
        self._workspace = workspace
        self._env = env

    @property
    def env(self) -> Mapping[str, str | None]:
        """The variables that turn those things off, for a script that runs several git commands."""
        return self._env

    @classmethod
    async def at(cls, workspace: Workspace, cwd: str = ".", *, user_filters: bool = True) -> "Git":
        """Return a `Git` for the repository at `cwd`.

        With `user_filters=False`, the filters in the user's own configuration are off too. One such
        as Git LFS writes under .git, even for `git status`.

        Raises:
            WorkspaceError: Git is missing, or cannot read its configuration there.
        """
        config = await cls(workspace, _SAFE_ENV)(
            "config", "-l", "--show-scope", "--name-only", cwd=cwd
        )
        config.checked()
        scopes = "local|worktree" if user_filters else r"\w+"
        filter_keys = re.findall(rf"^(?:{scopes})\t(filter\..*)", config.output, re.M)
        settings = dict.fromkeys([*filter_keys, "core.fsmonitor"], "")
        settings["core.hooksPath"] = os.devnull
        env = {**_SAFE_ENV, "GIT_CONFIG_COUNT": str(len(settings))}
        for number, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        names = {key.removeprefix("filter.").rpartition(".")[0] for key in filter_keys}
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
    """The repository's path on the host, such as `group/project`."""
    url: str


async def origin_remote(git: Git) -> Remote | None:
    """Return the remote named `origin`, or None if there is none or it is a local folder."""
    url = (await git("remote", "get-url", "origin")).output.strip()
    match = re.fullmatch(r"(\w[\w+]*://)(?:.*@)?((\[.*?\]|[^/:]+)(?::\d*)?/([^?#]+)).*", url)
    # An address may also be in scp's form, user@host:path.
    match = match or re.fullmatch(r"()(?:[^/]*@)?(([^/:]+):(?!//)(.+))", url)
    if not match:
        return None
    scheme, rest, host, path = match.groups()
    return Remote(host.strip("[]").lower(), path.strip("/").removesuffix(".git"), scheme + rest)
