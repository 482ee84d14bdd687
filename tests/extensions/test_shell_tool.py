"""The bash tool ends, and leaves nothing behind."""

import os
import sys
import tracemalloc

import pytest
from support import is_gone, tool_entries, until, use, write

from qi_core import Limits, Runtime
from qi_core.events import ToolProgress
from qi_core.extensions import Shell, coding
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel

STUBBORN = """bash -c 'trap "" TERM; echo $$; sleep 600' & wait"""


async def test_output_and_exit_code(project):
    entry = await use(project, "bash", command=r"echo out; printf 'err\xff' >&2; exit 3")
    assert (entry["seen"], entry["exit_code"]) == ("exit=3\nout\nerr\ufffd", 3)
    assert entry["status"] == "error"
    entry = await use(project, "bash", command="true")
    assert (entry["seen"], entry["exit_code"], entry["status"]) == ("(no output)", 0, "ok")


async def test_session_variables_are_set_or_removed(project, folder):
    show = Call("bash", {"command": "env | grep ^QI_ | sort"})
    options = {"cwd": project, "extensions": [coding()], "env": {"QI_SESSION_FILE": "stale"}}
    [entry] = await tool_entries(show, store=JsonlStore(folder), thinking="low", **options)
    [file] = folder.glob("*.jsonl")
    assert entry["seen"].split() == [
        "QI_MODEL=scripted",
        "QI_PROVIDER=test",
        "QI_REASONING_LEVEL=low",
        f"QI_SESSION_FILE={file}",
        f"QI_SESSION_ID={file.stem[-12:]}",
    ]
    [entry] = await tool_entries(show, **options)
    assert [line.split("=")[0] for line in entry["seen"].split()] == [
        "QI_MODEL",
        "QI_PROVIDER",
        "QI_SESSION_ID",
    ]


async def test_background_child_does_not_hold_the_call(project):
    entry = await use(project, "bash", command="sleep 600 & echo $!")
    await until(lambda: is_gone(entry["seen"]))


@pytest.mark.slow
async def test_timeout_ends_a_child_that_ignores_term(project):
    entry = await use(project, "bash", command=STUBBORN, timeout=1.5)
    note, pid = entry["seen"].splitlines()
    assert (entry["error"], note) == ("timeout", "Timed out after 1.5 s.")
    await until(lambda: is_gone(pid))


async def test_abort_ends_the_whole_process_group(project):
    model = ScriptedModel(Call("bash", {"command": STUBBORN}))
    async with Runtime(model=model, cwd=project, extensions=[coding()]).stream("go") as run:
        async for event in run:
            if isinstance(event, ToolProgress):
                break
    await until(lambda: is_gone(event.text))


async def test_git_commit_with_no_message(project):
    git = "git -c user.name=T -c user.email=t@example.com -c core.editor='sleep 600'"
    command = f"git init -q . && touch f && git add f && cat && {git} commit"
    assert "empty commit message" in (await use(project, "bash", command=command))["seen"]


async def test_endless_output_is_stopped_in_bounded_memory(project):
    await use(project, "bash", command="true")  # so that no import is counted
    tracemalloc.start()
    try:
        entry = await use(project, "bash", Limits(output_bytes=100_000_000), command="yes")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert entry["seen"].startswith("Stopped at the limit of 100,000,000 bytes of output.\ny\n")
    assert peak < 10_000_000


@pytest.mark.parametrize("middle", ["seq 300000", "head -c 1000000 /dev/zero | tr '\\0' x"])
async def test_long_output_keeps_its_head_and_a_failure_on_the_last_line(project, middle):
    entry = await use(project, "bash", command=f"echo first; {middle}; echo FAILED; exit 1")
    assert entry["seen"].startswith("exit=1\nfirst\n")
    assert entry["seen"].endswith("FAILED\n")
    assert (entry["seen"].count("left out"), len(entry["seen"]) <= 50_000) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no /proc to search")
async def test_child_in_a_process_group_of_its_own_is_ended_too(project):
    command = "timeout 600 sh -c 'echo $$ > pid; sleep 600' & until [ -s pid ]; do :; done"
    await use(project, "bash", command=command)
    await until(lambda: is_gone((project / "pid").read_text()))


async def with_shell(project, shell, **arguments):
    options = {"cwd": project, "extensions": [coding(shell=shell)]}
    return (await tool_entries(Call("bash", arguments), **options))[0]["seen"]


async def test_cwd_stdin_and_env(project):
    (project / "a b").mkdir()
    given = {"cwd": "a b", "stdin": "é\n", "env": {"X": "$(false)"}}
    entry = await use(project, "bash", command='pwd; cat; echo "$X"', **given)
    assert entry["seen"] == f"{project}/a b\né\n$(false)\n"


async def test_cwd_stays_in_the_workspace_unless_the_host_says(project):
    for cwd in ("..", "absent", str(project.parent)):
        assert (await use(project, "bash", command="touch x", cwd=cwd))["status"] == "error"
    assert [*project.parent.rglob("x")] == []
    seen = await with_shell(project, Shell(any_cwd=True), command="pwd", cwd="..")
    assert seen == f"{project.parent}\n"


@pytest.mark.slow
async def test_command_that_continues_after_text_like_a_prompt_finishes(project):
    command = "printf 'Rotating the password: '; sleep 3.5; echo done"
    entry = await use(project, "bash", command=command)
    assert (entry["status"], entry["seen"]) == ("ok", "Rotating the password: done\n")


async def test_command_that_asks_a_question_does_not_wait(project):
    for source in ("", "< /dev/tty"):
        command = f"printf 'Overwrite? [y/N] '; read answer {source} || echo unanswered"
        assert (await use(project, "bash", command=command))["seen"].endswith("unanswered\n")


@pytest.mark.parametrize(
    ("command", "refused"),
    [
        ("rm -rf /", True),
        ("cd x && sudo rm -r -f /*", True),
        ('rm -fr "${HOME}"', True),
        ("mkfs.ext4 /dev/sdz1", True),
        ("dd if=/dev/zero of=/dev/sdz", True),
        (":(){ :|:& };:", True),
        ("rm -rf /tmp/build ~/cache ./", False),
        ("dd if=/dev/zero of=/dev/null count=1", False),
        ("mkfs.ext4 disk.img", False),
        ("grep -r mkfs docs", False),
        ("echo rm -rf /", False),
    ],
)
async def test_only_plainly_destructive_commands_are_refused(project, command, refused):
    # The shell is `echo`, so that a command which got through would only be printed.
    seen = await with_shell(project, Shell(program="echo"), command=command)
    assert seen.startswith("Refused" if refused else "-c ")


async def test_powershell_gets_its_own_flags(project):
    (fake := write(project / "pwsh", '#!/bin/sh\necho "$@"')).chmod(0o755)
    seen = await with_shell(project, Shell(program=os.fspath(fake)), command="Get-Date")
    assert seen == "-NoProfile -NonInteractive -Command Get-Date\n"


async def test_timeout_is_cut_to_max_timeout(project):
    seen = await with_shell(project, Shell(max_timeout=0.2), command="sleep 600", timeout=3600)
    assert seen == "Timed out after 0.2 s.\n"


async def test_missing_shell_names_the_setting_and_a_missing_command_does_not(project):
    options = {"cwd": project, "extensions": [coding()], "env": {"PATH": str(project)}}
    [entry] = await tool_entries(Call("bash", {"command": "true"}), **options)
    assert ("has no bash" in entry["seen"], "shellPath" in entry["seen"]) == (True, True)
    assert (await use(project, "bash", command="./absent"))["seen"].startswith("exit=127\n")


async def test_no_pager_waits(project):
    command = 'git init -q . && git config core.pager less && git var GIT_PAGER && echo "$PAGER"'
    options = {"cwd": project, "extensions": [coding()], "env": {"PAGER": "less"}}
    [entry] = await tool_entries(Call("bash", {"command": command}), **options)
    assert entry["seen"] == "cat\ncat\n"


async def test_endless_output_takes_bounded_room_on_disk(project, folder):
    options = {"extensions": [coding(shell=Shell(folder=folder))], "cwd": project}
    await tool_entries(
        Call("bash", {"command": "yes"}), limits=Limits(output_bytes=2_000_000), **options
    )
    assert 1_000_000 < sum(path.stat().st_size for path in folder.rglob("*")) < 2_500_000
