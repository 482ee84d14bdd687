"""The bash tool ends, and leaves nothing behind."""

import os
import random
import shutil
import sys
import tracemalloc

import pytest
from support import is_gone, tool_entries, until, use, write

from qi_core import Limits, Runtime
from qi_core.events import ToolProgress
from qi_core.extensions import Shell, coding, masking
from qi_core.masking import Masker
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel
from qi_core.workspaces import LocalWorkspace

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
    await until(lambda: is_gone(entry["seen"].split()[0]))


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


@pytest.mark.parametrize("program", ["bash", "sh"])
@pytest.mark.parametrize(
    "command",
    [
        "sleep 600 & sleep 0.1; echo started",
        "sleep 600 >/dev/null 2>&1 & echo started; exit 0",
        "set -eu\nnohup sleep 600 &\necho started",
        "(sleep 600 &); echo started",
    ],
)
async def test_result_says_that_what_was_left_running_has_ended(project, program, command):
    seen = await with_shell(project, Shell(program=program), command=command)
    assert seen.startswith("started\n")
    assert ("has been ended" in seen, "background" in seen) == (True, True)


@pytest.mark.parametrize("program", ["bash", "sh"])
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("true & true & wait; echo done", "done\n"),
        ("echo a 2>&1 && echo 'b & c'", "a\nb & c\n"),
        ("echo $((6 & 3)) $#", "2 0\n"),
        ("cat <<E\na & b\nE", "a & b\n"),
        ("sleep 600 & kill $!; echo done", "done\n"),
        ("set -e; true & wait; exit 3", "exit=3\n"),
        ("true & wait; false", "exit=1\n"),
    ],
)
async def test_no_note_if_nothing_was_left_running(project, program, command, expected):
    assert await with_shell(project, Shell(program=program), command=command) == expected


async def test_note_is_not_written_to_the_commands_own_log(project):
    await use(project, "bash", command="exec >log 2>&1; sleep 600 & echo started")
    assert (project / "log").read_text() == "started\n"


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (r"\033[1;31mred\033(B\033[m plain\n", "red plain\n"),
        (r"first\n10\r50\r100\nlast\n", "first\n100\nlast\n"),
        (r"a\r\nb\r\r\n", "a\nb\n"),
        (r"10\r100\r", "100"),
        (r"10\033[2K\033[1G100\n", "100\n"),
        (r"\033]0;title\007\033]8;;file:///a\033\\\\link\033]8;;\033\\\\\n", "link\n"),
        (r"a\033]never ends\nb\033", "anever ends\nb"),
        (r"id,name\r\tx\r\n1,bob\r;\n", "id,name␍\tx\n1,bob␍;\n"),
        (r"alpha\rbeta\r1,2\r3,4\r", "alpha␍beta␍1,2␍3,4"),
        (r"step 1\rstep 2\n|\r/\rWaiting...\rdone\n", "step 2\ndone\n"),
        (r"alice\r\t50%%\n3/4\r,1\n101\r 102\n", "alice␍\t50%\n3/4␍,1\n101␍ 102\n"),
        (r"0it [?it/s, loss=1]\r5it [4.9it/s, loss=0.5]\n", "5it [4.9it/s, loss=0.5]\n"),
        (r"1/2/26,4\r1/3/26,5\n", "1/2/26,4␍1/3/26,5\n"),
        (r"101\r 102\r 103\n", "101␍ 102␍ 103\n"),
        (r"a\033]last words", "alast words"),
    ],
)
async def test_output_is_plain_text(project, printed, expected):
    assert (await use(project, "bash", command=f'printf "{printed}"'))["seen"] == expected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("background", [False, True])
async def test_key_is_masked_wherever_colours_and_chunks_split_it(project, seed, background):
    key, rng = "hunter2-0123456789abcdef", random.Random(seed)
    coloured = "".join(letter + rng.choice(["", "\x1b[01;31m\x1b[K"]) for letter in key)
    printed = f"1%\r2%\r\nkey {coloured}\r\n".encode()

    class Trickling(LocalWorkspace):
        async def run(self, command, *, output, **options):
            position = 0
            while position < len(printed):
                size = rng.randint(1, 5)
                output(printed[position : position + size])
                position += size
            return 0

    calls = [Call("bash", {"command": "show", "background": background})]
    calls += [Call("job_status", {"id": 1, "wait": 60})] if background else []
    plugins = [coding(), masking(Masker([key]))]
    entries = await tool_entries(*calls, workspace=Trickling(project), extensions=plugins)
    assert "\n2%\nkey [redacted]\n" in "\n" + entries[-1]["seen"]


async def test_sh_stands_in_for_bash_unless_bash_was_named(project, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "sh").symlink_to(shutil.which("sh"))
    options = {"cwd": project, "env": {"PATH": str(programs)}}
    name = Call("bash", {"command": "echo $0"})
    job = [
        Call("bash", {**name.arguments, "background": True}),
        Call("job_status", {"id": 1, "wait": 60}),
    ]
    first, second = await tool_entries(name, name, extensions=[coding()], **options)
    assert (first["seen"], second["seen"]) == ("sh\n", "sh\n")
    assert "\nsh\n" in (await tool_entries(*job, extensions=[coding()], **options))[1]["seen"]
    [entry] = await tool_entries(name, extensions=[coding(shell=Shell(program="bash"))], **options)
    assert "has no bash" in entry["seen"]
