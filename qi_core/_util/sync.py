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

from qi_core.errors import InvalidInput

T = TypeVar("T")

_EXIT_SECONDS = 5


class _Background:
    """A daemon thread in `asyncio.run`, whose end closes what stores and models left open."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()
        self._exiting = asyncio.Event()
        self.thread = threading.Thread(target=self._serve, name="qi sync", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        try:
            while not self._exiting.is_set():
                # asyncio lets these out of any task, and the other threads still need the loop.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._runner.run(self._exiting.wait())
        finally:
            # At exit, Python 3.12 refuses the thread that would wait for a pool which has ended.
            with suppress(RuntimeError):
                self._runner.close()

    def stop(self) -> None:
        # A forked child inherits this handler, and not the thread.
        if self.thread.is_alive():
            self.loop.call_soon_threadsafe(self._exiting.set)
            self.thread.join(_EXIT_SECONDS)


_starting: dict[int, threading.Lock] = {}
"""A lock for each process, since a fork may copy one that another thread holds."""
_by_process: dict[int, _Background] = {}


def _background() -> _Background:
    if (pid := os.getpid()) not in _by_process:
        with _starting.setdefault(pid, threading.Lock()):
            if pid not in _by_process:
                _by_process[pid] = _Background()
                atexit.register(_by_process[pid].stop)
    return _by_process[pid]


def sync(call: Awaitable[T], /) -> T:
    """Block until a call of this library is done: `sync(runtime.sessions.open(id))`.

    It works in any thread, also in one that runs an event loop, since the work is done on a
    background loop that starts at first use. Ctrl+C cancels the call, and waits until it has
    stored its partial work.
    """
    if not inspect.isawaitable(call):
        raise InvalidInput(
            f"sync() got a {type(call).__name__}. Give it a call that you would await."
        )
    background = _background()
    if threading.current_thread() is background.thread:
        if inspect.iscoroutine(call):
            call.close()
        raise InvalidInput("A blocking call in a hook or an async tool would never end. Use await.")
    # An error is passed as a value, since asyncio would not hand SystemExit to a future.
    outcome: concurrent.futures.Future[tuple[Any, BaseException | None]]
    outcome = concurrent.futures.Future()

    async def work() -> None:
        try:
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
