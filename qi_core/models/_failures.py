"""Turns a provider's failure into one of our errors, and says whether and when to retry."""

import random
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

from qi_core._limits import Retry
from qi_core._util.text_and_json import as_object, as_objects, as_text, loads
from qi_core.errors import (
    AuthenticationFailed,
    ConfigError,
    ContextOverflow,
    ModelError,
    RateLimited,
)
from qi_core.masking import Masker

# Providers share no error codes, so these patterns recognise an error by its message.
_CONTEXT_OVERFLOW = (
    r"context[ _-]?(length|window|size)|(prompt|input) (is )?too long|too many tokens"
    r"|exceeds the maximum number of tokens|maximum prompt length|reduce the length of the messages"
    r"|range of input length|exceeded model token limit|prompt exceeds max length|prompt ?超长"
    r"|token count of \d+ exceeds|request_too_large|maximum allowed input length"
)
_WINDOW_SIZE = (
    r"(?:context (?:length|size|window)|prompt length|tokens allowed|limit|length should be)"
    r"(?: is| of|:| \[1,)? \(?(\d{4,8})\b"
    r"|> (\d{4,8}) maximum"
)
_QUOTA_SPENT = (
    r"insufficient[ _](quota|balance|credits?)|exceeded your current quota|credit balance"
    r"|spend_limit|specified (workspace )?API usage limits"
)
_RETRY_AFTER = r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?(?:ms|[hms])[a-z]* ?)+)"
_SECONDS_PER_UNIT = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
_REASONING_REFUSED = (
    r"bound to a different conversation|signature.{0,40}thinking|thinking.{0,40}signature"
    r"|thinking.{0,80}cannot be modified|thought[ _]?signature|encrypted[ _]content"
    r"|type 'reasoning' was provided without|required 'reasoning' item|Item with id .* not found"
)
_PDF_REFUSED = (
    r"\bpdfs?\b|document has no pages|page limit|badly formatted or corrupted|support file input"
)
_IMAGE_REFUSED = r"image|\bvision\b|multi-?modal|inline_?data|图片|图像"
_CANNOT_TAKE = r"not support|unsupported|missing data|unknown format|failed to (load|decode)"
_UNKNOWN_MODEL = r"model_not_found|model\b.*\b(does not exist|not found)"

_STATUSES = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "server_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
"""The HTTP status that an error's code or type stands for, when it arrives inside a stream."""


def check_key(key: str | None, source: str) -> str | None:
    """Return the key, or None if it is empty.

    Raises `ConfigError` if the key cannot go in a header. The error names `source`, not the key.
    """
    if key and not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(
            f"The API key from {source} holds a space or a character that is not ASCII. "
            "Copy it again."
        )
    return key or None


def error_message(body: object) -> str:
    """Return the message of an error body, with its code and any upstream error or retry delay."""
    if isinstance(body, list) and body:  # Google wraps some errors in a list.
        body = body[0]
    error = as_object(body).get("error") or body
    fields = as_object(error)
    text = as_text(fields.get("message"))
    if not text:
        return as_text(error)
    details = fields.get("details")
    code = fields.get("code") or as_object(details).get("error_code")
    if isinstance(code, str):
        text += f" ({code})"
    if upstream := as_object(fields.get("metadata")).get("raw"):
        with suppress(ValueError):
            upstream = loads(as_text(upstream).encode())
        text += f": {error_message(upstream)}"
    for detail in as_objects(details):
        if "retryDelay" in detail and not re.search(_RETRY_AFTER, text, re.I):
            text += f" Retry in {detail['retryDelay']}"
    return text


def implied_status(error: object) -> int | None:
    """Return the HTTP status that an error inside a stream stands for, if it names one."""
    code = as_object(error).get("code")
    kind = as_object(error).get("type")
    if type(code) is int and 400 <= code < 600:
        return code
    if code == "tool_use_failed":  # The model wrote a bad call, so a retry may succeed.
        return None
    if re.search(r"image|policy|residency", as_text(code)):
        return 400
    return _STATUSES.get(as_text(code)) or _STATUSES.get(as_text(kind))


def classify_failure(
    model: str,
    status: int | None,
    text: str,
    *,
    secrets: Iterable[str],
    headers: Mapping[str, str] | None = None,
) -> ModelError:
    """Return the error for a provider's failure, with `secrets` masked in its message.

    A `status` of None means that the connection or the stream broke.
    """
    text = " ".join(Masker(secrets).mask(text).split())[:4000]
    excerpt = text[:600].rstrip(".")
    cause = f"{model} answered {status}: {excerpt}." if status else f"{model} failed: {excerpt}."
    # Gemini answers a bad key with a 400.
    if status in (401, 403) or re.search("API key (not valid|expired)", text):
        return AuthenticationFailed(f"{cause} Check the API key.", status=status)
    wait = _wait_in_headers(headers or {})
    if wait is None:
        wait = _wait_in_text(text)
    # Gemini describes its per-minute rate limit as a spent quota, but also says when to retry.
    if status == 402 or (
        re.search(_QUOTA_SPENT, text, re.I) and not re.search("retry", text, re.I)
    ):
        return RateLimited(f"{cause} Check the account's quota and billing.", status=status)
    if status == 429:
        return RateLimited(cause, status=status, retryable=True, retry_after=wait)
    if status == 413 or (status != 503 and re.search(_CONTEXT_OVERFLOW, text, re.I)):
        overflow = ContextOverflow(cause, status=status)
        if size := re.search(_WINDOW_SIZE, text, re.I):
            overflow.window = int(size[1] or size[2])
        return overflow
    if status is None or status in (408, 409) or (status >= 500 and status != 501):
        error = ModelError(cause, status=status, retryable=True, retry_after=wait)
    elif status == 404 or status < 400 or re.search(_UNKNOWN_MODEL, text):
        error = ModelError(f"{cause} Check the model's name and base URL.", status=status)
    else:
        error = ModelError(cause, status=status)
    # OpenRouter refuses an image with a 404.
    if status in (400, 404, 415, 422, 500) and not re.search(_UNKNOWN_MODEL, text):
        error.refused = _refused_part(text, status)
    return error


def _refused_part(text: str, status: int) -> Literal["images", "pdfs", "reasoning"] | None:
    """Return the part of the history that an error's message blames, if it blames one."""
    if re.search(_REASONING_REFUSED, text, re.I):
        return "reasoning"
    if status == 500:
        # An outage may mention a file too, but llama.cpp refuses an image with this status.
        if not re.search(_CANNOT_TAKE, text, re.I):
            return None
    elif re.search(_PDF_REFUSED, text, re.I):
        return "pdfs"
    return "images" if re.search(_IMAGE_REFUSED, text, re.I) else None


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that the response's headers ask us to wait before retrying."""
    import email.utils

    headers = {name.lower(): value for name, value in headers.items()}
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        date = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(0, date.timestamp() - time.time())
    return None


def _wait_in_text(text: str) -> float | None:
    """Return the seconds in a message such as "try again in 1m2.5s" or "retry after 20 seconds"."""
    match = re.search(_RETRY_AFTER, text.lower())
    if not match:
        return None
    amounts = re.findall(r"([\d.]+) ?(ms|mil|[hms])", match[1])
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in amounts)


def retry_delay(
    retry: Retry, failures: int, error: ModelError, *, had_output: bool
) -> float | None:
    """Return the seconds to wait before retrying, or None if we should not retry."""
    max_retries = retry.max_retries
    if had_output and retry.stream_retries is not None:
        max_retries = retry.stream_retries
    if not error.retryable or failures > max_retries:
        return None
    if error.retry_after is None:
        backoff: float = min(retry.base_delay * 2 ** min(failures - 1, 30), retry.max_delay)
        return backoff * random.uniform(0.75, 1)
    return error.retry_after if error.retry_after <= retry.max_delay else None


def add_advice(retry: Retry, error: ModelError) -> None:
    """Say what to do about an error that is not retried, if a later request may succeed."""
    if not error.retryable:
        return
    if error.retry_after is not None and error.retry_after > retry.max_delay:
        error.args = (f"{error} It asks for a wait of {error.retry_after:.0f} s; try then.",)
    else:
        error.args = (f"{error} Check the endpoint, or try again later.",)
