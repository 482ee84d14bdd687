"""The body of a chat request, for both transports."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from qi_core._json import Json
from qi_core._messages import THINKING_LEVELS, Request, ThinkingLevel
from qi_core.errors import ConfigError
from qi_core.models._catalog import model_facts

Dialect = Literal["openai", "deepseek"]

_EFFORTS = THINKING_LEVELS[1:]
_USUAL_BUDGETS = dict(zip(_EFFORTS, (1024, 1024, 2048, 4096, 8192, 16384), strict=True))
"""What litellm gives a Claude for each effort."""
_LEAST_TOKENS = 1024
"""Of a thinking budget, and of the answer after it."""


def choose_dialect(dialect: Dialect | None, *names: object) -> Dialect:
    """Return the dialect given, else DeepSeek's if a URL or model name mentions it."""
    if dialect is None:
        return "deepseek" if "deepseek" in str(names).lower() else "openai"
    if dialect not in ("openai", "deepseek"):
        raise ConfigError(f"{dialect!r} is not a dialect. Use 'openai' or 'deepseek'.")
    return dialect


@attrs.define(kw_only=True)
class BodyBuilder:
    """Writes requests the way that one model wants them."""

    provider: str
    name: str
    reasoning: bool | None
    """Whether the model reasons; None to ask litellm's table."""
    dialect: Dialect
    options: Mapping[str, Any] = attrs.field(repr=False)
    limit_field: str = "max_tokens"
    budget_field: str | None = None
    """Where a thinking budget goes: "thinking" for Anthropic's object, and None for nowhere."""
    _facts: Json | None = attrs.field(default=None, init=False)
    given_limit: int | None = attrs.field(init=False)
    """The output limit that was among the options. It bounds that of every request."""

    def __attrs_post_init__(self) -> None:
        options = dict(self.options)
        if "max_completion_tokens" in options:
            self.limit_field = "max_completion_tokens"
        self.given_limit = options.pop(self.limit_field, options.pop("max_tokens", None))
        self.options = options

    async def facts(self) -> Json:
        """Return the model's row in litellm's table."""
        if self._facts is None:
            self._facts = await asyncio.to_thread(model_facts, self.provider, self.name)
        return self._facts

    async def build(self, request: Request) -> Json:
        body: Json = {
            "messages": request.messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.options,
        }
        if request.tools:
            body["tools"] = request.tools
        else:
            body.pop("tool_choice", None)
        if request.max_tokens or self.given_limit:
            body[self.limit_field] = min(filter(None, (request.max_tokens, self.given_limit)))
        level = request.thinking
        if level is None and self.dialect == "deepseek" and "v4-pro" in self.name.lower():
            level = "high"
        if level is not None and self.reasoning is not False:
            facts = await self.facts()
            if self.reasoning or facts.get("supports_reasoning"):
                if self.dialect == "deepseek":
                    self._think_like_deepseek(body, level)
                else:
                    self._think(body, level, request.thinking_budget, facts)
        return body

    def _think(self, body: Json, level: ThinkingLevel, budget: int | None, facts: Json) -> None:
        claude = "claude" in self.name.lower()
        effort = None if level == "off" and claude else _effort(level, facts, claude=claude)
        if effort is None:
            return
        body.setdefault("reasoning_effort", effort)
        # Left unset, litellm would allow only 4,096 tokens beyond the thinking budget.
        if claude and facts.get("max_output_tokens"):
            body.setdefault(self.limit_field, facts["max_output_tokens"])
        if level == "off" or not self.budget_field or facts.get("supports_adaptive_thinking"):
            return
        room = max(body.get(self.limit_field, math.inf) - _LEAST_TOKENS, _LEAST_TOKENS)
        if claude and not budget and _USUAL_BUDGETS[level] > room:
            budget = room
        if budget and self.budget_field == "thinking":
            del body["reasoning_effort"]  # from which litellm would make a budget of its own
            body["thinking"] = {"type": "enabled", "budget_tokens": min(budget, room)}
        elif budget:
            body[self.budget_field] = min(budget, room)

    def _think_like_deepseek(self, body: Json, level: ThinkingLevel) -> None:
        body["thinking"] = {"type": "disabled" if level == "off" else "enabled"}
        if level == "off":
            return
        body.setdefault("reasoning_effort", "max" if level in ("xhigh", "max") else "high")
        if body.pop("tool_choice", "auto") != "auto":
            raise ConfigError(
                f"{self.name} cannot be made to call a tool while it thinks. "
                "Remove tool_choice, or set thinking to off."
            )
        # It refuses a step with calls and no reasoning, which is what another model's step is.
        body["messages"] = [
            {"reasoning_content": "", **message} if "tool_calls" in message else message
            for message in body["messages"]
        ]


def _effort(level: ThinkingLevel, facts: Mapping[str, object], *, claude: bool) -> str | None:
    """Return the nearest effort that the model accepts, rounding down where there is a choice."""

    def accepts(effort: str) -> bool:
        declared = facts.get("reasoning_effort_levels")
        if isinstance(declared, list):
            return effort in declared
        # A Claude that takes a token budget has one for every level.
        budgeted = claude and not facts.get("supports_adaptive_thinking")
        usual = effort in ("minimal", "low", "medium", "high") or budgeted
        return bool(facts.get(f"supports_{effort}_reasoning_effort", usual))

    if level == "off":
        if accepts("none"):
            return "none"
        if "supports_none_reasoning_effort" not in facts and "reasoning_effort_levels" not in facts:
            return None
        level = "minimal"  # it always thinks, and its default would be more than the least
    place = _EFFORTS.index(level)
    return next(filter(accepts, (*_EFFORTS[place::-1], *_EFFORTS[place:])), None)


def with_cache_marks(messages: Sequence[Json], *, in_blocks: bool) -> list[Json]:
    """Mark the system prompt, the end of the last request, and the end of this one.

    A provider looks only some twenty blocks back from a mark, and one step can add more.
    """
    marked, mark = list(messages), {"cache_control": {"type": "ephemeral"}}
    replies = (i for i in reversed(range(1, len(marked))) if marked[i]["role"] == "assistant")
    for place in {0, next(replies, 1) - 1, len(marked) - 1}:
        message = marked[place]
        if isinstance(text := message.get("content"), list) and text:
            marked[place] = {**message, "content": [*text[:-1], {**text[-1], **mark}]}
        elif not isinstance(text, str):
            continue
        elif in_blocks:
            marked[place] = {**message, "content": [{"type": "text", "text": text, **mark}]}
        else:
            marked[place] = {**message, **mark}
    return marked
