"""A coding agent that Python programs import.

    async with Runtime(model="anthropic/claude-sonnet-5-6", extensions=[coding()]) as runtime:
        result = await runtime.run("What does this project do?")
        result = await runtime.run("Add a test for it", session=result.session)

This module exports what most programs use. The rest of the API is in `qi_core.agents`, `chat`,
`commands`, `config`, `entries`, `errors`, `evals`, `events`, `extensions`, `masking`, `messages`,
`models`, `network`, `stores`, `testing`, `types`, `workers` and `workspaces`. A name that starts
with an underscore is private.
"""

from qi_core._context import Context
from qi_core._hooks.specs import Deny, Stop, hookimpl
from qi_core._limits import Budget, Compaction, Limits, Retry
from qi_core._load import load_runtime
from qi_core._messages import (
    Ask,
    Attachment,
    CacheMode,
    Prompt,
    Request,
    ThinkingLevel,
    ToolCall,
    ToolResult,
    TurnStatus,
    Usage,
)
from qi_core._protocols import Workspace
from qi_core._runtime.request import Preview
from qi_core._runtime.run import Result, Run
from qi_core._runtime.runtime import Runtime
from qi_core._runtime.sync_run import SyncRun
from qi_core._session.pending import PendingCall
from qi_core._session.session import Session
from qi_core._session.tree import Entry
from qi_core._session_manager.info import SessionInfo
from qi_core._session_manager.manager import Sessions
from qi_core._session_manager.search import SearchMatch
from qi_core._store import Page, SessionStore
from qi_core._subcommands import run_subcommand
from qi_core._tools import Tool, tool
from qi_core._util.sync import sync
from qi_core.errors import QiError, ToolError
from qi_core.events import TextDelta
from qi_core.messages import Message

__version__ = "0.1.0"

__all__ = [
    "Ask",
    "Attachment",
    "Budget",
    "CacheMode",
    "Compaction",
    "Context",
    "Deny",
    "Entry",
    "Limits",
    "Message",
    "Page",
    "PendingCall",
    "Preview",
    "Prompt",
    "QiError",
    "Request",
    "Result",
    "Retry",
    "Run",
    "Runtime",
    "SearchMatch",
    "Session",
    "SessionInfo",
    "SessionStore",
    "Sessions",
    "Stop",
    "SyncRun",
    "TextDelta",
    "ThinkingLevel",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "TurnStatus",
    "Usage",
    "Workspace",
    "hookimpl",
    "load_runtime",
    "run_subcommand",
    "sync",
    "tool",
]
