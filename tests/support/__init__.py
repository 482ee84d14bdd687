"""Helpers that several test files share."""

import asyncio
import io
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import PIL.Image
import pytest

from qi_core import Runtime, Sessions, load_runtime, tool
from qi_core.extensions import coding
from qi_core.stores import JsonlStore, Query, SqliteStore
from qi_core.testing import Call, Reply, ScriptedModel
from support.postgres import sql

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
LEASE_SECONDS = 2
LONG = "long " * 4000


def need(program):
    """Return the path of a program. If it is missing, skip the test, or fail it in CI."""
    missing = pytest.fail if os.environ.get("CI") else pytest.skip
    return shutil.which(program) or missing(f"{program} is not installed.")


async def events_of(runtime, prompt="go", **options):
    """Run a turn, and return its events."""
    async with runtime.stream(prompt, **options) as run:
        return [event async for event in run]


async def talk(session, *pairs):
    """Run a turn for each prompt and answer, and return the session."""
    async with Runtime(model=ScriptedModel(*pairs[1::2])) as runtime:
        for prompt in pairs[::2]:
            await runtime.run(prompt, session=session)
    return session


async def full_session(store, id="full"):
    """Make a session with all that a copy could lose: branches, a blob, and an owned session."""
    sessions, long = Sessions(store), tool(lambda: LONG, name="long")
    session = await talk(await sessions.new(id=id, title="标题", cwd="/project"), "q0", "a0")
    session.move_to(None)
    step = Reply("Looking.", calls=[Call("long")], thinking="hm", usage={"prompt_tokens": 7})
    await Runtime(model=ScriptedModel(step, "a\0\u2028"), tools=[long]).run("q1", session=session)
    await sessions.tag(session, ["kept"])
    await store.update(id, {"unknown": {"key": 1}})
    unknown = {"type": "later", "id": "x", "parentId": session.leaf, "number": 1.5}
    await store.append(id, [unknown], expect=len(session.entries), summary={})
    owned = {"type": "session", "version": 2, "id": f"{id}-child", "title": "", "owner": id}
    blobs = [await store.put_blob(owned["id"], b"\xff\0")]
    entry = {"type": "later", "id": "y", "parentId": None, "qi_core": {"blobs": blobs}}
    await store.create(owned, [entry], summary={})
    return await sessions.open(id)


async def everything(store, id):
    """Return a session's header, entries, blobs and owned sessions, as a store holds them."""
    found = await store.read(id)
    digests = [
        digest for entry in found.entries for digest in entry.get("qi_core", {}).get("blobs", ())
    ]
    owned = sorted((await store.list(Query(owner=id))).items, key=lambda listing: listing.id)
    return {
        "header": found.header,
        "entries": found.entries,
        "blobs": [await store.get_blob(id, digest) for digest in digests],
        "owned": [await everything(store, child.id) for child in owned],
    }


def load_sample(factory, folder):
    """Copy the sessions that a release wrote into the empty storage of a `factory` fixture."""
    [place] = factory.args
    if factory.func is JsonlStore:
        shutil.copytree(folder / "folder", place)
    elif factory.func is SqliteStore:
        place.parent.mkdir()
        shutil.copy(folder / "sqlite.db", place)
    else:
        sql(place, (folder / "postgres.sql").read_text())


async def ids(page):
    """Await a page of results, and return the ids of its items."""
    return [item.id for item in (await page).items]


async def tool_entries(*calls, **runtime_options):
    """Have the model make these calls in one reply, and return the entries of their results."""
    model = ScriptedModel(Reply(calls=calls), "done")
    async with Runtime(model=model, **runtime_options) as runtime:
        result = await runtime.run("go")
    assert_valid(model.requests[-1].messages)
    seen = [m["content"] for m in model.requests[-1].messages if m["role"] == "tool"]
    [step] = [e for e in result.session.entries if e.get("custom_type") == "assistant_narration"]
    by_call = {e["qi_core"]["call_id"]: e for e in result.session.entries if e.type == "tool"}
    ordered = [by_call[call["id"]] for call in step["qi_core"]["calls"]]
    return [{**entry, "seen": text} for entry, text in zip(ordered, seen, strict=True)]


async def use(project, name, limits=None, **arguments):
    """Call one coding tool. Return its entry, with the text that the model got as `seen`."""
    options = {"cwd": project, "extensions": [coding()], "limits": limits}
    [entry] = await tool_entries(Call(name, arguments), **options)
    return entry


async def next_messages(session, prompt="go on", **runtime_options):
    """Run one more turn, check that its request is valid, and return the request's messages."""
    model = ScriptedModel("fine")
    async with Runtime(model=model, **runtime_options) as runtime:
        await runtime.run(prompt, session=session)
    assert_valid(model.requests[0].messages)
    return model.requests[0].messages


def assert_valid(messages):
    """Assert that a provider would accept these messages."""
    json.dumps(messages, ensure_ascii=False, allow_nan=False).encode()
    spoken = [message for message in messages if message["role"] != "system"]
    assert spoken[0]["role"] == "user"
    waiting, used = [], set()
    for message in spoken:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
        else:
            assert not waiting
        for call in message.get("tool_calls", ()):
            assert call["id"] not in used
            assert re.fullmatch(r"[\w-]{1,64}", call["function"]["name"])
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            used.add(call["id"])
            waiting.append(call["id"])
        if message.get("content") is None:
            assert message["tool_calls"]
        elif isinstance(content := message["content"], list):
            assert (message["role"], bool(content[0]["text"].strip())) == ("user", True)
        else:
            assert content.strip()
    assert not waiting


def contents(messages):
    """Return the content of each message but the system prompt."""
    return [message["content"] for message in messages if message["role"] != "system"]


def after_facts(content):
    """Return a sent message's content without the `<context>` facts that are put before it."""
    if isinstance(content, list):
        return [part for part in content if not part.get("text", "").startswith("<context")]
    return content and re.sub(r"(?s)^<context.*</context>\n\n", "", content)


def last_prompt(provider):
    """Return the last message that a provider received, without the facts."""
    return after_facts(provider.last.body["messages"][-1]["content"])


def said(session):
    """Return the text of each prompt and answer on a session's current branch."""
    return [entry["content"] for entry in session.branch() if entry.type == "message"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def hears_ctrl_c():
    """Restore SIGINT, as a `preexec_fn`. A suite run in the background passes it on as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_gone(pid):
    """Return whether a process has ended. A zombie counts as ended."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(int(pid))], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")


def png(side):
    PIL.Image.new("RGB", (side, side), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def never(*_):
    """Wait for ever."""
    await asyncio.Event().wait()


def write(path, content):
    """Write text, or anything else as JSON, making the folders on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def as_on_windows(file):
    """Rewrite a file with CRLF line endings and a byte order mark."""
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))


def offered(request):
    """Return the names of the tools in a request to a scripted model."""
    return [spec["function"]["name"] for spec in request.tools]


def told(request):
    """Return the text of all of a request's messages."""
    return "\n".join(str(message.get("content")) for message in request.messages)


def results(session):
    """Return the text of each tool result on a session's current branch."""
    return [entry["result"] for entry in session.branch() if entry.type == "tool"]


def notices_in(events):
    return [event.text for event in events if event.kind == "notice"]


async def loaded(project, *script, prompt="go", **options):
    """Run a turn as `qi` would. Return the model's requests, the notices and the result."""
    model = ScriptedModel(*script or ["done"])
    async with (
        load_runtime(cwd=project, model=model, auto_title=False, **options) as runtime,
        runtime.stream(prompt) as run,
    ):
        notices = notices_in([event async for event in run])
        return Turn(model.requests, notices, await run.result())


class Turn(NamedTuple):
    """The model's requests, the notices and the result of one turn."""

    requests: list
    notices: list
    result: object
