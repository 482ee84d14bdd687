"""The first release's plugin entries, queued jobs and other files are still understood."""

import asyncio
from unittest.mock import create_autospec

import pytest
from support import DATA, assert_valid, offered, said, told, write
from support.evals import report_of, scripted
from support.postgres import sql
from support.windowed_provider import Windowed
from support.workers import running
from test_released import Elsewhere

from qi_core import Context, Retry, Runtime, Sessions, evals, load_runtime, tool
from qi_core.chat import Chat, View
from qi_core.errors import AuthenticationFailed
from qi_core.extensions import AuditLog, file_changes, rewind_files
from qi_core.stores import MemoryStore, PostgresStore
from qi_core.testing import Call, ReplayModel, ScriptedModel
from qi_core.workers import Fleet, Worker

SAMPLES = DATA / "format-1"


@pytest.fixture
async def options(project):
    """The options of a runtime like the one that wrote the session `plugins`, with that session."""
    skill = '---\ndescription: For CSS.\npaths: "*.css"\n---\nUse blue.'
    write(project / ".qi/skills/styling/SKILL.md", skill)
    await Sessions(store := MemoryStore()).import_file(SAMPLES / "plugins.jsonl")
    settings = {"agentTeams": True, "autoTitle": False, "memory": {"autoExtract": True}}
    return {"cwd": project, "store": store, "trust": True, "settings": settings}


async def test_plugins_find_their_state(options):
    model = ScriptedModel(Call("task_create", {"subject": "New"}), "Made.")
    async with load_runtime(model=model, **options) as runtime:
        session = await runtime.sessions.open("plugins")

        async def data(line):
            return (await runtime.command(line, session=session)).data

        stored = len(session.entries)  # The last answer was accepted, so nothing is left to do.
        assert len((await runtime.resume(session)).session.entries) == stored
        assert [task["content"] for task in await data("/tasks")] == ["Ship it"]
        assert [(job["id"], job["command"]) for job in await data("/jobs")] == [(1, "echo hi")]
        assert [skill["state"] for skill in await data("/skills")] == ["listed"]
        assert [member["name"] for member in (await data("/teams"))["members"]] == ["ada"]
        apart, _ = (await data("/agents"))["subagents"]
        assert apart["worktree"]["path"].startswith("/project/.qi-worktrees/")

        await data("/tasks task")
        await runtime.run("Add a task", session=session)
        assert_valid(model.requests[0].messages)
        assert [(task["id"], task["subject"]) for task in await data("/tasks")] == [("2", "New")]
        assert await data("/memory") == []  # The memory is not saved a second time.


async def test_a_change_that_was_undone_is_not_undone_again(options):
    session = await Sessions(options["store"]).open("plugins")
    write(options["cwd"] / "a.css", "x")
    assert await rewind_files(session, Elsewhere(options["cwd"]), turns=2) == []
    session.move_to(
        next(entry.id for entry in session.entries if entry.get("content") == "Painted.")
    )
    [change] = await file_changes(session, Elsewhere(options["cwd"]))
    assert (change.path, change.kind, "\n+x\n" in change.diff) == ("a.css", "added", True)
    assert await rewind_files(session, Elsewhere(options["cwd"])) == ["a.css"]


async def test_a_chat_finds_its_label_and_its_shell_command(options):
    model, view = ScriptedModel("Hello."), create_autospec(View, instance=True)
    view.ask.return_value = None
    options["model"] = model
    chat = Chat(view, options=options, open_session=lambda opened: opened.sessions.open("plugins"))
    async with asyncio.TaskGroup() as group:
        group.create_task(chat.run())
        for line in ("/tree", "What did it print?"):
            chat.submit(line)
            await chat.idle()
        chat.submit("/quit")
    assert view.ask.call_args.args[0].options[0].label.startswith("[start] user: Remember")
    assert "forty-two" in told(model.requests[0])


async def test_failed_summaries_stay_counted_and_keep_the_breaker_open():
    session = await Sessions(MemoryStore()).import_file(SAMPLES / "breaker.jsonl")
    assert session.usage().llm_calls == session.usage().steps + 3
    model = Windowed("a", window=4000)
    await Runtime(model=model).run("more", session=session)
    assert (len(model.steps), model.summaries) == (1, [])


async def test_queued_jobs_run_with_the_options_they_were_submitted_with(dsn):
    @tool
    def whose(ctx: Context) -> str:
        return ctx.context["tenant"]

    def build(session, context):
        return Runtime(resolve_model={"a/b": model}.get, tools=[whose, tool(lambda: 1, name="b")])

    model = ScriptedModel(Call("whose"), '{"n": 2}', vision=True)
    sql(dsn, (SAMPLES / "queue/postgres.sql").read_text())
    async with PostgresStore(dsn) as store:
        fleet = Fleet(store)
        assert await fleet.jobs("queued") == []  # This creates the queue's tables.
        sql(dsn, (SAMPLES / "queue/jobs.sql").read_text())
        ended = await fleet.job("queued", "ended").result()
        assert (ended.output, ended.usage.prompt_tokens) == ({"n": 1}, 7)
        with pytest.raises(AuthenticationFailed, match="No key"):
            await fleet.job("queued", "failed").result()

        jobs = await fleet.jobs("queued")
        async with running(Worker(store, build)):
            waiting, aborted = [await job.result() for job in jobs]
    assert (waiting.output, aborted.status) == ({"n": 2}, "aborted")
    assert said(waiting.session) == ["q1", '{"n": 1}', "q3", "and this", '{"n": 2}']
    request = model.requests[-1]
    assert (request.thinking, offered(request)) == ("high", ["whose"])
    assert [
        text for text in ("some notes", "data:image/png", "acme") if text not in told(request)
    ] == []


async def test_a_recording_replays():
    model = ReplayModel(SAMPLES / "recording.jsonl", placeholders={"cwd": "/elsewhere"})
    seen = []
    look = tool(lambda path: seen.append(path) or f"Saw {path}.", name="look")
    options = {"instructions": "Be brief.", "tools": [look], "retry": Retry(base_delay=0.001)}
    result = await Runtime(model=model, **options).run("go")
    assert (result.text, result.usage.prompt_tokens, model.unused) == ("看 it.", 30, 0)
    assert seen == ["/elsewhere/a"]


def test_an_audit_log_is_read_and_verifies():
    log = AuditLog(SAMPLES / "audit", keep_days=None)
    [line] = log.read(session="audited", event="tool.call")
    assert line["payload"]["name"] == "look"
    found = log.verify()
    assert (found["files"], found["faults"]) == (1, 0)


async def test_a_run_of_evals_is_compared_with_a_baseline(tmp_path):
    failing = scripted(id="kept", expect={"final": {"contains": "gold"}})
    await report_of(tmp_path, failing, scripted(id="broken"))
    found = evals.compare(SAMPLES / "baseline", "latest", folder=tmp_path)
    assert (found.regressed, found.improved, found.baseline.passed) == (("kept",), ("broken",), 1)
