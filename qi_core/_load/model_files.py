"""Reading models.json and auth.json, which have the formats of qi-coding-agent."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import pydantic
from pydantic import PositiveInt

from qi_core.config import Config, Layer, Scope, Section
from qi_core.config._config import trust_state_of
from qi_core.config._files import read_json
from qi_core.config._layers import file_layer, validate_layers
from qi_core.errors import ConfigError

_Rate = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class _RequestConfig(Section):
    """The keys that a provider may set for all its models, and a model for itself."""

    api: str | None = None
    headers: dict[str, str] = pydantic.Field(default_factory=dict, repr=False)
    compat: dict[str, object] = pydantic.Field(default_factory=dict)


class _Cost(Section):
    """Dollars for a million tokens of each kind."""

    input: _Rate | None = None
    output: _Rate | None = None
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None


class ModelConfig(_RequestConfig):
    """One model in models.json."""

    id: str
    reasoning: bool | None = None
    input: list[str] | None = None
    context_window: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    cost: _Cost | None = None


class ProviderConfig(_RequestConfig):
    """One provider in models.json."""

    base_url: str | None = None
    api_key: str | None = pydantic.Field(default=None, repr=False)
    models: list[ModelConfig] = pydantic.Field(default_factory=list)


class _Credential(Section):
    """One provider's entry in auth.json."""

    key: str | None = pydantic.Field(default=None, repr=False)


def model_layers(config: Config) -> list[Layer]:
    """Return a layer for each models.json, lowest first: user, project and QI_AGENT_CONFIG."""
    files: list[tuple[Scope, Path]] = [("user", config.user_folder / "models.json")]
    if config.project_folder and os.path.lexists(file := config.project_folder / "models.json"):
        if config.trusted:
            files.append(("project", file))
        else:
            trust_state_of(config).ignore(str(file))
    if path := config.environ.get("QI_AGENT_CONFIG"):
        file = config.cwd / os.path.expanduser(path)
        if not os.path.exists(file):
            raise ConfigError(f"QI_AGENT_CONFIG names {file}, which does not exist. Unset it.")
        files.append(("variable", file))
    return [file_layer(scope, file, read_json(file)) for scope, file in files]


def read_providers(config: Config) -> dict[str, ProviderConfig]:
    return validate_layers(dict[str, ProviderConfig], ("providers",), model_layers(config))


def command_folders(config: Config) -> dict[tuple[str, str], Path]:
    """Map each provider and `!command` in a models.json to the folder of that file."""
    folders = {}
    for layer in model_layers(config):
        for name, provider in layer.data.get("providers", {}).items():
            for command in _commands_in(provider):
                folders[name, command] = layer.folder
    return folders


def _commands_in(value: object) -> Iterator[str]:
    """Yield each string that starts with `!`, at any depth of a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _commands_in(item)
    elif isinstance(value, str) and value.startswith("!"):
        yield value


def read_stored_keys(user_folder: Path) -> dict[str, str]:
    """Return the keys in auth.json, by provider."""
    file = user_folder / "auth.json"
    credentials = file_layer("user", file, read_json(file)).read(dict[str, _Credential])
    return {name: credential.key for name, credential in credentials.items() if credential.key}
