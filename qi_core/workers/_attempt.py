"""One worker's go at one job, from wherever the log says that it stands."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

from qi_core._json import Json
from qi_core._log import Log, peek
from qi_core._messages import Prompt
from qi_core._runtime._arguments import check_prompt
from qi_core._runtime._controls import Errand, Queued
from qi_core._runtime._run import Run
from qi_core._runtime._runtime import Runtime
from qi_core._session import Session
from qi_core._store import SessionStore
from qi_core._tasks import call_off_loop
from qi_core.errors import ConfigError, JobLost, QiError, SessionNotFound, StoreError
from qi_core.workers._order import Order
from qi_core.workers._queue import Ticket
from qi_core.workers._record import Record

Built = AbstractAsyncContextManager[Runtime]
Build = Callable[[Session, Any], Built | Awaitable[Built]]

logger = logging.getLogger("qi_core.workers")

_ABORT_SECONDS = 0.5
_BUSY_SECONDS = 1
"""Enough for a decision, or the job before, to free the session."""


async def attempt(store: SessionStore, ticket: Ticket, build: Build, tries: int) -> str:
    """See to it that the job's end is in its session, and return its status.

    After a cancellation or a StoreError it is not there, and another attempt goes on.
    """
    # The lease comes first, so that a session that is busy is not read in vain.
    log = Log(store, (await peek(store, ticket.session)).header, stored=True)
    async with log.hold(patience=_BUSY_SECONDS):
        record = Record(log, ticket.id)
        if not (end := record.end()):
            await record.read_inbox()
            end = _without_a_run(record, ticket, tries) or await _Turn(record, build).end(ticket)
            await log.append(end)
    return str(end["status"])


def _without_a_run(record: Record, ticket: Ticket, tries: int) -> Json | None:
    if record.is_aborted():
        return record.dropped()
    if record.is_superseded():
        return record.dropped("The turn was interrupted, and another prompt has taken its place.")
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

    async def end(self, ticket: Ticket) -> Json:
        """Run it, and return the entry of its result or its failure."""
        try:
            return await self._run(await asyncio.to_thread(Order.read, ticket.order))
        except QiError as error:
            # If it is this session that is not found, the append says so.
            if isinstance(error, StoreError) and not isinstance(error, SessionNotFound):
                raise
            return self._record.failed(error)
        except (Exception, SystemExit) as error:
            # The host's own error may hold a key, so only its type goes into the session.
            logger.exception("Job %s of session %s has failed.", ticket.id, ticket.session)
            text = f"The worker's code raised {type(error).__name__}. See its log."
            return self._record.failed(ConfigError(text))

    async def _run(self, order: Order) -> Json:
        log, prompt = self._record.log, None
        if not self._record.span():
            prompt = order.prompt
            if order.position:
                log.start_from(order.position["current"])
        session = Session(log)
        built = await call_off_loop(self._build, session, order.options.get("context"))
        async with built if hasattr(built, "__aenter__") else nullcontext(built) as runtime:
            if not isinstance(runtime, Runtime):
                raise ConfigError(
                    f"The worker's function returned {type(runtime).__name__}. Return a Runtime."
                )
            engine = runtime._engine
            async with engine.running(
                prompt and check_prompt(prompt, engine.limits),
                session,
                # One left in the background would run on a worker that nobody counts on.
                {**order.options, "wait_for_subagents": True},
                None,
                read=False,
                errand=Errand(self._record.id, self._steering),
            ) as run:
                watching = asyncio.create_task(self._watch(run))
                try:
                    result = await run.result()
                finally:
                    watching.cancel()
        return self._record.ended(result)

    async def _steering(self) -> Sequence[Queued]:
        await self._look()
        if self._record.is_aborted():
            raise asyncio.CancelledError
        new = {id: it for id, it in self._record.unsent().items() if id not in self._passed_on}
        self._passed_on |= new.keys()
        return [Queued(Prompt(text), steers=True, letter=id) for id, text in new.items()]

    async def _watch(self, run: Run[Any]) -> None:
        while not self._record.is_aborted():
            await asyncio.sleep(_ABORT_SECONDS)
            await self._look()
        run.abort()

    async def _look(self) -> None:
        with suppress(StoreError):  # if it lasts, the turn finds out at its next append
            await self._record.read_inbox()
