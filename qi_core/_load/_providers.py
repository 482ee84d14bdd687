"""From a model's name, and what the user has configured, to a model on one of the transports."""

from collections.abc import Mapping
from typing import Any

from qi_core._json import as_text
from qi_core._load._keys import Keys
from qi_core._model import Model
from qi_core._price import Price
from qi_core._settings import ModelConfig, ProviderConfig, UserFiles
from qi_core.errors import ConfigError
from qi_core.extensions._model_list import Listing
from qi_core.models import ChatCompletions, LiteLLM
from qi_core.models._catalog import (
    KEY_VARIABLES,
    RELAYED,
    Profile,
    chat_models,
    litellm_providers,
    model_facts,
)
from qi_core.models._failures import check_key
from qi_core.models._litellm import split_name

_BASE_URLS = {
    "dashscope": "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "deepseek": "https://api.deepseek.com",
    "hunyuan": "https://tokenhub.tencentmaas.com/v1",
    "mimo": "https://api.xiaomimimo.com/v1",
    "minimax": "https://api.minimax.cn/v1",
    "moonshot": "https://api.moonshot.cn/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "ollama": "http://localhost:11434/v1",
    "qianfan": "https://qianfan.baidubce.com/v2",
    "siliconflow": "https://api.siliconflow.cn/v1",
    "stepfun": "https://api.stepfun.com/v1",
    "volcengine": "https://ark.cn-beijing.volces.com/api/v3",
    "zhipu": "https://open.bigmodel.cn/api/paas/v4",
}
_ROUTES = {
    "openai-completions": "openai",
    "openai-responses": "openai",  # qi sends these as chat completions too
    "anthropic-messages": "anthropic",
    "google-generative-ai": "gemini",
}
_FOR_SUMMARIES = "for summaries: "
"""Marks a name as that of the summary model, which may differ only in its server or its key."""


class Providers:
    """The providers of models.json, over those that litellm knows."""

    def __init__(self, files: UserFiles, keys: Keys, environ: Mapping[str, str]) -> None:
        self._files = files
        self._keys = keys
        self._openai_url = environ.get("OPENAI_BASE_URL")
        self._openai_model = environ.get("OPENAI_MODEL")
        self._environ = environ

    def name(self, model: str | None, provider: str | None) -> str:
        """Return the `provider/name` that the user means, or "" if nothing names a model."""
        settings, configs = self._files.settings, self._files.providers
        if provider:
            model = model or self._usual_model(provider)
            return f"{provider}/{model.removeprefix(f'{provider}/')}"
        if not model:
            if self._openai_model:
                return f"openai/{self._openai_model}"
            if not settings.default_model:
                return ""
            return self.name(settings.default_model, settings.default_provider)
        if "/" in model and model.partition("/")[0] in configs:
            return model
        listing = [name for name, it in configs.items() if any(m.id == model for m in it.models)]
        if listing and settings.default_provider not in listing:
            if len(listing) > 1:
                raise ConfigError(f"{' and '.join(listing)} have {model}. Write provider/model.")
            return f"{listing[0]}/{model}"
        if not listing and "/" in model:
            prefix = model.partition("/")[0].removesuffix(RELAYED)
            known = prefix in {*KEY_VARIABLES, *_BASE_URLS} or prefix in litellm_providers()
            return f"openai/{model}" if self._openai_url and not known else model
        provider = "openai" if self._openai_url and not listing else settings.default_provider
        return f"{provider}/{model}" if provider else model

    def _usual_model(self, provider: str) -> str:
        settings, config = self._files.settings, self._files.providers.get(provider)
        if provider == "openai" and self._openai_model:
            return self._openai_model
        if provider == settings.default_provider and settings.default_model:
            return settings.default_model
        if config and config.models:
            return config.models[0].id
        raise ConfigError(f"No model of {provider} is configured. Name one with --model.")

    def summary_name(self) -> str | None:
        """Return the name of the model that writes summaries, if one is set."""
        environ = self._environ
        name = environ.get("SUMMARY_MODEL") or self._files.settings.compaction.model
        if environ.get("SUMMARY_BASE_URL") or environ.get("SUMMARY_API_KEY"):
            return _FOR_SUMMARIES + (name or self._openai_model or "")
        return name and self.name(name, None)

    def _summary_model(self, name: str) -> Model:
        url, key = self._environ.get("SUMMARY_BASE_URL"), self._environ.get("SUMMARY_API_KEY")
        if not name:
            raise ConfigError("The summary server has no model. Set SUMMARY_MODEL.")
        if url:
            key = key or self._environ.get("OPENAI_API_KEY")
            return ChatCompletions(name, base_url=url, api_key=key)
        return self.model(self.name(name, None), check_key(key, "SUMMARY_API_KEY"))

    def available(self, current: str | None) -> Listing:
        """Return the models in use and in models.json, then those of providers that have a key."""
        configs, fallback = self._files.providers, self._files.settings.context.limit_tokens
        listed = {f"{name}/{it.id}": it for name, config in configs.items() for it in config.models}
        default = self.name(None, None)
        if self._openai_url and default.startswith("openai/"):
            default = default.replace("openai", "openai" + RELAYED, 1)
        found = {}
        for name in filter(None, dict.fromkeys([current, default, *listed])):
            provider, _, id = name.partition("/")
            provider = provider.removesuffix(RELAYED)
            entry = listed.get(f"{provider}/{id}") or ModelConfig(id=id)
            window, row = entry.context_window or fallback, model_facts(provider, id)
            found[name] = Profile.of_row(row, window=window, price=_price(entry))
        keyed = {name for name, variable in KEY_VARIABLES.items() if self._environ.get(variable)}
        keyed = (keyed | self._files.keys.keys()) - ({"openai"} if self._openai_url else set())
        for provider, id, row in sorted(chat_models() if keyed else (), key=lambda it: it[:2]):
            if provider in keyed:
                profile = Profile.of_row(row, window=fallback)
                found.setdefault(f"{provider}/{id}", profile)
        return {
            name: (it.window, it.prices[0][1] if it.prices else None) for name, it in found.items()
        }

    def model(self, name: str, key: str | None = None) -> Model:
        """Make the model, or raise ConfigError if its provider or its key is not known."""
        if name.startswith(_FOR_SUMMARIES):
            return self._summary_model(name.removeprefix(_FOR_SUMMARIES))
        if name and "/" not in name:  # as a user may type it after /model
            name = self.name(name, None)
        if not name:
            raise ConfigError(
                "No model is set. Pass --model anthropic/claude-sonnet-4-5 and set "
                "ANTHROPIC_API_KEY, or set OPENAI_BASE_URL and OPENAI_MODEL, or put "
                f"defaultProvider and defaultModel in {self._files.folder / 'settings.json'}."
            )
        provider, id = split_name(name)
        if provider == "openai" + RELAYED:
            if not self._openai_url:
                raise ConfigError(f"{name} needs the address of its server. Set OPENAI_BASE_URL.")
            provider = "openai"
        # The keys and headers in the user's files are not for a server that a variable names.
        redirected = provider == "openai" and bool(self._openai_url)
        config = self._files.providers.get(provider) or ProviderConfig()
        entry = next((model for model in config.models if model.id == id), ModelConfig(id=id))
        url = self._openai_url if redirected else config.base_url or _BASE_URLS.get(provider)
        route = self._route(provider, entry.api or config.api, url)
        key = key or self._keys.find(provider, stored=not redirected)
        if not key and provider in KEY_VARIABLES and not (provider == "openai" and url):
            raise ConfigError(f"{name} needs a key. Set {KEY_VARIABLES[provider]}.")

        compat = {**config.compat, **entry.compat}
        headers = {} if redirected else {**config.headers, **entry.headers}
        shared: dict[str, Any] = {
            "provider": provider + RELAYED if redirected else provider,
            "context_window": entry.context_window or self._files.settings.context.limit_tokens,
            "price": _price(entry),
            "reasoning": entry.reasoning,
            "dialect": "deepseek" if compat.get("thinkingFormat") == "deepseek" else None,
        }
        if route == "openai" and url:
            return ChatCompletions(
                id,
                base_url=url,
                api_key=key,
                headers=headers,
                options=_given({"max_tokens": entry.max_tokens}),
                max_tokens_field=as_text(compat.get("maxTokensField")) or None,
                thinking_budget_field=as_text(compat.get("thinkingTokenBudgetField")) or None,
                **shared,
            )
        if route == "anthropic" and url:
            url = url.rstrip("/").removesuffix("/v1")  # litellm adds its own
        options = {
            # With no key, litellm would send the one in the route's usual variable.
            "api_key": key or ("none" if url or route != provider else None),
            "api_base": url and url.rstrip("/"),
            "extra_headers": headers,
            "max_tokens": entry.max_tokens,
        }
        return LiteLLM(f"{route}/{id}", **shared, **_given(options))

    def _route(self, provider: str, api: str | None, url: str | None) -> str:
        """Return litellm's name for the protocol that a provider speaks."""
        if api is not None and api not in _ROUTES:
            raise ConfigError(
                f"{provider} has the api {api!r} in models.json. Use {', '.join(_ROUTES)}."
            )
        native = {"google": "gemini"}.get(provider, provider)
        if url:
            return _ROUTES[api] if api else native if native in _ROUTES.values() else "openai"
        if native in litellm_providers():
            return native
        if api and _ROUTES[api] != "openai":
            return _ROUTES[api]
        raise ConfigError(
            f"The provider {provider!r} is not known. Check the spelling, or give it a baseUrl "
            f"in {self._files.folder / 'models.json'}."
        )


def _price(entry: ModelConfig) -> Price | None:
    cost = entry.cost
    if cost is None or cost.input is None or cost.output is None:
        return None
    # These files write 0 for a kind of token that has no price of its own.
    cached = {"cache_read": cost.cache_read or None, "cache_write": cost.cache_write or None}
    return Price(input=cost.input, output=cost.output, **cached)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
