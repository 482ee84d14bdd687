"""The worker's side of the queue: the loop that claims jobs, sends heartbeats and drains.

procrastinate's own worker is not used, for three reasons. It stops at the first database error,
its heartbeat stops while it drains, and after a stall it would mark a job as finished while another
worker is running the job.
"""

import asyncio
import math
import time
from contextlib import suppress

from qi_core._session.jobs import JobLog
from qi_core._util.aio import uninterrupted
from qi_core.errors import (
    ConfigError,
    Conflict,
    SessionBusy,
    SessionNotFound,
    StoreError,
    StoreTooNew,
    StoreUnavailable,
)
from qi_core.stores import PostgresStore
from qi_core.workers._attempt import RuntimeFactory, attempt_job, logger
from qi_core.workers._queue import POLL_SECONDS, ClaimedJob, Queue

_NOT_THE_JOBS_FAULT = (StoreUnavailable, SessionBusy, Conflict, StoreTooNew)
"""The errors that say nothing about a job, and so use up none of its tries."""

_SHUTDOWN_SECONDS = 2
"""How long a worker that is exiting waits for its cancelled jobs, and then for the database."""


class Worker:
    """Runs the jobs of one queue, several at once, and takes over the jobs of workers that died.

    Args:
        store: The store that holds the sessions and the queue.
        build: A plain or async function that takes the job's `Session` and its `context`. It
            returns a `Runtime`, which is closed after the turn, or any async context manager that
            gives one. The runtime's own store is not used.
        queue: The name of the queue that a `Fleet` submits to.
        concurrency: The most turns that the worker runs at once.
        tries: How many times a job's worker may die or stall before the job fails with `JobLost`.
    """

    def __init__(
        self,
        store: PostgresStore,
        build: RuntimeFactory,
        *,
        queue: str = "default",
        concurrency: int = 16,
        tries: int = 3,
    ) -> None:
        if not callable(build):
            raise ConfigError(
                f"A Worker takes a function that builds a Runtime, not a {type(build).__name__}. "
                "To share one runtime, pass lambda session, context: nullcontext(runtime)."
            )
        if not all(type(count) is int and count > 0 for count in (concurrency, tries)):
            raise ConfigError("Give concurrency and tries as whole numbers above zero.")
        self._queue = Queue(store, queue)
        self._build = build
        self._concurrency = concurrency
        self._max_tries = tries
        self._running: dict[asyncio.Task[None], ClaimedJob] = {}
        self._wake_up = asyncio.Event()
        """Set when a job ends or `stop` is called, so that the loop need not wait for a poll."""
        self._stop_deadline: float | None = None
        """When running jobs are handed back, in the event loop's time. None until `stop`."""
        self._drain_timeout: asyncio.Timeout | None = None
        self._has_started = False
        self._last_heartbeat = -math.inf
        self._connected_since = -math.inf
        """When the current series of heartbeats with no long gap began."""

    async def run(self) -> None:
        """Run jobs until `stop` is called. Cancelling this is like `stop(timeout=0)`.

        If the database is down at the start, this raises `StoreUnavailable`. If it goes down later,
        the worker waits for it.
        """
        if self._has_started:
            raise ConfigError("A Worker runs once. Make a new one.")
        self._has_started = True
        worker_id = await self._queue.register_worker()
        logger.info("Worker %d is ready.", worker_id)
        try:
            # The timeout covers the whole loop, so a database that hangs cannot delay the exit.
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._drain_timeout:
                    if self._stop_deadline is None:
                        await self._poll_queue(worker_id)
        finally:
            self._drain_timeout = None
            await uninterrupted(self._shut_down(worker_id))

    def stop(self, *, timeout: float = 25) -> None:
        """Stop taking jobs. A turn still running after `timeout` seconds resumes on another worker.

        Call this on the worker's event loop. A second call can only shorten the time.
        """
        deadline = asyncio.get_running_loop().time() + timeout
        self._stop_deadline = min(self._stop_deadline or math.inf, deadline)
        if self._drain_timeout and not self._drain_timeout.expired():
            self._drain_timeout.reschedule(self._stop_deadline if self._running else 0)
        self._wake_up.set()

    async def _poll_queue(self, worker_id: int) -> None:
        """Send heartbeats and start jobs, until the worker is stopped and its jobs have ended."""
        logged_error = None
        while self._stop_deadline is None or self._running:
            self._wake_up.clear()
            try:
                if time.monotonic() >= self._last_heartbeat + self._queue.lease_seconds / 4:
                    await self._send_heartbeat(worker_id)
                    await self._requeue_abandoned_jobs(worker_id)
                if await self._start_next_job(worker_id):
                    continue
                logged_error = None
            except StoreError as error:
                if str(error) != logged_error:
                    logged_error = str(error)
                    logger.warning("%s Worker %d keeps trying.", logged_error, worker_id)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._wake_up.wait()

    async def _send_heartbeat(self, worker_id: int) -> None:
        await self._queue.send_heartbeat(worker_id)
        now = time.monotonic()
        if now - self._last_heartbeat > self._queue.lease_seconds * 3 / 4:
            self._connected_since = now
        self._last_heartbeat = now

    async def _requeue_abandoned_jobs(self, worker_id: int) -> None:
        """Put back the jobs that are claimed, by this worker or a dead one, and are not running."""
        lease_seconds = self._queue.lease_seconds
        # An attempt that fails through no fault of the job just ends, and is put back here. So is a
        # job that was claimed by a statement whose answer never arrived.
        running_rows = [job.row_id for job in self._running.values()]
        await self._queue.release(worker_id, kept_rows=running_rows, delay=lease_seconds / 4)
        # After a gap in our own heartbeats, the database may have been down for the other workers
        # too. They get a whole lease to show that they are alive.
        if self._last_heartbeat - self._connected_since >= lease_seconds:
            for job in await self._queue.find_orphans():
                logger.warning("Job %s of session %s has lost its worker.", job.id, job.session_id)
                await self._retry(job)

    async def _start_next_job(self, worker_id: int) -> bool:
        """Claim a job and start a task for it, if there is room. Return whether one was started."""
        if self._stop_deadline is not None or len(self._running) >= self._concurrency:
            return False
        has_last_try = any(self._is_last_retry(job.failed_tries) for job in self._running.values())
        job = await self._queue.claim(worker_id, allow_last_try=not has_last_try)
        if job is None:
            return False
        task = asyncio.create_task(self._handle_job(job), name=f"qi job {job.id}")
        self._running[task] = job
        task.add_done_callback(self._forget_task)
        return True

    def _forget_task(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._wake_up.set()

    async def _handle_job(self, job: ClaimedJob) -> None:
        """Attempt a job, and then remove it from the queue or leave it for another attempt."""
        try:
            outcome = await self._attempt(job)
            logger.info("Job %s of session %s: %s.", job.id, job.session_id, outcome)
            await self._queue.remove(job)
        except _NOT_THE_JOBS_FAULT as error:
            logger.info(
                "Job %s of session %s goes back in the queue. %s", job.id, job.session_id, error
            )
        except Exception:
            logger.exception("A try at job %s of session %s has failed.", job.id, job.session_id)
            with suppress(StoreError):
                await self._retry(job)

    async def _attempt(self, job: ClaimedJob) -> str:
        """Run a job or drop it, and return the outcome in words for the worker's log."""
        if job.failed_tries > self._max_tries:
            return "dropped, since not even its failure could be stored"
        with suppress(SessionNotFound):
            # The entries are read only with the lease, so a busy session is not read for nothing.
            job_log = await JobLog.open_header(self._queue.store, job.session_id, job.id)
            # The lock differs if the job's session was deleted, and a new one has taken its id.
            if self._queue.lock_name(job_log.session_identity) == job.lock:
                return await attempt_job(job, job_log, self._build, self._max_tries)
        return "dropped, since the session is deleted or in the trash"

    async def _retry(self, job: ClaimedJob) -> None:
        await self._queue.retry(job, is_last_try=self._is_last_retry(job.failed_tries + 1))

    def _is_last_retry(self, failed_tries: int) -> bool:
        """Return whether a job has failed before, and has only one try left."""
        return failed_tries > 0 and failed_tries == self._max_tries - 1

    async def _shut_down(self, worker_id: int) -> None:
        """Cancel the running jobs, put them back in the queue, and unregister the worker."""
        if tasks := [*self._running]:
            logger.info("Worker %d hands back %d unfinished job(s).", worker_id, len(tasks))
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_SHUTDOWN_SECONDS)
        try:
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                await self._queue.unregister_worker(worker_id)
        except (StoreError, TimeoutError):
            logger.warning(
                "Worker %d cannot reach the database. Other workers will take over its jobs.",
                worker_id,
            )
