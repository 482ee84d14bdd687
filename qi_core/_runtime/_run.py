"""The handle on a turn in progress, and the task that owns the turn."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Self

import attrs

from qi_core._limits import Limits
from qi_core._messages import Status, Usage
from qi_core._runtime._feed import Feed
from qi_core._runtime._turn import Turn
from qi_core._session import Session
from qi_core._tasks import uninterrupted
from qi_core.errors import QiError, StoreError
from qi_core.events import Event, TurnEnd, TurnFailed

MakeTurn = Callable[[Callable[[], None]], Awaitable[Turn]]
"""Makes the turn, given a function that raises CancelledError once the run is aborted."""


@attrs.frozen(kw_only=True)
class Result:
    """How a turn ended. A turn that fails raises a `QiError` instead."""

    text: str
    """The model's answer. If the turn was aborted, as much of it as had come."""
    status: Status
    usage: Usage
    """That of this turn alone."""
    session: Session
    notices: Sequence[str]
    """The text of each `Notice`, for callers that read no events."""


class Run:
    """A turn in progress. Iterate over it for its events.

    The turn has a task of its own, so it is safe to leave the loop, or to yield from inside it.
    A failure is raised once: by the iteration, by `result`, or else on leaving the `async with`.
    """

    def __init__(
        self,
        prompt: str | None,
        session: Session,
        feed: Feed,
        limits: Limits,
        make_turn: MakeTurn,
    ) -> None:
        self._session = session
        self._feed = feed
        self._limits = limits
        self._begun = asyncio.Event()
        self._turn: Turn | None = None
        self._abortable = False
        self._aborted = False
        self._outcome: Result | Exception | None = None
        self._reported = False
        self._task = asyncio.create_task(self._own(prompt, make_turn), name=f"qi {session.id}")

    @property
    def session(self) -> Session:
        return self._session

    def abort(self) -> None:
        """Stop the model and the tools. The turn stores what it has, and ends as `aborted`."""
        if not self._aborted:
            self._aborted = True
            # From one of the turn's own hooks, a cancellation could land after the turn.
            if self._abortable and asyncio.current_task(self._task.get_loop()) is not self._task:
                self._task.cancel()

    async def result(self) -> Result:
        """Wait for the end of the turn, whether or not its events are being read."""
        self._feed.reader.unbind()
        await asyncio.wait([self._task])
        self._reported = True
        if isinstance(self._outcome, Result):
            return self._outcome
        raise self._outcome or asyncio.CancelledError

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event = await self._feed.reader.get()
        if event is None:
            self._raise_failure()
            raise StopAsyncIteration
        return event

    def _raise_failure(self) -> None:
        if isinstance(self._outcome, Exception) and not self._reported:
            self._reported = True
            raise self._outcome

    async def _wait_until_begun(self) -> None:
        """Return once the prompt is in the session, or raise what kept it out."""
        await self._begun.wait()
        if self._task.done():
            self._raise_failure()

    async def _close(self) -> None:
        self.abort()
        if not self._task.done():
            await uninterrupted(asyncio.wait([self._task]))

    def _check_abort(self) -> None:
        """A tool or a hook can swallow the cancellation, so the turn asks before it acts."""
        if self._aborted:
            raise asyncio.CancelledError

    async def _own(self, prompt: str | None, make_turn: MakeTurn) -> None:
        log, seconds = self._session._log, self._limits.hook_seconds
        try:
            async with AsyncExitStack() as lease:
                try:
                    status = await self._until_aborted(prompt, make_turn, lease)
                except Exception:
                    with suppress(StoreError):  # the first failure is the one to report
                        await self._salvage()
                    raise
                await self._salvage()
            text, usage = (self._turn.text, self._turn.usage()) if self._turn else ("", Usage())
        except Exception as error:
            if isinstance(error, QiError) and log.stored:
                error.session_id = log.id
            self._outcome = error
            failed = TurnFailed(session_id=log.id, error=type(error).__name__, message=str(error))
            await self._feed.close(log.id, failed, seconds)
        else:
            ended = TurnEnd(session_id=log.id, status=status, text=text, usage=usage)
            await self._feed.close(log.id, ended, seconds)
            notices = tuple(self._feed.notices)
            self._outcome = Result(
                text=text, status=status, usage=usage, session=self._session, notices=notices
            )
        finally:
            self._feed.reader.close()
            self._begun.set()

    async def _until_aborted(
        self, prompt: str | None, make_turn: MakeTurn, lease: AsyncExitStack
    ) -> Status:
        """Do the part that an abort interrupts: all but the last entry and freeing the session."""
        self._abortable = True
        try:
            self._check_abort()
            await lease.enter_async_context(self._session._log.hold())
            self._turn = await make_turn(self._check_abort)
            if status := await self._turn.begin(prompt):
                return status
            self._begun.set()
            return await self._turn.loop()
        except asyncio.CancelledError:
            # Once the answer is there, an abort only spares the wait for a summary.
            return "completed" if self._turn and self._turn.answered else "aborted"
        finally:
            self._abortable = False
            while self._task.uncancel():
                continue

    async def _salvage(self) -> None:
        if self._turn:
            await self._turn.salvage()
