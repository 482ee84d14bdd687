"""What all the turns of a runtime share."""

from collections.abc import Callable, Mapping

import attrs

from qi_core._hooks.dispatch import Hooks
from qi_core._limits import Budget, Compaction, Retry
from qi_core._messages import CacheMode, ThinkingLevel
from qi_core._runtime.model_choice import ModelChooser
from qi_core._runtime.terms import Approve
from qi_core._runtime.toolset import Deferred
from qi_core._tools import Tool


@attrs.frozen(kw_only=True)
class Agent:
    tools: Mapping[str, Tool]
    deferred: Deferred
    allows: Callable[[str], bool]
    """The host's choice of tools by name, which binds the plugins too."""
    hooks: Hooks
    models: ModelChooser
    thinking_budgets: Mapping[ThinkingLevel | None, int]
    instructions: str | None
    tool_history: bool
    retry: Retry
    budget: Budget | None
    approve: Approve | None
    compaction: Compaction
    cache: CacheMode
    keepalive: float | None
