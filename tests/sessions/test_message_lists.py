"""Starting a session from a list of messages, in memory or in a file."""

import asyncio
import base64
import io
import json
import random
from datetime import UTC, datetime

import pypdf
import pytest
from support import as_on_windows, assert_valid, contents, ids, next_messages, png
from support.sdk_types import check_chat
from support.strict_providers import Makers, pdfs_in
from support.transports import agent, each_transport

from qi_core import Message, Runtime, Session, Sessions, tool
from qi_core.errors import InvalidInput, SessionExists
from qi_core.messages import AttachmentPart, CallPart, ResultPart, to_openai
from qi_core.models import Price
from qi_core.stores import MemoryStore
from qi_core.testing import Reply, ScriptedModel


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, *calls, **fields):
    listed = {"tool_calls": list(calls)} if calls else {}
    return {"role": "assistant", "content": content, **listed, **fields}


def call(id, arguments='{"path":"a"}', name="read"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def system(content, role="system"):
    return {"role": role, "content": content}


def data_url(data, media_type):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def file(data, name="a.pdf"):
    return {"type": "file", "file": {"filename": name, "file_data": data}}


PICTURE = image(data_url(png(4), "image/png"))
PLAIN = [
    user("What is in a and b?"),
    assistant(None, call("call_1"), call("call_2", '{"path":"b"}')),
    result("call_1", "apples"),
    result("call_2", "pears"),
    assistant("Fruit."),
    user([text("And this, café?"), PICTURE], name="ann"),
    assistant("Red."),
]
AWKWARD = [
    system("You are a grocer."),
    assistant("Welcome!"),
    user([PICTURE]),
    assistant("One moment."),
    assistant("", call("functions.read:0"), call("functions.read:0", "{broken"), reasoning="Hm."),
    result("functions.read:0", ""),
    system([text("The shop is closing.")], "developer"),
    result("functions.read:0", [text("two"), text("parts"), PICTURE]),
    assistant(None, refusal="I cannot."),
    user(""),
    user("Again."),
    assistant(None, call("functions.read:0", name="my tool!"), call("never answered")),
    result("functions.read:0", "second"),
    assistant(None),
    assistant(None, function_call={"name": "read", "arguments": ""}),
    {"role": "function", "name": "read", "content": None},
    assistant([text("Bye."), {"type": "refusal", "refusal": "No more."}]),
]


@pytest.fixture
def sessions():
    return Sessions(MemoryStore())


async def test_a_list_comes_back_as_it_went_in_and_is_sent_to_the_model(store):
    sessions = Sessions(store)
    session = await sessions.new(messages=PLAIN, id="old", metadata={"user": "ann"})
    assert to_openai(await (await sessions.open("old")).messages()) == PLAIN
    info = await sessions.info("old")
    assert (info.label, info.turns, info.tools, info.cost) == ("What is in a and b?", 2, 2, 0)
    assert (info.status, session.usage().llm_calls, session.model) == ("completed", 0, None)
    assert await ids(sessions.list(metadata={"user": "ann"})) == ["old"]
    assert len((await sessions.search("fruit")).items) == 1

    answer = Reply("Yes.", usage={"prompt_tokens": 1_000_000, "completion_tokens": 0})
    model = ScriptedModel(answer, vision=True, price=Price(input=2, output=1))
    await Runtime(model=model).run("Sure?", session=session)
    assert_valid(sent := model.requests[0].messages)
    *earlier, with_image, _, _ = contents(sent)
    assert earlier == [message["content"] for message in PLAIN[:5]]
    assert with_image[0]["text"].startswith("ann: And this, café?")
    assert (with_image[1], session.usage().cost) == (PICTURE, 2)


@each_transport
@pytest.mark.parametrize("messages", [PLAIN, AWKWARD], ids=["plain", "awkward"])
@pytest.mark.parametrize("thinking", ["off", "high"])
async def test_every_protocol_takes_the_history(provider, name, messages, thinking):
    makers = Makers(provider)
    async with agent(makers.model(name, vision=True), thinking=thinking) as runtime:
        session = await runtime.sessions.new(messages=messages)
        assert (await runtime.run("Go on.", session=session)).text == "ok"
    assert makers.refused == []
    sent = json.dumps(provider.last.body)
    assert base64.b64encode(png(4)).decode() in sent
    for message in (await session.messages())[:-1]:
        assert json.dumps(message.text)[1:-1] in sent or not message.text.isascii()


@each_transport
async def test_pdfs_are_sent_and_come_back(provider, name):
    writer = pypdf.PdfWriter()
    writer.add_blank_page(100, 100)
    writer.write(buffer := io.BytesIO())
    pdf, makers = buffer.getvalue(), Makers(provider)
    document, bare = file(data_url(pdf, "application/pdf")), file(base64.b64encode(pdf).decode())
    given = [user([document]), assistant(None, call("c")), result("c", [bare]), assistant("Blank.")]
    async with agent(makers.model(name, pdf=True)) as runtime:
        session = await runtime.sessions.new(messages=given)
        converted = to_openai(await session.messages())
        await runtime.run("Go on.", session=session)
        copy = await runtime.sessions.new(messages=converted)
    assert (makers.refused, pdfs_in(provider.last.body)) == ([], [pdf, pdf])
    check_chat({"model": "m", "stream": True, "messages": converted})
    assert converted[0] == given[0]
    assert (await copy.messages())[2].parts[1].data == pdf


@each_transport
async def test_every_protocol_resumes_after_an_imported_call(provider, name):
    makers = Makers(provider)
    async with agent(makers.model(name), thinking="high") as runtime:
        session = await runtime.sessions.new(messages=PLAIN[:3])
        assert (await runtime.resume(session)).text == "ok"
    assert makers.refused == []


async def test_awkward_list(sessions):
    messages = await (await sessions.new(messages=AWKWARD)).messages()
    assert [(message.role[0], message.text) for message in messages] == [
        *[("a", "Welcome!"), ("u", ""), ("a", "One moment.")],
        *[("a", ""), ("t", ""), ("t", "two\nparts"), ("a", "I cannot.")],
        *[("u", ""), ("u", "Again."), ("a", ""), ("t", "second")],
        *[("a", ""), ("t", ""), ("a", "Bye.\nNo more.")],
    ]
    thinking, first, broken = messages[3].parts
    assert (thinking.text, first.id, broken.invalid_arguments) == (
        "Hm.",
        "functions.read:0",
        "{broken",
    )
    calls = [part for m in messages for part in m.parts if isinstance(part, CallPart)]
    assert len({call.id for call in calls}) == 5
    answered = [m.parts[0].call_id for m in messages if m.role == "tool"]
    assert answered == [call.id for call in calls if call.id != "never answered"]
    converted = to_openai(messages)
    check_chat({"model": "m", "stream": True, "messages": converted})
    assert to_openai(await (await sessions.new(messages=converted)).messages()) == converted


async def test_the_sdks_own_objects_and_their_dumps(sessions):
    from openai.types.chat import ChatCompletionMessage

    custom = {"id": "c2", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    step = ChatCompletionMessage(**assistant(None, call("c1"), custom))
    citation = {"start_index": 0, "end_index": 1, "title": "T", "url": "https://example.com"}
    annotations = [{"type": "url_citation", "url_citation": citation}]
    answer = ChatCompletionMessage(**assistant("So.", annotations=annotations))
    forms = [step, step.model_dump(), assistant(None, *step.tool_calls)]
    for form in forms:
        given = [user("q"), form, result("c1", "r1"), result("c2", "r2"), answer.model_dump()]
        session = await sessions.new(messages=given)
        calls = (await session.messages())[1].parts
        assert [call.arguments for call in calls] == [{"path": "a"}, {"input": "SELECT 1"}]
        assert session.entries[-1]["qi_core"]["annotations"] == annotations


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hm."},
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
    ],
)
async def test_reasoning_is_shown_once_and_never_sent(sessions, fields):
    session = await sessions.new(messages=[user("q"), assistant("a", **fields)])
    assert [part.text for part in (await session.messages())[1].parts] == ["Hm.", "a"]
    assert "Hm." not in str(await next_messages(session))


async def test_system_messages_keep_their_force(sessions):
    given = [system("Be a grocer."), system("Be kind.", "developer"), user("q"), system("Hurry.")]
    session = await sessions.fork(await sessions.new(messages=[*given, assistant("a")]))
    assert (session.instructions, session.label) == ("Be a grocer.\n\nBe kind.", "q @fork")
    assert [message.text for message in await session.messages()] == ["q", "a"]
    sent = await next_messages(session, instructions="Be brief.")
    assert sent[0] == system("Be brief.\n\nBe a grocer.\n\nBe kind.")
    assert contents(sent) == ["q", "<system>\nHurry.\n</system>", "a", "go on"]
    sent = await next_messages(session, instructions=session.instructions)
    assert sent[0] == system(session.instructions)


@pytest.mark.parametrize(
    "options", [{}, {"read_only": True}, {"approval": True}, {"external": True}]
)
async def test_a_call_with_no_result_never_runs(sessions, options):
    runs = []
    read = tool(lambda path: runs.append(path), name="read", **options)
    original = await sessions.new(messages=[user("q"), assistant(None, call("c"))])
    for session in (await sessions.fork(original), original):
        model = ScriptedModel("I cannot tell.")
        resumed = await Runtime(model=model, tools=[read]).resume(session)
        assert (resumed.status, session.pending, runs) == ("completed", (), [])
        assert "outcome unknown" in model.requests[0].messages[-1]["content"]


async def test_a_resume_answers_a_list_that_ends_with_the_user(sessions):
    session = await sessions.new(messages=[user("q")])
    resumed = await Runtime(model=ScriptedModel("a")).resume(session)
    assert [message.text for message in resumed.messages] == ["a"]


async def test_values_keep_their_ids_and_times(sessions):
    time = datetime(2024, 5, 1, 12, tzinfo=UTC)
    notes = AttachmentPart.from_bytes(b"a,b", media_type="text/csv", name="notes.csv")
    given = [
        Message(id="m1", role="user", text="q", parts=[notes], time=time),
        Message(id="m1", role="assistant", text="Ha", time=time, model="a/b", cut_off="length"),
    ]
    session = await sessions.new(messages=given, title="Old")
    first, second = await session.messages()
    assert (first.id, first.time, first.parts[1].data) == ("m1", time, b"a,b")
    assert (second.id != "m1", second.model, second.cut_off) == (True, "a/b", "length")
    assert ((await sessions.info(session)).updated, session.title) == (time, "Old")


@pytest.mark.parametrize("name", ["created_at", "timestamp", "created", "time"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda time: time,
        lambda time: time.isoformat().replace("+00:00", "Z"),
        lambda time: str(time.astimezone().replace(tzinfo=None)),
        lambda time: time.timestamp(),
        lambda time: int(time.timestamp() * 1000),
        lambda time: str(int(time.timestamp())),
    ],
    ids=["datetime", "iso", "local", "seconds", "milliseconds", "digits"],
)
async def test_dicts_keep_their_ids_times_and_models(sessions, name, encode):
    first, last = datetime(2024, 5, 1, 12, tzinfo=UTC), datetime(2024, 6, 1, tzinfo=UTC)
    question = user("q", id=7, **{name: encode(first)})
    step = assistant(None, call("c"), id="m2", model="gpt-4o", **{name: encode(last)})
    session = await sessions.new(messages=[system("s"), question, step, result("c", "r")])
    asked, called, answered = await session.messages()
    assert (asked.id, called.id, called.model, session.model) == ("7", "m2", "gpt-4o", None)
    assert (asked.time, called.time, answered.time) == (first, last, last)
    [info] = (await sessions.list()).items
    assert (info.created, info.updated, info.cost) == (first, last, 0)


async def test_a_list_that_is_too_long_for_the_window_is_compacted(sessions):
    given = [
        role(f"message {n} " + "word " * 200) for n in range(100) for role in (user, assistant)
    ]
    session = await sessions.new(messages=given)
    model = ScriptedModel(*["Short."] * 40, context_window=16_000)
    assert (await Runtime(model=model).run("Go on.", session=session)).status == "completed"
    assert len(await session.messages()) == 202


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ({"role": "human", "content": "q"}, "unknown role 'human'. Use system"),
        ({"content": "q"}, "unknown role None"),
        ({"role": ["user"], "content": "q"}, "unknown role"),
        ("hello", "type str. Give a Message or a dict"),
        (user({"a": 1}), "json.dumps"),
        (user(b"q"), "not JSON"),
        (user(["q"]), "list of parts"),
        (user([{"type": "text"}]), 'no "text"'),
        (user([text(5)]), "Give it as a string"),
        (user([{"type": "input_audio", "input_audio": {}}]), "unknown type 'input_audio'"),
        (user([image("https://example.com/a.png")]), "no other URL is fetched"),
        (user([image("data:image/png;base64,AAAA")]), "not a whole PNG"),
        (user([image("data:image/png;base64,A")]), "not a whole data URL"),
        (user([{"type": "file", "file": {"file_id": "file-1"}}]), "Download the file"),
        (user([{"type": "file", "file": {"file_data": "//4A"}}]), "not an image, a PDF or text"),
        (user([file(data_url(b"%PDF-1.7 cut", "application/pdf"))]), "not a whole PDF"),
        (user([file("https://example.com/a.pdf")]), "no other URL is fetched"),
        (user("q", images=["AAAA"]), "field 'images'"),
        (user("q", seen=False), "field 'seen'"),
        (user([text("q") | {"citations": ["c"]}]), "part has the field 'citations'"),
        (user([{**PICTURE, "caption": "c"}]), "part has the field 'caption'"),
        (assistant(None, call("c") | {"result": "r"}), "call has the field 'result'"),
        (assistant(None, function_call={"name": "f", "args": {"n": 1}}), "field 'args'"),
        (user("q", created_at="last week"), "created_at .* cannot be read"),
        (user("q", time=1.5), "time .* cannot be read"),
        (user("q", created=1714564800, time=1714564801), "time is a second time"),
        (user("q", tool_calls=[call("c")]), "field 'tool_calls'"),
        (system([PICTURE]), "only text"),
        (assistant([PICTURE]), "takes no attachment"),
        (assistant(None, audio={"id": "a"}), "field 'audio'"),
        (assistant(None, {"id": "c"}), "call with no name"),
        (assistant(None, tool_calls="c"), "not a list"),
        (result("other", "r"), "call 'other'.*Add the message with the call"),
        (result("call_1", "twice"), "call 'call_1'"),
        ({"role": "tool", "content": "r"}, "names no call"),
        (Message(role="system", text="s"), "Message.role is not valid"),
        (Message(role="tool"), "exactly one"),
        (Message(role="user", parts=[ResultPart(call_id="c", text="r")]), "takes no result"),
        (
            Message(role="assistant", parts=[CallPart(id="c", name="n", arguments=nested(200))]),
            "deep",
        ),
        ({"role": "user", "parts": [{"type": "video"}]}, "unknown type 'video'"),
        ({"role": "user", "parts": [{"type": "text"}]}, "TextPart.text"),
        ({"role": "user", "parts": [], "content": "q"}, "Message.content"),
    ],
)
async def test_a_list_that_cannot_be_taken_whole_is_refused(sessions, bad, says):
    with pytest.raises(InvalidInput, match=rf"messages\[7\] cannot be imported.*{says}"):
        await sessions.new(id="old", messages=[*PLAIN, bad, user("q")])
    assert await ids(sessions.list()) == []
    assert await (await sessions.new(id="old", messages=[])).messages() == ()


async def test_what_is_no_list_and_a_taken_id_are_refused(sessions):
    for given in ("hello", user("q"), 5):
        with pytest.raises(InvalidInput, match="Give a list of messages"):
            await sessions.new(messages=given)
    await sessions.new(id="old", messages=PLAIN)
    with pytest.raises(SessionExists):
        await sessions.new(id="old", messages=[user("other")])
    assert to_openai(await (await sessions.open("old")).messages()) == PLAIN


async def test_one_of_several_callers_creates_the_session(store):
    sessions = Sessions(store)
    tries = [sessions.new(id="old", messages=PLAIN) for _ in range(4)]
    outcomes = await asyncio.gather(*tries, return_exceptions=True)
    assert sorted(map(type, outcomes), key=str) == [Session, *[SessionExists] * 3]
    async with (await sessions.open("old")).hold():
        with pytest.raises(SessionExists):
            await sessions.new(id="old", messages=PLAIN)


@pytest.mark.parametrize("format", ["json", "jsonl"])
async def test_an_imported_session_can_be_exported(sessions, tmp_path, format):
    session = await sessions.new(messages=AWKWARD)
    assert "Welcome!" in await sessions.export(session, format="html")
    (path := tmp_path / "export").write_text(await sessions.export(session, format=format))
    copy = await sessions.import_file(path, id="copy")
    assert await copy.messages() == await session.messages()
    assert copy.instructions == "You are a grocer."


@pytest.mark.parametrize("seed", range(20))
async def test_random_lists_give_valid_requests_and_lose_no_result(sessions, seed):
    choose, given, waiting, answers = random.Random(seed), [user("q")], [], {}
    for number in range(30):
        kind = choose.choice("uacccrrrs")
        if kind == "c":
            new_ids = choose.sample("xyz", choose.randint(1, 3))
            waiting = [(id, key) for id, key in waiting if id not in new_ids]
            waiting += [(id, f"{number}{id}") for id in new_ids]
            given.append(assistant(None, *(call(id, f'{{"k":"{number}{id}"}}') for id in new_ids)))
        elif kind == "r" and waiting:
            id, key = waiting.pop(choose.randrange(len(waiting)))
            given.append(result(id, answers.setdefault(key, f"result {key}")))
        else:
            given.append({"u": user, "s": system}.get(kind, assistant)(f"m{number}"))
    session = await sessions.new(messages=given)
    for messages in (to_openai(await session.messages()), await next_messages(session)):
        assert_valid(messages)
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        keys = {call["id"]: json.loads(call["function"]["arguments"])["k"] for call in calls}
        found = {keys[m["tool_call_id"]]: m["content"] for m in messages if m["role"] == "tool"}
        assert {key: text for key, text in found.items() if text.startswith("result")} == answers


def as_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        lambda messages: json.dumps(messages, indent=2),
        lambda messages: json.dumps({"model": "m", "messages": messages}, indent=2),
        lambda messages: as_lines([{"messages": messages}]),
        as_lines,
    ],
    ids=["array", "indented", "request", "one-line", "lines"],
)
async def test_files(tmp_path, encode, ours, windows):
    sessions, path = Sessions(MemoryStore(), cwd=tmp_path), tmp_path / "chat.json"
    values = await (await sessions.new(messages=PLAIN)).messages()
    path.write_text(encode([message.to_dict() for message in values] if ours else PLAIN))
    if windows:
        as_on_windows(path)
    session = await sessions.import_file(path)
    assert to_openai(await session.messages()) == PLAIN
    assert (session.cwd, session.usage().cost, session.damage) == (str(tmp_path), 0, ())


@pytest.mark.parametrize(
    "fields", [{}, {"id": "m1"}, {"timestamp": "2024-05-01T12:00:00Z"}, {"model": "gpt-4o"}]
)
async def test_lines_of_plain_text_keep_their_system_message(sessions, tmp_path, fields):
    path = tmp_path / "chat.jsonl"
    path.write_text(as_lines([system("s"), user("q", **fields), assistant("a", **fields)]))
    session = await sessions.import_file(path)
    assert (session.instructions, session.usage().cost, session.damage) == ("s", 0, ())
    assert len({"chat", session.id, (await sessions.import_file(path)).id}) == 3


async def test_a_file_keeps_fields_of_its_own(sessions, tmp_path):
    own = {"user_id": 0, "usage": {"tokens": 3}, "created_at": "last week"}
    given = [system("s") | own, user("q", **own), assistant("a", reasoning="Hm.", **own)]
    (path := tmp_path / "chat.json").write_text(json.dumps({"model": "m", "messages": given}))
    session = await sessions.import_file(path)
    kept = [entry.get("qi_core", {}).get("imported_fields") for entry in session.entries]
    assert kept == [own, own, None, own]
    header = (await sessions.store.read(session.id)).header
    assert header["qi_core"]["imported_fields"] == {"model": "m"}
    assert contents(await next_messages(session)) == ["q", "a", "go on"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (as_lines([{"messages": PLAIN}] * 2), "several conversations"),
        (as_lines([{"id": 1, "messages": PLAIN}] * 2), "several conversations"),
        (as_lines([PLAIN] * 2), "several conversations"),
        (json.dumps(PLAIN, indent=1)[:100], "is not JSON at line 8"),
        (as_lines(PLAIN)[:-9], "chat.json is not JSON at line 7.*Fix"),
        (as_lines([user("q")]) + '{"role": "ass\n' + as_lines([user("r")]), "at line 2"),
        (as_lines([user("q", id="m1"), 5]), "Line 2 of .* is not a JSON object"),
        (as_lines(PLAIN).replace("\n", "\r"), "end in CR alone"),
        (as_lines(PLAIN).replace("\n", ",\n"), "line 1.*trailing comma"),
        (as_lines(PLAIN)[:-2] + ",}", "line 7.*trailing comma"),
        (json.dumps(PLAIN)[:-1] + ",]", "trailing comma"),
        (json.dumps({"title": "t", "messages": PLAIN})[:-1] + ",}", "trailing comma"),
        (json.dumps({"title": "t", "messages": PLAIN}, indent=1)[:-1] + ",}", "trailing comma"),
        (json.dumps({"system": "s", "messages": PLAIN}), "'system' beside its messages"),
        (json.dumps({"system_prompt": "s", "messages": PLAIN}), "'system_prompt' beside"),
        (as_lines([user("q", images=["AAAA"])]), "field 'images'"),
        (as_lines([{"role": "user", "message": "q"}]), "field 'message'"),
        (json.dumps([user("q"), result("c", "r")]), r"chat.json, messages\[1\]"),
        ("[]", "empty list"),
        (as_lines(PLAIN).encode("cp1252"), "Line 6 of .* is not UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
async def test_bad_files_are_refused(sessions, tmp_path, content, says):
    path = tmp_path / "chat.json"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InvalidInput, match=says):
        await sessions.import_file(path)
    assert await ids(sessions.list()) == []
