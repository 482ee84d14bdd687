"""Keeping keys out of all that a run stores or sends."""

import os
import re
from collections.abc import Callable
from typing import Any

from qi_core._json import clean
from qi_core._secrets import REDACTED, Secrets
from qi_core.extensions._observing import Private

Mask = Callable[[str], str]

_KEY_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"sk-(?!(?:[a-z]{1,15}\b-?)+(?![\w-]))[\w-]{20,}"  # OpenAI and others, but not plain words
    r"|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|gl(?:pat|ptt|dt|rt|cbt|oas)-[\w.-]{20,}"  # GitLab
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"  # AWS
    r"|AIza[\w-]{35}"  # Google
    r"|xox[abprs]-[\w-]{20,}"  # Slack
    r")|-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)",
    re.ASCII | re.DOTALL,
)


def masker(mask: Mask | None = None) -> Mask:
    """Return what takes out the host's keys, the environment's, and text with a key's shape."""
    (secrets := Secrets()).learn_from_json(dict(os.environ))
    return lambda text: _KEY_SHAPES.sub(REDACTED, secrets.mask(mask(text) if mask else text))


def masked(value: Any, mask: Mask) -> Any:
    """Return text or a JSON value fit to be stored: with no keys, and valid as UTF-8."""
    return Private(value).shown(lambda text: mask(clean(text)))
