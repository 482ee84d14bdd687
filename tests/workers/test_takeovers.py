"""A job that a second worker takes over has the same result as one that a single worker runs."""

import asyncio
import logging
from collections import Counter

import pytest
from support import contents, never, results, talk, until
from support.workers import BlockingTool, running, working

from qi_core import Budget, Context, Runtime, Stop, hookimpl, tool
from qi_core.errors import StoreUnavailable
from qi_core.extensions import subagents
from qi_core.stores import PostgresStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workers import Fleet, Worker

pytestmark = pytest.mark.slow


class FaultyStore(PostgresStore):
    """A store that fails one append per session. `faults` has its number and whether it lands."""

    def __init__(self, dsn):
        super().__init__(dsn, lease_seconds=1)
        self.faults, self.appends = {}, Counter()

    async def append(self, id, entries, **options):
        self.appends[id] += 1
        number, lands = self.faults.get(id, (0, True))
        if lands or self.appends[id] != number:
            await super().append(id, entries, **options)
        if self.appends[id] == number:
            raise StoreUnavailable("The database has gone.")


@pytest.fixture
async def store(dsn):
    async with FaultyStore(dsn) as store:
        yield store


@pytest.fixture
def fleet(store):
    return Fleet(store)


class Guard:
    @hookimpl
    def qi_check_tool(self, call):
        return Stop("Forbidden.") if call.name == "forbidden" else None


@pytest.mark.parametrize(
    ("calls", "options", "status"),
    [
        (["change", "look"], {}, "completed"),
        (["change"], {"output_schema": {"type": "object"}}, "completed"),
        (["change", "ask"], {}, "paused"),
        (["forbidden", "change"], {}, "blocked"),
        (["forbidden change", "change"], {}, "blocked"),
        (["change", "change"], {"budget": Budget(steps=1)}, "limit"),
    ],
)
async def test_a_fault_at_any_append_changes_nothing(store, fleet, calls, options, status):
    ran = []

    async def act(ctx: Context):
        ran.append(ctx.call_id)

    def reply(request):
        if (step := sum("tool_calls" in message for message in request.messages)) < len(calls):
            return Reply(calls=[*map(Call, calls[step].split())])
        return '{"done": true}'

    async def outcome(job):
        result = await job.result()
        branch = result.session.branch()
        prompts = [entry["content"] for entry in branch if entry.get("role") == "user"]
        output = result.output if result.status == "completed" else None
        counts = result.usage.steps, result.usage.tools
        return result.status, result.text, output, counts, result.unsent, prompts

    async def submit(*fault):
        session = await fleet.sessions.new()
        store.faults[session.id] = fault
        job = await fleet.submit("go", session=session, **options)
        await job.steer("gently")
        return job

    tools = [tool(act, name=name) for name in ("change", "forbidden")]
    tools += [tool(act, name="look", read_only=True), tool(act, name="ask", approval=True)]
    runtime_options = {"tools": tools, "extensions": [Guard()]}
    plain = await submit(0, True)
    async with working(store, ScriptedModel(*[reply] * 9), **runtime_options):
        expected = await outcome(plain)
    assert (expected[0], expected[-1]) == (status, ["go", "gently"])

    numbers = range(1, store.appends[plain.session_id] + 1)
    jobs = [await submit(number, lands) for number in numbers for lands in (True, False)]
    async with working(store, ScriptedModel(*[reply] * 999), **runtime_options):
        assert await asyncio.gather(*map(outcome, jobs)) == [expected] * len(jobs)
    assert len(ran) == len({*ran})


async def test_a_guards_stop_in_a_subagent_outlasts_the_loss_of_its_report(store, fleet):
    class Lingers:
        @hookimpl
        async def qi_subagent_stop(self):
            await blocker.tool.function()

    def reply(request):
        step = sum(message["role"] == "tool" for message in request.messages)
        if "Dig" in contents(request.messages):
            return "went on" if step else Call("forbidden")
        return "Done." if step else Call("agent", {"prompt": "Dig", "description": "dig"})

    blocker, model = BlockingTool(), ScriptedModel(*[reply] * 9)
    tools, plugins = [tool(lambda: None, name="forbidden")], [subagents(), Guard()]
    job = await fleet.submit("Send someone")
    async with working(store, model, tools=tools, extensions=[*plugins, Lingers()]):
        await blocker.entered.wait()
        [child] = await fleet.sessions.subagents(job.session_id)
        store.faults[child.session.id] = store.appends[child.session.id] + 1, False
        blocker.released.set()
        [report] = results((await job.result()).session)
    assert 'status="blocked"' in report
    assert "went on" not in report


async def test_a_subagent_resumes_after_a_shutdown(store, fleet):
    def reply(request):
        is_child, has_result = "Dig" in contents(request.messages), "role': 'tool" in str(request)
        if is_child:
            return "gold" if has_result else Call("blocker")
        return "Done." if has_result else Call("agent", {"prompt": "Dig", "description": "dig"})

    blocker, model = BlockingTool(), ScriptedModel(*[reply] * 9)
    options = {"tools": [blocker.tool], "extensions": [subagents()]}
    job = await fleet.submit("Send someone")
    async with working(store, model, **options):
        await blocker.entered.wait()
    async with working(store, model, **options):
        [report] = results((await job.result()).session)
    assert 'status="completed"' in report
    assert "gold" in report


async def test_an_answer_that_a_shutdown_cuts_short_is_given_again_whole(store, fleet):
    class Halting(ScriptedModel):
        async def stream(self, request):
            yield {"choices": [{"delta": {"content": "One, two,"}}]}
            halted.set()
            await never()

    halted, job = asyncio.Event(), await fleet.submit("Count")
    async with working(store, Halting()):
        await halted.wait()
    async with working(store, model := ScriptedModel("One, two, three.")):
        assert (await job.result()).text == "One, two, three."
    assert contents(model.requests[0].messages) == ["Count"]


async def test_a_job_waits_for_a_run_from_outside_the_queue(store, fleet, caplog):
    caplog.set_level(logging.INFO, "qi_core.workers")
    session = await fleet.sessions.new()
    async with running(Worker(store, lambda *_: Runtime(model=ScriptedModel("a")), tries=1)):
        async with session.hold():
            job = await fleet.submit("q", session=session)
            await until(lambda: "goes back in the queue" in caplog.text)
        assert (await job.result()).text == "a"


async def test_an_interrupted_job_does_not_take_up_another_turn(store, fleet):
    blocker, job = BlockingTool(), await fleet.submit("q1")
    async with working(store, ScriptedModel(Call("blocker")), tools=[blocker.tool]):
        await blocker.entered.wait()
    await talk(await fleet.sessions.open(job.session_id), "q2", "a2")
    async with working(store, ScriptedModel()):
        result = await job.result()
    assert (result.status, result.text) == ("aborted", "")
    assert "another prompt" in result.notices[0]
