"""Running an agent's turn for a scripted or a real case."""

from collections.abc import Callable, Sequence
from functools import partial

from qi_core import Budget, Prompt, Request, Runtime, Tool, ToolResult, Workspace
from qi_core._load.builder import BUILT_IN_TOOLS
from qi_core._runtime.internal import default_budget, estimate_tokens, known_tools
from qi_core._util.text_and_json import as_text
from qi_core.errors import ConfigError
from qi_core.evals._budget import RunBudget
from qi_core.evals._record import AttemptRecord, Failure
from qi_core.evals._schema import CaseSpec, Script, ScriptedStep, ScriptedTool, canonical_tool_name
from qi_core.events import Notice, StepEnd, SubagentEvent
from qi_core.extensions import coding
from qi_core.models import Price
from qi_core.testing import Call, Reply, ScriptedModel

AgentFactory = Callable[[Workspace], Runtime]
"""A function that builds a new runtime for an attempt's workspace."""


async def run_turn(
    agent: AgentFactory,
    case: CaseSpec,
    workspace: Workspace,
    run_budget: RunBudget,
    record: AttemptRecord,
) -> None:
    """Run the case's prompt. `record` receives what happened, even if this raises."""
    runtime = agent(workspace)
    if not isinstance(runtime, Runtime):
        raise ConfigError(f"agent= must return a new Runtime, not {type(runtime).__name__}.")
    async with runtime:
        tools = (await runtime.preview(workspace=workspace)).tools
        offered = _tools_to_offer(tools, case.real.tools) if case.mode == "real" else None
        await _check_asserted_tools_exist(case, runtime, tools)
        with run_budget.open_session(workspace.root) as session:
            try:
                async with runtime.stream(
                    Prompt(case.prompt, tools=offered),
                    session=session,
                    workspace=workspace,
                    budget=_turn_budget(case, runtime, run_budget),
                    wait_for_subagents=True,
                ) as turn:
                    last_notice = ""
                    async for event in turn:
                        record.add_event(event)
                        run_budget.add_event(event)
                        if isinstance(event, Notice):
                            last_notice = event.text
                        may_have_spent = isinstance(event, StepEnd | SubagentEvent)
                        if may_have_spent and run_budget.exceeded_limit():
                            turn.abort()
                    result = await turn.result()
            finally:
                record.usage = session.usage()
    record.final = result.text
    if result.status == "paused":
        names = ", ".join(call.name for call in session.pending)
        record.failure = Failure("paused", f"An eval has no user to approve or to answer {names}.")
    elif result.status == "aborted":
        record.failure = Failure("limit", "The turn was stopped at a limit of the whole run.")
    elif result.status != "completed":
        reason = last_notice or f"The turn ended as {result.status}."
        record.failure = Failure(result.status, reason)


def _turn_budget(case: CaseSpec, runtime: Runtime, run_budget: RunBudget) -> Budget:
    """Return the smallest limits on steps and time among those of the agent, the case and the run.

    The agent's limits are included because the ones given to a turn override them.
    """
    agent_budget = default_budget(runtime) or Budget()
    steps = [agent_budget.steps]
    if case.mode == "real":
        steps.append(case.real.max_steps)
    seconds = [agent_budget.seconds, case.real.timeout_ms / 1000, run_budget.seconds_left]
    return Budget(steps=min(filter(None, steps), default=None), seconds=min(filter(None, seconds)))


# The tools that a case names


def _tools_to_offer(tools: Sequence[Tool], listed: Sequence[str] | None) -> list[str]:
    """Return the agent's names for the tools in `real.tools`, or by default its read-only tools."""
    if listed is None:
        return [tool.name for tool in tools if tool.read_only]
    agent_names = {canonical_tool_name(tool.name): tool.name for tool in tools}
    for name in listed:
        if canonical_tool_name(name) not in agent_names:
            raise _unknown_tool_error("real.tools", name, tools)
    return [agent_names[canonical_tool_name(name)] for name in listed]


async def _check_asserted_tools_exist(
    case: CaseSpec, runtime: Runtime, tools: Sequence[Tool]
) -> None:
    """Raise ConfigError for an unknown tool in `trajectory`. Forbidding one could never fail."""
    if not case.expect.trajectory:
        return
    # A model may try a built-in tool that is not offered, so any case may forbid one.
    known = {*BUILT_IN_TOOLS, *(tool.name for tool in tools)}
    if case.script:
        known.update(call.name for step in case.script.steps for call in step.calls)
    asserted = case.expect.trajectory.tool_names
    unknown = {name for name in asserted if canonical_tool_name(name) not in known}
    # The runtime also has deferred tools, and tools that a plugin provides on request.
    unknown -= await known_tools(runtime, unknown)
    if unknown:
        raise _unknown_tool_error("expect.trajectory", min(unknown), tools)


def _unknown_tool_error(key: str, name: str, tools: Sequence[Tool]) -> ConfigError:
    names = ", ".join(tool.name for tool in tools) or "none"
    return ConfigError(f"{key} has {name}, but the agent has no such tool. It has {names}.")


# Scripted agents


def scripted_agent(script: Script, workspace: Workspace) -> Runtime:
    """Return a real runtime whose model and tools follow the script."""
    replies = [partial(_scripted_reply, step) for step in script.steps]
    return Runtime(
        model=ScriptedModel(*replies, price=Price(**script.price.model_dump())),
        tools=[_scripted_tool(tool) for tool in script.tools],
        extensions=[coding()] if script.coding_tools else [],
        workspace=workspace,
    )


def _scripted_reply(step: ScriptedStep, request: Request) -> Reply:
    # The usage is estimated, so that a budget assertion notices when prompts or results grow.
    usage = {
        "prompt_tokens": estimate_tokens(as_text([list(request.messages), list(request.tools)])),
        "completion_tokens": estimate_tokens(step.model_dump_json()),
    }
    calls = [Call(call.name, call.arguments) for call in step.calls]
    return Reply(step.text, calls=calls, usage=usage)


def _scripted_tool(tool: ScriptedTool) -> Tool:
    async def answer(arguments: object) -> ToolResult:
        return ToolResult(tool.output, error="tool_error" if tool.fails else None)

    schema = {"type": "object"}
    return Tool(name=tool.name, description="", parameters=schema, function=answer, replaces=True)
