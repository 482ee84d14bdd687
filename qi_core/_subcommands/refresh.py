"""`qi init --refresh`: add the models that a server lists to models.json."""

from collections.abc import Mapping
from pathlib import Path

from qi_core._load.builder import RuntimeBuilder
from qi_core._load.model_files import model_files
from qi_core._load.options import without_none
from qi_core._load.providers import Providers
from qi_core._load.trust import trust_notices
from qi_core._subcommands.endpoint import list_models
from qi_core._util.json import Json
from qi_core.commands import Outcome
from qi_core.config import Config
from qi_core.config._files import edit_json, within
from qi_core.config._layers import lookup
from qi_core.errors import ConfigError, ModelError


def add_models(provider: Json, windows: Mapping[str, int | None]) -> list[str]:
    """Return the ids that were new. A model that is there stays as the user has it."""
    models = provider["models"] = provider.get("models") or []
    if not (isinstance(models, list) and all(isinstance(it, dict) for it in models)):
        raise ConfigError("In models.json, models should be a list of objects. Fix it.")
    there = {it.get("id") for it in models}
    new = [id for id in windows if id not in there]
    models += [without_none(id=id, contextWindow=windows[id]) for id in new]
    return new


def refresh(start: RuntimeBuilder, only: str | None) -> Outcome:
    """Ask one provider's server, or with None each that is in models.json."""
    providers = Providers(start.config, start.settings)
    lines, notices, data = [], trust_notices(start.config), dict[str, list[str]]()
    names = [only] if only else [*providers.configs]
    for name in names:
        try:
            if not (endpoint := providers.endpoint(name)):
                raise ConfigError("It has no server to ask. Give it a baseUrl in models.json.")
            listed = list_models(name, endpoint)
        except (ConfigError, ModelError) as error:
            notices.append(f"{name} was not refreshed. {error}")
            continue
        with edit_json(_file_of(start.config, name)) as file:
            entry = within(file, "providers", name)
            data[name] = add_models(entry, listed)
        lines.append(f"{name}: {len(data[name]):,} new of {len(listed):,} listed.")
        if gone := [str(it.get("id")) for it in entry["models"] if it.get("id") not in listed]:
            lines.append(f"{name} does not list these, which are kept: {', '.join(gone)}.")
    text = "\n".join(lines) if names else "models.json has no provider. Run qi init."
    return Outcome(text=text, notices=notices, failed=len(data) < len(names), data=data)


def _file_of(config: Config, provider: str) -> Path:
    """Return the file whose list of models holds, since a list elsewhere would hide it."""
    layers = model_files(config)
    for at in (("providers", provider, "models"), ("providers", provider)):
        if having := [it for it in layers if lookup(it.data, at) is not None]:
            return Path(having[-1].source)
    return Path(layers[0].source)
