"""The body of a chat completions request, which `ChatCompletions` and `LiteLLM` both send."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import attrs

from qi_core._messages import LAYOUT_FIELDS, THINKING_FIELDS, Request, ThinkingLevel
from qi_core._util.json import Json
from qi_core.errors import ConfigError, ModelError
from qi_core.models._catalog import ModelFacts
from qi_core.models._chat_format import Message, parts_of
from qi_core.models._thinking import budget_for, effort_for
from qi_core.models._transport import with_options

Dialect = Literal["openai", "deepseek"]

_LAYOUT_FIELDS = frozenset(LAYOUT_FIELDS)
_MISTRAL_MODELS = ("mistral", "mixtral", "ministral", "magistral", "devstral", "codestral")
_HOSTS_WITH_OWN_RULES = ("fireworks", "together", "groq", "cerebras", "openrouter", "bedrock")
_BRIDGE = {"role": "assistant", "content": "I have the results."}


def choose_dialect(dialect: Dialect | None, provider: str, *names: object) -> Dialect:
    """Return the dialect given, else DeepSeek's if a URL or model name mentions it."""
    if dialect is None:
        is_named = "deepseek" in str(names).lower()
        return (
            "deepseek" if is_named and not provider.startswith(_HOSTS_WITH_OWN_RULES) else "openai"
        )
    if dialect not in ("openai", "deepseek"):
        raise ConfigError(f"{dialect!r} is not a dialect. Use 'openai' or 'deepseek'.")
    return dialect


@attrs.define(kw_only=True)
class ChatBody:
    """Writes requests the way that one model and its server want them."""

    dialect: Dialect
    options: Mapping[str, Any] = attrs.field(repr=False)
    limit_field: str = "max_tokens"
    budget_field: str | None = None
    """The field for a thinking budget, if the server has one."""

    def build(self, request: Request, facts: ModelFacts, *, bridges_results: bool) -> Json:
        """`bridges_results` puts an assistant message between a result and a user message."""
        bridges = bridges_results or facts.name.text.startswith(_MISTRAL_MODELS)
        body: Json = {
            "messages": _alternating(request.messages, bridges),
            "stream": True,
            "stream_options": {"include_usage": True},
            "tools": request.tools,
        }
        if request.max_tokens:
            body[self.limit_field] = request.max_tokens
        body, level = with_options(body, self.options), request.thinking
        if not facts.reasons:
            return body
        if self.dialect == "deepseek":
            _think_like_deepseek(body, level, facts)
        elif effort := level and effort_for(level, facts):
            body.setdefault("reasoning_effort", effort)
            if self.budget_field and request.thinking_budget and level != "off":
                body[self.budget_field] = budget_for(request, request.max_tokens)
        is_disabled = body.get("thinking") == {"type": "disabled"}
        if (self.dialect == "deepseek" and not is_disabled) or facts.name.family == "kimi-k":
            body["messages"] = [*map(_with_reasoning_field, body["messages"])]
        return body


def refuses_role_order(error: ModelError, body: Json) -> bool:
    """Return whether a server's chat template has refused a user message after a tool result."""
    roles = [message["role"] for message in body["messages"]]
    is_about_roles = re.search(r"\broles?\b|must alternate", str(error), re.I)
    # llama.cpp answers 500 when a template raises an error.
    is_refusal = error.status in (400, 422, 500)
    return is_refusal and bool(is_about_roles) and ("tool", "user") in pairwise(roles)


def _alternating(messages: Sequence[Message], bridges_results: bool) -> list[Message]:
    """Join user messages that follow each other, since many chat templates refuse two in a row."""
    result: list[Message] = []
    last_role = None
    for message in messages:
        role = message["role"]
        if role == "user" and last_role == "user":
            message = _joined(result.pop(), message)
        elif role == "user" and last_role == "tool" and bridges_results:
            result.append(_BRIDGE)
        elif role == "assistant" and not _LAYOUT_FIELDS.isdisjoint(message):
            # Another transport has served this model before, and its reasoning is no use here.
            foreign = (*LAYOUT_FIELDS, *THINKING_FIELDS)
            message = {key: value for key, value in message.items() if key not in foreign}
        result.append(message)
        last_role = role
    return result


def _joined(first: Message, second: Message) -> Message:
    if isinstance(first["content"], str) and isinstance(second["content"], str):
        return {**second, "content": f"{first['content']}\n\n{second['content']}"}
    return {**second, "content": [*parts_of(first), *parts_of(second)]}


def _think_like_deepseek(body: Json, level: ThinkingLevel | None, facts: ModelFacts) -> None:
    if level is None and "v4-pro" not in facts.name.text:
        return
    body["thinking"] = {"type": "disabled" if level == "off" else "enabled"}
    if level == "off":
        return
    effort = "max" if level in ("xhigh", "max") else "high"
    if level in ("minimal", "low") and "flash" in facts.name.text:
        effort = "low"
    body.setdefault("reasoning_effort", effort)
    if body.pop("tool_choice", "auto") != "auto":
        raise ConfigError(
            f"{facts.name.text} cannot be made to call a tool while it thinks. "
            "Remove tool_choice, or set thinking to off."
        )


def _with_reasoning_field(message: Message) -> Message:
    """DeepSeek and Kimi refuse a reply that lacks the field, such as another model's reply."""
    if message["role"] != "assistant" or any(field in message for field in THINKING_FIELDS):
        return message
    return {**message, "reasoning_content": ""}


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
