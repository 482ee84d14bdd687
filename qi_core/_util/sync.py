"""The one background event loop behind every blocking call."""

import asyncio
import atexit
import concurrent.futures
import inspect
import os
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from qi_core._util.aio import uses_django
from qi_core.errors import InvalidInput

T = TypeVar("T")

_EXIT_SECONDS = 5


class _BackgroundLoop:
    """An event loop in a daemon thread. Stopping it closes what stores and models left open."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()
        self._exiting = asyncio.Event()
        self.thread = threading.Thread(target=self._serve, name="qi sync", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        try:
            while not self._exiting.is_set():
                # These stop the loop if any task raises them, but other threads still need it.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._runner.run(self._exiting.wait())
        finally:
            # Closing starts a thread to shut down the executor, which Python 3.12 refuses at exit.
            with suppress(RuntimeError):
                self._runner.close()

    def stop(self) -> None:
        # A forked child inherits this handler, and not the thread.
        if self.thread.is_alive():
            self.loop.call_soon_threadsafe(self._exiting.set)
            self.thread.join(_EXIT_SECONDS)


_start_locks: dict[int, threading.Lock] = {}
"""A lock for each process id, because a fork may copy a lock that another thread holds."""
_loops_by_process: dict[int, _BackgroundLoop] = {}


def _background_loop() -> _BackgroundLoop:
    """Return this process's background loop, and start it at first use."""
    pid = os.getpid()
    if pid not in _loops_by_process:
        with _start_locks.setdefault(pid, threading.Lock()):
            if pid not in _loops_by_process:
                _loops_by_process[pid] = _BackgroundLoop()
                atexit.register(_loops_by_process[pid].stop)
    return _loops_by_process[pid]


def sync(call: Awaitable[T], /) -> T:
    """Run an async call of this library from blocking code, and return its result.

    Write, for example, `sync(runtime.sessions.open(id))`. The call runs on a background event loop
    that starts at first use, so `sync` works in any thread, even one that has its own event loop.
    Ctrl+C cancels the call, and waits until the call has stored its partial work.
    """
    if not inspect.isawaitable(call):
        raise InvalidInput(
            f"sync() got a {type(call).__name__}. Give it a call that you would await."
        )
    background = _background_loop()
    if threading.current_thread() is background.thread:
        if inspect.iscoroutine(call):
            call.close()
        raise InvalidInput("A blocking call in a hook or an async tool would never end. Use await.")
    # An error is passed as a value, since asyncio would not hand SystemExit to a future.
    outcome: concurrent.futures.Future[tuple[Any, BaseException | None]]
    outcome = concurrent.futures.Future()

    async def work() -> None:
        try:
            if uses_django():
                from qi_core._util.django import leave_request_thread

                leave_request_thread()
            outcome.set_result((await call, None))
        except BaseException as error:
            outcome.set_result((None, error))

    task = asyncio.run_coroutine_threadsafe(work(), background.loop)
    try:
        value, error = outcome.result()
    except BaseException:
        task.cancel()
        concurrent.futures.wait([outcome], _EXIT_SECONDS)
        raise
    if error is not None:
        raise error
    result: T = value
    return result
