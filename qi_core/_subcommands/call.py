"""`SubcommandCall`, the argument that each built-in subcommand receives."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qi_core._load.builder import RuntimeBuilder
from qi_core.commands import CommandLine
from qi_core.config import Config
from qi_core.config._config import find_folders
from qi_core.errors import ConfigError
from qi_core.extensions._shared.parser import Parser


class SubcommandCall(CommandLine):
    """A `CommandLine`, with the helpers that the built-in subcommands share."""

    def parse(self, parser: Parser) -> argparse.Namespace:
        """Parse the words. An error never quotes an unexpected word, since it may be a key."""
        options, unexpected = parser.parse_known_args(self.words)
        if unexpected:
            if not unexpected[0].startswith("-"):
                parser.error("there are too many words")
            flag = unexpected[0].partition("=")[0]
            if flag in ("-a", "-e"):
                parser.error(f"{flag} goes before the subcommand's name")
            parser.error(f"{flag} is not an option")
        return options

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        """Read the settings as they are now, with `overrides` added to the flags."""
        return Config(self.cwd, trust=self.trust, settings={**self.settings, **(overrides or {})})

    def builder(self, overrides: Mapping[str, Any] | None = None) -> RuntimeBuilder:
        return RuntimeBuilder(self.config(overrides))

    def folder(self, *, local: bool = False) -> Path:
        """Return the agent folder, or if `local` the project's `.qi`, without reading any file."""
        folders = find_folders(self.cwd)
        if not local:
            return folders.user_folder
        if not folders.project_folder:
            raise ConfigError(
                f"{folders.project} holds your own settings, so it is not a project. Leave out -l."
            )
        return folders.project_folder

    def file_to_write(self, name: str, *, local: bool) -> Path:
        """Return a file in `folder`. A project's file must not be a link out of the repository."""
        file = self.folder(local=local) / name
        # Otherwise a cloned project could turn a change to its own settings into one to the user's.
        real_file = Path(os.path.realpath(file))
        if local and not real_file.is_relative_to(find_folders(self.cwd).repository):
            raise ConfigError(f"{file} is a link out of the project. Edit the link's target.")
        return file
