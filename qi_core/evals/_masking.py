"""Keeping keys out of everything that a run stores or sends."""

import os
from typing import Any

from qi_core._util.redaction import Mask, mask_json
from qi_core._util.text_and_json import valid_unicode
from qi_core.masking import Masker


def make_mask(host_mask: Mask | None = None, *, broad: bool = False) -> Mask:
    """Return a mask for the host's keys, the environment's keys, and text shaped like a key.

    `broad` is as for `Masker`.
    """
    masker = Masker(shapes=True, broad=broad)
    masker.learn(os.environ)
    return lambda text: masker.mask(host_mask(text) if host_mask else text)


def sanitize(value: Any, mask: Mask) -> Any:
    """Return a string or a JSON value that is safe to store: without keys, and valid as UTF-8."""
    return mask_json(value, lambda text: mask(valid_unicode(text)))
