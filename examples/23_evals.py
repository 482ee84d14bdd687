"""Evaluate your own agent: two cases, one that passes and one that fails."""

import asyncio
import tempfile

from qi_core import Runtime, Workspace, evals, tool
from qi_core.testing import Call, ScriptedModel


@tool(read_only=True)
async def ticket(number: int) -> str:
    """Look up a ticket."""
    return "The export drops the last row."


def agent(workspace: Workspace) -> Runtime:
    model = ScriptedModel(Call("ticket", {"number": 41}), "The last row is lost.")  # or a real one
    return Runtime(model=model, tools=[ticket], workspace=workspace)


async def main() -> None:
    asks = {"mode": "real", "prompt": "What is ticket 41 about?"}
    cases = evals.load_cases(  # or from files: load_cases("evals")
        {"id": "looks-it-up", **asks, "expect": {"trajectory": {"requiredTools": ["ticket"]}}},
        {"id": "names-the-feature", **asks, "expect": {"final": {"contains": "export"}}},
    )
    with tempfile.TemporaryDirectory() as folder:
        report = await evals.run(cases, agent=agent, folder=folder)
    for result in report.results:
        print(result.id, "passed" if result.success else f"failed: {result.problems[0]}")


asyncio.run(main())
