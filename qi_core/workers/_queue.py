"""The job queue, which is procrastinate's, reached through a store's own connections.

The queue keeps the jobs, hands out each session's jobs in order, and knows which workers are alive.
It cannot stop a stalled worker from continuing, so nothing depends on a job being handed out only
once. The session's log says how far a job has come, and a job leaves the queue only when the log
has its ending.
"""

import re
from collections.abc import Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from qi_core._session.jobs import SessionIdentity
from qi_core.errors import ConfigError
from qi_core.stores import PostgresStore
from qi_core.stores._postgres import backend_of, job_lock, queue_prefix

if TYPE_CHECKING:
    import procrastinate.jobs
    from procrastinate.manager import JobManager

POLL_SECONDS = 0.2
"""How often to check for a new job or entry. LISTEN would not work through a connection pooler."""

_TASK_NAME = "qi_core.turn"
_PRUNE_WORKERS_AFTER_SECONDS = 86_400

# procrastinate's own retry would also take back a job that another worker has begun since.
_REQUEUE = """UPDATE procrastinate_jobs SET status = 'todo', {changes}
    WHERE status = 'doing' AND {condition}"""
_REQUEUE_FAILED = _REQUEUE.format(
    changes="attempts = attempts + 1, queue_name = :lane",
    condition="id = :row_id AND attempts = :tries AND worker_id IS NOT DISTINCT FROM :worker",
)
_REQUEUE_RELEASED = _REQUEUE.format(
    changes="scheduled_at = now() + make_interval(secs => :seconds)",
    condition="worker_id = :worker AND id <> ALL(:kept::bigint[])",
)
_REQUEUE_AFTER_RESTART = _REQUEUE.format(
    changes="scheduled_at = NULL",
    condition="""queue_name = ANY(:lanes) AND worker_id IN (
        SELECT id FROM procrastinate_workers WHERE last_heartbeat < pg_postmaster_start_time())""",
)
_MOVE_TO_LANE = """UPDATE procrastinate_jobs SET queue_name = :lane
    WHERE lock = :lock AND status = 'todo' AND args->>'id' = :id"""
# procrastinate's own heartbeat does nothing for a worker that was pruned while it stalled.
_HEARTBEAT = """INSERT INTO procrastinate_workers OVERRIDING SYSTEM VALUE VALUES (:worker)
    ON CONFLICT (id) DO UPDATE SET last_heartbeat = now()"""


class ClaimedJob(NamedTuple):
    """A job that a worker has taken from the queue."""

    row_id: int
    """procrastinate's id for the job. An id that is submitted twice has two rows."""
    id: str
    session_id: str
    payload: str
    """The text from `encode_payload`."""
    lock: str | None
    """What `Queue.lock_name` gave for the session when the job was submitted."""
    worker_id: int | None
    failed_tries: int


class JobRow(NamedTuple):
    """A job in the list of a session's unfinished jobs."""

    id: str
    is_claimed: bool
    """Whether a worker has the job."""


class Queue:
    """One named queue in a store's namespace.

    A job is in one of three lanes, each of which is a queue to procrastinate:

    - The main lane, where every job starts.
    - The lane for last tries. All the jobs of a worker die with it, so a worker takes only one job
      at a time from this lane. The job that kills workers then fails, and its neighbours do not.
    - The lane for aborted jobs. All the queues of a namespace share it, since any worker can end
      such a job.
    """

    def __init__(self, store: PostgresStore, name: str) -> None:
        if not isinstance(store, PostgresStore):
            raise ConfigError(
                f"Workers share a PostgresStore, not a {type(store).__name__}. "
                "Give a store such as postgresql://host/database."
            )
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name)):
            raise ConfigError(
                f"{name!r:.80} is not a valid queue name. "
                "Use up to 64 letters, digits, '.', '_' and '-'."
            )
        if not find_spec("procrastinate"):
            raise ConfigError(
                "Workers need the extra workers. In a clone: pip install '.[workers]'"
            )
        self.store = store
        self._backend = backend_of(store)
        self.lease_seconds = self._backend.lease_seconds
        """How long a worker may be silent before its jobs and its sessions go to another worker."""
        self._db = self._backend.database
        self._prefix = queue_prefix(self._backend.namespace)
        self._aborted_lane = self._prefix
        self._main_lane = f"{self._prefix} {name}"
        self._last_try_lane = f"{self._prefix} {name} last"
        self._lanes = [self._aborted_lane, self._main_lane, self._last_try_lane]
        self._opened_manager: JobManager | None = None

    def lock_name(self, session: SessionIdentity) -> str:
        """Return the lock that makes a session's jobs run one at a time, and in order."""
        return job_lock(self._backend.namespace, session.id, session.nonce)

    # For a client

    async def add(self, session: SessionIdentity, job_id: str, payload: str) -> None:
        """Queue a job after the session's other jobs."""
        manager = await self._manager()
        from procrastinate.jobs import Job

        await manager.defer_job_async(
            Job(
                queue=self._main_lane,
                lock=self.lock_name(session),
                queueing_lock=None,
                task_name=_TASK_NAME,
                task_kwargs={"id": job_id, "session": session.id, "order": payload},
            )
        )

    async def jobs_of(self, session: SessionIdentity) -> list[JobRow]:
        """Return a session's unfinished jobs in all queues, in the order in which they run."""
        await self._manager()  # which creates the table
        rows = await self._db.run(
            """SELECT args->>'id', status = 'doing' FROM procrastinate_jobs
            WHERE lock = :lock AND status IN ('todo', 'doing') ORDER BY id""",
            {"lock": self.lock_name(session)},
        )
        return [JobRow(*row) for row in rows]

    async def offer_to_any_worker(self, session: SessionIdentity, job_id: str) -> None:
        """Let any worker end an aborted job that is waiting, since its queue may have no worker."""
        values = {"lane": self._aborted_lane, "lock": self.lock_name(session), "id": job_id}
        await self._db.run(_MOVE_TO_LANE, values)

    # For a worker

    async def register_worker(self) -> int:
        """Register a new worker, and return its id."""
        manager = await self._manager()
        await manager.prune_stalled_workers(_PRUNE_WORKERS_AFTER_SECONDS)
        return await manager.register_worker()

    async def send_heartbeat(self, worker_id: int) -> None:
        await self._db.run(_HEARTBEAT, {"worker": worker_id})

    async def unregister_worker(self, worker_id: int) -> None:
        """Put all of a worker's jobs back in the queue, and forget the worker."""
        await self.release(worker_id, kept_rows=(), delay=0)
        manager = await self._manager()
        await manager.unregister_worker(worker_id)

    async def claim(self, worker_id: int, *, allow_last_try: bool) -> ClaimedJob | None:
        """Give a worker the next job that can run, if there is one."""
        lanes = self._lanes if allow_last_try else [self._aborted_lane, self._main_lane]
        manager = await self._manager()
        job = await manager.fetch_job(lanes, worker_id)
        return _as_claimed(job) if job else None

    async def remove(self, job: ClaimedJob) -> None:
        """Delete a job that has ended, which lets the session's next job start.

        Any worker that sees the job's ending does this, so the row may already be gone.
        """
        await self._db.run("DELETE FROM procrastinate_jobs WHERE id = :id", {"id": job.row_id})

    async def release(self, worker_id: int, *, kept_rows: Collection[int], delay: float) -> None:
        """Put back a worker's other jobs, to run after `delay` seconds. This uses up no try."""
        values = {"worker": worker_id, "kept": [*kept_rows], "seconds": delay}
        await self._db.run(_REQUEUE_RELEASED, values)

    async def retry(self, job: ClaimedJob, *, is_last_try: bool) -> None:
        """Count a try as failed and queue the next try, unless another worker has done so."""
        values = {
            "row_id": job.row_id,
            "tries": job.failed_tries,
            "worker": job.worker_id,
            "lane": self._last_try_lane if is_last_try else self._main_lane,
        }
        await self._db.run(_REQUEUE_FAILED, values)

    async def find_orphans(self) -> list[ClaimedJob]:
        """Return the jobs of workers that have been silent for `lease_seconds`.

        If a worker has been silent since before the database restarted, its jobs are not at fault.
        They are put back in the queue instead, and no try counts.
        """
        await self._db.run(_REQUEUE_AFTER_RESTART, {"lanes": self._lanes})
        manager = await self._manager()
        orphans: list[ClaimedJob] = []
        for lane in self._lanes:
            stalled = await manager.get_stalled_jobs(
                queue=lane, seconds_since_heartbeat=self.lease_seconds
            )
            orphans += map(_as_claimed, stalled)
        return orphans

    async def _manager(self) -> "JobManager":
        if self._opened_manager is None:
            from qi_core.workers._connector import open_job_manager

            self._opened_manager = await open_job_manager(self._backend)
        return self._opened_manager


def _as_claimed(job: "procrastinate.jobs.Job") -> ClaimedJob:
    assert job.id is not None, "the job came from the table"
    return ClaimedJob(
        row_id=job.id,
        id=str(job.task_kwargs["id"]),
        session_id=str(job.task_kwargs["session"]),
        payload=str(job.task_kwargs["order"]),
        lock=job.lock,
        worker_id=job.worker_id,
        failed_tries=job.attempts,
    )
