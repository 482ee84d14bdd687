"""Running turns: events, aborts, failures, and many sessions at once."""

import asyncio
import gc
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anyio
import pytest
from support import assert_valid, contents, events_of, never, next_messages, said, until

from qi_core import Compaction, Limits, Retry, Runtime, TextDelta, hookimpl, tool
from qi_core.errors import ConfigError, InvalidInput, LimitExceeded, ModelError, SessionBusy
from qi_core.events import Retrying, ToolProgress, TurnEnd, TurnFailed
from qi_core.extensions import coding
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import LocalWorkspace


class Stalls(ScriptedModel):
    """A model that streams two words, and then hangs."""

    async def stream(self, request):
        self.requests.append(request)
        yield {"choices": [{"delta": {"content": "Half an"}}]}
        await never()


@tool(read_only=True)
async def ping(ctx):
    ctx.progress("working")
    return "pong"


async def test_a_turn_emits_its_events_in_order_and_each_is_one_json_line():
    first = Reply("Let me", calls=[Call("ping")], thinking="hm", usage={"prompt_tokens": 3})
    model = ScriptedModel(first, Reply("All\u2028well", usage={"prompt_tokens": 4}))
    events = await events_of(Runtime(model=model, tools=[ping]))
    lines = [json.loads(line) for event in events for line in event.to_json().splitlines()]
    assert " ".join(line["kind"] for line in lines) == (
        "turn_start prompted step_start thinking_delta text_delta text_delta tool_call_delta "
        "step_end tool_start tool_progress tool_end step_start text_delta text_delta step_end "
        "turn_end"
    )
    assert len({line["session_id"] for line in lines}) == 1
    assert len({lines[position]["call_id"] for position in (6, 8, 9, 10)}) == 1
    assert lines[10]["result"]["text"] == "pong"
    assert [lines[n]["usage"]["prompt_tokens"] for n in (7, 14, 15)] == [3, 4, 7]
    assert [event.time for event in events] == sorted(event.time for event in events)
    assert (lines[-1]["status"], lines[-1]["text"]) == ("completed", "All\u2028well")


async def test_a_turn_has_no_step_limit_by_default():
    model = ScriptedModel(*[Call("ping")] * 300, "done")
    result = await Runtime(model=model, tools=[ping]).run("go")
    assert (result.status, result.text, result.usage.steps) == ("completed", "done", 301)


async def test_script_that_runs_out_is_an_error():
    with pytest.raises(ModelError, match="script ran out"):
        await Runtime(model=ScriptedModel(Call("ping")), tools=[ping]).run("go")


async def test_abort_stores_the_partial_answer(store):
    runtime = Runtime(model=Stalls(), store=store)
    async with runtime.stream("go") as run:
        async for event in run:
            if isinstance(event, TextDelta):
                run.abort()
        result = await run.result()
    assert isinstance(event, TurnEnd)
    assert (result.status, result.text) == ("aborted", "Half an")
    session = await runtime.sessions.open(result.session.id)
    assert session.entries[-2]["qi_core"]["interrupted"] is True
    assert contents(await next_messages(session)) == ["go", "Half an", "go on"]


async def test_breaking_out_of_the_stream_stores_the_partial_answer(store):
    runtime = Runtime(model=Stalls(), store=store)
    before = asyncio.all_tasks()
    async with runtime.stream("go") as run:
        async for event in run:
            if isinstance(event, TextDelta):
                break
    assert said(await runtime.sessions.latest()) == ["go", "Half an"]
    await store.aclose()  # a pool has tasks of its own
    assert asyncio.all_tasks() <= before


async def test_error_in_the_callers_block_comes_out_as_it_is(store):
    runtime = Runtime(model=Stalls(), store=store)

    async def read():
        async with runtime.stream("go") as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await read()
    assert said(await runtime.sessions.latest()) == ["go", "Half an"]


async def test_a_web_client_that_disconnects_leaves_the_partial_answer_stored(store):
    """Web frameworks yield from inside the block, and then cancel through anyio."""
    runtime = Runtime(model=Stalls(), store=store)

    async def response():
        async with runtime.stream("go") as run:
            async for event in run:
                yield event

    with anyio.CancelScope() as scope:
        async for event in response():
            if isinstance(event, TextDelta):
                scope.cancel()
    assert scope.cancelled_caught
    assert said(await runtime.sessions.latest()) == ["go", "Half an"]


@pytest.mark.parametrize("ticks", range(0, 60, 2))
async def test_cancelling_at_any_moment_leaves_memory_and_store_in_agreement(store, ticks):
    act = tool(ping.function, name="act")
    step = Reply("one two", calls=[Call("ping"), Call("ping"), Call("act")])
    runtime = Runtime(model=ScriptedModel(step, "the end"), tools=[ping, act], store=store)
    session = await runtime.sessions.new()
    task = asyncio.create_task(runtime.run("go", session=session))
    while not session.entries:  # Count ticks only from when the prompt is stored.
        await asyncio.sleep(0)
    for _ in range(ticks):
        await asyncio.sleep(0)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled() or task.result().text == "the end"
    assert session.entries == (await runtime.sessions.open(session.id)).entries
    assert contents(await next_messages(session))[-1] == "go on"


async def test_abort_during_a_tool_marks_it_unknown_and_the_next_not_started():
    @tool
    async def slow(ctx):
        ctx.progress("started")
        await never()

    model = ScriptedModel(Reply(calls=[Call("slow"), Call("slow")]))
    async with Runtime(model=model, tools=[slow]).stream("go") as run:
        async for event in run:
            if isinstance(event, ToolProgress):
                run.abort()
    assert event.status == "aborted"
    _, _, first, second, _ = contents(await next_messages(run.session))
    assert "outcome unknown" in first
    assert "not started" in second


@pytest.mark.parametrize("swallows", [True, False])
async def test_nothing_starts_after_an_abort_that_a_tool_swallowed(swallows):
    @tool
    async def slow(ctx):
        ctx.progress("started")
        try:
            await never()
        except asyncio.CancelledError:
            return "ignored" if swallows else 1 / 0

    ran = []
    tools = [slow, tool(lambda: ran.append(1), name="deploy")]
    model = ScriptedModel(Reply(calls=[Call("slow"), Call("deploy")]))
    async with Runtime(model=model, tools=tools).stream("go") as run:
        async for event in run:
            if isinstance(event, ToolProgress):
                run.abort()
    assert (event.status, ran, len(model.requests)) == ("aborted", [], 1)


async def test_task_group_that_fails_inside_a_tool_is_no_abort():
    async def fail():
        raise KeyError

    @tool
    async def gather():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    result = await Runtime(model=ScriptedModel(Call("gather"), "done"), tools=[gather]).run("go")
    assert (result.status, result.text) == ("completed", "done")


async def test_a_hook_can_abort_its_own_turn(store):
    class Budget:
        @hookimpl
        def qi_turn_end(self):
            run.abort()
            return "More."

    runtime = Runtime(model=ScriptedModel("a b c d"), extensions=[Budget()], store=store)
    async with runtime.stream("go") as run:
        assert (await run.result()).status == "aborted"


async def test_cancelling_before_the_prompt_is_stored_leaves_no_prompt(store):
    entered = asyncio.Event()

    class Slow:
        @hookimpl
        async def qi_input(self):
            entered.set()
            await never()

    runtime = Runtime(model=ScriptedModel(), extensions=[Slow()], store=store)
    session = await runtime.sessions.new()
    task = asyncio.create_task(runtime.run("go", session=session))
    await entered.wait()
    task.cancel()
    await asyncio.wait([task], timeout=30)
    assert task.cancelled()
    assert contents(await next_messages(session)) == ["go on"]


async def test_waiting_for_the_result_takes_no_event_from_a_reader():
    async with Runtime(model=ScriptedModel("word " * 3000)).stream("go") as run:
        result = await run.result()
        assert "".join([e.text async for e in run if isinstance(e, TextDelta)]) == result.text


async def test_closing_the_runtime_aborts_its_runs():
    model = Stalls()
    async with Runtime(model=model) as runtime:
        task = asyncio.create_task(runtime.run("go"))
        await until(lambda: model.requests)
    assert (await task).status == "aborted"
    with pytest.raises(ConfigError, match="closed"):
        await runtime.run("again")


async def test_second_run_on_a_busy_session_is_refused_before_any_request(store):
    model = ScriptedModel(never)
    runtime = Runtime(model=model, store=store)
    session = await runtime.sessions.new()
    async with runtime.stream("one", session=session):
        await until(lambda: model.requests)
        with pytest.raises(SessionBusy):
            await runtime.stream("two", session=session).__aenter__()
        with pytest.raises(SessionBusy):
            session.move_to(None)
    assert (said(session), len(model.requests)) == (["one"], 1)


async def test_many_sessions_on_one_runtime_run_at_once_and_nothing_crosses(store):
    everyone = asyncio.Barrier(20)

    @tool
    async def whoami(ctx):
        await everyone.wait()
        return f"{ctx.context} {ctx.session.id}"

    def answer(request):
        last = request.messages[-1]
        return last["content"] if last["role"] == "tool" else Call("whoami")

    runtime = Runtime(model=ScriptedModel(*[answer] * 40), tools=[whoami], store=store)
    results = await asyncio.gather(*(runtime.run(f"q{n}", context=n) for n in range(20)))
    for n, result in enumerate(results):
        session = await runtime.sessions.open(result.session.id)
        assert said(session) == [f"q{n}", f"{n} {session.id}"]


async def test_each_runtime_and_workspace_keeps_its_own_cwd_and_env(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")

    async def run(name, runtime_options, run_options):
        show = Call("bash", {"command": 'echo "${PWD##*/} $WHO [$HOST_SECRET]"'})
        model = ScriptedModel(show, lambda request: request.messages[-1]["content"])
        runtime = Runtime(model=model, extensions=[coding()], **runtime_options)
        assert (await runtime.run("go", **run_options)).text == f"{name} {name} []\n"

    a, b = tmp_path / "a", tmp_path / "b"
    a.mkdir()
    b.mkdir()
    first = {"cwd": a, "env": {"WHO": "a"}}
    second = {"workspace": LocalWorkspace(b, env={"WHO": "b"})}
    await asyncio.gather(run("a", first, {}), run("b", first, second))


def test_one_runtime_works_on_several_loops_and_threads(factory):
    runtime = Runtime(model=ScriptedModel(*["hello"] * 7), store=factory())
    session = asyncio.run(runtime.run("one")).session
    asyncio.run(runtime.run("two", session=session))
    with ThreadPoolExecutor(5) as pool:
        results = pool.map(lambda n: asyncio.run(runtime.run(f"q{n}")), range(5))
        assert [said(result.session) for result in results] == [
            [f"q{n}", "hello"] for n in range(5)
        ]
    assert said(session) == ["one", "hello", "two", "hello"]


async def test_reader_that_lags_loses_no_text():
    text = "word " * 3000
    async with Runtime(model=ScriptedModel(text)).stream("go") as run:
        for _ in range(5000):
            await asyncio.sleep(0)
        assert said(run.session) == ["go"]  # the stream is held, not buffered
        assert "".join([e.text async for e in run if isinstance(e, TextDelta)]) == text


async def test_retries_back_off_and_then_fail_with_an_event():
    model = ScriptedModel(*[ModelError("Overloaded.", retryable=True) for _ in range(4)])
    events = []

    async def read():
        async with Runtime(model=model, retry=Retry(base_delay=0.001)).stream("go") as run:
            async for event in run:
                events.append(event)

    with pytest.raises(ModelError, match="Overloaded"):
        await read()
    delays = [event.delay for event in events if isinstance(event, Retrying)]
    assert [0.00075 <= delay / 2**n <= 0.001 for n, delay in enumerate(delays)] == [True] * 3
    assert isinstance(events[-1], TurnFailed)


async def test_failure_in_the_middle_of_a_turn_keeps_the_work_and_names_the_session(store):
    model = ScriptedModel(Call("ping"), RuntimeError("boom"))
    runtime = Runtime(model=model, tools=[ping], store=store)
    with pytest.raises(ModelError, match="boom") as raised:
        await runtime.run("go")
    session = await runtime.sessions.open(raised.value.session_id)
    assert contents(await next_messages(session)) == ["go", None, "pong", "go on"]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "says"),
    [
        (" \n", {}, InvalidInput, "empty"),
        ("é" * 6, {}, LimitExceeded, "prompt_bytes"),
        ([{"role": "user"}], {}, InvalidInput, "one string"),
        ("go", {"workspace": "."}, ConfigError, "LocalWorkspace"),
        ("go", {"thinking": "hard"}, InvalidInput, "xhigh"),
        ("go", {"session": "abc"}, InvalidInput, "sessions.open"),
        ("go", {"model": "claude"}, ConfigError, "provider/model"),
        ("go", {"model": "antropic/claude"}, ConfigError, "spelling"),
        ("go", {"model": "anthropic/claude"}, ConfigError, "ANTHROPIC_API_KEY"),
        ("go", {}, ConfigError, "No model is set"),
    ],
)
async def test_mistakes_are_named_and_store_nothing(prompt, options, error, says):
    runtime = Runtime(limits=Limits(prompt_bytes=10))
    session = await runtime.sessions.new()
    with pytest.raises(error, match=says):
        await runtime.run(prompt, **{"session": session, **options})
    assert session.entries == ()


async def test_mistakes_outside_a_turn_are_named_too():
    runtime = Runtime(model=ScriptedModel("a"))
    session = (await runtime.run("q")).session
    with pytest.raises(TypeError, match="summarise"):
        await runtime.move_to(session, None, summarise=True)
    assert session.current == session.leaf
    for call in (runtime.model_for(session.id), runtime.command("/any", session=session.id)):
        with pytest.raises(InvalidInput, match=r"sessions\.open"):
            await call


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Limits, "result_chars", "500"),
        (Limits, "result_chars", None),
        (Limits, "tool_timeout", math.nan),
        (Retry, "max_retries", -1),
        (Retry, "max_retries", None),
        (Retry, "base_delay", "1"),
        (Retry, "idle_timeout", 0),
        (Compaction, "keep_recent_tokens", None),
        (Compaction, "warn_ratio", "0.8"),
    ],
)
def test_a_number_that_cannot_work_is_refused_at_once(kind, name, value):
    with pytest.raises(ConfigError, match=rf"{kind.__name__}\.{name} is"):
        kind(**{name: value})


def named_models(*names):
    models = {f"test/{name}": ScriptedModel(*[name] * 5, name=name) for name in names}

    def resolve(name):
        if name not in models:
            raise ConfigError(f"{name} needs a key.")
        return models[name]

    return resolve


async def test_model_and_thinking_level_belong_to_the_session(store):
    options = {"model": "test/usual", "thinking": "low", "store": store}
    resolve = named_models("usual", "special")
    runtime = Runtime(resolve_model=resolve, **options)
    id = (await runtime.run("q", model="test/special", thinking="max")).session.id
    assert (await runtime.run("another session")).text == "usual"

    session = await runtime.sessions.open(id)
    assert (await runtime.run("q", session=session)).text == "special"
    assert resolve("test/special").requests[-1].thinking == "max"
    assert sum(entry.type.endswith("_change") for entry in session.entries) == 2
    assert_valid(resolve("test/special").requests[-1].messages)


async def test_session_whose_model_has_no_key_uses_the_default_with_a_notice():
    session = (await Runtime(model=ScriptedModel("hi", name="gone")).run("q")).session
    runtime = Runtime(model="test/usual", resolve_model=named_models("usual"))
    result = await runtime.run("q", session=session)
    assert (result.text, session.model) == ("usual", "test/usual")
    assert "test/gone needs a key" in result.notices[0]


@pytest.mark.parametrize("by_object", [True, False])
async def test_model_object_or_restore_model_false_wins_over_the_session(by_object):
    resolve = named_models("usual", "old")
    session = (await Runtime(model=resolve("test/old")).run("q")).session
    model = resolve("test/usual") if by_object else "test/usual"
    runtime = Runtime(model=model, resolve_model=resolve, restore_model=by_object)
    assert (await runtime.run("q", session=session)).text == "usual"


async def test_runtime_that_is_dropped_unclosed_ends_its_plugins_in_silence(project, caplog):
    ended = []

    class Lasting:
        @hookimpl
        @asynccontextmanager
        async def qi_lifespan(self):
            yield
            ended.append(True)

    await Runtime(model=ScriptedModel("a"), cwd=project, extensions=[coding(), Lasting()]).run("q")
    async with asyncio.timeout(60):
        while not (ended or caplog.text):
            gc.collect()
            await asyncio.sleep(0.01)
    assert (ended, caplog.text) == ([True], "")
