"""The built-in plugins. They use only the names and hooks that any plugin has."""

from qi_core.extensions._coding import coding
from qi_core.extensions._session_commands import session_commands
from qi_core.extensions._titles import titles

__all__ = ["coding", "session_commands", "titles"]
