"""The body of a chat request, for both transports."""

import asyncio
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from qi_core._json import Json
from qi_core._messages import THINKING_LEVELS, Request, ThinkingLevel
from qi_core.errors import ConfigError
from qi_core.models._catalog import model_facts

Dialect = Literal["openai", "deepseek"]

_EFFORTS = THINKING_LEVELS[1:]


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
    _facts: Mapping[str, object] | None = attrs.field(default=None, init=False)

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
        level = request.thinking
        if level is None and self.dialect == "deepseek" and "v4-pro" in self.name.lower():
            level = "high"
        if level is not None and self.reasoning is not False:
            if self._facts is None:
                self._facts = await asyncio.to_thread(model_facts, self.provider, self.name)
            if self.reasoning or self._facts.get("supports_reasoning"):
                if self.dialect == "deepseek":
                    self._think_like_deepseek(body, level)
                else:
                    self._think(body, level, self._facts)
        return body

    def _think(self, body: Json, level: ThinkingLevel, facts: Mapping[str, object]) -> None:
        claude = "claude" in self.name.lower()
        if level == "off" and claude:
            return
        if effort := _effort(level, facts, claude=claude):
            body.setdefault("reasoning_effort", effort)
            # Left unset, litellm would allow only 4,096 tokens beyond the thinking budget.
            if claude and facts.get("max_output_tokens") and "max_completion_tokens" not in body:
                body.setdefault("max_tokens", facts["max_output_tokens"])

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
