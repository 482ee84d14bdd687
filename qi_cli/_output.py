"""Terminal output and simple questions. Results go to stdout, and everything else to stderr."""

import errno
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from qi_core.commands import Outcome
from qi_core.errors import InvalidInput

_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]")


def escape_controls(text: str) -> str:
    """Replace the control characters that a terminal would act on with visible escapes."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Collapse all whitespace to single spaces, and escape control characters."""
    return escape_controls(" ".join(text.split()))


def compact_number(number: float) -> str:
    """Format a count with three significant digits, such as 12.3k."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


class StdoutError(Exception):
    """Writing to standard output failed, and not because its reader has exited."""


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # It was closed before this process started.
        return
    try:
        stream.buffer.write(text.encode(errors="replace"))
        stream.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # If `head` has exited or the terminal has closed, the turn still finishes and is stored.
        if stream is sys.stdout and error.errno not in (errno.EPIPE, errno.EIO):
            raise StdoutError(f"Cannot write to standard output: {error.strerror}.") from None


def print_stderr(text: str) -> None:
    """Print lines to standard error, keeping their whitespace."""
    _write(sys.stderr, escape_controls(text) + "\n")


def print_notice(text: str) -> None:
    """Print a message for the user as one line on standard error."""
    _write(sys.stderr, f"qi: {one_line(text)}\n")


def print_result(text: str) -> None:
    """Print a result. Control characters are escaped for a terminal, but not for a pipe."""
    if sys.stdout and sys.stdout.isatty():
        text = escape_controls(text)
    _write(sys.stdout, text.removesuffix("\n") + "\n")


def divert_stdout() -> None:
    """Redirect whatever a plugin, a library or a child process prints to standard error."""
    sys.stdout.flush()
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def write_stdout(text: str) -> None:
    """Write text unchanged. The caller must know that it is safe for a terminal."""
    _write(sys.stdout, text)


def print_json(value: object, *, indent: int | None = None) -> None:
    """Print JSON, escaping the control characters and line separators that `json` leaves raw."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    print_result(re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text))


def print_outcome(outcome: Outcome) -> None:
    """Print the outcome of a slash command or a subcommand."""
    for notice in outcome.notices:
        print_notice(notice)
    if outcome.table:
        print_result(format_table([outcome.table.columns, *outcome.table.rows]))
    if outcome.text:
        print_result(outcome.text)
    if outcome.session:
        print_result(f"To continue in it: qi -p --session {outcome.session.id} PROMPT")


def format_table(table: Sequence[Sequence[str]]) -> str:
    """Align rows in columns. The first row holds the headings, and is left out if it is blank."""
    from wcwidth import wcswidth

    if not any(table[0]):
        table = table[1:]
    rows = [[one_line(cell) for cell in row] for row in table]
    widths = [max(map(wcswidth, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell + " " * (width - wcswidth(cell)) for cell, width in zip(row, widths, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def confirm(question: str) -> bool:
    """Ask a yes-or-no question on standard error, and read the answer from standard input."""
    _write(sys.stderr, f"{one_line(question)} [y/N] ")
    answer = b""
    # Otherwise asyncio's handler would swallow a Ctrl+C, and the read would keep blocking.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suppress(OSError):
            answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if not (answer.endswith(b"\n") and sys.stdin.isatty()):
        _write(sys.stderr, "\n")
    return answer.strip().lower() in (b"y", b"yes")


class Console:
    """The `Terminal` that subcommands talk through. Answers may be piped in, one on each line."""

    def say(self, text: str) -> None:
        print_stderr(text)

    def ask(self, question: str, *, secret: bool = False) -> str:
        is_terminal = bool(sys.stdin and sys.stdin.isatty())
        with suppress(EOFError, OSError):
            if secret and is_terminal:
                from getpass import getpass

                return getpass(f"{one_line(question)} ")
            _write(sys.stderr, one_line(question) + (" " if is_terminal else "\n"))
            if line := sys.stdin and sys.stdin.buffer.readline(100_000):
                return line.decode("utf-8-sig", "replace").rstrip("\r\n")
        raise InvalidInput("The input ended before this was answered. See --help for the flags.")
