"""A session's jobs: commands in the background, and those whose output was too long to show."""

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
from qi_core.errors import InvalidInput
from qi_core.extensions._coding.job_folder import JobFolder, Order
from qi_core.extensions._shared.commands import new_session_notices
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_JOB = "qi_core.job"
_KEPT_SECONDS = 7 * 24 * 3600
_FOLDER_NAME = re.compile(r"job-[0-9a-f]{16}")
_STOP_SECONDS = 10
_LAST_BYTES = 2000
_NOTE_CHARS = 300

Job = dict[str, Any]


class Jobs:
    """Starts jobs in folders under `spool`, or under a temporary one, and finds them again."""

    def __init__(self, spool: str | os.PathLike[str] | None, keep: bool, masker: Masker) -> None:
        self._temporary = spool is None
        self._spool = None if spool is None else Path(spool).expanduser().absolute()
        self._keep = keep
        self._masker = masker
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        """End the jobs that this process runs, and remove a temporary spool."""
        if running := [task for task in self._tasks if task.cancelling() or task.cancel()]:
            await asyncio.wait(running)
        if self._temporary and self._spool:
            shutil.rmtree(self._spool, ignore_errors=True)
            self._spool = None

    def forget(self) -> None:
        """In a forked child, leave the running jobs and a temporary spool to the parent."""
        self._tasks = set()
        if self._temporary:
            self._spool = None

    def new_folder(self) -> JobFolder:
        """Raises OSError."""
        self._spool = self._spool or Path(tempfile.mkdtemp(prefix="qi-jobs-"))
        self._spool.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := JobFolder(self._spool / f"job-{os.urandom(8).hex()}")).create()
        return folder

    def expire(self) -> None:
        """Remove the folders of jobs that ended long ago. It blocks."""
        for path in self._spool.glob("job-*") if self._spool else ():
            with suppress(OSError):
                old = _FOLDER_NAME.fullmatch(path.name) and _age(path) > _KEPT_SECONDS
                if old and JobFolder(path).state()["status"] != "running":
                    shutil.rmtree(path)

    async def record(self, ctx: Context, folder: JobFolder, command: str, started: float) -> int:
        id = max(_recorded(ctx.session), default=0) + 1
        job = {
            "id": id,
            "command": ctx.mask(command)[:300],
            "folder": folder.path.name,
            "started": started,
        }
        await ctx.append(_JOB, job)
        await asyncio.to_thread(self.expire)
        return id

    async def start(self, ctx: Context, command: str, order: Order) -> tuple[int, Path]:
        """Return the job's id, and the file of its output."""
        folder, workspace = self.new_folder(), ctx.workspace
        id = await self.record(ctx, folder, command, time.time())
        keep = self._keep and not ctx.assignment  # the user's `/jobs` would not list a subagent's
        # Any other workspace has rules of its own, which a process apart would not follow.
        if keep and type(workspace) is LocalWorkspace and hasattr(os, "fork"):
            await folder.run_detached(workspace, order, self._masker)
            ctx.notify(f"Job {id} can outlive this program. To end it: /jobs kill {id}")
        else:
            (lock := folder.lock()).acquire()
            self._tasks.add(
                task := asyncio.create_task(folder.run(workspace, order, ctx.mask), name="qi job")
            )
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: lock.release())
            await asyncio.sleep(0)  # so that it has begun, and would record a cancellation
        return id, folder.output

    def _folder(self, job: Job) -> JobFolder:
        name = str(job.get("folder"))  # from a session, which may have been imported
        known = self._spool and _FOLDER_NAME.fullmatch(name)
        return JobFolder(self._spool / name if self._spool and known else Path(os.devnull))

    def find(self, session: Session, id: int) -> tuple[Job, JobFolder]:
        if not (job := _recorded(session).get(id)):
            raise ToolError(f"This session has no job {id}.")
        return job, self._folder(job)

    def list(self, session: Session) -> list[Job]:
        return [{**job, **self._folder(job).state()} for job in _recorded(session).values()]

    async def kill(self, session: Session, id: int) -> str:
        job, folder = self.find(session, id)
        if folder.state()["status"] == "running":
            folder.stop()
            await folder.wait(_STOP_SECONDS)
        return describe(job | folder.state())

    async def command(self, call: Invocation) -> Outcome:
        if asked := re.fullmatch(r"kill +(\d{1,9})", call.arguments):
            if not (call.session and int(asked[1]) in _recorded(call.session)):
                raise InvalidInput(f"This session has no job {asked[1]}. See /jobs.")
            return Outcome(text=await self.kill(call.session, int(asked[1])))
        if call.arguments:
            raise InvalidInput("Use /jobs, or /jobs kill ID.")
        jobs = self.list(call.session) if call.session else []
        rows = [(str(it["id"]), standing(it), it["command"][:100]) for it in jobs]
        table = Table(columns=("Id", "Status", "Command"), rows=rows) if rows else None
        text = "" if rows else "This session has no jobs."
        return Outcome(table=table, text=text, notices=new_session_notices(call), data=jobs)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def has_jobs(session: Session) -> bool:
    """Whether the current branch has started any, which is quick to tell."""
    return session.state(_JOB) is not None


def _recorded(session: Session) -> dict[int, Job]:
    """Those of every branch, since a process runs on wherever the conversation goes."""
    jobs = (entry["data"] for entry in session.entries if entry.get("custom_type") == _JOB)
    return {job["id"]: dict(job) for job in jobs}


def standing(job: Job) -> str:
    code = f", exit={job['exit_code']}" if job.get("exit_code") is not None else ""
    return f"{job['status']}{code}" + (f": {job['why']}" if "why" in job else "")


def describe(job: Job) -> str:
    seconds = job.get("ended", time.time()) - job["started"]
    took = "" if job["status"] == "lost" else f" ({seconds:.0f} s)"
    return f"Job {job['id']} {standing(job)}{took}. $ {job['command']}"


def _excerpt(folder: JobFolder, offset: int | None, most: int) -> str:
    """Return output from an offset, or else its end, in whole lines where there are any."""
    try:
        with open(folder.output, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            start = file.seek(max(size - most, 0) if offset is None else min(offset, size))
            data = file.read(min(most, size - start))
    except OSError:
        return "(The output is no longer there.)"
    if offset is None and start:
        skipped = data[:-1].find(b"\n") + 1
        start, data = start + skipped, data[skipped:]
    elif start + len(data) < size:
        data = data[: data.rfind(b"\n") + 1 or None]
    end = start + len(data)
    text = f"{data.decode(errors='replace')}\n[Bytes {start} to {end} of {size}.]".lstrip("\n")
    # It was masked as it was written, so the runtime cannot tell that it had a key.
    return f"{text}\n{Masker.NOTE}" if Masker.MARK in text else text


def job_tools(jobs: Jobs) -> list[Tool]:
    @tool(read_only=True, timeout=1900)
    async def job_status(ctx: Context, id: int, wait: Annotated[float, Ge(0), Le(1800)] = 0) -> str:
        """Show a job's status and last lines, after waiting up to that many seconds for its end."""
        job, folder = jobs.find(ctx.session, id)
        await folder.wait(wait)
        return f"{describe(job | folder.state())}\n{_excerpt(folder, None, _LAST_BYTES)}"

    @tool(read_only=True)
    async def job_tail(
        ctx: Context,
        id: int,
        offset: Annotated[int, Ge(0)] | None = None,
        max_bytes: Annotated[int, Ge(1)] = 16_000,
    ) -> str:
        """Read a job's output from a byte offset, or else its end."""
        room = max(ctx.limits.result_chars - _NOTE_CHARS, 1)
        return _excerpt(jobs.find(ctx.session, id)[1], offset, min(max_bytes, room))

    @tool
    async def job_kill(ctx: Context, id: int) -> str:
        """End a job, and all that it started."""
        return await jobs.kill(ctx.session, id)

    @tool(read_only=True)
    async def job_list(ctx: Context) -> str:
        """List the jobs."""
        return "\n".join(map(describe, jobs.list(ctx.session))) or "There are no jobs."

    return [job_status, job_tail, job_kill, job_list]
