"""Finding a provider's key in qi's order."""

import os
import re
import shlex
import subprocess
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from qi_core._load.model_files import ProviderConfig, command_folders, read_keys
from qi_core._util.secrets import is_placeholder, secrets_in
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.models._catalog import COMPATIBLE_SUFFIX, KEY_VARIABLES
from qi_core.models._failures import check_key
from qi_core.models._services import SERVICES

_COMMAND_SECONDS = 30
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)")

_MODEL_KEY_VARIABLES = {
    *KEY_VARIABLES.values(),
    *(name for service in SERVICES.values() for name in service.key_variables),
    *(service.token_variable for service in SERVICES.values()),
    "SUMMARY_API_KEY",
    "CODEX_API_KEY",
    "QI_EVALS_JUDGE_API_KEY",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AZURE_API_KEY",
    "AZURE_OPENAI_API_KEY",
    "AZURE_AD_TOKEN",
}
_AWS_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def _holds_model_key(variable: str, in_use: Collection[str]) -> bool:
    """A key such as Heroku's or AWS's has other uses, so it counts only for a provider in use."""
    if variable in _AWS_KEY_VARIABLES:
        return any(provider.startswith(("bedrock", "sagemaker")) for provider in in_use)
    usual = (f"{provider.upper()}_API_KEY" for provider in in_use)
    return variable in _MODEL_KEY_VARIABLES or variable in usual


class Keys:
    """The keys of one runtime. `Config.mask` gets to know each."""

    def __init__(self, config: Config, providers: Mapping[str, ProviderConfig]) -> None:
        self.stored = read_keys(config.user_folder)
        self._providers = providers
        self._folders = command_folders(config)
        self._environ = environ = config.environ
        given = config._given_variables
        self._given = {
            name: ("the calling program", given[it])
            for name, it in KEY_VARIABLES.items()
            if it in given
        }
        self._masker = config.masker
        self._known: set[str] = set()
        self._learn(*self.stored.values(), *(key for _, key in self._given.values()))
        for provider in providers.values():
            config.masker.learn(provider.base_url)
            values = [provider.api_key or ""]
            for endpoint in (provider, *provider.models):
                values += secrets_in(endpoint.headers)
            for value in (it for it in values if not it.startswith("!")):
                names = [braced or bare for braced, bare in _VARIABLE.findall(value)]
                named = [environ[name] for name in names if name in environ]
                self._learn(*named if names else [value])
                if value.startswith(("$$", "$!")):
                    self._learn(value[1:])

    def environment_for_commands(
        self, passed_on: Collection[str], models: Iterable[object]
    ) -> dict[str, str]:
        """Return this process's variables without the models' keys, but for those named.

        `models` are those that the settings name, whose providers count beside the common ones.
        """
        named = (model.partition("/")[0] for model in models if isinstance(model, str))
        in_use = {*named, *self._providers, *self.stored}
        withheld = {name for name in os.environ if _holds_model_key(name, in_use)}
        keys = self._known | {os.environ[name].strip() for name in withheld}
        keys = {key for key in keys if not is_placeholder(key)}
        withheld |= {name for name, value in os.environ.items() if value.strip() in keys}
        withheld.difference_update(passed_on)
        return {name: value for name, value in os.environ.items() if name not in withheld}

    def _learn(self, *keys: str) -> None:
        self._known.update(map(str.strip, keys))
        self._masker.learn([{"apiKey": key} for key in keys])

    def override(self, model: object, key: str) -> None:
        """Let a key from the caller win for the provider of one model, and no other."""
        if not isinstance(model, str):
            raise ConfigError("An API key was given, but no model's name to use it for. Give one.")
        self._given[model.partition("/")[0].removesuffix(COMPATIBLE_SUFFIX)] = "--api-key", key
        self._learn(key)

    def find(self, provider: str, *, stored: bool = True) -> str | None:
        """Return the first key there is. `stored=False` passes over those in the user's files."""
        variable = KEY_VARIABLES.get(provider, "")
        for source, key in (
            self._given.get(provider, ("", None)),
            ("auth.json", stored and self.stored.get(provider)),
            (variable, self._environ.get(variable)),
        ):
            if key:
                return check_key(key, source)
        config = self._providers.get(provider)
        if not (stored and config and config.api_key):
            return None
        source = f"the apiKey of {provider} in models.json"
        return self.resolve(config.api_key, self._folders.get((provider, config.api_key)), source)

    def resolve(self, value: str, folder: Path | None, source: str) -> str | None:
        """Return the key that a value such as `$NAME` stands for. A `!command` runs in `folder`."""
        self._learn(key := self._evaluate(value, folder, source))
        return check_key(key, source)

    def sources(self, provider: str) -> list[str]:
        """Name the places that have a key, in that order. This runs no command."""
        variable, config = KEY_VARIABLES.get(provider, ""), self._providers.get(provider)
        places = {
            "auth.json": self.stored.get(provider),
            variable: self._environ.get(variable),
            "models.json": config and config.api_key,
        }
        return [place for place, key in places.items() if key]

    def headers(self, provider: str, given: Mapping[str, str]) -> dict[str, str]:
        """A header's value has the same forms as `apiKey`."""
        source = f"a header of {provider} in models.json"
        headers = {
            name: self._evaluate(text, self._folders.get((provider, text)), source)
            for name, text in given.items()
        }
        self._learn(*secrets_in(headers))
        return headers

    def _evaluate(self, value: str, folder: Path | None, source: str) -> str:
        if value.startswith(("$$", "$!")):
            return value[1:]
        if value.startswith("!"):
            return self._output_of(value[1:], folder, source)

        def expand(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if not self._environ.get(name):
                raise ConfigError(f"{name} is not set, and {source} needs it. Set it.")
            return self._environ[name]

        return _VARIABLE.sub(expand, value)

    def _output_of(self, command: str, folder: Path | None, source: str) -> str:
        # The command and what it prints may hold the key, so the error shows neither.
        try:
            done = subprocess.run(
                shlex.split(command) or [""],
                cwd=folder,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            problem = f"took over {_COMMAND_SECONDS} s"
        except (OSError, ValueError):
            problem = "could not be started"
        else:
            if done.returncode == 0 and done.stdout.strip():
                return done.stdout.decode(errors="replace").strip()
            problem = f"exited with {done.returncode}" if done.returncode else "printed nothing"
        raise ConfigError(
            f"The command in {source} {problem}. Try it; it gets no shell, so no ~ or |."
        )
