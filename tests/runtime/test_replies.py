"""Output limits, waiting, and the settings for retries and thinking."""

import asyncio

import pytest
from support import events_of, never, said
from support.provider import DROP, Response, anthropic, anthropic_text, chunk, gemini, refusal, says

from qi_core import Limits, Retry, Runtime, load_runtime, tool
from qi_core.errors import ConfigError, ModelError
from qi_core.models import ChatCompletions, LiteLLM
from qi_core.testing import Call, Reply, ScriptedModel

CUT = Reply("Half", finish_reason="length", usage={"prompt_tokens": 9, "completion_tokens": 50})


@pytest.mark.parametrize(
    ("window", "limits", "expected"),
    [
        (200_000, None, [8000, 64_000]),
        (16_000, None, [2000, 14_391]),
        (None, None, [None, 64_000]),
        (None, Limits(reply_tokens=50, long_reply_tokens=900), [50, 900]),
    ],
)
async def test_a_cut_reply_is_retried_with_the_higher_limit(window, limits, expected):
    model = ScriptedModel(CUT, Reply("Whole", usage={"prompt_tokens": 9}), context_window=window)
    runtime = Runtime(model=model, limits=limits)
    events = await events_of(runtime, session=(session := await runtime.sessions.new()))
    assert [request.max_tokens for request in model.requests] == expected
    assert model.requests[0].messages == model.requests[1].messages
    assert [event.kind for event in events][3:6] == ["text_delta", "retrying", "text_delta"]
    used = events[-1].usage
    assert (said(session), used.steps, used.llm_calls, used.total_tokens) == (
        ["go", "Whole"],
        1,
        2,
        68,
    )


async def test_a_cut_reply_is_retried_only_once():
    result = await Runtime(model=(model := ScriptedModel(CUT, CUT, "never"))).run("go")
    assert (result.text, len(model.requests), "cut off" in result.notices[0]) == ("Half", 2, True)


async def test_the_calls_of_a_cut_reply_do_not_run_twice():
    ran = []
    call = Call("note", {"n": 1})
    model = ScriptedModel(
        Reply(calls=[call, Call("note", '{"n"')], finish_reason="length"), call, "ok"
    )
    await Runtime(model=model, tools=[tool(lambda n: ran.append(n), name="note")]).run("go")
    assert ran == [1]


async def test_an_abort_during_the_retry_keeps_the_cut_text():
    async with Runtime(model=ScriptedModel(CUT, never)).stream("go") as run:
        async for event in run:
            if event.kind == "retrying":
                run.abort()
    usage = run.session.usage()  # 59 tokens of the cut reply, and an estimate of 6 for the retry
    assert (said(run.session), usage.total_tokens, usage.estimated) == (["go", "Half"], 65, True)


async def test_thinking_gets_room_but_never_past_the_window():
    model = ScriptedModel(Reply("a", usage={"prompt_tokens": 165_000}), "b", context_window=200_000)
    model.reasoning = True
    runtime = Runtime(model=model, thinking="high", thinking_budgets={"high": 32_000})
    await runtime.run("q", session=(await runtime.run("q")).session)
    first, second = (request.max_tokens for request in model.requests)
    assert (first, 30_000 < second < 35_000) == (40_000, True)


async def test_the_cut_reply_stands_if_the_higher_limit_is_refused():
    model = ScriptedModel(CUT, ModelError("max_tokens is too large", status=400))
    events = await events_of(Runtime(model=model))
    assert [event.kind for event in events][3:6] == ["text_delta", "retrying", "text_delta"]
    assert (events[-1].text, events[-1].usage.total_tokens) == ("Half", 59)


@pytest.mark.parametrize(
    ("name", "options", "field", "expected"),
    [
        ("gpt-4o", {}, "max_tokens", [8000, 16_384]),
        ("gpt-5", {}, "max_completion_tokens", [16_000, 64_000]),
        ("m", {"max_tokens": 20_000}, "max_tokens", [20_000]),
    ],
)
async def test_the_output_limit_is_sent_in_the_field_that_the_model_takes(
    provider, name, options, field, expected
):
    provider.will(*[says("Half", finish="length")] * 2)
    await Runtime(model=ChatCompletions(name, base_url=provider.url, options=options)).run("go")
    assert [request.body[field] for request in provider.requests] == expected


async def test_waiting_notices_come_only_until_the_first_token():
    heard = asyncio.Event()

    class Slow(ScriptedModel):
        async def stream(self, request):
            yield {"choices": [{"delta": {"role": "assistant"}}]}
            await heard.wait()
            yield {"choices": [{"delta": {"content": "a"}}]}
            await asyncio.sleep(0.6)
            yield {"choices": [{"finish_reason": "stop"}]}

    assert Retry().wait_notices == (10, 30, 60)
    retry = Retry(wait_notices=[0.02, 0, 0.01, 0.6])
    async with Runtime(model=Slow(), retry=retry).stream("go") as run:
        async for event in run:
            if event.kind == "notice" and "0.02" in event.text:
                heard.set()
        notices = (await run.result()).notices
    assert [notice.rpartition("after ")[2] for notice in notices] == ["0.01 s.", "0.02 s."]


@pytest.mark.parametrize(
    ("retry", "refused", "broken"),
    [
        ({"maxRetries": 1}, 2, 2),
        ({"enabled": False}, 1, 1),
        ({"maxRetries": 2, "provider": {"maxRetries": 0}}, 1, 3),
        ({"enabled": False, "provider": {"maxRetries": 2}}, 3, 1),
    ],
)
async def test_requests_and_streams_have_their_own_tries(
    endpoint, configure, retry, refused, broken
):
    configure(settings={"retry": {"baseDelayMs": 0, **retry}})
    for failure, tries in (
        (refusal(500, "Down."), refused),
        (Response([chunk(content="a"), DROP]), broken),
    ):
        endpoint.requests.clear()
        endpoint.answer = lambda body, failure=failure: failure
        async with load_runtime(auto_title=False) as runtime:
            with pytest.raises(ModelError):
                await runtime.run("go")
        assert len(endpoint.requests) == tries


async def test_the_longest_delay_is_a_setting(endpoint, configure):
    configure(settings={"retry": {"maxRetryDelayMs": 1000}})
    endpoint.will(refusal(429, "Slow down.", retry_after="2"))
    async with load_runtime(auto_title=False) as runtime:
        with pytest.raises(ModelError, match="wait of 2 s"):
            await runtime.run("go")


@pytest.mark.usefixtures("closes_litellm")
@pytest.mark.parametrize(("limit", "expected"), [(None, (20_000, 28_000)), (9000, (7976, 9000))])
async def test_a_thinking_budget_leaves_room_for_the_answer(provider, configure, limit, expected):
    models = [{"id": "claude-sonnet-4-5", "maxTokens": limit}]
    own = {"baseUrl": provider.url, "api": "anthropic-messages", "models": models}
    configure(models={"providers": {"own": own}}, settings={"thinkingBudgets": {"high": 20_000}})
    provider.will(anthropic(anthropic_text("a")))
    async with load_runtime(model="own/claude-sonnet-4-5", auto_title=False) as runtime:
        await runtime.run("go", thinking="high")
    body = provider.last.body
    assert (body["thinking"]["budget_tokens"], body["max_tokens"]) == expected


@pytest.mark.usefixtures("closes_litellm")
async def test_a_thinking_budget_reaches_gemini(provider):
    provider.will(gemini({"text": "a"}))
    model = LiteLLM("gemini/gemini-2.5-flash", api_base=provider.url, api_key="k")
    await Runtime(model=model, thinking="low", thinking_budgets={"low": 3000}).run("go")
    assert provider.last.body["generationConfig"]["thinkingConfig"]["thinkingBudget"] == 3000


@pytest.mark.parametrize("compat", [{}, {"thinkingTokenBudgetField": "thinking_budget"}])
async def test_a_compatible_server_gets_a_budget_only_in_a_named_field(provider, configure, compat):
    own = {"baseUrl": provider.url, "compat": compat, "models": [{"id": "m", "reasoning": True}]}
    configure(models={"providers": {"own": own}}, settings={"thinkingBudgets": {"medium": 3000}})
    provider.will(says("a"))
    async with load_runtime(model="own/m", auto_title=False) as runtime:
        await runtime.run("go")
    fields = [name for name, value in provider.last.body.items() if str(value) == "3000"]
    assert fields == [*compat.values()]


async def test_each_model_has_its_own_thinking_level_until_one_is_chosen(provider, configure):
    models = [{"id": name, "reasoning": True} for name in "abc"]
    settings = {"modelThinkingLevels": {"own/a": "high", "b": "low"}, "autoTitle": False}
    configure(
        models={"providers": {"own": {"baseUrl": provider.url, "models": models}}},
        settings=settings,
    )
    provider.answer = lambda body: says("ok")
    for model, level in [("a", None), ("b", None), ("c", None), ("c", "medium"), ("a", None)]:
        async with load_runtime() as runtime:
            session = await runtime.sessions.latest()
            await runtime.run("go", session=session, model=f"own/{model}", thinking=level)
    efforts = [request.body["reasoning_effort"] for request in provider.requests]
    assert efforts == ["high", "low", "medium", "medium", "medium"]


async def test_reply_that_trickles_for_ever_meets_the_total_deadline():
    class Trickles(ScriptedModel):
        async def stream(self, request):
            self.requests.append(request)
            while True:
                yield chunk(content="a")
                await asyncio.sleep(0.005)

    retry = Retry(total_timeout=0.05, max_retries=1, base_delay=0)
    with pytest.raises(ModelError, match=r"did not finish its reply in 0\.05 s"):
        await Runtime(model=(model := Trickles()), retry=retry).run("go")
    assert len(model.requests) == 2
    with pytest.raises(ConfigError, match="total_timeout"):
        Retry(total_timeout=0)
