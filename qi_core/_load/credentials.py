"""Finding the API key of each provider, and keeping keys away from the agent's commands.

The order is that of qi-coding-agent: a key from the host, auth.json, the provider's environment
variable, and then the `apiKey` in models.json.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from qi_core._load.model_files import ProviderConfig, command_folders, read_stored_keys
from qi_core._util.secrets import is_placeholder, secrets_in
from qi_core.config import Config
from qi_core.config._config import sources_of
from qi_core.errors import ConfigError
from qi_core.models._catalog import COMPATIBLE_SUFFIX, KEY_VARIABLES
from qi_core.models._failures import check_key
from qi_core.models._services import SERVICES

_COMMAND_TIMEOUT = 30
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


def _holds_model_key(variable: str, providers_in_use: Collection[str]) -> bool:
    """Return whether a variable is one that holds the key of a model provider.

    A key such as Heroku's or AWS's has other uses, so it counts only if that provider is in use.
    """
    if variable in _AWS_KEY_VARIABLES:
        return any(provider.startswith(("bedrock", "sagemaker")) for provider in providers_in_use)
    if variable in _MODEL_KEY_VARIABLES:
        return True
    return any(variable == f"{provider.upper()}_API_KEY" for provider in providers_in_use)


class Credentials:
    """The API keys and headers of one runtime's providers. `Config.mask` learns each secret.

    In models.json, an `apiKey` or a header is either text in which `$NAME` and `${NAME}` stand for
    variables, or a `!command` that prints the value. A leading `$$` or `$!` stands for `$` or `!`,
    and the rest is then taken literally.
    """

    def __init__(self, config: Config, providers: Mapping[str, ProviderConfig]) -> None:
        self.stored = read_stored_keys(config.user_folder)
        """The keys in auth.json, by provider."""
        self._providers = providers
        self._command_folders = command_folders(config)
        self._environ = config.environ
        self._masker = config.masker
        self._known_keys: set[str] = set()
        self._overrides: dict[str, tuple[str, str]] = {}
        """The source and the value of each key that the host gave, by provider."""

        self._learn(*self.stored.values())
        host_variables = sources_of(config).host_variables
        for name, variable in KEY_VARIABLES.items():
            if variable in host_variables:
                self._overrides[name] = ("the calling program", host_variables[variable])
                self._learn(host_variables[variable])
        for provider in providers.values():
            self._learn_provider_secrets(provider)

    def override(self, model: object, key: str) -> None:
        """Make a key from the host win for the provider of this model, and for no other."""
        if not isinstance(model, str):
            raise ConfigError("An API key was given, but no model's name to use it for. Give one.")
        provider = model.partition("/")[0].removesuffix(COMPATIBLE_SUFFIX)
        self._overrides[provider] = ("--api-key", key)
        self._learn(key)

    def find_key(self, provider: str, *, use_files: bool = True) -> str | None:
        """Return a provider's key. With `use_files=False`, skip auth.json and models.json."""
        variable = KEY_VARIABLES.get(provider, "")
        candidates = [
            self._overrides.get(provider, ("", None)),
            ("auth.json", self.stored.get(provider) if use_files else None),
            (variable, self._environ.get(variable)),
        ]
        for source, key in candidates:
            if key:
                return check_key(key, source)
        config = self._providers.get(provider)
        if not (use_files and config and config.api_key):
            return None
        folder = self._command_folders.get((provider, config.api_key))
        return self.resolve(config.api_key, folder, f"the apiKey of {provider} in models.json")

    def key_sources(self, provider: str) -> list[str]:
        """Name the places that have a key for a provider, the winner first. Runs no command."""
        variable = KEY_VARIABLES.get(provider, "")
        config = self._providers.get(provider)
        keys = {
            "auth.json": self.stored.get(provider),
            variable: self._environ.get(variable),
            "models.json": config.api_key if config else None,
        }
        return [source for source, key in keys.items() if key]

    def resolve(self, value: str, folder: Path | None, source: str) -> str | None:
        """Return the key that a value such as `$NAME` stands for.

        A `!command` runs in `folder`. An error calls the value `source`.
        """
        key = self._evaluate(value, folder, source)
        self._learn(key)
        return check_key(key, source)

    def resolve_headers(self, provider: str, headers: Mapping[str, str]) -> dict[str, str]:
        """Return a provider's headers, with their variables and commands evaluated."""
        source = f"a header of {provider} in models.json"
        resolved = {
            name: self._evaluate(value, self._command_folders.get((provider, value)), source)
            for name, value in headers.items()
        }
        self._learn(*secrets_in(resolved))
        return resolved

    def environment_for_commands(
        self, pass_env: Collection[str], models: Iterable[object]
    ) -> dict[str, str]:
        """Return this process's environment without the variables that hold a model's key.

        Args:
            pass_env: The variables to keep, whatever they hold.
            models: The models that the settings name. Their providers' variables are removed too,
                beside those of the well-known and the configured providers.
        """
        providers_in_use = {model.partition("/")[0] for model in models if isinstance(model, str)}
        providers_in_use.update(self._providers, self.stored)
        withheld = {name for name in os.environ if _holds_model_key(name, providers_in_use)}
        # The same key may also be in a variable of any other name.
        keys = self._known_keys | {os.environ[name].strip() for name in withheld}
        keys = {key for key in keys if not is_placeholder(key)}
        withheld |= {name for name, value in os.environ.items() if value.strip() in keys}
        withheld.difference_update(pass_env)
        return {name: value for name, value in os.environ.items() if name not in withheld}

    def _learn(self, *keys: str) -> None:
        self._known_keys.update(key.strip() for key in keys)
        self._masker.learn([{"apiKey": key} for key in keys])

    def _learn_provider_secrets(self, provider: ProviderConfig) -> None:
        """Learn the secrets of a provider in models.json that need no command to be run."""
        self._masker.learn(provider.base_url)  # which may hold a password
        values = [provider.api_key or ""]
        for section in (provider, *provider.models):
            values += secrets_in(section.headers)
        for value in values:
            if value.startswith("!"):
                continue
            if names := [braced or bare for braced, bare in _VARIABLE.findall(value)]:
                self._learn(*(self._environ[name] for name in names if name in self._environ))
            else:
                self._learn(value)
            if value.startswith(("$$", "$!")):
                self._learn(value[1:])

    def _evaluate(self, value: str, folder: Path | None, source: str) -> str:
        if value.startswith(("$$", "$!")):
            return value[1:]
        if value.startswith("!"):
            return self._run_command(value[1:], folder, source)

        def expand(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if not self._environ.get(name):
                raise ConfigError(f"{name} is not set, and {source} needs it. Set it.")
            return self._environ[name]

        return _VARIABLE.sub(expand, value)

    def _run_command(self, command: str, folder: Path | None, source: str) -> str:
        """Return a command's output. No error quotes the command or output, which may be secret."""
        try:
            process = subprocess.run(
                shlex.split(command) or [""],
                cwd=folder,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_TIMEOUT,
                check=False,
            )
        except subprocess.TimeoutExpired:
            problem = f"took over {_COMMAND_TIMEOUT} s"
        except (OSError, ValueError):
            problem = "could not be started"
        else:
            if process.returncode:
                problem = f"exited with {process.returncode}"
            elif not process.stdout.strip():
                problem = "printed nothing"
            else:
                return process.stdout.decode(errors="replace").strip()
        raise ConfigError(
            f"The command in {source} {problem}. Try it yourself. It is run without a shell, so "
            "~ and | do not work."
        )
