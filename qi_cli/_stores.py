"""Refusing to read from a store that is not there, which would look like one with no sessions."""

from pathlib import Path

from qi_core import SessionStore, hookimpl
from qi_core.config import Config
from qi_core.errors import ConfigError


class LoadedConfig:
    """A plugin that keeps the runtime's own `Config`, which alone knows every key."""

    config: Config

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self.config = config


def check_store_exists(store: SessionStore, config: Config) -> None:
    """Raise ConfigError if a flag or a setting names a folder or a file that does not exist.

    The default folder is let through, since nobody can have mistyped it.
    """
    location = getattr(store, "location", None)
    if not isinstance(location, Path) or location == config.user_folder / "sessions":
        return
    try:
        location.stat()
    except OSError as error:
        raise ConfigError(
            f"There is no store at {location}: {error.strerror}. Check --store, or the settings "
            "sessionStore and sessionDir. A new store is made by its first session."
        ) from None
