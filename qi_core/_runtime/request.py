"""Builds a session's next request, and measures it against the model's context window."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import attrs

from qi_core._conversation import reasoning
from qi_core._conversation.history import estimate_tokens
from qi_core._hooks.specs import Specs
from qi_core._limits import Compaction
from qi_core._messages import CacheMode, Request, ThinkingLevel
from qi_core._protocols import Model
from qi_core._runtime.model_choice import NoModel
from qi_core._runtime.state import TurnState
from qi_core._session import entry_format
from qi_core._tools import Tool
from qi_core._util.text_and_json import Json, as_text, valid_unicode
from qi_core.models._options import output_limit_in

ContextState = Literal["ok", "warn", "compact", "block"]
"""How full the context window is: `ok`, or the highest `Compaction` threshold reached."""

_RESERVE_TOKENS = 16_384
_REPLY_TOKENS = 8000
_THINKING_TOKENS: Mapping[str | None, int] = {"high": 16_000, "xhigh": 32_000, "max": 32_000}
"""Thinking counts against the output limit, so it gets room in addition to the reply's."""
_PART_NAMES = {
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
    """The model as `provider/name`, or None if there is no model that can be used."""
    thinking: ThinkingLevel | None
    thinks: bool
    """Whether the model is known to take a thinking level."""
    cache: CacheMode
    keepalive: float | None
    """The runtime's `keepalive`, in seconds."""
    system_prompt: str
    instructions: Mapping[str, int]
    """The estimated size of each part of the system prompt, by name."""
    tools: Sequence[Tool]
    """The tools that would be offered."""
    prefix: Mapping[str, str]
    """A digest of each thing before the messages. A change to any of them empties the cache."""
    tokens: int
    """The request's size: the provider's last count, plus an estimate of what is new."""
    parts: Mapping[str, int]
    """That size, divided by estimate among `system_prompt`, `tool_schemas`, `summaries`,
    `user_messages`, `facts`, `replies` and `tool_results`. Empty parts are left out."""
    state: ContextState
    """The highest threshold that `tokens` has reached, or `ok`."""
    reply_tokens: int | None
    """The output limit."""
    window: int | None
    """The model's context window. If it is not known, neither are the three thresholds."""
    warn_at: int | None
    """The size at which the user is told that the context is filling up."""
    compact_at: int | None
    """The size at which the history is compacted. Also None if compaction is off."""
    block_at: int | None
    """The size at which a request is not sent, and `ContextOverflow` is raised."""
    notices: Sequence[str]
    """The plugins' notices, such as that a file is left out."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Thresholds:
    """The request sizes at which the user is warned, history is compacted, and a turn stops."""

    window: int
    warn_at: int
    compact_at: int
    block_at: int

    @classmethod
    def of(cls, window: int, settings: Compaction) -> "Thresholds":
        reserve = settings.reserve_tokens
        # A setting may just repeat the default, and one past the window was for a larger model.
        if reserve is None or reserve == _RESERVE_TOKENS or reserve >= window:
            reserve = min(_RESERVE_TOKENS, window // 4)
        block_at = min(int(window * settings.block_ratio), window - _reply_room(window))
        compact_at = min(int(window * settings.compact_ratio), window - reserve, block_at)
        # Where compaction is brought forward, the warning comes forward with it.
        warn_at = round(compact_at * min(settings.warn_ratio / settings.compact_ratio, 1))
        return cls(window=window, warn_at=warn_at, compact_at=compact_at, block_at=block_at)

    def state(self, tokens: int) -> ContextState:
        if tokens >= self.compact_at:
            return "block" if tokens >= self.block_at else "compact"
        return "warn" if tokens >= self.warn_at else "ok"


class RequestBuilder:
    """Builds a turn's requests from the system prompt, the tools on offer and the history."""

    def __init__(self, state: TurnState) -> None:
        self.state = state
        self.thresholds = self._thresholds_of_model()
        self.tools: Mapping[str, Tool] = {}
        """The tools that the next request offers, as of the last `refresh`."""
        self.withheld: Mapping[str, str] = {}
        """Why a tool is not among those, where a hook has said."""
        self.fixed_tokens = 0
        """The estimate for the system prompt and the tools, which no compaction can shrink."""
        # A digest, because a session's id may be too long or may say something about its user.
        self._cache_key = hashlib.sha256(state.log.id.encode()).hexdigest()[:32]
        self._instructions: dict[str, str] = {}
        self._system_messages: list[Json] = []
        self._tool_schemas: list[Json] = []
        self._tool_tokens = 0
        self._prefix: dict[str, str] = {}

    def _thresholds_of_model(self) -> Thresholds | None:
        window = self.state.profile.window
        return Thresholds.of(window, self.state.runtime.compaction) if window else None

    async def use_member(self, member: Model) -> None:
        """Build the next requests for this member of the turn's `FallbackModel`."""
        await self.state.use_member(member)
        self.thresholds = self._thresholds_of_model()
        await self.refresh()

    async def build_system_prompt(self) -> None:
        """Put the system prompt together from its parts. This is done once in a turn."""
        runtime, ctx = self.state.runtime, self.state.ctx
        settings = self.state.settings
        tools = tuple({**runtime.toolset.tools, **(settings.tools or {})}.values())
        parts: list[tuple[str, str]] = []
        for hook in runtime.hooks[Specs.qi_instructions]:
            answer = await hook(tools=tools, ctx=ctx) or {}
            parts += answer.items() if isinstance(answer, Mapping) else [(hook.plugin.name, answer)]
        parts.append(("instructions", runtime.instructions or ""))
        # A host that has imported its conversations often gives the same instructions itself.
        own_texts = [(text or "").strip() for text in (runtime.instructions, settings.instructions)]
        if ctx.session.instructions.strip() not in own_texts:
            parts.append(("session instructions", ctx.session.instructions))
        parts.append(("run instructions", settings.instructions or ""))
        if ctx.assignment:
            parts.append(("assignment", ctx.assignment.instructions or ""))
        for name, text in parts:
            name, text = valid_unicode(name), self.state.mask(text)
            if text.strip():
                earlier = self._instructions.get(name)
                self._instructions[name] = valid_unicode(
                    f"{earlier}\n\n{text}" if earlier else text
                )
        if self._instructions:
            content = "\n\n".join(self._instructions.values())
            self._system_messages = [{"role": "system", "content": content}]

    async def refresh(self) -> None:
        """Catch up with the log, and find out which tools to offer."""
        await self.state.read_log()
        _, tools, self.withheld = await self.state.offer_tools()
        if tools is self.tools:
            return
        if [*tools.items()] != [*self.tools.items()] or not self.fixed_tokens:
            self._set_tools(tools)

    def _set_tools(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self._tool_schemas = [tool._wire for tool in tools.values()]
        parts = {f"system: {name}": _measure(text) for name, text in self._instructions.items()}
        schemas = {f"tool: {name}": _measure(as_text(tool._wire)) for name, tool in tools.items()}
        self._tool_tokens = sum(tokens for tokens, _ in schemas.values())
        self.fixed_tokens = self._tool_tokens + sum(tokens for tokens, _ in parts.values())
        self._prefix = {name: digest for name, (_, digest) in (parts | schemas).items()}
        if self.state.model_ctx.thinking:
            self._prefix["thinking level"] = self.state.model_ctx.thinking

    async def record_facts(self, own_facts: Mapping[str, str]) -> None:
        """Store those of the turn's own facts and the plugins' that the model has not been told."""
        state, hooks = self.state, self.state.runtime.hooks
        if not own_facts and not hooks[Specs.qi_context]:
            return
        from_plugins = await hooks.collect(
            Specs.qi_context,
            tools=tuple(self.tools.values()),
            prompt="\n\n".join(state.history.unanswered) or None,
            ctx=state.ctx,
        )
        changed = {}
        for facts in [*from_plugins, own_facts]:
            for name, text in facts.items():
                told = state.history.facts.get(name, "")
                # Masking is slow, so it is skipped for a fact that is the same without it.
                if told != valid_unicode(text) and told != (
                    masked := state.mask(valid_unicode(text))
                ):
                    changed[name] = masked
        if changed:
            await state.record(entry_format.facts(changed))

    def build(self) -> Request:
        """Return the next request, before the hooks have seen it."""
        state = self.state
        thinking_budget = state.runtime.thinking_budgets.get(state.model_ctx.thinking)
        return Request(
            messages=[*self._system_messages, *state.history.messages],
            tools=[*self._tool_schemas],
            thinking=state.model_ctx.thinking,
            thinking_budget=thinking_budget,
            max_tokens=self._reply_limit(thinking_budget),
            cache=state.log.totals.settings.cache or state.runtime.cache,
            cache_key=self._cache_key,
            failed_calls=frozenset(state.history.failed_calls),
            options=state.settings.model_options or {},
            output_schema=state.settings.output.constraint if state.settings.output else None,
        )

    async def finalize(self, request: Request) -> tuple[Request, str | None]:
        """Pass a request through the hooks, and drop the reasoning that is no longer valid.

        Also returns the request's digest, if the model binds its reasoning to the request.
        """
        state, hooks = self.state, self.state.runtime.hooks
        if hooks[Specs.qi_request]:
            originals = request.messages
            # A new list, because a hook may replace messages in the list that it is given.
            request = attrs.evolve(request, messages=[*originals])
            request = await hooks.transform(Specs.qi_request, request=request, ctx=state.model_ctx)
            request = reasoning.without_rewritten(request, originals)
        if state.profile.binds_reasoning:
            return reasoning.without_stale(request, state.history.request_digests)
        return request, None

    def notes(self) -> Json:
        """Return what a step's entry records about this request."""
        notes: Json = {"estimate": self.estimate()}
        if self._prefix != self.state.history.prefix:
            notes["prefix"] = self._prefix
        return notes

    # Sizes

    def estimate(self) -> int:
        """Return the request's size by our own estimate alone."""
        return self.fixed_tokens + self.state.history.tokens

    def size(self) -> int:
        """Return the request's size, going by the provider's last count where there is one."""
        return self.state.history.size(self.fixed_tokens)

    def is_filling_window(self) -> bool:
        """Return whether the request has reached a threshold, or a compaction is half done."""
        if self.thresholds is None:
            return False
        return bool(self.state.history.last_pruning) or self.size() >= self.thresholds.warn_at

    def _run_limit(self, own_limit: int | None = None) -> int | None:
        """Return the output limit in the run's `model_options`, or else the model's own."""
        options = self.state.settings.model_options
        return output_limit_in(options, own_limit) if options else own_limit

    def _reply_limit(self, thinking_budget: int | None) -> int | None:
        if run_limit := self._run_limit():
            return self.fit_reply_limit(run_limit, self.size())
        profile, level = self.state.profile, self.state.model_ctx.thinking
        wanted = self.state.ctx.limits.reply_tokens or self._run_limit(profile.own_limit)
        if not wanted and profile.window:
            wanted = _reply_room(profile.window)
        if not wanted:
            return None  # a server of unknown size might refuse any number
        if profile.reasons and level != "off":
            thinking_room = _THINKING_TOKENS.get(level, _REPLY_TOKENS)
            if profile.window:
                thinking_room = min(thinking_room, profile.window // 8)
            wanted += thinking_budget or thinking_room
        return self.fit_reply_limit(wanted, self.size())

    def fit_reply_limit(self, wanted: int, request_tokens: int) -> int:
        """Return the nearest output limit that the model allows after a request of this size."""
        profile = self.state.profile
        # Some servers refuse a request whose prompt and limit together exceed the window.
        free = (profile.window - request_tokens) * 0.9 if profile.window else math.inf
        highest = self._run_limit(profile.own_limit) or profile.max_output or math.inf
        return max(1, int(min(wanted, free, highest)))

    def instruction_sizes(self) -> dict[str, int]:
        return {name: estimate_tokens(text) for name, text in self._instructions.items()}

    def part_sizes(self) -> dict[str, int]:
        """Divide the request's size among the kinds of thing that make it up."""
        parts = Counter({"system_prompt": self.fixed_tokens - self._tool_tokens})
        parts["tool_schemas"] = self._tool_tokens
        for item in self.state.history.items:
            parts[_PART_NAMES[item.kind]] += item.tokens
        scale = self.size() / max(parts.total(), 1)
        return {name: round(tokens * scale) for name, tokens in parts.items() if tokens}

    def preview(self) -> Preview:
        state, thresholds = self.state, self.thresholds
        request, size = self.build(), self.size()
        compacts = state.runtime.compaction.enabled
        return Preview(
            model=None if isinstance(state.ctx.model, NoModel) else state.history.model,
            thinking=request.thinking,
            thinks=state.profile.reasons,
            cache=request.cache,
            keepalive=state.runtime.keepalive,
            system_prompt="".join(message["content"] for message in self._system_messages),
            instructions=self.instruction_sizes(),
            tools=tuple(self.tools.values()),
            prefix=self._prefix,
            tokens=size,
            parts=self.part_sizes(),
            state=thresholds.state(size) if thresholds else "ok",
            reply_tokens=request.max_tokens,
            window=thresholds.window if thresholds else None,
            warn_at=thresholds.warn_at if thresholds else None,
            compact_at=thresholds.compact_at if thresholds and compacts else None,
            block_at=thresholds.block_at if thresholds else None,
            notices=tuple(state.events.notices),
        )


def _reply_room(window: int) -> int:
    return min(_REPLY_TOKENS, window // 8)


@functools.lru_cache(maxsize=128)
def _measure(text: str) -> tuple[int, str]:
    """Return the tokens and a digest of a text that most turns send again."""
    return estimate_tokens(text), hashlib.sha256(text.encode()).hexdigest()[:8]
