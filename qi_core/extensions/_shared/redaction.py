"""Keeping keys and private text out of audit logs and traces."""

import hashlib
import re
from typing import Any, NamedTuple

from qi_core import ToolResult
from qi_core._util.redaction import Mask, compact_text, mask_json

MAX_NAME_CHARS = 200
"""The longest tool name to record. A model may call any name, and could put private text in one."""


class PrivateValue(NamedTuple):
    """A string or a JSON value that a person, a model or a tool wrote."""

    value: Any

    @property
    def text(self) -> str:
        """The value itself if it is a string, and otherwise its compact JSON."""
        return compact_text(self.value)

    def measure(self) -> tuple[int, str]:
        """Return the text's length in characters, and its SHA-256."""
        text = self.text
        return len(text), hashlib.sha256(text.encode(errors="replace")).hexdigest()

    def masked(self, mask: Mask) -> Any:
        """Return the value with its keys masked."""
        return mask_json(self.value, mask)


def error_code(result: ToolResult) -> str | None:
    """Return a result's error code, such as `timeout`, or None if the call succeeded.

    A tool may put a whole sentence there, which could be private. That becomes `tool_error`.
    """
    if not result.error:
        return None
    is_code = re.fullmatch(r"[A-Za-z][\w.-]{0,39}", str(result.error), re.ASCII)
    return result.error if is_code else "tool_error"
