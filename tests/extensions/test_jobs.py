"""Commands in the background, and output too long to show."""

import json
import os
import re
import signal
import subprocess
from functools import partial

import pytest
from support import is_gone, need, results, told, tool_entries, until, wait_until
from support.provider import calls, says
from support.restarting_host import Host

from qi_core import Limits, Runtime
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions import Shell, coding
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import SandboxWorkspace

SERVER = "echo $$ > pid.new; mv pid.new pid; echo up; sleep 600"
ONCE_UP = Call("bash", {"command": "until [ -e pid ]; do sleep 0.01; done"})
STATUS = Call("job_status", {"id": 1, "wait": 60})


def start(command, **more):
    return Call("bash", {"command": command, "background": True, **more})


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "jobs"


@pytest.fixture
def host(project, spool):
    return Host(project, partial(coding, shell=Shell(folder=spool)))


async def test_job_runs_beside_the_turn(host, project):
    waits = start("until [ -e go ]; do sleep 0.01; done; cat; echo $X; exit 4", stdin="in\n")
    _, running, _, ended, listed = await host.calls(
        Call("bash", {**waits.arguments, "env": {"X": "x"}}),
        Call("job_status", {"id": 1}),
        Call("bash", {"command": "touch go"}),
        STATUS,
        Call("job_list"),
    )
    assert running.startswith("Job 1 running")
    assert re.fullmatch(r"Job 1 failed, exit=4 .*\nin\nx\n\n\[Bytes 0 to 5 of 5.\]", ended)
    assert listed.startswith("Job 1 failed")


async def test_kill_ends_every_process_that_the_job_started(host, project):
    seen = await host.calls(
        start(f"bash -c '{SERVER}' & wait"), ONCE_UP, Call("job_kill", {"id": 1})
    )
    assert seen[2].startswith("Job 1 killed (")
    await until(lambda: is_gone((project / "pid").read_text()))


async def test_closing_the_runtime_ends_its_jobs_and_a_fork_knows(host, project):
    await host.calls(start(SERVER), ONCE_UP)
    await until(lambda: is_gone((project / "pid").read_text()))
    [request] = (await (host := await host.fork()).run("hi")).requests
    assert "1 killed: the program that started it ended" in told(request)
    assert (await host.calls(start("true")))[0].startswith("Job 2 ")


async def test_job_is_killed_at_its_output_limit_or_timeout(project):
    options = {"cwd": project, "extensions": [coding()], "limits": Limits(output_bytes=1000)}
    flood = await tool_entries(start("yes"), STATUS, **options)
    assert "killed: it printed over 1,000 bytes" in flood[1]["seen"]
    late = await tool_entries(start("sleep 600", timeout=0.1), STATUS, **options)
    assert "killed: it timed out" in late[1]["seen"]


async def test_long_output_is_spilled_whole_and_read_in_pages(host):
    assert "is job 1" in await host.call("bash", command="seq 20000")
    text, offset, size = "", 0, 1
    while offset < size:
        page = await host.call("job_tail", id=1, offset=offset, max_bytes=10**9)
        body, end, size = re.fullmatch(
            r"(.*)\n\[Bytes \d+ to (\d+) of (\d+).\]", page, re.S
        ).groups()
        text, offset, size = text + body, int(end), int(size)
    assert text == "".join(f"{n}\n" for n in range(1, 20001))
    assert (await host.call("job_tail", id=1, max_bytes=15)).startswith("19999\n20000\n\n")


async def test_temporary_output_goes_with_the_runtime(project):
    host = Host(project, coding)
    [file] = re.findall(r"for a command, (\S+)", await host.call("bash", command="seq 20000"))
    assert not os.path.exists(file)
    assert "Job 1 lost" in await host.call("job_status", id=1)


async def test_output_that_cannot_be_spilled_does_not_end_the_command(host, spool):
    spool.touch()
    turn = await host.run("go", Call("bash", {"command": "seq 20000"}), "ok")
    assert "could not be kept" in turn.notices[0]
    assert told(turn.requests[1]).endswith("20000\n")


async def test_old_output_is_removed(host, spool):
    await host.calls(start("true"), STATUS)
    os.utime(old := next(spool.iterdir()), (0, 0))
    await host.calls(start("true"))
    assert (old.exists(), len([*spool.iterdir()])) == (False, 1)


async def test_session_sees_only_its_own_jobs(project):
    model = ScriptedModel(start("sleep 600"), "ok", Call("job_kill", {"id": 1}), "ok")
    async with Runtime(model=model, cwd=project, extensions=[coding()]) as runtime:
        mine, other = (await runtime.run("a")).session, (await runtime.run("b")).session
        assert "no job 1" in results(other)[0]
        with pytest.raises(InvalidInput, match="no job 1"):
            await runtime.command("/jobs kill 1", session=other)
        assert (await runtime.command("/jobs", session=mine)).data[0]["status"] == "running"


async def test_job_in_the_sandbox_is_confined_and_never_detached(project, spool):
    need("bwrap")
    shell, workspace = Shell(folder=spool, keep_jobs=True), SandboxWorkspace(project)
    host = Host(None, partial(coding, shell=shell), workspace=workspace)
    await host.calls(start(f"touch ../out; {SERVER}"), ONCE_UP)
    assert (await host.command("/jobs")).data[0]["status"] == "killed"
    assert not (project.parent / "out").exists()


async def test_job_stays_in_reach_from_another_branch(project):
    model = ScriptedModel(start("sleep 600"), "ok", start("true"), "ok")
    async with Runtime(model=model, cwd=project, extensions=[coding()]) as runtime:
        (session := (await runtime.run("go")).session).move_to(None)
        await runtime.run("go", session=session)
        assert [job["id"] for job in (await runtime.command("/jobs", session=session)).data] == [
            1,
            2,
        ]
        assert "Job 1 killed" in (await runtime.command("/jobs kill 1", session=session)).text


async def test_job_is_stored_under_the_name_that_qi_gives_the_plugin(host):
    await host.calls(start("true"))
    entries = (await host.session()).entries
    assert [entry["source"] for entry in entries if entry.get("custom_type") == "qi_core.job"] == [
        "coding"
    ]


def test_wrong_shell_options_are_refused():
    with pytest.raises(ConfigError, match="needs a folder"):
        Shell(keep_jobs=True)
    with pytest.raises(ConfigError, match=r"Shell\(program="):
        coding(shell="zsh")


def serve(endpoint):
    endpoint.will(calls("bash", **start(SERVER).arguments), calls("bash", **ONCE_UP.arguments))
    endpoint.answer = lambda body: says("ok")


def status(qi):
    return json.loads(qi("-c", "--mode", "json", "/jobs").stdout)["data"][0]["status"]


def test_job_outlives_the_command_until_it_is_killed(qi, endpoint, project):
    serve(endpoint)
    done = qi("-p", "go")
    try:
        assert b"/jobs kill 1" in done.stderr
        pid = (project / "pid").read_text()
        assert (status(qi), is_gone(pid)) == ("running", False)
    finally:
        assert b"Job 1 killed" in qi("-c", "-p", "/jobs kill 1").stdout
    wait_until(lambda: is_gone(pid))


def test_setting_ends_jobs_at_exit(qi, endpoint, project, configure):
    configure(settings={"shell": {"killBackgroundOnExit": True}})
    serve(endpoint)
    qi("-p", "go")
    assert (status(qi), is_gone((project / "pid").read_text())) == ("killed", True)


def test_job_whose_watcher_died_is_lost_and_not_running(qi, endpoint, project):
    serve(endpoint)
    qi("-p", "go")
    pid = int((project / "pid").read_text())
    watcher = int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pid)]))
    assert b"detach" in subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", str(watcher)])
    os.kill(watcher, signal.SIGKILL)
    os.killpg(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(watcher))
    assert status(qi) == "lost"


def test_job_of_no_session_ends_at_exit(qi, endpoint, project):
    serve(endpoint)
    qi("-p", "--no-session", "go")
    assert is_gone((project / "pid").read_text())


async def test_timeout_of_a_job_is_not_cut_to_the_longest_of_a_command(project):
    command = "sleep 0.5; touch done"
    start = Call("bash", {"command": command, "background": True, "timeout": 100})
    plugins = [coding(shell=Shell(max_timeout=0.1))]
    async with Runtime(
        model=ScriptedModel(start, "ok"), cwd=project, extensions=plugins
    ) as runtime:
        await runtime.run("go")
        await until((project / "done").exists)


def until_ended(spool):
    command = f"touch go; until [ -e {spool}/*/end ]; do sleep 0.01; done"
    return Call("bash", {"command": command})


ENDS_ON_CUE = start("until [ -e go ]; do sleep 0.01; done; exit 4")


async def test_model_is_told_once_in_the_middle_of_a_turn_that_a_job_ended(host, spool):
    turn = await host.run("go", ENDS_ON_CUE, until_ended(spool), Call("ls"), "done")
    later = await host.run("more")
    counts = [told(request).count("Job 1 failed, exit=4") for request in turn.requests]
    assert counts == [0, 0, 1, 1]
    assert told(later.requests[0]).count('<context name="jobs">') == 1


@pytest.mark.parametrize(
    "calls",
    [
        [start("exit 4"), STATUS],
        [start("sleep 600"), Call("job_kill", {"id": 1})],
        [Call("bash", {"command": "seq 20000"})],
    ],
)
async def test_end_that_a_tool_has_shown_is_not_told_again(host, calls):
    await host.run("go", Reply(calls=calls), Call("ls"), "done")
    assert '<context name="jobs">' not in told((await host.run("more")).requests[0])


async def test_running_job_is_named_with_a_prompt_and_the_users_kill_is_told(project):
    model = ScriptedModel(start("sleep 600"), "a", "b", "c")
    async with Runtime(model=model, cwd=project, extensions=[coding()]) as runtime:
        session = (await runtime.run("go")).session
        await runtime.run("more", session=session)
        assert "Job 1 running. $ sleep 600" in told(model.requests[-1])
        await runtime.command("/jobs kill 1", session=session)
        await runtime.run("more", session=session)
    assert told(model.requests[-1]).count("Job 1 killed") == 1


async def test_progress_does_not_crowd_earlier_lines_out_of_a_status(host):
    command = r"printf '\033[32mfirst\033[0m\n'; seq 5000 | tr '\n' '\r'"
    _, status, page = await host.calls(start(command), STATUS, Call("job_tail", {"id": 1}))
    assert "\nfirst\n5000\n[Bytes 0 to" in status
    assert page.startswith("first\n5000\n[Bytes 0 to")


async def test_job_that_only_starts_a_server_says_that_the_server_ended(host):
    assert "has been ended" in (await host.calls(start("sleep 600 &"), STATUS))[1]


@pytest.mark.parametrize("is_visible", [True, False])
async def test_path_of_output_is_given_only_if_a_command_can_read_it(project, spool, is_visible):
    need("bwrap")
    spool.mkdir()
    workspace = SandboxWorkspace(project, readable=[spool] if is_visible else [])
    host = Host(None, partial(coding, shell=Shell(folder=spool)), workspace=workspace)
    started, spilled = await host.calls(start("true"), Call("bash", {"command": "seq 20000"}))
    assert (str(spool) in started, str(spool) in spilled) == (is_visible, is_visible)
    assert ("job_status" in started, "job 2, for job_tail" in spilled) == (True, True)
