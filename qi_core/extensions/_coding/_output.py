"""What a command prints while the model waits for it."""

import codecs
from collections.abc import Callable
from typing import BinaryIO

from qi_core import Context
from qi_core.extensions._job_folder import Flood, JobFolder

_NOTE_CHARS = 600


class Output:
    """Reports output as progress, keeps its head and its tail, and spills it if it is longer."""

    def __init__(self, ctx: Context, most: int, new_folder: Callable[[], JobFolder]) -> None:
        self.spill: JobFolder | None = None
        """Where all of the output is, if that was needed and worked."""
        self.recent = ""
        self._ctx = ctx
        self._new_folder = new_folder
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._room = max(min(ctx.limits.result_chars - _NOTE_CHARS, most), 2)
        self._head_room = self._room * 6 // 10
        self._tail_room = self._room - self._head_room
        self._head = self._tail = ""
        self._chars = self._bytes = 0
        self._unspilled: bytearray | None = bytearray()
        self._file: BinaryIO | None = None

    def add(self, data: bytes) -> None:
        if text := self._decoder.decode(data, final=not data):
            self._ctx.progress(text[-self._tail_room :])
            self._chars += len(text)
            self.recent = (self.recent + text[-_NOTE_CHARS:])[-_NOTE_CHARS:]
            free = self._head_room - len(self._head)
            self._head += text[:free]
            self._tail = (self._tail + text[free:])[-self._tail_room :]
        self._keep(data)
        self._bytes += len(data)
        if data and self._bytes > self._ctx.limits.output_bytes:
            raise Flood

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
        self.add(b"")
        if self._file:
            self._file.close()

    def text(self, whereabouts: str) -> str:
        lost = self._chars - len(self._head) - len(self._tail)
        gap = f"\n[... {lost:,} characters left out{whereabouts} ...]\n" if lost else ""
        return self._head + gap + self._tail
