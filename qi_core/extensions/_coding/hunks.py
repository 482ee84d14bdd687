"""Finding where the hunks of a patch belong in a file, and applying them there."""

import codecs
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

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
    texts = [line.removesuffix("\r") for line in lines]
    placements: list[_Placement] = []
    position = last_start = 0
    open_headings: Sequence[str] = ()
    for number, hunk in enumerate(hunks, 1):
        # Two hunks in the same class may both name it, and then it has been passed already.
        passed = {*open_headings, *(text.strip() for text in texts[last_start:position])}
        placement = _place(path, texts, hunk, position, passed)
        if not placement.starts:
            raise _not_found(f"Hunk {number} of {path}", hunk, texts, data, mask)
        placements.append(placement)
        if not placement.is_appended:
            last_start = placement.starts[0]
            position = last_start + placement.size
            open_headings = hunk.headings or open_headings
    _check_unambiguous(path, placements)
    new_lines = _splice(lines, sorted(placements, key=lambda placement: placement.starts[0]))
    text = "".join(f"{line}\n" for line in new_lines)
    if unfinished:
        text = text.removesuffix("\n").removesuffix(ending)
    return bom + text.encode()


def _place(
    path: str, texts: Sequence[str], hunk: Hunk, position: int, passed: Collection[str]
) -> _Placement:
    """Look for a hunk from the index `position` on. The `passed` headings may lie before that."""
    headings = []
    for heading in hunk.headings:
        index = _find_heading(texts, heading, position)
        if index is not None:
            headings.append(heading)
            position = index + 1
        elif heading not in passed:
            where = "" if _find_heading(texts, heading, 0) is None else " below the earlier hunks"
            raise ToolError(f"{path} has no line {heading!r:.200}{where}, which comes after @@.")
    lines, old_lines = hunk.lines, hunk.old_lines
    if not old_lines and (hunk.at_end or not hunk.headings):
        return _Placement(lines, [len(texts)], 0, is_appended=True)
    if headings and old_lines and _loose(old_lines[0]) == _loose(texts[position - 1]):
        position -= 1  # The hunk repeats its heading as its first line.
    while True:
        starts = _matches(texts, old_lines, position, hunk.at_end, prefer_exact=not headings)
        # Blank lines at the end of a hunk may only separate it from what follows in the patch.
        if starts or lines[-1] != " " or len(old_lines) == 1:
            break
        lines, old_lines = lines[:-1], old_lines[:-1]
    if headings and starts:
        # The first match under a heading is meant. It is in doubt only if the heading recurs.
        again = _find_heading(texts, headings[0], starts[0] + bool(old_lines))
        if again is None:
            starts = starts[:1]
        elif old_lines:
            starts = [starts[0], *(start for start in starts if start >= again)]
        else:
            starts = [starts[0], again + 1]
    return _Placement(lines, starts, len(old_lines))


def _find_heading(texts: Sequence[str], heading: str, position: int) -> int | None:
    """Return the index of the next line that is the heading, or else of one that starts with it."""
    heading = _loose(heading)
    started_with = None
    for index in range(position, len(texts)):
        text = _loose(texts[index]).lstrip()
        if text == heading:
            return index
        if started_with is None and text.startswith(heading):
            boundary = text[len(heading) - 1 : len(heading) + 1]
            if not boundary.replace("_", "a").isalnum():  # `def run` does not name `def run_all`.
                started_with = index
    return started_with


def _matches(
    texts: Sequence[str], wanted: list[str], position: int, at_end: bool, *, prefer_exact: bool
) -> list[int]:
    """Return each index, from `position` on, at which the file has the wanted lines."""
    if not wanted:
        return [position]
    last_start = len(texts) - len(wanted)
    starts = range(max(position, last_start) if at_end else position, last_start + 1)

    def search(lines: Sequence[str], run: list[str]) -> list[int]:
        candidates = (start for start in starts if lines[start] == run[0])
        return [start for start in candidates if lines[start : start + len(run)] == run]

    exact = search(texts, wanted) if prefer_exact else []
    return exact or search([*map(_loose, texts)], [*map(_loose, wanted)])


def _loose(line: str) -> str:
    """Drop what a model cannot see, or often cannot type. Indentation always counts."""
    return (line if line.isascii() else line.translate(_PLAIN_PUNCTUATION)).rstrip()


def _not_found(
    name: str, hunk: Hunk, texts: Sequence[str], data: bytes, mask: Callable[[str], str]
) -> ToolError:
    if elsewhere := _matches(texts, hunk.old_lines, 0, False, prefer_exact=True):
        problem = "the hunks must be in the file's order, each below any line after its @@"
        if hunk.at_end:
            problem = "that is not the end of the file"
        return ToolError(f"{name} matches line {elsewhere[0] + 1}, but {problem}.")
    nearest = hints.nearest_lines(data, "\n".join(hunk.old_lines), mask)
    return ToolError(f"{name} does not match. {nearest}")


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
