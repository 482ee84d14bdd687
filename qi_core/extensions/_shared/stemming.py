"""Splitting English, Chinese and identifiers into word stems, for search."""

import functools
import re

_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = rf"([{_CJK}]+)|[A-Za-z]\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z{_CJK}]+|\d+"
"""This pattern is compiled at first use, because compiling it would add 10 ms to every start."""
_STOP_WORDS = frozenset(
    """a about an and any are as at be by can could did do does for from had has have how i if in
    into is it its me my of on or our please should so that the their then there these this to us
    was we were what when where which who why will with would you your
    一下 一个 什么 怎么 如何 哪里 这个 那个 我们 你们 可以 帮我 请问 是否 需要""".split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=50_000)
def stem(word: str) -> str:
    """Return the stem that all forms of an English word share."""
    import snowballstemmer

    # A stemmer is not thread-safe, so each call makes its own.
    return str(snowballstemmer.stemmer("english").stemWord(word[:40]))


def split_words(text: str) -> list[str]:
    """Return a text's words in lower case, without stop words. `parseURL` counts as two words.

    Chinese has no spaces, so each pair of neighbouring characters counts as a word.
    """
    words = []
    for match in re.finditer(_WORD, text):
        if characters := match[1]:
            words += [characters[start : start + 2] for start in range(max(len(characters) - 1, 1))]
        elif len(match[0]) > 1:
            words.append(match[0].lower())
    return [word for word in words if word not in _STOP_WORDS]


def stemmed_words(text: str) -> list[str]:
    """Return the result of `split_words`, with each word reduced to its stem."""
    return [*map(stem, split_words(text))]
