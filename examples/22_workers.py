"""Queue a turn in PostgreSQL, follow it, approve its call, and have a worker resume the turn.

It needs the extra `workers`, and a database in QI_SESSION_STORE. The worker runs in this process;
a real one is `qi worker MODULE:build`.
"""

import asyncio
import os

from qi_core import Context, Runtime, Session, tool
from qi_core.entries import ToolOutcome
from qi_core.stores import PostgresStore
from qi_core.testing import Call, ScriptedModel
from qi_core.workers import Fleet, Worker


@tool(approval=True)
async def refund(order: int, ctx: Context) -> str:
    """Pay an order back."""
    return f"Order {order} of {ctx.context['customer']} is refunded."


def build(session: Session, context: dict[str, str]) -> Runtime:
    """Called for each job. Choose the model, the tools and the workspace here."""
    step = "Done." if session.entries else Call("refund", {"order": 41})
    return Runtime(model=ScriptedModel(step), tools=[refund])


async def main() -> None:
    async with PostgresStore(os.environ["QI_SESSION_STORE"]) as store:
        worker = Worker(store, build)
        working = asyncio.create_task(worker.run())

        fleet, context = Fleet(store), {"customer": "Acme"}
        job = await fleet.submit("Refund order 41", context=context)
        result = await job.result()
        print(result.status)

        await result.session.decide(result.session.pending[0].id, allow=True)
        job = await fleet.resume(result.session, context=context)
        async for entry in job.entries():
            if isinstance(entry.view, ToolOutcome):
                print(entry.view.text)
        print((await job.result()).text)

        worker.stop()
        await working


if __name__ == "__main__":
    asyncio.run(main())
