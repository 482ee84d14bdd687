"""What the audit log and traces share: text kept out of sight, and one warning when they fail."""

import asyncio
import codecs
import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from qi_core import ToolResult

Mask = Callable[[str], str]

MAX_NAME_CHARS = 200
"""A model may call a tool by any name, and a name is not to carry a text."""
_DEEPEST = 50


class PrivateValue(NamedTuple):
    """What a person, a model or a tool wrote: a string, or JSON."""

    value: Any

    @property
    def text(self) -> str:
        if isinstance(self.value, str):
            return self.value
        return json.dumps(self.value, ensure_ascii=False, separators=(",", ":"), default=str)

    def measure(self) -> tuple[int, str]:
        """Return its length in characters, and its SHA-256."""
        text = self.text
        return len(text), hashlib.sha256(text.encode(errors="replace")).hexdigest()

    def masked(self, mask: Mask) -> Any:
        """Return it without keys. Each string is masked alone, since JSON would escape them."""
        return _masked(self.value if isinstance(self.value, str) else json.loads(self.text), mask)


def _masked(value: Any, mask: Mask, depth: int = 0) -> Any:
    if depth == _DEEPEST:  # or a model could nest its arguments past what can be written
        return mask(PrivateValue(value).text)
    if isinstance(value, dict):
        return {mask(key): _masked(item, mask, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask, depth + 1) for item in value]
    return mask(value) if isinstance(value, str) else value


def error_code(result: ToolResult) -> str | None:
    """A tool may give a sentence where a word such as `timeout` belongs."""
    if not result.error:
        return None
    is_code = re.fullmatch(r"[A-Za-z][\w.-]{0,39}", str(result.error), re.ASCII)
    return result.error if is_code else "tool_error"


_CONTEXT_CHARS = 1000
_HELD_CHARS = 16_000
_SILENCE_SECONDS = 0.2


class MaskedOutput:
    """Takes chunks of bytes in `add`, and passes them on without keys. Call `close` at the end.

    Args:
        live: Gets each line when it is finished, and an unfinished one after a short wait. If the
            command pauses in the middle of a key, it may get a start too short to be recognised.
        final: Gets the same output, but never early, so it is the one to keep.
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
        # Bytes that are not UTF-8 come out as they went in.
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._context = ""
        """The end of what has been passed on, unmasked, in which a key may have begun."""
        self._held = ""
        self._previewed = ""
        """What `live` has already got for the held text."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, data: bytes) -> None:
        self._held += self._decoder.decode(data)
        if end := self._end_of_ready_text():
            self._release(end)
        if self._held and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._preview)

    def close(self) -> None:
        self._held += self._decoder.decode(b"", final=True)
        self._release(len(self._held))

    def _end_of_ready_text(self) -> int:
        """Return the end of the last line, or in a very long line a place outside any key."""
        held = self._held
        end = max(held.rfind("\n"), held.rfind("\r")) + 1
        last_line = held.rfind("\n", 0, max(end - 1, 0)) + 1
        if "-----BEGIN " in held[last_line:end]:  # only the next line shows whether it is a key's
            end = last_line
        if len(held) - end <= _HELD_CHARS:
            return end
        for end in range(len(held) - _CONTEXT_CHARS, len(held) - 5 * _CONTEXT_CHARS, -500):
            before, after = held[end - _CONTEXT_CHARS : end], held[end : end + _CONTEXT_CHARS]
            if self._mask(before) + self._mask(after) == self._mask(before + after):
                break
        return end

    def _release(self, end: int) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        text, self._held = self._held[:end], self._held[end:]
        masked = self._masked(text)
        self._context = (self._context + text)[-_CONTEXT_CHARS:]
        unseen = _after(self._previewed, masked)
        self._previewed = "" if unseen else self._previewed[len(masked) :]
        if unseen:
            self._live(_encoded(unseen))
        if masked and self._final:
            self._final(_encoded(masked))

    def _preview(self) -> None:
        self._timer = None
        masked = self._masked(self._held)
        with suppress(OSError):  # nobody could catch it here, and the next line will meet it again
            if unseen := _after(self._previewed, masked):
                self._live(_encoded(unseen))
            self._previewed = masked

    def _masked(self, text: str) -> str:
        whole = self._mask(self._context + text)  # first, since the masker may learn from it
        return _after(self._mask(self._context), whole)


def _after(earlier: str, text: str) -> str:
    """Return text from the place where it stops repeating the earlier text."""
    return text[len(earlier if text.startswith(earlier) else commonprefix([earlier, text])) :]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
