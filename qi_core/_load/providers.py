"""From a model's name, and what the user has configured, to a model on one of the transports."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from qi_core._load.credentials import Keys
from qi_core._load.model_files import ModelConfig, ProviderConfig, read_providers
from qi_core._load.presets import PRESETS
from qi_core._load.settings import Settings
from qi_core._load.trust import trust_notices
from qi_core._messages import Price
from qi_core._protocols import Model
from qi_core._util.json import as_text
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.extensions._model_list import Listing
from qi_core.models import ChatCompletions, LiteLLM
from qi_core.models._catalog import (
    COMPATIBLE_SUFFIX,
    KEY_VARIABLES,
    NAMES_IN_LITELLM,
    ModelFacts,
    ModelName,
    facts_from_row,
    model_facts,
)
from qi_core.models._failures import check_key
from qi_core.models._litellm import split_name
from qi_core.models._routing import DEFAULT_APIS, TRANSPORTS, on_compatible_server
from qi_core.models._services import ANTHROPIC, GEMINI, OPENAI, SERVICES
from qi_core.models._tables import LiteLLMTable, litellm_providers

_CHAT = "openai-completions"
_SERVICES_BY_API = {"anthropic-messages": ANTHROPIC, "google-generative-ai": GEMINI}
_FOR_SUMMARIES = "for summaries: "
"""Marks a name as that of the summary model, which may differ only in its server or its key."""


class Endpoint(NamedTuple):
    """Where a provider's requests go, and with which credentials."""

    url: str
    api: str | None
    """None for an OpenAI-compatible server whose API nobody has named."""
    key: str | None
    headers: Mapping[str, str]


class Providers:
    """The providers of models.json, over the presets, the three makers and those of litellm.

    `extra` are those that plugins provide.
    """

    def __init__(self, config: Config, settings: Settings, extra: Collection[str] = ()) -> None:
        self.configs = read_providers(config)
        self.credentials = Keys(config, self.configs)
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

    def is_redirected(self, provider: str) -> bool:
        """Return whether OPENAI_BASE_URL takes the place of this provider's address."""
        return provider.removesuffix(COMPATIBLE_SUFFIX) == "openai" and bool(self._openai_url)

    def key(self, provider: str) -> str | None:
        """Return the key for the address that a provider's turns go to."""
        service = SERVICES.get(provider := provider.removesuffix(COMPATIBLE_SUFFIX))
        stored = not self._has_foreign_address(provider)
        if service and self._relay(provider):
            # A key or token that is set beside a relay's address is that relay's.
            variables = (*service.key_variables, service.token_variable)
            stored &= not any(map(self._environ.get, variables))
        key = self.credentials.find(provider, stored=stored)
        return key or (service.key_in(self._environ) if service else None)

    def _relay(self, provider: str) -> str | None:
        """Return the address that a variable puts in the place of a maker's own."""
        service = None if self.base_url(provider) else SERVICES.get(provider)
        url = service and service.url_in(self._environ)
        return url if service and url and not service.is_official(url) else None

    def _has_foreign_address(self, provider: str) -> bool:
        """Return whether the provider's address must get no key or header from the user's files."""
        relay = self._relay(provider)
        from_env_file = relay and relay != SERVICES[provider].url_in(self._config._own_variables)
        return self.is_redirected(provider) or bool(from_env_file)

    def endpoint(
        self,
        provider: str,
        model: str = "",
        *,
        key: str | None = None,
        url: str | None = None,
        api: str | None = None,
    ) -> Endpoint | None:
        """Return where a provider's requests go, or None if that is litellm's to know.

        Turns, `qi doctor` and `qi init` all ask here, so a key goes to one address only.
        `key`, `url` and `api` replace what is configured.
        """
        provider = "openai" if self.is_redirected(provider) else provider
        config, entry = self.configs.get(provider) or ProviderConfig(), self._entry(provider, model)
        if (api := api or entry.api or config.api) and api not in TRANSPORTS:
            raise ConfigError(
                f"{provider} has the api {api!r} in models.json. Use {', '.join(TRANSPORTS)}."
            )
        key = key or self.key(provider)
        is_foreign = self._has_foreign_address(provider) and not url
        if is_foreign and self.is_redirected(provider):
            url = self._openai_url
        headers = (
            {} if is_foreign else self.credentials.headers(provider, config.headers | entry.headers)
        )
        if not (url := url or self.base_url(provider)):
            service, environ = SERVICES.get(provider), self._environ
            if not service and provider not in litellm_providers():
                service = _SERVICES_BY_API.get(api or "")
                environ = {**self._config._own_variables}
            if not service:
                return None
            url, key = service.url_in(environ) or service.url, key or service.key_in(environ)
            headers = headers if key else service.headers_in(environ) | headers
        is_unnamed = not api and self.is_redirected(provider)
        return Endpoint(url, None if is_unnamed else api or _usual_api(provider, url), key, headers)

    def _entry(self, provider: str, id: str) -> ModelConfig:
        config = self.configs.get(provider) or ProviderConfig()
        entry = next((model for model in config.models if model.id == id), ModelConfig(id=id))
        window = entry.context_window or self._settings.context.limit_tokens
        if not window and provider in PRESETS:
            window = PRESETS[provider].windows.get(id)
        return entry.model_copy(update={"context_window": window})

    def resolve_name(self, model: str | None, provider: str | None) -> str:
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
            return self.resolve_name(settings.default_model, settings.default_provider)
        if "/" in model and model.partition("/")[0] in {*configs, *self.extra}:
            return model
        listing = [name for name, it in configs.items() if any(m.id == model for m in it.models)]
        if listing and settings.default_provider not in listing:
            if len(listing) > 1:
                raise ConfigError(f"{' and '.join(listing)} have {model}. Write provider/model.")
            return f"{listing[0]}/{model}"
        if not listing and "/" in model:
            prefix = model.partition("/")[0].removesuffix(COMPATIBLE_SUFFIX)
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

    def summary_model_name(self) -> str | None:
        """Return the name of the model that writes summaries, if one is set."""
        environ = self._environ
        name = environ.get("SUMMARY_MODEL") or self._settings.compaction.model
        if environ.get("SUMMARY_BASE_URL") or environ.get("SUMMARY_API_KEY"):
            if not environ.get("SUMMARY_MODEL"):
                provider, _, id = (name := self.resolve_name(name, None)).partition("/")
                if environ.get("SUMMARY_BASE_URL") and provider in {*self.configs, *KEY_VARIABLES}:
                    name = id  # that server knows nothing of our providers
            return _FOR_SUMMARIES + (name or "")
        return name and self.resolve_name(name, None)

    def _summary_model(self, name: str) -> Model:
        url, key = self._environ.get("SUMMARY_BASE_URL"), self._environ.get("SUMMARY_API_KEY")
        if not name:
            raise ConfigError("The summary server has no model. Set SUMMARY_MODEL.")
        if url:
            key = key or self._environ.get("OPENAI_API_KEY")
            return ChatCompletions(name, base_url=url, api_key=key)
        return self.make_model(self.resolve_name(name, None), check_key(key, "SUMMARY_API_KEY"))

    def available_models(self, current: str | None) -> Listing:
        """Return the models in use and in models.json, then those of providers that have a key."""
        configs, fallback = self.configs, self._settings.context.limit_tokens
        keyed = {name for name, variable in KEY_VARIABLES.items() if self._environ.get(variable)}
        keyed = (keyed | self.credentials.stored.keys()) - (
            {"openai"} if self._openai_url else set()
        )
        listed = [f"{name}/{it.id}" for name, config in configs.items() for it in config.models]
        listed += [f"{k}/{id}" for k, it in PRESETS.items() if k in keyed for id in it.windows]
        default = self.resolve_name(None, None)
        if self._openai_url and default.startswith("openai/"):
            default = default.replace("openai", "openai" + COMPATIBLE_SUFFIX, 1)
        found = {}
        for name in filter(None, dict.fromkeys([current, default, *listed])):
            provider, _, id = name.partition("/")
            entry, facts = (
                self._entry(provider.removesuffix(COMPATIBLE_SUFFIX), id),
                model_facts(provider, id),
            )
            found[name] = entry.context_window or facts.window, _price(entry) or _base_price(facts)
        ours = {NAMES_IN_LITELLM.get(name, name): name for name in keyed} | {n: n for n in keyed}
        rows = sorted(LiteLLMTable().chat_models() if keyed else (), key=lambda row: row[:2])
        for provider, id, row in rows:
            if provider in ours:
                facts = facts_from_row(row, ModelName.of(id))
                listing = fallback or facts.window, _base_price(facts)
                found.setdefault(f"{ours[provider]}/{id}", listing)
        return found

    def make_model(self, name: str, key: str | None = None) -> Model:
        """Make the model, or raise ConfigError if its provider or its key is not known."""
        if name.startswith(_FOR_SUMMARIES):
            return self._summary_model(name.removeprefix(_FOR_SUMMARIES))
        if name and "/" not in name:  # as a user may type it after /model
            name = self.resolve_name(name, None)
        if not name:
            problem = (
                "No model is set. Run qi init; or pass --model anthropic/claude-sonnet-5-6 and set "
                "ANTHROPIC_API_KEY; or set OPENAI_BASE_URL and OPENAI_MODEL; or put "
                f"defaultProvider and defaultModel in {self._config.user_folder / 'settings.json'}."
            )
            raise ConfigError(" ".join([problem, *trust_notices(self._config)]))  # which may be why
        provider, id = split_name(name)
        if provider == "openai" + COMPATIBLE_SUFFIX:
            if not self._openai_url:
                raise ConfigError(f"{name} needs the address of its server. Set OPENAI_BASE_URL.")
            provider = "openai"
        entry, endpoint = self._entry(provider, id), self.endpoint(provider, id, key=key)
        key = endpoint.key if endpoint else key or self.key(provider)
        needs_key = provider in KEY_VARIABLES and not self.is_redirected(provider)
        if needs_key and not key and not _may_lack_key(provider, endpoint):
            remedy = f"Set {KEY_VARIABLES[provider]}, or run qi auth login {provider}."
            raise ConfigError(f"{name} needs a key. {remedy}")
        return self._on_transport(provider, entry, endpoint, key)

    def _on_transport(
        self, provider: str, entry: ModelConfig, endpoint: Endpoint | None, key: str | None
    ) -> Model:
        config = self.configs.get(provider) or ProviderConfig()
        compat = {**config.compat, **entry.compat}
        dialect: Any = compat.get("thinkingFormat")
        dialect = dialect if dialect in ("openai", "deepseek") else None
        reasoning = True if dialect == "deepseek" and entry.reasoning is None else entry.reasoning
        arguments: dict[str, Any] = {
            "provider": provider + COMPATIBLE_SUFFIX if self.is_redirected(provider) else provider,
            "context_window": entry.context_window,
            "price": _price(entry),
            "reasoning": reasoning,
            "vision": None if entry.input is None else "image" in entry.input,
        }
        if endpoint is None:
            if provider not in litellm_providers():
                raise ConfigError(
                    f"The provider {provider!r} is not known. Check the spelling, or give it a "
                    f"baseUrl in {self._config.user_folder / 'models.json'}."
                )
            headers = self.credentials.headers(provider, config.headers | entry.headers)
            options = {"api_key": key, "extra_headers": headers, "max_tokens": entry.max_tokens}
            return LiteLLM(
                f"{provider}/{entry.id}", **arguments, dialect=dialect, **_given(options)
            )
        arguments |= {"base_url": endpoint.url, "api_key": key, "headers": endpoint.headers}
        arguments["options"] = _given({"max_tokens": entry.max_tokens})
        if endpoint.api not in (None, _CHAT):
            return TRANSPORTS[endpoint.api](entry.id, **arguments)
        chat_only: dict[str, Any] = {
            "dialect": dialect,
            "max_tokens_field": as_text(compat.get("maxTokensField")) or None,
            "thinking_budget_field": as_text(compat.get("thinkingTokenBudgetField")) or None,
        }
        if endpoint.api is None or OPENAI.is_official(endpoint.url):
            return on_compatible_server(entry.id, arguments, **chat_only)
        return ChatCompletions(entry.id, **arguments, **chat_only)


def _usual_api(provider: str, url: str) -> str | None:
    if provider == "openai" and not OPENAI.is_official(url):
        return None
    return DEFAULT_APIS.get(provider, _CHAT)


def _may_lack_key(provider: str, endpoint: Endpoint | None) -> bool:
    """A compatible server may want no key, and a relay may take a token in a header."""
    if endpoint is None:
        return False
    is_compatible = provider == "openai" and not OPENAI.is_official(endpoint.url)
    return is_compatible or "authorization" in map(str.lower, endpoint.headers)


def _base_price(facts: ModelFacts) -> Price | None:
    return facts.prices[0][1] if facts.prices else None


def _price(entry: ModelConfig) -> Price | None:
    cost = entry.cost
    if cost is None or cost.input is None or cost.output is None:
        return None
    # These files write 0 for a kind of token that has no price of its own.
    cached = {"cache_read": cost.cache_read or None, "cache_write": cost.cache_write or None}
    return Price(input=cost.input, output=cost.output, **cached)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
