"""The side that runs turns.

procrastinate's own worker is not used: it stops at the first database error, its heartbeat stops
while it drains, and after a stall it would finish a job that another worker is running.
"""

import asyncio
import math
import time
from contextlib import suppress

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
from qi_core.workers._attempt import Build, attempt, logger
from qi_core.workers._queue import POLL_SECONDS, Queue, Ticket

_BLAMELESS = (StoreUnavailable, SessionBusy, Conflict, StoreTooNew)
"""These say nothing about the job, and so use up none of its tries."""

_LEAVE_SECONDS = 2


class Worker:
    """Runs the jobs of one queue, several at once, and takes over those of workers that died.

    Args:
        store: Where the sessions and the queue are.
        build: A function, plain or async, of the job's `Session` and its `context`. It returns
            a `Runtime`, which is closed after the turn, or any async context manager that gives
            one. Its own store is not used.
        queue: The name that a `Fleet` submits to.
        concurrency: How many turns it runs at once.
        tries: How often a job may take a worker down with it before it fails with `JobLost`.
    """

    def __init__(
        self,
        store: PostgresStore,
        build: Build,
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
        if not all(type(it) is int and it > 0 for it in (concurrency, tries)):
            raise ConfigError("Give concurrency and tries as whole numbers above zero.")
        self._queue = Queue(store, queue)
        self._build = build
        self._concurrency = concurrency
        self._tries = tries
        self._running: dict[asyncio.Task[None], Ticket] = {}
        self._stirred = asyncio.Event()
        self._deadline: float | None = None
        self._drain: asyncio.Timeout | None = None
        self._started = False
        self._beaten = self._steady_since = -math.inf

    async def run(self) -> None:
        """Work until `stop`. Cancelling this is like `stop(timeout=0)`.

        A database that is down raises `StoreUnavailable` at the start, and is waited for later.
        """
        if self._started:
            raise ConfigError("A Worker runs once. Make a new one.")
        self._started = True
        id = await self._queue.join()
        logger.info("Worker %d is ready.", id)
        try:
            # A call to a database that is down must not hold up the deadline.
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._drain:
                    if self._deadline is None:
                        await self._work(id)
        finally:
            self._drain = None
            await uninterrupted(self._leave(id))

    def stop(self, *, timeout: float = 25) -> None:
        """Take no more jobs. Turns still running after `timeout` seconds go on at another worker.

        Call it on the worker's event loop. A second call can only shorten the time.
        """
        self._deadline = min(
            self._deadline or math.inf, asyncio.get_running_loop().time() + timeout
        )
        if self._drain and not self._drain.expired():
            self._drain.reschedule(self._deadline if self._running else 0)
        self._stirred.set()

    async def _work(self, id: int) -> None:
        trouble = None
        while self._deadline is None or self._running:
            self._stirred.clear()
            try:
                if time.monotonic() >= self._beaten + self._queue.patience / 4:
                    await self._beat(id)
                if await self._take(id):
                    continue
                trouble = None
            except StoreError as error:
                if str(error) != trouble:
                    logger.warning("%s Worker %d keeps trying.", trouble := str(error), id)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._stirred.wait()

    async def _beat(self, id: int) -> None:
        """Show that this worker is alive, and put back the jobs that no one is running."""
        queue = self._queue
        await queue.beat(id)
        before, self._beaten = self._beaten, time.monotonic()
        if self._beaten - before > queue.patience * 3 / 4:
            # If it was the database that was away, the others could not show it either.
            self._steady_since = self._beaten
        # An attempt that fails just ends. So this also finds a job whose fetch was never answered.
        kept = [ticket.number for ticket in self._running.values()]
        await queue.release(id, kept=kept, seconds=queue.patience / 4)
        if self._beaten - self._steady_since >= queue.patience:
            for ticket in await queue.orphans():
                logger.warning("Job %s of session %s has lost its worker.", *_names(ticket))
                await self._charge(ticket)

    async def _take(self, id: int) -> bool:
        if self._deadline is not None or len(self._running) >= self._concurrency:
            return False
        has_suspect = any(0 < it.tries == self._tries - 1 for it in self._running.values())
        if ticket := await self._queue.take(id, last_tries=not has_suspect):
            task = asyncio.create_task(self._attend(ticket), name=f"qi job {ticket.id}")
            self._running[task] = ticket
            task.add_done_callback(self._ended)
        return bool(ticket)

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._stirred.set()

    async def _attend(self, ticket: Ticket) -> None:
        try:
            logger.info("Job %s of session %s: %s.", *_names(ticket), await self._outcome(ticket))
            await self._queue.finish(ticket)
        except _BLAMELESS as error:
            logger.info("Job %s of session %s goes back in the queue. %s", *_names(ticket), error)
        except Exception:
            logger.exception("A try at job %s of session %s has failed.", *_names(ticket))
            with suppress(StoreError):
                await self._charge(ticket)

    async def _outcome(self, ticket: Ticket) -> str:
        if ticket.tries > self._tries:
            return "dropped, since not even its failure could be stored"
        with suppress(SessionNotFound):
            # Its entries are read only with the lease, and so not in vain while it is busy.
            log = await self._queue.unread(ticket.session)
            if self._queue.lock(log) == ticket.lock:
                return await attempt(log, ticket, self._build, self._tries)
        return "dropped, since the session is deleted or in the trash"

    async def _charge(self, ticket: Ticket) -> None:
        await self._queue.charge(ticket, is_last=ticket.tries + 2 == self._tries)

    async def _leave(self, id: int) -> None:
        if tasks := [*self._running]:
            logger.info("Worker %d hands back %d unfinished job(s).", id, len(tasks))
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_LEAVE_SECONDS)
        try:
            async with asyncio.timeout(_LEAVE_SECONDS):
                await self._queue.leave(id)
        except (StoreError, TimeoutError):
            logger.warning("Worker %d cannot reach the database. The others will notice.", id)


def _names(ticket: Ticket) -> tuple[str, str]:
    return ticket.id, ticket.session
