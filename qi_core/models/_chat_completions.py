"""The transport for any endpoint that speaks OpenAI's chat completions."""

import re
from collections.abc import Mapping
from typing import Any

from qi_core._messages import Price, Request
from qi_core._util import MB
from qi_core._util.json import Json, as_object
from qi_core.errors import ModelError
from qi_core.models._assembler import true_reason
from qi_core.models._catalog import COMPATIBLE_SUFFIX, ModelFacts
from qi_core.models._chat_body import (
    ChatBody,
    Dialect,
    choose_dialect,
    refuses_role_order,
    with_cache_marks,
)
from qi_core.models._http import ApiKey, Verify
from qi_core.models._services import OPENAI
from qi_core.models._transport import StreamReader, Transport


class ChatCompletions(Transport):
    """A model behind an OpenAI-compatible endpoint.

    Args:
        base_url: What comes before `/chat/completions`.
        api_key: The key, or a function that returns it. The function may be async, and is called
            for each request, so that it can renew a token.
        context_window, price: These win over what is looked up by the model's name.
        provider: The name that sessions record for the server.
        reasoning, vision: Whether the model takes a thinking level, and whether it takes images.
            None looks that up by name.
        dialect: "deepseek" for DeepSeek's rules, which apply by default if the URL or the name
            mentions DeepSeek.
        options: Fields for every request's body, such as `temperature` or `max_tokens`.
        max_tokens_field, thinking_budget_field: The body's name for the output limit, and for a
            thinking budget if the server takes one.
        proxy: The URL of an HTTP proxy, or "" for none. By default the environment decides.
        verify: A file or folder of extra certificates to trust, an `ssl.SSLContext`, or False to
            accept any certificate.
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
        dialect: Dialect | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        max_tokens_field: str | None = None,
        thinking_budget_field: str | None = None,
        proxy: str | None = None,
        verify: Verify = True,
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
            headers=headers,
            options=options,
            proxy=proxy,
            verify=verify,
            max_event_bytes=max_event_bytes,
        )
        # OpenAI's newer models refuse the old name of the limit, also through a relay.
        is_openai = OPENAI.is_official(base_url) or re.match(r"gpt-[5-9]|o\d", name)
        self._body = ChatBody(
            dialect=choose_dialect(dialect, provider, base_url, name),
            options=self._options,
            limit_field=max_tokens_field
            or ("max_completion_tokens" if is_openai else "max_tokens"),
            budget_field=thinking_budget_field,
        )
        # Other relays may refuse a mark, so they get one only if the user says so.
        takes_marks = self.host == "openrouter.ai" or provider == "openrouter"
        modes = ("auto", "on") if takes_marks else ("on",)
        self._marked_modes = modes if "claude" in name.lower() else ()

    def _translate(self, request: Request, facts: ModelFacts, workaround: bool) -> tuple[str, Json]:
        body = self._body.build(request, facts, bridges_results=workaround)
        if facts.name.brand == "gpt" and body.get("reasoning_effort") == "max":
            body["reasoning_effort"] = "xhigh"  # only the Responses API has max
        if request.cache in self._marked_modes:
            body["messages"] = with_cache_marks(body["messages"], in_blocks=True)
        return "/chat/completions", body

    def _reader(self, body: Json) -> StreamReader:
        return _Reader(body.get(self._body.limit_field))

    def _calls_for_workaround(self, error: ModelError, body: Json) -> bool:
        return refuses_role_order(error, body)


class _Reader(StreamReader):
    """Passes the events on, since they are chunks already, and mends their endings."""

    def __init__(self, output_limit: int | None) -> None:
        self._output_limit = output_limit
        self._reason: str | None = None
        self._last: Json = {}

    def read(self, event: Json) -> Json | None:
        self._last = event
        if (choices := event.get("choices")) and (reason := choices[0].get("finish_reason")):
            reason = true_reason(reason, choices[0].get("native_finish_reason"))
            self._reason = choices[0]["finish_reason"] = reason
        return event

    def error_in(self, event: Json) -> object:
        if (choices := event.get("choices")) and "error" in choices[0]:
            return choices[0]["error"]
        return event.get("error")

    def end(self) -> Json | None:
        usage = as_object(self._last.get("usage"))
        is_cut = self._output_limit and usage.get("completion_tokens") == self._output_limit
        # Snowflake sends no finish reason. Its usage and then [DONE] show that it is done.
        if self._reason is None and self.finished and usage:
            return {"choices": [{"finish_reason": "length" if is_cut else "stop"}]}
        if self._reason == "tool_calls" and is_cut:  # vLLM says so even of a call that it cut off
            return {"choices": [{"finish_reason": "length"}]}
        return None
