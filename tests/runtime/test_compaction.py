"""Compaction: offloading, clearing and summarising, their thresholds, and their failures."""

import asyncio
import re
import shutil

import pytest
from support import DATA, contents, events_of, never, next_messages, said, talk
from support.provider import refusal, says
from support.windowed_provider import Windowed, methods, tokens

from qi_core import Compaction, Deny, Runtime, Sessions, hookimpl, tool
from qi_core.errors import (
    ConfigError,
    ContextOverflow,
    HookError,
    InvalidInput,
    ModelError,
    SessionBusy,
)
from qi_core.models import ChatCompletions
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel


def words(chars, mark="x"):
    return "".join(f"{mark} is on line {number} of the text\n" for number in range(chars // 20))[
        :chars
    ]


@tool(read_only=True)
async def text(chars: int, mark: str = "x") -> str:
    return words(chars, mark)


def reads(*sizes):
    return [Call("text", {"chars": size, "mark": f"m{n}"}) for n, size in enumerate(sizes)]


def results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


async def chat(runtime, turns, chars=2000, session=None):
    session = session or await runtime.sessions.new()
    notices = []
    for turn in range(turns):
        notices += (
            await runtime.run(f"q{turn} " + "word " * (chars // 5), session=session)
        ).notices
    return session, notices


async def long_session(turns=20):
    pairs = [line for n in range(turns) for line in (f"q{n} " + "word " * 600, f"a{n}")]
    return await talk(await Sessions(MemoryStore()).new(), *pairs)


@pytest.mark.parametrize(
    ("window", "settings", "expected"),
    [
        (256_000, {}, (204_800, 217_600, 248_000)),
        (100_000, {}, (78_697, 83_616, 92_000)),
        (8192, {}, (5783, 6144, 7168)),
        (100_000, {"reserve_tokens": 60_000}, (37_647, 40_000, 92_000)),
        (8192, {"reserve_tokens": 9000}, (5783, 6144, 7168)),
        (17_000, {"reserve_tokens": 16_384}, (12_000, 12_750, 14_875)),
        (1_000_000, {"compact_ratio": 0.5, "warn_ratio": 0.4}, (400_000, 500_000, 980_000)),
    ],
)
async def test_thresholds_follow_from_the_window_and_the_settings(window, settings, expected):
    model = ScriptedModel(context_window=window)
    now = await Runtime(model=model, compaction=Compaction(**settings)).preview()
    assert (now.warn_at, now.compact_at, now.block_at) == expected


@pytest.mark.parametrize(
    ("count", "state"), [(70_000, "ok"), (80_000, "warn"), (85_000, "compact"), (95_000, "block")]
)
async def test_the_providers_count_decides_the_state(count, state):
    model = ScriptedModel(Reply("a", usage={"prompt_tokens": count}), context_window=100_000)
    runtime = Runtime(model=model, compaction=Compaction(enabled=False))
    now = await runtime.preview((await runtime.run("q")).session)
    assert (now.state, count < now.tokens < count + 20) == (state, True)


async def test_a_turn_that_ends_over_the_threshold_makes_room_for_the_next():
    full = Reply("a1", usage={"prompt_tokens": 95_000})
    model = ScriptedModel("a0", full, "NOTES", "a2", context_window=100_000)
    runtime = Runtime(model=model)
    session = (await runtime.run("q0")).session
    events = await events_of(runtime, "q1", session=session)
    assert [event.kind for event in events][-4:] == [
        "compacting",
        "side_call",
        "compacted",
        "turn_end",
    ]
    assert events[-2].tokens_before > 95_000 > 100 > events[-2].tokens_after
    assert (events[-1].text, events[-1].usage.llm_calls) == ("a1", 2)
    await runtime.run("q2", session=session)
    assert "NOTES" in contents(model.requests[-1].messages)[0]


async def test_an_abort_during_the_end_of_turn_summary_leaves_the_turn_completed():
    full = Reply("a", usage={"prompt_tokens": 95_000})
    async with Runtime(model=ScriptedModel(full, never, context_window=100_000)).stream("q") as run:
        async for event in run:
            if event.kind == "compacting":
                run.abort()
    assert (event.status, said(run.session), methods(run.session)) == ("completed", ["q", "a"], [])


async def test_a_large_result_is_offloaded_and_can_be_read_back(store):
    def recall(request):
        [id] = re.findall(r'read_result\(id="(\w+)"\)', results(request)[0])
        offsets = re.findall(r"offset=(\d+)", results(request)[-1])
        return Call("read_result", {"id": id, "offset": int(offsets[0]) if offsets else 0})

    model = Windowed(*reads(40_000, 16_000), recall, recall, "done", window=20_000)
    result = await Runtime(model=model, tools=[text], store=store).run("go")
    assert methods(result.session) == ["offload"]
    assert [len(request.tools) for request in model.steps] == [1, 1, 2, 2, 2]
    first, second, *pages = results(model.steps[-1])
    assert (len(first) < 800, "40,000 characters" in first, second) == (
        True,
        True,
        words(16_000, "m1"),
    )
    read_back = "".join(page.rpartition("\n\n[")[0] for page in pages)
    assert len(read_back) > 10_000
    assert words(40_000, "m0").startswith(read_back)


async def test_read_result_says_what_is_wrong_with_an_id_or_offset():
    def past_the_end(request):
        return Call(
            "read_result",
            {"id": re.findall(r'id="(\w+)"', results(request)[0])[0], "offset": 10**6},
        )

    model = Windowed(*reads(40_000), Call("read_result", {"id": "no"}), past_the_end, "done")
    await Runtime(model=model, tools=[text]).run("go")
    _, no_id, no_text = results(model.steps[-1])
    assert ("no result 'no'" in no_id, "has 40000 characters" in no_text) == (True, True)


@pytest.mark.parametrize("choice", [{"only_tools": ["text"]}, {"exclude_tools": ["read_result"]}])
async def test_the_host_can_exclude_read_result(choice):
    model = Windowed(*reads(40_000), "done")
    await Runtime(model=model, tools=[text], **choice).run("go")
    assert "Shortened" in results(model.steps[-1])[0]
    assert "read_result" not in str(model.steps[-1])


async def test_old_results_are_cleared_but_the_last_three():
    model = Windowed(*reads(*[1500] * 16), "done")
    result = await Runtime(model=model, tools=[text]).run("go")
    assert (methods(result.session), model.summaries) == (["clear"], [])
    request = next(step for step in model.steps if "Cleared" in str(step.messages))
    cleared = [content.startswith("[Cleared") for content in results(request)]
    assert cleared == [True] * (len(cleared) - 3) + [False] * 3


async def test_a_summary_never_splits_a_batch_of_calls():
    batch = Reply("note " * 300, calls=reads(150, 150, 150, 150), thinking="hm")
    model = Windowed(*[batch] * 50, "done")
    result = await Runtime(model=model, tools=[text]).run("the request")
    assert (methods(result.session).count("summary") > 2, model.refused) == (True, 0)
    for request in model.steps:
        assert contents(request.messages).count("the request") == 1
        steps = [message for message in request.messages if message["role"] == "assistant"]
        assert all(len(step["tool_calls"]) == 4 and step["reasoning_content"] for step in steps)


async def test_a_second_summary_is_given_the_first():
    notes = iter(f"NOTES {number}" for number in range(99))
    model = Windowed(*["a"] * 30, summary=lambda _: next(notes))
    session, notices = await chat(Runtime(model=model), 30)
    first, second, *_ = (request.messages[-1]["content"] for request in model.summaries)
    assert ("q0 " in first, "q0 " in second, "NOTES 0" in second) == (True, False, True)
    assert str(model.steps[-1].messages).count("NOTES") == 1
    assert len(said(session)) == 60
    assert all("% full" in notice for notice in notices)


async def test_a_compaction_entry_has_the_fields_that_qi_reads():
    model = Windowed(*["a"] * 12)
    session, _ = await chat(Runtime(model=model), 12)
    [entry] = [candidate for candidate in session.entries if candidate.type == "compaction"]
    assert (entry["summary"], entry["tokensBefore"] >= 6000) == ("NOTES", True)
    assert entry["firstKeptEntryId"] in [earlier.id for earlier in session.branch(entry.id)]


async def test_a_compacted_session_of_format_1_gives_the_same_context(tmp_path):
    file = shutil.copy(DATA / "format-1" / "compacted.jsonl", tmp_path)
    session = await Sessions(MemoryStore()).open_file(file)
    assert (await Runtime(model=ScriptedModel()).preview(session)).cache == "off"
    date, prompt, summary, *rest = filter(None, contents(await next_messages(session)))
    assert ("2026-01-01" in date, prompt, "NOTES" in summary) == (True, "q1", True)
    assert ["Cleared" in content for content in rest[:4]] == [True] * 4
    assert rest[4:] == [words(900, "m4"), words(900, "m5"), words(900, "m6"), "a1", "go on"]


async def test_an_oversized_system_prompt_and_schemas_fail_before_any_request():
    model = Windowed("a")
    with pytest.raises(
        ContextOverflow, match=r"system prompt \(about 6,5\d\d .* tool schemas \(\d+"
    ):
        await Runtime(model=model, instructions="rule " * 5200, tools=[text]).run("go")
    assert model.requests == []


async def test_a_prompt_that_cannot_fit_is_named_and_the_session_stays_usable():
    runtime = Runtime(model=(model := Windowed("fine")))
    session = await runtime.sessions.new()
    with pytest.raises(ContextOverflow, match=r"user messages 12,5\d\d\. Send a shorter prompt"):
        await runtime.run("word " * 10_000, session=session)
    assert model.requests == []
    assert (await runtime.run("Never mind.", session=session)).text == "fine"
    assert model.refused == 0


async def test_a_prompt_near_the_threshold_is_not_summarised_at_every_step():
    model = Windowed(*reads(*[100] * 40), "done", window=40_000)
    await Runtime(model=model, tools=[text]).run("word " * 24_100)
    assert (len(model.summaries) <= 4, model.refused) == (True, 0)


@pytest.mark.parametrize("told", [True, False])
async def test_a_history_twice_the_window_is_summarised_in_one_request(told):
    model = Windowed("fine", told=told)
    assert (await Runtime(model=model).run("go on", session=await long_session())).text == "fine"
    [asked] = model.summaries
    assert all(f"q{number} " in asked.messages[-1]["content"] for number in range(15))
    assert model.refused == 0 if told else model.refused <= 3


async def test_the_newest_results_are_offloaded_if_they_alone_are_too_large():
    model = Windowed(Reply(calls=reads(50_000, 100, 50_000)), "done")
    result = await Runtime(model=model, tools=[text]).run("go")
    first, small, last = results(model.steps[-1])
    assert (small, model.refused, methods(result.session)) == (words(100, "m1"), 0, ["offload"])
    assert ("m0 is on line 0 " in first, last.endswith(words(50_000, "m2")[-500:])) == (True, True)


async def test_a_step_too_large_to_keep_is_summarised_whole():
    model = Windowed(Call("text", {"chars": 10, "mark": "word " * 8000}), "done")
    session = (await Runtime(model=model, tools=[text]).run("the request")).session
    prompt, summary = contents(model.steps[-1].messages)
    assert (prompt, "already done of the request above" in summary) == ("the request", True)
    [entry] = [candidate for candidate in session.entries if candidate.type == "compaction"]
    assert entry["firstKeptEntryId"] == entry.id


UNFIT = [" \n", "<think>hm</think>", Reply("Half", finish_reason="length"), ModelError("Down.")]


@pytest.mark.parametrize("summary", [*UNFIT, "long " * 40_000], ids=lambda value: repr(value)[:20])
async def test_a_summariser_that_fails_trips_the_breaker_and_ends_no_turn_that_fits(summary):
    model = Windowed(*["a"] * 99, summary=summary, window=40_000)
    session, notices = await chat(Runtime(model=model), 1, chars=110_000)
    while (await Runtime(model=model).preview(session)).tokens < 34_000:
        notices += (await chat(Runtime(model=model), 1, session=session))[1]
    asks = 2 if isinstance(summary, Reply) else 1
    assert (len(model.summaries), methods(session)) == (3 * asks, [])
    failures = [notice for notice in notices if "No summary" in notice]
    assert ["No more are tried" in failure for failure in failures] == [False, False, True]
    with pytest.raises(ContextOverflow, match=r"user messages 3\d,\d+.*No summary could be made"):
        await chat(Runtime(model=model), 5, session=session)
    assert (len(model.summaries), model.refused) == (4 * asks, 0)


async def test_manual_compaction_takes_a_focus_and_ignores_the_breaker():
    answers = iter(["", "", "", "NOTES"])
    model = Windowed(*["a"] * 99, summary=lambda _: next(answers), window=40_000)
    runtime = Runtime(model=model)
    session, _ = await chat(runtime, 1, chars=119_000)
    await chat(runtime, 4, session=session)
    assert len(model.summaries) == 3
    done = await runtime.compact(session, focus="the schema")
    assert model.summaries[-1].messages[-1]["content"].endswith("the schema")
    assert done.tokens_before > 30_000 > 3000 > done.tokens_after


@pytest.mark.parametrize("summary", UNFIT, ids=repr)
async def test_a_blank_or_cut_off_summary_is_not_stored(summary):
    session = await long_session(2)
    with pytest.raises(ModelError, match=r"blank|cut off|Down"):
        await Runtime(model=ScriptedModel(summary, summary)).compact(session)
    assert len(contents(await next_messages(session))) == 5


async def test_after_a_summary_that_is_cut_off_a_short_one_is_asked_for():
    session = await long_session(2)
    model = ScriptedModel(Reply("Half", finish_reason="length"), "Short.")
    await Runtime(model=model).compact(session)
    assert "one short paragraph" in model.requests[1].messages[-1]["content"]
    assert (session.entries[-1]["summary"], session.usage().llm_calls) == ("Short.", 4)


async def test_compacting_an_empty_or_busy_session_is_refused():
    runtime = Runtime(model=ScriptedModel(never))
    session = await runtime.sessions.new()
    with pytest.raises(InvalidInput, match="nothing to compact"):
        await runtime.compact(session)
    async with runtime.stream("go", session=session):
        with pytest.raises(SessionBusy):
            await runtime.compact(session)


async def test_chinese_text_is_compacted_in_time_without_reported_usage():
    model = Windowed(*["好的"] * 30, counts=False)
    runtime = Runtime(model=model)
    session = await runtime.sessions.new()
    for _ in range(30):
        await runtime.run("请把这一段话记下来。" * 50, session=session)
    assert (model.refused, bool(model.summaries), session.usage().total_tokens) == (0, True, 0)


async def test_estimates_follow_a_provider_that_counts_more():
    def twice(request):
        size = 2 * tokens(request.messages, request.tools)
        assert size < 20_000
        return Reply(calls=reads(9000), usage={"prompt_tokens": size})

    model = ScriptedModel(*[twice] * 20, "done", context_window=20_000)
    summariser = Compaction(model=ScriptedModel(*["NOTES"] * 20))
    assert (
        await Runtime(model=model, tools=[text], compaction=summariser).run("go")
    ).text == "done"


@pytest.mark.parametrize(
    "wording",
    [
        "request (9022 tokens) exceeds the available context size (8192 tokens), try increasing it",
        "This model's maximum context length is 8192 tokens. However, you requested 16000.",
        "prompt is too long: 16000 tokens > 8192 maximum",
        "The input token count (16000) exceeds the maximum number of tokens allowed (8192).",
        "Range of input length should be [1, 8192]",
        "Your request exceeded model token limit: 8192 (requested: 16000)",
        "prompt token count of 16000 exceeds the limit of 8192",
    ],
)
async def test_an_overflow_worded_as_a_plain_400_is_compacted_and_retried(provider, wording):
    provider.will(refusal(400, wording), says("NOTES"), says("fine"))
    runtime = Runtime(model=ChatCompletions("m", base_url=provider.url))
    events = await events_of(runtime, session=await long_session())
    assert [event.kind for event in events][4:8] == [
        "compacting",
        "side_call",
        "compacted",
        "retrying",
    ]
    assert events[-1].text == "fine"
    assert [tokens(request.body["messages"]) < 6200 for request in provider.requests] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("status", "wording"),
    [(400, "Prompt exceeds max length"), (400, "Prompt 超长"), (413, "request_too_large")],
)
async def test_an_overflow_that_names_no_window_is_compacted_and_retried(provider, status, wording):
    provider.will(refusal(status, wording))
    provider.answer = lambda body: says("fine")
    runtime = Runtime(model=ChatCompletions("m", base_url=provider.url))
    events = await events_of(runtime, session=await long_session())
    assert ("compacted" in [event.kind for event in events], events[-1].text) == (True, "fine")


async def test_an_overflow_is_retried_only_once():
    overflow = ContextOverflow("Too long.")
    model = ScriptedModel(overflow, "NOTES", overflow)
    with pytest.raises(ContextOverflow, match=r"Too long\. It has about .* user messages"):
        await Runtime(model=model).run("go", session=await long_session())
    assert len(model.requests) == 3


async def test_with_compaction_off_a_full_window_warns_and_then_blocks():
    model, notices = Windowed(*["a"] * 20), []
    runtime = Runtime(model=model, compaction=Compaction(enabled=False))
    session, notices = await chat(runtime, 12)
    assert "Compact it soon" in notices[0]
    with pytest.raises(ContextOverflow, match="Compaction is off"):
        await chat(runtime, 5, session=session)
    assert (model.refused, methods(session)) == (0, [])


async def test_a_separate_summary_model_is_bounded_by_its_own_window():
    main, small = Windowed(*["a"] * 20, window=20_000), Windowed(window=3000, name="small")
    session, _ = await chat(Runtime(model=main, compaction=Compaction(model=small)), 20, chars=4000)
    assert (main.summaries, len(small.summaries), small.refused) == ([], 1, 0)
    [entry] = [candidate for candidate in session.entries if candidate.type == "compaction"]
    assert (entry["qi_core"]["model"], session.usage().llm_calls) == ("test/small", 21)


async def test_a_summary_model_with_no_key_ends_no_turn():
    runtime = Runtime(model=Windowed(*["a"] * 20), compaction=Compaction(model="anthropic/claude"))
    _, notices = await chat(runtime, 12)
    assert "Set ANTHROPIC_API_KEY" in notices[-1]


class Decides:
    def __init__(self, answer):
        self.answer, self.asked = answer, []

    @hookimpl
    def qi_compact(self, transcript, reason, focus):
        self.asked.append((transcript[:8], reason, focus))
        return self.answer


async def test_a_plugin_supplies_the_summary():
    model, plugin = Windowed(*["a"] * 20), Decides("MINE")
    runtime = Runtime(model=model, extensions=[Decides(None), plugin, Decides("too late")])
    session, _ = await chat(runtime, 13)
    await runtime.compact(session, focus="this")
    assert plugin.asked == [("User: q0", "full", None), ("Earlier ", "manual", "this")]
    assert (model.summaries, "MINE" in model.steps[-1].messages[0]["content"]) == ([], True)


async def test_a_plugin_cancels_the_summary():
    model = Windowed(*["a"] * 20)
    runtime = Runtime(model=model, extensions=[Decides(Deny("audited"))])
    session, notices = await chat(runtime, 12)
    assert "cancelled the summary: audited" in " ".join(notices)
    with pytest.raises(InvalidInput, match="audited"):
        await runtime.compact(session)
    with pytest.raises(ContextOverflow, match="audited"):
        await chat(runtime, 5, session=session)
    assert (model.summaries, methods(session)) == ([], [])


class Asks:
    @hookimpl
    async def qi_compact(self, transcript, ctx):
        return await ctx.ask(f"<transcript>{transcript:.99}")


@pytest.mark.parametrize("plugin", [Asks(), Decides("long " * 9000)])
async def test_a_plugin_whose_summary_fails_ends_no_turn_that_fits(plugin):
    model = Windowed(*["a"] * 20, summary=ModelError("Down."))
    session, notices = await chat(Runtime(model=model, extensions=[plugin]), 13)
    assert (methods(session), "No summary could be made" in " ".join(notices)) == ([], True)


async def test_a_manual_compaction_that_is_cancelled_changes_nothing():
    model = ScriptedModel(*reads(*[20_000] * 5), "done")
    runtime = Runtime(model=model, tools=[text], extensions=[Decides(Deny("no"))])
    session = (await runtime.run("go")).session
    with pytest.raises(InvalidInput):
        await runtime.compact(session)
    assert methods(session) == []


async def test_huge_results_in_an_unknown_window_cost_only_one_refusal():
    model = Windowed(Reply(calls=reads(*[45_000] * 4)), "done", told=False)
    assert (await Runtime(model=model, tools=[text]).run("go")).text == "done"
    assert model.refused == 1


async def test_a_plugin_can_withhold_read_result():
    class Narrow:
        @hookimpl
        def qi_offer_tools(self, tools):
            return [offered for offered in tools if offered.name == "text"]

    model = Windowed(*reads(40_000), "done")
    await Runtime(model=model, tools=[text], extensions=[Narrow()]).run("go")
    assert [len(request.tools) for request in model.steps] == [1, 1]


async def test_a_blank_summary_from_a_plugin_is_an_error_that_names_the_plugin():
    runtime = Runtime(model=ScriptedModel(), extensions=[Decides(" ")])
    with pytest.raises(HookError, match=r"Decides\.qi_compact"):
        await runtime.compact(await long_session(2))


@pytest.mark.parametrize("wrong", [{"reserve_tokens": 0}, {"compact_ratio": 85}])
def test_settings_out_of_range_are_refused(wrong):
    with pytest.raises(ConfigError, match=f"Compaction.{next(iter(wrong))}"):
        Compaction(**wrong)


async def test_move_to_can_summarise_the_branch_that_it_leaves(store):
    session = await talk(await Sessions(store).new(), "q0", "a0")
    fork = session.current
    left = (await talk(session, "try redis", "too slow")).current
    model = ScriptedModel(Reply("Redis was too slow.", usage={"prompt_tokens": 9}))
    assert await Runtime(model=model).move_to(session, fork, summarize=True, focus="why")
    asked = model.requests[0].messages[-1]["content"]
    assert ("try redis" in asked, "q0" in asked, asked.endswith("why")) == (True, False, True)
    session = await Sessions(store).open(session.id)
    entry = session.branch()[-1]
    assert (entry.type, entry.parent_id, entry["fromId"]) == ("branch_summary", fork, left)
    assert session.usage().prompt_tokens == session.usage(session.entries).prompt_tokens == 9
    *before, summary, _ = contents(await next_messages(session))
    assert (before, "Redis was too slow." in summary) == (["q0", "a0"], True)


async def test_moving_stays_put_if_the_summary_fails_and_needs_none_to_go_forward():
    session = await talk(await Sessions(MemoryStore()).new(), "q0", "a0", "q1", "a1")
    runtime, leaf = Runtime(model=ScriptedModel(ModelError("Down."), never)), session.leaf
    with pytest.raises(ModelError):
        await runtime.move_to(session, None, summarize=True)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runtime.move_to(session, None, summarize=True), 0.05)
    with pytest.raises(InvalidInput, match="no entry"):
        await runtime.move_to(session, "nowhere", summarize=True)
    aborted = session.branch()[-1]  # only the usage of the summary that timed out
    assert (aborted.parent_id, aborted.type) == (leaf, "qi_core.side_call")
    session.move_to(session.entries[1].id)
    assert (await runtime.move_to(session, leaf, summarize=True), session.current) == (None, leaf)
    assert (await runtime.move_to(session, None), session.current) == (None, None)
