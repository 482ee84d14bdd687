"""The built-in plugins. They use only the names and hooks that any plugin has."""

from qi_core.extensions._coding import coding
from qi_core.extensions._context_files import context_files
from qi_core.extensions._conversation_commands import conversation_commands
from qi_core.extensions._environment import environment
from qi_core.extensions._loops import loop_guard
from qi_core.extensions._permissions import permissions
from qi_core.extensions._session_commands import session_commands
from qi_core.extensions._titles import titles

__all__ = [
    "coding",
    "context_files",
    "conversation_commands",
    "environment",
    "loop_guard",
    "permissions",
    "session_commands",
    "titles",
]
