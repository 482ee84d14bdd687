"""Automatic titles, which never get in a turn's way."""

import asyncio

import pytest
from support import events_of, never, said, talk
from support.provider import says

from qi_core import Runtime, Sessions, hookimpl, load_runtime
from qi_core.errors import ModelError, StoreError
from qi_core.events import TitleSet
from qi_core.extensions import titles
from qi_core.stores import MemoryStore
from qi_core.testing import Reply, ScriptedModel


class Namer:
    """A model whose answer to a turn waits until the request for a title has been dealt with."""

    name, provider, context_window = "namer", "test", None

    def __init__(self, *titles):
        self.titles = ScriptedModel(*titles)

    async def stream(self, request):
        naming = "Write a title" in request.messages[0]["content"]
        if not naming:
            tasks = [task for task in asyncio.all_tasks() if "qi_during_turn" in task.get_name()]
            await asyncio.gather(*tasks)
        async for chunk in (self.titles if naming else ScriptedModel("answer")).stream(request):
            yield chunk


async def test_title_is_stored_announced_and_counted_and_asked_for_once(store):
    model = Namer(Reply("Parser fix", usage={"prompt_tokens": 30, "completion_tokens": 2}))
    runtime = Runtime(model=model, store=store, extensions=[titles()])
    events = await events_of(runtime, "Fix the parser")
    assert [event.title for event in events if isinstance(event, TitleSet)] == ["Parser fix"]
    session = await runtime.sessions.latest()
    assert (session.title, said(session)) == ("Parser fix", ["Fix the parser", "answer"])
    usage = session.usage()
    assert (usage.total_tokens, usage.llm_calls, usage.steps) == (32, 2, 1)
    await runtime.run("again", session=session)
    [request] = model.titles.requests
    assert (request.messages[-1]["content"], list(request.tools)) == ("Fix the parser", [])


@pytest.mark.parametrize("placeholder", ["", "tui"])
async def test_older_session_is_named_after_its_first_prompt(placeholder):
    runtime = Runtime(
        model=Namer(lambda request: request.messages[-1]["content"]), extensions=[titles()]
    )
    session = await talk(await runtime.sessions.new(title=placeholder), "Explain the repo", "a")
    await runtime.run("Now add a test", session=session)
    assert session.title == "Explain the repo"


@pytest.mark.parametrize(
    ("answer", "title"),
    [
        ('Title: "Parser fix".\nI chose it because', "Parser fix"),
        ("<think>hm</think>\n《修复解析》", "修复解析"),
        ("A very long title that a model would write", "A very long title that a model"),
        ("\x1b\x07 ", ""),
    ],
)
async def test_what_models_put_around_a_title_is_dropped(answer, title):
    result = await Runtime(model=Namer(answer), extensions=[titles()]).run("q")
    assert result.session.title == title


async def test_name_given_elsewhere_while_the_model_thinks_wins(store, factory):
    async def slow(_):
        await Sessions(factory()).rename("s", "Mine")
        return "The model's"

    runtime = Runtime(model=Namer(slow), store=store, extensions=[titles()])
    events = await events_of(runtime, session=await runtime.sessions.new(id="s"))
    assert (await runtime.sessions.open("s")).title == "Mine"
    assert not any(isinstance(event, TitleSet) for event in events)


async def test_failure_of_the_model_or_the_store_does_not_fail_the_turn():
    class NoRenames(MemoryStore):
        async def update(self, id, changes, **options):
            if "title" in changes:
                raise StoreError("no")
            return await super().update(id, changes, **options)

    model = Namer(ModelError("down"), "A title")
    runtime = Runtime(model=model, store=NoRenames(), extensions=[titles()])
    session = await runtime.sessions.new()
    for _ in range(2):
        result = await runtime.run("q", session=session)
        assert (result.status, result.notices, session.label) == ("completed", (), "q")
    assert len(model.titles.requests) == 2


@pytest.mark.parametrize("status", ["completed", "aborted"])
async def test_title_that_is_late_ends_with_the_turn(status):
    asked = asyncio.Event()

    async def step(request):
        if "Write a title" in request.messages[0]["content"]:
            asked.set()
            await never()
        await asked.wait()
        return "answer" if status == "completed" else await never()

    before = asyncio.all_tasks()
    runtime = Runtime(model=ScriptedModel(step, step), extensions=[titles()])
    async with runtime.stream("q") as run:
        await asked.wait()
        if status == "aborted":
            run.abort()
        assert (await run.result()).status == status
    assert run.session.title == ""
    assert asyncio.all_tasks() <= before


async def test_very_long_session_is_not_rewritten_for_a_title():
    model, store = Namer("Title"), MemoryStore()
    entries = [{"type": "message", "role": "user", "content": "q"}] * 1001
    await store.create({"id": "s"}, entries, summary={})
    runtime = Runtime(model=model, store=store, extensions=[titles()])
    await runtime.run("q", session=await runtime.sessions.open("s"))
    assert model.titles.requests == []


async def test_hosts_request_hook_sees_the_request_for_a_title():
    class Watch:
        @hookimpl
        def qi_request(self, request):
            seen.append(request)

    seen, model = [], Namer("A title")
    await Runtime(model=model, extensions=[titles(), Watch()]).run("q")
    assert model.titles.requests[0] in seen


async def test_on_in_load_runtime_unless_turned_off_and_never_in_a_bare_runtime(configure):
    async def title(runtime):
        async with runtime:
            return (await runtime.run("q")).session.title

    assert await title(load_runtime(model=Namer("A title"))) == "A title"
    assert await title(Runtime(model=Namer("A title"))) == ""
    assert await title(load_runtime(model=Namer("A title"), auto_title=False)) == ""
    configure(settings={"autoTitle": False})
    assert await title(load_runtime(model=Namer("A title"))) == ""


def test_qi_asks_for_no_title_that_it_would_not_keep(qi, endpoint):
    endpoint.will(says("a"), says("a"))
    for flags in (["--no-session"], ["--name", "Mine"]):
        assert qi("-p", *flags, "q").stdout == b"a\n"
    assert endpoint.title_requests == []
