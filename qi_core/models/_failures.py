"""Turns a provider's failure into one of our errors, for every transport."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from qi_core._util.json import as_object, as_objects, as_text, loads
from qi_core.errors import (
    AuthenticationFailed,
    ConfigError,
    ContextOverflow,
    ModelError,
    RateLimited,
)
from qi_core.masking import Masker

_OVERFLOW = (
    r"context[ _-]?(length|window|size)|(prompt|input) (is )?too long|too many tokens"
    r"|exceeds the maximum number of tokens|maximum prompt length|reduce the length of the messages"
    r"|range of input length|exceeded model token limit|prompt exceeds max length|prompt ?超长"
    r"|token count of \d+ exceeds|request_too_large|maximum allowed input length"
)
_WINDOW = (
    r"(?:context (?:length|size|window)|prompt length|tokens allowed|limit|length should be)"
    r"(?: is| of|:| \[1,)? \(?(\d{4,8})\b"
    r"|> (\d{4,8}) maximum"
)
_QUOTA = (
    r"insufficient[ _](quota|balance|credits?)|exceeded your current quota|credit balance"
    r"|spend_limit|specified (workspace )?API usage limits"
)
_WAIT = r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?(?:ms|[hms])[a-z]* ?)+)"
_SECONDS = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
_REASONING = (
    r"bound to a different conversation|signature.{0,40}thinking|thinking.{0,40}signature"
    r"|thinking.{0,80}cannot be modified|thought[ _]?signature|encrypted[ _]content"
    r"|type 'reasoning' was provided without|required 'reasoning' item|Item with id .* not found"
)
_IMAGE = r"image|\bvision\b|multi-?modal|inline_?data|图片|图像"
_NO_MODEL = r"model_not_found|model\b.*\b(does not exist|not found)"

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
    """Return a key that can go in a header, or raise an error that does not show the key."""
    if key and not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(
            f"The API key from {source} holds a space or a character that is not ASCII. "
            "Copy it again."
        )
    return key or None


def explain(body: object) -> str:
    """Return what an error body says: its message, its code, and any upstream error or wait."""
    if isinstance(body, list) and body:  # Google wraps some errors in a list
        body = body[0]
    error = as_object(body).get("error") or body
    fields = as_object(error)
    if not (text := as_text(fields.get("message"))):
        return as_text(error)
    details = fields.get("details")
    if isinstance(code := fields.get("code") or as_object(details).get("error_code"), str):
        text += f" ({code})"
    if upstream := as_object(fields.get("metadata")).get("raw"):
        with suppress(ValueError):
            upstream = loads(as_text(upstream).encode())
        text += f": {explain(upstream)}"
    for detail in as_objects(details):
        if "retryDelay" in detail and not re.search(_WAIT, text, re.I):
            text += f" Retry in {detail['retryDelay']}"
    return text


def status_in(error: object) -> int | None:
    """Return the HTTP status that an error inside a stream stands for, if it names one."""
    code, kind = as_object(error).get("code"), as_object(error).get("type")
    if type(code) is int and 400 <= code < 600:
        return code
    if code == "tool_use_failed":  # the model wrote a bad call, and may do better next time
        return None
    if re.search(r"image|policy|residency", as_text(code)):
        return 400
    return _STATUSES.get(as_text(code)) or _STATUSES.get(as_text(kind))


def failure(
    model: str,
    status: int | None,
    text: str,
    *,
    secrets: Iterable[str],
    headers: Mapping[str, str] | None = None,
) -> ModelError:
    """Classify a failure. With no status, the connection or the stream broke."""
    text = " ".join(Masker(secrets).mask(text).split())[:4000]
    said = text[:600].rstrip(".")
    cause = f"{model} answered {status}: {said}." if status else f"{model} failed: {said}."
    if status in (401, 403) or re.search("API key (not valid|expired)", text):  # Gemini's 400
        return AuthenticationFailed(f"{cause} Check the API key.", status=status)
    wait = _wait_in_headers(headers or {})
    wait = _wait_in_text(text) if wait is None else wait
    # Gemini words its limit for each minute as a spent quota, but adds when to come back.
    if status == 402 or (re.search(_QUOTA, text, re.I) and not re.search("retry", text, re.I)):
        return RateLimited(f"{cause} Check the account's quota and billing.", status=status)
    if status == 429:
        return RateLimited(cause, status=status, retryable=True, retry_after=wait)
    if status == 413 or (status != 503 and re.search(_OVERFLOW, text, re.I)):
        overflow = ContextOverflow(cause, status=status)
        if named := re.search(_WINDOW, text, re.I):
            overflow.window = int(named[1] or named[2])
        return overflow
    if status is None or status in (408, 409) or (status >= 500 and status != 501):
        error = ModelError(cause, status=status, retryable=True, retry_after=wait)
    elif status == 404 or status < 400 or re.search(_NO_MODEL, text):
        error = ModelError(f"{cause} Check the model's name and base URL.", status=status)
    else:
        error = ModelError(cause, status=status)
    # llama.cpp refuses an image with a 500, and OpenRouter with a 404.
    if status in (400, 404, 415, 422, 500) and not re.search(_NO_MODEL, text):
        if re.search(_REASONING, text, re.I):
            error.refused = "reasoning"
        elif re.search(_IMAGE, text, re.I):
            error.refused = "images"
    return error


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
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
    """Read a wait such as "try again in 1m2.5s" or "retry after 20 seconds"."""
    if not (found := re.search(_WAIT, text.lower())):
        return None
    amounts = re.findall(r"([\d.]+) ?(ms|mil|[hms])", found[1])
    return sum(float(number) * _SECONDS[unit] for number, unit in amounts)
