"""Checking the options that a program passes to a plugin's factory function."""

from collections.abc import Iterable

from qi_core.errors import ConfigError


def check_names(option: str, values: Iterable[str]) -> list[str]:
    """Return an option's names as a list.

    Raises:
        ConfigError: The option is a single string, or has an item that is not a string. Either
            mistake would otherwise match nothing, silently.
    """
    if isinstance(values, str):
        raise ConfigError(f"{option}= takes a list of names, not one string.")
    names = list(values)
    for name in names:
        if not isinstance(name, str):
            raise ConfigError(f"{option}= takes a list of names, and has a {type(name).__name__}.")
    return names
