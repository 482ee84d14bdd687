"""Estimating tokens with no tokenizer, for text that the provider has not counted yet."""

import string

_PLAIN = (string.ascii_lowercase + " ").encode()
_DENSE = (string.ascii_uppercase + string.digits).encode()
_TWO_BYTE_STARTS = bytes(range(0xC2, 0xE0))

MESSAGE_TOKENS = 5
"""What a chat template puts around each message and each call."""


def estimate(text: str) -> int:
    """Return a count that is on the high side for prose, code and Chinese.

    Lower-case words pack four bytes into a token, punctuation about two, and numbers and hashes
    little more than one. A Chinese character is 1.4 tokens, and a Cyrillic one 0.6.
    """
    data = text.encode("utf-8", "replace")
    others = data.translate(None, _PLAIN)
    hundredths = len(data) * 25 + len(others) * 22 + _count(_DENSE, others) * 40
    if len(data) > len(text):
        hundredths -= _count(_TWO_BYTE_STARTS, others) * 34
    return (hundredths + 99) // 100


def _count(kinds: bytes, data: bytes) -> int:
    return len(data) - len(data.translate(None, kinds))
