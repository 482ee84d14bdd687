"""Keeping keys out of all that a run stores or sends."""

import os
from collections.abc import Callable
from typing import Any

from qi_core._util.json import clean
from qi_core._util.redaction import mask_json
from qi_core.masking import Masker

Mask = Callable[[str], str]


def masker(mask: Mask | None = None) -> Mask:
    """Return what takes out the host's keys, the environment's, and text with a key's shape."""
    (own := Masker(shapes=True)).learn(os.environ)
    return lambda text: own.mask(mask(text) if mask else text)


def masked(value: Any, mask: Mask) -> Any:
    """Return text or a JSON value fit to be stored: with no keys, and valid as UTF-8."""
    return mask_json(value, lambda text: mask(clean(text)))
