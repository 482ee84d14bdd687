"""Finding a provider's key in qi's order, and keeping every known key out of tool results."""

import re
import shlex
import subprocess
from collections.abc import Mapping

import attrs

from qi_core._hooks import hookimpl
from qi_core._messages import ToolResult
from qi_core._settings import UserFiles
from qi_core.errors import ConfigError
from qi_core.models._catalog import KEY_VARIABLES
from qi_core.models._failures import check_key, redact

_COMMAND_SECONDS = 30
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)")


class Keys:
    """The keys of one runtime. It is also the plugin that hides them."""

    def __init__(self, files: UserFiles, environ: Mapping[str, str]) -> None:
        self._files = files
        self._environ = environ
        self._given: dict[str, str] = {}
        self._known = [*files.keys.values()]
        names = [*KEY_VARIABLES.values()]
        for config in files.providers.values():
            if (value := config.api_key) and not value.startswith("!"):
                found = [braced or bare for braced, bare in _VARIABLE.findall(value)]
                names += found
                self._known += [] if found else [value]
        self._known += [environ[name] for name in names if name in environ]

    def give(self, model: object, key: str) -> None:
        """Let a key from the caller win for the provider of one model, and no other."""
        if not isinstance(model, str):
            raise ConfigError("An API key was given, but no model's name to use it for. Give one.")
        self._given[model.partition("/")[0]] = key
        self._known.append(key)

    def find(self, provider: str, *, stored: bool) -> str | None:
        """Return the first key there is. `stored=False` passes over those in the user's files."""
        variable = KEY_VARIABLES.get(provider, "")
        for source, key in (
            ("--api-key", self._given.get(provider)),
            ("auth.json", stored and self._files.keys.get(provider)),
            (variable, self._environ.get(variable)),
        ):
            if key:
                return check_key(key, source)
        config = self._files.providers.get(provider)
        if not (stored and config and config.api_key):
            return None
        source = f"the apiKey of {provider} in models.json"
        key = self._evaluate(config.api_key, source)
        self._known.append(key)
        return check_key(key, source)

    def _evaluate(self, value: str, source: str) -> str:
        if value.startswith(("$$", "$!")):
            return value[1:]
        if value.startswith("!"):
            return self._output_of(value[1:], source)

        def expand(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if not self._environ.get(name):
                raise ConfigError(f"{name} is not set, and {source} needs it. Set it.")
            return self._environ[name]

        return _VARIABLE.sub(expand, value)

    def _output_of(self, command: str, source: str) -> str:
        # The command and what it prints may hold the key, so the error shows neither.
        try:
            done = subprocess.run(
                shlex.split(command) or [""],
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
        raise ConfigError(f"The command in {source} {problem}. Try it in a terminal.")

    @hookimpl(trylast=True)
    def qi_tool_result(self, result: ToolResult) -> ToolResult:
        """Commands get the user's environment, so `env` would put the keys in the session."""
        return attrs.evolve(result, text=redact(result.text, self._known))
