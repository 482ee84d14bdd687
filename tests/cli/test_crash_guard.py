"""What `qi` leaves behind when a bug ends it. A plugin plants the bug, in a real process."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from acp import RequestError
from support import ROOT, is_gone, wait_until, write
from support.acp_client import editor
from support.provider import HANG, Response, calls, chunk, says
from support.terminal import terminal

from qi_core import QiError, Sessions, sync
from qi_core.extensions import AuditLog
from qi_core.stores import JsonlStore, PostgresStore
from qi_core.workers import Fleet

pytestmark = pytest.mark.slow

KEY = "acme-0123456789abcdef"
BUG = """
import os, pkgutil

owner, name = os.environ["BUG_IN"].rsplit(".", 1)
owner = pkgutil.resolve_name(owner)
works = getattr(owner, name)

def fails(*given):
    local = "a private variable"
    if os.environ["BUG_AT"] in repr(given) or os.path.exists("now"):
        raise KeyError("\\x1b[2J " + os.environ["ACME_API_KEY"] + " Bearer unknown-token")
    return works(*given)

setattr(owner, name, fails)

from qi_core import hookimpl

@hookimpl
def qi_notices():
    return []
"""
STRAYS = """
import asyncio, threading
from qi_core import hookimpl

@hookimpl
def qi_input():
    (thread := threading.Thread(target=lambda: 1 / 0)).start()
    thread.join()
    asyncio.get_running_loop().call_soon([].pop)
"""
HALF = Response([chunk(content="Half an answer"), HANG])


@pytest.fixture
def bug(home, monkeypatch):
    """Make a function fail once it receives some text, or once a file named `now` exists."""

    def plant(function, text):
        write(home / "extensions/bug.py", BUG)
        for name, value in {"BUG_IN": function, "BUG_AT": text, "ACME_API_KEY": KEY}.items():
            monkeypatch.setenv(name, value)

    return plant


def take_reports(home):
    files = sorted(home.glob("crashes/*"))
    assert [file.stat().st_mode & 0o077 for file in files] == [0] * len(files)
    texts = [file.read_text() for file in files]
    shutil.rmtree(home / "crashes")
    assert not any(secret in "".join(texts) for secret in (KEY, "unknown-token", "private"))
    return [*map(json.loads, texts)]


def last_message(home):
    entries = sync(Sessions(JsonlStore(home / "sessions")).open("s")).entries
    return [entry for entry in entries if entry.type == "message"][-1]


def test_a_crash_in_a_reply_is_reported_and_the_session_continues(qi, endpoint, home, bug):
    bug("qi_cli._events.print_json_line", "Half an answer")
    endpoint.will(calls("ls"), HALF, says("The rest."))
    done = qi("-p", "--mode", "json", "--plan", "--session-id", "s", "a private prompt")
    [file] = home.glob("crashes/crash-s-*.json")
    crashed, go_on = done.stderr.decode().splitlines()
    assert (done.returncode, go_on) == (1, "qi: The session is saved. To continue: qi --session s")
    assert crashed.startswith("qi: Crashed with KeyError")
    assert crashed.endswith(f"[redacted] Bearer [redacted]. The report is in {file}")

    [report] = take_reports(home)
    digest = hashlib.sha256(b"a private prompt").hexdigest()
    assert (
        report.items()
        >= {
            "sessionId": "s",
            "fatal": True,
            "model": "openai-compatible/small",
            "mode": "plan",
            "lastPrompt": {"chars": 16, "sha256": digest},
            "replyInterrupted": True,
        }.items()
    )
    assert (report["lastTool"]["name"], report["lastTool"]["status"]) == ("ls", "ok")
    assert report["errors"][0]["frames"][-1].endswith("bug.py:11 fails")
    assert report["peakMemoryBytes"] > 10_000_000

    answer = last_message(home)
    assert (answer["content"], answer["qi_core"]["interrupted"]) == ("Half an answer", True)
    log = AuditLog(home / "logs")
    [error] = log.read(event="error", session="s")
    assert (error["payload"]["crash"], log.verify()["faults"]) == (True, 0)
    assert qi("-p", "--session", "s", "/continue").stdout == b"The rest.\n"


def test_a_crash_ends_commands_servers_and_subagents(qi, endpoint, project, home, bug, configure):
    server = (
        f"echo $$ >{project}/server; exec {sys.executable} {ROOT}/tests/support/mcp_servers.py raw"
    )
    configure(settings={"mcpServers": {"raw": {"command": "sh", "args": ["-c", server]}}})
    bug("qi_cli._events.print_json_line", "ToolProgress")
    stubborn = "trap '' TERM; sleep 600 & echo $! >child; until [ -s server ]; do sleep 0.1; done"
    endpoint.will(
        calls("agent", prompt="work", description="work"),
        calls("bash", command=f"{stubborn}; echo started; wait"),
    )
    assert qi("-p", "--mode", "json", "go").returncode == 1
    [report] = take_reports(home)
    assert ([*report["subagents"].values()], report["mcpServers"]) == (["aborted"], ["raw"])
    wait_until(lambda: all(is_gone((project / name).read_text()) for name in ("child", "server")))


@pytest.mark.parametrize("mode", ["fullscreen", "regular"])
def test_a_crash_of_the_screen_restores_the_terminal(project, endpoint, home, bug, mode):
    bug("qi_cli._tui.footer.footer_lines", "only once the file exists")
    endpoint.will(HALF)
    with terminal(project) as tmux:
        tmux.start("--session-id", "s", "--tui-mode", mode, "go")
        tmux.sees("Half an answer")
        write(project / "now", "")
        tmux.sees("Crashed with KeyError", "qi --session s", "code 1 restored")
        state = [tmux.says(flag) for flag in ("alternate_on", "cursor_flag", "mouse_any_flag")]
        assert state == ["0", "1", "0"]
        assert KEY not in tmux.text("-S", "-")
    assert take_reports(home)[0]["replyInterrupted"]
    assert last_message(home)["qi_core"]["interrupted"]


def test_the_terminal_is_restored_when_the_front_end_cannot_restore_it(
    project, endpoint, home, bug
):
    bug("textual.drivers.linux_driver.LinuxDriver.stop_application_mode", "")
    with terminal(project) as tmux:
        tmux.start()
        tmux.sees(" · $")
        tmux.send("/quit")
        tmux.sees("Crashed with KeyError", "code 1 restored")
        state = [tmux.says(flag) for flag in ("alternate_on", "cursor_flag", "mouse_any_flag")]
        assert state == ["0", "1", "0"]
    assert len(take_reports(home)) == 1


def test_stray_failures_are_reported_and_the_turn_continues(qi, endpoint, home):
    write(home / "extensions/strays.py", STRAYS)
    endpoint.will(says("done"))
    done = qi("-p", "go")
    assert (done.returncode, done.stdout, done.stderr.count(b"Continued after")) == (
        0,
        b"done\n",
        2,
    )
    found = {(report["fatal"], report["errors"][0]["type"]) for report in take_reports(home)}
    assert found == {(False, "ZeroDivisionError"), (False, "IndexError")}


IN_A_TURN = "qi_core._runtime.model_call.ModelCaller.step_end"


def test_a_chat_continues_after_a_bug_in_a_turn_and_reports_it(qi, endpoint, home, bug):
    bug(IN_A_TURN, "first answer")
    endpoint.will(says("first answer"), says("second answer"))
    done = qi("--classic", "--session-id", "s", input=b"one\ntwo\n")
    assert (b"second answer" in done.stdout, b"Continued after KeyError" in done.stderr) == (
        True,
    ) * 2
    assert [(report["fatal"], report["sessionId"]) for report in take_reports(home)] == [
        (False, "s")
    ]


async def test_acp_reports_a_bug_in_a_turn(project, endpoint, home, bug):
    bug(IN_A_TURN, "")
    endpoint.will(says("a"))
    async with editor(project) as client:
        with pytest.raises(RequestError, match="KeyError"):
            await client.say(await client.new(), "go")
    assert take_reports(home)[0]["errors"][0]["frames"][-1].endswith("bug.py:11 fails")


async def test_a_worker_logs_a_bug_without_keys(project, endpoint, bug, dsn):
    bug(IN_A_TURN, "")
    endpoint.will(says("a"))
    command = [sys.executable, "-m", "qi_cli", "worker", "--store", dsn]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True) as worker:
        try:
            async with PostgresStore(dsn) as store:
                job = await Fleet(store).submit("go")
                with pytest.raises(QiError, match="KeyError"):
                    await job.result()
        finally:
            worker.terminate()
        log = worker.stderr.read()
    assert ("Bearer [redacted]" in log, KEY in log) == (True, False)


def test_keys_that_no_setting_knows_are_hidden_by_their_shape(qi, endpoint, home, bug):
    bug("qi_cli._events.print_json_line", "TurnStart")
    pem = "-----BEGIN RSA PRIVATE KEY-----\nZZZZ\n-----END RSA PRIVATE KEY-----"
    starts = ("ghp_", "github_pat_", "glpat-", "AIza", "xoxb-")
    keys = [*(start + "Z" * 35 for start in starts), "AKIA" + "Z" * 16]
    [plugin] = home.rglob("bug.py")
    raised = f"raise ValueError({' '.join([*keys, pem, 'end'])!r})  # "
    write(plugin, BUG.replace("raise ", raised))
    endpoint.will(HALF)
    done = qi("-p", "--mode", "json", "go")
    [report] = take_reports(home)
    assert (
        report["errors"][0]["message"] == "[redacted] " * 6 + "[redacted]\n" * 2 + "[redacted] end"
    )
    assert b"ZZZZ" not in done.stderr


def test_with_no_room_for_a_report_the_error_is_still_printed(qi, endpoint, home, bug):
    bug("qi_cli._events.print_json_line", "TurnStart")
    write(home / "crashes", "")
    endpoint.will(HALF)
    done = qi("-p", "--mode", "json", "--no-session", "go")
    [said] = done.stderr.decode().splitlines()
    assert done.returncode == 1
    assert "bug.py:11 fails. There is no report, since File exists" in said


def test_with_the_guard_off_python_prints_the_traceback(project, endpoint, home, bug, monkeypatch):
    bug("qi_cli._events.print_json_line", "TurnStart")
    monkeypatch.setenv("QI_CRASH_GUARD", "false")
    endpoint.will(HALF)
    command = [sys.executable, "-m", "qi_cli", "-p", "--mode", "json", "go"]
    done = subprocess.run(command, cwd=project, input=b"", capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (1, True)
    assert not (home / "crashes").exists()


def test_a_bug_in_a_plugins_tool_is_reported_beside_the_json(qi, endpoint, home, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", KEY)
    plugin = (
        "import os\n"
        "from qi_core import hookimpl, tool\n"
        "def broken(): raise KeyError(os.environ['ACME_API_KEY'])\n"
        "@hookimpl\n"
        "def qi_tools(): return [tool(broken)]\n"
    )
    write(home / "extensions/mine.py", plugin)
    endpoint.will(calls("broken"), says("Done."))
    done = qi("-p", "--mode", "json", "--session-id", "s", "go")
    [notice] = done.stderr.decode().splitlines()
    assert notice.startswith("qi: The tool broken failed in session s. KeyError: '[redacted]'. The")
    assert (done.returncode, len([*map(json.loads, done.stdout.splitlines())]) > 3) == (0, True)
    [report] = take_reports(home)
    assert report["errors"][0]["frames"][-1].endswith("mine.py:3 broken")
