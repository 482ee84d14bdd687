"""The built-in plugins. They use only the names and hooks that any plugin has."""

from qi_core.extensions._coding import coding
from qi_core.extensions._command_hooks import command_hooks
from qi_core.extensions._context_files import context_files
from qi_core.extensions._conversation_commands import conversation_commands
from qi_core.extensions._environment import environment
from qi_core.extensions._loops import loop_guard
from qi_core.extensions._mcp import mcp_servers
from qi_core.extensions._permissions import permissions
from qi_core.extensions._session_commands import session_commands
from qi_core.extensions._skills import skills
from qi_core.extensions._styles import output_styles
from qi_core.extensions._titles import titles
from qi_core.extensions._tool_folders import tool_folders
from qi_core.extensions._user_commands import user_commands

__all__ = [
    "coding",
    "command_hooks",
    "context_files",
    "conversation_commands",
    "environment",
    "loop_guard",
    "mcp_servers",
    "output_styles",
    "permissions",
    "session_commands",
    "skills",
    "titles",
    "tool_folders",
    "user_commands",
]
