"""The transport that reaches any other provider through litellm.

No type or exception of litellm's leaves this module.
"""

import ast
import asyncio
import copy
import functools
import importlib
import os
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import attrs

from qi_core._messages import CacheMode, Price, Request
from qi_core._util.aio import call_off_loop
from qi_core._util.secrets import secrets_in
from qi_core._util.text_and_json import Json, as_object, dumps, loads
from qi_core.errors import ConfigError, ModelError
from qi_core.models._assembler import prefer_native_reason
from qi_core.models._catalog import COMPATIBLE_SUFFIX, KEY_VARIABLES, CatalogInfo
from qi_core.models._chat_body import (
    ChatBody,
    Dialect,
    choose_dialect,
    refuses_role_order,
    response_format_field,
    with_cache_marks,
)
from qi_core.models._chat_format import Message
from qi_core.models._constraints import (
    FormatFallback,
    claude_schema,
    constrains_beside_tools,
    gemini_schema,
    openai_format,
)
from qi_core.models._failures import classify_failure, error_message
from qi_core.models._http import Credentials, is_unsent
from qi_core.models._options import with_limit
from qi_core.models._services import SERVICES
from qi_core.models._thinking import budget_for, claude_thinking
from qi_core.models._transport import load_catalog_info

_IMPORT_VARIABLES = {
    "LITELLM_MODE": "PRODUCTION",  # Otherwise the import loads a .env file into os.environ.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Otherwise litellm downloads its tables.
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_CLAUDE_ROUTES = ("anthropic", "bedrock", "vertex_ai", "azure_ai")
"""The providers through which litellm reaches Claude in Anthropic's own protocol."""
_REPLAY_FIELDS = ("phase", "openai_responses_replay", "thought_signatures")
"""The `provider_specific_fields` of a reply that litellm needs back in later requests."""
_ACCOUNT_ARGUMENTS = (
    r"(aws|vertex|azure|watsonx|oci|sagemaker|databricks|litellm|mock)_.*|(.*_)?callbacks?"
    r"|timeout|organization|region|(account|project|space)(_id)?|(additional_)?drop_params"
)
"""Arguments of litellm that choose an account or steer litellm, besides those that it lists."""

_MODULES_THAT_MAP_REASONS = (
    "litellm.llms.anthropic.chat.handler",
    "litellm.llms.bedrock.chat.invoke_handler",
)
_native_reasons: ContextVar[list[str]] = ContextVar("native_reasons")
"""The finish reasons that the provider has sent for this task's request."""


@functools.cache
def import_litellm() -> Any:
    """Import litellm with its side effects turned off, and return it. This takes seconds."""
    for name, value in _IMPORT_VARIABLES.items():
        os.environ.setdefault(name, value)
    import litellm

    litellm.suppress_debug_info = True  # Otherwise a failure prints a banner to standard output.
    for name in _MODULES_THAT_MAP_REASONS:
        with suppress(ImportError, AttributeError):  # A later litellm may move these modules.
            _record_native_reasons(importlib.import_module(name))
    return litellm


def _record_native_reasons(module: Any) -> None:
    """Patch a module of litellm to record each finish reason before it translates the reason.

    litellm turns `malformed_tool_use` into "stop" and `pause_turn` into "length", and keeps no
    trace of the original.
    """
    translate = module.map_finish_reason

    def map_finish_reason(finish_reason: str) -> object:
        _native_reasons.get([]).append(finish_reason)
        return translate(finish_reason)

    module.map_finish_reason = map_finish_reason


class LiteLLM:
    """A model that is reached through litellm, by a name such as `vertex_ai/claude-sonnet-5-6`.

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
        pdf: bool | None = None,
        dialect: Dialect | None = None,
        **options: Any,
    ) -> None:
        self._route, self.name = split_name(name)
        has_own_url = "api_base" in options or "base_url" in options
        if not provider and has_own_url and self._route in KEY_VARIABLES:
            provider = self._route + COMPATIBLE_SUFFIX
        self.provider = provider or self._route
        self.context_window = context_window
        self.price = price
        self.reasoning = reasoning
        self.vision = vision
        self.pdf = pdf
        limit_field = (
            "max_completion_tokens" if "max_completion_tokens" in options else "max_tokens"
        )
        self.max_tokens: int | None = options.pop(limit_field, options.pop("max_tokens", None))
        self._credentials = Credentials(options.pop("api_key", None), self.provider)
        self._litellm: Any = None
        self._catalog: CatalogInfo | None = None
        self._bridges_results = False
        self._format_fallback = FormatFallback()
        self._body = ChatBody(
            dialect=choose_dialect(
                dialect, self._route, name, options.get("api_base"), options.get("base_url")
            ),
            options={"model": name, "max_retries": 0, **options},
            limit_field=limit_field,
        )

    def __repr__(self) -> str:
        return f"<LiteLLM {self.provider}/{self.name}>"

    async def preload(self) -> None:
        """Import litellm in a thread now, so that the first request does not wait for that."""
        if self._litellm is None:
            self._litellm = await call_off_loop(import_litellm)

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Send the request, and yield chunks in OpenAI's shape. Raises `ModelError`.

        A `Runtime` does the retrying, so litellm's own retries are off unless `options` has
        `max_retries`.
        """
        is_unsent.set(True)
        await self.preload()
        self._catalog = self._catalog or await load_catalog_info(
            self._route, self.name, self.reasoning
        )
        self._check_run_options(request.options)
        request = with_limit(request, self.max_tokens)
        has_tools = bool(request.tools or self._body.options.get("tools"))
        fields = self._output_fields(request, self._catalog, has_tools)
        if fields and not await asyncio.to_thread(self._passes_on, fields):
            fields = {}
        send = functools.partial(self._send, request, self._catalog)
        async with aclosing(self._format_fallback.stream(send, fields, has_tools)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _check_run_options(self, options: Mapping[str, Any]) -> None:
        """Raise ConfigError for an option that would steer litellm, and not go into the body."""
        # litellm passes `metadata` on to Anthropic, and otherwise keeps it for its own logs.
        for name in options.keys() - ({"metadata"} if self._route == "anthropic" else set()):
            is_listed = name in self._litellm.types.utils.all_litellm_params
            if is_listed or re.fullmatch(_ACCOUNT_ARGUMENTS, name):
                raise ConfigError(
                    f"{name} in model_options= is an argument of litellm, and no field of a "
                    "request. Give it to LiteLLM(...) instead."
                )

    def _output_fields(self, request: Request, catalog: CatalogInfo, has_tools: bool) -> Json:
        """Return the arguments that make the provider enforce the request's schema, if it can."""
        schema, options = request.output_schema, {**self._body.options, **request.options}
        if not schema or options.get("response_format"):
            return {}
        if has_tools and not constrains_beside_tools(self.provider, self._host()):
            return {}
        if self._is_native_claude(catalog):
            fitted = claude_schema(schema, catalog)
            named = fitted and {"name": "answer", "schema": fitted}
        elif self._route in ("gemini", "vertex_ai") and catalog.name.brand == "gemini":
            fitted = gemini_schema(schema, catalog, has_tools)
            named = fitted and {"name": "answer", "schema": fitted}
        else:
            named = openai_format(schema, catalog, has_tools)
        return response_format_field(named)

    def _host(self) -> str:
        """Return the host that litellm will reach, or "" if only litellm knows it."""
        options = self._body.options
        url = options.get("base_url") or options.get("api_base") or self._litellm.api_base
        if not url and (service := SERVICES.get(self._route)):
            url = service.url_in(os.environ) or service.url
        return urlsplit(str(url or "")).hostname or ""

    def _passes_on(self, fields: Json) -> bool:
        """Return whether litellm gives a format to the provider, and still streams the reply.

        Where it knows no such field it forces a call of a made-up tool, which rules out all others.
        """
        try:
            translated = self._litellm.utils.get_optional_params(
                model=self.name,
                custom_llm_provider=self._route,
                stream=True,
                **copy.deepcopy(fields),
            )
        except Exception:  # litellm refuses the field for this model.
            return False
        return not (translated.get("tools") or translated.get("fake_stream"))

    async def _send(
        self, request: Request, catalog: CatalogInfo, output_fields: Json
    ) -> AsyncGenerator[Json, None]:
        stream = await self._open_stream(request, catalog, output_fields)
        try:
            native_reasons: list[str] = []
            _native_reasons.set(native_reasons)
            async for chunk in stream:
                data: Json = chunk.model_dump(exclude_none=True, warnings=False)
                if "usage" in data:
                    data["usage"] = self._reported_usage(stream, data["usage"])
                for choice in data.get("choices", ()):
                    _gather_replay_fields(choice.get("delta", {}))
                    if choice.get("finish_reason"):
                        choice["finish_reason"] = _real_finish_reason(
                            stream, choice, native_reasons
                        )
                yield data
        except Exception as error:
            # The error is not chained, because litellm's errors carry the request and its key.
            raise self._make_error(error) from None
        finally:
            with suppress(Exception):
                async with asyncio.timeout(5):
                    await stream.aclose()

    async def _open_stream(
        self, request: Request, catalog: CatalogInfo, output_fields: Json
    ) -> Any:
        """Start the stream. If the server refuses the order of roles, bridge it and try again."""
        key = await self._credentials.key()
        credentials = {"api_key": key} if key else {}
        bridges = self._bridges_results
        while True:
            body = self._build_arguments(request, catalog, bridges) | copy.deepcopy(output_fields)
            is_unsent.set(False)  # litellm does not say when it has connected
            try:
                stream = await self._litellm.acompletion(**body, **credentials)
            except Exception as error:
                refusal = self._make_error(error)
            else:
                self._bridges_results |= bridges
                return stream
            if bridges or not refuses_role_order(refusal, body):
                raise refusal
            bridges = True

    def _build_arguments(
        self, request: Request, catalog: CatalogInfo, bridges_results: bool
    ) -> Json:
        """Return the arguments of `litellm.acompletion` for a request, apart from the key."""
        messages = [_with_replay_fields(message) for message in request.messages]
        request = attrs.evolve(request, messages=messages, options=copy.deepcopy(request.options))
        is_native_claude = self._is_native_claude(catalog)
        if catalog.inherited and not is_native_claude:
            # litellm refuses any other effort for a model that its table lacks.
            catalog = attrs.evolve(catalog, efforts=("low", "medium", "high"))
        body = self._body.build(request, catalog, bridges_results=bridges_results)
        if {"reasoning_effort", "thinking"}.isdisjoint([*self._body.options, *request.options]):
            self._set_thinking(body, request, catalog, is_native_claude)
        if self._needs_cache_marks(request.cache, catalog):
            in_blocks = self._route not in _CLAUDE_ROUTES
            body["messages"] = with_cache_marks(body["messages"], in_blocks=in_blocks)
        # litellm changes these in place, and later requests share them.
        for key in body.keys() & {"messages", "tools"}:
            body[key] = loads(dumps(body[key]))
        uses_responses = catalog.needs_responses or self.name.startswith("responses/")
        if self._route in ("openai", "azure") and uses_responses:
            body = {"store": False, "prompt_cache_key": request.cache_key, **body}
            for tool in body.get("tools", ()):
                as_object(tool.get("function")).setdefault("strict", False)
            # From 5.5 on, GPT thinks even with no level set, but litellm would use the chat API.
            if request.tools and not request.thinking and (catalog.name.version or ()) >= (5, 5):
                body["model"] = f"{self._route}/responses/{self.name.removeprefix('responses/')}"
        if self._body.dialect == "deepseek" and "thinking" in body:
            # litellm would refuse or translate these fields, but passes `extra_body` on unchanged.
            raw = {key: body.pop(key) for key in ("thinking", "reasoning_effort") if key in body}
            body["extra_body"] = {**raw, **body.get("extra_body", {})}
        elif self.reasoning or catalog.inherited:
            # litellm may not know that this model reasons, and would then refuse these fields.
            thinking_fields = body.keys() & {"reasoning_effort", "thinking"}
            if thinking_fields:
                body.setdefault("allowed_openai_params", list(thinking_fields))
        return body

    def _is_native_claude(self, catalog: CatalogInfo) -> bool:
        route = self._route
        return route == "anthropic" or (route in _CLAUDE_ROUTES and catalog.name.brand == "claude")

    def _set_thinking(
        self, body: Json, request: Request, catalog: CatalogInfo, is_native_claude: bool
    ) -> None:
        """Set the thinking in the provider's own terms, where an effort would not say enough."""
        if not catalog.reasons:
            return
        if is_native_claude:
            body.pop("reasoning_effort", None)
            # Left unset, litellm would allow only 4,096 tokens beyond the thinking budget.
            limit = body.setdefault(self._body.limit_field, catalog.max_output or 8192)
            for field, value in claude_thinking(request, catalog, limit).items():
                body[field] = {**value, **body.get(field, {})}
        elif self._route == "gemini" and request.thinking_budget and request.thinking != "off":
            body.pop("reasoning_effort", None)
            budget = budget_for(request, request.max_tokens)
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}

    def _needs_cache_marks(self, mode: CacheMode, catalog: CatalogInfo) -> bool:
        route = self._route
        if mode == "off" or not (route == "anthropic" or "claude" in self.name.lower()):
            return False
        if mode == "on" or route in ("anthropic", "openrouter"):
            return True
        return route in _CLAUDE_ROUTES and catalog.caches

    def _reported_usage(self, stream: Any, usage: Json) -> Json | None:
        """Return the usage that the provider reported, without litellm's own estimates and cost."""
        counted = [chunk.usage for chunk in stream.chunks if getattr(chunk, "usage", None)]
        if not counted:
            return None
        cost = getattr(counted[-1], "cost", None) if self._route == "openrouter" else None
        return {**usage, "cost": cost}

    def _make_error(self, error: Exception) -> ModelError:
        broke_off = type(error).__name__ in ("MidStreamFallbackError", "APIConnectionError")
        status = getattr(error, "status_code", None)
        if broke_off and status != 429:  # litellm reports Gemini's rate limit as a broken stream.
            status = None
        return classify_failure(
            f"{self.provider}/{self.name}",
            status if isinstance(status, int) else None,
            _provider_message(error),
            secrets=self.secrets,
            headers=getattr(error, "litellm_response_headers", None),
        )

    @property
    def secrets(self) -> list[str]:
        """The keys that the model sends, so that recordings and `masking()` can hide them."""
        options = self._body.options
        secrets = list(self._credentials.recent_keys)
        for source in (os.environ, options, as_object(options.get("extra_headers"))):
            secrets += secrets_in(source)
        return secrets


def _gather_replay_fields(delta: Json) -> None:
    """Copy what litellm needs back in later requests to the delta's `litellm_fields`."""
    if len(delta) == 1 and "content" in delta:  # Nearly every chunk holds nothing but text.
        return
    specific = as_object(delta.get("provider_specific_fields"))
    kept = {name: specific[name] for name in _REPLAY_FIELDS if name in specific}
    if items := delta.get("reasoning_items"):
        kept["reasoning_items"] = items
    if kept:
        delta["litellm_fields"] = [kept]


def _with_replay_fields(message: Message) -> Message:
    """Put what `_gather_replay_fields` gathered back where litellm looks for it."""
    if "litellm_fields" not in message:
        return message
    restored = dict(message)
    specific: Json = {}
    for kept in restored.pop("litellm_fields"):
        for name, value in kept.items():
            specific[name] = [*specific.get(name, ()), *value] if type(value) is list else value
    if items := specific.pop("reasoning_items", None):
        restored["reasoning_items"] = items
    return {**restored, "provider_specific_fields": specific}


def _real_finish_reason(stream: Any, choice: Json, native_reasons: list[str]) -> str | None:
    """Return the provider's own finish reason, where litellm's would hide a failure or a cut-off.

    litellm says "stop" for a reason that it does not know and for an empty response, and
    "tool_calls" for a Gemini reply with calls however that ended.
    """
    in_chunk = as_object(choice.get("provider_specific_fields")).get("native_finish_reason")
    if in_chunk == "OTHER":  # This is one of Gemini's filters.
        return "content_filter"
    received = in_chunk or stream.received_finish_reason or stream.intermittent_finish_reason
    reason = prefer_native_reason(choice["finish_reason"], *native_reasons, received)
    if reason != "stop" or received:
        return reason
    # litellm made up this "stop", so it counts only if the reply has some content.
    deltas = (choice.delta for chunk in stream.chunks for choice in chunk.choices)
    return "stop" if any(delta.content or delta.tool_calls for delta in deltas) else None


def _provider_message(error: Exception) -> str:
    """Return the provider's own message, which litellm quotes as JSON or as Python bytes."""
    with suppress(AttributeError, RuntimeError, ValueError):  # The error may have no response.
        body = loads(error.response.content)  # type: ignore[attr-defined]
        if "error" in as_object(body):
            return error_message(body)
    text = str(getattr(error, "original_exception", None) or error)
    text = re.sub(r"^(litellm\.\w+: )+|Traceback \(most recent.*", "", text, flags=re.DOTALL)
    if quoted := re.search(r"""b(['"])[\[{].*[\]}](\\n)?\1|\{.*\}""", text, flags=re.DOTALL):
        with suppress(ValueError, SyntaxError):
            is_bytes_literal = bool(quoted[1])
            body = loads(ast.literal_eval(quoted[0]) if is_bytes_literal else quoted[0].encode())
            if isinstance(body, list) or body.keys() & {"error", "message"}:
                return error_message(body)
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
