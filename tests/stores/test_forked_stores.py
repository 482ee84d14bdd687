"""A forked child can use its parent's store, and has no part in the parent's leases."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from qi_core import Runtime
from qi_core.stores import open_store
from qi_core.testing import ScriptedModel

pytestmark = pytest.mark.slow

START = """
import asyncio, os, sys
from qi_core import QiError, Runtime, Sessions, stores, tool
from qi_core.testing import Call, ScriptedModel
store = stores.open_store(sys.argv[1])

async def is_busy(id):
    try:
        async with store.lease(id):
            return False
    except QiError:
        return True
"""


@pytest.fixture(params=["jsonl", "sqlite", "postgres"])
def url(request, folder):
    if request.param == "postgres":
        return request.getfixturevalue("dsn")
    return str(folder) if request.param == "jsonl" else f"sqlite:///{folder}/a.db"


def command(program, url):
    return [sys.executable, "-W", "ignore", "-c", START + program, url]


def output(program, url):
    return subprocess.check_output(command(program, url), text=True, timeout=60).splitlines()


@pytest.mark.parametrize("url", ["jsonl", "sqlite"], indirect=True)
async def test_idle_worker_of_a_killed_host_does_not_keep_the_session(url):
    program = """
import concurrent.futures, multiprocessing
def crunch():
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    print(pool.submit(os.getpid).result(), flush=True)
    os.kill(os.getpid(), 9)
runtime = Runtime(model=ScriptedModel(Call("crunch")), tools=[tool(crunch)], store=store)
asyncio.run(runtime.run("go", session=runtime.sessions.reserve(id="s")))
"""
    with subprocess.Popen(command(program, url), stdout=subprocess.PIPE) as host:
        worker = int(host.stdout.readline())
        await asyncio.to_thread(host.wait)
    try:
        async with open_store(url) as store:
            runtime = Runtime(model=ScriptedModel("Resumed."), store=store)
            assert (await runtime.resume(await runtime.sessions.open("s"))).text == "Resumed."
    finally:
        os.kill(worker, signal.SIGKILL)


def test_parent_and_child_can_both_keep_using_a_store_after_a_fork(url):
    program = """
sessions = Sessions(store)
asyncio.run(sessions.new(id="before"))
if os.fork() == 0:
    asyncio.run(sessions.new(id="child"))
    asyncio.run(store.aclose())
    sys.exit()
os.wait()
asyncio.run(sessions.new(id="after"))
print(*sorted(info.id for info in asyncio.run(sessions.list()).items))
"""
    assert output(program, url) == ["after before child"]


def test_child_can_take_a_lease_that_was_held_when_it_forked(url):
    program = """
def fork():
    if os.fork() == 0:
        os.read(released, 1)
        print(asyncio.run(is_busy("s")), flush=True)
        os._exit(0)
async def main():
    async with store.lease("s"):
        await asyncio.to_thread(fork)
released, release = os.pipe()
asyncio.run(main())
os.write(release, b".")
os.wait()
"""
    assert output(program, url) == ["False"]


@pytest.mark.parametrize("url", ["jsonl", "sqlite"], indirect=True)
def test_child_that_leaves_the_block_does_not_free_the_parents_lease(url):
    program = """
lease = store.lease("s")
loop = asyncio.new_event_loop()
loop.run_until_complete(lease.__aenter__())
if os.fork() == 0:
    asyncio.run(lease.__aexit__(None, None, None))
    os._exit(0)
os.wait()
print(asyncio.run(is_busy("s")))
"""
    assert output(program, url) == ["True"]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_child_forked_in_a_long_sqlite_transaction_is_refused(url):
    program = """
import threading
def entries():
    begun.set()
    forked.wait()
    yield from ()
begun, forked = threading.Event(), threading.Event()
class Slow(list):
    __iter__ = lambda self: entries()
create = store.create({"id": "slow"}, Slow(), summary={})
writer = threading.Thread(target=asyncio.run, args=[create])
writer.start()
begun.wait()
if os.fork() == 0:
    try:
        asyncio.run(store.read("slow"))
    except QiError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
forked.set()
writer.join()
print(asyncio.run(store.read("slow")).header["id"])
"""
    refusal, stored = output(program, url)
    assert ("when the process forked" in refusal, stored) == (True, "slow")
