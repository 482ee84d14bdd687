"""Test doubles for programs that use qi_core, and checks for session stores of your own."""

from qi_core.testing._replay import RecordingModel, ReplayModel
from qi_core.testing._scripted import Call, Reply, ScriptedModel, ScriptStep
from qi_core.testing._store_kit import store_checks
from qi_core.testing._store_kit.rig import StoreFactory

__all__ = [
    "Call",
    "RecordingModel",
    "ReplayModel",
    "Reply",
    "ScriptStep",
    "ScriptedModel",
    "StoreFactory",
    "store_checks",
]
