"""A session's shell jobs, with the `job_*` tools and the `/jobs` command.

A job is a command that runs in the background, or a finished command whose output was too long to
show. The session has an entry for each job, and a `ShellJobFolder` has the job's output and state.
"""

import asyncio
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Le

from qi_core import Context, Session, Tool, ToolError, tool
from qi_core.commands import Invocation, Outcome, Table
from qi_core.entries import CustomEntry
from qi_core.errors import InvalidInput
from qi_core.extensions._coding.job_folder import CommandSpec, ShellJobFolder
from qi_core.extensions._shared.commands import new_session_notices
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_JOB_ENTRY = "qi_core.job"
_RETENTION_SECONDS = 7 * 24 * 3600
_FOLDER_NAME = re.compile(r"job-[0-9a-f]{16}")
_STOP_SECONDS = 10
_STATUS_TAIL_BYTES = 2000
_FOOTER_CHARS = 300

ShellJob = dict[str, Any]
"""The data of a job's entry, to which `ShellJobFolder.state` may have been added."""


class ShellJobs:
    """Starts shell jobs, and finds them again.

    Args:
        spool: The folder that holds the jobs' folders. None means a temporary folder.
        detach: Whether to run jobs in separate processes, which can outlive this one.
        masker: Masks the output of those detached jobs.
    """

    def __init__(self, spool: str | os.PathLike[str] | None, detach: bool, masker: Masker) -> None:
        self._is_temporary = spool is None
        self._spool = None if spool is None else Path(spool).expanduser().absolute()
        self._detach = detach
        self._masker = masker
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        """End the jobs that this process runs, and remove the spool if it is temporary."""
        # A second cancellation would interrupt the clean-up of a task that is already stopping.
        stopping = [task for task in self._tasks if task.cancelling() or task.cancel()]
        if stopping:
            await asyncio.wait(stopping)
        if self._is_temporary and self._spool:
            shutil.rmtree(self._spool, ignore_errors=True)
            self._spool = None

    def forget(self) -> None:
        """In a forked child, leave the running jobs and a temporary spool to the parent."""
        self._tasks = set()
        if self._is_temporary:
            self._spool = None

    def new_folder(self) -> ShellJobFolder:
        """Create the folder for a new job, or raise OSError."""
        self._spool = self._spool or Path(tempfile.mkdtemp(prefix="qi-jobs-"))
        self._spool.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = ShellJobFolder(self._spool / f"job-{os.urandom(8).hex()}")
        folder.create()
        return folder

    def _remove_expired(self) -> None:
        """Remove the folders of jobs that ended long ago. This blocks, so run it in a thread."""
        for path in self._spool.glob("job-*") if self._spool else ():
            with suppress(OSError):
                is_old = _FOLDER_NAME.fullmatch(path.name) and _age(path) > _RETENTION_SECONDS
                if is_old and not ShellJobFolder(path).is_running():
                    shutil.rmtree(path)

    async def record(
        self, ctx: Context, folder: ShellJobFolder, command: str, started: float
    ) -> int:
        """Store a new job in the session, and return its id."""
        id = max(_stored_jobs(ctx.session), default=0) + 1
        job = {
            "id": id,
            "command": ctx.mask(command)[:300],
            "folder": folder.path.name,
            "started": started,
        }
        await ctx.append(_JOB_ENTRY, job)
        await asyncio.to_thread(self._remove_expired)
        return id

    async def start(self, ctx: Context, command: str, spec: CommandSpec) -> tuple[int, Path]:
        """Start a background job, and return its id and the path of its output."""
        folder = self.new_folder()
        workspace = ctx.workspace
        id = await self.record(ctx, folder, command, time.time())
        # A subagent's job is never detached, because the user's `/jobs` would not list it.
        detach = self._detach and not ctx.assignment
        # Any other kind of workspace has its own rules, which a separate process would not follow.
        if detach and type(workspace) is LocalWorkspace and hasattr(os, "fork"):
            await folder.run_detached(workspace, spec, self._masker)
            ctx.notify(f"Job {id} can outlive this program. To end it: /jobs kill {id}")
        else:
            lock = folder.lock()
            lock.acquire()
            task = asyncio.create_task(folder.run(workspace, spec, ctx.mask), name="qi job")
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: lock.release())
            await asyncio.sleep(0)  # Let the task begin, so that it would record a cancellation.
        return id, folder.output

    def _folder_of(self, job: ShellJob) -> ShellJobFolder:
        # The name is checked because it comes from a session, which may have been imported.
        name = str(job.get("folder"))
        if self._spool and _FOLDER_NAME.fullmatch(name):
            return ShellJobFolder(self._spool / name)
        return ShellJobFolder(Path(os.devnull))  # This is not a folder, so the job shows as lost.

    def find(self, session: Session, id: int) -> tuple[ShellJob, ShellJobFolder]:
        """Return a job and its folder, or raise ToolError if the session has no such job."""
        job = _stored_jobs(session).get(id)
        if not job:
            raise ToolError(f"This session has no job {id}.")
        return job, self._folder_of(job)

    def list(self, session: Session) -> list[ShellJob]:
        """Return the session's jobs, each with its current state."""
        return [job | self._folder_of(job).state() for job in _stored_jobs(session).values()]

    async def kill(self, session: Session, id: int) -> str:
        """Stop a job if it is running, and return a line that describes it."""
        job, folder = self.find(session, id)
        if folder.is_running():
            folder.request_stop()
            await folder.wait(_STOP_SECONDS)
        return _describe(job | folder.state())

    async def slash_command(self, call: Invocation) -> Outcome:
        """Run `/jobs` or `/jobs kill ID`."""
        if kill := re.fullmatch(r"kill +(\d{1,9})", call.arguments):
            if not (call.session and int(kill[1]) in _stored_jobs(call.session)):
                raise InvalidInput(f"This session has no job {kill[1]}. See /jobs.")
            return Outcome(text=await self.kill(call.session, int(kill[1])))
        if call.arguments:
            raise InvalidInput("Use /jobs, or /jobs kill ID.")
        jobs = self.list(call.session) if call.session else []
        rows = [(str(job["id"]), format_status(job), job["command"][:100]) for job in jobs]
        table = Table(columns=("Id", "Status", "Command"), rows=rows) if rows else None
        text = "" if rows else "This session has no jobs."
        return Outcome(table=table, text=text, notices=new_session_notices(call), data=jobs)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def has_jobs(session: Session) -> bool:
    """Return True if the current branch has started a job. This is faster than listing the jobs."""
    return session.state(_JOB_ENTRY) is not None


def _stored_jobs(session: Session) -> dict[int, ShellJob]:
    """Return the jobs of every branch by id. A process keeps running when the branch changes."""
    jobs = {}
    for entry in session.entries:
        view = entry.view
        if isinstance(view, CustomEntry) and view.custom_type == _JOB_ENTRY:
            job = view.data
            jobs[job["id"]] = job
    return jobs


def format_status(job: ShellJob) -> str:
    """Return a job's status, with its exit code and the reason for its end if it has those."""
    text = f"{job['status']}"
    if job.get("exit_code") is not None:
        text += f", exit={job['exit_code']}"
    if "why" in job:
        text += f": {job['why']}"
    return text


def _describe(job: ShellJob) -> str:
    seconds = job.get("ended", time.time()) - job["started"]
    duration = "" if job["status"] == "lost" else f" ({seconds:.0f} s)"
    return f"Job {job['id']} {format_status(job)}{duration}. $ {job['command']}"


def _read_output(folder: ShellJobFolder, offset: int | None, max_bytes: int) -> str:
    """Return a job's output from an offset, or else its end, cut at whole lines if possible."""
    try:
        with open(folder.output, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            start = max(size - max_bytes, 0) if offset is None else min(offset, size)
            file.seek(start)
            data = file.read(min(max_bytes, size - start))
    except OSError:
        return "(The output is no longer there.)"
    if offset is None and start:
        first_line_length = data[:-1].find(b"\n") + 1
        start += first_line_length
        data = data[first_line_length:]
    elif start + len(data) < size and b"\n" in data:
        data = data[: data.rfind(b"\n") + 1]
    end = start + len(data)
    text = f"{data.decode(errors='replace')}\n[Bytes {start} to {end} of {size}.]".lstrip("\n")
    # The output was masked as it was written, so the runtime cannot tell that it had a key.
    return f"{text}\n{Masker.NOTE}" if Masker.MARK in text else text


def job_tools(jobs: ShellJobs) -> list[Tool]:
    """Return the tools with which the model watches and ends its jobs."""

    @tool(read_only=True, timeout=1900)
    async def job_status(ctx: Context, id: int, wait: Annotated[float, Ge(0), Le(1800)] = 0) -> str:
        """Show a job's status and last lines, after waiting up to that many seconds for its end."""
        job, folder = jobs.find(ctx.session, id)
        await folder.wait(wait)
        status = _describe(job | folder.state())
        return f"{status}\n{_read_output(folder, None, _STATUS_TAIL_BYTES)}"

    @tool(read_only=True)
    async def job_tail(
        ctx: Context,
        id: int,
        offset: Annotated[int, Ge(0)] | None = None,
        max_bytes: Annotated[int, Ge(1)] = 16_000,
    ) -> str:
        """Read a job's output from a byte offset, or else its end."""
        _, folder = jobs.find(ctx.session, id)
        room = max(ctx.limits.result_chars - _FOOTER_CHARS, 1)
        return _read_output(folder, offset, min(max_bytes, room))

    @tool
    async def job_kill(ctx: Context, id: int) -> str:
        """End a job, and all that it started."""
        return await jobs.kill(ctx.session, id)

    @tool(read_only=True)
    async def job_list(ctx: Context) -> str:
        """List the jobs."""
        return "\n".join(map(_describe, jobs.list(ctx.session))) or "There are no jobs."

    return [job_status, job_tail, job_kill, job_list]
