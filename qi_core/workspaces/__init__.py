"""Where tools act, and the value that a `Workspace` of your own returns."""

from qi_core._workspace import FileInfo
from qi_core.workspaces._local import LocalWorkspace
from qi_core.workspaces._sandbox import SandboxWorkspace

__all__ = ["FileInfo", "LocalWorkspace", "SandboxWorkspace"]
