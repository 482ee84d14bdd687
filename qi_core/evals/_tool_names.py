"""Which tool a case means by a name, and whether there is such a tool."""

from collections.abc import Iterator, Sequence

from qi_core import Runtime, Tool
from qi_core.errors import ConfigError
from qi_core.evals._case import Spec
from qi_core.evals._schema import own_name

_BUILT_IN = {
    *("read", "ls", "find", "grep", "write", "edit", "bash", "clarify", "code_search"),
    *("job_status", "job_tail", "job_kill", "job_list", "read_result", "tool_search", "skill"),
    *("web_fetch", "web_search", "start_preview", "memory_read", "memory_write"),
    *("todo_write", "task_create", "task_get", "task_list", "task_update"),
    *("enter_plan_mode", "exit_plan_mode", "plan_write"),
    *("agent", "send_message", "team_create", "team_delete"),
}
"""A model may try these though they are not offered, so any case may forbid them."""


def offered(tools: Sequence[Tool], listed: Sequence[str] | None) -> list[str]:
    """Return the agent's names for `real.tools`, or else those of its read-only tools."""
    if listed is None:
        return [it.name for it in tools if it.read_only]
    names = {own_name(it.name): it.name for it in tools}
    for unknown in (it for it in listed if own_name(it) not in names):
        raise _no_such_tool("real.tools", unknown, tools)
    return [names[own_name(it)] for it in listed]


async def check_trajectory(case: Spec, runtime: Runtime, tools: Sequence[Tool]) -> None:
    """Raise ConfigError for a misspelt name, since forbidding one could never fail."""
    agent = runtime._engine.agent  # which also has the tools that are deferred
    scripted = (it.name for step in case.script.steps for it in step.calls) if case.script else ()
    known = {*map(own_name, [*_BUILT_IN, *agent.tools, *scripted, *(it.name for it in tools)])}
    if unknown := {it for it in _asserted(case) if own_name(it) not in known}:
        for name in sorted(unknown - {*await agent.deferred.provided(unknown)}):
            raise _no_such_tool("expect.trajectory", name, tools)


def _asserted(case: Spec) -> Iterator[str]:
    if it := case.expect.trajectory:
        for names in (it.strict, it.unordered, it.subset, it.required_tools, it.forbidden_tools):
            yield from names or ()
        yield from (step.tool for step in it.expected_steps)


def _no_such_tool(key: str, name: str, tools: Sequence[Tool]) -> ConfigError:
    names = ", ".join(it.name for it in tools) or "none"
    return ConfigError(f"{key} has {name}, but the agent has no such tool. It has {names}.")
