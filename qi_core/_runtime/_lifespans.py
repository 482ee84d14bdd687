"""Keeping the plugins' lifespans open."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from qi_core._hooks import Hook
from qi_core._tasks import describe, uninterrupted
from qi_core.errors import HookError, QiError


class Lifespans:
    """Enters and leaves them in one task of its own, as task groups and MCP clients require."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks
        self._owner: asyncio.Task[None] | None = None
        self._leaving = asyncio.Event()

    @property
    def lapsed(self) -> bool:
        """Whether they ended unasked: one failed, or their event loop closed."""
        return self._owner is not None and self._owner.done()

    async def enter(self) -> None:
        if not self._hooks:
            return
        await self.leave()
        entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._leaving = asyncio.Event()
        self._owner = asyncio.create_task(self._own(entered), name="qi lifespans")
        try:
            await asyncio.wait([entered, self._owner], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not entered.done():
                self._owner.cancel()
                await self.leave()

    async def leave(self) -> None:
        """Raises HookError if a lifespan failed."""
        owner, self._owner = self._owner, None
        if owner is None:
            return
        if not owner.done():
            self._leaving.set()
            await uninterrupted(asyncio.wait([owner]))
        if not owner.cancelled():
            owner.result()

    async def _own(self, entered: asyncio.Future[None]) -> None:
        suspects = self._hooks
        try:
            async with AsyncExitStack() as stack:
                for hook in self._hooks:
                    suspects = [hook]
                    if lifespan := await hook():
                        try:
                            await stack.enter_async_context(lifespan)
                        except Exception as error:
                            if not hook.owner.dispensable:
                                raise
                            hook.owner.fail(_failure([hook], error))
                suspects = self._hooks
                entered.set_result(None)
                await self._leaving.wait()
        except QiError:
            raise
        except Exception as error:
            raise _failure(suspects, error) from error


def _failure(suspects: Sequence[Hook], error: Exception) -> HookError:
    names = " or ".join(hook.name for hook in suspects)
    return HookError(f"The hook {names} failed: {describe(error)}")
