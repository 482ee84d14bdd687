"""The handle on a turn that runs elsewhere."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from qi_core._limits import Limits
from qi_core._runtime.options import check_prompt
from qi_core._runtime.run import Result
from qi_core._session import entry_format
from qi_core._session.log import Log
from qi_core._session.tree import Entry
from qi_core.errors import InvalidInput, JobLost, StoreUnavailable
from qi_core.workers._queue import POLL_SECONDS, Queue
from qi_core.workers._record import Record

_OUTAGE_SECONDS = 120
"""How long one who waits puts up with a database that is down."""
_CHECK_SECONDS = 5
"""How often they make sure that there is still something to wait for."""
_RELEASE_POLLS = 50


class Job:
    """A turn in the queue, on a worker, or ended. Get one from `Fleet`.

    It holds nothing: dropping it, or cancelling a wait, leaves the turn as it is. For an id that
    the session does not know, every method raises `InvalidInput`.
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
        """Unique within its session. With `session_id`, it is what `Fleet.job` takes."""
        return self._id

    @property
    def session_id(self) -> str:
        """The id of the session that the turn is in."""
        return self._session_id

    async def entries(self, *, after: str | None = None) -> AsyncIterator[Entry]:
        """Yield the turn's entries as they are stored, up to its `qi_core.job_end`.

        To go on after a break, pass the id of the last one that you had as `after`.
        """
        done = None
        async with aclosing(self._watch()) as records:
            async for record in records:
                tree, span = record.log.tree, record.span()
                if done is None and after is not None:
                    record.log.check_entry(after)
                    done = len(tree) - len(tree.after(after))
                for entry in tree.entries()[max(span.start, done or 0) : span.stop]:
                    yield entry
                done = max(span.stop, done or 0)

    async def result(self) -> Result[Any]:
        """Wait for the end, and return or raise what `Runtime.run` would have.

        After two minutes without the database this raises `StoreUnavailable`, as `entries` does.
        """
        [record] = {it async for it in self._watch()}
        end = record.end()
        assert end, "watching stops only there"
        return record.result(end)

    async def steer(self, prompt: str) -> None:
        """Have a message reach the model with its next request, on whichever worker.

        If it comes too late, this raises `InvalidInput`, or else the result has it in `unsent`.
        """
        if not isinstance(prompt, str):
            raise InvalidInput(f"The message is a {type(prompt).__name__}. Give it as one string.")
        check_prompt(prompt, self._limits)
        record = await self._open()
        letter = await self._post(record, entry_format.STEER, text=prompt)
        await record.log.catch_up()
        if record.end():
            await record.read_inbox()
            if letter is None or letter in record.unsent():
                raise InvalidInput("This job is over. Submit the message as the prompt of another.")

    async def abort(self) -> Sequence[str]:
        """Ask for the turn to stop, and keep what it has. One that waits will not begin.

        Returns the steering messages that are not in the session, also after a failure.
        """
        if await self._post(record := await self._open(), entry_format.ABORT):
            await self._queue.hurry(record.log, self._id)
        await record.log.catch_up()
        await record.read_inbox()
        return tuple(record.unsent().values())

    async def _post(self, record: Record, type: str, **fields: str) -> str | None:
        """Return the letter's id, or None if the job has ended."""
        if record.end():
            return None
        await record.inbox.create()
        return await record.inbox.post({"type": type, "job": self._id, **fields})

    async def _open(self) -> Record:
        record = Record(await Log.open(self._queue.store, self._session_id), self._id)
        if not await self._exists(record):
            raise InvalidInput(
                f"Session {self._session_id} has no job {self._id}, queued or ended. "
                "Check the id, or submit it again."
            )
        return record

    async def _exists(self, record: Record) -> bool:
        """A job leaves the queue after its end is stored, so look in that order."""
        record.log.check_not_trashed()
        if record.end() or self._id in dict(await self._queue.of_session(record.log)):
            return True
        await record.log.catch_up()
        return bool(record.end())

    async def _watch(self) -> AsyncGenerator[Record, None]:
        """Yield the record whenever it may have grown, and last when it is whole."""
        record, checked, reached = None, -math.inf, time.monotonic()
        while True:
            try:
                if record is None:
                    record, checked = await self._open(), time.monotonic()
                else:
                    await record.log.catch_up()
                if is_whole := bool(record.end()):
                    await self._settle(record)
                elif time.monotonic() > checked + _CHECK_SECONDS:
                    if not await self._exists(record):
                        raise JobLost(f"Job {self._id} has left the queue. See the workers' logs.")
                    checked = time.monotonic()
            except StoreUnavailable:
                if time.monotonic() > reached + _OUTAGE_SECONDS:
                    raise
            else:
                yield record
                if is_whole:
                    return
                reached = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)

    async def _settle(self, record: Record) -> None:
        """Read what else a result needs, and give the worker a moment to free the session."""
        await record.read_inbox()
        await record.log.read_subagents()
        with suppress(StoreUnavailable):
            for _ in range(_RELEASE_POLLS):
                if (self._id, True) not in await self._queue.of_session(record.log):
                    return
                await asyncio.sleep(POLL_SECONDS / 10)
