"""A `Run` for code that has no event loop."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, Self, TypeVar

from qi_core._messages import Prompt
from qi_core._runtime.run import Result, Run, T
from qi_core._session.session import Session
from qi_core._util.sync import sync
from qi_core.errors import InvalidInput
from qi_core.events import Event

R = TypeVar("R")


class SyncRun(Generic[T]):
    """Makes a `with` of `runtime.stream(...)` or `runtime.stream_resume(...)`.

    It has the methods of `Run`, which any thread may call. The turn goes on between two events.
    """

    def __init__(self, stream: AbstractAsyncContextManager[Run[T]]) -> None:
        self._stream = stream
        self._entered: Run[T] | None = None

    @property
    def _run(self) -> Run[T]:
        if self._entered is None:
            raise InvalidInput(
                "This run has not started. Write `with runtime.stream_sync(...) as run`."
            )
        return self._entered

    def __enter__(self) -> Self:
        self._entered = sync(self._stream.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        sync(self._stream.__aexit__(kind, error, traceback))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := sync(anext(self._run, None))) is None:
            raise StopIteration
        return event

    @property
    def session(self) -> Session:
        """The one that was given, or else the one that was reserved for the turn."""
        return self._run.session

    def steer(self, prompt: str | Prompt) -> None:
        """Have a message reach the model with its next request, as `Run.steer` does."""
        sync(_call(self._run.steer, prompt))

    def follow_up(self, prompt: str | Prompt) -> None:
        """Queue a prompt for when the turn has completed, as `Run.follow_up` does."""
        sync(_call(self._run.follow_up, prompt))

    def abort(self) -> Sequence[str]:
        """Stop the turn, as `Run.abort` does, and return the messages that are still queued."""
        return sync(_call(self._run.abort))

    def result(self) -> Result[T]:
        """Block until the run has ended, and return how; or raise its failure."""
        return sync(self._run.result())


async def _call(method: Callable[..., R], *arguments: object) -> R:
    return method(*arguments)
