"""The addresses of Anthropic's, OpenAI's and Google's APIs, and their environment variables."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

import attrs

from qi_core.errors import ConfigError
from qi_core.models._failures import check_key
from qi_core.models._http import ApiKey


@attrs.frozen(kw_only=True)
class Service:
    """A provider's official API, and the environment variables that configure access to it."""

    name: str
    url: str
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    token_variable: str = ""
    """The variable for a bearer token, which some relays take in place of a key."""

    def is_official(self, url: str) -> bool:
        """Return whether a URL is on the provider's own host."""
        return f"{url.strip()}/".startswith(f"https://{urlsplit(self.url).netloc}/")

    def api_root(self, url: str) -> str:
        """Return a base URL in the form to which a transport adds its paths."""
        base, question_mark, query = url.strip().partition("?")
        base = base.rstrip("/")
        if self.name == "anthropic":  # Its base URL is written both with and without /v1.
            base = base.removesuffix("/messages").removesuffix("/v1") + "/v1"
        elif self.url.startswith(f"{base}/") and self.is_official(base):
            base = self.url
        return base + question_mark + query

    def url_in(self, environ: Mapping[str, str]) -> str | None:
        """Return the base URL from the first of `url_variables` that is set."""
        for variable in self.url_variables:
            if url := environ.get(variable, "").strip().rstrip("/"):
                # Google's own SDK adds the API version to this variable's value.
                lacks_version = variable == "GOOGLE_GEMINI_BASE_URL" and "/v1" not in url
                return f"{url}/v1beta" if lacks_version else url
        return None

    def key_in(self, environ: Mapping[str, str]) -> str | None:
        """Return the key from the first of `key_variables` that is set."""
        for variable in self.key_variables:
            if key := check_key(environ.get(variable), variable):
                return key
        return None

    def headers_in(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the authorization header for the bearer token, if `token_variable` is set."""
        token = check_key(environ.get(self.token_variable), self.token_variable)
        return {"authorization": f"Bearer {token}"} if token else {}

    def access_in(
        self, environ: Mapping[str, str], *, has_key: bool, headers: dict[str, str]
    ) -> tuple[str, str | None, dict[str, str]]:
        """Return the base URL, the key and the headers that these variables lead to.

        A caller that has a key gets no other. The bearer token is used only if there is no key.
        """
        url = self.url_in(environ) or self.url
        if has_key:
            return url, None, headers
        key = self.key_in(environ)
        return url, key, headers if key else self.headers_in(environ) | headers

    def from_environment(
        self, model: str, key: ApiKey, headers: dict[str, str]
    ) -> tuple[str, ApiKey, dict[str, str]]:
        """Return the base URL, the key and the headers for a model that was given no base URL."""
        url, found_key, headers = self.access_in(os.environ, has_key=bool(key), headers=headers)
        key = key or found_key
        if not (key or headers) and self.is_official(url):
            raise ConfigError(
                f"{self.name}/{model} needs a key. Set {self.key_variables[0]}, or pass api_key= "
                "to the model."
            )
        return url, key, headers


# The variables that end in API_BASE are litellm's, and have the priority that litellm gives them.
ANTHROPIC = Service(
    name="anthropic",
    url="https://api.anthropic.com/v1",
    url_variables=("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    key_variables=("ANTHROPIC_API_KEY",),
    token_variable="ANTHROPIC_AUTH_TOKEN",
)
OPENAI = Service(
    name="openai",
    url="https://api.openai.com/v1",
    url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    key_variables=("OPENAI_API_KEY",),
)
GEMINI = Service(
    name="gemini",
    url="https://generativelanguage.googleapis.com/v1beta",
    url_variables=("GEMINI_API_BASE", "GOOGLE_GEMINI_BASE_URL"),
    key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
)
SERVICES = {"anthropic": ANTHROPIC, "openai": OPENAI, "gemini": GEMINI, "google": GEMINI}
