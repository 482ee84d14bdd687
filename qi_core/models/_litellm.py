"""The transport through litellm, for every provider that it knows. Its types stop here."""

import ast
import asyncio
import functools
import importlib
import os
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import attrs

from qi_core._messages import CacheMode, Price, Request
from qi_core._util.aio import call_off_loop
from qi_core._util.json import Json, as_object, dumps, loads
from qi_core._util.secrets import secrets_in
from qi_core.errors import ConfigError, ModelError
from qi_core.models._assembler import true_reason
from qi_core.models._catalog import COMPATIBLE_SUFFIX, KEY_VARIABLES, ModelFacts
from qi_core.models._chat_body import (
    ChatBody,
    Dialect,
    choose_dialect,
    refuses_role_order,
    with_cache_marks,
)
from qi_core.models._chat_format import Message
from qi_core.models._failures import explain, failure
from qi_core.models._http import Credentials
from qi_core.models._thinking import budget_for, claude_thinking
from qi_core.models._transport import look_up, with_limit

_SWITCHES = {
    "LITELLM_MODE": "PRODUCTION",  # or importing it loads a .env file into the host's variables
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads its tables
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_CLAUDE_ROUTES = ("anthropic", "bedrock", "vertex_ai", "azure_ai")
"""The routes on which litellm speaks a Claude's own protocol."""
_REPLAYED = ("phase", "openai_responses_replay", "thought_signatures")
"""What litellm gives under `provider_specific_fields`, and needs back to replay a reply."""

_TRANSLATE_REASONS = (
    "litellm.llms.anthropic.chat.handler",
    "litellm.llms.bedrock.chat.invoke_handler",
)
_native_reasons: ContextVar[list[str]] = ContextVar("native_reasons")
"""The finish reasons that the provider has sent for this task's request."""


@functools.cache
def import_litellm() -> Any:
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    import litellm

    litellm.suppress_debug_info = True  # or a failure prints a banner on standard output
    for name in _TRANSLATE_REASONS:
        with suppress(ImportError, AttributeError):  # a later litellm may be laid out otherwise
            _watch_reasons(importlib.import_module(name))
    return litellm


def _watch_reasons(module: Any) -> None:
    """Note each finish reason that a module of litellm translates, and change nothing else.

    litellm turns `malformed_tool_use` into "stop" and `pause_turn` into "length", and keeps no
    trace of the original.
    """
    translate = module.map_finish_reason

    def map_finish_reason(finish_reason: str) -> object:
        _native_reasons.get([]).append(finish_reason)
        return translate(finish_reason)

    module.map_finish_reason = map_finish_reason


class LiteLLM:
    """A model that litellm reaches, named as it is there: `vertex_ai/claude-sonnet-5-6`.

    `options`, such as `api_key`, `api_base` or `max_tokens`, go to `litellm.acompletion`. The
    other arguments are those of `ChatCompletions`. litellm is imported at the first request,
    which takes seconds.
    """

    def __init__(
        self,
        name: str,
        *,
        context_window: int | None = None,
        price: Price | None = None,
        provider: str | None = None,
        reasoning: bool | None = None,
        vision: bool | None = None,
        dialect: Dialect | None = None,
        **options: Any,
    ) -> None:
        self._route, self.name = split_name(name)
        relayed = self._route in KEY_VARIABLES and options.keys() & {"api_base", "base_url"}
        self.provider = provider or (self._route + COMPATIBLE_SUFFIX if relayed else self._route)
        self.context_window = context_window
        self.price = price
        self.reasoning = reasoning
        self.vision = vision
        limit_field = (
            "max_completion_tokens" if "max_completion_tokens" in options else "max_tokens"
        )
        self.max_tokens: int | None = options.pop(limit_field, options.pop("max_tokens", None))
        self._credentials = Credentials(options.pop("api_key", None), self.provider)
        self._litellm: Any = None
        self._facts: ModelFacts | None = None
        self._bridges_results = False
        self._body = ChatBody(
            dialect=choose_dialect(
                dialect, self._route, name, options.get("api_base"), options.get("base_url")
            ),
            options={"model": name, "max_retries": 0, **options},
            limit_field=limit_field,
        )

    def __repr__(self) -> str:
        return f"<LiteLLM {self.provider}/{self.name}>"

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Send the request, and yield chunks in OpenAI's shape. Raises `ModelError`.

        litellm's own retries are off, unless `options` has `max_retries`: a `Runtime` does those.
        """
        if self._litellm is None:
            self._litellm = await call_off_loop(import_litellm)
        self._facts = self._facts or await look_up(self._route, self.name, self.reasoning)
        stream = await self._open(with_limit(request, self.max_tokens), self._facts)
        try:
            native: list[str] = []
            _native_reasons.set(native)
            async for chunk in stream:
                data: Json = chunk.model_dump(exclude_none=True, warnings=False)
                if "usage" in data:
                    data["usage"] = self._true_usage(stream, data["usage"])
                for choice in data.get("choices", ()):
                    _keep_for_replay(choice.get("delta", {}))
                    if choice.get("finish_reason"):
                        choice["finish_reason"] = _true_ending(stream, choice, native)
                yield data
        except Exception as error:
            # Not chained: litellm's errors carry the request, and with it the key.
            raise self._failure(error) from None
        finally:
            with suppress(Exception):
                async with asyncio.timeout(5):
                    await stream.aclose()

    async def _open(self, request: Request, facts: ModelFacts) -> Any:
        key = await self._credentials.key()
        credentials, bridges = {"api_key": key} if key else {}, self._bridges_results
        while True:
            body = self._arguments(request, facts, bridges)
            try:
                stream = await self._litellm.acompletion(**body, **credentials)
            except Exception as error:
                refusal = self._failure(error)
            else:
                self._bridges_results |= bridges
                return stream
            if bridges or not refuses_role_order(refusal, body):
                raise refusal
            bridges = True

    def _arguments(self, request: Request, facts: ModelFacts, bridges_results: bool) -> Json:
        request = attrs.evolve(request, messages=[*map(_with_replay_fields, request.messages)])
        is_native_claude = self._route == "anthropic" or (
            self._route in _CLAUDE_ROUTES and facts.name.brand == "claude"
        )
        if facts.inherited and not is_native_claude:  # litellm refuses the others for such a model
            facts = attrs.evolve(facts, efforts=("low", "medium", "high"))
        body = self._body.build(request, facts, bridges_results=bridges_results)
        if "reasoning_effort" not in self._body.options and "thinking" not in self._body.options:
            self._set_thinking(body, request, facts, is_native_claude)
        if self._needs_marks(request.cache, facts):
            native = self._route in _CLAUDE_ROUTES
            body["messages"] = with_cache_marks(body["messages"], in_blocks=not native)
        # litellm changes these in place, and later requests share them.
        for key in body.keys() & {"messages", "tools"}:
            body[key] = loads(dumps(body[key]))
        uses_responses = facts.needs_responses or self.name.startswith("responses/")
        if self._route in ("openai", "azure") and uses_responses:
            body = {"store": False, "prompt_cache_key": request.cache_key, **body}
            for tool in body.get("tools", ()):
                as_object(tool.get("function")).setdefault("strict", False)
            # From 5.5 on, GPT thinks with no level too, and litellm would stay on the chat API.
            if request.tools and not request.thinking and (facts.name.version or ()) >= (5, 5):
                body["model"] = f"{self._route}/responses/{self.name.removeprefix('responses/')}"
        if self._body.dialect == "deepseek" and "thinking" in body:
            # In extra_body they pass as they are, where litellm would refuse or translate them.
            raw = {key: body.pop(key) for key in ("thinking", "reasoning_effort") if key in body}
            body["extra_body"] = {**raw, **body.get("extra_body", {})}
        elif (self.reasoning or facts.inherited) and (
            sent := body.keys() & {"reasoning_effort", "thinking"}
        ):
            # The model reasons, whether or not litellm has heard of it.
            body.setdefault("allowed_openai_params", [*sent])
        return body

    def _set_thinking(
        self, body: Json, request: Request, facts: ModelFacts, is_native_claude: bool
    ) -> None:
        """Set the thinking in the provider's own terms, where an effort would not say enough."""
        if not facts.reasons:
            return
        if is_native_claude:
            body.pop("reasoning_effort", None)
            # Left unset, litellm would allow only 4,096 tokens beyond the thinking budget.
            limit = body.setdefault(self._body.limit_field, facts.max_output or 8192)
            for field, value in claude_thinking(request, facts, limit).items():
                body[field] = {**value, **body.get(field, {})}
        elif self._route == "gemini" and request.thinking_budget and request.thinking != "off":
            body.pop("reasoning_effort", None)
            budget = budget_for(request, request.max_tokens)
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}

    def _needs_marks(self, mode: CacheMode, facts: ModelFacts) -> bool:
        route = self._route
        if mode == "off" or not (route == "anthropic" or "claude" in self.name.lower()):
            return False
        if mode == "on" or route in ("anthropic", "openrouter"):
            return True
        return route in _CLAUDE_ROUTES and facts.caches

    def _true_usage(self, stream: Any, usage: Json) -> Json | None:
        """Leave out the counts that litellm only estimates, and a cost that it works out itself."""
        counted = [chunk.usage for chunk in stream.chunks if getattr(chunk, "usage", None)]
        if not counted:
            return None
        cost = getattr(counted[-1], "cost", None) if self._route == "openrouter" else None
        return {**usage, "cost": cost}

    def _failure(self, error: Exception) -> ModelError:
        broke_off = type(error).__name__ in ("MidStreamFallbackError", "APIConnectionError")
        status = getattr(error, "status_code", None)
        if broke_off and status != 429:  # Gemini's rate limit comes dressed as a broken stream
            status = None
        return failure(
            f"{self.provider}/{self.name}",
            status if isinstance(status, int) else None,
            _providers_words(error),
            secrets=self.secrets,
            headers=getattr(error, "litellm_response_headers", None),
        )

    @property
    def secrets(self) -> list[str]:
        """The keys that the model sends, for recordings and `masking()` to hide."""
        options = self._body.options
        sources = (os.environ, options, as_object(options.get("extra_headers")))
        named = (secret for source in sources for secret in secrets_in(source))
        return [*self._credentials.recent, *named]


def _keep_for_replay(delta: Json) -> None:
    """Gather in one field what litellm needs back of a reply."""
    if len(delta) == 1 and "content" in delta:  # nearly every chunk
        return
    specific = as_object(delta.get("provider_specific_fields"))
    kept = {name: specific[name] for name in _REPLAYED if name in specific}
    if items := delta.get("reasoning_items"):
        kept["reasoning_items"] = items
    if kept:
        delta["litellm_fields"] = [kept]


def _with_replay_fields(message: Message) -> Message:
    """Put what `_keep_for_replay` gathered back where litellm looks for it."""
    if "litellm_fields" not in message:
        return message
    restored, specific = dict(message), dict[str, Any]()
    for kept in restored.pop("litellm_fields"):
        for name, value in kept.items():
            specific[name] = [*specific.get(name, ()), *value] if type(value) is list else value
    if items := specific.pop("reasoning_items", None):
        restored["reasoning_items"] = items
    return {**restored, "provider_specific_fields": specific}


def _true_ending(stream: Any, choice: Json, native: list[str]) -> str | None:
    """Return the provider's own finish reason, where litellm's would hide a failure or a cut.

    litellm says "stop" for a reason that it does not know and for an empty response, and
    "tool_calls" for a Gemini reply with calls however that ended.
    """
    noted = as_object(choice.get("provider_specific_fields")).get("native_finish_reason")
    given = noted or stream.received_finish_reason or stream.intermittent_finish_reason
    if noted == "OTHER":  # one of Gemini's filters
        return "content_filter"
    if (reason := true_reason(choice["finish_reason"], *native, given)) != "stop":
        return reason
    deltas = (choice.delta for chunk in stream.chunks for choice in chunk.choices)
    return "stop" if given or any(delta.content or delta.tool_calls for delta in deltas) else None


def _providers_words(error: Exception) -> str:
    """Return the provider's own message, which litellm quotes as JSON or as Python bytes."""
    with suppress(AttributeError, RuntimeError, ValueError):  # if it has kept the response
        if "error" in as_object(body := loads(error.response.content)):  # type: ignore[attr-defined]
            return explain(body)
    text = str(getattr(error, "original_exception", None) or error)
    text = re.sub(r"^(litellm\.\w+: )+|Traceback \(most recent.*", "", text, flags=re.DOTALL)
    if quoted := re.search(r"""b(['"])[\[{].*[\]}](\\n)?\1|\{.*\}""", text, flags=re.DOTALL):
        with suppress(ValueError, SyntaxError):
            body = ast.literal_eval(quoted[0]) if quoted[1] else quoted[0].encode()
            if isinstance(body := loads(body), list) or body.keys() & {"error", "message"}:
                return explain(body)
    return text


def split_name(name: str) -> tuple[str, str]:
    """Return the provider and the model of `provider/model`, or raise ConfigError."""
    provider, _, model = name.partition("/")
    if not provider or not model:
        raise ConfigError(
            f"The model {name!r} names no provider. Write provider/model, "
            "such as anthropic/claude-sonnet-5-6."
        )
    return provider, model
