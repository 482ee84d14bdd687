"""Keeping the plugins' lifespans open."""

import asyncio
import functools
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from qi_core._hooks.dispatch import Hook
from qi_core._util.aio import describe, uninterrupted
from qi_core.errors import HookError, QiError

_owners: set[asyncio.Task[None]] = set()
"""A loop holds its tasks weakly, and complains on standard error of one that is collected."""


class Lifespans:
    """Enters and leaves them in one task of its own, as task groups and MCP clients require."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks
        self._owner: asyncio.Task[None] | None = None
        self._leaving = asyncio.Event()
        self._process = os.getpid()

    def __del__(self) -> None:
        """Those of a runtime that is dropped unclosed end as at a close."""
        if self._owner and not self._inherited:
            with suppress(RuntimeError):  # the loop is closed
                self._owner.get_loop().call_soon_threadsafe(self._leaving.set)

    @property
    def lapsed(self) -> bool:
        """Whether they must be entered again: one failed, their loop closed, or we have forked."""
        return self._owner is not None and (self._owner.done() or self._inherited)

    @property
    def _inherited(self) -> bool:
        """Whether this is a forked child, in which the parent's task never runs."""
        return self._process != os.getpid()

    async def enter(self) -> None:
        if not self._hooks:
            return
        await self.leave()
        entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._leaving, self._process = asyncio.Event(), os.getpid()
        life = _own(self._hooks, entered, self._leaving)
        self._owner = asyncio.create_task(life, name="qi lifespans")
        _prepare_for_forks()
        _owners.add(self._owner)
        self._owner.add_done_callback(_owners.discard)
        try:
            await asyncio.wait([entered, self._owner], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not entered.done():
                self._owner.cancel()
                await self.leave()

    async def leave(self) -> None:
        """Raises HookError if a lifespan failed."""
        owner, self._owner = self._owner, None
        if owner is None or self._inherited:
            return
        if not owner.done():
            self._leaving.set()
            await uninterrupted(asyncio.wait([owner]))
        if not owner.cancelled():
            owner.result()


@functools.cache
def _prepare_for_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_never_collect_inherited_tasks)


def _never_collect_inherited_tasks() -> None:
    """Keep a forked child from cleaning up after its parent, even as it exits.

    Collecting a task runs its `finally` blocks, which would close what the parent still uses.
    """
    if loops := {owner.get_loop() for owner in _owners}:
        import ctypes

        # A reference that is never dropped. One in a module would be, at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*map(asyncio.all_tasks, loops)]))


async def _own(
    hooks: Sequence[Hook], entered: asyncio.Future[None], leaving: asyncio.Event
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
                        if not hook.owner.remedy:
                            raise
                        raise hook.owner.with_remedy(_failure([hook], error)) from error
            suspects = hooks
            entered.set_result(None)
            await leaving.wait()
    except QiError:
        raise
    except Exception as error:
        raise _failure(suspects, error) from error


def _failure(suspects: Sequence[Hook], error: Exception) -> HookError:
    names = " or ".join(hook.name for hook in suspects)
    return HookError(f"The hook {names} failed: {describe(error)}")
