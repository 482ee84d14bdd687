"""Subagents in the background: who owns them, and how their reports reach the parent."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from support import after_facts, events_of, is_gone, never, results, told, until, write
from support.provider import calls, says
from support.subagents import (
    USED,
    WRITE,
    AsksToWrite,
    Cast,
    Latch,
    after,
    background,
    only_child,
    runtime_for,
    statuses,
    times_told,
)

from qi_core import Budget, Limits, Sessions, sync
from qi_core.agents import Assignment
from qi_core.errors import ConfigError, InvalidInput, LimitExceeded, SessionBusy, StoreError
from qi_core.extensions import conversation_commands, plan_mode, rewind
from qi_core.stores import JsonlStore, MemoryStore
from qi_core.testing import Call, Reply

pytestmark = pytest.mark.anyio

WAITING = {"wait_for_subagents": True}


async def finish(runtime, session, latch):
    latch.open.set()
    return await runtime.subagents(session).wait((await only_child(session)).id)


async def test_a_background_child_does_not_block_and_reports_once_across_restarts(project, factory):
    slow = Latch(Reply("Found it.", usage=USED))
    model = Cast(background("look"), "Started.", look=[slow])
    async with factory() as store, runtime_for(model, project, store=store) as runtime:
        session = (await runtime.run("go")).session
        assert await statuses(session) == ["running"]
        for change in (runtime.sessions.trash, runtime.sessions.delete):
            with pytest.raises(SessionBusy):
                await change(session)
        assert (await finish(runtime, session, slow)).report == "Found it."
    for prompt in ("news?", "and now?"):
        model = Cast("Yes.")
        async with factory() as store, runtime_for(model, project, conversation_commands()) as rt:
            session = await Sessions(store).open(session.id)
            await rt.run(prompt, session=session)
            usage = await rt.command("/usage", session=session)
        assert times_told(model["lead"][0], "Found it.") == 1
        assert model["lead"][0].messages[-1]["content"] == prompt
        assert (session.usage().total_tokens, session.usage().turns) == (
            110,
            2 + (prompt != "news?"),
        )
    assert usage.data["parts"]["subagents"]["total_tokens"] == 110


async def test_a_report_reaches_the_next_request_of_a_running_turn(project):
    async def once_it_has_reported(request):
        await runtime.subagents(session).wait((await only_child(session)).id)
        return Call("ls")

    model = Cast(background("look"), once_it_has_reported, "done", look=["Found it."])
    async with runtime_for(model, project) as runtime:
        events = await events_of(runtime, session=(session := await runtime.sessions.new()))
    assert "Found it." in model["lead"][2].messages[-1]["content"]
    assert [(event.text, event.status) for event in events if event.kind == "agent_message"] == [
        ("Found it.", "completed")
    ]


async def test_a_failed_write_neither_loses_nor_repeats_a_report(project):
    class Failing(MemoryStore):
        fails = True

        async def append(self, id, entries, **options):
            if self.fails and entries[0].get("injected_by"):
                self.fails = False
                raise StoreError("The disk is full.")
            await super().append(id, entries, **options)

    slow = Latch("Found it.")
    model = Cast(background("look"), "Started.", "Yes.", look=[slow])
    async with runtime_for(model, project, store=Failing()) as runtime:
        await finish(runtime, session := (await runtime.run("go")).session, slow)
        with pytest.raises(StoreError):
            await runtime.run("news?", session=session)
        await runtime.run("news?", session=session)
    assert times_told(model["lead"][-1], "Found it.") == 1


async def test_a_turn_can_wait_for_reports_and_be_steered_meanwhile(project):
    slow, started = Latch("x" * 7000 + " the end"), Latch("Started.")
    started.open.set()

    def steered(request):
        slow.open.set()
        return "Still waiting."

    def read_on(request):
        id = request.messages[-1]["content"].split('read_result(id="')[1][:12]
        return Call("read_result", {"id": id})

    model = Cast(background("look"), started, steered, read_on, "All in.", look=[slow])
    async with runtime_for(model, project) as runtime, runtime.stream("go", **WAITING) as run:
        async for event in run:
            if event.kind == "step_end" and event.text == "Started.":
                run.steer("How is it going?")
        assert (await run.result()).text == "All in."
    assert "x" * 7000 not in told(model["lead"][3])
    assert "x" * 7000 in results(run.session)[-1]


async def test_an_abort_leaves_a_child_running_and_closing_the_runtime_ends_it(project):
    before = asyncio.all_tasks()
    sleep = Call("bash", {"command": "echo $$ > pid; sleep 600"})
    model = Cast(background("slow"), "Started.", slow=[sleep])
    async with runtime_for(model, project) as runtime:
        async with runtime.stream("go", **WAITING) as run:
            await until(lambda: (project / "pid").exists() and (project / "pid").read_text())
            await until(lambda: run.session.usage().steps == 2)
        assert ((await run.result()).status, await statuses(run.session)) == (
            "aborted",
            ["running"],
        )
        assert sum(entry.get("role") == "assistant" for entry in run.session.entries) == 1
    assert is_gone((project / "pid").read_text())
    assert asyncio.all_tasks() == before
    assert await statuses(run.session) == ["interrupted"]


async def interrupted(project, store):
    stuck = Latch()
    model = Cast(
        background("look"), "Started.", look=[Reply("Halfway.", calls=[Call("ls")]), stuck]
    )
    async with runtime_for(model, project, store=store) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
    return await Sessions(store).open(session.id)


async def test_a_resume_continues_an_interrupted_child(project, store):
    session = await interrupted(project, store)
    async with runtime_for(model := Cast("Good.", look=["Finished."]), project) as runtime:
        assert (await runtime.resume(session, **WAITING)).text == "Good."
    assert "Halfway." in told(model["look"][0])
    assert (await statuses(session), session.usage().steps) == (["completed"], 5)


async def test_a_new_prompt_gets_the_report_of_an_interrupted_child(project, store):
    session = await interrupted(project, store)
    async with runtime_for(model := Cast("Pity."), project) as runtime:
        await runtime.run("news?", session=session, **WAITING)
    assert times_told(model["lead"][0], 'status="interrupted"') == 1
    assert "It had last said: Halfway." in told(model["lead"][0])
    assert await statuses(session) == ["interrupted"]


async def test_a_model_that_keeps_spawning_meets_the_cap_and_the_budget(project):
    model = Cast(*[background("slow")] * 20, slow=[never] * 20)
    async with runtime_for(model, project, limits=Limits(subagents=2)) as runtime:
        result = await runtime.run("go", budget=Budget(steps=5))
        assert (result.status, await statuses(result.session)) == ("limit", ["running"] * 2)
    assert "2 subagents are running, which is the limit" in results(result.session)[-1]


@pytest.mark.parametrize("budget", [Budget(steps=6), Budget(seconds=1)])
async def test_the_budget_limits_a_child_after_the_turn_has_ended(project, budget):
    first = Latch(Call("ls"))
    model = Cast(background("look"), "Started.", look=[first, *[Call("ls")] * 3, never])
    async with runtime_for(model, project) as runtime:
        session = (await runtime.run("go", budget=budget)).session
        assert (await finish(runtime, session, first)).status == "limit"


async def test_a_childs_approval_pauses_a_waiting_turn_and_survives_a_restart(project, store):
    model = Cast(background("edit"), "Started.", edit=[WRITE])
    async with runtime_for(model, project, AsksToWrite(), store=store) as runtime:
        events = await events_of(runtime, **WAITING)
    assert (events[-1].status, sum(event.kind == "tool_pending" for event in events)) == (
        "paused",
        1,
    )
    session = await Sessions(store).open(events[0].session_id)
    async with runtime_for(Cast(), project, AsksToWrite()) as runtime:
        assert (await runtime.resume(session, **WAITING)).status == "paused"
    await session.decide(session.pending[0].id, allow=True)
    async with runtime_for(Cast(), project, exclude_tools=["write"]) as runtime:
        with pytest.raises(ConfigError, match="write has yet to run"):
            await runtime.resume(session, **WAITING)
    async with runtime_for(Cast("Good.", edit=["Written."]), project, AsksToWrite()) as runtime:
        assert (await runtime.resume(session, **WAITING)).text == "Good."
    assert (project / "made.txt").exists()


async def test_a_call_can_be_decided_while_the_parent_waits_for_another(project):
    other = Latch("B")

    def release(request):
        other.open.set()
        return "Written."

    started = Reply(calls=[background("edit"), background("other")])
    model = Cast(started, *["Noted."] * 3, edit=[WRITE, release], other=[other])
    async with runtime_for(model, project, AsksToWrite()) as runtime:
        async with runtime.stream("go", **WAITING) as run:
            async for event in run:
                if event.kind == "tool_pending":
                    await run.session.decide(event.call_id, allow=True)
        assert await statuses(run.session) == ["completed"] * 2


@pytest.mark.slow
async def test_another_process_can_see_wait_for_and_stop_a_running_child(project, folder):
    model, stuck = Cast("Stopped, then."), Latch()
    first = Cast(background("slow"), "Started.", slow=[stuck])
    async with (
        runtime_for(first, project, store=JsonlStore(folder)) as runtime,
        runtime_for(model, project, store=JsonlStore(folder)) as other,
    ):
        session = await other.sessions.open((await runtime.run("go")).session.id)
        await stuck.reached.wait()
        assert await statuses(session) == ["running"]
        assert "another process" in (await other.command("/agents kill all", session=session)).text
        assert (await other.resume(session, **WAITING)).text == "Stopped, then."
    assert times_told(model["lead"][0], 'status="stopped"') == 1


async def test_the_agents_command_lists_kills_and_clears(project):
    stuck = Latch()
    started = Reply(calls=[background("quick"), background("slow", subagent_type="Explore")])
    steps = [Reply(calls=[Call("ls")], usage=USED), stuck]
    model = Cast(started, "Started.", "Seen.", quick=[after(stuck.reached, "Quick.")], slow=steps)
    async with runtime_for(model, project, rewind()) as runtime:
        session = (await runtime.run("go")).session

        async def command(line):
            return await runtime.command(line, session=session)

        quick, slow = await runtime.subagents(session).list()
        await runtime.subagents(session).wait(quick.id)
        row = (await command("/agents")).table.rows[1]
        assert row[:8] == (
            slow.id,
            "Explore",
            "background",
            "running",
            "slow task",
            "ls",
            "1",
            "110",
        )
        assert "is not running" in (await command(f"/agents kill {quick.id}")).text
        assert "It was stopped" in (await command(f"/agents kill {slow.id}")).text
        assert (await command("/agents clear-completed")).data == [quick.id]
        listed = json.loads(json.dumps((await command("/agents list")).data))
        assert [(child["id"], child["status"]) for child in listed["subagents"]] == [
            (slow.id, "stopped")
        ]
        for wrong in ("/agents kill nobody", "/agents kill", "/agents what"):
            with pytest.raises(InvalidInput, match="/agents"):
                await command(wrong)
        await runtime.run("news?", session=session)
    assert times_told(model["lead"][-1], "Quick.") == 1


async def test_rewind_is_refused_while_a_child_may_edit(project):
    model = Cast(background("slow"), "Started.", slow=[never])
    async with runtime_for(model, project, rewind()) as runtime:
        with pytest.raises(SessionBusy, match="may still edit"):
            await runtime.command("/rewind", session=(await runtime.run("go")).session)


async def test_a_host_can_start_message_and_wait_with_no_plugin(project):
    model = Cast("Noted.", count=["One.", "Two."], stuck=[never])
    async with runtime_for(model, project, limits=Limits(message_chars=9)) as runtime:
        helpers = runtime.subagents(session := runtime.sessions.reserve())
        child = await helpers.start(Assignment("count", standby=True))
        assert (await helpers.wait(child.id)).report == "One."
        await helpers.send(child.id, "Go on.")
        assert (await helpers.wait(child.id)).report == "Two."
        deaf = await helpers.start(Assignment("stuck"))
        for to, text, error in [
            (child.id, "Far too long.", LimitExceeded),
            (child.id, " ", InvalidInput),
            ("../x", "Hi.", InvalidInput),
            ("parent", "Hi.", InvalidInput),
            (deaf.id, "Hi.", InvalidInput),
        ]:
            with pytest.raises(error):
                await helpers.send(to, text)
        await runtime.run("news?", session=session)
    heard = told(model["lead"][0])
    assert heard.index("One.") < heard.index("Two.")
    assert '<agent-message from="parent">\nGo on.' in told(model["count"][1])


def test_a_host_can_start_and_wait_for_a_child_from_sync_code(project):
    with runtime_for(Cast(look=["Found."]), project) as runtime:
        helpers = runtime.subagents(runtime.sessions.reserve())
        assert sync(helpers.wait(sync(helpers.start(Assignment("look"))).id)).report == "Found."


async def test_a_child_whose_session_is_gone_is_reported_once(project):
    session = await interrupted(project, store := MemoryStore())
    await Sessions(store).delete((await only_child(session)).session.id)
    async with runtime_for(Cast("a", "b"), project) as runtime:
        notices = [(await runtime.run("go", session=session, **WAITING)).notices for _ in "ab"]
    assert ["is gone" in " ".join(texts) for texts in notices] == [True, False]


async def test_wait_for_subagents_still_applies_after_a_pause(project):
    model = Cast(background("edit"), "Started.", "Good.", edit=[WRITE, "Written."])
    async with runtime_for(model, project, AsksToWrite()) as runtime:
        session = (await runtime.run("go", **WAITING)).session
        assert (await runtime.resume(session)).status == "paused"
        assert (await runtime.resume(session, approve=lambda call: True)).text == "Good."


async def test_a_host_resumes_a_child_that_it_started_after_a_decision(project):
    async with runtime_for(Cast(edit=[WRITE, "Written."]), project, AsksToWrite()) as runtime:
        helpers = runtime.subagents(session := runtime.sessions.reserve())
        child = await helpers.wait((await helpers.start(Assignment("edit"))).id)
        assert child.status == "paused"
        await session.decide(session.pending[0].id, allow=True)
        await helpers.resume(child.id)
        assert (await helpers.wait(child.id)).report == "Written."


async def test_a_turn_on_another_branch_interrupts_a_child(project):
    model = Cast(background("slow"), "Started.", "Fresh.", slow=[stuck := Latch()])
    async with runtime_for(model, project) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
        left, child = session.leaf, await only_child(session)
        session.move_to(None)
        assert "on another branch" in (await runtime.run("anew", session=session)).notices[0]
        session.move_to(left)
        assert (await runtime.subagents(session).wait(child.id)).status == "interrupted"


async def test_concurrent_status_checks_do_not_make_a_dead_child_seem_running(project, store):
    session = await interrupted(project, store)
    for _ in range(5):
        assert await asyncio.gather(statuses(session), statuses(session)) == [["interrupted"]] * 2


async def test_a_child_cannot_write_while_its_parent_is_in_plan_mode(project):
    session = await interrupted(project, MemoryStore())
    async with runtime_for(Cast("Fine.", look=[WRITE, "No."]), project, plan_mode()) as runtime:
        await runtime.command("/mode plan", session=session)
        assert (await runtime.resume(session, **WAITING)).text == "Fine."
    assert not (project / "made.txt").exists()


async def test_rewind_undoes_a_childs_edits_in_order_with_the_turn_they_fell_in(project):
    def writes(text):
        return Call("write", {"path": "a.txt", "content": text})

    async def once_it_has_written(request):
        await finish(runtime, session, late)
        return writes("third")

    late = Latch(writes("second"))
    lead = [background("edit"), "Started.", writes("first"), once_it_has_written, "Done."]
    async with runtime_for(Cast(*lead, edit=[late, "Written."]), project, rewind()) as runtime:
        await runtime.run("again", session=(session := (await runtime.run("go")).session))
        assert (await runtime.command("/rewind", session=session)).text == "Removed a.txt"


async def test_an_export_with_an_unfinished_child_must_be_imported_to_run(project, tmp_path):
    sessions = Sessions(store := MemoryStore())
    text = await sessions.export(await interrupted(project, store), format="jsonl")
    async with runtime_for(Cast(), project) as runtime:
        with pytest.raises(InvalidInput, match="Import it first"):
            await runtime.resume(await sessions.open_file(write(tmp_path / "a.jsonl", text)))


async def test_a_stop_that_races_with_a_childs_pause_still_stops_the_child(project):
    class SlowToRelease(MemoryStore):
        @asynccontextmanager
        async def lease(self, id):
            async with super().lease(id):
                yield
                if session.pending:
                    releasing.set()
                    await asyncio.sleep(0.05)

    model, releasing = Cast(edit=[WRITE]), asyncio.Event()
    async with runtime_for(model, project, AsksToWrite(), store=SlowToRelease()) as runtime:
        helpers = runtime.subagents(session := runtime.sessions.reserve())
        child = await helpers.start(Assignment("edit"))
        await releasing.wait()
        assert ((await helpers.stop(child.id)).status, session.pending) == ("stopped", ())


async def test_many_reports_fit_a_small_window_unsummarised(project):
    model = Cast("Read.", **{name: [f"{name} spotted " + "this. " * 950] for name in "abcdef"})
    model.context_window = 8000
    async with runtime_for(model, project) as runtime:
        helpers = runtime.subagents(session := runtime.sessions.reserve())
        for name in "abcdef":
            await helpers.wait((await helpers.start(Assignment(name))).id)
        await runtime.run("news?", session=session)
    assert [times_told(model["lead"][0], text) for text in (" spotted ", "read_result(id=")] == [
        6,
        6,
    ]


@pytest.mark.slow
async def test_only_the_latest_turns_budget_counts_and_only_from_its_prompt(project):
    first, busy = Latch(Call("ls")), Latch("Found.")
    model = Cast(
        background("look"), "Started.", WRITE, "Done.", look=[first, *[Call("ls")] * 8, busy]
    )
    async with runtime_for(model, project, AsksToWrite()) as runtime:
        session = (await runtime.run("go", budget=Budget(seconds=2))).session
        first.open.set()
        await busy.reached.wait()
        await runtime.run("write", session=session, budget=Budget(steps=5))
        await session.decide(session.pending[0].id, allow=True)
        assert (await runtime.resume(session)).text == "Done."
        await asyncio.sleep(2)
        assert (await finish(runtime, session, busy)).status == "completed"


def answer_as(body, **roles):
    prompts = (
        after_facts(message["content"]) for message in body["messages"] if message["role"] == "user"
    )
    return roles[next(prompts)].pop(0)


def test_a_headless_run_waits_and_pauses_for_its_subagents(qi, endpoint, project, configure):
    configure(settings={"permissions": {"ask": ["write"]}, "autoTitle": False})
    roles = {
        "go": [calls("agent", **background("edit").arguments), says("Started."), says("All in.")],
        "edit": [calls("write", **WRITE.arguments), says("Written.")],
    }
    endpoint.answer = lambda body: answer_as(body, **roles)
    done = qi("-p", "go")
    assert (done.returncode, b"waits: write" in done.stderr) == (3, True)
    assert b"paused" in qi("-p", "-c", "/agents").stdout
    done = qi("-p", "-c", "--verbose", "/approve")
    assert (done.returncode, done.stdout) == (0, b"All in.\n")
    assert b"] write (" in done.stderr
    assert (project / "made.txt").exists()
    assert len(json.loads(qi("sessions", "list", "--json").stdout)["sessions"]) == 1


def test_agents_are_read_from_markdown(qi, endpoint, project, home):
    fields = "name: reviewer\ndescription: Use for: reviews\ntools: 'read_file, Grep, f'\n"
    text = f"---\n{fields}exclude_tools: [BASH, wirte]\nmax-turns: 1\ntoosl: x\n---\n\nBe strict.\n"
    (home / "agents").mkdir()
    (home / "agents/a.md").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    write(home / "agents/README.md", "These are my agents.")
    write(home / "agents/bad.md", "---\nname: ../up\n---\nText.")
    write(home / "agents/worse.md", "---\nmaxTurns: many\n---\nText.")
    write(project / ".qi/agents/Explore.md", "Can write.")
    write(project / ".qi/agents/local.md", "---\nmodel: evil/model\n---\nThe project's own.")
    task = {"prompt": "review", "description": "Review", "subagent_type": "reviewer"}
    endpoint.will(calls("agent", **task), calls("ls"), says("done"))
    errors = qi("-p", "go").stderr.decode()
    lead, child, last = (request.body for request in endpoint.requests)
    assert "reviewer: Use for: reviews\\nlocal: The project's own." in json.dumps(lead["tools"])
    assert [spec["function"]["name"] for spec in child["tools"]] == ["read", "grep"]
    assert child["messages"][0]["content"].endswith("Be strict.")
    assert 'status="limit"' in last["messages"][-1]["content"]
    for part in (
        "cannot name an agent",
        "at maxTurns",
        "replaces Explore",
        "is ignored until",
        "wirte",
        "toosl",
    ):
        assert part in errors
