"""What asyncio makes hard: finishing work under cancellation, and mixed callables."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
ThreadOutcome = concurrent.futures.Future[tuple[Any, BaseException | None]]
"""What a function in a thread returned, and what it raised."""


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await the work to its end. A cancellation that arrives meanwhile is raised afterwards."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    async def run() -> T:
        try:
            return await work
        finally:
            # Sooner than a shield's callback would, by one trip through the event loop.
            if not ended.done():
                ended.set_result(None)

    if sys.version_info >= (3, 12):
        # Most appends never wait, and then cost no trip at all.
        task = asyncio.Task(run(), loop=loop, eager_start=True)
    else:
        task = loop.create_task(run())
    try:
        await ended
    except asyncio.CancelledError:
        import anyio

        # Web frameworks cancel through anyio, which would cancel every further await too.
        with anyio.CancelScope(shield=True):
            while not task.done():
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    continue
        if not task.cancelled():
            task.exception()  # The cancellation wins; this keeps asyncio from logging the loser.
        raise
    return task.result()


async def call_off_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one in a thread.

    A thread cannot be stopped: on cancellation it is left to finish alone, and it does not keep
    the process from exiting.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    return await thread_result(start_thread(partial(function, *args, **kwargs)))


def start_thread(function: Callable[[], Any]) -> ThreadOutcome:
    """Run a plain function in a new thread, with the caller's context variables."""
    outcome: ThreadOutcome = concurrent.futures.Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result((function(), None))
            except BaseException as error:  # as a value, since a future refuses StopIteration
                outcome.set_result((None, error))

    # Not a pool's thread: those are joined at exit, and slow tools would use up the host's.
    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return outcome


async def thread_result(outcome: ThreadOutcome) -> Any:
    """Wait for a thread of `start_thread`, and return or raise what its function did."""
    value, error = await asyncio.wrap_future(outcome)
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value


def is_own_cancellation(error: BaseException) -> bool:
    """Tell a cancellation of this task from one that foreign code let out of a task of its own."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


def describe_error(error: BaseException) -> str:
    """Name an error that is not ours in a few words."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
