"""What the command writes: its result to stdout, and the rest to stderr."""

import errno
import json
import os
import re
import signal
import sys
from contextlib import suppress
from typing import TextIO

from qi_core import events

_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]")


def _inert(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return _inert(" ".join(text.split()))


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


def say(text: str) -> None:
    """Tell the user something, in one line on standard error."""
    _write(sys.stderr, f"qi: {one_line(text)}\n")


def show(text: str) -> None:
    """Write a result. A pipe gets it as it is."""
    shown = _inert(text) if sys.stdout and sys.stdout.isatty() else text
    _write(sys.stdout, shown.removesuffix("\n") + "\n")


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


def as_json(event: events.Event) -> None:
    # Progress is a command's raw output, which is unbounded and may hold keys.
    if not isinstance(event, events.ToolProgress):
        _write(sys.stdout, event.to_json() + "\n")


def as_text(event: events.Event) -> None:
    match event:
        case events.Notice():
            say(event.text)
        case events.Retrying():
            say(f"{event.reason} Trying again in {event.delay:.0f} s.")
        case events.TurnEnd(text=text) if text:
            show(text)


def as_trace(event: events.Event) -> None:
    match event:
        case events.TurnStart():
            say(f"session {event.session_id}, model {event.model}")
        case events.ToolStart():
            say(f"{event.name} {json.dumps(event.arguments, ensure_ascii=False):.200}")
        case events.ToolEnd(result=result):
            outcome = f"failed: {result.text:.200}" if result.error else "done"
            say(f"{event.name} ({event.duration_ms} ms) {outcome}")
        case events.TurnEnd(usage=usage):
            say(f"{event.status}; steps: {usage.steps}; tokens: {usage.total_tokens:,}")
