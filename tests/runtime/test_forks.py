"""A runtime that has been used keeps working in a forked child, and in its parent."""

import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import os, signal, sys, warnings
from contextlib import asynccontextmanager
from qi_core import Runtime, hookimpl, sync
from qi_core.extensions import AuditLog, coding, command_hooks, mcp_servers, web
from qi_core.testing import Call, ScriptedModel

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
who = "parent"

def say(*words):
    print(who, *words, flush=True)

def in_child(work):
    global who
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        who = "child"
        signal.alarm(60)
        work()
        sys.exit()

def use(name, **arguments):
    model = ScriptedModel(Call(name, arguments), lambda request: request.messages[-1]["content"])
    return runtime.run_sync("go", model=model).text

def close():
    sync(runtime.aclose())
"""


def run(code, project):
    command = [sys.executable, "-c", PROGRAM + code, str(ROOT / "tests/support/mcp_servers.py")]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_each_process_enters_and_leaves_its_own_lifespans(project):
    code = """
class Life:
    @hookimpl
    @asynccontextmanager
    async def qi_lifespan(self):
        say("enters")
        yield
        say("leaves")

hooks = command_hooks({"session_end": [{"command": "echo $PPID >> ended"}]})
runtime = Runtime(extensions=[coding(), web(), hooks, AuditLog("audit"), Life()], keepalive=300)
use("start_preview")
use("bash", command="sleep 100", background=True)
in_child(close)
in_child(lambda: (say(use("bash", command="echo works").strip()), close()))
say(use("bash", command="echo works").strip())
close()
"""
    assert run(code, project) == [
        "parent enters",
        *("child enters", "child works", "child leaves"),
        *("parent works", "parent leaves"),
    ]
    child, *parent = (project / "ended").read_text().split()
    assert (len(parent), child in parent) == (3, False)
    audit = "".join(file.read_text() for file in project.glob("audit/*.*"))
    assert audit.count('"session.start"') == audit.count('"session.end"') == 4


def test_child_has_its_own_mcp_server_and_leaves_the_parents_alone(project):
    code = """
servers = mcp_servers({"s": {"command": sys.executable, "args": [sys.argv[1], "raw"]}})
runtime = Runtime(extensions=[servers], only_tools=["mcp__s__pid"])
say(use("mcp__s__pid"))
in_child(close)
in_child(lambda: (say(use("mcp__s__pid")), close()))
say(use("mcp__s__pid"))
close()
"""
    before, child, after = (int(line.split()[1]) for line in run(code, project))
    assert before == after != child


def test_closing_in_a_child_ends_its_jobs_and_leaves_the_parents_work_alone(project):
    code = """
import asyncio, threading, time
started = threading.Event()

async def never(request):
    started.set()
    await asyncio.Event().wait()

def start_job():
    use("bash", command=f"echo $$ > {who}.new; mv {who}.new {who}; exec sleep 100", background=True)
    while not os.path.exists(who):
        time.sleep(0.01)

def is_running(name):
    with open(name) as file:
        return os.system(f"kill -0 {int(file.read())} 2> /dev/null") == 0

def child():
    start_job()
    close()
    say(is_running("child"), is_running("parent"))

runtime = Runtime(extensions=[coding()])
start_job()
turn = threading.Thread(target=lambda: runtime.run_sync("go", model=ScriptedModel(never)))
turn.start()
started.wait()
in_child(child)
close()
say(is_running("parent"))
"""
    assert run(code, project) == ["child False True", "parent False"]
