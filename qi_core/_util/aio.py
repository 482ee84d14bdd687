"""Helpers for asyncio: finishing work despite cancellation, and running functions in threads."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from qi_core._util.django import SessionLog

T = TypeVar("T")
ThreadOutcome = concurrent.futures.Future[tuple[Any, BaseException | None]]
"""A future of the pair of what a function in a thread returned, and what it raised."""


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await the work to its end. A cancellation that arrives meanwhile is raised afterwards."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    async def run() -> T:
        try:
            return await work
        finally:
            # This wakes the caller one pass of the event loop sooner than `asyncio.shield` would.
            if not ended.done():
                ended.set_result(None)

    if sys.version_info >= (3, 12):
        # Most appends to a store never wait, and an eager task finishes those at once.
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
            task.exception()  # Retrieve the work's error, so that asyncio does not log it.
        raise
    return task.result()


async def call_off_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain function in a thread.

    A thread cannot be stopped. On cancellation it is left to finish by itself, and it does not keep
    the process from exiting.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    return await thread_result(start_thread(partial(function, *args, **kwargs)))


async def call_host(function: Callable[[], Any], session: "SessionLog | None" = None) -> Any:
    """Call a function of the host's as `call_off_loop` does, in a thread that can use its ORM."""
    if inspect.iscoroutinefunction(function):
        return await function()
    return await thread_result(start_host_thread(function, session))


def start_host_thread(function: Callable[[], Any], session: "SessionLog | None") -> ThreadOutcome:
    """Run a plain function of the host's in a new thread, with Django's connections if any."""
    if uses_django():
        from qi_core._util.django import call_with_connections

        function = partial(call_with_connections, function, session)
    return start_thread(function)


def uses_django() -> bool:
    """Return whether the host has set up Django's ORM, which refuses to work on an event loop."""
    if "django.db" not in sys.modules:
        return False
    from qi_core._util.django import has_database

    return has_database()


def is_plain_host_function(function: object) -> bool:
    """Return whether a function is neither async nor one of ours, and so may use the host's ORM."""
    while isinstance(function, partial):
        function = function.func
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package not in ("qi_core", "qi_cli") and not inspect.iscoroutinefunction(function)


def start_thread(function: Callable[[], Any]) -> ThreadOutcome:
    """Run a plain function in a new thread, with the caller's context variables."""
    outcome: ThreadOutcome = concurrent.futures.Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result((function(), None))
            except BaseException as error:  # as a value, since a future refuses StopIteration
                outcome.set_result((None, error))

    # A pool's threads are joined at exit, and slow tools would use up the host's pool.
    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return outcome


async def thread_result(outcome: ThreadOutcome) -> Any:
    """Wait for a thread from `start_thread`, and return its function's value or raise its error."""
    value, error = await asyncio.wrap_future(outcome)
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value


def is_own_cancellation(error: BaseException) -> bool:
    """Return whether the error is a cancellation of the current task.

    A plugin or a tool can also leak a `CancelledError` from a task of its own, which is a failure.
    """
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


def describe_error(error: BaseException) -> str:
    """Return an error's class name and message, for an error that is not a `QiError`."""
    message = message_of(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def message_of(error: BaseException) -> str:
    """Return an error's message, or nothing if its `__str__` fails."""
    try:
        return str(error)
    except Exception:
        return ""
