"""Teams: the validations, the messages, the roster, and a kill in the middle."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from support import ROOT, never, offered, results, told, until
from support.provider import says
from support.subagents import (
    WRITE,
    Cast,
    Latch,
    agent,
    git,
    make_repository,
    message,
    runtime_for,
    statuses,
    teammate,
)

from qi_core import Budget, Limits, Sessions, tool
from qi_core.agents import Assignment
from qi_core.errors import InvalidInput, SessionNotFound
from qi_core.extensions import Team
from qi_core.stores import JsonlStore
from qi_core.testing import Call, Reply
from qi_core.workspaces import LocalWorkspace

pytestmark = pytest.mark.anyio

CREATE, DELETE = Call("team_create", {"team_name": "crew"}), Call("team_delete")
TEAM_TOOLS = {"team_create", "send_message", "team_delete"}


def letters(request):
    return re.findall(r'<agent-message from="(.*?)">\n(.*)\n', told(request))


async def test_without_the_switch_the_model_sees_nothing_of_teams(project):
    async with runtime_for(model := Cast(teammate("a"), "done"), project) as runtime:
        [seen] = results((await runtime.run("go")).session)
    assert "Agent Teams feature is not enabled" in seen
    assert "team" not in (json.dumps(model["lead"][0].tools) + told(model["lead"][0])).lower()


def test_agent_teams_flag_offers_the_team_tools(qi, endpoint):
    endpoint.will(says("ok"))
    qi("-p", "--agent-teams", "go")
    assert {schema["function"]["name"] for schema in endpoint.last.body["tools"]} >= TEAM_TOOLS


REFUSED = [
    (agent("a", name="a", run_in_background=True), "name and team_name must be used together"),
    (agent("a", team_name="crew"), "name and team_name must be used together"),
    (teammate("a", team_name="other"), "team_name does not match active team"),
    (teammate("team-lead"), "team-lead is reserved"),
    (agent("a", name="a", team_name="crew"), "must run in background"),
    (CREATE, "crew is active"),
    (message("nobody", "Hi."), "no member 'nobody'"),
    (message("team-lead", "Hi."), "its own sender"),
    *[
        (teammate(name), "cannot name a teammate")
        for name in ("../x", "--force", "a b", "*", "a" * 65)
    ],
]


async def test_invalid_team_calls_are_refused_and_start_no_teammate(project):
    early = [teammate("a"), message("*", "Hi."), DELETE, Call("team_create", {"team_name": "../x"})]
    model = Cast(Reply(calls=[*early, CREATE, *(call for call, _ in REFUSED)]), "done")
    async with runtime_for(model, project, teams=True) as runtime:
        session = (await runtime.run("go")).session
    expected = [*["No team is active"] * 3, "cannot name a team", "You lead"]
    expected += [why for _, why in REFUSED]
    for why, seen in zip(expected, results(session), strict=True):
        assert why in seen
    assert await statuses(session) == []


async def test_a_teammate_can_only_send_and_cannot_nest(project):
    @tool(read_only=True)
    async def nest(ctx):
        await Team(ctx).add("b", Assignment("deeper"))

    calls = [CREATE, teammate("a", subagent_type="Explore"), agent("plain")]
    model = Cast(Reply(calls=calls), *["ok"] * 2, a=[Call("nest"), "no"], plain=["ok"])
    async with runtime_for(model, project, teams=True, tools=[nest]) as runtime:
        await runtime.run("go", wait_for_subagents=True)
    assert {*offered(model["a"][0])} & {*TEAM_TOOLS, "agent", "write"} == {"send_message"}
    assert not {*offered(model["plain"][0])} & TEAM_TOOLS
    assert "Nested teammate spawn rejected" in told(model["a"][1])


async def test_messages_reach_a_running_teammate_before_its_next_step(project, store):
    busy, go = (
        Latch(Call("ls")),
        Latch(Reply(calls=[message("a", str(number)) for number in range(5)])),
    )
    go.open = busy.reached

    def release(request):
        busy.open.set()
        return message("team-lead", "Sent.")

    lead = [Reply(calls=[CREATE, teammate("a"), teammate("b")]), *["Noted."] * 4]
    model = Cast(*lead, a=[busy, Call("ls"), "Read."], b=[go, release, "Done."])
    async with runtime_for(model, project, teams=True, store=store) as runtime:
        await runtime.run("go", wait_for_subagents=True)
    in_order = [("b", str(number)) for number in range(5)]
    assert [letters(request) for request in model["a"]] == [[], in_order, in_order]
    assert letters(model["lead"][-1]) == [("b", "Sent.")]
    assert "team-lead\na: a task\nb: b task" in told(model["a"][-1])


async def test_a_message_that_comes_during_the_last_reply_is_answered_too(project):
    answering = Latch("Finished.")
    model = Cast(a=[answering, "And that."])
    async with runtime_for(model, project, teams=True) as runtime:
        team = Team(helpers := runtime.subagents(await runtime.sessions.new()))
        await team.create("crew")
        member = await team.add("a", Assignment("a"))
        await answering.reached.wait()
        await team.send("a", "One more thing.")
        answering.open.set()
        assert (await helpers.wait(member.id)).report == "And that."


@pytest.mark.slow
async def test_many_senders_at_once_lose_nothing(project, factory):
    async def send(name):
        async with factory() as store, runtime_for(Cast(), project) as other:
            helpers = other.subagents(await Sessions(store).open(session.id))
            for number in range(10):
                await helpers.send(member.id, str(number), sender=name)

    model = Cast(a=[busy := Latch(Call("ls")), "Read."])
    async with factory() as store, runtime_for(model, project, store=store) as runtime:
        helpers = runtime.subagents(session := await runtime.sessions.new())
        member = await helpers.start(Assignment("a", standby=True))
        await busy.reached.wait()
        await asyncio.gather(*map(send, "xyz"))
        busy.open.set()
        await helpers.wait(member.id)
    for name in "xyz":
        got = [text for sender, text in letters(model["a"][1]) if sender == name]
        assert got == [*map(str, range(10))]


async def test_a_broadcast_wakes_idle_teammates_and_skips_stopped_ones(project):
    model = Cast(a=["Idle.", "Awake."], b=[never], c=[never])
    limits = Limits(message_chars=20)
    async with runtime_for(model, project, teams=True, limits=limits) as runtime:
        team = Team(helpers := runtime.subagents(await runtime.sessions.new()))
        await team.create("crew")
        a, b, _ = [await team.add(name, Assignment(name)) for name in "abc"]
        await helpers.wait(a.id)
        await helpers.stop(b.id)
        assert await team.send("*", "Wake up.") == ["a", "c"]
        assert (await helpers.wait(a.id)).report == "Awake."
        for call, why in [
            (team.send("b", "Hi."), "b has ended for good"),
            (team.send("*", "x" * 21), "past the limit of 20"),
            (team.add("c", Assignment("c")), "c is at work"),
        ]:
            with pytest.raises(InvalidInput, match=why):
                await call
        again = await team.add("b", Assignment("a"))
        assert [child.id for child in await helpers.list() if child.assignment.name == "b"] == [
            again.id
        ]


async def test_after_a_shutdown_the_roster_says_interrupted_and_a_message_resumes(project, store):
    stuck = Latch()
    model = Cast(Reply(calls=[CREATE, teammate("a"), message("a", "First.")]), "ok", a=[stuck])
    async with runtime_for(model, project, teams=True, store=store) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
    model = Cast(message("a", "Second."), *["ok"] * 2, a=["Back."])
    async with runtime_for(model, project, teams=True) as runtime:
        session = await Sessions(store).open(session.id)
        shown = await runtime.command("/teams", session=session)
        assert [row[1:4] for row in shown.table.rows] == [("a", "background", "interrupted")]
        await runtime.run("news?", session=session, wait_for_subagents=True)
    assert "a (interrupted): a task" in told(model["lead"][0])
    assert letters(model["a"][0]) == [("team-lead", "First."), ("team-lead", "Second.")]
    assert "Back." in told(model["lead"][-1])


async def test_deleting_needs_idle_teammates_or_force_and_keeps_their_work(project):
    stuck = Latch()
    members = [teammate(name, isolation="worktree") for name in "ab"]
    lead = [Reply(calls=[CREATE, *members, DELETE]), "ok", CREATE, "ok"]
    model = Cast(*lead, a=[WRITE, stuck], b=[never])
    async with runtime_for(model, make_repository(project), teams=True) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
        assert "Still at work: a, b" in results(session)[-1]
        with pytest.raises(InvalidInput, match="Still at work"):
            await runtime.command("/teams clear", session=session)
        [kept] = (await runtime.command("/teams clear force", session=session)).data["worktrees"]
        assert (await runtime.command("/teams", session=session)).text == "No team is active."
        await runtime.run("again", session=session)
        assert await Team(runtime.subagents(session)).members() == {}
    assert git(kept, "status", "--short") == "?? made.txt"
    assert kept in told(model["lead"][2])


@pytest.mark.slow
async def test_a_stop_from_elsewhere_holds_though_the_teammate_finishes_first(project, folder):
    model = Cast(a=[last := Latch("Finished.")])
    async with (
        runtime_for(model, project, store=JsonlStore(folder)) as runtime,
        runtime_for(Cast(), project, store=JsonlStore(folder)) as other,
    ):
        helpers = runtime.subagents(session := await runtime.sessions.new())
        member = await helpers.start(Assignment("a", standby=True))
        await other.subagents(await other.sessions.open(session.id)).stop(member.id)
        last.open.set()
        assert (await helpers.wait(member.id)).status == "stopped"


async def test_an_idle_teammate_can_be_stopped_and_is_not_woken_in_the_trash(project):
    async with runtime_for(Cast(a=["Idle."]), project) as runtime:
        helpers = runtime.subagents(session := await runtime.sessions.new())
        member = await helpers.wait((await helpers.start(Assignment("a", standby=True))).id)
        await runtime.sessions.trash(session.id)
        with pytest.raises(SessionNotFound):
            await helpers.send(member.id, "Hi.")
        await runtime.sessions.restore(session.id)
        assert (await helpers.stop(member.id)).status == "stopped"
        with pytest.raises(InvalidInput, match="ended for good"):
            await helpers.send(member.id, "Hi.")


async def test_neither_a_second_object_nor_a_hosts_message_lifts_the_budget(project):
    first = Latch(message("b", "Go."))
    lead = [Reply(calls=[CREATE, teammate("a"), teammate("b")]), "ok"]
    model = Cast(*lead, a=[first, never], b=["Idle.", *[Call("ls")] * 30])
    async with runtime_for(model, project, teams=True) as runtime:
        session = (await runtime.run("go", budget=Budget(steps=8))).session
        team = Team(helpers := runtime.subagents(await runtime.sessions.open(session.id)))
        b = (await team.members())["b"]
        await helpers.wait(b.id)
        await runtime.sessions.rename(session.id, "Renamed")
        await team.send("a", "Hurry.")
        first.open.set()
        await until(lambda: len(model["b"]) > 1)
        assert (await helpers.wait(b.id)).status == "limit"
    assert len(model["b"]) <= 6


async def test_a_hosts_inspection_does_not_move_the_team_out_of_its_workspace(project, tmp_path):
    lead = [Reply(calls=[CREATE, teammate("a"), teammate("b")]), "ok"]
    model = Cast(*lead, a=[first := Latch(message("b", "Go.")), "Sent."], b=["Idle.", WRITE, "ok"])
    async with runtime_for(model, tmp_path, teams=True) as runtime:
        session = (await runtime.run("go", workspace=LocalWorkspace(project))).session
        a, b = await (helpers := runtime.subagents(session)).list()
        await helpers.wait(b.id)
        await runtime.command("/agents clear-completed", session=session)
        first.open.set()
        await helpers.wait(a.id)
        await helpers.wait(b.id)
    assert (project / "made.txt").exists()


async def test_a_team_can_be_finished_without_the_switch(project):
    model = Cast(Reply(calls=[CREATE, teammate("a")]), "ok", a=[stuck := Latch()])
    async with runtime_for(model, project, teams=True) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
    model = Cast(*["Noted."] * 2, a=[message("team-lead", "Back."), "Done."])
    async with runtime_for(model, project) as runtime:
        await runtime.resume(session, wait_for_subagents=True)
    assert letters(model["lead"][-1]) == [("a", "Back.")]


DOOMED = """
import asyncio, os, runpy, signal, sys
from qi_core.stores import JsonlStore

class Doomed(JsonlStore):
    left = int(sys.argv[4])

    async def append(self, *arguments, **options):
        await super().append(*arguments, **options)
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(runpy.run_path(sys.argv[1])["main"](sys.argv[2], Doomed(sys.argv[3])))
"""


@pytest.mark.slow
@pytest.mark.parametrize("appends", range(4, 80, 6))
def test_a_kill_in_the_example_loses_no_message_or_edit(project, folder, appends):
    arguments = [ROOT / "examples/20_team.py", make_repository(project), folder]
    killed = subprocess.run([sys.executable, "-c", DOOMED, *arguments, str(appends)], check=False)
    assert killed.returncode == -9
    edits = {file: file.read_text() for file in project.glob(".qi-worktrees/*/*.txt")}
    printed = subprocess.check_output([sys.executable, *arguments], text=True)
    assert printed.splitlines() == [
        "api has a.txt and api.txt and note.txt: Hi from docs.",
        "ui has a.txt and note.txt and ui.txt: Hi from api.",
        "docs has a.txt and docs.txt and note.txt: Hi from ui.",
    ]
    assert all(file.read_text().startswith(text) for file, text in edits.items())
    asyncio.run(check_every_letter_came_once(JsonlStore(folder)))


async def check_every_letter_came_once(store):
    sessions = Sessions(store)
    export = json.loads(await sessions.export("lead", format="json"))
    reports = 0
    for child in export["owned"]:
        sent = [entry["text"] for inbox in child["owned"] for entry in inbox["entries"]]
        heard = [
            entry["content"] for entry in child["entries"] if "letter" in entry.get("qi_core", {})
        ]
        assert [text.split("\n")[1] for text in heard] == sent
        reports += sum(entry["type"] == "qi_core.report" for entry in child["entries"])
    assert (
        sum("<agent-report" in entry.get("content", "") for entry in export["entries"]) == reports
    )
