"""The client's side of the queue: `Fleet` submits jobs, and `Job` follows one."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, Unpack, cast

from qi_core import Entry, Limits, Prompt, Result, Session, Sessions, TurnStatus, errors
from qi_core._runtime.internal import check_job_prompt, check_limits
from qi_core._session.jobs import (
    JobLog,
    check_job_id,
    check_job_session,
    new_job_id,
    prepare_for_job,
    read_identity,
    return_to_leaf,
    usage_of,
)
from qi_core.errors import InvalidInput, JobLost, QiError, StoreUnavailable
from qi_core.stores import PostgresStore
from qi_core.workers._payload import BranchPoint, JobOptions, encode_payload
from qi_core.workers._queue import POLL_SECONDS, JobRow, Queue

_OUTAGE_SECONDS = 120
"""How long `result` and `entries` keep retrying while the database is down."""
_QUEUE_CHECK_SECONDS = 5
"""How often `result` and `entries` check that an unfinished job is still in the queue."""
_RELEASE_POLLS = 50
"""How many times to check whether the worker of a job that has ended has freed the session."""


class Fleet:
    """A client that submits turns to the workers of one queue.

    A fleet needs no model, and holds only the store. Where a method takes a session, give it a
    `Session` of that store, or an exact id.

    Args:
        store: The store that holds the sessions and the queue.
        queue: The name of the queue, which a `Worker` must also be given.
        limits: Only the limits on a prompt apply. They are checked before a job is queued.
    """

    def __init__(
        self, store: PostgresStore, *, queue: str = "default", limits: Limits | None = None
    ) -> None:
        check_limits(limits)
        self._queue = Queue(store, queue)
        self._store = store
        self._limits = limits or Limits()
        self._sessions = Sessions(store)

    @property
    def sessions(self) -> Sessions:
        """The sessions of the store."""
        return self._sessions

    async def submit(
        self,
        prompt: str | Prompt,
        *,
        session: Session | str | None = None,
        id: str | None = None,
        **options: Unpack[JobOptions],
    ) -> "Job":
        """Queue a turn, to run after the session's other jobs.

        Args:
            session: By default, a new session. After `Session.move_to`, this turn branches at that
                entry, and the `Session` returns to its leaf.
            id: The job's id, which is random by default. A session runs each id only once. So with
                your own id and a stored session, it is safe to submit again after an error.
            model, thinking, budget, output_schema: As for `Runtime.stream`, except that the model
                must be a name.
            instructions, model_options: As for `Runtime.stream`.
            context: Any JSON. The worker passes it to the function that builds the runtime, and
                tools and hooks get it as `ctx.context`.
        """
        checked = check_job_prompt(prompt, self._limits)
        if session is None:
            if id is not None:
                raise InvalidInput("A job's id= is unique only in one session. Give session= too.")
            session = self._sessions.reserve()
        return await self._enqueue(checked, session, id, options)

    async def resume(
        self, session: Session | str, *, id: str | None = None, **options: Unpack[JobOptions]
    ) -> "Job":
        """Queue a job that does what `Runtime.resume` does. The options are those of `submit`."""
        return await self._enqueue(None, session, id, options)

    def job(self, session: Session | str, id: str) -> "Job":
        """Return a handle on a job that any process has submitted. This does not read the store."""
        check_job_id(id)
        return Job(self._queue, check_job_session(self._store, session), id, self._limits)

    async def jobs(self, session: Session | str) -> Sequence["Job"]:
        """Return a session's running and waiting jobs, in the order in which they run."""
        identity = await read_identity(self._store, check_job_session(self._store, session))
        rows = await self._queue.jobs_of(identity)
        ids = dict.fromkeys(row.id for row in rows)  # an id may have been submitted twice
        return [self.job(session, id) for id in ids]

    async def _enqueue(
        self, prompt: Prompt | None, session: Session | str, id: str | None, options: JobOptions
    ) -> "Job":
        job = self.job(session, new_job_id() if id is None else id)
        branch_point = None
        if isinstance(session, Session) and session.current != session.leaf:
            branch_point = BranchPoint(session.current)
        # Before the session is stored, so that a job that is refused leaves nothing behind.
        payload = await asyncio.to_thread(
            encode_payload, prompt, options, branch_point, self._limits
        )
        identity = await prepare_for_job(self._store, session)
        await self._queue.add(identity, job.id, payload)
        if isinstance(session, Session) and branch_point:
            return_to_leaf(session)
        return job


class Job:
    """A handle on a turn that is queued, is running on a worker, or has ended.

    Get one from `Fleet`. The handle holds no resources: dropping it, or cancelling a wait, does not
    affect the turn. If the session has no job with this id, every method raises `InvalidInput`.
    """

    def __init__(self, queue: Queue, session_id: str, id: str, limits: Limits) -> None:
        self._queue = queue
        self._session_id = session_id
        self._id = id
        self._limits = limits

    def __repr__(self) -> str:
        return f"<Job {self._id} of session {self._session_id}>"

    @property
    def id(self) -> str:
        """The job's id, which is unique in its session. `Fleet.job` takes it with `session_id`."""
        return self._id

    @property
    def session_id(self) -> str:
        """The id of the session that the turn is in."""
        return self._session_id

    async def entries(self, *, after: str | None = None) -> AsyncIterator[Entry]:
        """Yield the turn's entries as they are stored, up to and including its `qi_core.job_end`.

        To continue after an interruption, pass the id of the last entry that you got as `after`.
        """
        next_position = None
        async with aclosing(self._poll()) as polls:
            async for job_log in polls:
                if next_position is None:
                    next_position = 0 if after is None else job_log.position_after(after)
                positions = job_log.positions()
                start = max(positions.start, next_position)
                for entry in job_log.session.entries[start : positions.stop]:
                    yield entry
                next_position = max(positions.stop, next_position)

    async def result(self) -> Result[Any]:
        """Wait for the job to end, and return or raise what `Runtime.run` would have.

        After two minutes without the database this raises `StoreUnavailable`, as `entries` does.
        """
        async for job_log in self._poll():
            ending = job_log.ending()
        assert ending, "polling stops only when the job has ended"
        if ending.status == "failed":
            error = _error_class(ending.error)(ending.message)
            error.session_id = self._session_id
            raise error
        return Result(
            text=ending.text,
            status=cast(TurnStatus, ending.status),
            usage=usage_of(ending),
            session=job_log.session,
            notices=tuple(ending.notices),
            unsent=tuple(job_log.unsent_steering().values()),
            output=ending.output,
            build_messages=await job_log.message_builder(),
        )

    async def steer(self, prompt: str) -> None:
        """Send a message with the model's next request, whichever worker runs the turn.

        If the message is too late, either this raises `InvalidInput`, or the message is in the
        result's `unsent`.
        """
        if not isinstance(prompt, str):
            raise InvalidInput(f"The message is a {type(prompt).__name__}. Give it as one string.")
        check_job_prompt(prompt, self._limits)
        job_log = await self._open()
        message_id = None if job_log.ending() else await job_log.post_steering(prompt)
        await job_log.catch_up()
        if job_log.ending():
            await job_log.read_inbox()
            if message_id is None or message_id in job_log.unsent_steering():
                raise InvalidInput("This job is over. Submit the message as a new job's prompt.")

    async def abort(self) -> Sequence[str]:
        """Ask the turn to stop, and to keep what it has done. A job that is waiting will not start.

        Returns the steering messages that are not in the session, even if the job has failed.
        """
        job_log = await self._open()
        if not job_log.ending():
            await job_log.post_abort()
            await self._queue.offer_to_any_worker(job_log.session_identity, self._id)
        await job_log.catch_up()
        await job_log.read_inbox()
        return tuple(job_log.unsent_steering().values())

    async def _open(self) -> JobLog:
        job_log = await JobLog.open(self._queue.store, self._session_id, self._id)
        if not await self._exists(job_log):
            raise InvalidInput(
                f"Session {self._session_id} has no job {self._id}, queued or ended. "
                "Check the id, or submit it again."
            )
        return job_log

    async def _exists(self, job_log: JobLog) -> bool:
        """Return whether the job is in the queue or has ended."""
        job_log.check_not_trashed()
        if job_log.ending():
            return True
        rows = await self._queue.jobs_of(job_log.session_identity)
        if any(row.id == self._id for row in rows):
            return True
        # A job leaves the queue after its ending is stored, which may have happened just now.
        await job_log.catch_up()
        return job_log.ending() is not None

    async def _poll(self) -> AsyncGenerator[JobLog, None]:
        """Yield the job's log after each read. The last read has all that a result needs."""
        job_log = None
        queue_checked_at = database_reached_at = time.monotonic()
        while True:
            try:
                if job_log is None:
                    job_log = await self._open()
                    queue_checked_at = time.monotonic()
                else:
                    await job_log.catch_up()
                has_ended = job_log.ending() is not None
                if has_ended:
                    await job_log.read_inbox()
                    await job_log.read_subagents()
                    await self._wait_for_release(job_log)
                elif time.monotonic() > queue_checked_at + _QUEUE_CHECK_SECONDS:
                    if not await self._exists(job_log):
                        raise JobLost(f"Job {self._id} has left the queue. See the workers' logs.")
                    queue_checked_at = time.monotonic()
            except StoreUnavailable:
                if time.monotonic() > database_reached_at + _OUTAGE_SECONDS:
                    raise
            else:
                yield job_log
                if has_ended:
                    return
                database_reached_at = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)

    async def _wait_for_release(self, job_log: JobLog) -> None:
        """Give the worker a moment to free the session, which the caller may want to use next."""
        running = JobRow(self._id, is_claimed=True)
        with suppress(StoreUnavailable):
            for _ in range(_RELEASE_POLLS):
                if running not in await self._queue.jobs_of(job_log.session_identity):
                    return
                await asyncio.sleep(POLL_SECONDS / 10)


def _error_class(name: str) -> type[QiError]:
    """Return the class with which to raise a stored failure again."""
    # A later release may store a name that is unknown here, and RewindConflict takes no message.
    if name not in errors.__all__ or name == "RewindConflict":
        return QiError
    return cast(type[QiError], getattr(errors, name))
