"""The request is computed from the log, and is always one that a provider accepts."""

from itertools import pairwise

import pytest
from support import assert_valid, contents, next_messages, said, tool_entries
from support.provider import says

from qi_core import Runtime, Sessions, ToolResult, hookimpl, tool
from qi_core.chat import transcript
from qi_core.extensions import coding
from qi_core.models import ChatCompletions
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel


@tool
def echo(text: str = "default"):
    return text


@pytest.mark.parametrize("arguments", ['{"p":', "[]", "null", '{"text": NaN}', "[" * 100_000])
async def test_arguments_that_are_not_an_object_are_refused(arguments):
    [entry] = await tool_entries(Call("echo", arguments), tools=[echo])
    assert entry["error"] == "invalid_arguments"
    assert "Nothing was run" in entry["seen"]


async def test_empty_arguments_mean_none():
    [entry] = await tool_entries(Call("echo", ""), tools=[echo])
    assert entry["seen"] == "default"


async def test_a_blank_reply_and_a_blank_result_leave_a_valid_history(store):
    model = ScriptedModel(Call("echo", {"text": " "}), Reply(" \n", thinking="hm"))
    result = await Runtime(model=model, tools=[echo], store=store).run("go")
    assert "without any text" in result.notices[0]
    assert contents(await next_messages(result.session)) == ["go", None, "(no output)", "go on"]


async def test_lone_surrogate_is_replaced_and_nul_kept_in_any_text(store):
    bad, good = "a\ud83d\0b", "a\ufffd\0b"
    step = Reply(bad, thinking=bad, calls=[Call("odd", '{"text": "\\ud83d"}'), Call(bad)])
    model = ScriptedModel(step, bad)
    odd = tool(lambda text: ToolResult(bad, details={bad: bad}), name="odd")
    runtime = Runtime(model=model, tools=[odd], store=store)
    session = await runtime.sessions.new(title=bad)
    assert (await runtime.run(bad, session=session)).text == good
    session = await runtime.sessions.open(session.id)
    assert (session.title, said(session)) == (good, [good, good])
    assert contents(await next_messages(session))[:3] == [good] * 3


async def test_lone_surrogate_is_replaced_and_nul_kept_in_instructions_and_tools(provider):
    bad, good = "a\ud83d\0b", "a\ufffd\0b"
    provider.will(says("ok"))
    odd = tool(lambda: "", name="odd", description=bad)
    async with ChatCompletions("m", base_url=provider.url) as model:
        await Runtime(model=model, instructions=bad, tools=[odd]).run("go")
    assert provider.last.body["messages"][0]["content"] == good
    assert provider.last.body["tools"][0]["function"]["description"] == good


async def test_lone_surrogate_is_replaced_and_nul_kept_in_tags_and_the_cwd(store, tmp_path):
    (cwd := tmp_path / "a\udcffb").mkdir()
    model = ScriptedModel("ok")
    async with Runtime(model=model, cwd=cwd, store=store, extensions=[coding()]) as runtime:
        session = (await runtime.run("go")).session
        await runtime.sessions.tag(session, ["a\ud83d\0b"])
        [info] = (await runtime.sessions.list(cwd=cwd)).items
    assert_valid(model.requests[0].messages)
    assert (info.tags, info.cwd) == (("a\ufffd\0b",), str(tmp_path / "a\ufffdb"))


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        ({"a": [1, None]}, '{"a":[1,null]}'),
        ({7}, "[7]"),
        ({1: 2**70}, '{"1":1180591620717411303424}'),
        (object(), "The tool ran, but what it returned is not JSON"),
        (b"\xff", "The tool ran, but what it returned is not JSON"),
        (ToolResult("fine", details=object()), "fine"),
    ],
)
async def test_a_tools_return_value_becomes_json_or_an_explanation(store, value, seen):
    [entry] = await tool_entries(Call("odd"), tools=[tool(lambda: value, name="odd")], store=store)
    assert entry["seen"].startswith(seen)


async def test_each_request_extends_the_last_also_after_a_restart(store):
    class Clock:
        ticks = iter([1, 1, 2, 2, 2, 3])

        @hookimpl
        async def qi_context(self, ctx):
            await ctx.append("private", {"note": "not for the model"})
            return {"time": f"tick {next(self.ticks)}"}

    long = Reply("n" * 9000, thinking="t" * 9000, calls=[Call("echo", {"text": "x" * 9000})])
    model = ScriptedModel(long, "a1", Call("echo", "{"), "a2", long, "a3")
    await Sessions(store).new(id="s")
    for prompt in ("q1", "q2", "q3"):
        runtime = Runtime(model=model, instructions="Hi.", tools=[echo], extensions=[Clock()])
        await runtime.run(prompt, session=await Sessions(store).open("s"))
    for before, after in pairwise(model.requests):
        assert after.messages[: len(before.messages)] == before.messages
    last = model.requests[-1].messages
    assert_valid(last)
    assert [str(last).count(f"tick {n}") for n in (1, 2, 3)] == [1, 1, 1]
    assert "not for the model" not in str(last)
    assert said(await Sessions(store).open("s")) == ["q1", "a1", "q2", "a2", "q3", "a3"]


async def test_without_tool_history_only_the_current_turn_has_calls():
    model = ScriptedModel(Call("echo"), "a1", Call("echo", {"text": "now"}), "a2")
    runtime = Runtime(model=model, tools=[echo], tool_history=False)
    await runtime.run("q2", session=(await runtime.run("q1")).session)
    assert contents(model.requests[-1].messages) == ["q1", "a1", "q2", None, "now"]


async def test_reasoning_goes_back_only_to_the_model_that_made_it():
    maker = ScriptedModel(Reply(calls=[Call("echo")], thinking="mine"), "a", name="maker")
    session = (await Runtime(model=maker, tools=[echo]).run("q")).session
    assert maker.requests[1].messages[1]["reasoning_content"] == "mine"
    assert "mine" not in str(await next_messages(session))


@pytest.mark.parametrize(
    ("first_kept", "kept"), [("2", ["result", "a1", "q2"]), ("not on the branch", ["q2"])]
)
async def test_only_the_newest_compaction_shapes_the_context(first_kept, kept):
    entries = [
        {"type": "message", "role": "user", "content": "q1"},
        {"type": "compaction", "summary": "older", "firstKeptEntryId": "0"},
        {"type": "tool", "tool": "echo", "args": {}, "result": "result"},
        {"type": "message", "role": "assistant", "content": "a1"},
        {"type": "compaction", "summary": "newer", "firstKeptEntryId": first_kept},
        {"type": "message", "role": "user", "content": "q2"},
    ]
    store = MemoryStore()
    await store.create(
        {"id": "s"}, [{**e, "id": str(n)} for n, e in enumerate(entries)], summary={}
    )
    summary, *rest = filter(None, contents(await next_messages(await Sessions(store).open("s"))))
    assert "newer" in summary
    assert rest == [*kept, "go on"]


@pytest.mark.parametrize(
    ("stored", "sent"),
    [('"{\\"path\\":\\"x\\"}"', '{"path":"x"}'), ('{"a":' * 600 + "1" + "}" * 600, "{}")],
    ids=["as a string", "nested very deeply"],
)
async def test_odd_arguments_in_a_file_of_another_program(tmp_path, stored, sent):
    lines = [
        '{"type":"session","version":2,"id":"s"}',
        '{"type":"message","role":"user","content":"Read it."}',
        f'{{"type":"tool","tool":"read","args":{stored},"status":"ok","result":"Text."}}',
    ]
    (tmp_path / "s.jsonl").write_text("\n".join(lines) + "\n")
    session = await Sessions(MemoryStore()).open_file(tmp_path / "s.jsonl")
    assert [block.kind for block in await transcript(session)] == ["user", "tool"]
    messages = await next_messages(session)
    assert messages[1]["tool_calls"][0]["function"]["arguments"] == sent
