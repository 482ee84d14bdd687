"""Sharing the terminal: signals, other programs, and the lines above an inline application.

Textual has no public way to do the last two inline, so this module alone uses its private names.
"""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.control import Control
from rich.traceback import Traceback
from textual import events
from textual.app import App
from textual.geometry import Offset
from textual.strip import Strip


class SharingApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    INLINE_PADDING = 0

    def __init__(self) -> None:
        super().__init__()
        self._printed: deque[Strip] = deque(maxlen=200)
        self._unprinted: list[Strip] | None = None
        """What came while another program has the terminal."""
        self._size_seen = self.size

    def on_mount(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_task_factory(None)  # Textual sets the eager one, for every task of the library too
        for number in () if self.is_headless else (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.exit, None, 128 + number)

    def _fatal_error(self) -> None:
        """Textual's own report shows local variables, which may be keys."""
        self._exit_renderables.append(Traceback())
        self._close_messages_no_wait()

    def print_above(self, lines: Sequence[Strip]) -> None:
        """Put lines in the terminal's own scrollback."""
        self._printed += lines
        if self._unprinted is None:
            self._rewind()
            self._put(lines)
        else:
            self._unprinted += lines

    def on_resize(self, event: events.Resize) -> None:
        if self.is_inline and self._printed and event.size != self._size_seen:
            # Textual has cleared the screen.
            self._write("\x1b[H")
            self._previous_cursor_position = Offset()
            self._put([it.crop(0, event.size.width) for it in self._printed][-event.size.height :])
        self._size_seen = event.size

    @contextmanager
    def stepped_aside(self) -> Iterator[None]:
        """Let another program have the terminal."""
        if not (driver := self._driver) or self.is_headless:
            yield
            return
        if self.is_inline:
            self._rewind()
        driver.suspend_application_mode()
        self._unprinted = []
        try:
            with driver.no_automatic_restart(), self.batch_update():
                yield
        finally:
            driver.resume_application_mode()
            lines, self._unprinted = self._unprinted, None
            self._put(lines)
            self.refresh(layout=True)

    def pause(self) -> None:
        """Do as ctrl+z does in a shell."""
        if not self.is_headless:
            with self.stepped_aside():
                os.kill(os.getpid(), signal.SIGSTOP)

    def _rewind(self) -> None:
        # Not from the first column: tmux would keep a screen that is cleared from its corner.
        self._write(f"{Control.move(0, -self._previous_cursor_position.y)}\r \x1b[J\r")
        self._previous_cursor_position = Offset()

    def _put(self, lines: Sequence[Strip]) -> None:
        for line in lines:
            for it in self.get_line_filters():
                line = line.apply_filter(it, self.screen.background_colors[1])
            self._write(f"{line.render(self.console)}\x1b[0m\n")
        self.screen.refresh()

    def _write(self, text: str) -> None:
        if self._driver:
            self._driver.write(text)
            self._driver.flush()
