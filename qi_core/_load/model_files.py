"""models.json and auth.json, in qi's formats."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import pydantic
from pydantic import PositiveInt

from qi_core.config import Config, Layer, Section
from qi_core.config._files import read_json
from qi_core.config._layers import Scope, validated
from qi_core.errors import ConfigError

_Rate = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class _Endpoint(Section):
    """What a provider sets for its models, and a model for itself."""

    api: str | None = None
    headers: dict[str, str] = pydantic.Field(default_factory=dict, repr=False)
    compat: dict[str, object] = pydantic.Field(default_factory=dict)


class _Cost(Section):
    input: _Rate | None = None
    output: _Rate | None = None
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None


class ModelConfig(_Endpoint):
    id: str
    reasoning: bool | None = None
    input: list[str] | None = None
    context_window: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    cost: _Cost | None = None


class ProviderConfig(_Endpoint):
    base_url: str | None = None
    api_key: str | None = pydantic.Field(default=None, repr=False)
    models: list[ModelConfig] = pydantic.Field(default_factory=list)


class _Credential(Section):
    key: str | None = pydantic.Field(default=None, repr=False)


def model_files(config: Config) -> list[Layer]:
    """Return the layers of models.json, the lowest first."""
    files: list[tuple[Scope, Path]] = [("user", config.user_folder / "models.json")]
    if config.project_folder and os.path.lexists(own := config.project_folder / "models.json"):
        if config.trusted:
            files.append(("project", own))
        else:
            config._ignored[str(own)] = None
    if named := config.environ.get("QI_AGENT_CONFIG"):
        if not os.path.exists(file := config.cwd / os.path.expanduser(named)):
            raise ConfigError(f"QI_AGENT_CONFIG names {file}, which does not exist. Unset it.")
        files.append(("variable", file))
    return [_layer(scope, file) for scope, file in files]


def read_providers(config: Config) -> dict[str, ProviderConfig]:
    return validated(dict[str, ProviderConfig], ("providers",), model_files(config))


def command_folders(config: Config) -> dict[tuple[str, str], Path]:
    """Return the folder of the file that has each `!command`, by its provider and its text."""
    return {
        (name, text): layer.folder
        for layer in model_files(config)
        for name, provider in layer.data.get("providers", {}).items()
        for text in _commands(provider)
    }


def _commands(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _commands(item)
    elif isinstance(value, str) and value.startswith("!"):
        yield value


def read_keys(user_folder: Path) -> dict[str, str]:
    credentials = _layer("user", user_folder / "auth.json").read(dict[str, _Credential])
    return {name: found.key for name, found in credentials.items() if found.key}


def _layer(scope: Scope, file: Path) -> Layer:
    return Layer(scope=scope, source=str(file), folder=file.parent, data=read_json(file))
