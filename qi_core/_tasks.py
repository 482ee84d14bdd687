"""What asyncio makes hard: finishing work under cancellation, and mixed callables."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await the work to its end. A cancellation that arrives meanwhile is raised afterwards."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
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


async def call_off_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one in a thread.

    A thread cannot be stopped: on cancellation it is left to finish alone, and it does not keep
    the process from exiting.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    import anyio.to_thread

    value = await anyio.to_thread.run_sync(
        lambda: function(*args, **kwargs),
        abandon_on_cancel=True,
        # Slow tools must not use up the shared pool, which serves the host's own handlers.
        limiter=anyio.CapacityLimiter(1),
    )
    return await value if inspect.isawaitable(value) else value


def is_own_cancellation(error: BaseException) -> bool:
    """Tell a cancellation of this task from one that foreign code let out of a task of its own."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


def describe(error: BaseException) -> str:
    """Name an error that is not ours in a few words."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
