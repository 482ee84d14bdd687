"""The terminal itself: writing to it, and asking whether it is dark or light."""

import io
import os
import re
import select
import sys
import time
from typing import Any, Literal

_SECONDS = 0.5
_COLOUR = re.compile(r"\x1b\]11;rgba?:(\w\w)\w*/(\w\w)\w*/(\w\w)[\w/]*(?:\a|\x1b\\)")
_ATTRIBUTES = re.compile(r"\x1b\[\?[\d;]*c")
_SEQUENCE = re.compile(r"\x1b(?:\[[\d;?]*.|\][^\a\x1b]*[\a]?|.)?")


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def output() -> io.TextIOWrapper:
    """Return standard output as a file that ignores a closed terminal.

    An error would end the thread that Textual writes in, and the exit would wait for it for ever.
    """
    return io.TextIOWrapper(
        io.BufferedWriter(_Forgiving(1, "w", closefd=False)), "utf-8", "replace"
    )


def background() -> tuple[Literal["dark", "light"], str]:
    """Return that, and what the user typed before the answer came."""
    said = "" if sys.platform == "win32" else _ask()
    if found := _COLOUR.search(said):
        red, green, blue = (int(it, 16) for it in found.groups())
        light = 0.3 * red + 0.59 * green + 0.11 * blue > 127
    else:
        light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    typed = "".join(c for c in _SEQUENCE.sub("", said) if c.isprintable() or c == "\n")
    return "light" if light else "dark", typed.rstrip("\n")


def _ask() -> str:
    import termios
    import tty

    before, data, deadline = termios.tcgetattr(0), b"", time.monotonic() + _SECONDS
    try:
        tty.setcbreak(0, termios.TCSANOW)
        # Every terminal answers the second question, so the wait ends if it skips the first.
        os.write(1, b"\x1b]11;?\x1b\\\x1b[c")
        while not _ATTRIBUTES.search(data.decode(errors="replace")):
            if not select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
                break
            if not (more := os.read(0, 4096)):
                break
            data += more
    finally:
        termios.tcsetattr(0, termios.TCSANOW, before)
    return data.decode(errors="replace")
