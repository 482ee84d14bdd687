"""Turns a thinking level into what a model accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

from qi_core._messages import Request, ThinkingLevel
from qi_core._util.json import Json, as_objects
from qi_core.models._catalog import EFFORTS, ModelFacts

_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16384}
_LEAST_TOKENS = 1024
"""The smallest thinking budget, and the least that is left for the answer after it."""


def effort_for(level: ThinkingLevel, facts: ModelFacts) -> str | None:
    """Return the nearest effort that the model accepts, rounding down where there is a choice."""
    if level == "off":
        if "none" in facts.efforts:
            return "none"
        if not facts.thinks_unasked:
            return None
        level = "minimal"
    place = EFFORTS.index(level)
    nearest = (*EFFORTS[place:0:-1], *EFFORTS[place:])
    return next((effort for effort in nearest if effort in facts.efforts), None)


def budget_for(request: Request, output_limit: int | None) -> int:
    """Return the thinking budget for a model that takes a number of tokens."""
    budget = request.thinking_budget or _BUDGETS[request.thinking or "medium"]
    return min(budget, max(output_limit - _LEAST_TOKENS, _LEAST_TOKENS)) if output_limit else budget


def claude_thinking(request: Request, facts: ModelFacts, output_limit: int) -> Json:
    """Return the fields of Anthropic's request body that set the thinking."""
    level = request.thinking
    if level in (None, "off") and not facts.thinks_unasked:
        return {}
    if level == "off" and facts.thinking_off:
        return {"thinking": {"type": facts.thinking_off}}
    if facts.adaptive:
        # Without `display`, the thinking comes with no text to show.
        fields: Json = {"thinking": {"type": "adaptive", "display": "summarized"}}
        if effort := level and effort_for(level, facts):
            fields["output_config"] = {"effort": effort if effort in EFFORTS[2:] else "low"}
        return fields
    if (
        level in (None, "off")
        or output_limit <= _LEAST_TOKENS
        or _began_unthinking(request.messages)
    ):
        return {}
    budget = max(budget_for(request, output_limit), _LEAST_TOKENS)
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _began_unthinking(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the current run of tool calls began with no thinking block.

    A Claude that takes a budget refuses to start thinking in the middle of such a run.
    """
    first = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            if not message.get("tool_calls"):
                break
            first = message
    if first is None:
        return False
    blocks = as_objects(first.get("anthropic_content") or first.get("thinking_blocks"))
    return not any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks[:1])
