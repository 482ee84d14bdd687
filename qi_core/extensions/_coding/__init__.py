"""The plugin that makes a model a coding agent: a system prompt, file tools and a shell."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated

from qi_core import Ask, Context, Tool, hookimpl, tool
from qi_core._util.schemas import not_empty
from qi_core.commands import Command
from qi_core.errors import ConfigError
from qi_core.extensions._coding.editing import edit, write
from qi_core.extensions._coding.jobs import ShellJobs, job_tools
from qi_core.extensions._coding.patching import apply_patch, is_trained_on_patches
from qi_core.extensions._coding.prompt import default_parts
from qi_core.extensions._coding.reading import ls, read
from qi_core.extensions._coding.search import find, grep
from qi_core.extensions._coding.shell import Shell, shell_tool
from qi_core.extensions._shared.background import SharedLifespan
from qi_core.extensions._shared.options import check_names
from qi_core.masking import Masker

__all__ = ["TOOL_NAMES", "Shell", "coding"]

TOOL_NAMES = (
    *("read", "ls", "find", "grep", "write", "edit", "apply_patch", "bash", "clarify"),
    *("job_status", "job_tail", "job_kill", "job_list"),
)


@tool(
    read_only=True,
    concurrent=False,
    approval=lambda arguments: Ask(question=arguments["question"]),
)
async def clarify(ctx: Context, question: Annotated[str, not_empty()]) -> str | None:
    """Ask the user one question, only if you cannot go on without the answer."""
    return ctx.answer


class _Coding:
    """The plugin that `coding` returns."""

    __name__ = "coding"

    def __init__(
        self, prompt: str | None, tools: Sequence[Tool], jobs: ShellJobs, always_patches: bool
    ) -> None:
        self._always_patches = always_patches
        self._prompt = prompt
        self._tools = tools
        self._jobs = jobs
        self._lifespan = SharedLifespan(end=jobs.close, forget=jobs.forget)

    @hookimpl
    def qi_tools(self) -> Sequence[Tool]:
        return self._tools

    @hookimpl(tryfirst=True)
    def qi_offer_tools(self, tools: Sequence[Tool], ctx: Context) -> list[Tool] | None:
        """Keep `apply_patch` from a model that does not know its format, and that has `edit`."""
        if self._always_patches or is_trained_on_patches(ctx.model.name):
            return None
        if not any(candidate.name == edit.name for candidate in tools):
            return None
        return [candidate for candidate in tools if candidate.function is not apply_patch.function]

    @hookimpl
    def qi_instructions(self, tools: Sequence[Tool], ctx: Context) -> dict[str, str] | None:
        if self._prompt == "":
            return None
        parts = default_parts(tools) if self._prompt is None else {"rules": self._prompt}
        return {**parts, "workspace": f"Working directory: {ctx.workspace.root}"}

    @hookimpl
    def qi_lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._lifespan.lifespan()

    @hookimpl
    async def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        report = await self._jobs.report(ctx, has_prompt=prompt is not None)
        return None if report is None else {"jobs": report}

    @hookimpl
    async def qi_subagent_stop(self, report: str, ctx: Context) -> str | None:
        """End a subagent's jobs. Nobody else could read or end them, and its worktree may go."""
        running = [job for job in self._jobs.list(ctx.session) if job["status"] == "running"]
        ended = [await self._jobs.kill(ctx.session, job["id"]) for job in running]
        return "\n".join([report, "", "Its jobs end with it:", *ended]) if ended else None

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List the session's background jobs, or end one: kill ID"
        return [Command(name="jobs", description=description, function=self._jobs.slash_command)]


def coding(
    *, prompt: str | None = None, tools: Iterable[str] | None = None, shell: Shell | None = None
) -> object:
    """Return the plugin that makes a model a coding agent: a system prompt, tools and `/jobs`.

    The tools are `read`, `ls`, `find`, `grep`, `write`, `edit`, `apply_patch`, `bash` and
    `clarify`. Four `job_*` tools come with `bash`. None of them asks for approval; add
    `permissions()` for that. `apply_patch` is for OpenAI's models, unless `tools` names it.

    Args:
        prompt: Replaces the system prompt. The working directory is added after it. An empty
            string leaves out both.
        tools: Which of the nine tools to keep, by name. Any other name raises `ConfigError`.
        shell: How `bash` runs commands.
    """
    shell = shell or Shell()
    if not isinstance(shell, Shell):
        raise ConfigError('shell= takes a Shell, such as Shell(program="zsh").')
    jobs = ShellJobs(shell.folder, shell.keep_jobs, shell.masker or Masker())
    all_tools = [read, ls, find, grep, write, edit, apply_patch, shell_tool(shell, jobs), clarify]
    available = {coding_tool.name: coding_tool for coding_tool in all_tools}
    names = list(available) if tools is None else check_names("tools", tools)
    for name in names:
        if name not in available:
            raise ConfigError(f"{name!r} is not a coding tool. Choose from {', '.join(available)}.")
    chosen = [available[name] for name in available if name in names]
    if "bash" in names:
        chosen += job_tools(jobs)
    return _Coding(prompt, chosen, jobs, tools is not None and apply_patch.name in names)
