"""Having an agent, scripted or real, work on a case."""

from collections.abc import Callable
from functools import partial

from qi_core import Budget, Prompt, Request, Runtime, Tool, ToolResult, Workspace
from qi_core._conversation.tokens import estimate
from qi_core._util.json import as_text
from qi_core.errors import ConfigError
from qi_core.evals._case import Script, ScriptedStep, ScriptedTool, Spec
from qi_core.evals._ledger import Ledger
from qi_core.evals._record import Failure, Record
from qi_core.evals._tool_names import check_trajectory, offered
from qi_core.events import Notice, StepEnd, SubagentEvent
from qi_core.extensions import coding
from qi_core.models import Price
from qi_core.testing import Call, Reply, ScriptedModel

Agent = Callable[[Workspace], Runtime]


def scripted(script: Script, workspace: Workspace) -> Runtime:
    """Return the real loop, with a script for its model."""
    steps = (partial(_reply, it) for it in script.steps)
    return Runtime(
        model=ScriptedModel(*steps, price=Price(**script.price.model_dump())),
        tools=map(_tool, script.tools),
        extensions=[coding()] if script.coding_tools else [],
        workspace=workspace,
    )


def _reply(step: ScriptedStep, request: Request) -> Reply:
    """Its usage is an estimate, so that a budget notices when prompts or results grow."""
    usage = {
        "prompt_tokens": estimate(as_text([[*request.messages], [*request.tools]])),
        "completion_tokens": estimate(step.model_dump_json()),
    }
    return Reply(step.text, calls=[Call(it.name, it.arguments) for it in step.calls], usage=usage)


def _tool(given: ScriptedTool) -> Tool:
    async def answer(arguments: object) -> ToolResult:
        return ToolResult(given.output, error="tool_error" if given.fails else None)

    schema = {"type": "object"}
    return Tool(name=given.name, description="", parameters=schema, function=answer, replaces=True)


async def work(
    agent: Agent, case: Spec, workspace: Workspace, ledger: Ledger, record: Record
) -> None:
    """Run the turn. The record has what happened, also if this raises."""
    if not isinstance(runtime := agent(workspace), Runtime):
        raise ConfigError(f"agent= must return a new Runtime, not {type(runtime).__name__}.")
    async with runtime:
        tools = (await runtime.preview(workspace=workspace)).tools
        chosen = offered(tools, case.real.tools) if case.mode == "real" else None
        await check_trajectory(case, runtime, tools)
        with ledger.session(workspace.root) as session:
            try:
                async with runtime.stream(
                    Prompt(case.prompt, tools=chosen),
                    session=session,
                    workspace=workspace,
                    budget=_budget(case, runtime, ledger),
                    wait_for_subagents=True,
                ) as turn:
                    reason = ""
                    async for event in turn:
                        record.note(event)
                        ledger.note(event)
                        reason = event.text if isinstance(event, Notice) else reason
                        if isinstance(event, StepEnd | SubagentEvent) and ledger.exceeded():
                            turn.abort()
                    result = await turn.result()
            finally:
                record.usage = session.usage()
    record.final = result.text
    if result.status == "paused":
        names = ", ".join(it.name for it in session.pending)
        record.failure = Failure("paused", f"Nobody is here to allow or to answer {names}.")
    elif result.status == "aborted":
        record.failure = Failure("limit", "The turn was stopped at a limit of the whole run.")
    elif result.status != "completed":
        record.failure = Failure(result.status, reason or f"The turn ended as {result.status}.")


def _budget(case: Spec, runtime: Runtime, ledger: Ledger) -> Budget:
    """A turn's budget overrides the agent's own, so it takes in that where it is smaller."""
    own = runtime._engine.agent.budget or Budget()
    steps = own.steps, case.real.max_steps if case.mode == "real" else None
    seconds = own.seconds, case.real.timeout_ms / 1000, ledger.seconds_left
    return Budget(steps=min(filter(None, steps), default=None), seconds=min(filter(None, seconds)))
