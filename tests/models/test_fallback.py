"""`FallbackModel`, on two servers that speak different protocols and enforce their rules."""

import asyncio
import io
import itertools
import json

import pypdf
import pytest
from support import events_of, png
from support.provider import DROP, HANG, Provider, Response, anthropic, anthropic_text, refusal
from support.strict_providers import CHAT, CLAUDE, GEMINI, GPT, KEY, Makers, Say, Think, Use
from support.subagents import agent as delegate
from support.transports import agent

from qi_core import (
    Attachment,
    Budget,
    Prompt,
    Retry,
    Runtime,
    hookimpl,
    load_runtime,
    tool,
)
from qi_core.errors import AuthenticationFailed, ConfigError, ContextOverflow, ModelError
from qi_core.events import Compacted, FallingBack, Retrying, SideCall, StepEnd, StepStart, TextDelta
from qi_core.extensions import Account, account_total, spending_cap, subagents
from qi_core.models import FallbackModel, Price
from qi_core.stores import MemoryStore
from qi_core.testing import Call, RecordingModel, ReplayModel, Reply, ScriptedModel

CHEAP, DEAR = Price(input=1000, output=0), Price(input=10_000, output=0)
USED = {"prompt_tokens": 1000}
STARTED = anthropic(anthropic_text("Half a")).parts[:3]
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@pytest.fixture
def backup():
    """A second strict provider."""
    strict = Makers(server := Provider())
    yield strict
    server.close()
    assert strict.refused == []


def down():
    return ModelError("It is down.", status=503, retryable=True)


def scripted(name, *script, **options):
    return ScriptedModel(*script, name=name, **options)


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def posted(makers):
    return [request for request in makers.provider.requests if request.body]


@pytest.mark.parametrize(
    "outage",
    [
        refusal(500, "Oops"),
        refusal(529, "Overloaded"),
        refusal(429, "Slow down", retry_after="600"),
        Response([DROP]),
        Response([HANG]),
        Response([*STARTED, DROP]),
        Response([*STARTED, OVERLOADED]),
    ],
    ids=["500", "529", "429", "dropped", "silent", "broken", "error-in-stream"],
)
async def test_an_outage_moves_the_request_on_at_once(makers, backup, outage):
    first, second = (
        makers.model(CLAUDE, context_window=99_000, price=CHEAP),
        backup.model(GPT, price=DEAR),
    )
    makers.provider.will(outage)
    retry = Retry(base_delay=0, max_delay=1000, idle_timeout=3 if HANG in outage.parts else 300)
    async with FallbackModel(first, second) as model, Runtime(model=model, retry=retry) as runtime:
        session = await runtime.sessions.new()
        events = await events_of(runtime, session=session)
        later = await events_of(runtime, session=session)

    names = [f"anthropic-compatible/{CLAUDE}", f"openai-compatible/{GPT}"]
    [moved], [end] = of(FallingBack, events), of(StepEnd, events)
    assert [moved.from_model, moved.to_model] == names
    assert CLAUDE in moved.reason
    after = events[events.index(moved) - 1 :]
    assert (type(after[0]), after[0].delay) == (Retrying, 0)
    assert "".join(delta.text for delta in of(TextDelta, after)) == end.text == "ok"
    assert (end.model, end.usage.cost) == (names[1], 1.5)
    # A silent request counts by our own estimate of its input.
    lost = 0.15 if len(outage.parts) > 1 else 0.006 if HANG in outage.parts else 0
    assert events[-1].usage.cost == pytest.approx(1.5 + lost)
    assert session.entries[-1].view.model == names[1]
    assert (of(StepStart, later)[0].model, len(posted(makers))) == (names[1], 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *itertools.permutations([CLAUDE, GPT, GEMINI], 2),
        ("claude-haiku-4-5", CHAT),
        (GPT, "claude-haiku-4-5"),
    ],
)
async def test_a_tool_loop_with_thinking_goes_there_and_back(makers, backup, first, second):
    def step(thought):
        return [Think(thought), Use("read", {"path": "a"})]

    makers.will(step("first thought"), step("third thought"), [Think("last"), Say("Done.")])
    backup.will(step("second thought"), step("fourth thought"))
    answer, numbers = makers.provider.answer, itertools.count()
    makers.provider.answer = lambda body: (
        refusal(503, "Down") if body and next(numbers) % 2 else answer(body)
    )
    model = FallbackModel(makers.model(first), backup.model(second), cooldown=0)
    async with model, agent(model, thinking="high") as runtime:
        events = await events_of(runtime)

    answered = [end.model.partition("/")[2] for end in of(StepEnd, events)]
    assert (answered, events[-1].text) == ([first, second, first, second, first], "Done.")
    to_first, to_second = (json.dumps(posted(side)[-1].body) for side in (makers, backup))
    assert "first thought" not in to_second
    assert "second thought" not in to_first
    own_id = {"claude": "toolu_1", "gpt": "call_fc_2", "gemini": '"g_1"'}[first.partition("-")[0]]
    assert (own_id in to_first, own_id in to_second) == (True, False)


@pytest.mark.parametrize(
    "response",
    [refusal(400, "Bad"), refusal(401, "Who?"), refusal(400, "prompt is too long")],
    ids=["bad-request", "bad-key", "overflow"],
)
async def test_other_failures_do_not_move_on(makers, backup, response):
    makers.provider.will(response)
    model = FallbackModel(makers.model(CLAUDE, context_window=99_000), backup.model(GPT))
    with pytest.raises(ModelError, match=f"answered {response.status}"):
        await agent(model).run("go")
    assert posted(backup) == []


async def test_a_content_filter_does_not_move_on():
    second = scripted("b")
    model = FallbackModel(scripted("a", Reply("No", finish_reason="content_filter")), second)
    assert ((await agent(model).run("go")).status, second.requests) == ("blocked", [])


async def test_if_all_fail_each_is_retried_and_named_without_its_key(makers, backup):
    makers.provider.answer = lambda body: refusal(500, f"Broken for {KEY}")
    backup.provider.answer = lambda body: refusal(503, "Away for sk-the-second-secret")
    model = FallbackModel(makers.model(CLAUDE), backup.model(GPT, api_key="sk-the-second-secret"))
    with pytest.raises(ModelError, match=f"{CLAUDE} .* 500.*{GPT} .* 503") as raised:
        await agent(model).run("go")
    assert "sk-" not in str(raised.value)
    assert (len(posted(makers)), len(posted(backup))) == (4, 4)


def cap(limit):
    return spending_cap(lambda ctx: Account("acme", limit))


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (AuthenticationFailed("Bad key."), {"price": CHEAP}),
        (ConfigError("No key."), {"price": CHEAP}),
        (None, {"price": CHEAP, "context_window": 8000}),
        (None, {}),
    ],
    ids=["bad-key", "no-key", "too-small", "unpriced"],
)
async def test_a_backup_that_cannot_serve_leaves_the_first_member_its_retries(error, options):
    first = scripted("a", *[down()] * 3, "One.", *[down()] * 4, "Two.", price=CHEAP)
    model = FallbackModel(first, scripted("b", *[error] * 3, **options))
    runtime, prompt = agent(model, extensions=[cap(100)]), "word " * 20_000
    assert (await runtime.run(prompt)).text == "One."
    with pytest.raises(ModelError, match=r"No model could answer. test/a: It is down\..*test/b"):
        await runtime.run(prompt)
    assert (await runtime.run(prompt)).text == "Two."  # while it is cooling down


async def test_a_broken_backup_does_not_keep_a_request_from_the_next():
    broken = scripted("b", AuthenticationFailed("Bad key."))
    model = FallbackModel(scripted("a", down()), broken, scripted("c", "Done."))
    assert (await agent(model).run("go")).text == "Done."


async def test_an_account_at_its_limit_is_not_told_of_a_fallback():
    second = scripted("b", Reply("Done.", usage=USED), price=CHEAP)
    runtime = agent(FallbackModel(scripted("a", down(), price=CHEAP), second), extensions=[cap(1)])
    await runtime.run("go")
    events = await events_of(runtime)
    assert (events[-1].status, of(FallingBack | Retrying, events)) == ("blocked", [])
    assert events[-2].text.startswith("The spending limit")


@pytest.mark.parametrize("window", [8000, None], ids=["known-window", "unknown-window"])
async def test_another_requests_outage_does_not_compact_a_session(window):
    first = scripted("a", "word " * 9000, down(), "From a.", context_window=200_000)
    second = scripted("b", "From b.", ContextOverflow("Too long."), context_window=window)
    runtime = agent(FallbackModel(first, second))
    session = (await runtime.run("go")).session
    assert (await runtime.run("another session")).text == "From b."
    events = await events_of(runtime, "more", session=session)
    assert (events[-1].text, of(Compacted, events)) == ("From a.", [])
    assert len(of(FallingBack, events)) == len(second.requests) - 1 == (0 if window else 1)


async def test_a_backup_with_room_is_asked_before_one_without():
    first, small = scripted("a", "word " * 9000, down()), scripted("b", context_window=8000)
    runtime = agent(FallbackModel(first, small, scripted("c", "Done.")))
    events = await events_of(runtime, session=(await runtime.run("go")).session)
    assert (events[-1].text, of(Compacted, events), small.requests) == ("Done.", [], [])


async def test_the_end_of_a_turn_does_not_compact_for_a_backup():
    first = scripted("a", "word " * 3000, down(), context_window=200_000)
    second = scripted("b", "word " * 3000, "Summary.", context_window=8000)
    runtime = agent(FallbackModel(first, second))
    events = await events_of(runtime, session=(await runtime.run("go")).session)
    assert (events[-1].status, of(Compacted, events), len(second.requests)) == ("completed", [], 1)


async def test_a_summary_is_asked_of_a_cooling_member_that_can_read_it_all():
    first = scripted("a", "word " * 9000, "Short.", down(), "Summary.", context_window=200_000)
    second = scripted("b", "From b.", "A poor summary.", context_window=8000)
    runtime = agent(FallbackModel(first, second))
    session = (await runtime.run("go")).session
    await runtime.run("more", session=session)
    await runtime.run("another session")
    await runtime.compact(session)
    assert (len(first.requests), len(second.requests)) == (4, 1)


@pytest.mark.parametrize(
    ("second_reply", "text", "paid"),
    [("Whole.", "Whole.", ["test/a", "test/b"]), (down(), "Cut", ["test/a"])],
)
async def test_an_outage_in_the_retry_of_a_cut_reply_moves_on_too(second_reply, text, paid):
    cut = Reply("Cut", usage=USED, finish_reason="length")
    first = scripted("a", cut, down(), context_window=200_000)
    second = scripted("b", second_reply, context_window=200_000)
    runtime = Runtime(model=FallbackModel(first, second), retry=Retry(max_retries=0))
    result = await runtime.run("go")
    views = [entry.view for entry in result.session.entries]
    assert (result.text, [view.model for view in views if view.tokens is not None]) == (text, paid)
    assert second.requests[0].max_tokens == first.requests[1].max_tokens > 8000


async def test_a_backup_that_takes_no_pdfs_says_so_once():
    writer = pypdf.PdfWriter()
    writer.add_blank_page(100, 100)
    writer.write(file := io.BytesIO())
    runtime = agent(FallbackModel(scripted("a", down(), pdf=True), scripted("b", "One.", "Two.")))
    first = await runtime.run(Prompt("Look.", attachments=[Attachment("a.pdf", file.getvalue())]))
    second = await runtime.run("Again.", session=first.session)
    assert "test/b cannot read PDFs" in first.notices[0]
    assert (second.text, second.notices) == ("Two.", ())


async def test_the_first_member_is_asked_again_after_its_cooldown():
    runtime = agent(FallbackModel(scripted("a", down(), "a"), scripted("b", "b"), cooldown=0.01))
    session = (await runtime.run("go")).session
    await asyncio.sleep(0.02)
    assert (await runtime.run("go", session=session)).text == "a"


async def test_each_member_gets_its_own_limit_images_thinking_and_hook_context():
    first = scripted("a", down(), vision=True, context_window=200_000)
    second = scripted("b", "Done.", context_window=16_000)
    seen = []

    class Watcher:
        @hookimpl
        def qi_request(self, ctx):
            seen.append(ctx.model)

    levels = {"a": "high", "b": "low"}
    runtime = agent(FallbackModel(first, second), model_thinking=levels, extensions=[Watcher()])
    await runtime.run(Prompt("Look.", attachments=[Attachment("a.png", png(4))]))
    requests = first.requests + second.requests
    assert [(sent.max_tokens, sent.thinking) for sent in requests] == [
        (8000, "high"),
        (2000, "low"),
    ]
    assert ["image_url" in str(sent.messages) for sent in requests] == [True, False]
    assert seen == [first, second]


async def test_a_conversation_is_compacted_to_fit_a_smaller_member():
    first = scripted("a", "word " * 9000, down(), context_window=200_000, price=CHEAP)
    second = scripted("b", Reply("Summary.", usage=USED), "Done.", context_window=8000, price=DEAR)
    runtime = agent(FallbackModel(first, second))
    events = await events_of(runtime, "more", session=(await runtime.run("go")).session)
    [summary] = of(SideCall, events)
    assert (summary.model, summary.usage.cost, events[-1].text) == ("test/b", 10, "Done.")
    assert all(len(str(sent.messages)) < 32_000 for sent in second.requests)


async def test_a_side_call_moves_on_and_a_cap_counts_the_member_that_answered():
    async def ask(ctx):
        return await ctx.ask("Well?")

    first = scripted("a", Reply(calls=[Call("ask")], usage=USED), down(), price=CHEAP)
    second = scripted("b", *[Reply("Fine.", usage=USED)] * 2, price=DEAR)
    cap = spending_cap(lambda ctx: Account("acme", 100))
    runtime = agent(FallbackModel(first, second), [tool(ask, name="ask")], extensions=[cap])
    session = await runtime.sessions.new()
    events = await events_of(runtime, session=session)
    assert ([moved.purpose for moved in of(FallingBack, events)], of(Retrying, events)) == (
        ["plugin"],
        [],
    )
    paid = [(entry.view.model, entry.view.cost) for entry in session.entries if entry.view.tokens]
    assert paid == [("test/a", 1), ("test/b", 10), ("test/b", 10)]
    assert await account_total(runtime.sessions.store, "acme") == 21


async def test_a_subagent_falls_back_too():
    first = scripted("a", delegate("child"), down())
    model = FallbackModel(first, second := scripted("b", "Report.", "Done."))
    async with Runtime(model=model, extensions=[subagents()]) as runtime:
        assert (await runtime.run("go")).text == "Done."
    assert "Report." in str(second.requests[-1].messages)


async def test_a_paused_turn_resumes_in_another_runtime_with_the_same_members_only():
    send, store = tool(lambda: "sent", name="send", approval=True), MemoryStore()
    given = FallbackModel(scripted("a", down()), scripted("b", Call("send")))
    session = (await Runtime(tools=[send], store=store).run("go", model=given)).session
    await session.decide(session.pending[0].id, allow=True)
    with pytest.raises(ConfigError, match="Pass model= again"):
        await agent(FallbackModel(scripted("a"), scripted("c")), [send]).resume(session)
    same = FallbackModel(scripted("a", "Done."), scripted("b"))
    result = await agent(same, [send]).resume(session)
    assert (result.text, result.usage.tools, session.model) == ("Done.", 1, "test/a")


async def test_each_runtime_resolves_the_names_for_itself():
    model = FallbackModel("test/a", FallbackModel("test/b"))
    for answer in ("One.", "Two."):
        made = {"test/a": scripted("a", down()), "test/b": scripted("b", answer, answer)}
        runtime = agent(model, resolve_model=made.__getitem__)
        session = (await runtime.run("go")).session
        assert (await runtime.run("go", session=session)).text == answer
        assert len(made["test/a"].requests) == 1


async def test_load_runtime_resolves_names_and_masks_each_key(makers, backup, configure, project):
    providers = {
        name: {
            "baseUrl": side.provider.url,
            "api": api,
            "apiKey": f"sk-secret-of-{name}-12345",
            "models": [{"id": id}],
        }
        for name, side, api, id in [
            ("one", makers, "anthropic-messages", CLAUDE),
            ("two", backup, "openai-responses", GPT),
        ]
    }
    configure(models={"providers": providers})
    makers.provider.answer = lambda body: refusal(503, "Down")
    model = FallbackModel(f"one/{CLAUDE}", f"two/{GPT}")
    async with load_runtime(model=model, cwd=project, auto_title=False) as runtime:
        result = await runtime.run("Is sk-secret-of-two-12345 a key?")
    assert result.text == "ok"
    assert "sk-secret" not in json.dumps(posted(backup)[-1].body)


async def test_the_key_of_a_member_that_is_not_asked_is_masked(makers, backup):
    leak = tool(lambda: "It is sk-the-second-secret.", name="leak")
    makers.will([Use("leak", {})])
    model = FallbackModel(makers.model(CLAUDE), backup.model(GPT, api_key="sk-the-second-secret"))
    await agent(model, [leak]).run("go")
    assert "It is [redacted]" in json.dumps(posted(makers)[-1].body)


async def test_a_cost_budget_needs_the_price_of_every_member():
    runtime = agent(FallbackModel(scripted("a", price=CHEAP), scripted("b")))
    with pytest.raises(ConfigError, match="price of test/b"):
        await runtime.run("go", budget=Budget(cost=1))


@pytest.mark.parametrize(
    ("models", "cooldown"), [((), 1), ((["a/b"],), 1), ((None,), 1), (("",), 1), (("a/b",), -1)]
)
def test_bad_arguments_are_refused(models, cooldown):
    with pytest.raises(ConfigError, match="Give"):
        FallbackModel(*models, cooldown=cooldown)


class Wrapper:
    """A model that hides another from the runtime, and so uses only its `stream`."""

    def __init__(self, model):
        self.provider, self.name, self.stream = model.provider, model.name, model.stream
        self.context_window, self.price = None, model.price


async def test_a_wrapper_is_told_to_wrap_each_member(tmp_path):
    model = FallbackModel(first := scripted("a", "Done."), scripted("b"))
    with pytest.raises(ConfigError, match="Wrap each member"):
        await agent(Wrapper(model)).run("go")
    with pytest.raises(ConfigError, match="Record each member"):
        RecordingModel(model, tmp_path / "all.jsonl")
    assert first.requests == []


async def test_recorded_members_replay_with_their_own_names_and_prices(tmp_path):
    members = scripted("a", down(), price=CHEAP), scripted("b", Reply("b", usage=USED), price=DEAR)
    for wrap in (RecordingModel, lambda member, file: ReplayModel(file)):
        model = FallbackModel(*(wrap(member, tmp_path / member.name) for member in members))
        [end] = of(StepEnd, await events_of(agent(model)))
        assert (end.model, end.usage.cost) == ("test/b", 10)
