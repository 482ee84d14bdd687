"""Applying a function that masks keys to every string in a JSON value."""

import json
from collections.abc import Callable
from typing import Any

Mask = Callable[[str], str]
"""A function that returns text with its keys masked."""

_MAX_DEPTH = 50


def compact_text(value: Any) -> str:
    """Return the value itself if it is a string, and otherwise its compact JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def mask_json(value: Any, mask: Mask) -> Any:
    """Return a string or a JSON value with `mask` applied to each string in it.

    Each string is masked separately, because JSON's escapes could hide a key from the masker.
    """
    plain = value if isinstance(value, str) else json.loads(compact_text(value))
    return _mask_strings(plain, mask)


def _mask_strings(value: Any, mask: Mask, depth: int = 0) -> Any:
    if depth == _MAX_DEPTH:  # A model could nest its arguments too deeply to be serialised.
        return mask(compact_text(value))
    if isinstance(value, dict):
        return {mask(key): _mask_strings(item, mask, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_strings(item, mask, depth + 1) for item in value]
    return mask(value) if isinstance(value, str) else value
