"""Where tools act, and how they change a file safely."""

from qi_core._protocols import FileInfo, SandboxMode
from qi_core.workspaces._changing import locked_file, replace_file
from qi_core.workspaces._local import LocalWorkspace
from qi_core.workspaces._sandbox import SandboxWorkspace
from qi_core.workspaces._watchdog import supervised

__all__ = [
    "FileInfo",
    "LocalWorkspace",
    "SandboxMode",
    "SandboxWorkspace",
    "locked_file",
    "replace_file",
    "supervised",
]
