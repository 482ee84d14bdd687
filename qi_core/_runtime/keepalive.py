"""Keeps the latest session in the provider's cache while the session is idle."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

import attrs

from qi_core._runtime.request import RequestBuilder
from qi_core._runtime.sender import Sender
from qi_core._session import entry_format
from qi_core._session.log import call_store
from qi_core._session.views import Header
from qi_core._util.aio import uninterrupted
from qi_core._util.text_and_json import Json
from qi_core.errors import QiError

_MAX_SECONDS = 3600
"""By then the pings have cost about as much as filling the cache again would."""
_PING_TIMEOUT = 60
_PING = {"role": "user", "content": "This only keeps the connection warm. Reply with OK."}


class Keepalive:
    """Pings for one session at most, so that a server does not pay for all its idle sessions."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._tasks: dict[asyncio.Task[None], int] = {}
        """Each task, with the id of the process that runs it."""

    def start(self, request: RequestBuilder) -> None:
        """Keep the session of a finished turn warm, in place of any other."""
        self._cancel()
        pinging = _keep_warm(request, self._interval, request.state.log.current)
        task = asyncio.create_task(pinging, name="qi keepalive")
        self._tasks[task] = os.getpid()
        task.add_done_callback(self._tasks.pop)

    async def stop(self) -> None:
        """Return once no ping is under way and no lease is held."""
        if tasks := self._cancel():
            await uninterrupted(asyncio.wait(tasks))

    def _cancel(self) -> list[asyncio.Task[None]]:
        # A forked child also has its parent's task, whose loop does not run here.
        tasks = [task for task, process_id in self._tasks.items() if process_id == os.getpid()]
        for task in tasks:
            task.cancel()
        return tasks


async def _keep_warm(request: RequestBuilder, interval: float, position: str | None) -> None:
    """Ping until the session leaves its position, another run takes it, or a ping fails."""
    log = request.state.log

    async def append(entry: Json) -> None:
        nonlocal position
        # The lease is taken only for the append, so that a run elsewhere is not kept out.
        async with log.hold():
            is_idle = log.current == position
            if log.current == log.tree.leaf:  # or the entry would start a branch
                await log.append(entry)
            if is_idle:
                position = log.current

    with suppress(QiError, TimeoutError):
        for _ in range(int(_MAX_SECONDS / interval)):
            await asyncio.sleep(interval)
            snapshot = await call_store(log.store.read(log.id, after=len(log.tree)))
            if log.current != position or snapshot.entries or Header(snapshot.header).is_trashed:
                return
            if not await _ping(request, lambda entry: uninterrupted(append(entry))):
                return
            if log.current != position:
                return


async def _ping(request: RequestBuilder, append: Callable[[Json], Awaitable[None]]) -> bool:
    """Send the session's history with a trivial prompt. Returns False if its cache is off."""
    state, runtime = request.state, request.state.runtime
    await state.read_log()
    base = request.build()
    if base.cache == "off":
        return False
    # A lower limit would change a thinking budget, which is part of what is cached.
    limit = base.max_tokens if state.profile.reasons else 16
    ping = attrs.evolve(
        base, messages=[*base.messages, _PING], max_tokens=limit, output_schema=None
    )
    events = runtime.new_events()  # the turn's own bus has closed
    ctx = attrs.evolve(state.ctx, emit=events.emit)
    sender = Sender(
        hooks=runtime.hooks, ctx=ctx, purpose="keepalive", retry=runtime.retry, append=append
    )
    async with events.observing(ctx):
        async with asyncio.timeout(_PING_TIMEOUT):
            ping, _ = await request.finalize(ping)
            # Of a FallbackModel, only the member that answered has the session in its cache.
            reply = await sender.side_call(
                state.model_ctx.model,
                lambda model, _: sender.send(model, state.profile, ping, request.size),
            )
        await append(entry_format.side_call(reply, sender.model_name, "keepalive"))
    return True
