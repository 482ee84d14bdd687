"""What each of our subcommands starts from."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qi_core._load._start import Start
from qi_core.commands import Terminal
from qi_core.config._config import folders, project_folder
from qi_core.errors import ConfigError
from qi_core.extensions._parser import Parser


class Call(NamedTuple):
    words: Sequence[str]
    terminal: Terminal
    cwd: str | os.PathLike[str]
    trust: bool | None
    settings: Mapping[str, Any]

    def parse(self, parser: Parser) -> argparse.Namespace:
        options, others = parser.parse_known_args(self.words)
        if others:  # which are not shown, since one may be a key
            flag = others[0].partition("=")[0] if others[0].startswith("-") else ""
            parser.error(f"{flag} is not an option" if flag else "there are too many words")
        return options

    def start(self, more: Mapping[str, Any] | None = None) -> Start:
        return Start(self.cwd, self.trust, {**self.settings, **(more or {})})

    def folder(self, *, local: bool = False) -> Path:
        """Return the agent folder or the project's `.qi`, without reading anything in it."""
        user, project, _ = folders(Path(os.path.realpath(self.cwd)))
        if folder := project_folder(project, user) if local else user:
            return folder
        raise ConfigError(f"{project} holds your own settings, so it is no project. Leave out -l.")
