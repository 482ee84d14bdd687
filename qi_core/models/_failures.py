"""From a provider's failure to one of our errors, for both transports."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from qi_core._json import as_object, as_text
from qi_core._secrets import redact
from qi_core.errors import (
    AuthenticationFailed,
    ConfigError,
    ContextOverflow,
    ModelError,
    RateLimited,
)

BROKEN_ENDINGS = ("error", "abort", "insufficient_system_resource", "MALFORMED_FUNCTION_CALL")
"""Finish reasons by which a provider says that it could not finish."""

_OVERFLOW = (
    r"context[ _-]?(length|window|size)|prompt is too long|input is too long|too many tokens"
    r"|exceeds the maximum number of tokens|maximum prompt length|reduce the length of the messages"
    r"|range of input length|exceeded model token limit|prompt exceeds max length|prompt ?超长"
    r"|token count of \d+ exceeds|request_too_large"
)
_WINDOW = (
    r"(?:context (?:length|size|window)|prompt length|tokens allowed|limit|length should be)"
    r"(?: is| of|:| \[1,)? \(?(\d{4,8})\b"
    r"|> (\d{4,8}) maximum"
)
_QUOTA = r"insufficient[ _](quota|balance|credits?)|exceeded your current quota|credit balance"


def check_key(key: str | None, source: str) -> str | None:
    """Return a key that can go in a header. The error, of course, does not show it."""
    if key and not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(
            f"The API key from {source} holds a space or a character that is not ASCII. "
            "Copy it again."
        )
    return key or None


def explain(body: object) -> str:
    """Return what an error body says: its message, and its code if that is a word."""
    error = as_object(body).get("error", body)
    fields = as_object(error)
    message, code = fields.get("message"), fields.get("code")
    if not message:
        return as_text(error)
    return f"{as_text(message)} ({code})" if isinstance(code, str) else as_text(message)


def failure(
    model: str,
    status: int | None,
    text: str,
    *,
    secrets: Iterable[str],
    headers: Mapping[str, str] | None = None,
) -> ModelError:
    """Classify a failure. With no status, the connection or the stream broke."""
    said = " ".join(redact(text, secrets).split())[:600].rstrip(".")
    cause = f"{model} answered {status}: {said}." if status else f"{model} failed: {said}."
    if status in (401, 403) or "API key not valid" in text:  # Gemini says so with a 400
        return AuthenticationFailed(f"{cause} Check the API key.", status=status)
    wait = _retry_after({name.lower(): value for name, value in (headers or {}).items()})
    # Gemini words its limit for each minute as a spent quota, but adds when to come back.
    if status == 402 or (re.search(_QUOTA, text, re.I) and not re.search("retry", text, re.I)):
        return RateLimited(f"{cause} Check the account's quota and billing.", status=status)
    if status == 429:
        return RateLimited(cause, status=status, retryable=True, retry_after=wait)
    if status != 503 and re.search(_OVERFLOW, text, re.I):
        overflow = ContextOverflow(cause, status=status)
        if named := re.search(_WINDOW, text, re.I):
            overflow.window = int(named[1] or named[2])
        return overflow
    if status is None or status in (408, 409) or (status >= 500 and status != 501):
        return ModelError(cause, status=status, retryable=True, retry_after=wait)
    remedy = " Check the model's name and base URL." if status == 404 or status < 400 else ""
    return ModelError(cause + remedy, status=status)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    import email.utils

    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        date = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(0, date.timestamp() - time.time())
    return None
