"""What the audit log and traces share: text kept out of sight, and one warning when they fail."""

import hashlib
import json
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from qi_core import ToolResult

Mask = Callable[[str], str]

NAME_CHARS = 200
"""A model may call a tool by any name, and a name is not to carry a text."""
_DEEPEST = 50


class Private(NamedTuple):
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

    def shown(self, mask: Mask) -> Any:
        """Return it without keys. Each string is masked alone, since JSON would escape them."""
        return _masked(self.value if isinstance(self.value, str) else json.loads(self.text), mask)


def _masked(value: Any, mask: Mask, depth: int = 0) -> Any:
    if depth == _DEEPEST:  # or a model could nest its arguments past what can be written
        return mask(Private(value).text)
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


class Trouble:
    """The first failure of work in the background, which the user is to hear of once."""

    def __init__(self) -> None:
        self.text: str | None = None
        self._told = False

    def note(self, text: str) -> None:
        self.text = self.text or text

    def notices(self) -> list[str]:
        """Return what `qi_notices` does."""
        text = self.text
        self._told = self._told or bool(text)
        return [text] if text else []

    def close(self) -> None:
        """Log it if it came too late for a notice, as with the last write of a short program."""
        if self.text and not self._told:
            self._told = True
            logging.getLogger("qi_core").warning(self.text)
