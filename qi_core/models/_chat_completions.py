"""The transport for any endpoint that speaks OpenAI's chat completions."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from qi_core._messages import Price, Request
from qi_core._util import MB
from qi_core._util.text_and_json import Json, as_object
from qi_core.errors import ModelError
from qi_core.models._assembler import prefer_native_reason
from qi_core.models._catalog import COMPATIBLE_SUFFIX, CatalogInfo
from qi_core.models._chat_body import (
    ChatBody,
    Dialect,
    choose_dialect,
    refuses_role_order,
    response_format_field,
    with_cache_marks,
)
from qi_core.models._constraints import openai_format
from qi_core.models._http import ApiKey
from qi_core.models._services import OPENAI
from qi_core.models._transport import StreamReader, Transport

if TYPE_CHECKING:
    import os
    import ssl


class ChatCompletions(Transport):
    """A model behind an OpenAI-compatible endpoint.

    Args:
        name: The model's id on the server.
        base_url: The part of the URL before `/chat/completions`.
        api_key: The key, or a function that returns it. The function may be async, and is called
            for each request, so that it can renew a token.
        context_window, price: The model's window in tokens, and its price. By default they are
            looked up by the model's name.
        provider: The name under which sessions record the server.
        reasoning, vision, pdf: Whether the model takes a thinking level, images and PDFs. By
            default they are looked up by the model's name.
        dialect: Whose rules requests follow. The default is "deepseek" if the URL or the name
            mentions DeepSeek, and "openai" otherwise.
        headers: Extra HTTP headers for every request.
        options: Extra fields for every request's body, such as `temperature` or `max_tokens`.
        max_tokens_field: The body's field for the output limit.
        thinking_budget_field: The body's field for a thinking budget, if the server takes one.
        proxy: The URL of an HTTP proxy, or "" for none. By default the environment decides.
        verify: A file or folder of extra certificates to trust, an `ssl.SSLContext`, or False to
            accept any certificate.
        max_event_bytes: The size limit for one event of the reply's stream.
    """

    _service = OPENAI
    _limit_fields = ("max_completion_tokens", "max_tokens")

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: ApiKey = None,
        context_window: int | None = None,
        price: Price | None = None,
        provider: str = "openai" + COMPATIBLE_SUFFIX,
        reasoning: bool | None = None,
        vision: bool | None = None,
        pdf: bool | None = None,
        dialect: Dialect | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        max_tokens_field: str | None = None,
        thinking_budget_field: str | None = None,
        proxy: str | None = None,
        verify: "bool | str | os.PathLike[str] | ssl.SSLContext" = True,
        max_event_bytes: int = 16 * MB,
    ) -> None:
        options = {"model": name, **(options or {})}
        if "max_completion_tokens" in options:
            max_tokens_field = "max_completion_tokens"
        elif max_tokens_field in options:
            options["max_tokens"] = options.pop(max_tokens_field)
        super().__init__(
            name,
            base_url=base_url or "",
            api_key=api_key,
            context_window=context_window,
            price=price,
            provider=provider,
            reasoning=reasoning,
            vision=vision,
            pdf=pdf,
            headers=headers,
            options=options,
            proxy=proxy,
            verify=verify,
            max_event_bytes=max_event_bytes,
        )
        if not max_tokens_field:
            # OpenAI's newer models refuse `max_tokens`, even through a relay.
            is_openai = OPENAI.is_official(base_url) or re.match(r"gpt-[5-9]|o\d", name)
            max_tokens_field = "max_completion_tokens" if is_openai else "max_tokens"
        self._body = ChatBody(
            dialect=choose_dialect(dialect, provider, base_url, name),
            options=self._options,
            limit_field=max_tokens_field,
            budget_field=thinking_budget_field,
        )
        self._is_claude = "claude" in name.lower()
        self._is_openrouter = self.host == "openrouter.ai" or provider == "openrouter"

    def _build_request(
        self, request: Request, catalog: CatalogInfo, workaround: bool
    ) -> tuple[str, Json]:
        body = self._body.build(request, catalog, bridges_results=workaround)
        if catalog.name.brand == "gpt" and body.get("reasoning_effort") == "max":
            body["reasoning_effort"] = "xhigh"  # Only the Responses API has "max".
        # Relays other than OpenRouter may refuse cache marks, so they get them only on request.
        wants_marks = request.cache == "on" or (request.cache == "auto" and self._is_openrouter)
        if self._is_claude and wants_marks:
            body["messages"] = with_cache_marks(body["messages"], in_blocks=True)
        return "/chat/completions", body

    def _output_fields(self, schema: Mapping[str, Any], body: Json, catalog: CatalogInfo) -> Json:
        if "response_format" in body:
            return {}
        return response_format_field(openai_format(schema, catalog, "tools" in body))

    def _make_reader(self, body: Json) -> StreamReader:
        return _Reader(body.get(self._body.limit_field))

    def _workaround_applies(self, error: ModelError, body: Json) -> bool:
        return refuses_role_order(error, body)


class _Reader(StreamReader):
    """Passes events on, since they already are chunks, and corrects their finish reasons."""

    def __init__(self, output_limit: int | None) -> None:
        self._output_limit = output_limit
        self._finish_reason: str | None = None
        self._last_event: Json = {}

    def read(self, event: Json) -> Json | None:
        self._last_event = event
        choices = event.get("choices")
        if choices and choices[0].get("finish_reason"):
            choice = choices[0]
            native_reason = choice.get("native_finish_reason")
            self._finish_reason = prefer_native_reason(choice["finish_reason"], native_reason)
            choice["finish_reason"] = self._finish_reason
        return event

    def error_in(self, event: Json) -> object:
        choices = event.get("choices")
        if choices and "error" in choices[0]:
            return choices[0]["error"]
        return event.get("error")

    def end(self) -> Json | None:
        usage = as_object(self._last_event.get("usage"))
        hit_limit = self._output_limit and usage.get("completion_tokens") == self._output_limit
        # Snowflake sends no finish reason. Its usage, followed by [DONE], shows a whole reply.
        if self._finish_reason is None and self.finished and usage:
            return {"choices": [{"finish_reason": "length" if hit_limit else "stop"}]}
        # vLLM reports "tool_calls" even for a call that the output limit cut off.
        if self._finish_reason == "tool_calls" and hit_limit:
            return {"choices": [{"finish_reason": "length"}]}
        return None
