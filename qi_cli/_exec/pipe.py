"""Standard output, reserved for the program that called `qi exec`."""

import asyncio
import os
import select
import threading
from collections.abc import Callable
from queue import SimpleQueue

from qi_cli import _output

_POLL_SECONDS = 0.2


class OutputPipe:
    """The only writer to standard output. Whatever else is printed goes to standard error.

    A thread does the writing, so that a caller that stops reading cannot delay a signal handler.
    """

    def __init__(self) -> None:
        self.is_terminal = os.isatty(1)
        self._descriptor = os.dup(1)
        _output.divert_stdout()
        self._queue: SimpleQueue[str | None] = SimpleQueue()
        self._failed = False
        self._writer = threading.Thread(target=self._write_queued, daemon=True)
        self._writer.start()

    def write(self, text: str) -> None:
        self._queue.put(text)

    async def watch(self, on_closed: Callable[[], None]) -> None:
        """Call `on_closed` once the reader closes the pipe, even if nothing is being written."""
        poll = select.poll()
        poll.register(self._descriptor, 0)
        while not (self._failed or poll.poll(0)):
            await asyncio.sleep(_POLL_SECONDS)
        on_closed()

    def close(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds, and return whether all queued text was written."""
        self._queue.put(None)
        self._writer.join(timeout)
        return not (self._failed or self._writer.is_alive())

    def _write_queued(self) -> None:
        try:
            while (text := self._queue.get()) is not None:
                data = text.encode(errors="replace")
                while data:
                    data = data[os.write(self._descriptor, data) :]
        except OSError:
            self._failed = True
