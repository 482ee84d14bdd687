"""A session's shell jobs, with the `job_*` tools and the `/jobs` command.

A job is a command that runs in the background, or a finished command whose output was too long to
show. The session has an entry for each job, and a `ShellJobFolder` has the job's output and state.
"""

import asyncio
import io
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Le

from qi_core import Context, Session, Tool, ToolError, tool
from qi_core._shared_features.masked_output import without_overwritten
from qi_core.commands import Invocation, Outcome, Table
from qi_core.entries import CustomEntry
from qi_core.errors import InvalidInput
from qi_core.extensions._coding.job_folder import CommandSpec, ShellJobFolder
from qi_core.extensions._shared import argument_names
from qi_core.extensions._shared.commands import new_session_notices
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_JOB_ENTRY = "qi_core.job"
_REPORT_ENTRY = "qi_core.job_report"
"""What a branch's model was last told about jobs: the `text`, and the ids that it has `listed` as
running. The entry also has the `newest` id that was known, and the jobs that were `running`."""
_MAX_REPORTED_JOBS = 10
_RETENTION_SECONDS = 7 * 24 * 3600
_FOLDER_NAME = re.compile(r"job-[0-9a-f]{16}")
_STOP_SECONDS = 10
_STATUS_TAIL_BYTES = 2000
_FOOTER_CHARS = 300
_REDRAWN_BYTES = 256_000
"""How much further back to read for a tail, since the redrawing of a line takes no room in it."""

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
        self._shown_ends = weakref.WeakKeyDictionary[Session, set[int]]()
        """For each session, the jobs whose end a tool has shown since the last request."""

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
        self,
        ctx: Context,
        folder: ShellJobFolder,
        command: str,
        started: float,
        *,
        foreground: bool = False,
    ) -> int:
        """Store a new job in the session, and return its id."""
        id = max(_stored_jobs(ctx.session), default=0) + 1
        job = {
            "id": id,
            "command": ctx.mask(command)[:300],
            "folder": folder.path.name,
            "started": started,
        }
        await ctx.append(_JOB_ENTRY, {**job, "foreground": True} if foreground else job)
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
        return _describe(await self.stop(session, id))

    async def stop(self, session: Session, id: int) -> ShellJob:
        """Stop a job if it is running, and return it with its state."""
        job, folder = self.find(session, id)
        if folder.is_running():
            folder.request_stop()
            await folder.wait(_STOP_SECONDS)
        return job | folder.state()

    def show(self, session: Session, job: ShellJob) -> str:
        """Describe a job in a tool's result, so that `report` does not repeat its end."""
        if job["status"] != "running":
            self._shown_ends.setdefault(session, set()).add(job["id"])
        return _describe(job)

    async def report(self, ctx: Context, *, has_prompt: bool) -> str | None:
        """Return the fact that tells the model which jobs have ended, and which are running.

        The text changes when a job ends, and with a prompt if other jobs are running by then. A
        step looks only at the jobs that were running, so its cost does not grow with the session.
        """
        session = ctx.session
        newest, stored = session.state(_JOB_ENTRY), session.state(_REPORT_ENTRY)
        if newest is None:
            return None
        last = stored or {"newest": 0, "running": [], "listed": [], "text": ""}
        watched = [*last["running"]]
        if newest["id"] != last["newest"]:
            known = range(last["newest"] + 1, newest["id"] + 1)
            started = [job for id, job in _stored_jobs(session).items() if id in known]
            watched += [job for job in started if not job.get("foreground")]
        jobs = [job | self._folder_of(job).state() for job in watched]
        running = [job for job in jobs if job["status"] == "running"]
        running_ids = [job["id"] for job in running]
        shown_ids = self._shown_ends.pop(session, set())
        ended = [job for job in jobs if job["id"] not in {*running_ids, *shown_ids}]
        report = {
            **last,
            "newest": newest["id"],
            "running": [job for job in watched if job["id"] in running_ids],
        }
        if ended or (has_prompt and running_ids != last["listed"]):
            report |= {"listed": running_ids, "text": _report_text(ended, running)}
        if report != last:
            await ctx.append(_REPORT_ENTRY, report)
        return str(report["text"])

    async def slash_command(self, call: Invocation) -> Outcome:
        """Run `/jobs` or `/jobs kill ID`."""
        if kill := re.fullmatch(r"kill +(\d{1,9})", call.arguments):
            if not (call.session and int(kill[1]) in _stored_jobs(call.session)):
                raise InvalidInput(f"This session has no job {kill[1]}. See /jobs.")
            return Outcome(text=await self.kill(call.session, int(kill[1])))
        if call.arguments:
            raise InvalidInput("Use /jobs, or /jobs kill ID.")
        jobs = self.list(call.session) if call.session else []
        rows = [(str(job["id"]), _format_status(job), job["command"][:100]) for job in jobs]
        table = Table(columns=("Id", "Status", "Command"), rows=rows) if rows else None
        text = "" if rows else "This session has no jobs."
        return Outcome(table=table, text=text, notices=new_session_notices(call), data=jobs)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _stored_jobs(session: Session) -> dict[int, ShellJob]:
    """Return the jobs of every branch by id. A process keeps running when the branch changes."""
    jobs = {}
    for entry in session.entries:
        view = entry.view
        if isinstance(view, CustomEntry) and view.custom_type == _JOB_ENTRY:
            job = view.data
            jobs[job["id"]] = job
    return jobs


def _format_status(job: ShellJob) -> str:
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
    return f"Job {job['id']} {_format_status(job)}{duration}. $ {job['command']}"


def _report_text(ended: Sequence[ShellJob], running: Sequence[ShellJob]) -> str:
    lines = []
    for job in [*ended, *running[-_MAX_REPORTED_JOBS:]]:
        lines.append(f"Job {job['id']} {_format_status(job)}. $ {job['command']:.80}")
    return "\n".join(lines)


def _plain_text(data: bytes) -> str:
    return without_overwritten(data.decode(errors="replace"))


def _tail_length(data: bytes, max_bytes: int) -> int:
    """Return how many of the last bytes to show: the whole lines that fit, or else part of one."""
    length, room = 0, max_bytes
    for line in reversed(io.BytesIO(data).readlines()):
        room -= len(_plain_text(line).encode()) if b"\r" in line else len(line)
        if room < 0:
            break
        length += len(line)
    return length or min(len(data), max_bytes)


def _read_output(folder: ShellJobFolder, offset: int | None, max_bytes: int) -> str:
    """Return a job's output from an offset, or else its end, cut at whole lines if possible."""
    wanted = max_bytes + _REDRAWN_BYTES if offset is None else max_bytes
    try:
        with open(folder.output, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            start = max(size - wanted, 0) if offset is None else min(offset, size)
            file.seek(start)
            data = file.read(min(wanted, size - start))
    except OSError:
        return "(The output is no longer there.)"
    if offset is None:
        left_out = len(data) - _tail_length(data, max_bytes)
        start += left_out
        data = data[left_out:]
    elif start + len(data) < size and b"\n" in data:
        data = data[: data.rfind(b"\n") + 1]
    end = start + len(data)
    text = f"{_plain_text(data)}\n[Bytes {start} to {end} of {size}.]".lstrip("\n")
    # The output was masked as it was written, so the runtime cannot tell that it had a key.
    return f"{text}\n{Masker.NOTE}" if Masker.MARK in text else text


def job_tools(jobs: ShellJobs) -> list[Tool]:
    """Return the tools with which the model watches and ends its jobs."""

    @tool(read_only=True, timeout=1900, normalize=argument_names.JOB)
    async def job_status(ctx: Context, id: int, wait: Annotated[float, Ge(0), Le(1800)] = 0) -> str:
        """Show a job's status and last lines, after up to wait seconds for its end."""
        job, folder = jobs.find(ctx.session, id)
        await folder.wait(wait)
        status = jobs.show(ctx.session, job | folder.state())
        return f"{status}\n{_read_output(folder, None, _STATUS_TAIL_BYTES)}"

    @tool(read_only=True, normalize=argument_names.JOB)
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

    @tool(normalize=argument_names.JOB)
    async def job_kill(ctx: Context, id: int) -> str:
        """End a job, and all that it started."""
        return jobs.show(ctx.session, await jobs.stop(ctx.session, id))

    @tool(read_only=True)
    async def job_list(ctx: Context) -> str:
        """List the jobs."""
        lines = [jobs.show(ctx.session, job) for job in jobs.list(ctx.session)]
        return "\n".join(lines) or "There are no jobs."

    return [job_status, job_tail, job_kill, job_list]
