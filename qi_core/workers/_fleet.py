"""The side that asks for turns."""

import asyncio
from collections.abc import Sequence
from typing import Unpack

from qi_core._limits import Limits
from qi_core._messages import Prompt
from qi_core._runtime.options import check_prompt, check_types
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._session_manager.manager import Sessions
from qi_core._store import SESSION_ID
from qi_core.errors import InvalidInput
from qi_core.stores import PostgresStore
from qi_core.workers import _order
from qi_core.workers._job import Job
from qi_core.workers._order import JobOptions
from qi_core.workers._queue import Queue


class Fleet:
    """Sends turns to the workers of one queue. It needs no model, and holds only the store.

    A method that takes a session takes a `Session` of that store, or an exact id. Of `limits`,
    those on a prompt apply.
    """

    def __init__(
        self, store: PostgresStore, *, queue: str = "default", limits: Limits | None = None
    ) -> None:
        check_types(limits=limits)
        self._queue = Queue(store, queue)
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
    ) -> Job:
        """Queue a turn after the session's other jobs; by default, in a new session.

        Args:
            session: If it was moved, the turn branches there, and the move is used up.
            id: The job's; by default, a new one. A session runs each id once, so with one of your
                own, and a session that is stored, it is safe to submit again after an error.
            model, thinking, budget, output_schema: As for `Runtime.stream`. A model is a name.
            context: Any JSON, for the function that builds the runtime and as `ctx.context`.
        """
        checked = check_prompt(prompt, self._limits)
        if session is None and id is not None:
            raise InvalidInput("An id= holds within one session. Give session= too.")
        session = self._sessions.reserve() if session is None else session
        return await self._add(checked, session, id, options)

    async def resume(
        self, session: Session | str, *, id: str | None = None, **options: Unpack[JobOptions]
    ) -> Job:
        """Queue what `Runtime.resume` does. The options are those of `submit`."""
        return await self._add(None, session, id, options)

    def job(self, session: Session | str, id: str) -> Job:
        """Return the handle of a job that any process has submitted. This reads nothing."""
        if not (isinstance(id, str) and SESSION_ID.fullmatch(id)):
            raise InvalidInput(
                f"{id!r:.140} is not a job id. Use up to 128 letters, digits, '.', '_' and '-', "
                "starting with a letter or digit."
            )
        return Job(self._queue, self._sessions._id(session), id, self._limits)

    async def jobs(self, session: Session | str) -> Sequence[Job]:
        """Return a session's jobs that are running or waiting, in their order."""
        found = await self._queue.of_session(await self._queue.unread(self._sessions._id(session)))
        return [self.job(session, id) for id in dict(found)]

    async def _add(
        self, prompt: Prompt | None, session: Session | str, id: str | None, options: JobOptions
    ) -> Job:
        job = self.job(session, entry_format.new_id() if id is None else id)
        held = session._log if isinstance(session, Session) else None
        position = {"current": held.current} if held and held.current != held.tree.leaf else {}
        order = await asyncio.to_thread(_order.write, prompt, options, position, self._limits)
        if held:
            await held.save()
        log = await self._queue.unread(job.session_id)
        if held:
            held.adopt_header(log.header)
        log.check_not_trashed()
        if log.owner_key:
            raise InvalidInput(
                f"Session {log.id} works only for its owner. Submit to {log.header['owner']}."
            )
        await self._queue.add(log, job.id, order)
        if held and position:
            held.start_from(held.tree.leaf)
        return job
