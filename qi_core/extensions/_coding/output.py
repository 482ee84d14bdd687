"""What a command prints while the model waits for it."""

from collections.abc import Callable
from typing import BinaryIO

from qi_core import Context
from qi_core.extensions._coding.job_folder import Flood, JobFolder
from qi_core.extensions._shared.redaction import MaskedOutput

_NOTE_CHARS = 600


class Output:
    """Masks output, reports it as progress, keeps its head and tail, and spills it if longer."""

    def __init__(self, ctx: Context, most: int, new_folder: Callable[[], JobFolder]) -> None:
        self.spill: JobFolder | None = None
        """Where all of the output is, if that was needed and worked."""
        self._ctx = ctx
        self._new_folder = new_folder
        self._masked = MaskedOutput(ctx.mask, live=self._report, final=self._collect)
        self._room = max(min(ctx.limits.result_chars - _NOTE_CHARS, most), 2)
        self._head_room = self._room * 6 // 10
        self._tail_room = self._room - self._head_room
        self._head = self._tail = ""
        self._chars = self._bytes = 0
        self._unspilled: bytearray | None = bytearray()
        self._file: BinaryIO | None = None

    def add(self, data: bytes) -> None:
        self._masked.add(data)
        self._bytes += len(data)
        if self._bytes > self._ctx.limits.output_bytes:
            raise Flood

    def _report(self, data: bytes) -> None:
        self._ctx.progress(data.decode(errors="replace")[-self._tail_room :])

    def _collect(self, data: bytes) -> None:
        text = data.decode(errors="replace")
        self._chars += len(text)
        free = self._head_room - len(self._head)
        self._head += text[:free]
        self._tail = (self._tail + text[free:])[-self._tail_room :]
        self._keep(data)

    def _keep(self, data: bytes) -> None:
        if self._unspilled is None:
            return
        self._unspilled += data
        if self._chars <= self._room:
            return
        try:
            if self._file is None:
                self.spill = self._new_folder()
                self._file = self.spill.output.open("ab", buffering=0)
            self._file.write(self._unspilled)
            self._unspilled.clear()
        except OSError as error:  # a full disk must not end the command
            self.spill = self._unspilled = None
            self._ctx.notify(f"A command's long output could not be kept: {error.strerror}.")

    def close(self) -> None:
        self._masked.close()
        if self._file:
            self._file.close()

    def text(self, whereabouts: str) -> str:
        lost = self._chars - len(self._head) - len(self._tail)
        gap = f"\n[... {lost:,} characters left out{whereabouts} ...]\n" if lost else ""
        return self._head + gap + self._tail
