"""The handle on a turn in progress, and the task that owns the turn."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, Generic, Self, cast

import attrs

from qi_core._limits import Limits
from qi_core._messages import Prompt, TurnStatus, Usage
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.loop import Turn
from qi_core._runtime.options import check_prompt
from qi_core._runtime.queue import Controls, Queued, WorkerLink
from qi_core._session.session import Session
from qi_core._session.usage import BranchTotals
from qi_core._util.aio import uninterrupted
from qi_core._util.json import Json
from qi_core.errors import NoOutput, QiError, StoreError
from qi_core.events import Event, TurnEnd, TurnFailed

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T", covariant=True)


@attrs.frozen(kw_only=True)
class Result(Generic[T]):
    """How a run ended: as its last turn did. A turn that fails raises a `QiError` instead."""

    text: str
    """The model's answer. If the turn was cut short, as much of it as had come."""
    status: TurnStatus
    """`completed`; `paused` for a decision; `aborted`; `blocked` by a plugin; or `limit`."""
    usage: Usage
    """That of the turn from its prompt on, and of its follow-ups."""
    session: Session
    """Pass it as `session=` to go on with the conversation."""
    notices: Sequence[str]
    """The text of each `Notice`, for callers that read no events."""
    unsent: Sequence[str] = ()
    """The steering messages and follow-ups that the run did not get to."""
    _output: object = attrs.field(default=None, repr=False)

    @property
    def output(self) -> T:
        """The answer as the type in `output=`, or None without one.

        Raises `NoOutput` unless the status is `completed`.
        """
        if self.status != "completed":
            raise NoOutput(f"The turn ended as {self.status}, with no output. Check result.status.")
        return cast(T, self._output)


class Run(Generic[T]):
    """A turn in progress. Iterate over it for its events, and use it on its own event loop.

    The turn has a task of its own, so it is safe to leave the loop, or to yield from inside it.
    A failure is raised once: by the iteration, by `result`, or else on leaving the `async with`.
    """

    def __init__(
        self,
        prompt: Prompt | None,
        session: Session,
        feed: Feed,
        limits: Limits,
        make_turn: Callable[[Controls, Queued | None], Awaitable[Turn]],
        *,
        leased: bool = False,
        errand: WorkerLink | None = None,
    ) -> None:
        self._leased = leased
        """Whether the caller holds the session."""
        self._session = session
        self._feed = feed
        self._limits = limits
        self._make_turn = make_turn
        self._controls = Controls(errand)
        self._begun = asyncio.Event()
        self._turn: Turn | None = None
        self._earlier: list[Json] = []
        """The entries of the turns before a follow-up."""
        self._abortable = False
        self._outcome: Result[T] | Exception | None = None
        self._reported = False
        self._task = asyncio.create_task(self._own(prompt), name=f"qi {session.id}")

    @property
    def session(self) -> Session:
        """The one that was given, or else the one that was reserved for the turn."""
        return self._session

    def steer(self, prompt: str | Prompt) -> None:
        """Have a message reach the model with its next request, after the running step's tools.

        If the model answers first, the turn goes on. Of a `Prompt`, the text and the attachments
        count. Raises `InvalidInput` once the run is over.
        """
        given = check_prompt(prompt, self._limits)
        self._controls.add(Queued(Prompt(given.text, attachments=given.attachments), steers=True))

    def follow_up(self, prompt: str | Prompt) -> None:
        """Queue a prompt for when the turn has completed. It runs with the same options."""
        self._controls.add(Queued(check_prompt(prompt, self._limits), steers=False))

    @property
    def queued(self) -> Sequence[str]:
        """The text of each steering message and follow-up that has not been sent yet."""
        return tuple(message.text for message in self._controls.queue)

    @property
    def accepts_input(self) -> bool:
        """Whether `steer` and `follow_up` still work. They do until the run ends or is aborted."""
        return not (self._controls.aborted or self._controls.closed)

    def withdraw(self) -> Sequence[Prompt]:
        """Take back the messages that are still queued, and return them. The turn continues."""
        return self._controls.withdraw()

    def abort(self) -> Sequence[str]:
        """Stop the model and the tools. The turn stores what it has, and ends as `aborted`.

        Returns the messages that are still queued, also after the run has ended or failed.
        """
        self._stop()
        return self._controls.hand_back()

    def _stop(self) -> None:
        """Abort, and leave the queued messages in the session for its next run."""
        if not self._controls.aborted:
            self._controls.aborted = True
            # From one of the turn's own hooks, a cancellation could land after the turn.
            if self._abortable and asyncio.current_task(self._task.get_loop()) is not self._task:
                self._task.cancel()

    async def result(self) -> Result[T]:
        """Wait for the end of the run, whether or not its events are being read."""
        self._feed.reader.unbind()
        await asyncio.wait([self._task])
        self._reported = True
        if isinstance(self._outcome, Result):
            if self._controls.hands_back_at_end:
                self._controls.hand_back()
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
        self._stop()
        if not self._task.done():
            await uninterrupted(asyncio.wait([self._task]))

    async def _own(self, prompt: Prompt | None) -> None:
        log, seconds = self._session._log, self._limits.hook_timeout
        try:
            async with AsyncExitStack() as lease:
                try:
                    await self._until_aborted(prompt, lease)
                except Exception as error:
                    with suppress(StoreError):  # the first failure is the one to report
                        await self._store_ending(error)
                    raise
                await self._store_ending()
            ended, turn = self._ended(), self._turn
            used = BranchTotals.of([*self._earlier, *(turn.entries() if turn else ())]).usage()
        except Exception as error:
            if isinstance(error, QiError) and log.stored:
                error.session_id = log.id
            self._outcome = error
            failed = TurnFailed(session_id=log.id, error=type(error).__name__, message=str(error))
            await self._feed.close(log.id, failed, seconds)
        else:
            await self._feed.close(log.id, ended, seconds)
            self._outcome = Result(
                text=ended.text,
                status=ended.status,
                usage=used,
                session=self._session,
                notices=tuple(self._feed.notices),
                unsent=self._controls.unsent(),
                output=turn and turn.output,
            )
        finally:
            self._feed.reader.close()
            self._begun.set()

    async def _until_aborted(self, prompt: Prompt | None, lease: AsyncExitStack) -> None:
        """Do the part that an abort interrupts: all but the last entry and freeing the session."""
        controls, self._abortable = self._controls, True
        message = None if prompt is None else Queued(prompt, steers=False)
        try:
            controls.check_abort()
            if not self._leased:
                await lease.enter_async_context(self._session._log.hold())
            while True:
                self._turn = turn = await self._make_turn(controls, message)
                await (turn.begin(message) if message else turn.resume())
                if not turn.status:
                    self._begun.set()
                    await turn.loop()
                if turn.status != "completed" or controls.aborted or not controls.queue:
                    return
                # Steering that came too late for its turn is a prompt like any other.
                message = controls.steering() or controls.queue[0]
                self._feed.emit(self._ended())
                self._earlier, self._turn = self._earlier + turn.entries(), None
        except asyncio.CancelledError:
            return
        finally:
            controls.closed, self._abortable = True, False
            while self._task.uncancel():
                continue

    def _ended(self) -> TurnEnd:
        id, turn = self._session.id, self._turn
        if not turn:
            return TurnEnd(session_id=id, status="aborted", text="", usage=Usage())
        usage = BranchTotals.of(turn.entries()).usage()
        return TurnEnd(session_id=id, status=turn.status or "aborted", text=turn.text, usage=usage)

    async def _store_ending(self, error: Exception | None = None) -> None:
        controls = self._controls
        if controls.hands_back_at_end and not (error or controls.aborted):
            controls.hand_back()  # in the result
        await controls.finish()
        if self._turn:
            await self._turn.close(error)
