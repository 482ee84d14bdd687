"""The plugin for ranked search. It keeps no index, so it is never out of date.

A quick count of the query's words in every file picks a few. Their passages are then ranked by
BM25 over split identifiers.
"""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Annotated, NamedTuple

import pydantic
from annotated_types import Ge, Le, Len

from qi_core import Context, Tool, ToolError, Workspace, hookimpl, tool
from qi_core.config import Config, Section
from qi_core.errors import WorkspaceError
from qi_core.extensions._coding.search import files_under, in_time
from qi_core.extensions._shared.background import Pacer
from qi_core.extensions._shared.options import check_names
from qi_core.extensions._shared.stemming import split_words, stem, stemmed_words
from qi_core.extensions._shared.text import decode_text, is_binary

TOOL_NAMES = ("code_search",)

_FILE_BYTES = 1_000_000
_CANDIDATES = 40
_MOST_TERMS = 20
_PASSAGE_LINES = 20
_SHOWN_LINES = 4
_LINE_CHARS = 200
_OTHERS_CODE = ("node_modules", ".venv")
_DEFINES = re.compile(
    r"\s*(?:(?:export|default|pub|public|private|static|async)\s+)*"
    r"(?:def|class|function|func|fn|struct|interface|trait|enum|type|const)\s+(?:\(.*?\)\s*)?(\w+)"
)
_SECONDARY = re.compile(
    r"(^|/)(tests?|__tests__|examples?)/|(^|[/_.])test[_.]|\.(md|rst|txt|lock)$"
)
"""Such files speak of a thing more often than the code that does it."""


class _IndexSettings(Section):
    ignore: list[str] = pydantic.Field(default_factory=list)


class Settings(Section):
    file_index: _IndexSettings = pydantic.Field(default_factory=_IndexSettings)


class _Counted(NamedTuple):
    path: str
    size: int
    counts: Mapping[str, int]


class _Passage(NamedTuple):
    score: float
    text: str


def _bm25(counts: Mapping[str, int], weights: Mapping[str, float], length: float) -> float:
    """`length` is as a share of the usual one."""
    damping = 1.2 * (0.25 + 0.75 * length)
    return sum(weights[term] * n * 2.2 / (n + damping) for term, n in counts.items())


def _covered(text: str, weights: Mapping[str, float]) -> float:
    return sum(weights.get(term, 0) for term in {*stemmed_words(text)})


async def _text(workspace: Workspace, path: str) -> bytes:
    with suppress(WorkspaceError):
        if not is_binary(data := await workspace.read(f"./{path}", limit=_FILE_BYTES)):
            return data
    return b""


async def _count(
    workspace: Workspace, paths: Sequence[str], needles: Mapping[str, bytes]
) -> list[_Counted]:
    counted, pace = [], Pacer()
    for path in paths:
        if data := await _text(workspace, path):
            text = data.lower() + path.lower().encode(errors="replace")
            counts = {term: n for term, needle in needles.items() if (n := text.count(needle))}
            counted.append(_Counted(path, len(data), counts))
        await pace.yield_if_due()
    return counted


def _pick(
    counted: Sequence[_Counted], wanted: Iterable[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return how rare each term is, and the likeliest files with their scores."""
    having = Counter(term for file in counted for term in file.counts)
    weights = {
        it: math.log(1 + (len(counted) - having[it] + 0.5) / (having[it] + 0.5)) for it in wanted
    }
    usual = sum(file.size for file in counted) / max(len(counted), 1)
    scores = {
        file.path: _bm25(file.counts, weights, file.size / usual) + _covered(file.path, weights)
        for file in counted
        if file.counts
    }
    likeliest = sorted(scores, key=lambda path: -scores[path] * _standing(path))[:_CANDIDATES]
    return weights, {path: scores[path] for path in likeliest}


def _standing(path: str) -> float:
    return 0.7 if _SECONDARY.search(path) else 1


def _best_passage(
    path: str, content: str, needles: Iterable[bytes], weights: Mapping[str, float], prior: float
) -> _Passage | None:
    lines = [line[: 5 * _LINE_CHARS] for line in content.split("\n")]
    hint = re.compile(b"|".join(map(re.escape, needles)).decode(), re.I)
    hits: dict[int, list[str]] = {}
    defined: dict[int, float] = {}
    for index, line in enumerate(lines):
        if hint.search(line) and (found := [it for it in stemmed_words(line) if it in weights]):
            hits[index] = found
            if name := _DEFINES.match(line):
                defined[index] = _covered(name[1], weights)

    def passage(start: int) -> list[int]:
        return [index for index in range(start, start + _PASSAGE_LINES) if index in hits]

    def score(start: int) -> float:
        counts = Counter(term for index in passage(start) for term in hits[index])
        return _bm25(counts, weights, 1) + max(defined.get(index, 0) for index in passage(start))

    def worth(index: int) -> float:
        return sum(weights[term] for term in {*hits[index]}) + defined.get(index, 0)

    if not hits:
        return _Passage(prior * _standing(path), path) if _covered(path, weights) else None
    best = passage(max(hits, key=score))
    shown = sorted(sorted(best, key=worth, reverse=True)[:_SHOWN_LINES])
    text = [f"{path}:{best[0] + 1}-{best[-1] + 1}"]
    text += [f"  {index + 1}: {lines[index].strip()[:_LINE_CHARS]}" for index in shown]
    return _Passage((score(best[0]) + prior) * _standing(path), "\n".join(text))


def _search_tool(ignore: frozenset[str]) -> Tool:
    @tool(read_only=True, cost="medium")
    async def code_search(
        ctx: Context,
        query: Annotated[str, Len(1, 1000)],
        path: str = ".",
        limit: Annotated[int, Ge(1), Le(_CANDIDATES)] = 8,
    ) -> str:
        """Rank the project's code by a few words, for when you do not know the exact text."""
        # Every form of a word starts with what it shares with its stem: "retr" of "retry".
        needles = {
            stem(it): commonprefix([it, stem(it)]).encode()
            for it in split_words(query)[:_MOST_TERMS]
        }
        if not needles:
            raise ToolError("The query has no word to search for. For symbols, use grep.")
        async with in_time(ctx):
            files = (await files_under(ctx.workspace, path))[1]
            skipped = ignore - {*path.split("/")}
            kept = (it for it in files if skipped.isdisjoint(it.split("/")[:-1]))
            counted = await _count(ctx.workspace, await asyncio.to_thread(sorted, kept), needles)
            weights, priors = await asyncio.to_thread(_pick, counted, needles)
            found = []
            for file, prior in priors.items():
                text = await asyncio.to_thread(
                    ctx.mask, decode_text(await _text(ctx.workspace, file))
                )
                given = file, text, needles.values(), weights, prior
                found.append(await asyncio.to_thread(_best_passage, *given))
        ranked = sorted(filter(None, found), key=lambda it: -it.score)[:limit]
        return "\n".join(it.text for it in ranked) or "Nothing matches. Try other words."

    return code_search


class _CodeSearch:
    __name__ = "code_search"

    def __init__(self, ignore: Iterable[str]) -> None:
        self._tool = _search_tool(frozenset({*ignore, *_OTHERS_CODE}))

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return [self._tool]


def code_search(*, ignore: Iterable[str] = ()) -> object:
    """Return the plugin with the tool `code_search`, which ranks the workspace's code by words.

    It keeps no index. It skips what git ignores, binary files, files past 1 MB, and folders that
    are named `node_modules`, `.venv` or as in `ignore`.
    """
    return _CodeSearch(check_names("ignore", ignore))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [code_search(ignore=config.read(Settings).file_index.ignore)]
