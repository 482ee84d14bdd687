"""What the command writes: its result to stdout, and the rest to stderr."""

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


def inert(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return inert(" ".join(text.split()))


def compact(number: float) -> str:
    """Write a count in three digits, as 12.3k."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


class Unwritable(Exception):
    """Standard output failed, for another reason than that its reader has gone."""


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed before we started
        return
    try:
        stream.buffer.write(text.encode(errors="replace"))
        stream.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # If `head` or the terminal has gone, the turn still ends as it would, and is stored.
        if stream is sys.stdout and error.errno not in (errno.EPIPE, errno.EIO):
            raise Unwritable(f"Cannot write to standard output: {error.strerror}.") from None


def put_error(text: str) -> None:
    """Write lines to standard error, with their spaces as they are."""
    _write(sys.stderr, inert(text) + "\n")


def say(text: str) -> None:
    """Tell the user something, in one line on standard error."""
    _write(sys.stderr, f"qi: {one_line(text)}\n")


def show(text: str) -> None:
    """Write a result. A pipe gets it as it is."""
    shown = inert(text) if sys.stdout and sys.stdout.isatty() else text
    _write(sys.stdout, shown.removesuffix("\n") + "\n")


def divert_stdout() -> None:
    """Send all that a plugin, a library or a child prints from now on to standard error."""
    sys.stdout.flush()
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def put(text: str) -> None:
    """Write text that is safe to show, as it is."""
    _write(sys.stdout, text)


def show_json(value: object, *, indent: int | None = None) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    show(re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text))


def show_outcome(outcome: Outcome) -> None:
    """Write what a slash command returned."""
    for notice in outcome.notices:
        say(notice)
    if outcome.table:
        show(as_columns([outcome.table.columns, *outcome.table.rows]))
    if outcome.text:
        show(outcome.text)
    if outcome.session:
        show(f"To go on in it: qi -p --session {outcome.session.id} PROMPT")


def as_columns(table: Sequence[Sequence[str]]) -> str:
    """The first row has the names of the columns, or is blank."""
    from wcwidth import wcswidth

    rows = [[one_line(cell) for cell in row] for row in (table if any(table[0]) else table[1:])]
    widths = [max(map(wcswidth, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - wcswidth(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def confirm(question: str) -> bool:
    """Ask on standard error, and read the answer from standard input."""
    _write(sys.stderr, f"{one_line(question)} [y/N] ")
    answer = b""
    # Or asyncio's handler would take a Ctrl+C, and the read go on.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suppress(OSError):
            answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    finally:
        signal.signal(signal.SIGINT, usual)
    if not (answer.endswith(b"\n") and sys.stdin.isatty()):
        _write(sys.stderr, "\n")
    return answer.strip().lower() in (b"y", b"yes")


class Console:
    """The person at a subcommand. Answers may be piped in, one on each line."""

    def say(self, text: str) -> None:
        put_error(text)

    def ask(self, question: str, *, secret: bool = False) -> str:
        typed = bool(sys.stdin and sys.stdin.isatty())
        with suppress(EOFError, OSError):
            if secret and typed:
                from getpass import getpass

                return getpass(f"{one_line(question)} ")
            _write(sys.stderr, one_line(question) + (" " if typed else "\n"))
            if line := sys.stdin and sys.stdin.buffer.readline(100_000):
                return line.decode("utf-8-sig", "replace").rstrip("\r\n")
        raise InvalidInput("The input ended before this was answered. See --help for the flags.")
