"""What `CommandWorkspace` does beyond the kit. The far side is always this machine."""

import asyncio
import os
import shlex
import signal
import sys
from functools import partial

import pytest
from support import is_gone, need, results, tool_entries, until, write
from support.far_sides import free_port, only_busybox, only_posix

from qi_core import Runtime, tool
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions import (
    coding,
    command_hooks,
    context_files,
    masking,
    permissions,
    rewind,
    session_commands,
)
from qi_core.stores import MemoryStore
from qi_core.testing import Call, ScriptedModel
from qi_core.workspaces import CommandWorkspace, LocalWorkspace, locked_file

KEY = "sk-0123456789abcdefghijklmn"


@pytest.fixture(params=["ssh", "env"])
def prefix(request):
    return request.getfixturevalue("ssh") if request.param == "ssh" else ["env"]


def wrapped(script):
    """Return a prefix that is a shell script, in which "$@" is the far command."""
    return ["sh", "-c", script, "prefix"]


async def sh(workspace, script, **options):
    printed = []
    code = await workspace.run(["sh", "-c", script], output=printed.append, **options)
    return code, b"".join(printed).decode()


def operations(workspace):
    return [
        partial(workspace.resolve, "a"),
        partial(workspace.read, "a", limit=100),
        partial(workspace.write, "a", b"text"),
        partial(workspace.list, "."),
        partial(workspace.remove, "a"),
        partial(sh, workspace, "true"),
    ]


async def failure(operation):
    with pytest.raises(WorkspaceError) as caught:
        await operation
    return str(caught.value)


async def test_whole_turn_through_ssh(ssh, project):
    write(project / "AGENTS.md", "Answer in French.")
    write(project / "it's here/add.sh", "echo $(($1 - $2))\n")
    model = ScriptedModel(
        Call("grep", {"pattern": "echo", "files_only": True}),
        Call("read", {"path": "it's here/add.sh"}),
        Call("edit", {"path": "it's here/add.sh", "old_text": " - ", "new_text": " + "}),
        Call("write", {"path": "docs/notes.md", "content": "Corrigé.\n"}),
        Call("bash", {"command": "sh add.sh 2 3; echo $FAR_SIDE", "cwd": "it's here"}),
        Call("read", {"path": "missing"}),
        "Voilà.",
    )
    extensions = [coding(), context_files(), rewind()]
    workspace = CommandWorkspace(ssh, root=project)
    async with Runtime(model=model, extensions=extensions, workspace=workspace) as runtime:
        result = await runtime.run("Fix the sum")
    found, read, _, _, ran, missing = results(result.session)
    assert (found, ran.split()) == ("it's here/add.sh", ["5", "yes"])
    assert "echo $(($1 - $2))" in read
    assert "missing: No such file or directory" in missing
    assert (project / "docs/notes.md").read_text() == "Corrigé.\n"
    assert "Answer in French." in model.requests[0].messages[0]["content"]


async def test_what_a_command_changed_is_seen_through_ssh(ssh, project):
    workspace = CommandWorkspace(ssh, root=project)
    commit = "git -c user.name=A -c user.email=a@example.com commit -qm first"
    assert await sh(workspace, f"git init -q; echo old > a; git add a; {commit}") == (0, "")
    model = ScriptedModel(Call("bash", {"command": "echo new > a"}), "done")
    async with Runtime(
        model=model, extensions=[coding(), rewind()], workspace=workspace
    ) as runtime:
        session = (await runtime.run("Go")).session
        assert "-old\n+new" in (await runtime.command("/diff", session=session)).text


async def test_shell_tool_works_with_only_busybox(project, tmp_path):
    workspace = CommandWorkspace(only_busybox(tmp_path / "bin"), root=project)
    call = Call("bash", {"command": "echo $((2 + 3))"})
    [entry] = await tool_entries(call, extensions=[coding()], workspace=workspace)
    assert "5" in entry["seen"].split()


async def test_hooks_and_exports_work_when_the_root_is_not_on_this_machine(project, monkeypatch):
    monkeypatch.chdir(project)
    workspace = CommandWorkspace(["env"], root=project / "elsewhere")
    hooks = command_hooks({"session_start": [{"command": "touch ran"}]})
    options = {"extensions": [hooks, session_commands()], "workspace": workspace}
    async with Runtime(model=ScriptedModel("ok"), **options) as runtime:
        session = (await runtime.run("Go")).session
        await runtime.command("/sessions export --out copy.md", session=session)
    assert (os.listdir(os.environ["HOME"]), os.listdir(project)) == (["ran"], ["copy.md"])


async def test_errors_are_worded_as_in_a_local_workspace(project):
    write(project / "full/file", "12345")
    os.mkfifo(project / "pipe")
    (project / "loop").symlink_to("loop")
    paths = ["no", "no/no", "full", "full/", "full/file", "full/file/no", "pipe", "..", "~/a", "."]

    async def outcomes(workspace):
        calls = [partial(workspace.read, path, limit=4) for path in (*paths, "loop", "a\0")]
        calls += [partial(workspace.list, path) for path in ("no", "full/file", "..")]
        calls += [partial(workspace.remove, path) for path in ("no", "full", ".", "..")]
        calls += [partial(workspace.write, path, b"") for path in ("full", "a/", "pipe", "~/a")]
        return [await failure(call()) for call in calls]

    expected = await outcomes(LocalWorkspace(project))
    assert await outcomes(CommandWorkspace(["env"], root=project)) == expected


async def test_each_operation_runs_the_prefix_once_with_only_sh_added(project, tmp_path):
    log = tmp_path / "log"
    workspace = CommandWorkspace(wrapped(f'echo "$@" >> {log}; exec "$@"'), root=project)
    (project / "a").touch()
    for operation in operations(workspace):
        await operation()
    assert log.read_text() == "sh\n" * 6


async def test_root_may_be_a_link_with_an_awkward_name(prefix, project, tmp_path):
    (root := tmp_path / "it's $HOME *\n").symlink_to(project)
    workspace = CommandWorkspace(prefix, root=f"{root}/")
    await workspace.write(f"{root}/a", b"text")
    assert [await workspace.resolve(f"{folder}/a") for folder in (root, project)] == ["a", "a"]
    assert (workspace.root, await sh(workspace, "cat a")) == (str(root), (0, "text"))


async def test_root_may_be_the_whole_file_system(project):
    workspace = CommandWorkspace(["env"], root="/")
    await workspace.write(f"{project}/a", b"text")
    assert await workspace.resolve(f"{project}/a") == f"{project}/a"[1:]
    assert await workspace.resolve("..") == "."
    assert project.parts[1] in [item.name for item in await workspace.list(".")]


async def test_refused_connection_is_no_exit_code_and_no_missing_file(ssh, project):
    refused = [*ssh[:-1], "-S", "none", "-p", str(free_port()), ssh[-1]]
    workspace = CommandWorkspace(refused, root=project)
    for operation in operations(workspace):
        message = await failure(operation())
        assert "cannot be reached" in message
        assert "exit code 255" in message
        assert "Connection refused" in message
    with pytest.raises(WorkspaceError, match="cannot be reached"):
        async with locked_file(workspace, "a", limit=1):
            pass


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        (wrapped("echo No such container: box >&2; exit 1"), "No such container: box"),
        (wrapped("echo exec failed: no sh; exit 127"), "exec failed: no sh"),
        (wrapped('exec "$@" </dev/null'), "pass standard input on"),
        (wrapped("head -n 12"), "pass standard input on"),
        (["qi-no-such-program"], "qi-no-such-program cannot be started"),
    ],
)
async def test_prefix_that_leads_nowhere(prefix, expected, project):
    workspace = CommandWorkspace(prefix, root=project, env={"TOKEN": KEY})
    for operation in operations(workspace):
        message = await failure(operation())
        assert expected in message
        assert KEY not in message


async def test_terminal_is_refused(ssh, project):
    workspace = CommandWorkspace([*ssh[:-1], "-tt", ssh[-1]], root=project)
    assert "Take out any -t" in await failure(workspace.write("a", b"text"))
    assert os.listdir(project) == []


async def test_missing_root_is_named(project):
    workspace = CommandWorkspace(["env"], root=project / "gone")
    for operation in operations(workspace):
        assert "gone is not a folder where env leads" in await failure(operation())


async def test_time_limit_is_for_reaching_the_far_side_and_not_for_the_program(project):
    silent = CommandWorkspace(wrapped("cat >/dev/null"), root=project, timeout=0.05)
    assert "no answer in 0.05 s" in await failure(sh(silent, "true"))
    assert await sh(CommandWorkspace(["env"], root=project, timeout=1), "sleep 1.1") == (0, "")


async def test_connection_lost_during_a_command(prefix, project):
    workspace = CommandWorkspace(prefix, root=project)
    assert "outcome is unknown" in await failure(sh(workspace, "kill -s KILL 0"))


@pytest.mark.parametrize("share", [0.001, 0.5, 0.99, 0.9999])
async def test_connection_cut_during_a_write_leaves_the_old_content(project, tmp_path, share):
    data, sent = b"new\n" * 100_000, tmp_path / "sent"
    await CommandWorkspace(wrapped(f'tee {sent} | "$@"'), root=project).write("a", data)
    write(project / "a", "old")
    cut = wrapped(f'head -c {int(sent.stat().st_size * share)} | "$@"')
    await failure(CommandWorkspace(cut, root=project).write("a", data))
    assert (os.listdir(project), (project / "a").read_text()) == (["a"], "old")


@pytest.mark.parametrize("names", [["a"], ["a", "hard link"]])
async def test_write_that_finds_no_room_leaves_the_old_content(project, names):
    write(project / "a", "old")
    for name in names[1:]:
        os.link(project / "a", project / name)
    workspace = CommandWorkspace(wrapped('trap "" XFSZ; ulimit -f 8; exec "$@"'), root=project)
    assert await failure(workspace.write("a", b"new" * 100_000)) == "a: File too large."
    assert (sorted(os.listdir(project)), (project / "a").read_text()) == (names, "old")


async def test_marks_that_arrive_byte_by_byte(project):
    workspace = CommandWorkspace(wrapped('"$@" | dd bs=1 2>/dev/null; echo bye'), root=project)
    await workspace.write("a", data := b"\1\2" * 500 + b"\1")
    assert await workspace.read("a", limit=2000) == data


@pytest.mark.parametrize("local", [[], ["env"], wrapped('"$@"')])
async def test_host_variables_reach_the_prefix_and_not_the_program(
    local, ssh, project, monkeypatch
):
    for name in ("OPENAI_API_KEY", "token", "odd.name"):
        monkeypatch.setenv(name, KEY)
    prefix = [*wrapped('[ "$OPENAI_API_KEY" ] && exec "$@"'), *(local or ssh)]
    _, printed = await sh(CommandWorkspace(prefix, root=project, env={"GIVEN": "1"}), "env")
    assert KEY not in printed
    assert "GIVEN=1" in printed.split()


async def test_far_side_keeps_its_own_variables(project):
    prefix = ["env", "token=1", "root=2", "name=3", "folder=4"]
    workspace = CommandWorkspace(prefix, root=project)
    assert await sh(workspace, "echo $token$root$name$folder") == (0, "1234\n")


async def test_keys_show_in_no_list_of_processes_and_no_repr(prefix, project):
    workspace = CommandWorkspace(prefix, root=project, env={"TOKEN": (key := os.urandom(9).hex())})
    _, printed = await sh(workspace, f'{need("ps")} -A -ww -o args=; echo "$TOKEN"')
    assert printed.count(key) == 1
    assert KEY not in repr(CommandWorkspace(["kubectl", f"--token={KEY}"], root="/a"))


async def test_program_is_as_free_as_a_local_one(prefix, project, request):
    # A suite that is run in the background ignores SIGINT, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    workspace = CommandWorkspace(prefix, root=project)
    assert await sh(workspace, "trap 'echo heard' INT; kill -s INT $$") == (0, "heard\n")
    assert await sh(workspace, "trap 'exit 3' TERM; kill 0") == (3, "")
    assert await sh(workspace, f": {'x' * 200_000}; echo long") == (0, "long\n")


def without_proc():
    """Return a prefix under which the script finds no /proc, as on macOS."""
    return wrapped(f'sed -u s,/proc/,/nowhere/,g | {need("setsid")} "$@"')


STRAYS = [
    "sh -c 'echo $$ >> pids; trap \"\" TERM; exec sleep 600' &",
    "(env -i /bin/sh -c 'echo $$ >> pids; exec /bin/sleep 600' &)",
    "{timeout} 600 sh -c 'echo $$ >> pids; exec sleep 600' &",
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ssh", "busybox", "dash", "no /proc"])
async def test_cancelled_program_can_clean_up_and_nothing_outlives_it(
    kind, project, tmp_path, request
):
    prefix = {
        "ssh": lambda: request.getfixturevalue("ssh"),
        "busybox": lambda: only_busybox(tmp_path / "bin"),
        "dash": lambda: only_posix(tmp_path / "bin", "dash"),
        "no /proc": without_proc,
    }[kind]()
    pids = write(project / "pids", "")
    strays = "\n".join(STRAYS).format(timeout=need("timeout"))
    script = f"trap 'echo > cleaned; sleep 600' TERM\n{strays}\nwait"
    task = asyncio.create_task(sh(CommandWorkspace(prefix, root=project), script))
    await until(lambda: len(pids.read_text().split()) == len(STRAYS))
    task.cancel()
    await asyncio.wait([task])
    assert (project / "cleaned").exists()
    assert all(map(is_gone, pids.read_text().split()))


async def test_daemon_ends_with_its_command_and_other_processes_do_not(ssh, project):
    workspace = CommandWorkspace(ssh, root=project)
    other = asyncio.create_task(sh(workspace, "mkfifo pipe; cat pipe"))
    await until((project / "pipe").exists)
    daemon = f"({need('setsid')} sh -c 'echo $$ > pid; exec sleep 600' &)"
    await sh(workspace, f"{daemon}; until [ -s pid ]; do :; done")
    assert is_gone((project / "pid").read_text())
    await sh(workspace, "echo alive > pipe")
    assert await other == (0, "alive\n")


@pytest.mark.slow
async def test_far_processes_end_when_the_host_is_killed(prefix, project):
    pids = write(project / "pids", "")
    script = "\n".join([*STRAYS, "wait"]).format(timeout=need("timeout"))
    code = f"""
import asyncio
from qi_core.workspaces import CommandWorkspace
workspace = CommandWorkspace({prefix!r}, root={str(project)!r})
asyncio.run(workspace.run(["sh", "-c", {script!r}], output=print))"""
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    try:
        await until(lambda: len(pids.read_text().split()) == len(STRAYS))
    finally:
        host.kill()
        await host.wait()
    await until(lambda: all(map(is_gone, pids.read_text().split())))


async def test_paused_turn_does_not_resume_on_this_machine(project):
    deploy = tool(lambda: "done", name="deploy", approval=True)
    options = {"tools": [deploy], "store": MemoryStore()}
    workspace = CommandWorkspace(["env"], root=project)
    async with Runtime(model=ScriptedModel(Call("deploy")), workspace=workspace, **options) as far:
        session = (await far.run("Go")).session
    await session.decide(session.pending[0].id, allow=True)
    async with Runtime(model=ScriptedModel("ok"), cwd=project, **options) as local:
        with pytest.raises(ConfigError, match="remote"):
            await local.resume(session)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prefix": "ssh box"}, "list of words"),
        ({"prefix": []}, "list of words"),
        ({"prefix": ["ssh", "-p", 22]}, "list of words"),
        ({"root": "~/project"}, "absolute path"),
        ({"env": {"a b": "1"}}, "cannot set the variable 'a b'"),
        ({"env": {"PORT": 80}}, "string with no NUL for PORT"),
        ({"timeout": 0}, "positive"),
    ],
)
def test_bad_arguments(options, expected):
    with pytest.raises(ConfigError, match=expected):
        CommandWorkspace(**{"prefix": ["env"], "root": "/work", **options})


@pytest.mark.parametrize(
    "options", [{"env": {"a;touch ran": ""}}, {"env": {"A": "\0"}}, {"cwd": "no"}]
)
async def test_bad_run_runs_nothing(project, options):
    workspace = CommandWorkspace(["env"], root=project)
    assert "Cannot run" in await failure(
        sh(workspace, f"touch {shlex.quote(str(project))}/ran", **options)
    )
    assert os.listdir(project) == []


async def test_keys_in_the_far_sides_env_files_are_masked(project):
    write(project / "app/.env", "\ufeffDB_PASSWORD=far-side-secret-1\r\n")
    write(project / ".env.example", "API_KEY=only-a-placeholder-9\n")
    write(project / "seed", "second-far-secret-2")
    entries = await tool_entries(
        Call("grep", {"pattern": "PASSWORD|API_KEY"}),
        Call("bash", {"command": 'echo "NEW_TOKEN=$(cat seed)" | tee new.env'}),
        workspace=CommandWorkspace(["env"], root=str(project)),
        extensions=[coding(), masking()],
    )
    assert "secret" not in str(entries)
    assert "DB_PASSWORD=[redacted]" in entries[0]["seen"]
    assert "only-a-placeholder-9" in entries[0]["seen"]
    assert entries[1]["seen"].startswith("NEW_TOKEN=[redacted]")


async def test_a_tilde_in_a_rule_is_the_far_sides_home(project):
    write(project / "private/notes", "mine")
    prefix = wrapped(f'HOME={shlex.quote(str(project))} exec "$@"')
    workspace = CommandWorkspace(prefix, root=str(project), env={"HOME": str(project)})
    plugins = [coding(), permissions(deny=["read(~/private/**)"])]
    call = Call("read", {"path": "private/notes"})
    [entry] = await tool_entries(call, workspace=workspace, extensions=plugins)
    assert entry["error"] == "denied"
