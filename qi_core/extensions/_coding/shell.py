"""The `bash` tool, and the `Shell` options that configure it."""

import asyncio
import os
import time
from typing import Annotated

import attrs
from annotated_types import Gt
from pydantic import Field

from qi_core import Context, Tool, ToolError, ToolResult, tool
from qi_core._shared_features.shells import (
    UNATTENDED_ENV,
    command_line,
    default_program,
    shell_name,
)
from qi_core._util.text_and_json import valid_unicode
from qi_core.errors import ConfigError
from qi_core.extensions._coding.cautions import destructive_effect
from qi_core.extensions._coding.job_folder import CommandSpec, TooMuchOutput
from qi_core.extensions._coding.jobs import ShellJobs
from qi_core.extensions._coding.output import CommandOutput
from qi_core.masking import Masker

_EXIT_NOT_FOUND = 127

_DESCRIPTION = """\
Run a command in a new {name}. timeout is in seconds, by default {seconds:g}.

Nobody answers a prompt. What it leaves running ends when it returns, so run a server or a long \
command with background, which gives a job."""


@attrs.frozen(kw_only=True)
class Shell:
    """How the `bash` tool of `coding()` runs commands.

    Raises:
        ConfigError: A number is not positive, or `keep_jobs` is set without a `folder`.
    """

    program: str | None = None
    """The shell to run. The default is bash. On Windows it is Git Bash, or else PowerShell."""
    timeout: float = 120
    """The time limit in seconds for a foreground command, unless the model sets another."""
    max_timeout: float = 1800
    """The longest foreground time limit that the model may set. A longer one is cut to this."""
    buffer_chars: int = 4_194_304
    """Output longer than this, or than `Limits.result_chars`, is spilled to a file."""
    any_cwd: bool = False
    """Whether a command's `cwd` may lie outside the workspace."""
    folder: str | os.PathLike[str] | None = None
    """The folder that keeps the output of jobs, for a week.

    The default is a temporary folder, which is removed when the runtime closes.
    """
    keep_jobs: bool = False
    """Whether jobs in a `LocalWorkspace` keep running after the runtime closes. Needs `folder`."""
    masker: Masker | None = None
    """Masks the output of jobs under `keep_jobs`, which the runtime's plugins cannot reach."""

    def __attrs_post_init__(self) -> None:
        if min(self.timeout, self.max_timeout, self.buffer_chars) <= 0:
            raise ConfigError("A Shell's timeout, max_timeout and buffer_chars must be positive.")
        if self.keep_jobs and self.folder is None:
            raise ConfigError("keep_jobs=True needs a folder= in which to find the jobs again.")


def shell_tool(shell: Shell, jobs: ShellJobs) -> Tool:
    """Return the `bash` tool."""
    program = shell.program or default_program()
    default_timeout = min(shell.timeout, shell.max_timeout)
    description = _DESCRIPTION.format(name=shell_name(program), seconds=default_timeout)
    # `typing` caches 1800 and 1800.0 as the same value. Without this conversion, the schema would
    # depend on which of the two the process had used first.
    limit = int(shell.max_timeout) if shell.max_timeout % 1 == 0 else shell.max_timeout

    @tool(description=description, timeout=shell.max_timeout + 60, cost="high")
    async def bash(
        ctx: Context,
        command: str,
        timeout: Annotated[float, Gt(0), Field(json_schema_extra={"maximum": limit})] | None = None,
        background: bool = False,
        cwd: str = ".",
        stdin: str = "",
        env: dict[str, str] | None = None,
    ) -> ToolResult | str:
        if effect := await asyncio.to_thread(destructive_effect, command):
            return ToolResult(f"Refused: this command {effect}. Nothing was run.", error="denied")
        if any(not key or "=" in key for key in env or ()):
            raise ToolError("A name in env cannot be empty, or have an = in it.")
        if not background:
            timeout = min(timeout, limit) if timeout else default_timeout
        spec = CommandSpec(
            command=command_line(program, command),
            cwd=await _resolve_cwd(ctx, cwd, shell.any_cwd),
            env={**UNATTENDED_ENV, **_session_variables(ctx), **(env or {})},
            stdin=valid_unicode(stdin),
            seconds=timeout,
            output_bytes=ctx.limits.output_bytes,
        )
        if background:
            id, file = await jobs.start(ctx, command, spec)
            return f"Job {id} has started; see job_status. For a command, its output is {file}"
        output = CommandOutput(ctx, shell.buffer_chars, jobs.new_folder)
        result = await _run_in_foreground(ctx, spec, output, jobs)
        if result.exit_code == _EXIT_NOT_FOUND and await _is_missing(ctx, program):
            raise ToolError(
                f"The workspace has no {program}, so no command can run. The user must install "
                "it, or name another shell with the setting shellPath or Shell(program=)."
            )
        return result

    return bash


async def _is_missing(ctx: Context, program: str) -> bool:
    """Return True if the shell is not installed in the workspace, which may be another machine."""
    code = await ctx.workspace.run(command_line(program, "exit 0"), output=lambda _: None)
    return code == _EXIT_NOT_FOUND


async def _resolve_cwd(ctx: Context, cwd: str, anywhere: bool) -> str:
    if cwd == "." or anywhere:
        return os.path.expanduser(cwd)
    await ctx.workspace.list(cwd)  # This raises unless `cwd` is a folder of the workspace.
    return await ctx.workspace.resolve(cwd)


def _session_variables(ctx: Context) -> dict[str, str | None]:
    file = ctx.session.file
    return {
        "QI_SESSION_ID": ctx.session.id,
        "QI_SESSION_FILE": str(file) if file else None,
        "QI_PROVIDER": ctx.model.provider,
        "QI_MODEL": ctx.model.name,
        "QI_REASONING_LEVEL": ctx.thinking,
    }


async def _run_in_foreground(
    ctx: Context, spec: CommandSpec, output: CommandOutput, jobs: ShellJobs
) -> ToolResult:
    """Run a command and return its result. Output that was spilled is recorded as a job."""
    started = time.time()
    try:
        result = await _run(ctx, spec, output)
    finally:
        output.close()
    spill_note = ""
    if folder := output.spill_folder:
        folder.record_exit(result.exit_code)
        id = await jobs.record(ctx, folder, spec.command[-1], started)
        spill_note = f". All of it is job {id}, for job_tail; for a command, {folder.output}"
    return attrs.evolve(result, text=result.text + output.text(spill_note))


async def _run(ctx: Context, spec: CommandSpec, output: CommandOutput) -> ToolResult:
    """Run a command, and return a result that says how it ended. The caller adds the output."""
    try:
        async with asyncio.timeout(spec.seconds):
            code = await ctx.workspace.run(
                spec.command,
                output=output.add,
                cwd=spec.cwd,
                env=spec.env,
                input=spec.stdin.encode(),
            )
    except TimeoutError:
        return ToolResult(f"Timed out after {spec.seconds:g} s.\n", error="timeout")
    except TooMuchOutput:
        note = f"Stopped at the limit of {spec.output_bytes:,} bytes of output.\n"
        return ToolResult(note, error="tool_error")
    if code:
        return ToolResult(f"exit={code}\n", error="tool_error", exit_code=code)
    return ToolResult("", exit_code=0)
