"""Asking a provider's server which models it has, and adding those to models.json.

`qi init` and `qi doctor` also ask in order to check that an address and a key work.
"""

import asyncio
import re
from collections.abc import Mapping
from pathlib import Path

from qi_core._load.builder import RuntimeBuilder
from qi_core._load.model_files import model_layers
from qi_core._load.options import without_none
from qi_core._load.providers import Endpoint
from qi_core._util.text_and_json import Json
from qi_core.commands import Outcome
from qi_core.config import Config
from qi_core.config._files import edit_json, ensure_object
from qi_core.config._layers import lookup
from qi_core.errors import ConfigError, ModelError
from qi_core.models import ChatCompletions, _transport
from qi_core.models._routing import TRANSPORTS

_TIMEOUT = 20


def check_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url, re.I):
        raise ConfigError("The base URL should start with http:// or https://.")
    return url


def list_models(provider: str, endpoint: Endpoint) -> dict[str, int | None]:
    """Return the context window of each model on a server, or None where the server gives none.

    The call blocks, and raises ModelError if the server cannot be asked.
    """
    return asyncio.run(_list_models(provider, endpoint))


async def _list_models(provider: str, endpoint: Endpoint) -> dict[str, int | None]:
    transport = TRANSPORTS.get(endpoint.api or "", ChatCompletions)(
        "models",  # a transport needs a model's name, which this request does not use
        provider=provider,
        base_url=check_url(endpoint.url),
        api_key=endpoint.key,
        headers=endpoint.headers,
    )
    remedy = "Check the base URL, and that the server is running."
    try:
        async with transport, asyncio.timeout(_TIMEOUT):
            return await _transport.list_models(transport)
    except TimeoutError:
        raise ModelError(f"Cannot reach {transport.host} (no answer in time). {remedy}") from None
    except ModelError as error:
        if error.status == 404:
            remedy = "Check the base URL, which most often ends in /v1."
            raise ModelError(f"{transport.host} answered 404. {remedy}", status=404) from None
        if error.status is None and error.retryable:
            raise ModelError(f"Cannot reach {transport.host}. {error} {remedy}") from None
        raise


def add_models(provider: Json, windows: Mapping[str, int | None]) -> list[str]:
    """Add models to a provider's entry in models.json, and return the ids that were new.

    A model that is already there stays as the user wrote it.
    """
    models = provider["models"] = provider.get("models") or []
    if not (isinstance(models, list) and all(isinstance(model, dict) for model in models)):
        raise ConfigError("In models.json, models should be a list of objects. Fix it.")
    existing_ids = {model.get("id") for model in models}
    new_ids = [id for id in windows if id not in existing_ids]
    models += [without_none(id=id, contextWindow=windows[id]) for id in new_ids]
    return new_ids


def refresh_models(builder: RuntimeBuilder, provider: str | None) -> Outcome:
    """Run `qi init --refresh` for one provider, or with None for each provider in models.json."""
    providers = builder.configured_providers()
    names = [provider] if provider else list(providers.configs)
    notices = builder.trust_notices()
    lines = []
    added: dict[str, list[str]] = {}
    for name in names:
        try:
            endpoint = providers.endpoint(name)
            if not endpoint:
                raise ConfigError("It has no server to ask. Give it a baseUrl in models.json.")
            on_server = list_models(name, endpoint)
        except (ConfigError, ModelError) as error:
            notices.append(f"{name} was not refreshed. {error}")
            continue
        with edit_json(_file_for(builder.config, name)) as data:
            entry = ensure_object(data, "providers", name)
            added[name] = add_models(entry, on_server)
        lines.append(f"{name}: {len(added[name]):,} new of {len(on_server):,} listed.")
        ids = [model.get("id") for model in entry["models"]]
        if unlisted := [str(id) for id in ids if id not in on_server]:
            lines.append(f"{name} does not list these, which are kept: {', '.join(unlisted)}.")
    text = "\n".join(lines) if names else "models.json has no provider. Run qi init."
    return Outcome(text=text, notices=notices, failed=len(added) < len(names), data=added)


def _file_for(config: Config, provider: str) -> Path:
    """Return the models.json to which a provider's new models belong.

    That is the highest file that lists models for the provider, since one list replaces another.
    Failing that, it is the highest file that has the provider, and else the user's file.
    """
    layers = model_layers(config)
    for key in (("providers", provider, "models"), ("providers", provider)):
        for layer in reversed(layers):
            if lookup(layer.data, key) is not None:
                return Path(layer.source)
    return Path(layers[0].source)
