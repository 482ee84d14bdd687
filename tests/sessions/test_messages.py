"""Reading a conversation as typed messages, from a session and from a result."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys
from contextlib import aclosing

import pytest
from support import DATA, LONG, assert_valid, never, png, talk
from support.sdk_types import check_chat
from support.workers import working

from qi_core import (
    Attachment,
    Message,
    Prompt,
    Runtime,
    Sessions,
    ToolError,
    ToolResult,
    hookimpl,
    tool,
)
from qi_core.errors import InvalidInput
from qi_core.messages import AttachmentPart, CallPart, ResultPart, TextPart, ThinkingPart, to_openai
from qi_core.stores import JsonlStore, MemoryStore, PostgresStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workers import Fleet

HUGE = "huge " * 20_000


@tool
async def look(what: str = "text"):
    """Look at something."""
    if what == "nothing":
        raise ToolError("Nothing is there.")
    if what == "picture":
        return ToolResult("A picture.", images=[png(4)])
    return ToolResult({"long": LONG, "huge": HUGE}.get(what, what), details={"notes": LONG})


@tool(approval=True)
async def pay(amount: int):
    """Pay."""
    return f"paid {amount}"


def outline(messages):
    return [(message.role, message.text) for message in messages]


def assert_valid_openai(converted):
    check_chat({"model": "m", "stream": True, "messages": converted})
    assert_valid(converted)


async def rich_turn(store):
    """Run a turn that has every type of part, and every kind of blob."""
    calls = [Call("look", {"what": what}) for what in ("long", "huge", "picture", "nothing")]
    model = ScriptedModel(Reply(LONG, thinking=LONG, calls=calls), "Done.", vision=True)
    files = [Attachment("shot", png(8)), Attachment('a "b".txt', "café\n")]
    async with Runtime(model=model, tools=[look], store=store) as runtime:
        return await runtime.run(Prompt("Look.", attachments=files))


async def test_messages_are_whole_and_the_same_everywhere(store):
    result = await rich_turn(store)
    sessions = Sessions(store)
    messages = await (await sessions.open(result.session.id)).messages()
    assert outline(messages) == [
        ("user", "Look."),
        ("assistant", LONG),
        ("tool", LONG),
        ("tool", HUGE),
        ("tool", "A picture."),
        ("tool", "Nothing is there."),
        ("assistant", "Done."),
    ]
    prompt, step, long, _, picture, failed, answer = messages
    assert [(part.name, part.media_type, part.data) for part in prompt.parts[1:]] == [
        ("shot", "image/png", png(8)),
        ('a "b".txt', "text/plain", "café\n".encode()),
    ]
    assert step.parts[:2] == (ThinkingPart(LONG), TextPart(LONG))
    assert [part.id for part in step.parts[2:]] == [m.parts[0].call_id for m in messages[2:6]]
    assert (long.parts[0].details, long.parts[0].error) == ({"notes": LONG}, None)
    assert (picture.parts[1].data, failed.parts[0].error) == (png(4), "tool_error")
    assert (answer.model, answer.cut_off) == (result.session.model, None)
    assert all(message.time.tzinfo for message in messages)
    assert len({message.id for message in messages}) == 7
    assert result.messages == messages == await (await sessions.fork(result.session)).messages()
    with pytest.raises(dataclasses.FrozenInstanceError):
        answer.text = "changed"


async def test_a_result_has_its_messages_without_the_store():
    class Counting(MemoryStore):
        reads = 0

        async def get_blob(self, id, digest):
            self.reads += 1
            return await super().get_blob(id, digest)

    store = Counting()
    model = ScriptedModel(Call("look", {"what": "huge"}), "Done.")
    result = await Runtime(model=model, tools=[look], store=store).run("Look.")
    # The next request needs the two capped fields. Nothing reads the blob of the whole text.
    assert store.reads == 2
    await Sessions(store).delete(result.session)
    assert (result.messages[2].text, store.reads) == (HUGE, 2)


async def test_a_result_has_its_own_turn_with_steering_and_follow_ups():
    session = await talk(await Sessions(MemoryStore()).new(), "q0", "a0")
    async with Runtime(model=ScriptedModel(*["a"] * 4)) as runtime:
        async with runtime.stream("q1", session=session) as run:
            run.steer("more")
            run.follow_up("q2")
            result = await run.result()
        expected = (await session.messages())[2:]
        await runtime.run("q3", session=session)
    assert result.messages == expected
    assert [m.text for m in result.messages if m.role == "user"] == ["q1", "more", "q2"]


async def test_a_workers_result_has_the_messages_of_its_job(dsn):
    model = ScriptedModel("a0", Call("look", {"what": "huge"}), "a1", "a2")
    async with PostgresStore(dsn) as store, working(store, model, tools=[look]):
        fleet = Fleet(store)
        session = await fleet.sessions.new()
        jobs = [await fleet.submit(f"q{number}", session=session) for number in range(3)]
        await jobs[2].result()
        result = await jobs[1].result()
        messages = await session.messages()
    assert [message.text for message in result.messages] == ["q1", "", HUGE, "a1"]
    assert result.messages == messages[2:6]


async def test_a_resume_has_what_came_after_the_pause():
    model = ScriptedModel(Call("pay", {"amount": "5"}), "Paid.")
    async with Runtime(model=model, tools=[pay]) as runtime:
        paused = await runtime.run("Pay.")
        session = paused.session
        [call] = paused.messages[1].parts
        assert (call.id, call.arguments) == (session.pending[0].id, {"amount": "5"})
        assert_valid_openai(to_openai(paused.messages))
        await session.decide(call.id, allow=True)
        resumed = await runtime.resume(session)
        assert (await runtime.resume(session)).messages == ()
    assert outline(resumed.messages) == [("tool", "paid 5"), ("assistant", "Paid.")]
    messages = await session.messages()
    assert [m.id for m in messages] == [m.id for m in (*paused.messages, *resumed.messages)]
    assert to_openai(resumed.messages) == to_openai(messages)[1:]


async def test_a_call_has_the_arguments_that_ran():
    class Rewrites:
        @hookimpl
        def qi_tool_arguments(self):
            return {"what": "other"}

    model = ScriptedModel(Call("look", {"what": "this"}), "Done.")
    result = await Runtime(model=model, tools=[look], extensions=[Rewrites()]).run("Look.")
    _, step, outcome, _ = result.messages
    assert step.parts[0].arguments == outcome.parts[0].arguments == {"what": "other"}


async def test_a_call_has_the_arguments_that_the_user_gave_it():
    model = ScriptedModel(Call("pay", {"amount": 500}), "Paid.")
    async with Runtime(model=model, tools=[pay]) as runtime:
        session = (await runtime.run("Pay.")).session
        await session.decide(session.pending[0].id, allow=True, arguments={"amount": 5})
        resumed = await runtime.resume(session)
    assert (await session.messages())[1].parts[0].arguments == {"amount": 5}
    assert resumed.messages[0].parts[0].arguments == {"amount": 5}


async def test_a_late_result_is_shown_where_it_arrived():
    locate = tool(lambda: None, name="locate", external=True)
    model = ScriptedModel(Call("locate"), "I am waiting.", "You are in Oslo.")
    async with Runtime(model=model, tools=[locate]) as runtime:
        session = (await runtime.run("Where am I?")).session
        await runtime.run("Well?", session=session)
        waiting = await session.messages()
        await session.complete(session.pending[0].id, LONG)
        resumed = await runtime.resume(session)
        messages = await session.messages()
        copy = await runtime.sessions.new(messages=messages)
    assert [message.role for message in waiting] == ["user", "assistant"] * 2
    assert messages == (*waiting, *resumed.messages)
    assert outline(resumed.messages) == [("tool", LONG), ("assistant", "You are in Oslo.")]
    for some in (waiting, messages):
        assert_valid_openai(to_openai(some))
    assert to_openai(messages)[2]["content"] == LONG
    assert to_openai(await copy.messages()) == to_openai(messages)


async def test_what_the_user_did_not_write_is_left_out_and_what_was_compacted_is_not():
    class Talks:
        @hookimpl
        def qi_context(self):
            return {"weather": "Rain."}

        @hookimpl
        def qi_turn_end(self, text):
            return "Try again." if text == "first" else None

    model = ScriptedModel("first", "second", "a2", "The summary.", "a3")
    async with Runtime(model=model, extensions=[Talks()]) as runtime:
        session = (await runtime.run("word " * 30_000)).session
        await runtime.run("q2", session=session)
        await runtime.compact(session)
        await runtime.run("q3", session=session)
    assert "The summary." in str(model.requests[-1].messages)
    texts = [message.text for message in await session.messages()]
    assert texts == ["word " * 30_000, "first", "second", "q2", "a2", "q3", "a3"]


async def test_messages_follow_the_branch_and_other_processes(store):
    sessions = Sessions(store)
    session = await sessions.new()
    assert await session.messages() == ()
    await talk(await sessions.open(session.id), "q0", "a0", "q1", "a1")
    messages = await session.messages()
    assert [message.text for message in messages] == ["q0", "a0", "q1", "a1"]
    session = await sessions.open(session.id)
    session.move_to(messages[1].id)
    assert await session.messages() == messages[:2]


async def test_a_cut_reply_says_why():
    model = ScriptedModel(*[Reply("Half", finish_reason="length")] * 2)
    result = await Runtime(model=model).run("Go.")
    assert (result.messages[-1].text, result.messages[-1].cut_off) == ("Half", "length")


@pytest.mark.parametrize("words", [0, 1])
async def test_an_aborted_reply_is_a_message_once_it_has_text(words):
    class Stalls(ScriptedModel):
        async def stream(self, request):
            async with aclosing(super().stream(request)) as chunks:
                for _ in range(words):
                    yield await anext(chunks)
            await never()

    async with Runtime(model=Stalls("Half of it")) as runtime, runtime.stream("Go.") as run:
        async for event in run:
            if event.kind == ("text_delta" if words else "step_start"):
                run.abort()
        result = await run.result()
    replies = [(message.text.strip(), message.cut_off) for message in result.messages[1:]]
    assert replies == [("Half", "interrupted")] * words


async def test_lost_blobs_leave_what_the_entries_have(tmp_path):
    result = await rich_turn(store := JsonlStore(tmp_path))
    shutil.rmtree(tmp_path / ".blobs")
    messages = await (await Sessions(store).open(result.session.id)).messages()
    assert messages[0].parts[1] == AttachmentPart(name="shot", media_type="image/png", url="")
    assert messages[2].text == LONG[:8000] + "…(truncated)"
    assert_valid_openai(to_openai(messages))


@pytest.mark.parametrize(
    "path",
    [*sorted(DATA.glob("qi-sessions/*.jsonl")), DATA / "pi-session.jsonl"],
    ids=lambda path: path.stem[-12:],
)
async def test_sessions_of_other_programs(path):
    sessions = Sessions(MemoryStore())
    session = await sessions.import_file(path)
    messages = await session.messages()
    assert messages == await (await sessions.fork(session)).messages()
    assert len({message.id for message in messages}) == len(messages) > 0
    outcomes = [entry for entry in session.branch() if entry.type == "tool"]
    calls = [part for m in messages for part in m.parts if isinstance(part, CallPart)]
    assert [(call.name, call.arguments) for call in calls] == [
        (outcome["tool"], outcome["args"]) for outcome in outcomes
    ]
    assert [m.text for m in messages if m.role == "tool"] == [o["result"] for o in outcomes]
    assert_valid_openai(to_openai(messages))


async def test_fastapi_returns_messages_and_takes_them_back():
    import httpx2
    from fastapi import FastAPI

    messages = (await rich_turn(MemoryStore())).messages
    app, received = FastAPI(), []

    @app.get("/typed")
    async def typed() -> list[Message]:
        return messages

    @app.get("/untyped")
    async def untyped():
        return {"messages": messages}

    @app.post("/typed")
    async def receive(body: list[Message]):
        received.extend(body)

    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        bodies = [
            (await client.get("/typed")).json(),
            (await client.get("/untyped")).json()["messages"],
        ]
        await client.post("/typed", json=bodies[0])
    bodies.append(json.loads(json.dumps([message.to_dict() for message in messages])))
    for body in bodies:
        assert tuple(map(Message.from_dict, body)) == messages
        assert (body[0]["text"], body[0]["parts"][1]["type"]) == ("Look.", "attachment")
    assert tuple(received) == messages
    assert "type" in app.openapi()["components"]["schemas"]["TextPart-Output"]["required"]
    assert "_old_text" not in str([app.openapi(), body])


def test_text_and_parts_cannot_disagree():
    message = Message(role="user", text="secret")
    assert message == Message(role="user", parts=[TextPart("secret")])
    for error in (InvalidInput, ValueError):
        with pytest.raises(error, match="differs from its parts"):
            Message(role="user", text="[removed]", parts=message.parts)
    assert dataclasses.replace(message, text="", parts=[TextPart("new")]).text == "new"
    with pytest.raises(InvalidInput, match="takes Message values"):
        to_openai([message.to_dict()])


FILE = AttachmentPart.from_bytes(b"a", media_type="text/plain")
WITH_SECRETS = [
    Message(role="user", parts=[TextPart("secret"), TextPart("secret too"), FILE]),
    Message(
        role="assistant",
        parts=[ThinkingPart("Hm."), TextPart("secret"), CallPart(id="c", name="f")],
    ),
    Message(role="tool", parts=[ResultPart(call_id="c", text="secret"), FILE]),
]


@pytest.mark.parametrize("message", WITH_SECRETS, ids=lambda message: message.role)
def test_a_text_that_is_filtered_out_or_replaced_does_not_come_back(message):
    others = tuple(part for part in message.parts if part.type not in ("text", "result"))
    for source in (message, Message.from_dict(message.to_dict()), copy.deepcopy(message)):
        for parts in (others, ()):
            filtered = dataclasses.replace(source, parts=parts)
            assert (filtered.text, filtered.parts) == ("", parts)
        assert dataclasses.replace(source, parts=[TextPart("new")]).text == "new"
        assert dataclasses.replace(source, name="ann").parts == message.parts
        for text in ("[removed]", ""):
            changed = dataclasses.replace(source, text=text)
            assert (changed.text, "secret" in repr(changed.to_dict())) == (text, False)
            assert set(others) <= set(changed.parts)
    types = [part.type for part in dataclasses.replace(message, text="new").parts]
    assert types == [*dict.fromkeys(part.type for part in message.parts)]


async def test_the_round_trip_through_openai_keeps_every_part():
    sessions = Sessions(store := MemoryStore())
    messages = (await rich_turn(store)).messages
    assert_valid_openai(to_openai(messages))
    converted = to_openai(messages, thinking=True)
    again = await (await sessions.new(messages=converted)).messages()
    assert to_openai(again, thinking=True) == converted
    assert outline(again) == outline(messages)
    assert [[part.type for part in m.parts] for m in again] == [
        [part.type for part in m.parts] for m in messages
    ]
    assert again[0].parts[2] == messages[0].parts[2]


@pytest.mark.parametrize("form", [lambda message: message, Message.to_dict], ids=["value", "json"])
async def test_messages_make_an_equal_session(store, form):
    messages = (await rich_turn(MemoryStore())).messages
    copy = await Sessions(store).new(messages=map(form, messages))
    assert await copy.messages() == messages


@pytest.mark.slow
def test_mypy_narrows_parts_and_the_sdk_takes_the_conversion(tmp_path):
    (tmp_path / "host.py").write_text("""
from typing import assert_never
from openai.types.chat import ChatCompletionMessageParam
from qi_core import Message, Sessions
from qi_core.messages import Part, to_openai

def show(part: Part) -> str:
    if part.type == "text" or part.type == "thinking" or part.type == "result":
        return part.text
    match part.type:
        case "call":
            return str(part.arguments)
        case "attachment":
            return part.data.hex()
        case _:
            assert_never(part)

async def move(sessions: Sessions, old: list[ChatCompletionMessageParam]) -> None:
    messages = await (await sessions.new(messages=old)).messages()
    old = to_openai(messages)
    await sessions.new(messages=[*messages, Message(role="user", text="Hi"), {"role": "user"}])
""")
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "host.py"]
    checked = subprocess.run(command, cwd=DATA.parents[1], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
