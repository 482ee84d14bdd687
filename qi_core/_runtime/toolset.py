"""Tools whose schemas stay out of a session's requests until the model has searched for them."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence, Set

from qi_core._context import Context
from qi_core._hooks.dispatch import Hooks
from qi_core._session.session import Session
from qi_core._tools import Tool, index_tools, tool

SEARCH = "tool_search"

_TURNED_ON = "qi_core.tools_turned_on"
_MOST_FOUND = 5
_LISTING_CHARS = 4000
_DESCRIPTION = """\
Find more tools by their exact names or a few words, and turn them on. \
An empty query lists them."""


class Deferred:
    """Which of a runtime's tools a session has."""

    def __init__(self, hooks: Hooks, allows: Callable[[str], bool]) -> None:
        self._hooks = hooks
        self._allows = allows
        self._chosen: list[str] = []
        self._hidden: Mapping[str, Tool] = {}
        self._usual: dict[str, Tool] = {}
        self._in_use = False

    def adopt(self, tools: Mapping[str, Tool], chosen: Set[str]) -> None:
        """Take the runtime's tools, once its plugins have started. `chosen` are always on."""
        self._chosen = sorted(chosen)
        self._hidden = {k: it for k, it in tools.items() if it.deferred and k not in self._chosen}
        self._usual = {k: it for k, it in tools.items() if k not in self._hidden}
        self._in_use = bool(self._hidden or self._hooks["qi_find_tools"])
        if self._in_use and self._allows(SEARCH) and SEARCH not in tools:
            known = f" They include: {_listed([*self._hidden])}." if self._hidden else ""
            self._hooks.tool_sources[SEARCH] = "qi_core"
            self._usual[SEARCH] = tool(
                self._search,
                name=SEARCH,
                description=_DESCRIPTION + known,
                read_only=True,
                concurrent=False,  # each call adds to what the one before it stored
            )

    async def offer(self, session: Session) -> Mapping[str, Tool]:
        """Return the tools that a session has by now, always in the same order."""
        wanted = [*self._chosen, *_turned_on(session)] if self._in_use else []
        if not (names := [name for name in wanted if name not in self._usual]):
            return self._usual
        known = await self._known({*names})
        return {**self._usual, **{name: known[name] for name in names if name in known}}

    async def provided(self, names: Set[str] | None) -> dict[str, Tool]:
        """Ask the plugins for the tools that come and go: those named at least, or else all."""
        found = await self._hooks.gather("qi_find_tools", index_tools, names=names)
        for plugin, it in found:
            self._hooks.tool_sources.setdefault(it.name, plugin)
        return index_tools(it for _, it in found)

    async def _known(self, names: Set[str] | None) -> dict[str, Tool]:
        found = await self.provided(None if names is None else names - {*self._hidden})
        usable = (name for name in found if self._allows(name) and name not in self._usual)
        return {**{name: found[name] for name in usable}, **self._hidden}

    async def _search(self, ctx: Context, query: str) -> str:
        # Exact names need not wait for the providers of other tools.
        names = {*_given(query)}
        tools = await self._known(names) if names else {}
        if not (names and names <= tools.keys()):
            tools = await self._known(None)
        if not (found := _ranked(tools, query)):
            opening = "No tool matches. " if query.strip() else ""
            return f"{opening}The tools that can be turned on: {_listed([*tools]) or 'none'}."
        before = _turned_on(ctx.session)
        if new := [name for name in found if name not in before]:
            await ctx.append(_TURNED_ON, [*before, *new])
        lines = (f"{name}: {' '.join(tools[name].description.split()):.200}" for name in found)
        return "\n".join(["You can now call these tools:", *lines])


def _turned_on(session: Session) -> list[str]:
    names = session.state(_TURNED_ON)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _listed(names: Sequence[str]) -> str:
    whole = ", ".join(names)
    kept = whole if len(whole) <= _LISTING_CHARS else whole[:_LISTING_CHARS].rpartition(",")[0]
    return kept if kept == whole else f"{kept} and {len(names) - kept.count(',') - 1:,} more"


def _given(query: str) -> list[str]:
    return [*dict.fromkeys(re.findall(r"[\w-]+", query.removeprefix("select:")))]


def _ranked(tools: Mapping[str, Tool], query: str) -> list[str]:
    """Exact names are all taken. Otherwise a word counts more in a name, and more if it is rare."""
    given = _given(query)
    if len(named := [word for word in given if word in tools]) == len(given):
        return named
    scores = dict.fromkeys(named, math.inf)
    for word in _words(query[:1000]):
        hits = {
            name: weight
            for name, it in tools.items()
            if (weight := 3 * (word in _words(name)) + (word in _words(it.description)))
        }
        for name, weight in hits.items():
            scores[name] = scores.get(name, 0) + weight * math.log(1 + len(tools) / len(hits))
    return sorted(scores, key=lambda name: -scores[name])[:_MOST_FOUND]


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    """Split at case changes too. Plurals are dropped, and each Chinese character is a word."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[\u3400-\u9fff])|(?<=[\u3400-\u9fff])", " ", text)
    return frozenset(word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced.lower()))
