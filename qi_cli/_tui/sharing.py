"""Sharing the terminal: signals, other programs, and the lines above an inline application.

Textual has no public way to do the last two inline, so this module alone uses its private names.
"""

import asyncio
import math
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.control import Control
from rich.style import Style
from textual import events
from textual.app import App
from textual.color import Color
from textual.geometry import Offset, Size
from textual.strip import Strip

_WRAPPING, _NO_WRAPPING = "\x1b[?7h", "\x1b[?7l"


class SharingApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    INLINE_PADDING = 0

    def __init__(self, *, ansi_color: bool) -> None:
        super().__init__(ansi_color=ansi_color)
        self.failure: BaseException | None = None
        self._unprinted: list[Strip] | None = None
        """What came while another program has the terminal."""

    def on_mount(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_task_factory(None)  # Textual sets the eager one, for every task of the library too
        for number in () if self.is_headless else (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.exit, None, 128 + number)
        self._follow_size()

    def _fatal_error(self) -> None:
        """Leave the report to the caller. Textual's own shows variables, which may be keys."""
        self.failure = self.failure or self._exception
        self._close_messages_no_wait()

    def print_above(self, lines: Sequence[Strip]) -> None:
        """Put lines in the terminal's own scrollback."""
        if self._unprinted is None:
            self._rewind()
            self._put(lines)
        else:
            self._unprinted += lines

    def _follow_size(self) -> None:
        """Textual's own handler clears the screen, and with it the end of the transcript."""
        if self.is_inline:
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._resized)
            self._write(_NO_WRAPPING)  # or a frame of the old width would shift all that follow

    async def on_unmount(self) -> None:
        if self.is_inline:
            self._write(_WRAPPING)

    def _resized(self) -> None:
        size, (x, y) = Size(*shutil.get_terminal_size()), self._previous_cursor_position
        # The terminal has folded the lines that no longer fit. Whether their padding counts is up
        # to it, and a stray line is better than a lost one.
        above = self.screen._compositor.render_strips()[:y]
        rows = sum(math.ceil(cell_len(it.text.rstrip()) / size.width) or 1 for it in above)
        self._previous_cursor_position = Offset(0, rows + x // size.width)
        self._rewind()
        self.post_message(events.Resize(size, size))
        self.screen.refresh()

    @contextmanager
    def stepped_aside(self) -> Iterator[None]:
        """Let another program have the terminal."""
        if not (driver := self._driver) or self.is_headless:
            yield
            return
        if self.is_inline:
            self._rewind()
            self._write(_WRAPPING)
        driver.suspend_application_mode()
        self._unprinted = []
        try:
            with driver.no_automatic_restart(), self.batch_update():
                yield
        finally:
            driver.resume_application_mode()
            self._follow_size()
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
        rows = self._previous_cursor_position.y if self.is_running else 0
        self._write(f"{Control.move(0, -rows)}\r \x1b[J\r")
        self._previous_cursor_position = Offset()

    def _put(self, lines: Sequence[Strip]) -> None:
        for line in lines:
            line = line.crop(0, cell_len(line.text.rstrip()) + 1)  # padding would fold in a resize
            line = line.apply_style(Style())  # a filter needs each segment to have one
            for it in self.get_line_filters():
                line = line.apply_filter(it, Color(0, 0, 0))
            self._write(f"{line.render(self.console)}\x1b[0m\n")
        if self.is_running:
            self.screen.refresh()

    def _write(self, text: str) -> None:
        if self._driver:
            self._driver.write(text)
            self._driver.flush()
