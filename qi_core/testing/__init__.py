"""For the tests of programs that use qi_core."""

from qi_core.testing._scripted import Call, Reply, ScriptedModel

__all__ = ["Call", "Reply", "ScriptedModel"]
