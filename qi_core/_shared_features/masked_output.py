"""Turning a command's output into plain, masked text while it streams."""

import asyncio
import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from os.path import commonprefix

_CONTEXT_CHARS = 1000
_MAX_HELD_CHARS = 16_000
_PREVIEW_DELAY_SECONDS = 0.2

# The escape sequences of ECMA-48: a control sequence such as a colour, a string such as a title or
# a link, and the short ones. The lengths are bounded, so that little is held back for a stray ESC.
_CONTROL_START = r"\[[0-?]{0,200}+[ -/]{0,4}+"
_STRING_START = r"[\]P^_X][^\a\x1b\n]{0,4000}+"
_SHORT_START = r"[ -/]{0,4}+"
_ESCAPE = rf"\x1b(?:{_CONTROL_START}[@-~]|{_STRING_START}(?:\a|\x1b\\)|{_SHORT_START}[0-~])?"
_UNFINISHED_ESCAPE = rf"\x1b(?:{_CONTROL_START}|{_STRING_START}\x1b?|{_SHORT_START})\Z"
_TO_FIRST_COLUMN = r"\x1b\[[01]?G"

_CARRIAGE_RETURN = "\N{SYMBOL FOR CARRIAGE RETURN}"
_BAR = r"#=>\u2500-\u25ff\u2800-\u28ff"
_PROGRESS = r"\d ?%|\.\.\.|[#=]{3}|[\u2026\u2500-\u25ff\u2800-\u28ff]|^\s*[-\\|/]?\s*$"
"""Matches a percentage, dots, a bar, a spinner or a blank line."""
_CHANGING = rf"[\d.?:\s{_BAR}-]|[kKMG]i?B?\b"
"""Matches what differs between two states of one line of progress: numbers, units and bars."""


class MaskedOutput:
    """Masks a command's output as it arrives, even if a key is split between two chunks.

    Pass each chunk to `add`, and call `close` at the end. Escape sequences are removed before the
    masking, because a colour in the middle of a key would hide the key from the masker.

    Args:
        mask: Masks the keys in a text.
        live: Receives each line when it is complete, and an incomplete line after a short wait. If
            the command pauses in the middle of a key, `live` may receive a start of the key that
            is too short to be recognised.
        final: Receives the same output, but never early, and without the text that a carriage
            return overwrites. This is the output to keep.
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
        self._unfinished_escape = ""
        """The start of an escape sequence, whose end is in the next chunk."""
        self._redrawn_line = ""
        """The masked line that `final` has not received, because it may still be overwritten."""
        self._context = ""
        """The end of the released text, unmasked. A key may have begun there."""
        self._held = ""
        """The text that has not been released, because it may end in the middle of a key."""
        self._previewed = ""
        """The masked form of the held text that `live` has already received."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, data: bytes) -> None:
        """Take the next chunk of output. Call this on the event loop."""
        self._held += self._without_escapes(self._decoder.decode(data))
        if end := self._end_of_ready_text():
            self._release(end)
        if self._held and not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_PREVIEW_DELAY_SECONDS, self._preview)

    def close(self) -> None:
        """Release the text that is still held."""
        if self._unfinished_escape:
            self._held += re.sub(_ESCAPE, "", self._unfinished_escape)
            self._unfinished_escape = ""
        self._held += self._decoder.decode(b"", final=True)
        self._release(len(self._held))
        if self._redrawn_line and self._final:
            self._final(_encode(self._redrawn_line.removesuffix("\r")))
            self._redrawn_line = ""

    def _without_escapes(self, text: str) -> str:
        text, self._unfinished_escape = self._unfinished_escape + text, ""
        if "\x1b" not in text:
            return text
        if unfinished := re.search(_UNFINISHED_ESCAPE, text):
            text, self._unfinished_escape = text[: unfinished.start()], unfinished[0]
        return re.sub(_ESCAPE, "", re.sub(_TO_FIRST_COLUMN, "\r", text))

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
        if self._final and (settled := self._settled_text(masked)):
            self._final(_encode(settled))

    def _settled_text(self, masked: str) -> str:
        """Return the text that nothing can overwrite any more, and keep the rest for later."""
        text = self._redrawn_line + masked
        settled = without_overwritten(text)
        self._redrawn_line = ""
        if text.endswith("\r"):
            line_start = max(settled.rfind("\n"), settled.rfind(_CARRIAGE_RETURN)) + 1
            settled, self._redrawn_line = settled[:line_start], settled[line_start:] + "\r"
        return settled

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


def without_overwritten(text: str) -> str:
    """Keep only the last state of each line of progress that a carriage return redraws.

    Any other carriage return inside a line is data, as from `paste` on files with CRLF. It is shown
    as a symbol, and nothing is dropped.
    """
    if "\r" not in text:
        return text
    lines = []
    for line in text.split("\n"):
        states = line.rstrip("\r").split("\r")
        kept = [state for state, later in pairwise(states) if not _is_redrawn(state, later)]
        lines.append(_CARRIAGE_RETURN.join([*kept, states[-1]]))
    return "\n".join(lines)


def _is_redrawn(state: str, later: str) -> bool:
    """Return True if a line is progress that the later text replaces, and not data."""
    if not (state.strip() and later.strip()):
        return True
    words, later_words = re.sub(_CHANGING, "", state), re.sub(_CHANGING, "", later)
    is_row_of_numbers = re.search(r"[,;]", words) and not re.search(r"\w", words)
    if words and words == later_words and not is_row_of_numbers:
        return True
    is_indented = later.startswith(" ") and not state.startswith(" ")
    if later.startswith(("\t", ",", ";", ")")) or is_indented:
        return False
    # A bare counter has no space before it, unlike the numbers that `xargs` joins.
    is_counter = not (words or later_words or later.startswith(" "))
    return is_counter or bool(re.search(_PROGRESS, state))


def _after_common_prefix(earlier: str, text: str) -> str:
    """Return the rest of `text`, from where it stops repeating `earlier`."""
    prefix = earlier if text.startswith(earlier) else commonprefix([earlier, text])
    return text[len(prefix) :]


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
