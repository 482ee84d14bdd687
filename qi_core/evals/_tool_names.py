"""Which tool a case means by a name, and whether there is such a tool."""

from collections.abc import Iterator, Sequence

from qi_core import Runtime, Tool
from qi_core._load.builder import BUILT_IN_TOOLS
from qi_core.errors import ConfigError
from qi_core.evals._case import Spec
from qi_core.evals._schema import own_name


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
    # A model may try a built-in tool that is not offered, so any case may forbid one.
    known = {*map(own_name, [*BUILT_IN_TOOLS, *agent.tools, *scripted, *(it.name for it in tools)])}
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
