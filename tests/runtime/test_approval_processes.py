"""Approvals and external calls across processes and stores, with a kill at every stage."""

import json
import signal
import subprocess
import sys

import pytest
from support import LEASE_SECONDS, next_messages, until
from support.postgres import sql

from qi_core import Sessions
from qi_core.stores import open_store

pytestmark = pytest.mark.slow

# A host that does whatever the session needs next. It kills itself at the stage `fatal`.
HOST = """
import asyncio, os, signal, sys
from qi_core import Runtime, errors, stores, tool
from qi_core.testing import Call, ScriptedModel

url, job, fatal = sys.argv[1:]
store = stores.open_store(url)

def reached(stage):
    if fatal and stage == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

async def append(id, entries, append=store.append, **options):
    revision = await append(id, entries, **options)
    last = entries[-1]
    reached(last.get("role") or last.get("custom_type") or last["type"])
    reached("external" in last and "handed out")
    reached(last.get("content"))
    for mark in last.get("qi_core", ()):
        reached(mark)
    return revision

store.append = append

@tool(approval=True, external=job in ("external", "late"))
def pay(to: str, labels: set[str]):
    with open("ledger", "a") as ledger:
        ledger.write(to + "\\n")
    reached("paid")
    return "paid"

def reply(request):
    last = request.messages[-1]
    call = Call("pay", {"to": "ann", "labels": list("abcdefgh")})
    return call if last["content"] == "Pay" else last["content"]

async def finish(runtime, session):
    await (runtime.resume(session) if session.entries else runtime.run("Pay", session=session))
    for call in session.pending:
        if not call.external:
            edited = None if job == "finish" else {"to": "bob", "labels": ["a"]}
            await session.decide(call.id, allow=True, arguments=edited)
    result = await runtime.resume(session)
    if job == "late" and result.status == "paused":
        await runtime.run("Well?", session=session)
    for call in session.pending:
        await session.complete(call.id, f"paid {call.arguments['to']}")
    return (await runtime.resume(session)).text.replace("\\n", " ")

async def main():
    runtime = Runtime(model=ScriptedModel(*[reply] * 3), tools=[pay], store=store)
    session = await runtime.sessions.open("s")
    waiting = session.pending
    print("ready", flush=True)
    sys.stdin.read()
    if job not in ("allow", "deny"):
        return await finish(runtime, session)
    try:
        await session.decide(waiting[0].id, allow=job == "allow")
    except errors.AlreadyDecided:
        return "late"
    return job

try:
    print(asyncio.run(main()))
except errors.SessionBusy:
    print("busy")
"""


@pytest.fixture(params=["jsonl", "sqlite", "postgres"])
async def url(request, folder):
    """A store with an empty session, `s`."""
    url = {"jsonl": str(folder), "sqlite": f"sqlite:///{folder}/sessions.db"}.get(request.param)
    url = url or f"{request.getfixturevalue('dsn')}&lease_seconds={LEASE_SECONDS}"
    async with open_store(url) as store:
        await Sessions(store).new(id="s")
    return url


@pytest.fixture
def hosts(url, project):
    """Start a process for each job, release them all at once, and return what they print."""

    def run(*jobs, fatal=""):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": project}
        started = [
            subprocess.Popen([sys.executable, "-c", HOST, url, job, fatal], **pipes) for job in jobs
        ]
        assert [host.stdout.readline() for host in started] == ["ready\n"] * len(jobs)
        for process in started:
            process.stdin.close()
        printed = []
        for process in started:
            with process:
                printed.append(process.stdout.read().strip())
            assert process.returncode == (-signal.SIGKILL if fatal else 0)
        return printed

    return run


async def kill_at(stage, hosts, url, job="finish"):
    hosts(job, fatal=stage)
    if url.startswith("postgres"):
        dsn = url.partition("&lease_seconds")[0]
        await until(lambda: not sql(dsn, "SELECT 1 FROM qi_leases WHERE expires > now()"))


def payments(project):
    return (project / "ledger").read_text().split() if (project / "ledger").exists() else []


@pytest.mark.parametrize(
    ("stage", "paid_before", "paid_after", "told"),
    [
        ("user", 0, 1, "paid"),
        ("assistant_narration", 0, 1, "paid"),
        ("qi_core.paused", 0, 1, "paid"),
        ("qi_core.decision", 0, 1, "paid"),
        ("qi_core.resumed", 0, 1, "paid"),
        ("qi_core.tool_started", 0, 0, "outcome unknown"),
        ("paid", 1, 1, "outcome unknown"),
        ("tool", 1, 1, "paid"),
        ("assistant", 1, 1, "paid"),
    ],
)
async def test_an_approved_call_runs_at_most_once_after_a_kill_at_any_stage(
    hosts, url, project, stage, paid_before, paid_after, told
):
    await kill_at(stage, hosts, url)
    assert len(payments(project)) == paid_before
    [answer] = hosts("finish")
    assert told in answer
    assert len(payments(project)) == paid_after
    async with open_store(url) as store:
        session = await Sessions(store).open("s")
        kinds = [entry.type for entry in session.entries]
        assert [kinds.count(kind) for kind in ("qi_core.decision", "tool", "message")] == [1, 1, 2]
        await next_messages(session)


@pytest.mark.parametrize(
    ("stage", "paid", "told"),
    [
        ("qi_core.decision", ["bob"], "paid"),
        ("qi_core.tool_started", [], "outcome unknown"),
        ("paid", ["bob"], "outcome unknown"),
        ("tool", ["bob"], "paid"),
    ],
)
async def test_only_the_edited_call_runs_after_a_kill(hosts, url, project, stage, paid, told):
    await kill_at(stage, hosts, url, "edit")
    [answer] = hosts("finish")
    assert told in answer
    assert payments(project) == paid
    async with open_store(url) as store:
        messages = await next_messages(await Sessions(store).open("s"))
    assert json.loads(messages[1]["tool_calls"][0]["function"]["arguments"])["to"] == "bob"


@pytest.mark.parametrize(
    ("job", "stage"),
    [
        *(("external", stage) for stage in ["handed out", "qi_core.supplied", "tool"]),
        *(("late", stage) for stage in ["placeholder", "Well?", "qi_core.supplied", "late"]),
    ],
)
async def test_an_external_result_reaches_the_model_once_after_a_kill(
    hosts, url, project, job, stage
):
    await kill_at(stage, hosts, url, job)
    [answer] = hosts(job)
    assert "paid bob" in answer
    assert payments(project) == []
    async with open_store(url) as store:
        session = await Sessions(store).open("s")
        assert sum("external" in entry for entry in session.entries) == 1
        assert (session.pending, session.usage().tools) == ((), 1)
        given = [sent for sent in await next_messages(session) if sent["role"] != "assistant"]
    assert str(given).count("paid bob") == 1


async def test_processes_race_to_decide_and_then_to_resume(hosts, url, project):
    await kill_at("qi_core.paused", hosts, url)
    [winner] = [outcome for outcome in hosts("allow", "deny", "allow") if outcome != "late"]
    answers = set(hosts("finish", "finish", "finish") + hosts("finish")) - {"busy"}
    assert answers == {"paid" if winner == "allow" else "Denied: the user did not allow this call."}
    assert len(payments(project)) == (winner == "allow")
