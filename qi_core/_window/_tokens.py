"""Estimating tokens with no tokenizer, for text that the provider has not counted yet."""

import string

_PLAIN = (string.ascii_lowercase + " ").encode()
_DENSE = (string.ascii_uppercase + string.digits).encode()

MESSAGE_TOKENS = 5
"""What a chat template puts around each message and each call."""


def estimate(text: str) -> int:
    """Return a count that is on the high side for prose, code and Chinese.

    Lower-case words pack four bytes into a token, punctuation and other scripts about two, and
    numbers and hashes little more than one.
    """
    data = text.encode("utf-8", "replace")
    others = data.translate(None, _PLAIN)
    dense = len(others) - len(others.translate(None, _DENSE))
    return (len(data) * 25 + len(others) * 22 + dense * 40 + 99) // 100
