"""The caller's end of standard output."""

import asyncio
import os
import select
import threading
from collections.abc import Callable
from queue import SimpleQueue

from qi_cli import _output

_LOOK_SECONDS = 0.2


class Pipe:
    """Takes standard output for itself. A caller that stops reading holds up no signal."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(1)
        self._file = os.dup(1)
        _output.divert_stdout()
        self._texts: SimpleQueue[str | None] = SimpleQueue()
        self._failed = False
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def put(self, text: str) -> None:
        self._texts.put(text)

    async def watch(self, gone: Callable[[], None]) -> None:
        """Call that once nobody reads, even while there is nothing to write."""
        (poll := select.poll()).register(self._file, 0)
        while not (self._failed or poll.poll(0)):
            await asyncio.sleep(_LOOK_SECONDS)
        gone()

    def close(self, seconds: float | None) -> bool:
        """Wait that long for the rest to be read, and return whether it all was."""
        self._texts.put(None)
        self._writer.join(seconds)
        return not (self._failed or self._writer.is_alive())

    def _write(self) -> None:
        try:
            while (text := self._texts.get()) is not None:
                data = text.encode(errors="replace")
                while data:
                    data = data[os.write(self._file, data) :]
        except OSError:
            self._failed = True
