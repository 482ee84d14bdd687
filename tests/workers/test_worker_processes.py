"""`qi worker` in real processes, which are killed, stopped and cut off from their database."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from support import LEASE_SECONDS, ROOT, results, said, until, wait_until
from support.postgres import Server, sql
from support.provider import calls, says

from qi_core.errors import JobLost
from qi_core.stores import PostgresStore
from qi_core.workers import Fleet

pytestmark = pytest.mark.slow


class LedgerLine(NamedTuple):
    session: str
    name: str
    step: str
    call_id: str
    pid: str


class WorkerProcesses:
    """Worker processes that share a folder."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, dsn, *arguments, lease=LEASE_SECONDS):
        url = f"{dsn}{'&' if '?' in dsn else '?'}lease_seconds={lease}&timeout={lease}"
        env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "QI_SESSION_STORE": url}
        command = [sys.executable, "-m", "qi_cli", "worker", *map(str, arguments)]
        with open(self.folder / "log", "a") as log:
            process = subprocess.Popen(command, cwd=self.folder, env=env, stderr=log)
        self.processes.append(process)
        return process

    def log(self):
        return (self.folder / "log").read_text()

    def ledger(self):
        file = self.folder / "ledger"
        lines = file.read_text().splitlines() if file.exists() else []
        return [LedgerLine(*line.split()) for line in lines]

    async def has_run(self, count):
        await until(lambda: len(self.ledger()) >= count)


@pytest.fixture
def workers(project):
    yield (workers := WorkerProcesses(project))
    for process in workers.processes:
        process.kill()
        process.wait()


@pytest.fixture
async def fleet(dsn):
    async with PostgresStore(dsn) as store:
        yield Fleet(store)


async def test_every_turn_finishes_once_and_in_order_despite_kills_stalls_and_an_outage(workers):
    turns, steps, lease = ["first", "second"], 2, 4
    with Server() as server:
        async with PostgresStore(server.dsn, timeout=lease) as store:
            fleet = Fleet(store)
            ids = [(await fleet.sessions.new()).id for _ in range(200)]
            # A session's turns are next to each other in the queue, so workers race for them.
            jobs = [
                await fleet.submit(f"{name} mark {steps}", session=id)
                for id in ids
                for name in turns
            ]

            def start():
                return workers.start(server.dsn, "support.workers:build", lease=lease)

            killed, stopped, _ = start(), start(), start()
            await until(lambda: len({line.pid for line in workers.ledger()}) == 3)
            killed.kill()
            start()
            await workers.has_run(len(workers.ledger()) + 100)
            stopped.send_signal(signal.SIGSTOP)
            await workers.has_run(len(workers.ledger()) + 100)
            waiting = asyncio.create_task(jobs[-1].result())
            await asyncio.to_thread(server.stop)
            assert len(workers.ledger()) < len(jobs) * steps - 100, "too late to disturb anything"
            await until(lambda: "keeps trying" in workers.log())
            await asyncio.to_thread(server.start)
            held = f"""SELECT 1 FROM procrastinate_jobs JOIN procrastinate_workers AS workers
                ON worker_id = workers.id WHERE status = 'doing'
                AND last_heartbeat < now() - interval '{lease} seconds'"""
            await until(lambda: not sql(server.dsn, held))
            stopped.send_signal(signal.SIGCONT)

            ended = [await job.result() for job in jobs]
            assert (await waiting).text == "second"
            assert [(result.status, result.text) for result in ended] == [
                ("completed", name) for name in turns
            ] * 200
            await until(lambda: not sql(server.dsn, "SELECT 1 FROM procrastinate_jobs"))
            sessions = [await fleet.sessions.open(id) for id in ids]
    assert [process.poll() for process in workers.processes] == [-signal.SIGKILL, None, None, None]

    ran = defaultdict(list)
    for line in workers.ledger():
        ran[line.session].append(line)
    entries = [entry for session in sessions for entry in session.entries]
    assert sum(entry.type == "qi_core.resumed" for entry in entries) > 3
    endings = [entry for entry in entries if entry.type == "qi_core.job_end"]
    assert Counter(entry["qi_core"]["job"] for entry in endings) == {job.id: 1 for job in jobs}
    for session in sessions:
        assert said(session) == [text for name in turns for text in (f"{name} mark {steps}", name)]
        tools = [entry for entry in session.entries if entry.type == "tool"]
        assert len(tools) == len(turns) * steps
        asked = {entry["qi_core"]["call_id"] for entry in tools}
        done = [entry["qi_core"]["call_id"] for entry in tools if entry["status"] == "ok"]
        run = [line.call_id for line in ran[session.id]]
        assert len(run) == len(asked.intersection(run))  # none twice, and none unrecorded
        assert [id for id in run if id in done] == done


@pytest.mark.parametrize("tool", ["look", "mark"])
async def test_a_worker_that_wakes_from_a_stall_starts_no_tool(workers, fleet, dsn, project, tool):
    first = workers.start(dsn, "support.workers:build")
    job = await fleet.submit(f"a {tool} 2", context="stall")
    await until((project / "stalled").exists)
    second = workers.start(dsn, "support.workers:build")
    session = (await job.result()).session
    second.terminate()
    assert await asyncio.to_thread(second.wait) == 0
    before = workers.ledger()

    first.send_signal(signal.SIGCONT)
    await until(lambda: "goes back in the queue" in workers.log())
    assert workers.ledger() == before
    assert {line.pid for line in before} == {str(second.pid)}
    assert len((await fleet.sessions.open(session.id)).entries) == len(session.entries)

    sql(dsn, "DELETE FROM procrastinate_workers")  # as procrastinate's own workers prune them
    assert (await (await fleet.submit("b mark 1", session=session)).result()).text == "b"


async def test_a_worker_that_wakes_in_a_subagent_starts_no_tool(workers, fleet, dsn, project):
    first = workers.start(dsn, "support.workers:build")
    job = await fleet.submit("parent mark 2", context="stall")
    await until((project / "stalled").exists)
    # This worker takes the parent's lease, and not the subagent's.
    workers.start(dsn, "support.workers:build", "--tries", 1)
    with pytest.raises(JobLost):
        await job.result()
    first.send_signal(signal.SIGCONT)
    await until(lambda: "goes back in the queue" in workers.log())
    assert workers.ledger() == []


async def test_a_restart_of_the_database_uses_up_no_try_and_an_outage_holds_up_no_exit(workers):
    with Server() as server:
        async with PostgresStore(server.dsn) as store:
            first = workers.start(server.dsn, "support.workers:build", "--drain", 0, lease=600)
            job = await Fleet(store).submit("a wait 1")
            await workers.has_run(1)
            await asyncio.to_thread(server.stop)
            first.terminate()
            assert await asyncio.to_thread(first.wait) == 0

            await asyncio.to_thread(server.start)
            sql(server.dsn, "UPDATE qi_leases SET expires = now()")
            workers.start(server.dsn, "support.workers:build", "--tries", 1)
            assert (await job.result()).text == "a"


async def test_a_turn_that_keeps_killing_workers_fails_and_its_neighbour_does_not(
    workers, fleet, dsn, project
):
    neighbour = await fleet.submit("innocent wait 3")
    worker = workers.start(dsn, "support.workers:build")
    await workers.has_run(1)
    killer = await fleet.submit("killer die 99")
    later = await fleet.submit("later mark 1", session=killer.session_id)
    for death in range(3):
        assert await asyncio.to_thread(worker.wait) == -signal.SIGKILL
        if death == 1:
            (project / "go").touch()
        worker = workers.start(dsn, "support.workers:build")

    with pytest.raises(JobLost, match=r"on each try \(3\)") as raised:
        await killer.result()
    assert raised.value.session_id == killer.session_id
    assert (await neighbour.result()).text == "innocent"
    assert (await later.result()).text == "later"
    assert sum(line.name == "killer" for line in workers.ledger()) == 3


async def test_sigterm_lets_a_turn_end_and_takes_no_other(workers, fleet, dsn, project):
    worker, job = workers.start(dsn, "support.workers:build"), await fleet.submit("a wait 1")
    await workers.has_run(1)
    worker.terminate()
    await until(lambda: "Running turns have 25 s" in workers.log())
    unstarted = await fleet.submit("b mark 1")
    beat = "SELECT last_heartbeat FROM procrastinate_workers"
    earlier = sql(dsn, beat)
    await until(lambda: sql(dsn, beat) != earlier)  # or another worker would take the turn over

    (project / "go").touch()
    assert results((await job.result()).session) == ["waited"]
    assert await asyncio.to_thread(worker.wait) == 0
    assert [queued.id for queued in await fleet.jobs(unstarted.session_id)] == [unstarted.id]
    assert not sql(dsn, beat)


@pytest.mark.parametrize("drain", [0, 600])
async def test_a_turn_that_outlasts_the_drain_resumes_elsewhere_at_once(workers, fleet, dsn, drain):
    options = "support.workers:build", "--tries", 1, "--drain", drain
    first, job = workers.start(dsn, *options, lease=600), await fleet.submit("a wait 1")
    await workers.has_run(1)
    first.terminate()
    if drain:
        await until(lambda: "Another signal" in workers.log())
        first.send_signal(signal.SIGINT)
    assert await asyncio.to_thread(first.wait) == 0

    workers.start(dsn, *options, lease=600)
    result = await job.result()
    assert (result.status, result.text, len(workers.ledger())) == ("completed", "a", 1)
    assert "outcome unknown" in results(result.session)[0]


async def test_with_no_function_a_worker_uses_the_runtime_of_qi(
    workers, fleet, dsn, endpoint, project
):
    endpoint.will(calls("write", path="a.txt", content="hello"), says("Written."))
    workers.start(dsn, "--queue", "mine")
    job = await Fleet(fleet.sessions.reserve().store, queue="mine").submit("Write it")
    assert (await job.result()).text == "Written."
    assert (project / "a.txt").read_text() == "hello"
    wait_until(lambda: f"Job {job.id} of session {job.session_id}: completed." in workers.log())
    assert "Write it" not in workers.log()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "needs PostgreSQL"),
        (["--store", "sqlite:///a.db"], 2, "needs PostgreSQL"),
        (["--store", "DSN"], 2, "model"),
        (["--store", "DSN", "nowhere:build"], 2, "No module named 'nowhere'"),
        (["--store", "DSN", "os:sep"], 2, "a function that builds a Runtime"),
        (["--store", "DSN", "os:getcwd", "--concurrency", "0"], 2, "above zero"),
        (["--store", "DSN", "os:getcwd", "--queue", "a b"], 2, "not a valid queue name"),
        (["os:getcwd", "--model", "a/b"], 2, "the function chooses"),
        (["--drain", "-1"], 2, "number of seconds"),
        (["--cd", "nowhere"], 2, "Cannot work in nowhere"),
        (["--store", "WRONG", "os:getcwd"], 1, "password authentication failed"),
    ],
)
def test_a_worker_that_cannot_work_says_why_and_takes_no_job(qi, dsn, arguments, code, message):
    wrong = f"{dsn}&password=wr0ng"
    done = qi("worker", *({"DSN": dsn, "WRONG": wrong}.get(word, word) for word in arguments))
    assert (done.returncode, done.stdout) == (code, b"")
    assert message in done.stderr.decode()
    assert b"wr0ng" not in done.stderr
