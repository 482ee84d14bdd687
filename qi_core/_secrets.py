"""Knowing which text is a key, and taking it out of other text."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from urllib.parse import unquote

REDACTED = "[redacted]"

_CREDENTIAL = re.compile(
    r"(?i:(^|[-_])(api_?key|key|token|secret|passw(or)?d|pat|authorization))$"
    r"|[a-z](Key|Token|Secret|Password)$"
)
_PASSWORDS = {":{}@": r"://[^:/@]*:([^@/]+)@", "password={}": r"[?&]password=([^&]+)"}
_SHORTEST_SECRET = 8
"""Shorter values, such as `none`, are placeholders, and hiding them would garble messages."""


def names_secret(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def secrets_in(values: Mapping[str, object]) -> list[str]:
    """Return the credentials among variables, options or headers, going by their names."""
    named = (value for name, value in values.items() if names_secret(name))
    # The last word, since a header may start with a scheme such as "Bearer".
    return [value.split()[-1] for value in named if isinstance(value, str) and value.strip()]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Take keys out of text."""
    for secret in sorted(secrets, key=len, reverse=True):  # one may hold another
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, REDACTED)
    return text


class Secrets:
    """The keys that have been met so far. One thread may learn while another masks."""

    def __init__(self) -> None:
        self._known = frozenset[str]()
        self._in_urls: Mapping[str, str] = {}

    def learn(self, *values: str) -> None:
        # A short word such as "lm-studio" stands in for a key, and a path only says where one is.
        keys = (it for it in values if len(it) >= 20 or re.search(r"\d", it))
        self._known = self._known.union(it for it in keys if not it.startswith(("/", "~", "$")))

    def learn_from_url(self, url: str) -> None:
        """A plain word, such as "postgres", is hidden only where it stands as in that URL."""
        for place, pattern in _PASSWORDS.items():
            for password in re.findall(pattern, url):
                self.learn(password, unquote(password))
                self._in_urls = {**self._in_urls, place.format(password): place.format(REDACTED)}
        self.learn(*secrets_in(dict(re.findall(r"[?&]([\w-]+)=([^&\s]+)", url))))

    def learn_from_json(self, value: object) -> None:
        """Find keys by their names, in URLs, and among a command's arguments."""
        if isinstance(value, Mapping):
            self.learn(*secrets_in(value))
            value = [*value.values()]
        if isinstance(value, list):
            words = [it for it in value if isinstance(it, str)]
            options = [*pairwise(words), *(it.split("=", 1) for it in words if "=" in it)]
            self.learn(*secrets_in({k: v for k, v in options if k[:1] == "-" or k.isupper()}))
            self.learn(*secrets_in(dict(it.split(":", 1) for it in words if ":" in it)))  # headers
            for item in value:
                self.learn_from_json(item)
        elif isinstance(value, str) and "://" in value:
            self.learn_from_url(value)

    def mask(self, text: str) -> str:
        for shown, hidden in self._in_urls.items():
            text = text.replace(shown, hidden)
        return redact(text, self._known)
