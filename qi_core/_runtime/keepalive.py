"""Keeping the provider's cache of the latest session warm while it is idle."""

import asyncio
import os
from contextlib import suppress

import attrs

from qi_core._runtime import side_calls
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.request import Window
from qi_core._session import entry_format
from qi_core._session.log import call_store
from qi_core._util.aio import uninterrupted
from qi_core.errors import QiError

_LONGEST_SECONDS = 3600
"""By then the requests have cost about as much as filling the cache again would."""
_REQUEST_SECONDS = 60
_PING = {"role": "user", "content": "This only keeps the connection warm. Reply with OK."}


class Keepalive:
    """One task at most, so that a server with many idle sessions does not pay for them all."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[None], int] = {}
        """Each with the id of the process that runs it."""

    def start(self, window: Window, seconds: float) -> None:
        self._cancel()
        work = _keep_warm(window, seconds, window.ctx.session.current)
        task = asyncio.create_task(work, name="qi keepalive")
        self._tasks[task] = os.getpid()
        task.add_done_callback(self._tasks.pop)

    async def stop(self) -> None:
        """Return once no request is under way, and no lease held."""
        if tasks := self._cancel():
            await uninterrupted(asyncio.wait(tasks))

    def _cancel(self) -> list[asyncio.Task[None]]:
        # A forked child also has its parent's task, whose loop does not run here.
        tasks = [task for task, process in self._tasks.items() if process == os.getpid()]
        for task in tasks:
            task.cancel()
        return tasks


async def _keep_warm(window: Window, seconds: float, last: str | None) -> None:
    """Go on until the session moves from `last` or is taken, or a request fails."""
    agent, ctx, log = window.agent, window.ctx, window.ctx.session._log
    with suppress(QiError, TimeoutError):
        for _ in range(int(_LONGEST_SECONDS / seconds)):
            await asyncio.sleep(seconds)
            news = await call_store(log.store.read(log.id, after=len(log.tree)))
            if log.current != last or news.entries or news.header.get("trashed_at"):
                return
            await window.read()
            request = window.request()
            if request.cache == "off":
                return
            # A lower limit would change a thinking budget, which is part of what is cached.
            limit = request.max_tokens if window.profile.reasons else 16
            ping = attrs.evolve(request, messages=[*request.messages, _PING], max_tokens=limit)
            feed = Feed(agent.hooks["qi_event"])  # the turn's own has closed
            async with feed.observing(ctx), asyncio.timeout(_REQUEST_SECONDS):
                ping, _ = await window.outgoing(ping)
                reply = await side_calls.complete(
                    agent, ctx, "keepalive", ctx.model, ping, None, feed.emit
                )
            # The lease only for the append, so that a run elsewhere is not kept out meanwhile.
            async with log.hold():
                idle = log.current == last
                if log.current == log.tree.leaf:  # or the entry would start a branch
                    await log.append(
                        entry_format.side_call(reply, window.history.model, "keepalive")
                    )
            if not idle:
                return
            last = log.current
