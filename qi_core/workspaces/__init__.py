"""The workspaces in which tools act, and helpers for changing files and running programs safely."""

from qi_core._protocols import FileInfo, SandboxMode
from qi_core.workspaces._command import CommandWorkspace
from qi_core.workspaces._file_changes import locked_file, locked_files, replace_file
from qi_core.workspaces._local import LocalWorkspace
from qi_core.workspaces._sandbox import SandboxWorkspace
from qi_core.workspaces._watchdog import supervised

__all__ = [
    "CommandWorkspace",
    "FileInfo",
    "LocalWorkspace",
    "SandboxMode",
    "SandboxWorkspace",
    "locked_file",
    "locked_files",
    "replace_file",
    "supervised",
]
