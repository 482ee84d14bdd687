"""Typed views of a session's entries, for plugins and front ends that read the log.

    for entry in session.branch():
        match entry.view:
            case UserMessage(text=text):
                print("User:", text)
            case ToolOutcome(name=name, failed=True):
                print("Failed:", name)

A view is read-only. A field that is missing or has the wrong type reads as empty. Later releases
may add fields and classes.
"""

from collections.abc import Sequence

from qi_core._messages import SessionStatus
from qi_core._session.tree import Entry
from qi_core._session.usage import BranchTotals
from qi_core._session.views import (
    BranchSummary,
    CompactionFailure,
    CompactionSummary,
    CustomEntry,
    Decision,
    EntryView,
    Facts,
    Label,
    MessageEntry,
    ModelAnswer,
    ModelChange,
    ModelReply,
    Pause,
    ProviderRefusal,
    Pruning,
    Resumption,
    ShellRun,
    SideCallEntry,
    StoredAssignment,
    StoredCall,
    StoredFile,
    SubagentLink,
    SubagentUsage,
    SummaryEntry,
    SuppliedResult,
    Thinking,
    ThinkingLevelChange,
    ToolOutcome,
    ToolStep,
    TurnEnding,
    UserMessage,
)

__all__ = [
    "BranchSummary",
    "CompactionFailure",
    "CompactionSummary",
    "CustomEntry",
    "Decision",
    "EntryView",
    "Facts",
    "Label",
    "MessageEntry",
    "ModelAnswer",
    "ModelChange",
    "ModelReply",
    "Pause",
    "ProviderRefusal",
    "Pruning",
    "Resumption",
    "ShellRun",
    "SideCallEntry",
    "StoredAssignment",
    "StoredCall",
    "StoredFile",
    "SubagentLink",
    "SubagentUsage",
    "SummaryEntry",
    "SuppliedResult",
    "Thinking",
    "ThinkingLevelChange",
    "ToolOutcome",
    "ToolStep",
    "TurnEnding",
    "UserMessage",
    "turn_status",
]


def turn_status(entries: Sequence[Entry]) -> SessionStatus:
    """Return where the last turn among some entries stands. Pass them oldest first."""
    return BranchTotals.of(entry._data for entry in entries).status
