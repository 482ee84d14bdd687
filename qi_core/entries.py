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
from typing import Literal, cast, get_args

from qi_core._session.tree import Entry
from qi_core._session.views import (
    BranchSummary,
    CompactionFailure,
    CompactionSummary,
    CustomEntry,
    Decision,
    EntryView,
    Facts,
    Label,
    Message,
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
    "Message",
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
    "StoredStatus",
    "SubagentLink",
    "SubagentUsage",
    "SummaryEntry",
    "Thinking",
    "ThinkingLevelChange",
    "ToolOutcome",
    "ToolStep",
    "TurnEnding",
    "UserMessage",
    "turn_status",
]

StoredStatus = Literal[
    "completed", "aborted", "blocked", "limit", "failed", "interrupted", "unfinished", "ended"
]
"""How a stored turn ended. Besides the statuses of a `Result`, it may have `failed`, have been
`interrupted` in the middle of its answer, be `unfinished`, or have `ended` in an unknown way."""


def turn_status(entries: Sequence[Entry]) -> StoredStatus:
    """Return how the last turn among some entries ended. Pass them oldest first, as a branch is.

    A turn that is running, one that waits for a decision and one whose process died are all
    `unfinished`. `Session.pending` tells whether a session's last turn waits.
    """
    for entry in reversed(entries):
        view = entry.view
        if isinstance(view, TurnEnding):
            is_known = view.status in get_args(StoredStatus)
            return cast(StoredStatus, view.status) if is_known else "ended"
        if isinstance(view, ToolOutcome) and view.stop_reason:
            return "blocked"
        if isinstance(view, ModelAnswer):
            return "interrupted" if view.interrupted else "completed"
        if isinstance(view, ToolStep | Resumption) or view.starts_turn:
            break
    return "unfinished"
