"""The plugin for ranked code search. It keeps no index, so it is never out of date.

A search has two stages. First, a quick count of the query's words in every file picks a few
candidate files. Then the passages of those files are ranked by BM25, with identifiers split into
words.
"""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Annotated, NamedTuple

import pydantic
from annotated_types import Ge, Le, Len

from qi_core import Context, Tool, ToolError, Workspace, hookimpl, tool
from qi_core._util import MB
from qi_core.config import Config, Section
from qi_core.extensions._coding.many_files import read_files
from qi_core.extensions._coding.search import files_under, search_deadline
from qi_core.extensions._shared.options import check_names
from qi_core.extensions._shared.stemming import split_words, stem, stemmed_words
from qi_core.extensions._shared.text import decode_text, is_binary

TOOL_NAMES = ("code_search",)

_FILE_BYTES = MB
_CANDIDATES = 40
_MAX_TERMS = 20
_PASSAGE_LINES = 20
_SHOWN_LINES = 4
_LINE_CHARS = 200
_DEPENDENCY_FOLDERS = ("node_modules", ".venv")
_DEFINITION = re.compile(
    r"\s*(?:(?:export|default|pub|public|private|static|async)\s+)*"
    r"(?:def|class|function|func|fn|struct|interface|trait|enum|type|const)\s+(?:\(.*?\)\s*)?(\w+)"
)
_SECONDARY_PATH = re.compile(
    r"(^|/)(tests?|__tests__|examples?)/|(^|[/_.])test[_.]|\.(md|rst|txt|lock)$"
)
"""Tests, examples and docs, which often mention a thing more than the code that implements it."""


class _IndexSettings(Section):
    """The `fileIndex` section of the settings."""

    ignore: list[str] = pydantic.Field(default_factory=list)


class Settings(Section):
    """The settings that this plugin reads."""

    file_index: _IndexSettings = pydantic.Field(default_factory=_IndexSettings)


class _FileCounts(NamedTuple):
    """How often each term of the query occurs in a file and its path."""

    path: str
    size: int
    counts: Mapping[str, int]


class _Passage(NamedTuple):
    """One search result, with the text that the model is shown."""

    score: float
    text: str


def _bm25(counts: Mapping[str, int], weights: Mapping[str, float], relative_length: float) -> float:
    """Return a document's BM25 score. `relative_length` is its length divided by the average."""
    damping = 1.2 * (0.25 + 0.75 * relative_length)
    return sum(weights[term] * count * 2.2 / (count + damping) for term, count in counts.items())


def _weight_of_terms_in(text: str, weights: Mapping[str, float]) -> float:
    """Return the total weight of the query's terms that occur in a text, counting each once."""
    return sum(weights.get(term, 0) for term in set(stemmed_words(text)))


def _path_factor(path: str) -> float:
    """Return the factor that ranks tests, examples and docs below other files."""
    return 0.7 if _SECONDARY_PATH.search(path) else 1


async def _count_terms(
    workspace: Workspace, paths: Sequence[str], needles: Mapping[str, bytes]
) -> list[_FileCounts]:
    """Count the query's terms in each file. `needles` has the bytes to look for, by term."""
    files = []
    async for path, data in read_files(workspace, paths, limit=_FILE_BYTES):
        if data and not is_binary(data):
            text = data.lower() + path.lower().encode(errors="replace")
            counts = {}
            for term, needle in needles.items():
                if count := text.count(needle):
                    counts[term] = count
            files.append(_FileCounts(path, len(data), counts))
    return files


def _pick_candidates(
    files: Sequence[_FileCounts], terms: Iterable[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each term's weight, which is higher for a rare term, and the best files' scores."""
    files_with = Counter(term for file in files for term in file.counts)
    weights = {
        term: math.log(1 + (len(files) - files_with[term] + 0.5) / (files_with[term] + 0.5))
        for term in terms
    }
    average_size = sum(file.size for file in files) / max(len(files), 1)
    scores = {}
    for file in files:
        if file.counts:
            content_score = _bm25(file.counts, weights, file.size / average_size)
            scores[file.path] = content_score + _weight_of_terms_in(file.path, weights)
    best_paths = sorted(scores, key=lambda path: -scores[path] * _path_factor(path))[:_CANDIDATES]
    return weights, {path: scores[path] for path in best_paths}


def _best_passage(
    path: str,
    content: str,
    needles: Iterable[bytes],
    weights: Mapping[str, float],
    file_score: float,
) -> _Passage | None:
    """Return a file's best passage. If only the path matches, the passage is just the path."""
    lines = [line[: 5 * _LINE_CHARS] for line in content.split("\n")]
    # Stemming is slow, so only the lines that have a needle are stemmed.
    any_needle = re.compile(b"|".join(map(re.escape, needles)).decode(), re.I)
    terms_by_line: dict[int, list[str]] = {}
    definition_bonus: dict[int, float] = {}
    for index, line in enumerate(lines):
        if not any_needle.search(line):
            continue
        if terms := [term for term in stemmed_words(line) if term in weights]:
            terms_by_line[index] = terms
            if definition := _DEFINITION.match(line):
                definition_bonus[index] = _weight_of_terms_in(definition[1], weights)

    def matching_lines(start: int) -> list[int]:
        return [index for index in range(start, start + _PASSAGE_LINES) if index in terms_by_line]

    def passage_score(start: int) -> float:
        indexes = matching_lines(start)
        counts = Counter(term for index in indexes for term in terms_by_line[index])
        return _bm25(counts, weights, 1) + max(definition_bonus.get(index, 0) for index in indexes)

    def line_score(index: int) -> float:
        weight = sum(weights[term] for term in set(terms_by_line[index]))
        return weight + definition_bonus.get(index, 0)

    if not terms_by_line:
        path_matches = _weight_of_terms_in(path, weights) > 0
        return _Passage(file_score * _path_factor(path), path) if path_matches else None
    best = matching_lines(max(terms_by_line, key=passage_score))
    shown = sorted(sorted(best, key=line_score, reverse=True)[:_SHOWN_LINES])
    text = [f"{path}:{best[0] + 1}-{best[-1] + 1}"]
    text += [f"  {index + 1}: {lines[index].strip()[:_LINE_CHARS]}" for index in shown]
    return _Passage((passage_score(best[0]) + file_score) * _path_factor(path), "\n".join(text))


def _search_tool(ignore: frozenset[str]) -> Tool:
    @tool(read_only=True, cost="medium")
    async def code_search(
        ctx: Context,
        query: Annotated[str, Len(1, 1000)],
        path: str = ".",
        limit: Annotated[int, Ge(1), Le(_CANDIDATES)] = 8,
    ) -> str:
        """Rank the project's code by a few words, for when you do not know the exact text."""
        # Every form of a word starts with the prefix that the word shares with its stem, such as
        # "retr" for "retry" and "retries".
        needles = {
            stem(word): commonprefix([word, stem(word)]).encode()
            for word in split_words(query)[:_MAX_TERMS]
        }
        if not needles:
            raise ToolError("The query has no word to search for. For symbols, use grep.")
        async with search_deadline(ctx):
            _, files = await files_under(ctx.workspace, path)
            skipped_folders = ignore - set(path.split("/"))
            kept = (file for file in files if skipped_folders.isdisjoint(file.split("/")[:-1]))
            paths = await asyncio.to_thread(sorted, kept)
            counts = await _count_terms(ctx.workspace, paths, needles)
            weights, file_scores = await asyncio.to_thread(_pick_candidates, counts, needles)
            passages = []
            async for file, data in read_files(ctx.workspace, [*file_scores], limit=_FILE_BYTES):
                text = await asyncio.to_thread(ctx.mask, decode_text(data))
                passage = await asyncio.to_thread(
                    _best_passage, file, text, needles.values(), weights, file_scores[file]
                )
                if passage:
                    passages.append(passage)
        ranked = sorted(passages, key=lambda passage: -passage.score)[:limit]
        return "\n".join(passage.text for passage in ranked) or "Nothing matches. Try other words."

    return code_search


class _CodeSearch:
    """The plugin that `code_search` returns."""

    __name__ = "code_search"

    def __init__(self, ignore: Iterable[str]) -> None:
        self._tool = _search_tool(frozenset({*ignore, *_DEPENDENCY_FOLDERS}))

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return [self._tool]


def code_search(*, ignore: Iterable[str] = ()) -> object:
    """Return the plugin with the tool `code_search`, which ranks code by a few search words.

    The tool keeps no index. It skips files that git ignores, binary files, files over 1 MB, and
    folders named `node_modules` or `.venv`.

    Args:
        ignore: The names of more folders to skip.
    """
    return _CodeSearch(check_names("ignore", ignore))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [code_search(ignore=config.read(Settings).file_index.ignore)]
