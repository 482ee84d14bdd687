"""A run whose session is taken over starts no tool, whichever optional members its store has."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial

import pytest
from support import results
from support.postgres import sql
from support.wrapping_store import Wrapped

from qi_core import Runtime, Sessions, hookimpl, tool
from qi_core.errors import Conflict
from qi_core.extensions import subagents
from qi_core.stores import MemoryStore, PostgresStore
from qi_core.testing import Call, ScriptedModel


class Stall:
    """Lets a rival take the session just before the tool `act`, or after its start is stored."""

    def __init__(self, store, moment, take_over):
        self._append, self._moment, self._take_over = store.append, moment, take_over
        store.append = self.append

    async def append(self, id, entries, **options):
        await self._append(id, entries, **options)
        if self._moment == "after" and any("tool_started" in e["type"] for e in entries):
            await self._take_over()

    @hookimpl
    async def qi_workspace(self, call):
        if self._moment == "before" and call.name == "act":
            await self._take_over()


async def run_and_lose(store, moment, take_over, *script, read_only):
    ran = []
    runtime = Runtime(
        model=ScriptedModel(*script),
        tools=[tool(lambda: ran.append(1), name="act", read_only=read_only)],
        extensions=[subagents(), Stall(store, moment, take_over)],
        store=store,
    )
    async with runtime:
        with pytest.raises(Conflict):
            await runtime.run("go", session=await runtime.sessions.new(id="s"))
    assert ran == []


MOMENTS = [("before", True), ("before", False), ("after", False)]
DELEGATE = Call("agent", {"prompt": "Act", "description": "act"})


class FailsOnEmptyBatches(MemoryStore):
    async def append(self, id, entries, **options):
        await super().append(id, [entries[0], *entries[1:]], **options)


async def test_tools_run_on_a_store_that_takes_no_empty_batch():
    tools, store = [tool(lambda: "acted", name="act")], Wrapped(FailsOnEmptyBatches())
    runtime = Runtime(model=ScriptedModel(Call("act"), "Done."), tools=tools, store=store)
    assert results((await runtime.run("go")).session) == ["acted"]


@pytest.mark.parametrize("inner", [MemoryStore, FailsOnEmptyBatches])
@pytest.mark.parametrize(("moment", "read_only"), MOMENTS)
async def test_no_tool_starts_after_a_new_holder_appends_to_a_minimal_store(
    inner, moment, read_only
):
    store = Wrapped(inner())
    store.lease = lambda id: nullcontext()  # An expired lease keeps nobody out.

    async def take_over():
        async with (await Sessions(store).open("s")).hold() as append:
            await append("note", "mine now")

    await run_and_lose(store, moment, take_over, Call("act"), read_only=read_only)


@pytest.mark.parametrize(
    ("script", "moment", "read_only"),
    [*(([Call("act")], *terms) for terms in MOMENTS), ([DELEGATE, Call("act")], "before", True)],
)
async def test_no_tool_starts_after_a_new_holder_takes_a_wrapped_stores_lease(
    dsn, script, moment, read_only
):
    async def take_over():
        sql(dsn, "UPDATE qi_leases SET expires = now() WHERE id = 's'")
        await holding.enter_async_context(other.lease("s"))

    make = partial(PostgresStore, dsn, lease_seconds=600)
    async with make() as store, make() as other, AsyncExitStack() as holding:
        await run_and_lose(Wrapped(store), moment, take_over, *script, read_only=read_only)


async def test_no_tool_starts_on_a_machine_that_slept_past_its_lease(dsn, monkeypatch):
    async def take_over():
        sql(dsn, "UPDATE qi_leases SET expires = now()")
        await holding.enter_async_context(other.lease("s"))
        now = time.time  # the monotonic clock stands still in a sleep
        monkeypatch.setattr(time, "time", lambda: now() + 600)

    make = partial(PostgresStore, dsn, lease_seconds=600)
    async with make() as store, make() as other, AsyncExitStack() as holding:
        await run_and_lose(store, "before", take_over, Call("act"), read_only=True)


async def test_no_tool_starts_if_a_rival_runs_while_the_lease_is_released_to_sync():
    @asynccontextmanager
    async def lease(id):
        async with inner.lease(id):
            yield
        if not rival.requests:
            await Runtime(model=rival).run("me too", session=await Sessions(inner).open("s"))

    inner, rival, ran = MemoryStore(), ScriptedModel("Mine."), []
    store = Wrapped(inner)
    store.lease = lease
    tools = [tool(lambda: ran.append(1), name="act")]
    runtime = Runtime(model=ScriptedModel(Call("act")), tools=tools, store=store)
    with pytest.raises(Conflict):
        await runtime.run("go", session=await runtime.sessions.new(id="s"))
    assert (len(rival.requests), ran) == (1, [])


async def test_a_turn_holds_one_lease_at_a_time_on_a_store_with_a_pool():
    @asynccontextmanager
    async def lease(id):
        assert not connection.locked(), "the pool is empty"
        async with connection, inner.lease(id):
            yield

    inner, connection = MemoryStore(), asyncio.Lock()
    store, tools = Wrapped(inner), [tool(lambda: "acted", name="act")]
    store.lease = lease
    runtime = Runtime(model=ScriptedModel(Call("act"), "Done."), tools=tools, store=store)
    assert results((await runtime.run("go")).session) == ["acted"]
