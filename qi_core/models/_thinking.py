"""Turns a thinking level into the effort or the token budget that a model accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

from qi_core._messages import Request, ThinkingLevel
from qi_core._util.text_and_json import Json, as_objects
from qi_core.models._catalog import EFFORTS, CatalogInfo

_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16384}
_MIN_TOKENS = 1024
"""The smallest thinking budget, and also the room that a budget must leave for the answer."""


def effort_for(level: ThinkingLevel, catalog: CatalogInfo) -> str | None:
    """Return the nearest effort that the model accepts, rounding down where there is a choice."""
    if level == "off":
        if "none" in catalog.efforts:
            return "none"
        if not catalog.thinks_by_default:
            return None
        level = "minimal"
    position = EFFORTS.index(level)
    downwards = EFFORTS[position:0:-1]  # This stops before "none".
    upwards = EFFORTS[position:]
    return next((effort for effort in downwards + upwards if effort in catalog.efforts), None)


def budget_for(request: Request, output_limit: int | None) -> int:
    """Return the thinking budget for a model that takes a number of tokens."""
    budget = request.thinking_budget or _BUDGETS[request.thinking or "medium"]
    if not output_limit:
        return budget
    return min(budget, max(output_limit - _MIN_TOKENS, _MIN_TOKENS))


def claude_thinking(request: Request, catalog: CatalogInfo, output_limit: int) -> Json:
    """Return the fields of Anthropic's request body that set the thinking."""
    level = request.thinking
    if level in (None, "off") and not catalog.thinks_by_default:
        return {}
    if level == "off" and catalog.thinking_off:
        return {"thinking": {"type": catalog.thinking_off}}
    if catalog.adaptive:
        # Without `display`, the thinking comes with no text to show.
        fields: Json = {"thinking": {"type": "adaptive", "display": "summarized"}}
        effort = effort_for(level, catalog) if level else None
        if effort:
            # Claude has no effort below "low".
            fields["output_config"] = {"effort": "low" if effort in ("none", "minimal") else effort}
        return fields
    if (
        level in (None, "off")
        or output_limit <= _MIN_TOKENS
        or _calls_began_without_thinking(request.messages)
    ):
        return {}
    budget = max(budget_for(request, output_limit), _MIN_TOKENS)
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _calls_began_without_thinking(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the current run of tool calls began with no thinking block.

    A Claude that takes a budget refuses to start thinking in the middle of such a run.
    """
    first_reply = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            if not message.get("tool_calls"):
                break
            first_reply = message
    if first_reply is None:
        return False
    blocks = as_objects(first_reply.get("anthropic_content") or first_reply.get("thinking_blocks"))
    return not any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks[:1])
