"""Finding what a person means from a few letters."""

import re
import time
from collections.abc import Callable, Sequence

_PATTERN_SECONDS = 0.5
_SCATTERED = 1000


def loosely(word: str) -> Callable[[str], int | None]:
    """Return what scores a lower-case text that has the word's letters in order. Less is better."""
    # Each gap leaves out the letter after it, so that nothing is tried twice.
    pattern = re.compile("".join(f"[^{it}]*+({it})" for it in map(re.escape, word[:100])))

    def score(text: str) -> int | None:
        if (place := text.find(word)) >= 0:
            return place
        found = pattern.match(text)
        return _SCATTERED + found.end() - found.start(1) if found else None

    return score


def search(query: str, texts: Sequence[str], ranked: bool) -> list[int]:
    """Return the places of the texts that match."""
    if query.startswith("re:"):
        return _by_pattern(query[3:], texts)
    parts = re.findall(r'"([^"]*)"?|(\S+)', query.lower())
    phrases = [phrase for phrase, _ in parts if phrase]
    words = [loosely(word) for _, word in parts if word]
    scores = {}
    for number, text in enumerate(map(str.lower, texts)):
        each = [it for word in words if (it := word(text)) is not None]
        if len(each) == len(words) and all(it in text for it in phrases):
            scores[number] = each
    # In a line of prose most letters can be found in order, so those are only a last resort.
    close = [number for number, each in scores.items() if max(each, default=0) < _SCATTERED]
    found = close or [*scores]
    return sorted(found, key=lambda number: sum(scores[number])) if ranked else found


def _by_pattern(pattern: str, texts: Sequence[str]) -> list[int]:
    import regex

    found, deadline = list[int](), time.monotonic() + _PATTERN_SECONDS
    if re.search(r"\{\d*,?\d{4}", pattern):  # which would take seconds to compile
        return []
    try:
        compiled = regex.compile(pattern, regex.I)
        for number, text in enumerate(texts):
            if compiled.search(text, timeout=max(deadline - time.monotonic(), 0)):
                found.append(number)
    except (regex.error, ValueError, TimeoutError, RecursionError):
        return []  # as it is while half typed
    return found
