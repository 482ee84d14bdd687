"""The transport through litellm, for every provider that it knows. Its types stop here."""

import asyncio
import functools
import os
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from qi_core._json import Json, as_object, dumps, loads
from qi_core._messages import CacheMode, Request
from qi_core._price import Price
from qi_core._secrets import secrets_in
from qi_core._tasks import call_off_loop
from qi_core.errors import ConfigError, ModelError
from qi_core.models._body import BodyBuilder, Dialect, choose_dialect, with_cache_marks
from qi_core.models._catalog import KEY_VARIABLES, RELAYED, litellm_providers
from qi_core.models._failures import BROKEN_ENDINGS, check_key, failure

_SWITCHES = {
    "LITELLM_MODE": "PRODUCTION",  # or importing it loads a .env file into the host's variables
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads its tables
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_NATIVE = ("anthropic", "bedrock", "vertex_ai", "azure_ai")
"""The routes on which litellm speaks a Claude's own protocol."""


@functools.cache
def import_litellm() -> Any:
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    import litellm

    litellm.suppress_debug_info = True  # or a failure prints a banner on standard output
    return litellm


class LiteLLM:
    """A model that litellm reaches, named as it is there: `anthropic/claude-sonnet-4-5`.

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
        route, self.name = split_name(name)
        relayed = route in KEY_VARIABLES and options.keys() & {"api_base", "base_url"}
        self.provider = provider or (route + RELAYED if relayed else route)
        self.context_window = context_window
        self.price = price
        self.reasoning = reasoning
        self.vision = vision
        self._litellm: Any = None
        check_key(options.get("api_key"), f"the settings of {self.provider}")
        self._body = BodyBuilder(
            provider=route,
            name=self.name,
            reasoning=reasoning,
            dialect=choose_dialect(dialect, name, options.get("api_base"), options.get("base_url")),
            options={"model": name, "max_retries": 0, **options},
            budget_field="thinking" if route in _NATIVE or route == "gemini" else None,
        )
        self.max_tokens = self._body.given_limit

    def __repr__(self) -> str:
        return f"<LiteLLM {self.provider}/{self.name}>"

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Send the request once, and yield chunks in OpenAI's shape. Raises `ModelError`.

        litellm's own retries are off, unless `options` has `max_retries`: a `Runtime` does those.
        """
        if self._litellm is None:
            self._litellm = await call_off_loop(import_litellm)
        body = await self._arguments(request)
        stream = None
        try:
            stream = await self._litellm.acompletion(**body)
            async for chunk in stream:
                data: Json = chunk.model_dump(exclude_none=True, warnings=False)
                # litellm fills in an estimate, and only its list of raw chunks tells.
                if "usage" in data and not any(getattr(c, "usage", None) for c in stream.chunks):
                    del data["usage"]
                for choice in data.get("choices", ()):
                    if choice.get("finish_reason") == "stop":
                        choice["finish_reason"] = _true_ending(stream, choice)
                yield data
        except Exception as error:
            # Not chained: litellm's errors carry the request, and with it the key.
            raise self._failure(error) from None
        finally:
            if stream is not None:
                with suppress(Exception):
                    async with asyncio.timeout(5):
                        await stream.aclose()

    async def _arguments(self, request: Request) -> Json:
        body = await self._body.build(request)
        if await self._needs_marks(request.cache):
            native = self._body.provider in _NATIVE
            body["messages"] = with_cache_marks(body["messages"], in_blocks=not native)
        # litellm changes these in place, and later requests share them.
        for key in body.keys() & {"messages", "tools"}:
            body[key] = loads(dumps(body[key]))
        if self._body.dialect == "deepseek" and "thinking" in body:
            # In extra_body they pass as they are, where litellm would refuse or translate them.
            raw = {key: body.pop(key) for key in ("thinking", "reasoning_effort") if key in body}
            body["extra_body"] = {**raw, **body.get("extra_body", {})}
        elif self._body.reasoning and (sent := body.keys() & {"reasoning_effort", "thinking"}):
            # The host says that the model reasons, whether or not litellm has heard of it.
            body.setdefault("allowed_openai_params", [*sent])
        return body

    async def _needs_marks(self, mode: CacheMode) -> bool:
        route = self._body.provider
        if mode == "off" or not (route == "anthropic" or "claude" in self.name.lower()):
            return False
        if mode == "on" or route in ("anthropic", "openrouter"):
            return True
        return route in _NATIVE and bool((await self._body.facts()).get("supports_prompt_caching"))

    def _failure(self, error: Exception) -> ModelError:
        broke_off = type(error).__name__ in ("MidStreamFallbackError", "APIConnectionError")
        status = getattr(error, "status_code", None)
        if broke_off and status != 429:  # Gemini's rate limit comes dressed as a broken stream
            status = None
        said = str(getattr(error, "original_exception", None) or error)
        return failure(
            f"{self.provider}/{self.name}",
            status if isinstance(status, int) else None,
            re.sub(r"^(litellm\.\w+: )+|Traceback \(most recent.*", "", said, flags=re.DOTALL),
            secrets=self._secrets,
            headers=getattr(error, "litellm_response_headers", None),
        )

    @property
    def _secrets(self) -> list[str]:
        options = self._body.options
        sources = (os.environ, options, as_object(options.get("extra_headers")))
        return [secret for source in sources for secret in secrets_in(source)]


def _true_ending(stream: Any, choice: Json) -> str | None:
    """litellm says "stop" also for a reason that it does not know, and for an empty response."""
    native = as_object(choice.get("provider_specific_fields")).get("native_finish_reason")
    given = native or stream.received_finish_reason or stream.intermittent_finish_reason
    if given in BROKEN_ENDINGS:
        return str(given)
    said = any(
        c.delta.content or c.delta.tool_calls for chunk in stream.chunks for c in chunk.choices
    )
    return "stop" if given or said else None


def split_name(name: str) -> tuple[str, str]:
    """Return the provider and the model of `provider/model`, or raise ConfigError."""
    provider, _, model = name.partition("/")
    if not provider or not model:
        raise ConfigError(
            f"The model {name!r} names no provider. Write provider/model, "
            "such as anthropic/claude-sonnet-4-5."
        )
    return provider, model


def model_from_name(name: str) -> LiteLLM:
    """Return the model for a `provider/model` string, or raise ConfigError if it cannot work."""
    provider, _ = split_name(name)
    if provider not in litellm_providers():
        raise ConfigError(
            f"litellm knows no provider {provider!r}. Check the spelling, or pass a "
            "ChatCompletions model with its base URL."
        )
    variable = KEY_VARIABLES.get(provider)
    if variable and not check_key(os.environ.get(variable), variable):
        raise ConfigError(f"{name} needs a key. Set {variable}, or pass LiteLLM(..., api_key=...).")
    return LiteLLM(name)
