"""Finding where the hunks of a patch belong in a file, and applying them there."""

import bisect
import codecs
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import attrs

from qi_core import ToolError
from qi_core._util.patch_format import Hunk
from qi_core.extensions._coding import hints

_PLAIN_PUNCTUATION = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u00a0\u2009\u202f\u3000", " "),
    }
)


class _Placement(NamedTuple):
    """A hunk's lines, and the places that its old lines match, of which the first is used."""

    lines: Sequence[str]
    starts: Sequence[int]
    size: int
    """The number of old lines."""
    is_appended: bool = False
    """Whether the lines only go at the end of the file, wherever the hunk is in the patch."""


def apply_hunks(path: str, data: bytes, hunks: Sequence[Hunk], mask: Callable[[str], str]) -> bytes:
    """Return UTF-8 content with the hunks applied. Every line that they keep is kept byte for byte.

    Raises:
        ToolError: A hunk matches nowhere, or could mean more than one place.
    """
    bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    *lines, unfinished = data.removeprefix(bom).decode().split("\n")
    ending = "\r" if lines and lines[-1].endswith("\r") else ""
    if unfinished:
        lines.append(unfinished + ending)
    file = _File([line.removesuffix("\r") for line in lines])
    placements: list[_Placement] = []
    for number, hunk in enumerate(hunks, 1):
        name = f"Hunk {number} of {path}"
        placement = _place(name, file, hunk, placements)
        if placement is None:
            nearest = hints.nearest_lines(data, "\n".join(hunk.old_lines), mask)
            raise ToolError(f"{name} does not match. {nearest}")
        placements.append(placement)
    _check_unambiguous(path, placements)
    new_lines = _splice(lines, sorted(placements, key=lambda placement: placement.starts[0]))
    text = "".join(f"{line}\n" for line in new_lines)
    if unfinished:
        text = text.removesuffix("\n").removesuffix(ending)
    return bom + text.encode()


class _File:
    """A file's lines, with the ways to search them. Lines are known by their indexes."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts
        self._block_ends: dict[int, int] = {}

    @cached_property
    def _loose_texts(self) -> list[str]:
        return [*map(_loose, self.texts)]

    @cached_property
    def _stripped_texts(self) -> list[str]:
        return [text.lstrip() for text in self._loose_texts]

    def matches(self, wanted: list[str], *, prefer_exact: bool) -> list[int]:
        """Return each line at which the file has the wanted lines."""

        def search(lines: list[str], run: list[str]) -> list[int]:
            candidates = (start for start, line in enumerate(lines) if line == run[0])
            return [start for start in candidates if lines[start : start + len(run)] == run]

        exact = search(self.texts, wanted) if prefer_exact else []
        return exact or search(self._loose_texts, [*map(_loose, wanted)])

    def named_by(self, heading: str) -> list[int]:
        """Return the lines that are a heading, or else those that start with it."""
        heading = _loose(heading)
        texts = self._stripped_texts
        lines = [index for index, text in enumerate(texts) if text.startswith(heading)]
        if same := [index for index in lines if texts[index] == heading]:
            return same
        # `def run` does not name `def run_all`.
        boundary = slice(len(heading) - 1, len(heading) + 1)
        return [index for index in lines if not re.fullmatch(r"\w\w", texts[index][boundary])]

    def block_end(self, heading: int) -> int:
        """Return the first line that is no longer under a heading, going by indentation."""
        if heading not in self._block_ends:
            end = heading + 1
            while end < len(self.texts) and self._is_under(end, heading):
                end += 1
            self._block_ends[heading] = end
        return self._block_ends[heading]

    def _is_under(self, line: int, heading: int) -> bool:
        depth, heading_depth = (
            len(self._loose_texts[index]) - len(self._stripped_texts[index])
            for index in (line, heading)
        )
        # A bracket may end a long signature, or begin or end the body, at the heading's own depth.
        return depth > heading_depth or self._stripped_texts[line][:1] in ("", *")]{}")


def _place(name: str, file: _File, hunk: Hunk, earlier: Sequence[_Placement]) -> _Placement | None:
    """Return where a hunk fits after the earlier ones, or None if the file lacks its lines."""
    lines, old_lines = hunk.lines, hunk.old_lines
    if not old_lines and (hunk.at_end or not hunk.headings):
        return _Placement(lines, [len(file.texts)], 0, is_appended=True)
    headings = [file.named_by(heading) for heading in hunk.headings]
    for heading, occurrences in zip(hunk.headings, headings, strict=True):
        if not occurrences:
            raise ToolError(f"{name}: the file has no line {heading!r:.200}, which comes after @@.")
    if old_lines:
        starts = file.matches(old_lines, prefer_exact=not headings)
    else:
        starts = [line + 1 for line in headings[-1]]
    placed = [placement for placement in earlier if not placement.is_appended]
    position = placed[-1].starts[0] + placed[-1].size if placed else 0
    matches = _Placement(lines, starts, len(old_lines))
    fitting = _under_headings(file, matches, headings, placed) if headings else starts
    if hunk.at_end:
        fitting = [start for start in starts if start + len(old_lines) == len(file.texts)]
    if later := [start for start in fitting if start >= position]:
        return matches._replace(starts=later)
    if lines[-1] == " " and any(old_lines):
        # Blank lines at the end of a hunk may only separate it from what follows in the patch.
        while lines[-1] == " ":
            lines = lines[:-1]
        return _place(name, file, attrs.evolve(hunk, lines=lines), earlier)
    if not starts:
        return None
    if fitting:
        problem = "the hunks must be in the file's order, and may not overlap"
    else:
        problem = "that is not " + ("the file's end" if hunk.at_end else "below its line after @@")
    raise ToolError(f"{name} matches line {(fitting or starts)[0] + 1}, but {problem}.")


def _under_headings(
    file: _File, matches: _Placement, headings: Sequence[list[int]], placed: Sequence[_Placement]
) -> list[int]:
    """Return those matches of a hunk that its headings may mean.

    These are the matches whose change is in the block of every heading. A heading that has no such
    block, such as a title, means the first match after it that no earlier hunk has taken.
    """
    leading_count = sum(1 for _ in takewhile(lambda line: line[0] == " ", matches.lines))
    # An insertion counts as a change to the line before it.
    is_insertion = "".join(matches.lines[leading_count:]).startswith("+")

    def is_in_block(start: int, occurrences: list[int]) -> bool:
        changed = start + leading_count - is_insertion
        above = occurrences[: bisect.bisect_left(occurrences, start + matches.size)]
        return any(changed < file.block_end(heading) for heading in reversed(above))

    inside = [
        start
        for start in matches.starts
        if all(is_in_block(start, occurrences) for occurrences in headings)
    ]
    if inside:
        return inside
    taken = {line for hunk in placed for line in range(hunk.starts[0], hunk.starts[0] + hunk.size)}
    free = [start for start in matches.starts if start not in taken]
    firsts = set()
    for line in headings[0]:
        for occurrences in headings[1:]:
            line = next((inner for inner in occurrences if inner > line), len(file.texts))
        firsts.update([start for start in free if start + matches.size > line][:1])
    return sorted(firsts)


def _loose(line: str) -> str:
    """Drop what a model cannot see, or often cannot type. Indentation always counts."""
    return (line if line.isascii() else line.translate(_PLAIN_PUNCTUATION)).rstrip()


def _check_unambiguous(path: str, placements: Sequence[_Placement]) -> None:
    """Raise ToolError if a hunk would also fit at a later place, before the hunk that follows."""
    limit = None
    for number, placement in reversed([*enumerate(placements, 1)]):
        if placement.is_appended:
            continue
        fitting = [
            start for start in placement.starts if limit is None or start + placement.size <= limit
        ]
        changes_lines = any(line[0] != " " for line in placement.lines)
        if len(fitting) > 1 and changes_lines:
            places = hints.places([start + 1 for start in fitting], len(fitting))
            raise ToolError(
                f"Hunk {number} of {path} matches {places}. Give more lines around the change, "
                "or a line above it after @@."
            )
        limit = placement.starts[0]


def _splice(lines: Sequence[str], placements: Sequence[_Placement]) -> list[str]:
    """Return the lines with the hunks in place. Each line keeps its CR, or copies a neighbour's."""
    result: list[str] = []
    index = 0
    for placement in placements:
        start = placement.starts[0]
        result += lines[index:start]
        index = start
        for line in placement.lines:
            if line[0] == "+":
                neighbour = lines[max(index - 1, 0)] if lines else ""
                result.append(line[1:] + ("\r" if neighbour.endswith("\r") else ""))
                continue
            if line[0] == " ":
                result.append(lines[index])
            index += 1
    return [*result, *lines[index:]]
