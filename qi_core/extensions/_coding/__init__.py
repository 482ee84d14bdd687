"""The plugin that makes a model a coding agent: a system prompt, file tools and a shell."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager

from qi_core import Context, Tool, hookimpl
from qi_core.commands import Command
from qi_core.errors import ConfigError
from qi_core.extensions._coding.clarify import clarify
from qi_core.extensions._coding.files import edit, ls, read, write
from qi_core.extensions._coding.jobs import Jobs, has_jobs, job_tools, standing
from qi_core.extensions._coding.prompt import default_parts
from qi_core.extensions._coding.search import find, grep
from qi_core.extensions._coding.shell import Shell, shell_tool
from qi_core.extensions._shared.background import SharedLifespan
from qi_core.extensions._shared.options import check_names
from qi_core.masking import Masker

__all__ = ["TOOL_NAMES", "Shell", "coding"]

TOOL_NAMES = (
    *("read", "ls", "find", "grep", "write", "edit", "bash", "clarify"),
    *("job_status", "job_tail", "job_kill", "job_list"),
)

_TOLD_JOBS = 10


class _Coding:
    __name__ = "coding"

    def __init__(self, prompt: str | None, tools: Sequence[Tool], jobs: Jobs) -> None:
        self._prompt = prompt
        self._tools = tools
        self._jobs = jobs
        self._sharing = SharedLifespan(end=jobs.close, forget=jobs.forget)

    @hookimpl
    def qi_tools(self) -> Sequence[Tool]:
        return self._tools

    @hookimpl
    def qi_instructions(self, tools: Sequence[Tool], ctx: Context) -> dict[str, str] | None:
        if self._prompt == "":
            return None
        parts = default_parts(tools) if self._prompt is None else {"rules": self._prompt}
        return {**parts, "workspace": f"Working directory: {ctx.workspace.root}"}

    @hookimpl
    def qi_lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._sharing.lifespan()

    @hookimpl
    def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        if prompt is None or not has_jobs(ctx.session):
            return None
        jobs = self._jobs.list(ctx.session)
        lines = (f"{it['id']} {standing(it)}. $ {it['command']:.80}" for it in jobs[-_TOLD_JOBS:])
        return {"jobs": "\n".join(["When the user last wrote:", *lines])}

    @hookimpl
    async def qi_subagent_stop(self, report: str, ctx: Context) -> str | None:
        """Nobody would be left to read or to end its jobs, and its worktree may go."""
        left = [it["id"] for it in self._jobs.list(ctx.session) if it["status"] == "running"]
        ended = [await self._jobs.kill(ctx.session, id) for id in left]
        return "\n".join([report, "", "Its jobs end with it:", *ended]) if ended else None

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List the session's background jobs, or end one: kill ID"
        return [Command(name="jobs", description=description, function=self._jobs.command)]


def coding(
    *, prompt: str | None = None, tools: Iterable[str] | None = None, shell: Shell | None = None
) -> object:
    """Return the plugin that makes a model a coding agent: a system prompt, tools and `/jobs`.

    The tools are `read`, `ls`, `find`, `grep`, `write`, `edit`, `bash` and `clarify`, and with
    `bash` four `job_*` tools. None asks for approval; for that, add `permissions()`.

    Args:
        prompt: Replaces the system prompt, which the working directory follows. "" leaves out both.
        tools: The names of those of the eight to keep. Any other name raises `ConfigError`.
        shell: How `bash` runs commands.
    """
    if not isinstance(shell := shell or Shell(), Shell):
        raise ConfigError('shell= takes a Shell, such as Shell(program="zsh").')
    jobs = Jobs(shell.folder, shell.keep_jobs, shell.masker or Masker())
    every = [read, ls, find, grep, write, edit, shell_tool(shell, jobs), clarify]
    known = [it.name for it in every]
    names = known if tools is None else check_names("tools", tools)
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"{unknown[0]!r} is not a coding tool. Choose from {', '.join(known)}.")
    kept = [it for it in every if it.name in names] + (job_tools(jobs) if "bash" in names else [])
    return _Coding(prompt, kept, jobs)
