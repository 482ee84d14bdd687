"""Choosing between a setting and a variable that has a name of its own."""

import os

from qi_core.config import Config


def variable_or(setting: str | None, name: str, config: Config) -> str:
    """Return the process's variable, else the setting, else what an env file says, else ""."""
    value = config.environ.get(name, "")
    has_files = config.layers("envFile") or (config.trusted and (config.project / ".env").exists())
    is_own = value and (os.environ.get(name) or not has_files)
    return value if is_own else setting or value
