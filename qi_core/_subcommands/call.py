"""What each of our subcommands starts from."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qi_core._load.builder import RuntimeBuilder
from qi_core.commands import CommandLine
from qi_core.config import Config
from qi_core.config._config import folders, project_folder
from qi_core.errors import ConfigError
from qi_core.extensions._shared.parser import Parser


class SubcommandCall(CommandLine):
    def parse(self, parser: Parser) -> argparse.Namespace:
        options, others = parser.parse_known_args(self.words)
        if others:  # which are not shown, since one may be a key
            flag = others[0].partition("=")[0] if others[0].startswith("-") else ""
            if flag in ("-a", "-e"):
                parser.error(f"{flag} goes before the subcommand's name")
            parser.error(f"{flag} is not an option" if flag else "there are too many words")
        return options

    def config(self, more: Mapping[str, Any] | None = None) -> Config:
        return Config(self.cwd, trust=self.trust, settings={**self.settings, **(more or {})})

    def builder(self, more: Mapping[str, Any] | None = None) -> RuntimeBuilder:
        return RuntimeBuilder(self.config(more))

    def folder(self, *, local: bool = False) -> Path:
        """Return the agent folder or the project's `.qi`, without reading anything in it."""
        user, project, _ = folders(self.cwd)
        if folder := project_folder(project, user) if local else user:
            return folder
        raise ConfigError(f"{project} holds your own settings, so it is no project. Leave out -l.")

    def file_to_write(self, name: str, *, local: bool) -> Path:
        file = self.folder(local=local) / name
        # Or a cloned project could turn a change to its own settings into one to the user's.
        if local and not Path(os.path.realpath(file)).is_relative_to(folders(self.cwd)[2]):
            raise ConfigError(f"{file} is a link out of the project. Edit what it leads to.")
        return file
