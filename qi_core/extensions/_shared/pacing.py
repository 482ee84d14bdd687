"""Sharing the event loop with the host's other work."""

import asyncio
import importlib
import time

_STRETCH_SECONDS = 0.005


class Pace:
    """For a long loop that may never wait: `rest` in it lets other tasks, and deadlines, run."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _STRETCH_SECONDS

    async def rest(self) -> None:
        if time.monotonic() > self._due:
            await asyncio.sleep(0)
            self._due = time.monotonic() + _STRETCH_SECONDS


async def preload(*modules: str) -> None:
    """Import heavy modules in a thread, so that an import statement after this is instant."""
    for name in modules:
        await asyncio.to_thread(importlib.import_module, name)
