"""What a command can and cannot reach in bubblewrap. Every target is one that the test made."""

import asyncio
import gc
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import need, tool_entries, until, wait_until
from support.provider import calls, says

from qi_core.errors import ConfigError
from qi_core.extensions import coding
from qi_core.testing import Call
from qi_core.workspaces import SandboxWorkspace

KEY = "sk-0123456789abcdefghijklmn"


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """A home folder with a secret in it, and a key in the environment."""
    need("bwrap")
    (folder := tmp_path / "user").mkdir()
    (folder / "secret").write_text("private")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return folder


async def sh(workspace, command):
    printed = []
    code = await workspace.run(["bash", "-c", command], output=printed.append)
    return code, b"".join(printed).decode()


def processes(mark):
    listed = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    return [line for line in listed.splitlines() if line == f"sleep {mark}"]


async def test_only_the_workspace_and_its_own_tmp_are_writable(project, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "version").write_text("1")
    workspace, name = SandboxWorkspace(project, readable=[tools]), f"qi-test-{os.getpid()}"
    assert await sh(workspace, f"touch here /tmp/{name}; cat {tools}/version") == (0, "1")
    for place in ("..", tools, "/", "/usr", "/etc"):
        assert "Read-only file system" in (await sh(workspace, f"touch {place}/{name}"))[1]
    assert (await sh(workspace, f"ls /tmp/{name}"))[0] == 0
    assert (await sh(SandboxWorkspace(project), f"ls /tmp/{name}"))[0] != 0
    assert ((project / "here").exists(), Path("/tmp", name).exists()) == (True, False)


async def test_the_home_folder_and_the_keys_are_out_of_sight(user):
    (inside := user / "project").mkdir()
    (inside / "link").symlink_to(user / "secret")
    workspace = SandboxWorkspace(inside, env={"GIVEN": "yes"})
    assert await sh(workspace, "ls -A ..") == (0, "project\n")
    assert (await sh(workspace, "cat link"))[0] != 0
    _, variables = await sh(workspace, "env; cat /proc/[0-9]*/environ")
    assert ("GIVEN=yes" in variables, KEY in variables) == (True, False)
    assert (await sh(workspace, f"kill -0 {os.getpid()}"))[0] != 0


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_off_unless_allowed(project, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        code, _ = await sh(SandboxWorkspace(project, network=network), command)
    assert (code == 0) == network


async def test_read_only_applies_to_commands_and_file_tools(project):
    (project / "a").write_text("old")
    entries = await tool_entries(
        Call("write", {"path": "b", "content": "new"}),
        Call("edit", {"path": "a", "old_text": "old", "new_text": "new"}),
        Call("bash", {"command": "echo new > a"}),
        Call("bash", {"command": "cp a /tmp/a; cat /tmp/a"}),
        Call("grep", {"pattern": "old"}),
        workspace=SandboxWorkspace(project, read_only=True),
        extensions=[coding()],
    )
    assert ["read-only" in entry["seen"].lower() for entry in entries[:3]] == [True] * 3
    assert [entry["seen"] for entry in entries[3:]] == ["old", "a\n1:old"]
    assert [(file.name, file.read_text()) for file in project.iterdir()] == [("a", "old")]


async def test_exit_codes_are_the_commands_own(project):
    workspace = SandboxWorkspace(project)
    assert (await sh(workspace, "exit 7"))[0] == 7
    assert await workspace.run(["no-such-program"], output=lambda data: None) == 127


async def test_even_a_daemon_ends_with_its_command(project):
    mark = f"600.{os.getpid()}"
    task = asyncio.create_task(sh(SandboxWorkspace(project), f"setsid sleep {mark} & wait"))
    await until(lambda: processes(mark))
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: not processes(mark))


def test_a_command_ends_with_a_host_that_is_killed(project, endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    endpoint.will(calls("bash", command=f"sleep {(mark := f'601.{os.getpid()}')}"))
    command = [sys.executable, "-m", "qi_cli", "-p", "--sandbox", "read-only", "go"]
    with subprocess.Popen(command, cwd=project, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: processes(mark))
        finally:
            process.kill()
    wait_until(lambda: not processes(mark))


def test_the_private_tmp_is_removed_with_the_workspace(project, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    workspace = SandboxWorkspace(project)
    assert len([*tmp_path.glob("qi-sandbox-*")]) == 1
    del workspace
    gc.collect()
    assert [*tmp_path.glob("qi-sandbox-*")] == []


def test_a_folder_that_holds_what_must_be_hidden_is_refused(project, user):
    for options in ({"root": user}, {"readable": [user.parent]}, {"hidden": [project / "keys"]}):
        with pytest.raises(ConfigError, match="must hide"):
            SandboxWorkspace(**{"root": project, **options})


@pytest.mark.parametrize(
    ("place", "named"),
    [(None, "apt install bubblewrap"), ("project", "no bwrap"), ("bin", "no namespaces")],
)
def test_a_required_sandbox_that_is_unavailable_stops_the_command(
    qi, endpoint, tmp_path, monkeypatch, place, named
):
    (folder := tmp_path / (place or "empty")).mkdir(exist_ok=True)
    if place:
        (folder / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
        (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    done = qi("-p", "--sandbox", "workspace-write", "go")
    assert (done.returncode, endpoint.requests) == (2, [])
    assert named in done.stderr.decode()


@pytest.mark.parametrize(
    ("flags", "printed"),
    [
        ([], "shared"),
        (["--sandbox", "workspace-write"], "wrote shared"),
        (["--sandbox", "danger-full-access"], "wrote private shared"),
    ],
)
def test_the_flag_wins_over_the_setting(qi, endpoint, configure, user, flags, printed):
    (user / "tools").write_text(" shared")
    configure(settings={"sandbox": {"mode": "read-only", "readable": ["~/tools"]}})
    command = f"exec 2>&-; touch a && printf 'wrote '; cat {user}/secret {user}/tools; true"
    endpoint.will(calls("bash", command=command), says("ok"))
    assert qi("-p", *flags, "go").returncode == 0
    assert endpoint.last.body["messages"][-1]["content"].split() == printed.split()


def test_a_turn_does_not_resume_in_a_weaker_sandbox(qi, endpoint, configure, project):
    configure(settings={"permissions": {"ask": ["bash"]}})
    endpoint.will(calls("bash", command="touch a"), says("ok"))
    assert qi("-p", "--sandbox", "read-only", "go").returncode == 3
    for arguments in (["/approve"], ["--sandbox", "workspace-write", "/continue"]):
        done = qi("-c", "-p", *arguments)
        assert (done.returncode, b"restricted workspace (sandbox, read-only" in done.stderr) == (
            2,
            True,
        )
    assert qi("-c", "-p", "--sandbox", "read-only", "/continue").stdout == b"ok\n"
    assert "Read-only" in endpoint.last.body["messages"][-1]["content"]
    assert [*project.iterdir()] == []


@pytest.mark.parametrize("store", ["sessions", "sqlite:///sessions.db"])
def test_sessions_may_not_be_where_a_command_can_write(qi, endpoint, store):
    done = qi("-p", "--sandbox", "workspace-write", "--store", store, "go")
    assert (done.returncode, b"must hide" in done.stderr) == (2, True)


def test_a_link_named_as_instructions_shows_nothing_outside(qi, endpoint, user):
    (user / ".git").mkdir()
    (inside := user / "project").mkdir()
    (inside / "AGENTS.md").symlink_to("../secret")
    endpoint.will(calls("bash", command="cat ../secret"), says("ok"))
    assert qi("-p", "--sandbox", "workspace-write", "go", cwd=inside).returncode == 0
    assert "private" not in str(endpoint.last.body["messages"])
    (inside / ".qi").mkdir()
    (inside / ".qi" / "SYSTEM.md").symlink_to(user / "secret")
    assert qi("-p", "--sandbox", "workspace-write", "go", cwd=inside).returncode == 2
