"""Masking a command's output while it streams."""

import asyncio
import codecs
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix

_CONTEXT_CHARS = 1000
_MAX_HELD_CHARS = 16_000
_PREVIEW_DELAY_SECONDS = 0.2


class MaskedOutput:
    """Masks a command's output as it arrives, even if a key is split between two chunks.

    Pass each chunk to `add`, and call `close` at the end.

    Args:
        mask: Masks the keys in a text.
        live: Receives each line when it is complete, and an incomplete line after a short wait. If
            the command pauses in the middle of a key, `live` may receive a start of the key that
            is too short to be recognised.
        final: Receives the same output, but never early, so this is the output to keep.
    """

    def __init__(
        self,
        mask: Callable[[str], str],
        *,
        live: Callable[[bytes], object],
        final: Callable[[bytes], object] | None = None,
    ) -> None:
        self._mask = mask
        self._live = live
        self._final = final
        # With surrogateescape, bytes that are not UTF-8 pass through unchanged.
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._context = ""
        """The end of the released text, unmasked. A key may have begun there."""
        self._held = ""
        """The text that has not been released, because it may end in the middle of a key."""
        self._previewed = ""
        """The masked form of the held text that `live` has already received."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, data: bytes) -> None:
        """Take the next chunk of output. Call this on the event loop."""
        self._held += self._decoder.decode(data)
        if end := self._end_of_ready_text():
            self._release(end)
        if self._held and not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_PREVIEW_DELAY_SECONDS, self._preview)

    def close(self) -> None:
        """Release the text that is still held."""
        self._held += self._decoder.decode(b"", final=True)
        self._release(len(self._held))

    def _end_of_ready_text(self) -> int:
        """Return the end of the last whole line, or in a very long line an offset outside a key."""
        held = self._held
        end = max(held.rfind("\n"), held.rfind("\r")) + 1
        last_line_start = held.rfind("\n", 0, max(end - 1, 0)) + 1
        # Only the next line will show whether this header starts a private key.
        if "-----BEGIN " in held[last_line_start:end]:
            end = last_line_start
        if len(held) - end <= _MAX_HELD_CHARS:
            return end
        for end in range(len(held) - _CONTEXT_CHARS, len(held) - 5 * _CONTEXT_CHARS, -500):
            before, after = held[end - _CONTEXT_CHARS : end], held[end : end + _CONTEXT_CHARS]
            if self._mask(before) + self._mask(after) == self._mask(before + after):
                break
        return end

    def _release(self, end: int) -> None:
        """Mask the held text up to an offset, and pass it to `live` and `final`."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        text, self._held = self._held[:end], self._held[end:]
        masked = self._mask_in_context(text)
        self._context = (self._context + text)[-_CONTEXT_CHARS:]
        unseen = _after_common_prefix(self._previewed, masked)
        self._previewed = "" if unseen else self._previewed[len(masked) :]
        if unseen:
            self._live(_encode(unseen))
        if masked and self._final:
            self._final(_encode(masked))

    def _preview(self) -> None:
        """Pass the held text to `live` without releasing it."""
        self._timer = None
        masked = self._mask_in_context(self._held)
        # Nobody could catch an error in a timer's callback, and the next line will raise it again.
        with suppress(OSError):
            if unseen := _after_common_prefix(self._previewed, masked):
                self._live(_encode(unseen))
            self._previewed = masked

    def _mask_in_context(self, text: str) -> str:
        # The whole text is masked first, because the masker may learn a key from it.
        whole = self._mask(self._context + text)
        return _after_common_prefix(self._mask(self._context), whole)


def _after_common_prefix(earlier: str, text: str) -> str:
    """Return the rest of `text`, from where it stops repeating `earlier`."""
    prefix = earlier if text.startswith(earlier) else commonprefix([earlier, text])
    return text[len(prefix) :]


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
