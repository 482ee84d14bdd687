"""Direct access to the terminal: writing to it, and asking whether it is dark or light."""

import io
import os
import re
import select
import sys
import time
from typing import Any, Literal

_REPLY_SECONDS = 0.5
_BACKGROUND_REPLY = re.compile(r"\x1b\]11;rgba?:(\w\w)\w*/(\w\w)\w*/(\w\w)[\w/]*(?:\a|\x1b\\)")
_ATTRIBUTES_REPLY = re.compile(r"\x1b\[\?[\d;]*c")
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[\d;?]*.|\][^\a\x1b]*[\a]?|.)?")


class _ErrorIgnoringFile(io.FileIO):
    """A file that reports a failed write as a success."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def open_output() -> io.TextIOWrapper:
    """Return standard output as a file that ignores a closed terminal.

    An error would end the thread that Textual writes in, and the exit would wait for it for ever.
    """
    return io.TextIOWrapper(
        io.BufferedWriter(_ErrorIgnoringFile(1, "w", closefd=False)), "utf-8", "replace"
    )


def detect_theme() -> tuple[Literal["dark", "light"], str]:
    """Return the terminal's theme, and any text that the user typed while it was queried."""
    received = "" if sys.platform == "win32" else _query_terminal()
    if match := _BACKGROUND_REPLY.search(received):
        red, green, blue = (int(digits, 16) for digits in match.groups())
        light = 0.3 * red + 0.59 * green + 0.11 * blue > 127
    else:
        light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    keys = _ESCAPE_SEQUENCE.sub("", received)
    typed = "".join(char for char in keys if char.isprintable() or char == "\n")
    return "light" if light else "dark", typed.rstrip("\n")


def _query_terminal() -> str:
    """Ask for the background colour, and return all input up to the end of the replies."""
    import termios
    import tty

    old_modes = termios.tcgetattr(0)
    data = b""
    deadline = time.monotonic() + _REPLY_SECONDS
    try:
        tty.setcbreak(0, termios.TCSANOW)
        # The second query asks for the device attributes. Every terminal answers it, so the wait
        # ends even if the terminal ignores the first.
        os.write(1, b"\x1b]11;?\x1b\\\x1b[c")
        while not _ATTRIBUTES_REPLY.search(data.decode(errors="replace")):
            if not select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
                break
            chunk = os.read(0, 4096)
            if not chunk:
                break
            data += chunk
    finally:
        termios.tcsetattr(0, termios.TCSANOW, old_modes)
    return data.decode(errors="replace")
