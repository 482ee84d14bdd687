"""Collecting the output of a command that runs in the foreground."""

from collections.abc import Callable
from typing import BinaryIO

from qi_core import Context
from qi_core._shared_features.masked_output import MaskedOutput
from qi_core.extensions._coding.job_folder import ShellJobFolder, TooMuchOutput

_NOTE_CHARS = 600
"""The room that a result keeps for the exit code and the note about left-out output."""


class CommandOutput:
    """Masks a command's output, reports it as progress, and keeps its head and tail in memory.

    Output that is too long for a result is also written whole, or spilled, to a job's folder.

    Args:
        ctx: The context of the `bash` call.
        max_chars: The most characters to keep in memory.
        new_folder: Creates the folder to spill to.
    """

    def __init__(
        self, ctx: Context, max_chars: int, new_folder: Callable[[], ShellJobFolder]
    ) -> None:
        self.spill_folder: ShellJobFolder | None = None
        """The folder that has the whole output, if spilling was needed and succeeded."""
        self._ctx = ctx
        self._new_folder = new_folder
        self._masked = MaskedOutput(ctx.mask, live=self._report, final=self._collect)
        self._room = max(min(ctx.limits.result_chars - _NOTE_CHARS, max_chars), 2)
        self._head_room = self._room * 6 // 10
        self._tail_room = self._room - self._head_room
        self._head = self._tail = ""
        self._total_chars = self._total_bytes = 0
        self._unspilled: bytearray | None = bytearray()
        """The output that is not in the file yet, or None once spilling has failed."""
        self._file: BinaryIO | None = None

    def add(self, data: bytes) -> None:
        """Take a chunk of output. Raises TooMuchOutput once the total is over the limit."""
        self._masked.add(data)
        self._total_bytes += len(data)
        if self._total_bytes > self._ctx.limits.output_bytes:
            raise TooMuchOutput

    def _report(self, data: bytes) -> None:
        self._ctx.progress(data.decode(errors="replace")[-self._tail_room :])

    def _collect(self, data: bytes) -> None:
        text = data.decode(errors="replace")
        self._total_chars += len(text)
        head_space = self._head_room - len(self._head)
        self._head += text[:head_space]
        self._tail = (self._tail + text[head_space:])[-self._tail_room :]
        self._spill_if_long(data)

    def _spill_if_long(self, data: bytes) -> None:
        if self._unspilled is None:
            return
        self._unspilled += data
        if self._total_chars <= self._room:
            return
        try:
            if self._file is None:
                self.spill_folder = self._new_folder()
                self._file = self.spill_folder.output.open("ab", buffering=0)
            self._file.write(self._unspilled)
            self._unspilled.clear()
        except OSError as error:  # A full disk must not end the command.
            self.spill_folder = self._unspilled = None
            self._ctx.notify(f"A command's long output could not be kept: {error.strerror}.")

    def close(self) -> None:
        self._masked.close()
        if self._file:
            self._file.close()

    def text(self, spill_note: str) -> str:
        """Return the head and the tail. If output was left out, a note between them says so.

        `spill_note` is added to that note, to say where the whole output is.
        """
        omitted = self._total_chars - len(self._head) - len(self._tail)
        gap = f"\n[... {omitted:,} characters left out{spill_note} ...]\n" if omitted else ""
        return self._head + gap + self._tail
