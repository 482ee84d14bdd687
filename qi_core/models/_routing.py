"""Chooses the transport for a model. `_transport.py` lists the steps to add a new one.

A bare `Runtime` calls `model_from_name`, which reads only the environment. `load_runtime` finds the
address and the key in the user's files too, and then calls `default_api` and `make_transport`.
"""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from qi_core._messages import Request
from qi_core._protocols import Model
from qi_core._util.text_and_json import Json
from qi_core.errors import ConfigError, ModelError
from qi_core.models._anthropic import AnthropicMessages
from qi_core.models._catalog import KEY_VARIABLES, catalog_info
from qi_core.models._chat_completions import ChatCompletions
from qi_core.models._failures import check_key
from qi_core.models._gemini import Gemini
from qi_core.models._litellm import LiteLLM, split_name
from qi_core.models._responses import OpenAIResponses
from qi_core.models._services import OPENAI, SERVICES, Service
from qi_core.models._tables import litellm_providers
from qi_core.models._transport import Transport

_CHAT_API = "openai-completions"
TRANSPORTS: dict[str, type[Transport]] = {
    _CHAT_API: ChatCompletions,
    "openai-responses": OpenAIResponses,
    "anthropic-messages": AnthropicMessages,
    "google-generative-ai": Gemini,
}
"""The direct transports, by their `api` in models.json."""
_NO_ROUTE_STATUSES = (200, 404, 405, 501)
"""The statuses that servers answer for a path that they lack. A 200 brings their home page."""
DEFAULT_APIS = {
    "anthropic": "anthropic-messages",
    "openai": "openai-responses",
    "gemini": "google-generative-ai",
    "google": "google-generative-ai",
}
"""The key in `TRANSPORTS` for each provider that has a direct transport of its own."""


def model_from_name(name: str) -> Model:
    """Return the model for a `provider/model` string, or raise ConfigError if it cannot work."""
    provider, model = split_name(name)
    if provider in SERVICES:
        api = default_api(provider, custom_url=bool(SERVICES[provider].url_in(os.environ)))
        arguments: dict[str, Any] = {"provider": provider}
        if api is None:  # The choice of transport then depends on the address.
            url, key, _ = OPENAI.from_environment(model, None, {})
            arguments |= {"base_url": url, "api_key": key}
        return make_transport(api, model, arguments)
    if provider not in litellm_providers():
        raise ConfigError(
            f"litellm knows no provider {provider!r}. Check the spelling, or pass a "
            "ChatCompletions model with its base URL."
        )
    variable = KEY_VARIABLES.get(provider)
    if variable and not check_key(os.environ.get(variable), variable):
        raise ConfigError(f"{name} needs a key. Set {variable}, or pass LiteLLM(..., api_key=...).")
    return LiteLLM(name)


def default_api(provider: str, *, custom_url: bool) -> str | None:
    """Return the key in `TRANSPORTS` for a provider that has no API configured.

    For `openai` at a custom URL it is None, since a compatible server may have either of its APIs.
    """
    if provider == "openai" and custom_url:
        return None
    return DEFAULT_APIS.get(provider, _CHAT_API)


def service_for_api(api: str | None) -> Service | None:
    """Return the service that a key of `TRANSPORTS` implies, for a provider with no address.

    OpenAI's APIs imply none, since many other servers speak them.
    """
    service = TRANSPORTS[api]._service if api else None
    return None if service is OPENAI else service


def make_transport(
    api: str | None, name: str, arguments: dict[str, Any], **chat_only: Any
) -> Transport:
    """Return the direct transport for a model. If `api` is None, the model's name decides.

    `arguments` go to whichever transport is chosen, and `chat_only` only to `ChatCompletions`.
    """
    if api is not None and api != _CHAT_API:
        return TRANSPORTS[api](name, **arguments)
    # At OpenAI's own address, a reasoning model gets the Responses API even if chat is configured.
    if api is None or OPENAI.is_official(arguments["base_url"]):
        return _on_compatible_server(name, arguments, **chat_only)
    return ChatCompletions(name, **arguments, **chat_only)


def _on_compatible_server(name: str, arguments: dict[str, Any], **chat_only: Any) -> Transport:
    """Choose between chat completions and the Responses API, by what the model needs."""
    if name.startswith("responses/"):  # This is litellm's way to name the API.
        return OpenAIResponses(name, **arguments)
    # A name with a slash means a gateway, which translates chat completions for the model.
    catalog = None if "/" in name else catalog_info("openai", name)
    if catalog and catalog.reasons and OPENAI.is_official(arguments["base_url"]):
        return OpenAIResponses(name, **arguments)
    chat = ChatCompletions(name, **arguments, **chat_only)
    return _ResponsesOrChat(chat, arguments) if catalog and catalog.needs_responses else chat


class _ResponsesOrChat(OpenAIResponses):
    """Uses the Responses API, or chat completions if the server has no such route."""

    def __init__(self, chat: ChatCompletions, arguments: dict[str, Any]) -> None:
        super().__init__(chat.name, **arguments)
        self._chat = chat
        self._has_responses_route: bool | None = None
        """None until one of the two routes has answered."""

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        if self._has_responses_route is not False:
            try:
                async with aclosing(super().stream(request)) as chunks:
                    async for chunk in chunks:
                        self._has_responses_route = True
                        yield chunk
                return
            except ModelError as error:
                if (
                    self._has_responses_route
                    or error.refused
                    or error.status not in _NO_ROUTE_STATUSES
                ):
                    raise
        async with aclosing(self._chat.stream(request)) as chunks:
            async for chunk in chunks:
                # Only an answer here proves it, since the 404 may have been about the model.
                self._has_responses_route = False
                yield chunk

    async def aclose(self) -> None:
        await self._chat.aclose()
        await super().aclose()
