"""A turn ends at its budget, with a history that any provider takes."""

import asyncio
import json
import math

import pytest
from support import never, next_messages, said

from qi_core import Budget, Compaction, Runtime, Sessions, hookimpl, tool
from qi_core.errors import ConfigError
from qi_core.models import Price
from qi_core.testing import Call, Reply, ScriptedModel

work = tool(lambda: "worked", name="work")
waits = tool(lambda: "allowed", name="waits", approval=True)
USED = {"prompt_tokens": 900, "completion_tokens": 100}
PRICE = Price(input=1000, output=1000)  # a dollar a step


def endless(name="work", usage=USED, price=PRICE):
    return ScriptedModel(*[Reply(calls=[Call(name)], usage=usage)] * 50, price=price)


EACH = pytest.mark.parametrize(
    ("budget", "named"),
    [(Budget(steps=3), "3 steps"), (Budget(tokens=2500), "2,500 tokens"), (Budget(cost=3), "$3")],
)


@EACH
async def test_a_turn_ends_at_its_budget(budget, named):
    runtime = Runtime(model=(model := endless()), tools=[work], budget=budget)
    result = await runtime.run("go")
    assert (result.status, len(model.requests), result.usage.tools) == ("limit", 3, 3)
    assert named in result.notices[-1]
    assert (await runtime.resume(result.session)).status == "limit"
    assert len(model.requests) == 3
    assert (await runtime.run("again", session=result.session)).usage.steps == 3
    assert result.session.usage().total_tokens == 6000
    await next_messages(result.session)


@EACH
async def test_a_pause_and_a_new_runtime_do_not_reset_the_budget(budget, named, store):
    def fresh():
        return Runtime(model=endless("waits"), tools=[waits], store=store)

    result = await fresh().run("go", budget=budget)
    while result.status == "paused":
        session = await Sessions(store).open(result.session.id)
        await session.decide(session.pending[0].id, allow=True)
        result = await fresh().resume(session)
    assert (result.status, result.usage.steps) == ("limit", 3)
    assert named in result.notices[-1]


async def test_a_larger_budget_counts_what_was_already_used():
    runtime = Runtime(model=endless(), tools=[work], budget=Budget(steps=9))
    session = (await runtime.run("go", budget=Budget(steps=2))).session
    assert (await runtime.resume(session, budget=Budget(steps=5))).usage.steps == 5
    assert (await runtime.resume(session)).usage.steps == 5


async def test_a_budget_keeps_the_fields_that_it_leaves_out():
    runtime = Runtime(model=endless(), tools=[work], budget=Budget(cost=4))
    session = (await runtime.run("go", budget=Budget(steps=2))).session
    assert (await runtime.resume(session, budget=Budget(seconds=600))).usage.steps == 2
    assert (await runtime.resume(session, budget=Budget(steps=9))).usage.steps == 4


async def test_a_budget_that_is_raised_during_a_pause_is_kept():
    runtime = Runtime(model=ScriptedModel(Call("waits"), "done"), tools=[waits])
    session = (await runtime.run("go", budget=Budget(steps=1))).session
    assert (await runtime.resume(session, budget=Budget(steps=2))).status == "paused"
    await session.decide(session.pending[0].id, allow=True)
    assert (await runtime.resume(session)).status == "completed"


async def test_calls_that_overlap_share_their_time():
    @tool(read_only=True)
    async def nap():
        await asyncio.sleep(0.4)

    step = Reply(calls=[Call("waits"), *[Call("nap")] * 16, Call("waits")])
    runtime = Runtime(model=ScriptedModel(step, "done"), tools=[waits, nap])
    result = await runtime.run("go", budget=Budget(seconds=6))
    for call in result.session.pending:
        await result.session.decide(call.id, allow=True)
        result = await runtime.resume(result.session)
    assert result.status == "completed"


async def test_an_answer_at_the_last_step_completes():
    runtime = Runtime(model=ScriptedModel(Call("work"), "done"), tools=[work])
    assert (await runtime.run("go", budget=Budget(steps=2))).status == "completed"


async def test_a_provider_that_counts_nothing_still_meets_a_budget():
    runtime = Runtime(model=endless(usage=None), tools=[work])
    assert (await runtime.run("go", budget=Budget(tokens=1000))).status == "limit"
    result = await runtime.run("go", budget=Budget(cost=1))
    assert (result.status, result.usage.steps) == ("limit", 1)
    assert "cost is not known" in result.notices[-1]


async def test_side_calls_count_toward_the_budget():
    class Asks:
        @hookimpl
        async def qi_tool_result(self, ctx):
            await ctx.ask("Well?")

    model = ScriptedModel(Reply(calls=[Call("work")], usage=USED), Reply("Yes.", usage=USED))
    runtime = Runtime(model=model, tools=[work], extensions=[Asks()])
    assert (await runtime.run("go", budget=Budget(tokens=2000))).status == "limit"


@pytest.mark.parametrize("unpriced", ["model", "summary model"])
async def test_a_cost_budget_needs_prices(unpriced):
    model = endless(price=None if unpriced == "model" else PRICE)
    runtime = Runtime(model=model, compaction=Compaction(model=ScriptedModel()))
    session = await runtime.sessions.new()
    with pytest.raises(ConfigError, match=r"price of test/scripted is not known\. Give"):
        await runtime.run("go", session=session, budget=Budget(cost=1))
    assert (model.requests, said(session)) == ([], [])


@pytest.mark.parametrize("stuck", [never, Call("hangs")], ids=["model", "tool"])
async def test_a_time_budget_cuts_a_step_short(stuck):
    async def hangs():
        await never()

    runtime = Runtime(model=ScriptedModel(stuck), tools=[tool(hangs)])
    result = await runtime.run("go", budget=Budget(seconds=0.2))
    assert (result.status, "budget of 0.2 s." in result.notices[-1]) == ("limit", True)
    assert (await runtime.resume(result.session)).status == "limit"  # the script has no more
    await next_messages(result.session)


@pytest.mark.slow
async def test_waiting_for_a_decision_does_not_use_the_time_budget():
    async def slow(call):
        await asyncio.sleep(2.2)
        return True

    runtime = Runtime(model=ScriptedModel(Call("waits"), "done"), tools=[waits])
    assert (await runtime.run("go", budget=Budget(seconds=2), approve=slow)).status == "completed"


async def test_running_time_before_a_pause_still_counts_after_it():
    async def slow(request):
        await asyncio.sleep(0.3)
        return Call("waits")

    runtime = Runtime(model=ScriptedModel(slow), tools=[waits])
    session = (await runtime.run("go")).session
    await session.decide(session.pending[0].id, allow=True)
    result = await runtime.resume(session, budget=Budget(seconds=0.25))
    assert result.status == "limit"
    assert "allowed" not in json.dumps([dict(entry) for entry in session.entries])


@pytest.mark.parametrize("value", [0, -1, "3", True, math.nan])
def test_a_budget_is_a_positive_number(value):
    with pytest.raises(ConfigError, match=r"Budget\.steps is"):
        Budget(steps=value)
