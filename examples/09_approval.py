"""One process pauses for an approval and an answer. A later process gives both, and resumes."""

import asyncio
import subprocess
import sys
import tempfile

from qi_core import Runtime, tool
from qi_core.extensions import coding
from qi_core.stores import JsonlStore
from qi_core.testing import Call, Reply, ScriptedModel


@tool(approval=True)
async def refund(order: int, dollars: float) -> str:
    """Pay money back to a customer."""
    print(f"Refunding ${dollars:.2f} on order {order}.")
    return "Refunded."


def runtime_for(folder: str, model: ScriptedModel) -> Runtime:
    asking = coding(prompt="You handle refunds.", tools=["clarify"])
    return Runtime(model=model, tools=[refund], extensions=[asking], store=JsonlStore(folder))


async def first_process(folder: str) -> None:
    question = Call("clarify", {"question": "Should I write to the customer?"})
    model = ScriptedModel(Reply(calls=[Call("refund", {"order": 41, "dollars": 20}), question]))
    async with runtime_for(folder, model) as runtime:
        session = await runtime.sessions.new(id="ticket-41")
        result = await runtime.run("Order 41 came broken.", session=session)
        print(f"{result.status}: {', '.join(call.name for call in session.pending)}", flush=True)


async def later_process(folder: str) -> None:
    async with runtime_for(folder, ScriptedModel("The refund is on its way.")) as runtime:
        session = await runtime.sessions.open("ticket-41")
        for call in session.pending:
            if call.question:
                await session.decide(call.id, answer="No, I will call them.")
            else:
                await session.decide(call.id, allow=call.arguments["dollars"] < 50)
        result = await runtime.resume(session)
        print(f"{result.status}: {result.text}")


if len(sys.argv) > 1:
    asyncio.run(later_process(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(first_process(folder))
        subprocess.run([sys.executable, __file__, folder], check=True)
