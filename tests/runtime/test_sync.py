"""Blocking calls work wherever a program can make them."""

import asyncio
import contextvars
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import said
from support.provider import HANG, Response, chunk, says

from qi_core import Prompt, Runtime, Sessions, SyncRun, TextDelta, hookimpl, sync, tool
from qi_core.errors import InvalidInput, ModelError
from qi_core.models import ChatCompletions
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel


@pytest.fixture
def echo(provider):
    provider.answer = lambda body: says(body["messages"][-1]["content"])
    model = ChatCompletions("m", base_url=provider.url)
    yield model
    sync(model.aclose())


def test_run_sync_works_twice_in_a_row_and_from_five_threads(echo, factory, provider):
    with Runtime(model=echo, store=(store := factory())) as runtime:

        def talk(name):
            session = runtime.run_sync(f"{name}1").session
            runtime.run_sync(f"{name}2", session=session)
            return said(sync(runtime.sessions.open(session.id)))

        assert talk("z") == ["z1", "z1", "z2", "z2"]
        assert len({request.port for request in provider.requests}) == 1
        with ThreadPoolExecutor(5) as threads:
            heard = list(threads.map(talk, "abcde"))
    sync(store.aclose())
    assert heard == [[f"{name}{n}" for n in "1122"] for name in "abcde"]


async def test_stream_sync_works_inside_a_running_loop(echo):
    with Runtime(model=echo) as runtime, runtime.stream_sync("hello") as run:
        assert [event.text for event in run if isinstance(event, TextDelta)] == ["hello"]


def test_leaving_a_stream_stores_the_partial_answer(echo, provider):
    provider.will(Response([chunk(content="Half"), HANG]))
    with Runtime(model=echo) as runtime, runtime.stream_sync("go") as run:
        next(event for event in run if isinstance(event, TextDelta))
        run.follow_up("next")
    assert (said(run.session), run.abort()) == (["go", "Half"], ("next",))


def test_sync_code_can_approve_a_call_and_stream_the_resume():
    waits = tool(lambda: "", name="waits", approval=True)
    with Runtime(model=ScriptedModel(Call("waits"), "done"), tools=[waits]) as runtime:
        session = runtime.run_sync("go").session
        sync(session.decide(session.pending[0].id, allow=True))
        with SyncRun(runtime.stream_resume(session)) as run:
            assert run.result().text == "done"


def test_a_tool_sees_the_callers_context_variables():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    model = ScriptedModel(Call("who"), lambda request: request.messages[-1]["content"])
    runtime = Runtime(model=model, tools=[tool(lambda: tenant.get(), name="who")])
    assert runtime.run_sync("go").text == "acme"


def test_errors_reach_the_caller():
    runtime = Runtime(model=ScriptedModel(*[ModelError("down")] * 2))
    with pytest.raises(ModelError, match="down"):
        runtime.run_sync("go")
    with pytest.raises(ModelError, match="down"), runtime.stream_sync("go") as run:
        list(run)
    with pytest.raises(InvalidInput, match="call that you would await"):
        sync(runtime.sessions.new)
    with pytest.raises(InvalidInput, match="Write `with"):
        list(runtime.stream_sync("go"))


def test_an_exit_in_a_hook_does_not_stop_the_shared_loop():
    class Quits:
        @hookimpl
        def qi_input(self):
            sys.exit()

    with pytest.raises((SystemExit, asyncio.CancelledError)):
        Runtime(model=ScriptedModel(), extensions=[Quits()]).run_sync("go")
    assert Runtime(model=ScriptedModel("ok")).run_sync("go").text == "ok"


def test_a_blocking_call_on_the_loop_itself_is_an_error_and_no_deadlock():
    def inner():
        return Runtime(model=ScriptedModel("inner")).run_sync("go").text

    async def blocking():
        return inner()

    model = ScriptedModel(Call("inner"), Call("blocking"), "done")
    session = Runtime(model=model, tools=[tool(inner), tool(blocking)]).run_sync("go").session
    plain, on_loop = (entry["result"] for entry in session.entries if entry.type == "tool")
    assert (plain, "Use await" in on_loop) == ("inner", True)


PROGRAM = """
import os, sys, warnings
from qi_core import Runtime, models, stores
url, folder = sys.argv[1:]
runtime = Runtime(model=models.ChatCompletions("m", base_url=url), store=stores.JsonlStore(folder))
"""


def start(code, provider, folder):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", PROGRAM + code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, provider.url, folder], **pipes)


def test_a_forked_worker_has_a_loop_of_its_own_and_neither_holds_up_the_exit(
    echo, provider, folder
):
    code = """
print(runtime.run_sync("before").text, flush=True)
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
if os.fork():
    os.wait()
    print(runtime.run_sync("parent").text)
else:
    print(runtime.run_sync("child").text, flush=True)
    os._exit(0)
"""
    assert start(code, provider, folder).communicate(timeout=60) == ("before\nchild\nparent\n", "")


def test_ctrl_c_stores_the_partial_answer(provider, folder):
    provider.will(Response([chunk(content="Half"), HANG]))
    code = """
import signal
from qi_core import hookimpl, sync
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
class Tell:
    @hookimpl
    def qi_event(self, event):
        if event.kind == "text_delta":
            print(event.text, flush=True)
model, store = sync(runtime.model_for()), runtime.sessions.store
runtime = Runtime(model=model, store=store, extensions=[Tell()])
runtime.run_sync("go", session=runtime.sessions.reserve(id="s"))
"""
    with start(code, provider, folder) as process:
        try:
            assert process.stdout.readline() == "Half\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
        finally:
            process.kill()
    assert said(sync(Sessions(JsonlStore(folder)).open("s"))) == ["go", "Half"]


def test_steering_and_a_follow_up_take_a_prompt_by_name(echo, provider):
    provider.will(Response([chunk(content="Half"), HANG]))
    with Runtime(model=echo) as runtime, runtime.stream_sync("go") as run:
        next(event for event in run if isinstance(event, TextDelta))
        run.steer(prompt=Prompt("now"))
        run.follow_up(prompt=Prompt("next"))
    assert run.abort() == ("now", "next")


def test_a_queued_message_can_be_withdrawn(echo, provider):
    provider.will(Response([chunk(content="Half"), HANG]))
    with Runtime(model=echo) as runtime, runtime.stream_sync("go") as run:
        next(event for event in run if isinstance(event, TextDelta))
        run.steer("now")
        assert (run.queued, run.accepts_input) == (("now",), True)
        assert run.withdraw() == [Prompt("now")]
    assert (run.abort(), run.accepts_input) == ((), False)
