"""Keeps the context managers from the `qi_lifespan` hooks open while a runtime lives."""

import asyncio
import functools
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from qi_core._hooks.dispatch import Hook
from qi_core._util.aio import describe_error, uninterrupted
from qi_core.errors import HookError, QiError

_live_tasks: set[asyncio.Task[None]] = set()
"""A loop holds its tasks weakly, and prints a complaint if a running one is collected."""


class Lifespans:
    """Enters and leaves all lifespans in one task, as task groups and MCP clients require."""

    def __init__(self, hooks: Sequence[Hook[..., Any]]) -> None:
        self._hooks = hooks
        self._task: asyncio.Task[None] | None = None
        self._leaving = asyncio.Event()
        self._process = os.getpid()

    def __del__(self) -> None:
        """End the lifespans of a runtime that is dropped without being closed."""
        if self._task and not self._is_inherited:
            with suppress(RuntimeError):  # the loop is closed
                self._task.get_loop().call_soon_threadsafe(self._leaving.set)

    @property
    def must_reenter(self) -> bool:
        """Whether a lifespan has failed, their event loop has closed, or the process has forked."""
        return self._task is not None and (self._task.done() or self._is_inherited)

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a forked child, in which the parent's task never runs."""
        return self._process != os.getpid()

    async def enter(self) -> None:
        """Enter the lifespans, or raise the failure of one of them."""
        await self.leave()
        entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._leaving, self._process = asyncio.Event(), os.getpid()
        holding = _hold_open(self._hooks, entered, self._leaving)
        self._task = asyncio.create_task(holding, name="qi lifespans")
        _prepare_for_forks()
        _live_tasks.add(self._task)
        self._task.add_done_callback(_live_tasks.discard)
        try:
            await asyncio.wait([entered, self._task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not entered.done():
                self._task.cancel()
                await self.leave()

    async def leave(self) -> None:
        """Leave the lifespans. Raises HookError if one of them failed."""
        task, self._task = self._task, None
        if task is None or self._is_inherited:
            return
        if not task.done():
            self._leaving.set()
            await uninterrupted(asyncio.wait([task]))
        if not task.cancelled():
            task.result()


@functools.cache
def _prepare_for_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_never_collect_inherited_tasks)


def _never_collect_inherited_tasks() -> None:
    """Keep a forked child from cleaning up after its parent, even as it exits.

    Collecting a task runs its `finally` blocks, which would close what the parent still uses.
    """
    if loops := {task.get_loop() for task in _live_tasks}:
        import ctypes

        # A reference that is never dropped. One in a module would be, at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*map(asyncio.all_tasks, loops)]))


async def _hold_open(
    hooks: Sequence[Hook[..., Any]], entered: asyncio.Future[None], leaving: asyncio.Event
) -> None:
    suspects = hooks
    try:
        async with AsyncExitStack() as stack:
            for hook in hooks:
                suspects = [hook]
                if lifespan := await hook():
                    try:
                        await stack.enter_async_context(lifespan)
                    except Exception as error:
                        if not hook.plugin.remedy:
                            raise
                        raise hook.plugin.with_remedy(_logged_failure([hook], error)) from error
            suspects = hooks
            entered.set_result(None)
            await leaving.wait()
    except QiError:
        raise
    except Exception as error:
        raise _logged_failure(suspects, error) from error


def _logged_failure(suspects: Sequence[Hook[..., Any]], error: Exception) -> HookError:
    names = " or ".join(hook.name for hook in suspects)
    suspects[0].log_failure(error, {}, name=names)
    return HookError(f"The hook {names} failed: {describe_error(error)}")
