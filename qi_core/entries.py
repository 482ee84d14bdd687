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

from qi_core._session.views import (
    Answer,
    ApprovalRequest,
    BranchSummary,
    CacheModeChange,
    CompactionFailure,
    CompactionSummary,
    CustomEntry,
    Decision,
    EntryView,
    Facts,
    Label,
    Message,
    ModelChange,
    ModelReply,
    Pause,
    Pruning,
    Refusal,
    Resumption,
    ShellRun,
    SideRequest,
    StoredAssignment,
    StoredCall,
    StoredFile,
    SubagentLink,
    SubagentUsage,
    Summary,
    Thinking,
    ThinkingLevelChange,
    ToolOutcome,
    ToolStarted,
    ToolStep,
    TurnEnding,
    UserMessage,
    read_entry,
    turn_status,
)

__all__ = [
    "Answer",
    "ApprovalRequest",
    "BranchSummary",
    "CacheModeChange",
    "CompactionFailure",
    "CompactionSummary",
    "CustomEntry",
    "Decision",
    "EntryView",
    "Facts",
    "Label",
    "Message",
    "ModelChange",
    "ModelReply",
    "Pause",
    "Pruning",
    "Refusal",
    "Resumption",
    "ShellRun",
    "SideRequest",
    "StoredAssignment",
    "StoredCall",
    "StoredFile",
    "SubagentLink",
    "SubagentUsage",
    "Summary",
    "Thinking",
    "ThinkingLevelChange",
    "ToolOutcome",
    "ToolStarted",
    "ToolStep",
    "TurnEnding",
    "UserMessage",
    "read_entry",
    "turn_status",
]
