"""The handle on a turn in progress, and the task that owns the turn."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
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
        prompt: str,
        session: Session,
        feed: Feed,
        limits: Limits,
        make_turn: Callable[[], Awaitable[Turn]],
    ) -> None:
        self._session = session
        self._feed = feed
        self._limits = limits
        self._begun = asyncio.Event()
        self._looping = False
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
            if self._looping:
                self._task.cancel()

    async def result(self) -> Result:
        """Wait for the end of the turn. Events that were not read by now are dropped."""
        self._feed.reader.close(discard=True)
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

    async def _own(self, prompt: str, make_turn: Callable[[], Awaitable[Turn]]) -> None:
        log, seconds = self._session._log, self._limits.hook_seconds
        try:
            async with log.hold():
                turn = await make_turn()
                status = await self._loop(turn) if await turn.begin(prompt) else "blocked"
            text, usage = turn.text, turn.usage()
        except Exception as error:
            if isinstance(error, QiError) and log.stored:
                error.session_id = log.id
            self._outcome = error
            failed = TurnFailed(session_id=log.id, error=type(error).__name__, message=str(error))
            await self._feed.close(failed, seconds)
        else:
            ended = TurnEnd(session_id=log.id, status=status, text=text, usage=usage)
            await self._feed.close(ended, seconds)
            notices = tuple(self._feed.notices)
            self._outcome = Result(
                text=text, status=status, usage=usage, session=self._session, notices=notices
            )
        finally:
            self._feed.reader.close()
            self._begun.set()

    async def _loop(self, turn: Turn) -> Status:
        """Run the one part of a turn that an abort interrupts."""
        self._begun.set()
        status: Status = "aborted"
        try:
            self._looping = True
            try:
                if not self._aborted:
                    status = await turn.loop()
            finally:
                self._looping = False
                while self._task.uncancel():
                    continue
        except asyncio.CancelledError:
            pass
        except Exception:
            with suppress(StoreError):  # the first failure is the one to report
                await turn.salvage()
            raise
        await turn.salvage()
        return status
