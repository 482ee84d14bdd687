"""An entry of `mcpServers`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import Field, PositiveInt

from qi_core.config import Layer, Section
from qi_core.errors import ConfigError
from qi_core.extensions._shared.programs import PROJECT_VARIABLE

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_BARE = re.compile(r"(?<!\S)\$([A-Z_][A-Z\d_]*)$")
"""A header may also end in `$NAME`, as one in models.json does."""


class Declaration(Section):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    command: str = ""
    args: list[str] = Field(default_factory=list, repr=False)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    cwd: str = ""
    url: str = Field(default="", repr=False)
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    timeout_ms: PositiveInt = 120_000
    disabled: bool = False
    enabled: bool = True

    @property
    def is_off(self) -> bool:
        return self.disabled or not self.enabled

    @property
    def transport(self) -> str:
        usual = "http" if self.url and not self.command else "stdio"
        return (self.type or usual).removeprefix("streamable-")

    @pydantic.model_validator(mode="after")
    def _has_target(self) -> Self:
        if not (self.is_off or (self.command if self.transport == "stdio" else self.url)):
            raise ValueError("give a command, or for http and sse a url")
        return self


def declared(
    layer: Layer, name: str, folder: Path, environ: Mapping[str, str]
) -> tuple[Declaration, list[str]]:
    """Return a server with its variables filled in, and the values that no message may show."""
    given = layer.read(Declaration, "mcpServers", name)
    private: list[str] = []

    def value(found: re.Match[str]) -> str:
        if not (text := environ.get(found[1]) or found[2]) and text is None:
            raise ConfigError(f"{found[1]} is not set, and {layer.source} needs it. Set it.")
        if found[1] != PROJECT_VARIABLE:
            private.append(text)
        return text

    def filled(text: str) -> str:
        return _VARIABLE.sub(value, text)

    if given.is_off:
        return given, []
    cwd = layer.folder / os.path.expanduser(filled(given.cwd)) if given.cwd else folder
    command = os.path.expanduser(filled(given.command))
    if os.sep in command:  # the user's ./server is not whatever the project has of that name
        command = str((cwd if given.cwd or layer.scope == "project" else layer.folder) / command)
    changes = {"command": command, "cwd": str(cwd)}
    project = {PROJECT_VARIABLE: environ[PROJECT_VARIABLE]} if PROJECT_VARIABLE in environ else {}
    private.clear()  # Those two are paths, which a message needs.
    server = given.model_copy(
        update={
            **changes,
            "args": [*map(filled, given.args)],
            "env": {**project, **{key: filled(text) for key, text in given.env.items()}},
            "url": filled(given.url),
            "headers": {key: filled(_BARE.sub(r"${\1}", it)) for key, it in given.headers.items()},
        }
    )
    if server.transport != "stdio":
        if not re.match(r"https?://[^/\s\[\]]|https?://\[[\da-f:]+\]", server.url, re.I):
            raise ConfigError(f"Its url in {layer.source} should start with http:// or https://.")
        private += [server.url, urlsplit(server.url).query]
    values = (*(server.env[key] for key in given.env), *server.headers.values())
    words = (it.split()[-1] for it in values if it.strip())
    return server, [*private, *words]
