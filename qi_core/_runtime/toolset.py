"""Decides which tools a request offers.

Four things narrow the offer, in this order: the host's choice by name, deferred tools that the
model has not yet searched for, the `qi_offer_tools` hooks, and the prompt or the assignment.
"""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from typing import NamedTuple

import attrs

from qi_core._context import Context
from qi_core._conversation.pruning import RECALL, recall_tool
from qi_core._hooks.dispatch import Hooks
from qi_core._hooks.specs import Specs, Withheld
from qi_core._session.session import Session
from qi_core._tools import Tool, index_tools, tool
from qi_core.agents import Assignment
from qi_core.errors import ConfigError

SEARCH = "tool_search"

_TURNED_ON = "qi_core.tools_turned_on"
_MAX_MATCHES = 5
_LISTING_CHARS = 4000
_SEARCH_DESCRIPTION = """\
Find more tools by their exact names or a few words, and turn them on. \
An empty query lists them."""


class Offer(NamedTuple):
    """A session's tools, by name."""

    known: Mapping[str, Tool]
    """The tools that the session has, before the hooks and the prompt narrow them."""
    offered: Mapping[str, Tool]
    withheld: Mapping[str, str]
    """Why a tool is not offered, for those that a hook gave a reason for."""


class Toolset:
    """A runtime's tools. Call `start` once the plugins are running, and `offer` for a request."""

    def __init__(
        self,
        hooks: Hooks,
        tools: Iterable[Tool],
        *,
        only: Iterable[str] | None,
        excluded: Iterable[str],
        deferred: Iterable[str],
    ) -> None:
        self.tools: Mapping[str, Tool] = {}
        """The tools that the host allows, deferred ones included."""
        self.sources: dict[str, str] = {}
        """The name of the plugin that provided each tool."""
        self.aliases: Mapping[str, str] = {}
        """Other names for tools, in lower case, that the host's choice may use."""
        self._hooks = hooks
        self._host_tools = index_tools(tools)
        self._only_names = None if only is None else set(only)
        self._excluded_names = set(excluded)
        self._deferred_names = set(deferred)
        self._resolve_choice({})
        self._visible: dict[str, Tool] = {}
        """The tools that every session has from its first request."""
        self._hidden: Mapping[str, Tool] = {}
        self._has_search = False
        self._stands_for: dict[str, Set[str]] = {}
        """For each tool that stands for others, those of the others that the runtime has."""

    async def start(self) -> None:
        """Collect the plugins' tools, and apply the host's choice."""
        host_tools = [*self._host_tools.values()]
        provided = await self._hooks.gather(
            Specs.qi_tools, lambda tools: index_tools([*host_tools, *tools])
        )
        tools = index_tools([*(provided_tool for _, provided_tool in provided), *host_tools])
        await self._hooks.review_tools([*tools.values()])
        self.sources = {
            provided_tool.name: plugin
            for plugin, provided_tool in provided
            if tools[provided_tool.name] is provided_tool
        }
        self._resolve_choice(await self._aliases_in_use(tools))
        for name in self._deferred_names & tools.keys():
            tools[name] = attrs.evolve(tools[name], deferred=True)
        self.tools = {name: tools[name] for name in tools if self.allows(name)}
        self._stands_for = {
            name: (tools[name].stands_for.keys() - {name}) & tools.keys()
            for name in self.tools
            if tools[name].stands_for
        }
        self._hide_deferred_tools()

    def allows(self, name: str) -> bool:
        """Return whether the host's choice allows a tool. That choice binds the plugins too."""
        return name not in self._excluded and (self._only_names is None or name in self._chosen)

    @property
    def recall_name(self) -> str | None:
        """The name of the tool that reads a pruned result back, unless the host rules it out."""
        return RECALL if self.allows(RECALL) and RECALL not in self.tools else None

    def check_added(self, added: Mapping[str, Tool]) -> None:
        """Refuse a run's tool that would take the place of one of the runtime's unannounced."""
        for name, added_tool in added.items():
            if (name in self.tools or name in (SEARCH, RECALL)) and not added_tool.replaces:
                raise ConfigError(
                    f"The runtime has a tool named {name} already. Rename the one in tools=, or "
                    "give it replaces=True."
                )

    async def offer(
        self,
        ctx: Context,
        added: Mapping[str, Tool],
        only: Sequence[str] | None,
        window: int | None,
    ) -> Offer:
        """Return the tools for a session's next request, always in the same order.

        `added` has the run's own tools, and `only` the patterns to which the prompt narrows all.
        """
        known = await self._tools_of(ctx.session) if self._has_search else self._visible
        if added:
            known = {**known, **added}
        # Only once something has been pruned, so that a short session does not pay for the tool.
        if ctx.session._log.totals.settings.pruned and self.recall_name:
            known = {**known, RECALL: recall_tool(window)}
        offered = known
        withheld: dict[str, str] = {}
        if self._hooks[Specs.qi_offer_tools]:
            offered, withheld = await self._chosen_by_hooks(known, added, ctx)
        if only is not None:
            offered = {name: offered[name] for name in offered if self._matches(name, only)}
        if assignment := ctx.assignment:
            offered = {
                name: offered[name]
                for name in offered
                if self._is_assigned(offered[name], assignment)
            }
        for name, others in self._stands_for.items():
            # Such a tool must not be a way around excluding or replacing those that it stands for.
            is_backed = all(other in offered and not offered[other].replaces for other in others)
            if name in offered and not is_backed:
                assigned = (
                    [*assignment.extra_tools, *(assignment.tools or ())] if assignment else []
                )
                if name not in (*self._chosen, *added, *(only or ()), *assigned):
                    offered = {other: offered[other] for other in offered if other != name}
        return Offer(known, offered, withheld)

    async def _chosen_by_hooks(
        self, known: Mapping[str, Tool], added: Mapping[str, Tool], ctx: Context
    ) -> tuple[dict[str, Tool], dict[str, str]]:
        """Return the tools that the `qi_offer_tools` hooks leave, and their reasons for others."""
        tools: Sequence[Tool] = tuple(known.values())
        reasons: dict[str, str] = {}
        for hook in self._hooks[Specs.qi_offer_tools]:
            answer = await hook(tools=tools, ctx=ctx)
            if answer is not None:
                tools = [item for item in answer if not isinstance(item, Withheld)]
                if len(tools) < len(answer):
                    reasons |= {
                        item.name: item.reason for item in answer if isinstance(item, Withheld)
                    }
        by_name = index_tools(tools)
        allowed = (name for name in by_name if name in added or self.allows(name))
        return {name: by_name[name] for name in allowed}, reasons

    async def find(self, names: Set[str] | None) -> dict[str, Tool]:
        """Ask the `qi_find_tools` hooks for at least the named tools, or with None for all."""
        found = await self._hooks.gather(Specs.qi_find_tools, index_tools, names=names)
        for plugin, found_tool in found:
            self.sources.setdefault(found_tool.name, plugin)
        return index_tools(found_tool for _, found_tool in found)

    # The host's choice

    async def _aliases_in_use(self, tools: Mapping[str, Tool]) -> dict[str, str]:
        """Return the tool that each alias in the choice stands for. Refuses an unknown name."""
        named = self._excluded_names.union(self._only_names or ())
        unknown = named - tools.keys() - {RECALL, SEARCH}
        if not unknown:
            return {}
        known = [*tools, *await self.find(unknown)]
        meanings = {}
        for name in sorted(unknown - {*known}):
            meaning = self.aliases.get(name.lower())
            if meaning is None or meaning not in known or name.lower() in known:
                choices = ", ".join(known) or "none"
                problem = f"There is no tool {name!r}. The tools are: {choices}."
                raise ConfigError(" ".join([problem, *await self._hooks.notices()]))
            meanings[name] = meaning
        return meanings

    def _resolve_choice(self, meanings: Mapping[str, str]) -> None:
        excluded = self._excluded_names
        self._excluded = excluded | {meanings.get(name, name) for name in excluded}
        only = {meanings.get(name, name) for name in self._only_names or ()}
        self._chosen = sorted(only - self._excluded)
        """The tools that the host asked for by name, which are on even if they are deferred."""

    # The prompt and the assignment

    def _matches(self, name: str, patterns: Sequence[str]) -> bool:
        if name == SEARCH:  # needed unless each pattern is a tool that is offered anyway
            tools = self.tools
            return any(pattern not in tools or tools[pattern].deferred for pattern in patterns)
        return name == RECALL or any(fnmatchcase(name, pattern) for pattern in patterns)

    def _is_assigned(self, candidate: Tool, assignment: Assignment) -> bool:
        if any(fnmatchcase(candidate.name, pattern) for pattern in assignment.exclude_tools):
            return False
        if candidate.name in assignment.extra_tools:
            return True
        if assignment.read_only and not candidate.read_only:
            return False
        return assignment.tools is None or self._matches(candidate.name, assignment.tools)

    # Deferred tools, whose schemas stay out of requests until the model has searched for them

    def _hide_deferred_tools(self) -> None:
        tools = self.tools
        hidden = [name for name in tools if tools[name].deferred and name not in self._chosen]
        self._hidden = {name: tools[name] for name in hidden}
        self._visible = {name: tools[name] for name in tools if name not in self._hidden}
        self._has_search = bool(hidden or self._hooks[Specs.qi_find_tools])
        if self._has_search and self.allows(SEARCH) and SEARCH not in tools:
            examples = f" They include: {_listing(hidden)}." if hidden else ""
            self.sources[SEARCH] = "qi_core"
            self._visible[SEARCH] = tool(
                self._search,
                name=SEARCH,
                description=_SEARCH_DESCRIPTION + examples,
                read_only=True,
                concurrent=False,  # each call adds to what the one before it stored
            )

    async def _tools_of(self, session: Session) -> Mapping[str, Tool]:
        """Return the visible tools, and the deferred ones that are on in a session."""
        wanted = [*self._chosen, *_turned_on(session)]
        names = [name for name in wanted if name not in self._visible]
        if not names:
            return self._visible
        deferred = await self._deferred_tools({*names})
        return {**self._visible, **{name: deferred[name] for name in names if name in deferred}}

    async def _deferred_tools(self, names: Set[str] | None) -> dict[str, Tool]:
        found = await self.find(None if names is None else names - {*self._hidden})
        usable = (name for name in found if self.allows(name) and name not in self._visible)
        return {**{name: found[name] for name in usable}, **self._hidden}

    async def _search(self, ctx: Context, query: str) -> str:
        # Exact names need not wait for the providers of other tools.
        names = {*_terms(query)}
        tools = await self._deferred_tools(names) if names else {}
        if not (names and names <= tools.keys()):
            tools = await self._deferred_tools(None)
        matches = _best_matches(tools, query)
        if not matches:
            opening = "No tool matches. " if query.strip() else ""
            return f"{opening}The tools that can be turned on: {_listing([*tools]) or 'none'}."
        already_on = _turned_on(ctx.session)
        if new := [name for name in matches if name not in already_on]:
            await ctx.append(_TURNED_ON, [*already_on, *new])
        lines = (f"{name}: {' '.join(tools[name].description.split()):.200}" for name in matches)
        return "\n".join(["You can now call these tools:", *lines])


def _turned_on(session: Session) -> list[str]:
    names = session.state(_TURNED_ON)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _listing(names: Sequence[str]) -> str:
    """Join as many names as fit, and count the rest."""
    whole = ", ".join(names)
    if len(whole) <= _LISTING_CHARS:
        return whole
    kept = whole[:_LISTING_CHARS].rpartition(",")[0]
    return f"{kept} and {len(names) - kept.count(',') - 1:,} more"


def _terms(query: str) -> list[str]:
    """Return the parts of a query that may be the names of tools."""
    return [*dict.fromkeys(re.findall(r"[\w-]+", query.removeprefix("select:")))]


def _best_matches(tools: Mapping[str, Tool], query: str) -> list[str]:
    """Rank tools for a query. A word counts more in a name than in a description, and if rare."""
    terms = _terms(query)
    exact = [term for term in terms if term in tools]
    if len(exact) == len(terms):
        return exact
    scores = dict.fromkeys(exact, math.inf)
    for word in _words(query[:1000]):
        weights = {
            name: 3 * (word in _words(name)) + (word in _words(tools[name].description))
            for name in tools
        }
        hits = [name for name in tools if weights[name]]
        for name in hits:
            rarity = math.log(1 + len(tools) / len(hits))
            scores[name] = scores.get(name, 0) + weights[name] * rarity
    return sorted(scores, key=lambda name: -scores[name])[:_MAX_MATCHES]


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    """Split text into singular words, also at case changes. Each Chinese character is a word."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[\u3400-\u9fff])|(?<=[\u3400-\u9fff])", " ", text)
    return frozenset(word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced.lower()))
