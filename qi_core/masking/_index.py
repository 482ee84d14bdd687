"""Finds keys, and parts of keys, in long text."""

import json
import re
from collections.abc import Iterator
from os.path import commonprefix
from urllib.parse import quote

from qi_core._util.secrets import (
    MIN_KEY_CHARS,
    PART_CHARS,
    is_pem_boundary,
    is_trivial_sequence,
    is_words,
    ordinary_spans,
)

Span = tuple[int, int]
"""The start and the end of a match in a text."""

# A search takes a sample of six characters at every seventh position, and looks the samples up in a
# set. Any twelve characters in a row contain one whole sample, so no part of a key is missed, and
# the time does not grow with the number of keys.
_SAMPLE_CHARS = 6
_STRIDE = PART_CHARS - _SAMPLE_CHARS + 1
_SAMPLE = re.compile(rf"(.{{{_SAMPLE_CHARS}}}).?", re.DOTALL)
_BLOCK_CHARS = _STRIDE * 10_000
"""Text is searched in blocks, because one long search would hold the GIL and stall the loop."""
_TWO_WORDS = re.compile(r"[^\W_][\W_]+[^\W_]")

# Masking a part of a key confirms that the part is right. A model that knows 11 characters could
# print guesses to find the next one, and so work out the whole key. A vendor's prefix is public, so
# it is masked whatever follows it, and counts for only four characters of a part.
_VENDOR_PREFIX = re.compile(
    r"sk-(ant-[a-z]+\d\d|proj|svcacct|admin|or-v1)-|github_pat_(11)?|[rs]k_(live|test)_"
)
_PREFIX_CHARS_IN_PART = 4
_AFTER_PREFIX = re.compile(rf"[\w-]{{0,{PART_CHARS - _PREFIX_CHARS_IN_PART - 1}}}")


class KeyIndex:
    """A growing set of keys. One thread may add to it while another searches."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._forms: set[str] = set()
        """Each key in every form in which a program may print it."""
        self._prefixes: set[str] = set()
        """The vendors' prefixes of the keys."""
        self._parts: set[str] = set()
        """Every run of `PART_CHARS` characters in a form, except those that other text shares."""
        self._samples: set[str] = set()
        """Every run of `_SAMPLE_CHARS` characters in a part."""
        self._phrases: set[str] = set()
        """The forms that `_parts` does not cover: short ones, and those with ordinary words."""

    def add(self, key: str) -> None:
        """Add a key, unless it is too short to mask."""
        if len(key) < MIN_KEY_CHARS or key in self._keys:
            return
        secret = key
        prefix = _VENDOR_PREFIX.match(key)
        if prefix and len(key) >= prefix.end() + PART_CHARS:
            self._prefixes.add(prefix[0])
            secret = key[prefix.end() - _PREFIX_CHARS_IN_PART :]
        for form in _printed_forms(secret):
            self._add_form(form)
        self._keys.add(key)

    def _add_form(self, form: str) -> None:
        self._forms.add(form)
        all_starts = range(len(form) - PART_CHARS + 1)
        starts = {
            start
            for start in all_starts
            if not is_trivial_sequence(form[start : start + PART_CHARS])
        }
        for start, end in ordinary_spans(form):
            starts.difference_update(range(start, end - PART_CHARS + 1))
        if not starts or len(starts) < len(all_starts):
            self._phrases.add(form)
        self._parts.update([form[start : start + PART_CHARS] for start in starts])
        sampled = {start + offset for start in starts for offset in range(_STRIDE)}
        self._samples.update([form[start : start + _SAMPLE_CHARS] for start in sampled])

    def find_whole(self, text: str) -> Iterator[Span]:
        """Yield the spans of whole keys, and of whole lines of keys that have several."""
        yield from self._find_prefixes(text)
        for form in self._forms.copy():
            for start in _occurrences(text, form):
                yield start, start + len(form)

    def find(self, text: str) -> Iterator[Span]:
        """Yield the spans of keys and of their parts. They may overlap, and are in no order."""
        yield from self._find_prefixes(text)
        if self._parts:
            for start in range(0, len(text), _BLOCK_CHARS):
                yield from self._find_parts(text, start)
        for phrase in self._phrases.copy():
            yield from _find_phrase(text, phrase)

    def _find_prefixes(self, text: str) -> Iterator[Span]:
        for prefix in self._prefixes.copy():
            for start in _occurrences(text, prefix):
                rest = _AFTER_PREFIX.match(text, start + len(prefix))
                if rest and rest[0] and rest.end() - start >= PART_CHARS:
                    yield start, rest.end()

    def _find_parts(self, text: str, block_start: int) -> Iterator[Span]:
        """Yield the spans of the parts of keys in one block of the text."""
        samples = _SAMPLE.findall(text, block_start, block_start + _BLOCK_CHARS)
        hits = self._samples.intersection(samples)
        if not hits:
            return
        hit_numbers = [number for number, sample in enumerate(samples) if sample in hits]
        for number in hit_numbers:
            position = block_start + number * _STRIDE
            nearby = range(max(position - _STRIDE + 1, 0), position + 1)
            starts = [start for start in nearby if text[start : start + PART_CHARS] in self._parts]
            if starts:
                yield starts[0], starts[-1] + PART_CHARS


def _printed_forms(key: str) -> set[str]:
    """Return the forms in which programs print a key.

    They are the plain key, its escaped forms, the key with either line ending, and its lines.
    """
    plain = key.replace("\r\n", "\n")
    forms = {key, plain, plain.replace("\n", "\r\n"), repr(key)[1:-1]}
    forms |= {json.dumps(key, ensure_ascii=escape)[1:-1] for escape in (True, False)}
    if "\n" not in key:
        return {*forms, quote(key, safe="", errors="replace")}
    for line in map(str.strip, plain.split("\n")):
        min_chars = PART_CHARS if is_words(line) else MIN_KEY_CHARS
        if len(line) >= min_chars and not is_pem_boundary(line):
            forms.add(line)
    return forms


def _find_phrase(text: str, phrase: str) -> Iterator[Span]:
    """Yield the spans of the whole phrase, and of its start or its end where it was cut off."""
    for start in _occurrences(text, phrase[:PART_CHARS]):
        end = start + len(commonprefix([phrase, text[start : start + len(phrase)]]))
        if end - start == len(phrase) or _was_cut(text[start:end], text[end : end + 1]):
            yield start, end
    if len(phrase) <= PART_CHARS:
        return
    for position in _occurrences(text, phrase[-PART_CHARS:]):
        end = position + PART_CHARS
        candidate = text[max(end - len(phrase), 0) : end]
        common_suffix = commonprefix([phrase[::-1], candidate[::-1]])
        start = end - len(common_suffix)
        if _was_cut(text[start:end], text[max(start - 1, 0) : start]):
            yield start, end


def _was_cut(part: str, neighbour: str) -> bool:
    """Return whether a partial match is a piece of the phrase, and not a coincidence.

    It is a coincidence if it is a single word, if it is a PEM boundary, or if `neighbour`, the
    character next to the cut, is a letter or a digit.
    """
    is_boundary = "-----" in part and is_words(part.replace("-", " ").replace("\\n", " "))
    return bool(_TWO_WORDS.search(part)) and not neighbour.isalnum() and not is_boundary


def _occurrences(text: str, substring: str) -> Iterator[int]:
    position = text.find(substring)
    while position >= 0:
        yield position
        position = text.find(substring, position + 1)
