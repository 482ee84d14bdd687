"""Keeping keys out of everything that a run stores or sends."""

import os
from collections.abc import Callable
from typing import Any

from qi_core._util.redaction import mask_json
from qi_core._util.text_and_json import valid_unicode
from qi_core.masking import Masker

Mask = Callable[[str], str]
"""A function that returns text with its keys masked."""


def make_mask(host_mask: Mask | None = None) -> Mask:
    """Return a mask for the host's keys, the environment's keys, and text shaped like a key."""
    masker = Masker(shapes=True)
    masker.learn(os.environ)
    return lambda text: masker.mask(host_mask(text) if host_mask else text)


def sanitize(value: Any, mask: Mask) -> Any:
    """Return a string or a JSON value that is safe to store: without keys, and valid as UTF-8."""
    return mask_json(value, lambda text: mask(valid_unicode(text)))
