"""Every public name is a promise, so a change to these lists must be deliberate."""

import importlib
import pkgutil
import subprocess
import sys
from types import ModuleType

import pytest

import qi_core

EXPORTS = {
    "qi_core": """Ask Attachment Budget CacheMode Compaction Context Deny Entry Limits Page
        PendingCall Preview Prompt QiError
        Request Result Retry Run Runtime SearchMatch Session SessionInfo SessionStore Sessions Stop
        SyncRun TextDelta ThinkingLevel Tool ToolCall ToolError ToolResult Usage Workspace hookimpl
        load_runtime run_subcommand sync tool""",
    "qi_core.agents": "Assignment Subagent SubagentStatus Subagents",
    "qi_core.chat": """Answer Block Chat ChatSettings Dialog Option Status View join_prompts
        transcript""",
    "qi_core.commands": """Choice Command CommandLine Invocation Outcome Subcommand Table
        Terminal""",
    "qi_core.config": "Config Layer Root Section",
    "qi_core.errors": """AlreadyDecided AmbiguousSession AuthenticationFailed ConfigError Conflict
        ContextOverflow NoOutput
        HookError InvalidInput JobLost LimitExceeded ModelError QiError RateLimited SessionBusy
        SessionExists SessionNotFound StoreError StoreTooNew StoreUnavailable ToolError
        RewindConflict WorkspaceError""",
    "qi_core.evals": """Case Check Comparison Harness Report Result Scores Summary compare
        export_to_langfuse load_cases promote run trend""",
    "qi_core.events": """Compacted Compacting Event Notice Retrying Steered StepEnd TextDelta
        AgentMessage SubagentEvent ToolPending PluginEvent Prompted SideCall StepStart
        ThinkingDelta TitleSet ToolEnd ToolProgress ToolStart TurnEnd TurnFailed TurnStart""",
    "qi_core.extensions": """coding context_files conversation_commands environment loop_guard
        permissions session_commands titles
        command_hooks mcp_servers output_styles skills tool_folders user_commands
        Shell code_search memory mentions plan_mode rewind rewind_files tasks web
        AgentType Team subagents AuditLog Langfuse tracing gitlab_kb""",
    "qi_core.models": "ChatCompletions LiteLLM Model Price",
    "qi_core.stores": """JsonlStore Listing MemoryStore Page PostgresStore Query SearchableStore
        SessionStore Snapshot SqliteStore merge_header open_store""",
    "qi_core.testing": "Call RecordingModel ReplayModel Reply ScriptedModel store_checks",
    "qi_core.workers": "Fleet Job Worker",
    "qi_core.workspaces": "FileInfo LocalWorkspace SandboxWorkspace",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_are_pinned(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name].split())
    assert all(hasattr(module, it) for it in module.__all__)


def test_every_other_module_and_root_name_is_private():
    modules = (found.name for found in pkgutil.walk_packages(qi_core.__path__, "qi_core."))
    assert {name for name in modules if "._" not in name} == EXPORTS.keys() - {"qi_core"}
    names = {k for k, v in vars(qi_core).items() if k[0] != "_" and not isinstance(v, ModuleType)}
    assert names == set(qi_core.__all__)


def test_importing_loads_nothing_heavy_and_leaves_the_process_alone():
    program = """
import logging, os, signal, sys, threading
def state():
    return (dict(os.environ), signal.getsignal(signal.SIGINT), threading.active_count(),
            list(logging.root.handlers))
before = state()
import qi_core.workers
import qi_core, qi_core.extensions, qi_core.models, qi_core.stores, qi_core.testing
qi_core.Runtime(model=qi_core.models.LiteLLM("anthropic/claude-sonnet-4-5"))
assert state() == before
heavy = "litellm aiohttp pydantic jsonschema psycopg sqlite3 jinja2 markdown_it multiprocessing"
print([name for name in heavy.split() if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
