"""argparse, for a library."""

import argparse
import re
from typing import Any, NoReturn

from qi_core.errors import InvalidInput


class HelpRequested(Exception):
    """The words asked for help, which is the message."""


class Parser(argparse.ArgumentParser):
    """A parser that neither prints nor exits."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.allow_abbrev = False  # one that works today would break when a flag is added

    def print_help(self, file: object = None) -> NoReturn:
        raise HelpRequested(self.format_help())

    def error(self, message: str) -> NoReturn:
        # A store's URL in the wrong place would be quoted, password and all.
        shown = re.sub(r"(?s)(://|password=).*", r"\1...", message)
        raise InvalidInput(f"{shown[:1].upper()}{shown[1:300]}. See: {self.prog} --help")
