"""Finding keys, and parts of keys, in long text."""

import json
import re
from collections.abc import Iterator
from os.path import commonprefix
from urllib.parse import quote

from qi_core._util.secrets import (
    PART_CHARS,
    SHORTEST_KEY,
    is_pattern,
    is_pem_boundary,
    is_words,
    ordinary_stretches,
)

Span = tuple[int, int]

# Text is sampled: six characters in every seven. Any twelve in a row hold one whole sample, so no
# part of a key is missed, and the time does not grow with the number of keys.
_SAMPLE_CHARS = 6
_STRIDE = PART_CHARS - _SAMPLE_CHARS + 1
_SAMPLE = re.compile(rf"(.{{{_SAMPLE_CHARS}}}).?", re.DOTALL)
_BLOCK_CHARS = _STRIDE * 10_000
"""One search of a whole large text would keep the GIL, and so hold up the event loop."""
_TWO_WORDS = re.compile(r"[^\W_][\W_]+[^\W_]")

# Masking a part confirms it. So from 11 known characters, a model could find the next by printing
# guesses, and so the whole key. A vendor's prefix is therefore masked whatever follows it, and
# counts for only four characters of a part.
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
        self._prefixes: set[str] = set()
        self._parts: set[str] = set()
        self._samples: set[str] = set()
        self._phrases: set[str] = set()
        """The keys that `_parts` does not cover: short ones, and those with ordinary words."""

    def add(self, key: str) -> None:
        if len(key) >= SHORTEST_KEY and key not in self._keys:
            secret = key
            if (prefix := _VENDOR_PREFIX.match(key)) and len(key) >= prefix.end() + PART_CHARS:
                self._prefixes.add(prefix[0])
                secret = key[prefix.end() - _PREFIX_CHARS_IN_PART :]
            for form in _printed_forms(secret):
                self._add_form(form)
            self._keys.add(key)

    def _add_form(self, form: str) -> None:
        self._forms.add(form)
        every = range(len(form) - PART_CHARS + 1)
        starts = {start for start in every if not is_pattern(form[start : start + PART_CHARS])}
        for start, end in ordinary_stretches(form):
            starts.difference_update(range(start, end - PART_CHARS + 1))
        if not starts or len(starts) < len(every):
            self._phrases.add(form)
        self._parts.update([form[start : start + PART_CHARS] for start in starts])
        sampled = {start + offset for start in starts for offset in range(_STRIDE)}
        self._samples.update([form[start : start + _SAMPLE_CHARS] for start in sampled])

    def find_whole(self, text: str) -> Iterator[Span]:
        """Yield the spans of whole keys, and of their whole lines."""
        yield from self._find_prefixes(text)
        for form in self._forms.copy():
            yield from ((start, start + len(form)) for start in _places(text, form))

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
            for start in _places(text, prefix):
                rest = _AFTER_PREFIX.match(text, start + len(prefix))
                if rest and rest[0] and rest.end() - start >= PART_CHARS:
                    yield start, rest.end()

    def _find_parts(self, text: str, block: int) -> Iterator[Span]:
        samples = _SAMPLE.findall(text, block, block + _BLOCK_CHARS)
        if not (hits := self._samples.intersection(samples)):
            return
        for place in [block + n * _STRIDE for n, sample in enumerate(samples) if sample in hits]:
            nearby = range(max(place - _STRIDE + 1, 0), place + 1)
            if starts := [n for n in nearby if text[n : n + PART_CHARS] in self._parts]:
                yield starts[0], starts[-1] + PART_CHARS


def _printed_forms(key: str) -> set[str]:
    """Return the key as programs print it: plain, escaped, with either line end, or one line."""
    plain = key.replace("\r\n", "\n")
    forms = {key, plain, plain.replace("\n", "\r\n"), repr(key)[1:-1]}
    forms |= {json.dumps(key, ensure_ascii=escape)[1:-1] for escape in (True, False)}
    if "\n" not in key:
        return {*forms, quote(key, safe="", errors="replace")}
    for line in map(str.strip, plain.split("\n")):
        shortest = PART_CHARS if is_words(line) else SHORTEST_KEY
        if len(line) >= shortest and not is_pem_boundary(line):
            forms.add(line)
    return forms


def _find_phrase(text: str, phrase: str) -> Iterator[Span]:
    """Yield the places of the whole phrase, and of a start or an end that was cut from it."""
    for start in _places(text, phrase[:PART_CHARS]):
        end = start + len(commonprefix([phrase, text[start : start + len(phrase)]]))
        if end - start == len(phrase) or _was_cut(text[start:end], text[end : end + 1]):
            yield start, end
    for place in _places(text, phrase[-PART_CHARS:]) if len(phrase) > PART_CHARS else ():
        end = place + PART_CHARS
        start = end - len(commonprefix([phrase[::-1], text[max(end - len(phrase), 0) : end][::-1]]))
        if _was_cut(text[start:end], text[max(start - 1, 0) : start]):
            yield start, end


def _was_cut(part: str, neighbour: str) -> bool:
    """One shared word is chance, and so is text that runs on into other letters."""
    is_boundary = "-----" in part and is_words(part.replace("-", " ").replace("\\n", " "))
    return bool(_TWO_WORDS.search(part)) and not neighbour.isalnum() and not is_boundary


def _places(text: str, sought: str) -> Iterator[int]:
    place = text.find(sought)
    while place >= 0:
        yield place
        place = text.find(sought, place + 1)
