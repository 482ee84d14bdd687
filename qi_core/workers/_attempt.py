"""One worker's go at one job, from wherever the log says that it stands."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any

import attrs

from qi_core._runtime.internal import run_job
from qi_core._runtime.run import Result, Run
from qi_core._runtime.runtime import Runtime
from qi_core._runtime.turn_start import NEEDS_CONTEXT, had_context, last_turn
from qi_core._session.log import Log
from qi_core._session.session import Session
from qi_core._util.aio import call_off_loop, describe_error, is_own_cancellation
from qi_core._util.text_and_json import Json
from qi_core.errors import (
    ConfigError,
    HookError,
    InvalidInput,
    JobLost,
    QiError,
    SessionNotFound,
    StoreError,
    StoreTooNew,
    StoreUnavailable,
)
from qi_core.workers._order import Order
from qi_core.workers._queue import Ticket
from qi_core.workers._record import Record

Built = AbstractAsyncContextManager[Runtime]
Build = Callable[[Session, Any], Built | Awaitable[Built]]

logger = logging.getLogger("qi_core.workers")

_ABORT_SECONDS = 0.5
_START_SECONDS = 600
_BUSY_SECONDS = 1
"""Enough for a decision, or the job before, to free the session."""


async def attempt(log: Log, ticket: Ticket, build: Build, tries: int) -> str:
    """See to it that the job's end is in its session, and return its status.

    After a cancellation or a StoreError it is not there, and another attempt goes on.
    """
    async with log.hold(patience=_BUSY_SECONDS):
        record = Record(log, ticket.id)
        if not (end := record.end()):
            await record.read_inbox()
            try:
                order = await asyncio.to_thread(Order.read, ticket.order)
            except StoreTooNew as error:
                end = record.failed(error)
            else:
                end = _without_a_run(record, ticket, tries) or await _Turn(record, build).end(order)
            await log.append(end)
    return str(end["status"])


def _without_a_run(record: Record, ticket: Ticket, tries: int) -> Json | None:
    if record.is_aborted():
        return record.dropped("aborted")
    if record.is_superseded():
        why = "The turn was interrupted, and another prompt has taken its place."
        return record.dropped("aborted", why)
    if (reason := record.guards_stop()) is not None:
        return record.dropped("blocked", reason)
    if ticket.tries >= tries:
        return record.failed(
            JobLost(
                f"Job {ticket.id} is given up, since its worker died, stalled or could not store "
                f"it on each try ({tries}). See the workers' logs, and then resume the session."
            )
        )
    return None


class _Turn:
    def __init__(self, record: Record, build: Build) -> None:
        self._record = record
        self._build = build
        self._passed_on: set[str] = set()
        self._is_built = False
        self._starting = asyncio.timeout(_START_SECONDS)
        self._run: Run[Any] | None = None
        self._result: Result[Any] | None = None

    async def end(self, order: Order) -> Json:
        """Run it, and return the entry of its result or its failure."""
        record = self._record
        try:
            async with AsyncExitStack() as stack:
                await self._work(order, stack)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if is_own_cancellation(error):
                raise
            if self._result:  # the host's own clean-up cannot undo the turn
                notices = *self._result.notices, str(self._fit_to_store(error))
                return record.ended(attrs.evolve(self._result, notices=notices))
            if self._is_passing(error):
                raise
            if self._starting.expired() and record.is_aborted():
                return record.dropped("aborted")
            return record.failed(self._fit_to_store(error))
        if not self._result:
            raise StoreError("The worker's context manager has swallowed the turn's error.")
        return record.ended(self._result)

    async def _work(self, order: Order, stack: AsyncExitStack) -> None:
        watching = asyncio.create_task(self._watch())
        try:
            async with self._starting:
                run = self._run = await self._start(order, stack)
            if self._record.is_aborted():  # just as it began
                run.abort()
            self._result = await run.result()
        except asyncio.CancelledError as error:
            # An abort would close its calls and stop its subagents, where a crash leaves them open.
            if is_own_cancellation(error):
                self._record.log.failure = StoreError("The turn is handed to another worker.")
            raise
        finally:
            watching.cancel()

    async def _start(self, order: Order, stack: AsyncExitStack) -> Run[Any]:
        record, prompt = self._record, None
        if not record.span():
            prompt = order.prompt
            if order.position:
                record.log.start_from(order.position["current"])
            # Before the host's function is called, since that is given the context too.
            if not prompt and "context" not in order.options and had_context(last_turn(record.log)):
                raise InvalidInput(f"{NEEDS_CONTEXT} Every decision is kept.")
        session = Session(record.log)
        runtime = await call_off_loop(self._build, session, order.options.get("context"))
        if isinstance(built := runtime, AbstractAsyncContextManager):
            runtime = await stack.enter_async_context(built)
        if not isinstance(runtime, Runtime):
            raise ConfigError(
                f"The worker's function returned {type(runtime).__name__}. Return a Runtime."
            )
        self._is_built = True
        running = run_job(
            runtime,
            prompt,
            session,
            # One left in the background would run on a worker that nobody counts on.
            {**order.options, "wait_for_subagents": True},
            job_id=record.id,
            read_steering=self._steering,
        )
        return await stack.enter_async_context(running)

    def _is_passing(self, error: BaseException) -> bool:
        """Whether another attempt is called for. If the session is gone, the append says so."""
        kind = StoreError if self._is_built else StoreUnavailable
        return isinstance(error, kind) and not isinstance(error, SessionNotFound)

    def _fit_to_store(self, error: BaseException) -> QiError:
        """The host's own error may hold a key, so only its type goes into the session."""
        if self._starting.expired():
            return ConfigError(
                f"The turn had not begun after {_START_SECONDS} s. Check the worker."
            )
        cause = error.__cause__ if isinstance(error, HookError) else error
        if isinstance(error, QiError) and isinstance(cause, QiError | None):
            return error
        ids = self._record.id, self._record.log.id
        logger.error("Job %s of session %s has met an error.", *ids, exc_info=error)
        brief = f"{type(cause).__name__}. See the worker's log."
        if cause and cause is not error:
            return HookError(str(error).replace(describe_error(cause), brief))
        return ConfigError(f"The worker's code raised {brief}")

    async def _steering(self) -> dict[str, str]:
        await self._look()
        if self._record.is_aborted():
            raise asyncio.CancelledError
        new = {id: it for id, it in self._record.unsent().items() if id not in self._passed_on}
        self._passed_on |= new.keys()
        return new

    async def _watch(self) -> None:
        while not self._record.is_aborted():
            await asyncio.sleep(_ABORT_SECONDS)
            await self._look()
        if self._run:
            self._run.abort()
        elif not self._starting.expired():
            self._starting.reschedule(0)

    async def _look(self) -> None:
        with suppress(StoreError):  # if it lasts, the turn finds out at its next append
            await self._record.read_inbox()
