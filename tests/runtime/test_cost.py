"""Usage and cost, of steps, turns, sessions and side calls."""

import pytest
from support import events_of, never
from support.provider import anthropic, anthropic_text, says

from qi_core import Runtime, Sessions, hookimpl, load_runtime, tool
from qi_core.errors import ConfigError
from qi_core.models import ChatCompletions, LiteLLM, Price
from qi_core.testing import Call, Reply, ScriptedModel

PRICE = Price(input=10, output=50, cache_read=1, cache_write=12.5)
CACHED = {"cached_tokens": 600, "cache_write_tokens": 200}
USED = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": CACHED}
COST, SAVING = (200 * 10 + 600 * 1 + 200 * 12.5 + 100 * 50) / 1e6, (600 * 9 - 200 * 2.5) / 1e6


async def test_cost_adds_up_over_steps_side_calls_and_summaries(store):
    class Asks:
        @hookimpl
        async def qi_input(self, ctx):
            await ctx.ask("A title?")

    plain, calling = Reply("text", usage=USED), Reply(calls=[Call("nop")], usage=USED)
    model = ScriptedModel(plain, calling, plain, plain, price=PRICE)
    runtime = Runtime(model=model, tools=[tool(lambda: "", name="nop")], extensions=[Asks()])
    session = await Sessions(store).new()
    events = await events_of(runtime, session=session)
    steps = [event.usage for event in events if event.kind == "step_end"]
    assert [(usage.cost, usage.cache_saving) for usage in steps] == [
        pytest.approx((COST, SAVING))
    ] * 2
    assert events[-1].usage.cost == pytest.approx(3 * COST)
    await runtime.compact(session)
    used = (await Sessions(store).open(session.id)).usage()
    assert (used.steps, used.llm_calls, used.cache_write_tokens) == (2, 4, 800)
    assert (used.cost, used.cache_saving) == pytest.approx((4 * COST, 4 * SAVING))


@pytest.mark.parametrize(("price", "usage"), [(None, USED), (PRICE, None)])
async def test_no_price_or_no_count_is_unknown_and_never_free(price, usage):
    priced = ScriptedModel(Reply("a", usage=USED), price=PRICE)
    other = ScriptedModel(Reply("a", usage=usage), price=price)
    session = (await Runtime(model=priced).run("q")).session
    result = await Runtime(model=other).run("q", session=session)
    assert (result.usage.cost, session.usage().cost, session.usage().cache_saving) == (None,) * 3
    assert session.usage(session.entries[:3]).cost == pytest.approx(COST)


async def test_an_interrupted_reply_does_not_make_the_cost_unknown():
    class Stalls(ScriptedModel):
        async def stream(self, request):
            yield {"choices": [{"delta": {"content": "Half"}}]}
            await never()

    async with Runtime(model=Stalls(price=PRICE)).stream("go") as run:
        async for event in run:
            if event.kind == "text_delta":
                run.abort()
    estimate = run.session.usage().cost
    assert estimate > 0
    await Runtime(model=ScriptedModel(Reply("a", usage=USED), price=PRICE)).run(
        "q", session=run.session
    )
    assert run.session.usage().cost == pytest.approx(COST + estimate)


@pytest.mark.parametrize(
    ("name", "prompt", "rates"),
    [("gpt-4o", 1000, (2.5, 10)), ("gpt-5.4", 1000, (2.5, 15)), ("gpt-5.4", 300_000, (5, 22.5))],
)
async def test_prices_come_from_the_table_with_their_tiers(provider, name, prompt, rates):
    provider.will(says("a", usage={"prompt_tokens": prompt, "completion_tokens": 10}))
    result = await Runtime(model=ChatCompletions(name, base_url=provider.url)).run("q")
    assert result.usage.cost == pytest.approx((prompt * rates[0] + 10 * rates[1]) / 1e6)


async def test_an_alias_has_the_window_of_the_model_that_it_stands_for():
    model = LiteLLM("anthropic/claude-sonnet-latest")
    assert (await Runtime(model=model).preview()).window >= 200_000


@pytest.mark.usefixtures("closes_litellm")
async def test_anthropics_cache_reads_and_writes_have_their_own_prices(provider):
    provider.will(anthropic(anthropic_text("a")))
    model = LiteLLM("anthropic/claude-sonnet-4-5", api_base=provider.url, api_key="k")
    used = (await Runtime(model=model).run("q")).usage
    assert used.cost == pytest.approx((100 * 3 + 40 * 0.3 + 10 * 3.75 + 7 * 15) / 1e6)


async def test_models_json_wins_over_the_table(provider, configure):
    cost = {"input": 10, "output": 50, "cacheRead": 1, "cacheWrite": 12.5}
    models = [{"id": "gpt-4o", "cost": cost, "contextWindow": 50_000}]
    configure(models={"providers": {"own": {"baseUrl": provider.url, "models": models}}})
    provider.will(says("a", usage=USED))
    async with load_runtime(model="own/gpt-4o", auto_title=False) as runtime:
        assert (await runtime.run("q")).usage.cost == pytest.approx(COST)
        assert (await runtime.preview()).window == 50_000


@pytest.mark.parametrize("wrong", [-1, "3", float("nan")])
def test_a_price_is_a_number(wrong):
    with pytest.raises(ConfigError, match=r"Price\.input"):
        Price(input=wrong, output=1)
