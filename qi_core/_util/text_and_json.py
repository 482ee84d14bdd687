"""JSON at orjson's speed, without its refusals."""

import json
from typing import Any

import orjson

Json = dict[str, Any]

MAX_DEPTH = 100
"""How deeply a value may be nested. Python's own tools recurse, and fail at a few hundred."""


def valid_unicode(text: str) -> str:
    """Return text that UTF-8 can hold: split surrogate pairs join, lone ones become U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def loads(data: bytes) -> Any:
    """Parse JSON, with `NaN`, lone surrogates and invalid UTF-8 allowed, or raise ValueError."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            return json.loads(data.decode(errors="replace"))
        except RecursionError:
            raise ValueError("nested too deeply") from None


def dumps(value: Any) -> bytes:
    """Serialise to UTF-8 on one line. Raises TypeError for what is not JSON."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer past 64 bits
        return valid_unicode(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def dump_line(value: Any) -> bytes:
    """Serialise as one record of JSON Lines, which no reader's idea of a line break can split."""
    line = dumps(value)
    if not line.isascii():
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line + b"\n"


def is_too_deep(value: Any) -> bool:
    """Whether arrays and objects are nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return any(isinstance(item, dict | list | tuple) for item in level)


def clear_gradually(values: list[Any]) -> None:
    """Empty a list in a thread, a part at a time. Freeing a long one at once keeps the GIL."""
    while values:
        del values[-1000:]


def as_object(value: Any) -> Json:
    """Return the value if it is an object, else an empty one. For data that others wrote."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    """Return the objects in the value, if it is an array."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    """Return a string as it is, nothing for null, and any other value as its JSON."""
    if isinstance(value, str):
        return valid_unicode(value)
    return "" if value is None else dumps(value).decode()


def shorten(text: str, limit: int) -> str:
    """Fit text into `limit` characters: 60% head, a note of what is left out, then the tail."""
    if len(text) <= limit:
        return text
    room = max(limit - len(omission_note(len(text), "characters")), 0)
    head = room * 6 // 10
    tail = text[len(text) - (room - head) :]
    return text[:head] + omission_note(len(text) - room, "characters") + tail


def omission_note(count: int, unit: str) -> str:
    """The note that stands where the middle of a long output was."""
    return f"\n[... {count:,} {unit} left out ...]\n"
