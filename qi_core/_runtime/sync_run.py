"""The blocking form of `Run`, for code that has no event loop."""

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
    """Wraps `runtime.stream(...)` or `runtime.stream_resume(...)` for a plain `with` and `for`.

    Any thread may call the methods. The turn keeps running while the caller handles an event.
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
        """The session that the run was given, or else the one that was reserved for it."""
        return self._run.session

    @property
    def queued(self) -> Sequence[str]:
        """The text of each steering message and follow-up that has not been sent yet."""
        return sync(_on_loop(lambda: self._run.queued))

    @property
    def accepts_input(self) -> bool:
        """Whether `steer` and `follow_up` still work. They do until the run ends or is aborted."""
        return self._run.accepts_input

    def steer(self, prompt: str | Prompt) -> None:
        """Send a message with the model's next request, as `Run.steer` does."""
        sync(_on_loop(self._run.steer, prompt))

    def follow_up(self, prompt: str | Prompt) -> None:
        """Queue a prompt to run once the turn has completed, as `Run.follow_up` does."""
        sync(_on_loop(self._run.follow_up, prompt))

    def withdraw(self) -> Sequence[Prompt]:
        """Take back the messages that are still queued, as `Run.withdraw` does."""
        return sync(_on_loop(self._run.withdraw))

    def abort(self) -> Sequence[str]:
        """Stop the turn, as `Run.abort` does, and return the messages that are still queued."""
        return sync(_on_loop(self._run.abort))

    def result(self) -> Result[T]:
        """Block until the run has ended, and return its result or raise its failure."""
        return sync(self._run.result())


async def _on_loop(method: Callable[..., R], *arguments: object) -> R:
    return method(*arguments)
