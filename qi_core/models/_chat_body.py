"""Builds the body of a chat completions request, for both `ChatCompletions` and `LiteLLM`."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import attrs

from qi_core._messages import LAYOUT_FIELDS, THINKING_FIELDS, Request, ThinkingLevel
from qi_core._util.text_and_json import Json
from qi_core.errors import ConfigError, ModelError
from qi_core.models._catalog import CatalogInfo
from qi_core.models._chat_format import CACHE_MARK, Message, parts_of, text_of
from qi_core.models._options import with_all_options
from qi_core.models._thinking import budget_for, effort_for

Dialect = Literal["openai", "deepseek"]
"""The variant of the chat completions API that a server speaks.

DeepSeek has its own field to turn thinking on and off, and needs `reasoning_content` on every
earlier reply while it thinks.
"""

_OPTION_PLACES = {"stop_sequences": "stop"}
_LAYOUT_FIELDS = frozenset(LAYOUT_FIELDS)
_MISTRAL_MODELS = ("mistral", "mixtral", "ministral", "magistral", "devstral", "codestral")
_HOSTS_WITH_OWN_RULES = ("fireworks", "together", "groq", "cerebras", "openrouter", "bedrock")
"""Providers that serve DeepSeek's models without DeepSeek's dialect."""
_BRIDGE_MESSAGE = {"role": "assistant", "content": "I have the results."}
"""Goes between a tool result and a user message, for chat templates that refuse that order."""


def choose_dialect(dialect: Dialect | None, provider: str, *names: object) -> Dialect:
    """Return `dialect` if it is set, or else choose by the URLs and model names in `names`."""
    if dialect is None:
        if "deepseek" in str(names).lower() and not provider.startswith(_HOSTS_WITH_OWN_RULES):
            return "deepseek"
        return "openai"
    if dialect not in ("openai", "deepseek"):
        raise ConfigError(f"{dialect!r} is not a dialect. Use 'openai' or 'deepseek'.")
    return dialect


@attrs.define(kw_only=True)
class ChatBody:
    """Builds request bodies in the form that one model and its server accept."""

    dialect: Dialect
    options: Mapping[str, Any] = attrs.field(repr=False)
    limit_field: str = "max_tokens"
    budget_field: str | None = None
    """The field for a thinking budget, if the server has one."""

    def build(self, request: Request, catalog: CatalogInfo, *, bridges_results: bool) -> Json:
        """Return the body for a request.

        `bridges_results` puts an assistant message between a tool result and a user message.
        Mistral's models always get one.
        """
        bridges = bridges_results or catalog.name.text.startswith(_MISTRAL_MODELS)
        body: Json = {
            "messages": _with_alternating_roles(request.messages, bridges),
            "stream": True,
            "stream_options": {"include_usage": True},
            "tools": request.tools,
        }
        if request.max_tokens:
            body[self.limit_field] = request.max_tokens
        body = with_all_options(body, self.options, request, _OPTION_PLACES)
        if not catalog.reasons:
            return body
        level = request.thinking
        effort = effort_for(level, catalog) if level else None
        if self.dialect == "deepseek":
            _set_deepseek_thinking(body, level, catalog)
        elif effort:
            body.setdefault("reasoning_effort", effort)
            if self.budget_field and request.thinking_budget and level != "off":
                body.setdefault(self.budget_field, budget_for(request, request.max_tokens))
        is_disabled = body.get("thinking") == {"type": "disabled"}
        if (self.dialect == "deepseek" and not is_disabled) or catalog.name.family == "kimi-k":
            body["messages"] = [_with_reasoning_field(message) for message in body["messages"]]
        return body


def response_format_field(json_schema: Json | None) -> Json:
    """Return the field of a body that asks for constrained output, if there is a schema for it."""
    response_format = {"type": "json_schema", "json_schema": json_schema}
    return {"response_format": response_format} if json_schema else {}


def refuses_role_order(error: ModelError, body: Json) -> bool:
    """Return whether a server's chat template has refused a user message after a tool result."""
    roles = [message["role"] for message in body["messages"]]
    is_about_roles = re.search(r"\broles?\b|must alternate", str(error), re.I)
    # llama.cpp answers 500 when a template raises an error.
    is_refusal = error.status in (400, 422, 500)
    return is_refusal and bool(is_about_roles) and ("tool", "user") in pairwise(roles)


def _with_alternating_roles(messages: Sequence[Message], bridges_results: bool) -> list[Message]:
    """Return the messages with those of one role in a row joined, as many chat templates require.

    Layouts that another transport stored are left out.
    """
    result: list[Message] = []
    last_role = None
    for message in messages:
        role = message["role"]
        if role == "user":
            if last_role == "user":
                message = _join_user_messages(result.pop(), message)
            elif last_role == "tool" and bridges_results:
                result.append(_BRIDGE_MESSAGE)
        elif role == "assistant" and not _LAYOUT_FIELDS.isdisjoint(message):
            # This reply came through another transport, so its reasoning cannot be sent back here.
            foreign = (*LAYOUT_FIELDS, *THINKING_FIELDS)
            message = {key: value for key, value in message.items() if key not in foreign}
        if role == last_role == "assistant":  # as an imported conversation may have them
            texts = filter(None, [text_of(result.pop()), text_of(message)])
            message = {**message, "content": "\n\n".join(texts)}
        result.append(message)
        last_role = role
    return result


def _join_user_messages(first: Message, second: Message) -> Message:
    if isinstance(first["content"], str) and isinstance(second["content"], str):
        return {**second, "content": f"{first['content']}\n\n{second['content']}"}
    return {**second, "content": [*parts_of(first), *parts_of(second)]}


def _set_deepseek_thinking(body: Json, level: ThinkingLevel | None, catalog: CatalogInfo) -> None:
    if level is None and "v4-pro" not in catalog.name.text:
        return
    body.setdefault("thinking", {"type": "disabled" if level == "off" else "enabled"})
    if body["thinking"] == {"type": "disabled"}:
        return
    effort = "max" if level in ("xhigh", "max") else "high"
    if level in ("minimal", "low") and "flash" in catalog.name.text:
        effort = "low"
    body.setdefault("reasoning_effort", effort)
    if body.pop("tool_choice", "auto") != "auto":
        raise ConfigError(
            f"{catalog.name.text} cannot be made to call a tool while it thinks. "
            "Remove tool_choice, or set thinking to off."
        )


def _with_reasoning_field(message: Message) -> Message:
    """Add an empty `reasoning_content` to a reply that has no reasoning, such as another model's.

    DeepSeek and Kimi refuse a reply that lacks the field.
    """
    if message["role"] != "assistant" or any(field in message for field in THINKING_FIELDS):
        return message
    return {**message, "reasoning_content": ""}


def with_cache_marks(messages: Sequence[Json], *, in_blocks: bool) -> list[Json]:
    """Return the messages with marks for Claude's prompt cache.

    The marks go on the system prompt, the end of the previous request, and the end of this one. The
    middle mark is needed because a provider looks only about twenty blocks back from a mark, and
    one step can add more. With `in_blocks`, a mark on plain text goes on a content block instead of
    on the message.
    """
    marked = list(messages)
    positions = {0, len(marked) - 1}
    for position in reversed(range(1, len(marked))):
        if marked[position]["role"] == "assistant":
            positions.add(position - 1)  # The previous request ended just before the last reply.
            break
    for position in positions:
        message = marked[position]
        content = message.get("content")
        if isinstance(content, list) and content:
            marked[position] = {
                **message,
                "content": [*content[:-1], {**content[-1], **CACHE_MARK}],
            }
        elif isinstance(content, str) and in_blocks:
            block = {"type": "text", "text": content, **CACHE_MARK}
            marked[position] = {**message, "content": [block]}
        elif isinstance(content, str):
            marked[position] = {**message, **CACHE_MARK}
    return marked
