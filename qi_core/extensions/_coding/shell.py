"""Running a shell command."""

import asyncio
import os
import shutil
import sys
import time
from pathlib import Path, PureWindowsPath
from typing import Annotated

import attrs
from annotated_types import Gt
from pydantic import Field

from qi_core import Context, Tool, ToolError, ToolResult, tool
from qi_core._util.json import clean
from qi_core.errors import ConfigError
from qi_core.extensions._coding.cautions import catastrophe
from qi_core.extensions._coding.job_folder import Flood, Order
from qi_core.extensions._coding.jobs import Jobs
from qi_core.extensions._coding.output import Output
from qi_core.masking import Masker

_NOT_FOUND = 127
_POWERSHELL = ["-NoProfile", "-NonInteractive", "-Command"]
_FLAGS = {"pwsh": _POWERSHELL, "powershell": _POWERSHELL}

UNATTENDED = {
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
}

_DESCRIPTION = """\
Run a command in a new {name}. timeout is in seconds, by default {seconds:g}.

Nobody answers a prompt. What it leaves running ends when it returns, so run a server or a long \
command with background, which gives a job."""


@attrs.frozen(kw_only=True)
class Shell:
    """How the `bash` tool of `coding()` runs commands.

    A number that is not above 0, or `keep_jobs` with no `folder`, raises `ConfigError`.
    """

    program: str | None = None
    """By default bash; on Windows Git Bash, else PowerShell."""
    timeout: float = 120
    """The seconds that a command in the foreground may take, unless the model sets others."""
    max_timeout: float = 1800
    """The longest that the model may set. A longer one counts as this."""
    buffer_chars: int = 4_194_304
    """Output past this, or past `Limits.result_chars`, is spilled to a file."""
    any_cwd: bool = False
    """Whether a command's `cwd` may lie outside the workspace."""
    folder: str | os.PathLike[str] | None = None
    """Where the output of jobs stays for a week. By default, a temporary one that goes at close."""
    keep_jobs: bool = False
    """Whether jobs in a `LocalWorkspace` go on when the runtime closes. It needs a `folder`."""
    masker: Masker | None = None
    """Masks the output of the jobs that go on, which are out of reach of the runtime's plugins."""

    def __attrs_post_init__(self) -> None:
        if min(self.timeout, self.max_timeout, self.buffer_chars) <= 0:
            raise ConfigError("A Shell's timeout, max_timeout and buffer_chars must be positive.")
        if self.keep_jobs and self.folder is None:
            raise ConfigError("keep_jobs=True needs a folder= in which to find the jobs again.")


def _usual_program() -> str:
    if sys.platform != "win32":
        return "bash"
    # Untested. The `bash` on PATH is often WSL's, which sees other files.
    beside_git = [it / "bin" / "bash.exe" for it in Path(shutil.which("git") or "").parents]
    return next(filter(None, map(shutil.which, [*map(str, beside_git), "pwsh"])), "powershell")


def _name_of(program: str) -> str:
    return PureWindowsPath(program).stem.lower()


def command_line(program: str | None, command: str) -> list[str]:
    program = program or _usual_program()
    return [program, *_FLAGS.get(_name_of(program), ["-c"]), command]


def shell_tool(shell: Shell, jobs: Jobs) -> Tool:
    program = shell.program or _usual_program()
    name, usual = _name_of(program), min(shell.timeout, shell.max_timeout)
    description = _DESCRIPTION.format(name=name, seconds=usual)
    # typing caches 1800 and 1800.0 as one, so the schema would depend on which came first.
    most = int(shell.max_timeout) if shell.max_timeout % 1 == 0 else shell.max_timeout

    @tool(description=description, timeout=shell.max_timeout + 60, cost="high")
    async def bash(
        ctx: Context,
        command: str,
        timeout: Annotated[float, Gt(0), Field(json_schema_extra={"maximum": most})] | None = None,
        background: bool = False,
        cwd: str = ".",
        stdin: str = "",
        env: dict[str, str] | None = None,
    ) -> ToolResult | str:
        if what := await asyncio.to_thread(catastrophe, command):
            return ToolResult(f"Refused: this command {what}. Nothing was run.", error="denied")
        if any(not key or "=" in key for key in env or ()):
            raise ToolError("A name in env cannot be empty, or have an = in it.")
        timeout = timeout if background else timeout and min(timeout, most)
        order = Order(
            command=command_line(program, command),
            cwd=await _folder(ctx, cwd, shell.any_cwd),
            env={**UNATTENDED, **_session_variables(ctx), **(env or {})},
            stdin=clean(stdin),
            seconds=timeout if background else timeout or usual,
            output_bytes=ctx.limits.output_bytes,
        )
        if background:
            id, file = await jobs.start(ctx, command, order)
            return f"Job {id} has started; see job_status. For a command, its output is {file}"
        output = Output(ctx, shell.buffer_chars, jobs.new_folder)
        result = await _wait_for(ctx, order, output, jobs)
        if result.exit_code == _NOT_FOUND and await _is_missing(ctx, program):
            raise ToolError(
                f"The workspace has no {program}, so no command can run. The user must install "
                "it, or name another shell with the setting shellPath or Shell(program=)."
            )
        return result

    return bash


async def _is_missing(ctx: Context, program: str) -> bool:
    """Only the workspace can tell, since it may be on another machine."""
    code = await ctx.workspace.run(command_line(program, "exit 0"), output=lambda _: None)
    return code == _NOT_FOUND


async def _folder(ctx: Context, cwd: str, anywhere: bool) -> str:
    if cwd == "." or anywhere:
        return os.path.expanduser(cwd)
    await ctx.workspace.list(cwd)  # to say so if it is not a folder of the workspace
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


async def _wait_for(ctx: Context, order: Order, output: Output, jobs: Jobs) -> ToolResult:
    started, where = time.time(), ""
    try:
        result = await _run(ctx, order, output)
    finally:
        output.close()
    if spill := output.spill:
        spill.exited(result.exit_code)
        id = await jobs.record(ctx, spill, order.command[-1], started)
        where = f". All of it is job {id}, for job_tail; for a command, {spill.output}"
    return attrs.evolve(result, text=result.text + output.text(where))


async def _run(ctx: Context, order: Order, output: Output) -> ToolResult:
    """Return the result but for the output, which is to follow its text."""
    try:
        async with asyncio.timeout(order.seconds):
            code = await ctx.workspace.run(
                order.command,
                output=output.add,
                cwd=order.cwd,
                env=order.env,
                input=order.stdin.encode(),
            )
    except TimeoutError:
        return ToolResult(f"Timed out after {order.seconds:g} s.\n", error="timeout")
    except Flood:
        note = f"Stopped at the limit of {order.output_bytes:,} bytes of output.\n"
        return ToolResult(note, error="tool_error")
    if code:
        return ToolResult(f"exit={code}\n", error="tool_error", exit_code=code)
    return ToolResult("", exit_code=0)
