"""From a model's name, and what the user has configured, to a model on one of the transports."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from qi_core._json import as_text
from qi_core._load._keys import Keys
from qi_core._load._model_files import ModelConfig, ProviderConfig, read_providers
from qi_core._load._presets import PRESETS
from qi_core._load._settings import Settings
from qi_core._load._trusting import ignored
from qi_core._model import Model
from qi_core._price import Price
from qi_core.config import Config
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

ROUTES = {
    "openai-completions": "openai",
    "openai-responses": "openai",  # qi sends these as chat completions too
    "anthropic-messages": "anthropic",
    "google-generative-ai": "gemini",
}
_NATIVE_URLS = {
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com/v1beta",
    "openai": "https://api.openai.com/v1",
}
_FOR_SUMMARIES = "for summaries: "
"""Marks a name as that of the summary model, which may differ only in its server or its key."""


class Endpoint(NamedTuple):
    url: str
    route: str
    key: str | None
    headers: Mapping[str, str]


class Providers:
    """The providers of models.json, over the presets and those that litellm knows.

    `extra` are those that plugins provide.
    """

    def __init__(self, config: Config, settings: Settings, extra: Collection[str] = ()) -> None:
        self.configs = read_providers(config)
        self.keys = Keys(config, self.configs)
        self._config = config
        self._settings = settings
        self.extra = extra
        # What an env file says gives way to the settings.
        overruled = {
            "OPENAI_MODEL": settings.default_model,
            "OPENAI_BASE_URL": self.configs.get("openai", ProviderConfig()).base_url,
            "SUMMARY_MODEL": settings.compaction.model,
        }
        self._environ = {
            name: value
            for name, value in config.environ.items()
            if config._own_variables.get(name) or not overruled.get(name)
        }
        self._openai_url = self._environ.get("OPENAI_BASE_URL")
        self._openai_model = self._environ.get("OPENAI_MODEL")
        if any(layer.scope == "flag" for layer in config.layers("defaultModel")):
            self._openai_model = None

    def base_url(self, provider: str) -> str | None:
        config, preset = self.configs.get(provider), PRESETS.get(provider)
        return (config and config.base_url) or (preset.base_url if preset else None)

    def endpoint(
        self, provider: str, *, key: str | None, url: str | None = None, api: str | None = None
    ) -> Endpoint | None:
        """Return where a provider's models can be listed, if that is known."""
        if provider == "openai" + RELAYED and self._openai_url:
            return Endpoint(self._openai_url, "openai", key, {})
        config = self.configs.get(provider) or ProviderConfig()
        native = _NATIVE_URLS.get(provider.replace("google", "gemini"))
        if not (url := url or self.base_url(provider) or native):
            return None
        route = self._route(provider, api or config.api, url)
        return Endpoint(url, route, key, self.keys.headers(provider, config.headers))

    def _entry(self, provider: str, id: str) -> ModelConfig:
        config = self.configs.get(provider) or ProviderConfig()
        entry = next((model for model in config.models if model.id == id), ModelConfig(id=id))
        window = entry.context_window or self._settings.context.limit_tokens
        if not window and provider in PRESETS:
            window = PRESETS[provider].windows.get(id)
        return entry.model_copy(update={"context_window": window})

    def name(self, model: str | None, provider: str | None) -> str:
        """Return the `provider/name` that the user means, or "" if nothing names a model."""
        settings, configs = self._settings, self.configs
        if provider:
            model = model or self._usual_model(provider)
            return f"{provider}/{model.removeprefix(f'{provider}/')}"
        if not model:
            if self._openai_model:
                return f"openai/{self._openai_model}"
            if not settings.default_model:
                return ""
            return self.name(settings.default_model, settings.default_provider)
        if "/" in model and model.partition("/")[0] in {*configs, *self.extra}:
            return model
        listing = [name for name, it in configs.items() if any(m.id == model for m in it.models)]
        if listing and settings.default_provider not in listing:
            if len(listing) > 1:
                raise ConfigError(f"{' and '.join(listing)} have {model}. Write provider/model.")
            return f"{listing[0]}/{model}"
        if not listing and "/" in model:
            prefix = model.partition("/")[0].removesuffix(RELAYED)
            known = prefix in {*KEY_VARIABLES, *PRESETS} or prefix in litellm_providers()
            return f"openai/{model}" if self._openai_url and not known else model
        provider = "openai" if self._openai_url and not listing else settings.default_provider
        return f"{provider}/{model}" if provider else model

    def _usual_model(self, provider: str) -> str:
        settings, config = self._settings, self.configs.get(provider)
        if provider == "openai" and self._openai_model:
            return self._openai_model
        if provider == settings.default_provider and settings.default_model:
            return settings.default_model
        if config and config.models:
            return config.models[0].id
        if provider in PRESETS and PRESETS[provider].windows:
            return next(iter(PRESETS[provider].windows))
        raise ConfigError(f"No model of {provider} is configured. Name one with --model.")

    def summary_name(self) -> str | None:
        """Return the name of the model that writes summaries, if one is set."""
        environ = self._environ
        name = environ.get("SUMMARY_MODEL") or self._settings.compaction.model
        if environ.get("SUMMARY_BASE_URL") or environ.get("SUMMARY_API_KEY"):
            if not environ.get("SUMMARY_MODEL"):
                provider, _, id = (name := self.name(name, None)).partition("/")
                if environ.get("SUMMARY_BASE_URL") and provider in {*self.configs, *KEY_VARIABLES}:
                    name = id  # that server knows nothing of our providers
            return _FOR_SUMMARIES + (name or "")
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
        configs, fallback = self.configs, self._settings.context.limit_tokens
        keyed = {name for name, variable in KEY_VARIABLES.items() if self._environ.get(variable)}
        keyed = (keyed | self.keys.stored.keys()) - ({"openai"} if self._openai_url else set())
        listed = [f"{name}/{it.id}" for name, config in configs.items() for it in config.models]
        listed += [f"{k}/{id}" for k, it in PRESETS.items() if k in keyed for id in it.windows]
        default = self.name(None, None)
        if self._openai_url and default.startswith("openai/"):
            default = default.replace("openai", "openai" + RELAYED, 1)
        found = {}
        for name in filter(None, dict.fromkeys([current, default, *listed])):
            provider, _, id = name.partition("/")
            provider = provider.removesuffix(RELAYED)
            entry, row = self._entry(provider, id), model_facts(provider, id)
            found[name] = Profile.of_row(row, window=entry.context_window, price=_price(entry))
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
            problem = (
                "No model is set. Run qi init; or pass --model anthropic/claude-sonnet-4-5 and set "
                "ANTHROPIC_API_KEY; or set OPENAI_BASE_URL and OPENAI_MODEL; or put "
                f"defaultProvider and defaultModel in {self._config.user_folder / 'settings.json'}."
            )
            raise ConfigError(" ".join([problem, *ignored(self._config)]))  # which may be why
        provider, id = split_name(name)
        if provider == "openai" + RELAYED:
            if not self._openai_url:
                raise ConfigError(f"{name} needs the address of its server. Set OPENAI_BASE_URL.")
            provider = "openai"
        # The keys and headers in the user's files are not for a server that a variable names.
        redirected = provider == "openai" and bool(self._openai_url)
        config = self.configs.get(provider) or ProviderConfig()
        entry = self._entry(provider, id)
        url = self._openai_url if redirected else self.base_url(provider)
        route = self._route(provider, entry.api or config.api, url)
        key = key or self.keys.find(provider, stored=not redirected)
        if not key and provider in KEY_VARIABLES and not (provider == "openai" and url):
            remedy = f"Set {KEY_VARIABLES[provider]}, or run qi auth login {provider}."
            raise ConfigError(f"{name} needs a key. {remedy}")

        compat = {**config.compat, **entry.compat}
        headers = self.keys.headers(provider, {} if redirected else config.headers | entry.headers)
        dialect = compat.get("thinkingFormat")
        shared: dict[str, Any] = {
            "provider": provider + RELAYED if redirected else provider,
            "context_window": entry.context_window,
            "price": _price(entry),
            "reasoning": True
            if dialect == "deepseek" and entry.reasoning is None
            else entry.reasoning,
            "vision": None if entry.input is None else "image" in entry.input,
            "dialect": dialect if dialect in ("openai", "deepseek") else None,
        }
        if route == "openai" and url and not _needs_responses(url, id):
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
        if api is not None and api not in ROUTES:
            raise ConfigError(
                f"{provider} has the api {api!r} in models.json. Use {', '.join(ROUTES)}."
            )
        native = {"google": "gemini"}.get(provider, provider)
        if url:
            return ROUTES[api] if api else native if native in ROUTES.values() else "openai"
        if native in litellm_providers():
            return native
        if api and ROUTES[api] != "openai":
            return ROUTES[api]
        raise ConfigError(
            f"The provider {provider!r} is not known. Check the spelling, or give it a baseUrl "
            f"in {self._config.user_folder / 'models.json'}."
        )


def _needs_responses(url: str, id: str) -> bool:
    """OpenAI lets its newer models think beside tools only in an API that litellm speaks."""
    is_official = url.strip().rstrip("/") == _NATIVE_URLS["openai"]
    return is_official and bool(model_facts("openai", id).get("supports_reasoning"))


def _price(entry: ModelConfig) -> Price | None:
    cost = entry.cost
    if cost is None or cost.input is None or cost.output is None:
        return None
    # These files write 0 for a kind of token that has no price of its own.
    cached = {"cache_read": cost.cache_read or None, "cache_write": cost.cache_write or None}
    return Price(input=cost.input, output=cost.output, **cached)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
