"""Finding what the model probably meant, for the error about a missing file or missing text.

A hint is only ever shown. No tool acts on one.
"""

import asyncio
import difflib
import heapq
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from qi_core import ToolError, Workspace
from qi_core.errors import WorkspaceError
from qi_core.extensions._coding import ripgrep, walk
from qi_core.extensions._shared.text import iter_lines, mask_file
from qi_core.masking import Masker

MAX_PLACES = 10

_MAX_SIMILAR_FILES = 3
_LISTING_SECONDS = 2
_MAX_COMPARED_NAMES = 2000

_WORD = re.compile(r"[^\W_]+")
_MAX_CANDIDATES = 20
_COMPARED_CHARS = 800
_MIN_SIMILARITY = 0.5
_MAX_SHOWN_LINES = 30
_LINE_CHARS = 300


async def no_such_file(workspace: Workspace, path: str) -> ToolError:
    """Return the error for a path that does not exist, with any similar paths that do."""
    similar: list[str] = []
    with suppress(WorkspaceError, TimeoutError):
        async with asyncio.timeout(_LISTING_SECONDS):
            wanted = await workspace.resolve(path)
            paths = await _paths_beside(workspace, wanted)
            similar = await asyncio.to_thread(_similar_paths, wanted, paths)
            paths += await _project_files(workspace)
            similar = await asyncio.to_thread(_similar_paths, wanted, paths)
    hint = f" Did you mean {' or '.join(map(_spelt_out, similar))}?" if similar else ""
    return ToolError(f"{path}: No such file or directory.{hint}")


async def with_similar_files(workspace: Workspace, path: str, error: WorkspaceError) -> Exception:
    """Return the error of `no_such_file` if that is why an operation failed, or else `error`."""
    return await no_such_file(workspace, path) if is_missing(error) else error


def is_missing(error: WorkspaceError) -> bool:
    """Return True if an operation failed because its path does not exist."""
    return isinstance(error.__cause__, FileNotFoundError) or "No such file" in str(error)


async def _paths_beside(workspace: Workspace, path: str) -> list[str]:
    """Return the paths in the folder of a path, which has the files that git ignores too."""
    folder = posixpath.dirname(path)
    with suppress(WorkspaceError):
        return [posixpath.join(folder, item.name) for item in await workspace.list(f"./{folder}")]
    return []


async def _project_files(workspace: Workspace) -> list[str]:
    try:
        return await ripgrep.list_files(workspace, ".")
    except ripgrep.NotInstalled:
        return [file async for file in walk.list_files(workspace, ".")]


def _similar_paths(wanted: str, paths: Sequence[str]) -> list[str]:
    """Return the paths that look the same, or else have the same name, or else a similar one."""
    target = _fold(wanted)
    folded = {path: _fold(path) for path in paths if path != wanted}
    if same := [path for path in folded if folded[path] == target]:
        return same[:_MAX_SIMILAR_FILES]
    folder, name = posixpath.split(target)
    stem = posixpath.splitext(name)[0]
    same_name, beside = [], []
    for path, folded_path in folded.items():
        other_folder, other_name = posixpath.split(folded_path)
        if other_name == name:
            same_name.append(path)
        elif other_folder == folder:
            beside.append(path)

    def is_near(path: str) -> bool:
        other_stem = posixpath.splitext(posixpath.basename(folded[path]))[0]
        return difflib.SequenceMatcher(None, stem, other_stem).ratio() >= 0.7

    def similarity(path: str) -> float:
        return difflib.SequenceMatcher(None, target, folded[path]).ratio()

    near = [*same_name[:_MAX_COMPARED_NAMES], *filter(is_near, beside[:_MAX_COMPARED_NAMES])]
    return heapq.nlargest(_MAX_SIMILAR_FILES, near, key=similarity)


def _fold(text: str) -> str:
    """Drop the differences of case, of Unicode form, and between kinds of space or apostrophe."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")


def _spelt_out(path: str) -> str:
    """Return a path, with its escapes too if it has a character that looks like another."""
    is_plain = path.isprintable() and unicodedata.is_normalized("NFKC", path)
    return path if is_plain else f"{path} (spelt {path!a})"


def places(lines: Sequence[int], count: int, unit: str = "line") -> str:
    """Describe `count` places in a file, given the lines of at least the first `MAX_PLACES`."""
    if count == 1:
        return f"{unit} {lines[0]}"
    listed = [*map(str, dict.fromkeys(lines[:MAX_PLACES]))]
    if count > MAX_PLACES:
        listed.append("more")
    *others, last = listed
    where = f"{unit}s {', '.join(others)} and {last}" if others else f"{unit} {last}"
    return f"{count:,} places ({where})"


def nearest_lines(data: bytes, wanted: str, mask: Callable[[str], str]) -> str:
    """Return what to tell the model about text that is not in a file, whose content is `data`."""
    if Masker.MARK in wanted:
        return f"{Masker.MARK} stands for a key, so match only the text before or after it."
    lines = [*iter_lines(mask_file(data, mask))]
    wanted = wanted.strip("\n")
    count = wanted.count("\n") + 1
    sample = _squeeze(wanted)[:_COMPARED_CHARS]

    def similarity(start: int) -> float:
        text = _squeeze(" ".join(lines[start : start + count]))[: 2 * _COMPARED_CHARS]
        blocks = difflib.SequenceMatcher(None, sample, text, autojunk=False).get_matching_blocks()
        # Any two texts have single letters in common.
        return sum(block.size for block in blocks if block.size > 2) / max(len(sample), 1)

    scores = {start: similarity(start) for start in _likely_starts(lines, wanted, count)}
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or scores[best] < _MIN_SIMILARITY:
        return "No lines are near it. Read the file, and copy the text exactly."
    first = max(best - 1, 0)
    shown = lines[first : best + count + 1]
    only_spaces = _squeeze(wanted) in _squeeze(" ".join(shown))
    heading = "The nearest lines differ in whitespace:" if only_spaces else "The nearest lines:"
    if len(shown) > _MAX_SHOWN_LINES:
        # A long text is shown from just before the first line that is wrong.
        wanted_lines = set(wanted.split("\n"))
        wrong = (number for number in range(1, len(shown)) if shown[number] not in wanted_lines)
        skipped = min(max(next(wrong, 0) - 3, 0), len(shown) - _MAX_SHOWN_LINES)
        first += skipped
        shown = shown[skipped : skipped + _MAX_SHOWN_LINES]
    numbered = (f"{number}\t{_clip(line)}" for number, line in enumerate(shown, first + 1))
    return "\n".join([heading, *numbered])


def _likely_starts(lines: Sequence[str], wanted: str, count: int) -> list[int]:
    """Return where the runs of `count` lines start that share the most words with a text."""
    words = set(_WORD.findall(wanted.lower()))
    weights = (
        sum(map(len, words.intersection(_WORD.findall(line[:10_000].lower())))) for line in lines
    )
    totals = [0, *accumulate(weights)]
    starts = range(max(len(lines) - count, 0) + 1)
    return heapq.nlargest(
        _MAX_CANDIDATES,
        starts,
        key=lambda start: totals[min(start + count, len(lines))] - totals[start],
    )


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _clip(line: str) -> str:
    return line if len(line) <= _LINE_CHARS else f"{line[:_LINE_CHARS]}..."
