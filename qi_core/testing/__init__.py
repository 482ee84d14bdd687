"""For the tests of programs that use qi_core, and of stores written for it."""

from qi_core.testing._replay import RecordingModel, ReplayModel
from qi_core.testing._scripted import Call, Reply, ScriptedModel
from qi_core.testing._store_kit import store_checks

__all__ = ["Call", "RecordingModel", "ReplayModel", "Reply", "ScriptedModel", "store_checks"]
