"""Finding a provider's key in qi's order, and knowing which text is a key."""

import re
import shlex
import subprocess
from collections.abc import Mapping
from urllib.parse import unquote

from qi_core._settings import UserFiles
from qi_core.errors import ConfigError
from qi_core.models._catalog import KEY_VARIABLES, RELAYED
from qi_core.models._failures import REDACTED, check_key, redact, secrets_in

_COMMAND_SECONDS = 30
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)")
_PASSWORDS = {":{}@": r"://[^:/@]*:([^@]+)@", "password={}": r"[?&]password=([^&]+)"}


class Keys:
    """The keys of one runtime."""

    def __init__(self, files: UserFiles, environ: Mapping[str, str]) -> None:
        self._files = files
        self._environ = environ
        self._given: dict[str, str] = {}
        self._known: set[str] = set()
        self._in_urls: dict[str, str] = {}
        self._learn(*files.keys.values(), *secrets_in(environ))
        self._learn(environ.get("PGPASSWORD", ""))
        self.learn_from_url(files.settings.session_store or "")
        for config in files.providers.values():
            for endpoint in (config, *config.models):
                self._learn(*secrets_in(endpoint.headers))
            if (value := config.api_key) and not value.startswith("!"):
                names = [braced or bare for braced, bare in _VARIABLE.findall(value)]
                self._learn(*[environ.get(name, "") for name in names] or [value])

    def _learn(self, *values: str) -> None:
        # A short word such as "lm-studio" stands in for a key, and a path only says where one is.
        keys = (it for it in values if len(it) >= 20 or re.search(r"\d", it))
        self._known = self._known.union(it for it in keys if not it.startswith(("/", "~")))

    def learn_from_url(self, url: str) -> None:
        """Count the password in a store's URL as a key.

        A plain word, such as "postgres", is hidden only where it stands as in that URL.
        """
        for place, pattern in _PASSWORDS.items():
            for password in re.findall(pattern, url):
                self._learn(password, unquote(password))
                self._in_urls[place.format(password)] = place.format(REDACTED)

    def mask(self, text: str) -> str:
        """Take every key that is known by now out of text."""
        for shown, hidden in self._in_urls.items():
            text = text.replace(shown, hidden)
        return redact(text, self._known)

    def give(self, model: object, key: str) -> None:
        """Let a key from the caller win for the provider of one model, and no other."""
        if not isinstance(model, str):
            raise ConfigError("An API key was given, but no model's name to use it for. Give one.")
        self._given[model.partition("/")[0].removesuffix(RELAYED)] = key
        self._learn(key)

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
        self._learn(key)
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
