"""The `bash` tool, and the `Shell` options that configure it."""

import asyncio
import inspect
import os
import re
import shlex
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import attrs
from annotated_types import Gt
from pydantic import Field

from qi_core import Context, Session, Tool, ToolError, ToolResult, tool
from qi_core._shared_features.shells import (
    UNATTENDED_ENV,
    command_line,
    default_program,
    is_posix_shell,
    shell_name,
)
from qi_core._util.text_and_json import valid_unicode
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._coding.cautions import destructive_effect
from qi_core.extensions._coding.job_folder import CommandSpec, TooMuchOutput
from qi_core.extensions._coding.jobs import ShellJobs
from qi_core.extensions._coding.output import CommandOutput
from qi_core.extensions._shared import argument_names
from qi_core.extensions._shared.paths import expand_home
from qi_core.extensions._shared.shell_words import parse_pipelines
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_EXIT_NOT_FOUND = 127

_DESCRIPTION = """\
Run a command in a new {name}. timeout is in seconds, by default {seconds:g}.

Nobody answers a prompt. What it leaves running ends when it returns, so run a server or a long \
command with background, which gives a job."""

_LEFT_RUNNING_NOTE = (
    "[Whatever this command left running has been ended. To keep a program running, "
    "start it with background set to true, and with no &.]"
)
_HAS_RUNNING_CHILD = "(for id in $children; do kill -0 $id && exit; done; false)"
# The pause lets a child finish if the command has just killed it.
_LEFT_A_CHILD = (
    f'children="$(jobs -p) $!"; {_HAS_RUNNING_CHILD} && {{ sleep 0.1; {_HAS_RUNNING_CHILD}; }}'
)
_LONE_AMPERSAND = r"(?<![&<>|])&(?![&>])"
_STARTED_IN_SUBSHELL = r"(?:^|[;&\n])[ \t]*\([^()\n]*[^&\n]&[ \t]*\)"

_posix_functions = weakref.WeakSet[Callable[..., object]]()
"""The functions of the `bash` tools that run a POSIX shell."""


@attrs.frozen(kw_only=True)
class Shell:
    """How the `bash` tool of `coding()` runs commands.

    Raises:
        ConfigError: A number is not positive, or `keep_jobs` is set without a `folder`.
    """

    program: str | None = None
    """The shell to run. The default is bash, or else sh. On Windows: Git Bash, or PowerShell."""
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
    runner = _Runner(shell, program, jobs)

    @tool(
        description=description,
        timeout=shell.max_timeout + 60,
        cost="high",
        normalize=argument_names.shell_names(shell.max_timeout),
    )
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
            command=command_line(program, _with_exit_check(program, command)),
            cwd=await _resolve_cwd(ctx, cwd, shell.any_cwd),
            env={**UNATTENDED_ENV, **_session_variables(ctx), **(env or {})},
            stdin=valid_unicode(stdin),
            seconds=timeout,
            output_bytes=ctx.limits.output_bytes,
        )
        if background:
            return await runner.start_job(ctx, command, spec)
        return await runner.run(ctx, command, spec)

    if is_posix_shell(program):
        _posix_functions.add(bash.function)
    return bash


def is_posix_shell_tool(candidate: Tool) -> bool:
    """Return True for the `bash` tool of `coding()` with a POSIX shell, and for no other tool."""
    return inspect.isfunction(candidate.function) and candidate.function in _posix_functions


class _Runner:
    """Runs the commands of one `bash` tool. If the default shell is missing, it uses sh."""

    def __init__(self, shell: Shell, program: str, jobs: ShellJobs) -> None:
        self._shell = shell
        self._program = program
        self._jobs = jobs
        self._may_use_sh = not shell.program and program == "bash"
        self._sessions_without_bash = weakref.WeakSet[Session]()

    async def run(self, ctx: Context, command: str, spec: CommandSpec) -> ToolResult:
        """Run a command in the foreground."""
        if ctx.session in self._sessions_without_bash:
            return await self._run_and_collect(ctx, command, _in_sh(spec))
        # Trying the command first spares a round trip wherever the shell is installed.
        result = await self._run_and_collect(ctx, command, spec)
        if result.exit_code == _EXIT_NOT_FOUND and await self._needs_sh(ctx):
            return await self._run_and_collect(ctx, command, _in_sh(spec))
        return result

    async def start_job(self, ctx: Context, command: str, spec: CommandSpec) -> str:
        """Start a command in the background, and return the result for the model."""
        if await self._needs_sh(ctx):
            spec = _in_sh(spec)
        id, file = await self._jobs.start(ctx, command, spec)
        started = f"Job {id} has started; see job_status."
        if await _can_read(ctx, spec, file):
            return f"{started} A command can read its output in {file}"
        return started

    async def _needs_sh(self, ctx: Context) -> bool:
        """Return whether sh must stand in for bash. Raise ToolError if there is no shell to run."""
        if ctx.session in self._sessions_without_bash:
            return True
        if await _is_installed(ctx, self._program):
            return False
        if not (self._may_use_sh and await _is_installed(ctx, "sh")):
            raise ToolError(
                f"The workspace has no {self._program}, so no command can run. The user must "
                "install it, or name another shell with the setting shellPath or Shell(program=)."
            )
        self._sessions_without_bash.add(ctx.session)
        return True

    async def _run_and_collect(self, ctx: Context, command: str, spec: CommandSpec) -> ToolResult:
        """Run a command and return its result. Output that was spilled is recorded as a job."""
        started = time.time()
        output = CommandOutput(ctx, self._shell.buffer_chars, self._jobs.new_folder)
        try:
            result = await _run(ctx, spec, output)
        finally:
            output.close()
        spill_note = ""
        if folder := output.spill_folder:
            folder.record_exit(result.exit_code)
            id = await self._jobs.record(ctx, folder, command, started, foreground=True)
            spill_note = f". All of it is job {id}, for job_tail"
            if await _can_read(ctx, spec, folder.output):
                spill_note += f"; for a command, {folder.output}"
        text = output.text(spill_note)
        if result.exit_code is None:  # The command was stopped, so it left nothing by itself.
            text = text.replace(f"\n{_LEFT_RUNNING_NOTE}\n", "")
        return attrs.evolve(result, text=result.text + text)


def _in_sh(spec: CommandSpec) -> CommandSpec:
    return spec._replace(command=command_line("sh", spec.command[-1]))


async def _is_installed(ctx: Context, program: str) -> bool:
    """Return True if a shell is installed in the workspace, which may be another machine."""
    code = await ctx.workspace.run(command_line(program, "cd ."), output=lambda _: None)
    return code != _EXIT_NOT_FOUND


async def _can_read(ctx: Context, spec: CommandSpec, file: Path) -> bool:
    """Return True if the workspace's commands can read a file of this machine."""
    if type(ctx.workspace) is LocalWorkspace:
        return True
    # The file's folder has a random name, so no other machine has a file at that path.
    probe = command_line(spec.command[0], f"head -c 1 {shlex.quote(str(file))}")
    with suppress(WorkspaceError):
        return await ctx.workspace.run(probe, output=lambda _: None) == 0
    return False


def _with_exit_check(program: str, command: str) -> str:
    """Return a script that runs a command, and prints a note if that leaves a process running.

    The shell itself does the check, because a workspace does not report what it has ended. A
    command that cannot start a process in the background is returned as it is.
    """
    starts_daemon = "setsid" in command  # A daemon is not ended.
    if starts_daemon or not (is_posix_shell(program) and re.search(_LONE_AMPERSAND, command)):
        return command
    with suppress(ValueError):
        parse_pipelines(command)  # This accepts an & only where it is quoted.
        return command
    # A shell cannot see the children of its subshell, and so cannot wait for them either.
    check = "true" if re.search(_STARTED_IN_SUBSHELL, command) else _LEFT_A_CHILD
    # After `exec 2>log`, the note would end up in the user's file.
    on_exit = (
        f"{{ set +eux; {check}; }} 2>/dev/null && [ ! -f /dev/fd/2 ] && "
        f'printf "\\n%s\\n" "{_LEFT_RUNNING_NOTE}" >&2'
    )
    # With eval, a syntax error does not quote the trap. But bash would then misnumber later lines.
    script = command if "\n" in command else f"eval {shlex.quote(' ' + command)}"
    return f"trap {shlex.quote(on_exit)} EXIT; {script}"


async def _resolve_cwd(ctx: Context, cwd: str, anywhere: bool) -> str:
    if cwd == "." or anywhere:
        return await expand_home(ctx.workspace, cwd)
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
