"""An argument parser that a library can use, because it raises where argparse would exit."""

import argparse
import re
from typing import Any, NoReturn

from qi_core.errors import InvalidInput


class HelpRequested(Exception):
    """The arguments asked for help. The exception's message is the help text."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `HelpRequested` or `InvalidInput`, and never prints."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # An abbreviation that works today could become ambiguous when a flag is added.
        self.allow_abbrev = False

    def print_help(self, file: object = None) -> NoReturn:
        raise HelpRequested(self.format_help())

    def error(self, message: str) -> NoReturn:
        # The message may quote a misplaced store URL, which can contain a password.
        shown = re.sub(r"(?s)(://|password=).*", r"\1...", message)
        raise InvalidInput(f"{shown[:1].upper()}{shown[1:300]}. See: {self.prog} --help")
