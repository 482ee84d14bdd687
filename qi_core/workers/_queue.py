"""procrastinate's queue, reached through a store's own connections.

It keeps the jobs, hands each session's out in order, and knows which workers are alive. It does
not fence, so nothing depends on a job being handed out only once: the session's log says how far
a job has come, and a job leaves the queue only when that has its end.
"""

import re
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from qi_core._session.entry_format import digest, qi_fields
from qi_core._session.log import Log, read_header
from qi_core.errors import ConfigError
from qi_core.stores import PostgresStore
from qi_core.stores._postgres import backend_of

if TYPE_CHECKING:
    import procrastinate.jobs
    from procrastinate.manager import JobManager

POLL_SECONDS = 0.2
"""How soon a new job, entry or abort is noticed. LISTEN would not pass through a pooler."""

_TASK = "qi_core.turn"
_FORGOTTEN_SECONDS = 86_400

# procrastinate's own retry would also take back a job that another worker has begun since.
_PUT_BACK = """UPDATE procrastinate_jobs SET status = 'todo', {} WHERE status = 'doing' AND {}"""
_CHARGE = _PUT_BACK.format(
    "attempts = attempts + 1, queue_name = :queue",
    "id = :number AND attempts = :tries AND worker_id IS NOT DISTINCT FROM :worker",
)
_RELEASE = _PUT_BACK.format(
    "scheduled_at = now() + make_interval(secs => :seconds)",
    "worker_id = :worker AND id <> ALL(:kept::bigint[])",
)
_EXCUSE = _PUT_BACK.format(
    "scheduled_at = NULL",
    """queue_name = ANY(:lanes) AND worker_id IN (
        SELECT id FROM procrastinate_workers WHERE last_heartbeat < pg_postmaster_start_time())""",
)
_HURRY = """UPDATE procrastinate_jobs SET queue_name = :lane
    WHERE lock = :lock AND status = 'todo' AND args->>'id' = :id"""
# Likewise its heartbeat, which does nothing for a worker that was pruned while it stalled.
_BEAT = """INSERT INTO procrastinate_workers OVERRIDING SYSTEM VALUE VALUES (:worker)
    ON CONFLICT (id) DO UPDATE SET last_heartbeat = now()"""


class Ticket(NamedTuple):
    """A job in a worker's hands."""

    number: int
    id: str
    session: str
    order: str
    lock: str | None
    worker: int | None
    tries: int
    """How many have failed."""


class Queue:
    """One named queue of a store's namespace.

    It has a second lane, for jobs on their last try. Those of one worker die together, so they
    have to be kept apart before one can be blamed. All the queues of a namespace share a third,
    for jobs that are aborted, which any worker can end.
    """

    def __init__(self, store: PostgresStore, name: str) -> None:
        if not isinstance(store, PostgresStore):
            raise ConfigError(
                f"Workers share a PostgresStore, not a {type(store).__name__}. "
                "Give a store such as postgresql://host/database."
            )
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name)):
            raise ConfigError(
                f"{name!r:.80} is no name for a queue. Use up to 64 letters, digits, '.', '_', '-'."
            )
        if not find_spec("procrastinate"):
            raise ConfigError(
                "Workers need the extra workers. In a clone: pip install '.[workers]'"
            )
        self.store = store
        self._backend = backend_of(store)
        self.patience = self._backend.lease_seconds
        """How long a worker may be silent before its jobs and its sessions go to another."""
        self._db = self._backend.database
        self._shared_lane = f"qi_core {digest(self._backend.namespace.encode())[:16]}"
        self._lane = f"{self._shared_lane} {name}"
        self._last_lane = f"{self._lane} last"
        self._lanes = [self._shared_lane, self._lane, self._last_lane]
        self._made: JobManager | None = None

    async def unread(self, session: str) -> Log:
        """Return a session's log with its header, and none of its entries yet."""
        return Log(self.store, (await read_header(self.store, session)).header, stored=True)

    def lock(self, session: Log) -> str:
        """Return what its jobs share, and those of a later session with the same id do not."""
        return f"{self._shared_lane} {session.id} {qi_fields(session.header).get('nonce', '')}"

    async def add(self, session: Log, id: str, order: str) -> None:
        manager = await self._manager()
        from procrastinate.jobs import Job

        await manager.defer_job_async(
            Job(
                queue=self._lane,
                lock=self.lock(session),
                queueing_lock=None,
                task_name=_TASK,
                task_kwargs={"id": id, "session": session.id, "order": order},
            )
        )

    async def of_session(self, session: Log) -> list[tuple[str, bool]]:
        """Return its jobs in every queue, in order: each id, and whether a worker has it."""
        await self._manager()
        return await self._db.run(
            """SELECT args->>'id', status = 'doing' FROM procrastinate_jobs
            WHERE lock = :lock AND status IN ('todo', 'doing') ORDER BY id""",
            {"lock": self.lock(session)},
        )

    async def hurry(self, session: Log, id: str) -> None:
        """Let any worker take a job that waits, since its own queue may have none."""
        await self._db.run(
            _HURRY, {"lane": self._shared_lane, "lock": self.lock(session), "id": id}
        )

    async def join(self) -> int:
        """Return the id of a new worker."""
        manager = await self._manager()
        await manager.prune_stalled_workers(_FORGOTTEN_SECONDS)
        return await manager.register_worker()

    async def beat(self, worker: int) -> None:
        await self._db.run(_BEAT, {"worker": worker})

    async def leave(self, worker: int) -> None:
        await self.release(worker, kept=(), seconds=0)
        await (await self._manager()).unregister_worker(worker)

    async def take(self, worker: int, *, last_tries: bool) -> Ticket | None:
        lanes = self._lanes if last_tries else self._lanes[:-1]
        job = await (await self._manager()).fetch_job(lanes, worker)
        return _ticket(job) if job else None

    async def finish(self, ticket: Ticket) -> None:
        """Let the session's next job begin. Whoever sees the end may, so it can be gone by now."""
        await self._db.run("DELETE FROM procrastinate_jobs WHERE id = :id", {"id": ticket.number})

    async def release(self, worker: int, *, kept: Collection[int], seconds: float) -> None:
        """Give back all of a worker's jobs but those with these numbers, for after a while."""
        await self._db.run(_RELEASE, {"worker": worker, "kept": [*kept], "seconds": seconds})

    async def charge(self, ticket: Ticket, *, is_last: bool) -> None:
        """Count a try as failed, and queue the next, unless someone else has done so."""
        values = {"number": ticket.number, "tries": ticket.tries, "worker": ticket.worker}
        await self._db.run(_CHARGE, {**values, "queue": self._last_lane if is_last else self._lane})

    async def orphans(self) -> Iterable[Ticket]:
        """Return the jobs of workers that have been silent for too long.

        Those of a worker that has been so since the database restarted go back with no blame.
        """
        await self._db.run(_EXCUSE, {"lanes": self._lanes})
        manager, found = await self._manager(), list[Ticket]()
        for lane in self._lanes:
            jobs = await manager.get_stalled_jobs(queue=lane, seconds_since_heartbeat=self.patience)
            found += map(_ticket, jobs)
        return found

    async def _manager(self) -> "JobManager":
        if self._made is None:
            from qi_core.workers._connector import manager_on

            self._made = await manager_on(self._backend)
        return self._made


def _ticket(job: "procrastinate.jobs.Job") -> Ticket:
    assert job.id is not None, "it came from the table"
    id, session, order = (str(job.task_kwargs[key]) for key in ("id", "session", "order"))
    return Ticket(job.id, id, session, order, job.lock, job.worker_id, job.attempts)
