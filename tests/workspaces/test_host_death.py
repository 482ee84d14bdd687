"""Commands, hooks and MCP servers end with their host, on any event loop."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import uvloop
from support import ROOT, is_gone, need, use, wait_until

from qi_core.errors import WorkspaceError
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace

HOST = """
import asyncio, os, sys, threading, time, warnings
from qi_core import Runtime
from qi_core.extensions import Shell, coding, command_hooks, mcp_servers
from qi_core.testing import Call, ScriptedModel
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace
command = sys.argv[1]

def turn(*script, **options):
    script = script or [Call("bash", {"command": command})]
    options.setdefault("extensions", [coding()])
    return Runtime(model=ScriptedModel(*script), **options).run("go")

async def forever(work):
    await work
    await asyncio.Event().wait()

def fork_when_started():
    while not os.path.exists("started"):
        time.sleep(0.01)
    warnings.simplefilter("ignore")
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    open("forked", "w").close()
"""
FORKS = "threading.Thread(target=fork_when_started).start()\n"
HOSTS = {
    "asyncio": "asyncio.run(turn())",
    "uvloop": "import uvloop; uvloop.run(turn())",
    "thread": "t = threading.Thread(target=lambda: asyncio.run(turn())); t.start(); t.join()",
    "forked": FORKS + "asyncio.run(turn())",
    "sandbox": "asyncio.run(turn(workspace=SandboxWorkspace('.')))",
    "hook": """
hooks = command_hooks({"session_start": [{"command": command}]})
asyncio.run(turn("ok", extensions=[hooks]))""",
    "mcp": FORKS
    + """
servers = mcp_servers({"s": {"command": "sh", "args": ["-c", command]}})
asyncio.run(turn(Call("tool_search", {"query": ""}), extensions=[servers]))""",
    "job": """
call = Call("bash", {"command": command, "background": True})
runtime = Runtime(model=ScriptedModel(call, "ok"), extensions=[coding()])
asyncio.run(forever(runtime.run("go")))""",
}
# One process ignores SIGTERM, and `timeout` puts another in a process group of its own.
COMMAND = "(trap '' TERM; exec sleep {0}) & timeout 600 sleep {0} & touch started; wait"


def sleepers(seconds):
    """Find the command's processes by their unusual argument, since a sandbox has its own ids."""
    lines = subprocess.check_output(["ps", "-A", "-o", "pid=,args="], text=True).splitlines()
    return [int(line.split()[0]) for line in lines if line.split()[1:] == ["sleep", seconds]]


@pytest.fixture
def seconds():
    yield (unusual := f"500.{int.from_bytes(os.urandom(6))}")
    for pid in sleepers(unusual):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextmanager
def host(code, command, project):
    arguments = [sys.executable, "-c", HOST + code, command]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(project.parent)}
    with subprocess.Popen(arguments, cwd=project, env=env, stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("kind", HOSTS)
def test_every_process_that_a_killed_host_started_ends(project, seconds, kind):
    need("bwrap" if kind == "sandbox" else "timeout")
    with host(HOSTS[kind], COMMAND.format(seconds), project) as process:
        wait_until(lambda: len(sleepers(seconds)) == 2)
        wait_until((project / ("forked" if FORKS in HOSTS[kind] else "started")).exists)
        process.kill()
        wait_until(lambda: not sleepers(seconds))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")
def test_command_ends_if_the_host_dies_before_learning_the_process_id(project, seconds):
    code = """
import subprocess
class Stalls(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        time.sleep(600)
subprocess.Popen = Stalls
asyncio.run(LocalWorkspace(".").run(["sh", "-c", command], output=print))"""
    with host(code, f"sleep {seconds}; :", project) as process:
        wait_until(lambda: sleepers(seconds))
        process.kill()
        wait_until(lambda: not sleepers(seconds))


@pytest.mark.slow
def test_watchdog_that_was_killed_is_replaced(project, seconds):
    code = """
asyncio.run(LocalWorkspace(".").run(["true"], output=print))
open("ready", "w").close()
sys.stdin.readline()
asyncio.run(turn())"""
    with host(code, f"sleep {seconds}", project) as process:
        wait_until((project / "ready").exists)
        [watchdog] = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
        os.kill(int(watchdog), signal.SIGKILL)
        wait_until(lambda: is_gone(watchdog))
        os.write(process.stdin.fileno(), b"\n")
        wait_until(lambda: sleepers(seconds))
        [watchdog] = subprocess.check_output(["pgrep", "-fP", str(process.pid), "watchdog"]).split()
        process.kill()
        wait_until(lambda: not sleepers(seconds) and is_gone(watchdog))


@pytest.mark.slow
def test_kept_job_outlives_its_host_and_ends_with_its_runner(project, seconds):
    code = """
calls = Call("bash", {"command": command, "background": True}), Call("bash", {"command": "touch go; sleep 600"})
asyncio.run(turn(*calls, extensions=[coding(shell=Shell(keep_jobs=True, folder="jobs"))]))"""  # noqa: E501
    with host(code, f"echo $PPID > runner; sleep {seconds}", project) as process:
        wait_until(lambda: sleepers(seconds) and (project / "go").exists())
        children = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
        process.kill()
        wait_until(lambda: all(map(is_gone, children)))
    assert sleepers(seconds)
    os.kill(int((project / "runner").read_text()), signal.SIGKILL)
    wait_until(lambda: not sleepers(seconds))


def test_standard_streams_can_be_opened_by_name_under_uvloop(project):
    entry = uvloop.run(use(project, "bash", command="echo x > /dev/stderr; echo y > /dev/stdout"))
    assert entry["seen"].split() == ["x", "y"]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_long_heredoc_reaches_the_shell_whole(project, run):
    text = 'a "$1" `line` 看 \\n\n' * 8000
    entry = run(use(project, "bash", command=f"cat > long.txt <<'END'\n{text}END\nexit $(($#+3))"))
    assert ((project / "long.txt").read_text(), entry["seen"].strip()) == (text, "exit=3")


async def test_long_script_runs_in_the_sandbox_until_it_passes_the_systems_limit(project):
    need("bwrap")
    workspace, output = SandboxWorkspace(project), bytearray()
    await workspace.run(["sh", "-c", f"printf %s {'x' * 400_000}"], output=output.extend)
    assert output == b"x" * 400_000
    with pytest.raises(WorkspaceError, match="too long for this system"):
        await workspace.run(["sh", "-c", "#" * 10_000_000], output=output.extend)


def test_input_stderr_and_exit_127_work_under_uvloop(project):
    workspace, data = LocalWorkspace(project), os.urandom(1_000_000)
    output, errors = bytearray(), bytearray()
    streams = {"output": output.extend, "errors": errors.extend, "input": data}
    assert uvloop.run(workspace.run(["cat", "/dev/stdin"], **streams)) == 0
    assert uvloop.run(workspace.run(["true"], **streams)) == 0
    assert uvloop.run(workspace.run(["no-such-program"], **streams)) == 127
    assert (output, errors) == (data, b"no-such-program: command not found\n")
