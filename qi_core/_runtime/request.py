"""The next request of one session: what it is made of, and how large it is."""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import attrs

from qi_core._context import Context
from qi_core._conversation import reasoning
from qi_core._conversation.history import History
from qi_core._conversation.pruning import RECALL, recall_tool
from qi_core._conversation.thresholds import ContextState, Thresholds, reply_limit
from qi_core._conversation.tokens import estimate
from qi_core._messages import CacheMode, Request, ThinkingLevel
from qi_core._runtime.agent import Agent
from qi_core._runtime.model_choice import NoModel
from qi_core._runtime.toolset import SEARCH
from qi_core._session import entry_format
from qi_core._tools import Tool, index_tools
from qi_core._util.json import Json, as_text, clean
from qi_core.agents import Assignment
from qi_core.models._profile import Profile

_PARTS = {
    "summary": "summaries",
    "prompt": "user_messages",
    "facts": "facts",
    "reply": "replies",
    "result": "tool_results",
    "images": "tool_results",
}


@attrs.frozen(kw_only=True)
class Preview:
    """What a session's next request would be, without its prompt. Sizes are in tokens."""

    model: str | None
    """None if there is no model that can be used."""
    thinking: ThinkingLevel | None
    thinks: bool
    """Whether the model is known to take a level."""
    cache: CacheMode
    keepalive: float | None
    """The runtime's, in seconds."""
    system_prompt: str
    instructions: Mapping[str, int]
    """The estimated size of each part of the system prompt, by name."""
    tools: Sequence[Tool]
    """Those that would be offered."""
    prefix: Mapping[str, str]
    """A digest of each thing before the messages. A change to one empties the cache."""
    tokens: int
    """The provider's last count, plus an estimate of what is new."""
    parts: Mapping[str, int]
    """That, shared out by estimate among those there are of `system_prompt`, `tool_schemas`,
    `summaries`, `user_messages`, `facts`, `replies` and `tool_results`."""
    state: ContextState
    """The highest of the thresholds that `tokens` has reached, or `ok`."""
    reply_tokens: int | None
    """The output limit."""
    window: int | None
    """If this is not known, neither are the three thresholds."""
    warn_at: int | None
    """The size at which the user is told that the context is filling up."""
    compact_at: int | None
    """The size at which the history is compacted. Also None if compaction is off."""
    block_at: int | None
    """The size at which a request is not sent, and `ContextOverflow` raised."""
    notices: Sequence[str]
    """What the plugins had to say, such as that a file is left out."""


class Window:
    """Builds requests from the instructions, the tools on offer and a history."""

    def __init__(self, agent: Agent, ctx: Context, history: History, profile: Profile) -> None:
        self.agent = agent
        self.ctx = ctx
        self.history = history
        self.profile = profile
        self.thresholds = (
            Thresholds.of(profile.window, agent.compaction) if profile.window else None
        )
        self.tools: Mapping[str, Tool] = {}
        self.only: Sequence[str] | None = None
        """The patterns to which the turn's prompt narrows the offer."""
        self.fixed = 0
        """The estimate for the system prompt and the tools."""
        self._log = ctx.session._log
        # A digest, since a session's id may be too long, or say something of its user.
        self._cache_key = hashlib.sha256(self._log.id.encode()).hexdigest()[:32]
        self._instructions: dict[str, str] = {}
        self._system: list[Json] = []
        self._wires: list[Json] = []
        self._prefix: dict[str, str] = {}
        self._tool_tokens = 0

    async def instruct(self) -> None:
        """Put the system prompt together from its parts. This is done once."""
        named: list[tuple[str, str]] = []
        for hook in self.agent.hooks["qi_instructions"]:
            answer = await hook(tools=tuple(self.agent.tools.values()), ctx=self.ctx) or {}
            named += answer.items() if isinstance(answer, Mapping) else [(hook.plugin, answer)]
        named.append(("instructions", self.agent.instructions or ""))
        if assignment := self.ctx.assignment:
            named.append(("assignment", assignment.instructions or ""))
        for name, text in named:
            if (text := self.ctx.mask(text)).strip():
                earlier = self._instructions.get(name := clean(name))
                self._instructions[name] = clean(f"{earlier}\n\n{text}" if earlier else text)
        if self._instructions:
            self._system = [{"role": "system", "content": "\n\n".join(self._instructions.values())}]

    async def refresh(self) -> None:
        """Catch up with the log, and ask which tools to offer."""
        await self.read()
        _, tools = await self.offer()
        if tools is not self.tools and (
            [*tools.items()] != [*self.tools.items()] or not self.fixed
        ):
            self._adopt(tools)

    async def offer(self) -> tuple[Mapping[str, Tool], Mapping[str, Tool]]:
        """Return the tools that the session has by now, and those that are to be offered."""
        agent = self.agent
        tools = await agent.deferred.offer(self.ctx.session)
        # Only from its first use on, so that a short session does not pay for it.
        if self._log.totals.settings.pruned and self.recall:
            tools = {**tools, RECALL: recall_tool(self.profile.window)}
        known = tools
        if agent.hooks["qi_offer_tools"]:
            offered = await agent.hooks.transform(
                "qi_offer_tools", "tools", tools=tuple(tools.values()), ctx=self.ctx
            )
            tools = {name: it for name, it in index_tools(offered).items() if agent.allows(name)}
        if self.only is not None:
            tools = {name: it for name, it in tools.items() if self._is_wanted(name, self.only)}
        if given := self.ctx.assignment:
            tools = {name: it for name, it in tools.items() if self._is_assigned(it, given)}
        return known, tools

    def _is_assigned(self, tool: Tool, given: Assignment) -> bool:
        if any(fnmatchcase(tool.name, pattern) for pattern in given.exclude_tools):
            return False
        wanted = given.tools is None or self._is_wanted(tool.name, given.tools)
        return (
            wanted and (tool.read_only or not given.read_only)
        ) or tool.name in given.extra_tools

    def _is_wanted(self, name: str, patterns: Sequence[str]) -> bool:
        if name == SEARCH:  # needed unless each pattern is a tool that is there already
            tools = self.agent.tools
            return any(it not in tools or tools[it].deferred for it in patterns)
        return name == RECALL or any(fnmatchcase(name, pattern) for pattern in patterns)

    async def tell_news(self) -> None:
        for text in await self.agent.hooks.news():
            self.ctx.notify(text)

    async def read(self) -> None:
        await self.history.read(self._log, self.ctx.notify)

    def _adopt(self, tools: Mapping[str, Tool]) -> None:
        self.tools, self._wires = tools, [tool._wire for tool in tools.values()]
        system = {f"system: {name}": text for name, text in self._instructions.items()}
        parts = {name: _measure(text) for name, text in system.items()}
        schemas = {f"tool: {name}": _measure(as_text(tool._wire)) for name, tool in tools.items()}
        self._tool_tokens = sum(tokens for tokens, _ in schemas.values())
        self.fixed = self._tool_tokens + sum(tokens for tokens, _ in parts.values())
        self._prefix = {name: digest for name, (_, digest) in (parts | schemas).items()}
        if self.ctx.thinking:
            self._prefix["thinking level"] = self.ctx.thinking

    @property
    def recall(self) -> str | None:
        """The name of the tool that gets a result back, unless the host has ruled it out."""
        return RECALL if self.agent.allows(RECALL) and RECALL not in self.agent.tools else None

    async def tell_facts(self, own: Mapping[str, str]) -> None:
        """Store the turn's own facts and the plugins', where the model has not heard them."""
        if not own and not self.agent.hooks["qi_context"]:
            return
        tools, prompt = tuple(self.tools.values()), "\n\n".join(self.history.unanswered) or None
        given = await self.agent.hooks.collect(
            "qi_context", tools=tools, prompt=prompt, ctx=self.ctx
        )
        heard, mask = self.history.facts, self.ctx.mask
        changed = {
            name: masked
            for facts in [*given, own]
            for name, text in facts.items()
            if heard.get(name, "") != clean(text)
            and heard.get(name, "") != (masked := mask(clean(text)))
        }
        if changed:
            await self.record(entry_format.facts(changed))

    async def record(self, *drafts: Json) -> None:
        await self._log.append(*drafts)
        await self.read()

    def size(self) -> int:
        return self.history.size(self.fixed)

    def request(self) -> Request:
        level, budget = self.ctx.thinking, self.agent.thinking_budgets.get(self.ctx.thinking)
        return Request(
            messages=[*self._system, *self.history.messages],
            tools=[*self._wires],
            thinking=level,
            thinking_budget=budget,
            max_tokens=reply_limit(self.profile, self.ctx.limits, self.size(), level, budget),
            cache=self._log.totals.settings.cache or self.agent.cache,
            cache_key=self._cache_key,
            failed_calls=frozenset(self.history.failed_calls),
        )

    async def outgoing(self, request: Request) -> tuple[Request, str | None]:
        """Pass a request through the hooks, and drop the reasoning that no longer holds.

        Also returns the request's digest, if the model binds its reasoning to the request.
        """
        hooks, originals = self.agent.hooks, request.messages
        if hooks["qi_request"]:
            # A list of its own, because a hook may replace messages in the one that it is given.
            request = attrs.evolve(request, messages=[*originals])
            request = await hooks.transform("qi_request", "request", request=request, ctx=self.ctx)
            request = reasoning.without_rewritten(request, originals)
        if self.profile.binds_reasoning:
            return reasoning.without_stale(request, self.history.sent_after)
        return request, None

    def notes(self) -> Json:
        """Return what a step's entry records of this request."""
        notes: Json = {"estimate": self.fixed + self.history.tokens}
        if self._prefix != self.history.prefix:
            notes["prefix"] = self._prefix
        return notes

    def instruction_sizes(self) -> dict[str, int]:
        return {name: estimate(text) for name, text in self._instructions.items()}

    def parts(self) -> dict[str, int]:
        """Share the size out among the kinds of thing that make it up."""
        parts = Counter({"system_prompt": self.fixed - self._tool_tokens})
        parts["tool_schemas"] = self._tool_tokens
        for item in self.history.items:
            parts[_PARTS[item.kind]] += item.tokens
        scale = self.size() / max(parts.total(), 1)
        return {name: round(tokens * scale) for name, tokens in parts.items() if tokens}

    def preview(self, notices: Sequence[str]) -> Preview:
        request, size, thresholds = self.request(), self.size(), self.thresholds
        return Preview(
            model=None if isinstance(self.ctx.model, NoModel) else self.history.model,
            thinking=request.thinking,
            thinks=self.profile.reasons,
            cache=request.cache,
            keepalive=self.agent.keepalive,
            system_prompt="".join(message["content"] for message in self._system),
            instructions=self.instruction_sizes(),
            tools=tuple(self.tools.values()),
            prefix=self._prefix,
            tokens=size,
            parts=self.parts(),
            state=thresholds.state(size) if thresholds else "ok",
            reply_tokens=request.max_tokens,
            window=thresholds.window if thresholds else None,
            warn_at=thresholds.warn_at if thresholds else None,
            compact_at=thresholds.compact_at
            if thresholds and self.agent.compaction.enabled
            else None,
            block_at=thresholds.block_at if thresholds else None,
            notices=tuple(notices),
        )


@functools.lru_cache(maxsize=128)
def _measure(text: str) -> tuple[int, str]:
    """Return the tokens and a digest of something that most turns send again."""
    return estimate(text), hashlib.sha256(text.encode()).hexdigest()[:8]
