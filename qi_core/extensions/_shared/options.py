"""Checking what a program passes to the function that makes a plugin."""

from collections.abc import Iterable

from qi_core.errors import ConfigError


def check_names(option: str, given: Iterable[str]) -> list[str]:
    """Raises ConfigError for anything but names, which would match nothing and say nothing."""
    if isinstance(given, str):
        raise ConfigError(f"{option}= takes a list of names, not one string.")
    names = [*given]
    if wrong := [it for it in names if not isinstance(it, str)]:
        raise ConfigError(f"{option}= takes a list of names, and has a {type(wrong[0]).__name__}.")
    return names
