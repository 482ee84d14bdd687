"""Spending caps, the two hooks around each paid request, and the estimates for broken replies."""

import asyncio
import math
import socket
import sys

import pytest
from support import events_of
from support.provider import DROP, HANG, Response, anthropic, anthropic_text, chunk, piece, says
from support.strict_providers import CHAT, CLAUDE
from support.subagents import Cast, Latch, after, agent

from qi_core import Budget, Retry, Runtime, Sessions, Stop, hookimpl, tool
from qi_core.entries import CompactionFailure
from qi_core.errors import (
    ConfigError,
    HookError,
    InvalidInput,
    ModelError,
    RequestBlocked,
    StoreError,
    StoreUnavailable,
)
from qi_core.events import SideCall, StepStart, TextDelta, ToolCallDelta
from qi_core.extensions import Account, account_total, spending_cap, subagents, titles
from qi_core.models import ChatCompletions, Price
from qi_core.stores import MemoryStore, Query
from qi_core.testing import Call, Reply, ScriptedModel

PRICE = Price(input=1000, output=1000)
DOLLAR = {"prompt_tokens": 900, "completion_tokens": 100}
AT_ONCE = Retry(base_delay=0)
look = tool(lambda: "seen", name="look", read_only=True)
LOOK, DONE = Reply(calls=[Call("look")], usage=DOLLAR), Reply("Done.", usage=DOLLAR)


def priced(*script, **options):
    return ScriptedModel(*script, price=PRICE, **options)


def cap(limit, **options):
    return spending_cap(lambda ctx: Account("acme", limit), **options)


class Meter:
    """A plugin that lists the calls of both hooks, and stops the requests of some purposes."""

    def __init__(self, *stopped):
        self.stopped, self.calls, self.used = stopped, [], []

    @hookimpl
    def qi_check_request(self, purpose):
        self.calls.append(f"check {purpose}")
        return Stop("Not now.") if purpose in self.stopped else None

    @hookimpl
    async def qi_usage(self, usage, purpose):
        await asyncio.sleep(0.001)
        self.calls.append(f"used {purpose}")
        self.used.append(usage)

    @property
    def cost(self):
        return pytest.approx(sum(usage.cost for usage in self.used))


async def test_a_tenant_stops_at_its_limit_and_resumes_once_that_is_raised(store):
    limits = {"acme": 2, "other": 2}

    async def account(ctx):
        tenant = ctx.session.metadata["tenant"]
        return Account(tenant, limits[tenant])

    model = priced(DONE, LOOK, DONE, DONE)
    runtime = Runtime(model=model, tools=[look], store=store, extensions=[spending_cap(account)])
    first, second, others = [
        await runtime.sessions.new(metadata={"tenant": name}) for name in ("acme", "acme", "other")
    ]
    await runtime.run("go", session=first)
    stopped = await runtime.run("go", session=second)
    assert (stopped.status, len(model.requests)) == ("blocked", 2)
    assert stopped.notices == (
        "The spending limit of $2.00 has been reached. Raise it to continue.",
    )
    assert (await runtime.resume(second)).status == "blocked"
    assert (await runtime.run("go", session=others)).status == "completed"

    limits["acme"] = 5
    resumed = await runtime.resume(second)
    assert (resumed.status, resumed.text, resumed.usage.cost) == ("completed", "Done.", 2)
    assert [await account_total(store, name) for name in ("acme", "other", "new")] == [3, 1, 0]


async def test_a_total_is_in_no_list_and_outlives_the_tenants_sessions(store):
    runtime = Runtime(model=priced(DONE), store=store, extensions=[cap(1)])
    session = await runtime.sessions.new(metadata={"tenant": "acme"})
    await runtime.run("go", session=session)
    assert [item.id for item in (await store.list(Query(trashed=None))).items] == [session.id]
    await runtime.sessions.delete(session)
    assert (await Sessions(store).list()).items == []
    events = await events_of(runtime)
    assert events[-1].status == "blocked"
    assert not any(isinstance(event, StepStart) for event in events)


async def test_concurrent_turns_on_several_stores_lose_no_cost(factory):
    async def host():
        async with factory() as store:
            runtime = Runtime(model=priced(*[DONE] * 15), store=store, extensions=[cap(math.inf)])
            await asyncio.gather(*(runtime.run("go") for _ in range(15)))

    await asyncio.gather(host(), host(), host())
    async with factory() as store:
        assert await account_total(store, "acme") == 45


SPENDER = """
import asyncio, sys
from qi_core import Runtime
from qi_core.extensions import Account, spending_cap
from qi_core.models import Price
from qi_core.stores import JsonlStore, PostgresStore, SqliteStore
from qi_core.testing import Reply, ScriptedModel

async def main():
    replies = [Reply("Done.", usage={"prompt_tokens": 1000})] * 100
    model = ScriptedModel(*replies, price=Price(input=1000, output=1000))
    async with globals()[sys.argv[1]](sys.argv[2]) as store:
        cap = spending_cap(lambda ctx: Account("acme", 60))
        runtime = Runtime(model=model, store=store, extensions=[cap])
        while (await runtime.run("go")).status == "completed":
            pass
    print(len(model.requests))

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("factory", ["jsonl", "sqlite", "postgres"], indirect=True)
async def test_processes_overshoot_by_only_their_requests_under_way(factory, store):
    command = [sys.executable, "-c", SPENDER, factory.func.__name__, str(factory.args[0])]
    hosts = [await asyncio.create_subprocess_exec(*command, stdout=-1) for _ in range(3)]
    paid = sum([int((await host.communicate())[0]) for host in hosts])
    assert 60 <= paid <= 62
    assert await account_total(store, "acme") == paid


class Flaky(MemoryStore):
    """A store whose next update fails, before or after it has taken effect."""

    fails = None

    async def update(self, id, changes, *, only_if=None):
        fails, self.fails = self.fails, None
        header = None if fails == "before" else await super().update(id, changes, only_if=only_if)
        if fails:
            raise StoreUnavailable("The database is away.")
        return header


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_cost_whose_write_failed_counts_exactly_once(when):
    ledgers = Flaky()
    runtime = Runtime(model=priced(DONE, DONE), extensions=[cap(1, store=ledgers)])
    session = await runtime.sessions.new()
    ledgers.fails = when
    with pytest.raises(StoreUnavailable):
        await runtime.run("go", session=session)
    assert session.usage().cost == 1
    assert (await runtime.resume(session)).text == "Done."
    assert (await runtime.run("again", session=session)).status == "blocked"
    assert await account_total(ledgers, "acme") == 1


async def test_a_session_with_the_id_of_a_total_is_not_taken_for_it():
    store = MemoryStore()
    await Runtime(model=priced(DONE), store=store, extensions=[cap(5)]).run("go")
    [ledger] = (await store.list(Query(owner="_spending"))).items
    runtime = Runtime(model=(model := priced(DONE)), extensions=[cap(5)])
    header = {"type": "session", "version": 2, "id": ledger.id}  # as another program may write
    await runtime.sessions.store.create(header, [], summary={})
    with pytest.raises(StoreError, match="remove it here with"):
        await runtime.run("go")
    assert model.requests == []


async def test_a_model_with_no_price_is_refused_and_a_free_one_is_not():
    model = ScriptedModel(DONE)
    result = await Runtime(model=model, extensions=[cap(5)]).run("go")
    assert (result.status, model.requests) == ("blocked", [])
    assert "The price of test/scripted is not known" in result.notices[-1]
    free = ScriptedModel(DONE, price=Price(input=0, output=0))
    assert (await Runtime(model=free, extensions=[cap(5)]).run("go")).status == "completed"


async def test_a_reply_that_its_provider_does_not_count_is_not_free():
    runtime = Runtime(model=priced("Some words."), extensions=[cap(5), meter := Meter()])
    result = await runtime.run("go")
    assert result.usage.cost is None
    assert meter.used[0].estimated
    assert await account_total(runtime.sessions.store, "acme") == meter.used[0].cost > 0


@pytest.mark.parametrize("account", [lambda ctx: None, lambda ctx: Account("", 1)])
async def test_a_failing_account_function_stops_the_request(account):
    model = priced(DONE)
    with pytest.raises(HookError, match="spending_cap"):
        await Runtime(model=model, extensions=[spending_cap(account)]).run("go")
    assert model.requests == []


async def test_the_account_that_was_checked_pays():
    accounts, store = [Account("acme", 5)], MemoryStore()
    plugin = spending_cap(lambda ctx: accounts.pop())  # a second call would fail
    result = await Runtime(model=priced(DONE), store=store, extensions=[plugin]).run("go")
    assert (result.status, await account_total(store, "acme")) == ("completed", 1)


async def test_a_host_can_tell_a_cap_from_a_content_filter():
    account, store = Account("acme", 2), MemoryStore()
    model = priced(Reply("No", usage=DOLLAR, finish_reason="content_filter"), DONE)
    runtime = Runtime(model=model, store=store, extensions=[spending_cap(lambda ctx: account)])
    seen = [((await runtime.run("go")).status, await account.is_at_limit(store)) for _ in range(3)]
    assert seen == [("blocked", False), ("completed", True), ("blocked", True)]


@pytest.mark.parametrize("limit", [-1, math.nan, "5", None, True])
def test_a_limit_must_be_a_number(limit):
    with pytest.raises(InvalidInput, match="Give US dollars"):
        Account("acme", limit)
    with pytest.raises(ConfigError, match="a function"):
        spending_cap(limit)


async def test_a_subagent_spends_from_the_same_account_with_no_lag():
    start = Reply(calls=[agent("child")], usage=DOLLAR)
    model = Cast(start, DONE, child=[LOOK, LOOK, LOOK], price=PRICE)
    plugin = spending_cap(lambda ctx: Account(ctx.session.metadata["tenant"], 3))
    async with Runtime(model=model, tools=[look], extensions=[subagents(), plugin]) as runtime:
        session = await runtime.sessions.new(metadata={"tenant": "acme"})
        result = await runtime.run("go", session=session)
    assert (result.status, result.usage.cost) == ("blocked", 3)
    assert (len(model["lead"]), len(model["child"])) == (1, 2)


async def test_each_paid_request_is_checked_and_then_reported():
    async def ask(ctx):
        return await ctx.ask("Well?")

    cut = Reply("Cut", usage=DOLLAR, finish_reason="length")
    asks = Reply(calls=[Call("ask")], usage=DOLLAR)
    model = priced(ModelError("Busy.", retryable=True), cut, asks, *[DONE] * 4)
    meter = Meter()
    runtime = Runtime(model=model, tools=[tool(ask, name="ask")], extensions=[meter], retry=AT_ONCE)
    session = (await runtime.run("word " * 500)).session
    await runtime.run("more", session=session)
    await runtime.compact(session)
    purposes = ["step", "step", "plugin", "step", "step", "summary"]
    paid = [f"{hook} {purpose}" for purpose in purposes for hook in ("check", "used")]
    assert meter.calls == ["check step", *paid]
    assert (session.usage().cost, session.usage().estimated) == (meter.cost, False)


async def test_a_cut_reply_stands_if_its_retry_is_stopped():
    model = priced(Reply("Cut", usage=DOLLAR, finish_reason="length"), DONE)
    result = await Runtime(model=model, extensions=[cap(1)]).run("go")
    assert (result.status, result.text, result.usage.llm_calls) == ("limit", "Cut", 1)
    assert "spending limit" in result.notices[0]


async def test_a_stopped_title_leaves_the_turn_alone():
    meter = Meter("plugin")
    result = await Runtime(model=priced(DONE), extensions=[titles(), meter]).run("go")
    assert (result.status, result.session.title, result.notices) == ("completed", "", ())
    assert "check plugin" in meter.calls


async def test_a_hooks_stopped_question_ends_the_turn_as_blocked():
    class Reviewer:
        @hookimpl
        async def qi_turn_end(self, ctx):
            await ctx.ask("Is it good?")

    result = await Runtime(model=priced(DONE), extensions=[Reviewer(), cap(1)]).run("go")
    assert (result.status, result.text) == ("blocked", "Done.")


class FailsOnSummaries:
    @hookimpl
    def qi_check_request(self, purpose):
        if purpose == "summary":
            raise StoreUnavailable("Not now.")


@pytest.mark.parametrize("guard", [Meter("summary"), FailsOnSummaries()])
async def test_a_stopped_summary_at_the_end_of_a_turn_is_no_failure(guard):
    model = priced("First.", "word " * 2900, context_window=8000)
    runtime = Runtime(model=model, extensions=[guard])
    session = (await runtime.run("word " * 2200)).session
    result = await runtime.run("more", session=session)
    assert (result.status, result.notices[-1]) == ("completed", "No summary was made. Not now.")
    assert not any(isinstance(entry.view, CompactionFailure) for entry in session.entries)


async def test_a_turn_that_needs_a_stopped_summary_is_blocked_until_it_is_allowed():
    meter = Meter("summary")
    model = priced("word " * 3000, "Summary.", "Done.", context_window=8000)
    runtime = Runtime(model=model, extensions=[meter])
    session = (await runtime.run("word " * 1000)).session
    with pytest.raises(RequestBlocked, match="Not now"):
        await runtime.compact(session)
    result = await runtime.run("word " * 2000, session=session)
    assert (result.status, result.notices[-1]) == ("blocked", "Not now.")
    meter.stopped = ()
    assert (await runtime.resume(session)).text == "Done."


async def test_keepalives_end_at_the_cap_and_an_aborted_one_counts():
    model = priced(*[DONE] * 9)
    async with Runtime(model=model, keepalive=0.01, extensions=[meter := Meter(), cap(3)]) as host:
        session = (await host.run("go")).session
        while meter.calls.count("check keepalive") < 3:
            await asyncio.sleep(0.01)
    assert (len(model.requests), session.usage().cost) == (3, 3)

    model = priced(DONE, latch := Latch())
    async with Runtime(model=model, keepalive=0.01, extensions=[meter := Meter()]) as host:
        session = (await host.run("go")).session
        await latch.reached.wait()
    assert (session.usage().cost, session.usage().estimated) == (meter.cost, True)


# Estimates


async def abort_at(kind, runtime, provider=None):
    async with runtime.stream("word " * 400) as run:
        async for event in run:
            if isinstance(event, kind):
                while provider and not provider.requests:
                    await asyncio.sleep(0.01)
                run.abort()
        return await run.result()


async def test_an_aborted_reply_counts_with_the_providers_own_input(makers, provider):
    provider.will(Response([*anthropic(anthropic_text("word " * 40)).parts[:3], HANG]))
    runtime = Runtime(model=makers.model(CLAUDE, price=PRICE), extensions=[cap(5)])
    result = await abort_at(TextDelta, runtime)
    usage = (await runtime.sessions.open(result.session.id)).usage()
    assert usage == result.usage
    assert (usage.prompt_tokens, usage.cache_read_tokens, usage.completion_tokens) == (150, 40, 50)
    assert (usage.cost, usage.estimated, usage.llm_calls) == (0.2, True, 1)
    assert await account_total(runtime.sessions.store, "acme") == 0.2


@pytest.mark.parametrize(
    ("parts", "kind", "writes"),
    [([], StepStart, False), ([piece("look", '{"a": "some', index=0)], ToolCallDelta, True)],
)
async def test_an_abort_before_any_text_counts_too(makers, provider, parts, kind, writes):
    provider.will(Response([*parts, HANG]))
    runtime = Runtime(model=makers.model(CHAT, price=PRICE), extensions=[meter := Meter()])
    result = await abort_at(kind, runtime, provider)
    usage = result.usage
    assert (result.status, usage.estimated, usage.steps, usage.llm_calls) == ("aborted", True, 0, 1)
    assert (usage.prompt_tokens >= 400, usage.completion_tokens > 0) == (True, writes)
    assert usage.cost == meter.cost


async def test_a_try_that_broke_off_counts_and_can_reach_the_cap(makers, provider):
    broken = Response([chunk(content="word " * 400), DROP])
    provider.will(broken, says("Done.", usage=DOLLAR), broken)
    runtime = Runtime(model=makers.model(CHAT, price=PRICE), extensions=[cap(2)], retry=AT_ONCE)
    events = await events_of(runtime)
    [lost] = [event for event in events if isinstance(event, SideCall)]
    assert (lost.purpose, lost.usage.completion_tokens) == ("broken_reply", 500)
    assert events[-1].usage.cost == pytest.approx(1 + lost.usage.cost)
    assert events[-1].usage.estimated

    result = await runtime.run("go")
    assert (result.status, result.text, len(provider.requests)) == ("blocked", "", 3)


async def test_the_events_of_an_interrupted_turn_add_up_to_its_cost(makers, provider):
    provider.will(Response([chunk(content="Half"), DROP]), Response([chunk(content="Also"), HANG]))
    runtime = Runtime(model=makers.model(CHAT, price=PRICE), retry=AT_ONCE)
    costs = []
    async with runtime.stream("go") as run:
        async for event in run:
            if isinstance(event, TextDelta) and event.text == "Also":
                run.abort()
            elif isinstance(event, SideCall):
                costs.append(event.usage.cost)
    assert (event.text, len(costs), event.usage.cost) == ("Also", 2, pytest.approx(sum(costs)))


async def test_an_estimate_counts_toward_the_turns_budget(makers, provider):
    provider.will(Response([chunk(content="word " * 400), DROP]))
    runtime = Runtime(model=makers.model(CHAT, price=PRICE), retry=Retry(max_retries=0))
    session = await runtime.sessions.new()
    with pytest.raises(ModelError):
        await runtime.run("go", session=session, budget=Budget(cost=0.4))
    assert (await runtime.resume(session)).status == "limit"


async def test_a_title_that_outlasts_its_turn_counts():
    title = Latch()

    async def answer(request):
        is_title = "title" in str(request.messages[0])
        return await (title if is_title else after(title.reached, DONE))(request)

    runtime = Runtime(model=priced(answer, answer), extensions=[titles(), meter := Meter()])
    result = await runtime.run("go")
    assert (result.status, result.usage.llm_calls, result.usage.estimated) == ("completed", 2, True)
    assert result.usage.cost == meter.cost
    assert result.usage.cost > 1


async def test_an_estimate_with_no_price_leaves_the_reported_cost_known():
    title = Latch()

    async def answer(request):
        is_title = "title" in str(request.messages[0])
        reply = Reply("Done.", usage={**DOLLAR, "cost": 0.25})
        return await (title if is_title else after(title.reached, reply))(request)

    model = ScriptedModel(*[answer] * 4, provider="openrouter", name="acme/new")
    runtime = Runtime(model=model, extensions=[titles()], budget=Budget(cost=1))
    session = (await runtime.run("go")).session
    result = await runtime.run("more", session=session)
    usage, [info] = session.usage(), (await runtime.sessions.list()).items
    assert (result.status, usage.cost, usage.estimated, info.cost) == ("completed", 0.5, True, 0.5)


async def test_a_request_that_times_out_counts(makers, provider):
    provider.will(Response([HANG]))
    retry = Retry(max_retries=0, idle_timeout=3)
    runtime = Runtime(model=makers.model(CHAT, price=PRICE), extensions=[cap(5)], retry=retry)
    session = await runtime.sessions.new()
    with pytest.raises(ModelError, match="sent nothing"):
        await runtime.run("word " * 400, session=session)
    assert (session.usage().cost, session.usage().estimated) == (0.505, True)
    assert await account_total(runtime.sessions.store, "acme") == 0.505


@pytest.mark.parametrize("is_aborted", [True, False], ids=["aborted", "timed-out"])
async def test_a_request_that_never_left_is_free(makers, provider, is_aborted):
    async def slow_key():
        await asyncio.Event().wait()

    model = makers.model(CHAT, price=PRICE, api_key=slow_key)
    retry = Retry(max_retries=0, idle_timeout=300 if is_aborted else 0.2)
    runtime = Runtime(model=model, extensions=[meter := Meter()], retry=retry)
    if is_aborted:
        assert (await abort_at(StepStart, runtime)).usage.llm_calls == 0
    else:
        with pytest.raises(ModelError, match="sent nothing"):
            await runtime.run("go")
    assert (meter.calls, provider.requests) == (["check step"], [])


async def test_a_request_that_never_connected_is_free():
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it never answers the TLS handshake
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/v1"
        model = ChatCompletions("m", base_url=url, price=PRICE)
        retry = Retry(max_retries=0, idle_timeout=1)
        with pytest.raises(ModelError, match="sent nothing"):
            await Runtime(model=model, extensions=[meter := Meter()], retry=retry).run("go")
    assert meter.calls == ["check step"]


async def test_a_subagents_estimate_marks_its_parents_usage():
    model = Cast(Reply(calls=[agent("child")], usage=DOLLAR), child=[latch := Latch()], price=PRICE)
    runtime = Runtime(model=model, extensions=[subagents(), meter := Meter()])
    async with runtime, runtime.stream("go") as run:
        await latch.reached.wait()
        run.abort()
        usage = (await run.result()).usage
    assert (usage.estimated, usage.llm_calls, usage.cost) == (True, 2, meter.cost)


@pytest.mark.parametrize("reply", [DONE, LOOK])
async def test_an_abort_waits_for_the_usage_hook_and_keeps_the_counts(reply):
    latch, finished = Latch(), []

    class Slow:
        @hookimpl
        async def qi_usage(self, usage):
            await latch(None)
            finished.append(usage.cost)

    runtime = Runtime(model=priced(reply), tools=[look], extensions=[Slow()])
    async with runtime.stream("go") as run:
        await latch.reached.wait()
        run.abort()
        await asyncio.sleep(0.01)
        latch.open.set()
        result = await run.result()
    assert (finished, result.text) == ([1], reply.text)
    assert (result.usage.cost, result.usage.estimated, result.usage.tools) == (1, False, 0)
