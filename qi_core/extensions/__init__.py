"""The built-in plugins. They use only the names and hooks that any plugin has."""

from qi_core.extensions._coding import coding

__all__ = ["coding"]
