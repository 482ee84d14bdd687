"""Test doubles for programs that use qi_core, and checks for your own stores and workspaces."""

from qi_core.testing._exceptions import raise_exceptions
from qi_core.testing._replay import RecordingModel, ReplayModel
from qi_core.testing._scripted import Call, Reply, ScriptedModel, ScriptStep
from qi_core.testing._store_kit import store_checks
from qi_core.testing._store_kit.rig import StoreFactory
from qi_core.testing._tool_context import RecordingContext, make_context
from qi_core.testing._workspace_kit import workspace_checks
from qi_core.testing._workspace_kit.rig import WorkspaceFactory

__all__ = [
    "Call",
    "RecordingContext",
    "RecordingModel",
    "ReplayModel",
    "Reply",
    "ScriptStep",
    "ScriptedModel",
    "StoreFactory",
    "WorkspaceFactory",
    "make_context",
    "raise_exceptions",
    "store_checks",
    "workspace_checks",
]
