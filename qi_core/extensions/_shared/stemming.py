"""Cutting English, Chinese and identifiers into terms that can be compared."""

import functools
import re

_HAN = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = rf"([{_HAN}]+)|[A-Za-z]\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z{_HAN}]+|\d+"
"""Not compiled here, which would cost each start 10 ms."""
_EMPTY = frozenset(
    """a about an and any are as at be by can could did do does for from had has have how i if in
    into is it its me my of on or our please should so that the their then there these this to us
    was we were what when where which who why will with would you your
    一下 一个 什么 怎么 如何 哪里 这个 那个 我们 你们 可以 帮我 请问 是否 需要""".split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=50_000)
def stem(word: str) -> str:
    import snowballstemmer

    # A new one each time, since a stemmer cannot serve two threads.
    return str(snowballstemmer.stemmer("english").stemWord(word[:40]))


def split_words(text: str) -> list[str]:
    """Return the words that say something, in lower case. `parseURL` has two.

    Chinese has no spaces, so each pair of neighbouring characters counts as a word.
    """
    found = []
    for word in re.finditer(_WORD, text):
        if run := word[1]:
            found += [run[at : at + 2] for at in range(max(len(run) - 1, 1))]
        elif len(word[0]) > 1:
            found.append(word[0].lower())
    return [it for it in found if it not in _EMPTY]


def stemmed_words(text: str) -> list[str]:
    """Return the words, with the forms of an English one made the same."""
    return [*map(stem, split_words(text))]
