"""The checks of `Workspace.run`."""

import asyncio
import random

from qi_core.errors import WorkspaceError
from qi_core.testing._store_kit.rig import require, require_error
from qi_core.testing._workspace_kit.rig import AWKWARD_TEXTS, Rig

_START_WORKER = """
(trap '' TERM; n=0; while [ $n -lt 60 ]; do echo $n >> beats; n=$((n + 1)); sleep 1; done) \
  >/dev/null 2>&1 &
until [ -s beats ]; do :; done
echo started
"""
"""Starts a process that ignores SIGTERM, and that adds to a file each second for a minute.

A file is the one sign of life that shows in every workspace. A process id may mean another process
to the next command.
"""


class _Interruption(Exception):
    """What the checks raise from an `output` callback."""


async def _require_worker_ended(rig: Rig, rule: str) -> None:
    before = await rig.read("beats")
    await asyncio.sleep(1.5)
    require(rule, await rig.read("beats"), before)


async def check_exit_codes(rig: Rig) -> None:
    for code in (0, 1, 127, 255):
        require(
            "The exit code is returned", await rig.run(["sh", "-c", f"exit {code}"]), (code, b"")
        )
    code, _ = await rig.run(["qi-no-such-program"])
    require("A program that is not installed gives 127", code, 127)
    for name, number in (("KILL", 9), ("TERM", 15)):
        result = await rig.run(["sh", "-c", f"kill -s {name} $$"])
        require("A signal gives 128 plus its number, and no output", result, (128 + number, b""))


async def check_arguments_stay_text(rig: Rig) -> None:
    arguments = [*AWKWARD_TEXTS, "", "~"]
    _, printed = await rig.run(["printf", r"%s\000", *arguments])
    require("Arguments arrive as they are", printed.decode().split("\0")[:-1], arguments)
    require("No argument is interpreted", await rig.names(), [])


async def check_input(rig: Rig) -> None:
    data = random.Random(0).randbytes(300_000)
    for input in (data, b"exit 3\nno last newline", b""):
        result = await rig.soon("The input ends", rig.run(["cat"], input=input))
        require("Any bytes pass through a program", result, (0, input))
    result = await rig.soon("A program need not read its input", rig.run(["true"], input=data))
    require("Unread input is dropped", result, (0, b""))
    printed = await rig.sh("[ ! -p /dev/stdin ] && [ ! -S /dev/stdin ] || echo a pipe")
    require("With no input, standard input is /dev/null", printed, b"")


async def check_output_and_errors(rig: Rig) -> None:
    script = "printf 1; printf 2 >&2; printf 3"
    require("Errors go to the output by default", sorted(await rig.sh(script)), sorted(b"123"))
    errors: list[bytes] = []
    printed = await rig.sh(script, errors=errors.append)
    require("With errors=, the two streams are apart", (printed, b"".join(errors)), (b"13", b"2"))


async def check_output_arrives_while_the_program_runs(rig: Rig) -> None:
    has_printed = asyncio.Event()
    script = "printf ready; until [ -e go ]; do sleep 1; done"
    run = rig.workspace.run(["sh", "-c", script], output=lambda _: has_printed.set())
    task = asyncio.create_task(run)
    try:
        await rig.soon("Output is passed on as it arrives", has_printed.wait())
        await rig.soon("A workspace can be used during a run", rig.sh("touch go"))
        require("The end of one run leaves another alone", await rig.soon("It ends", task), 0)
    finally:
        task.cancel()
        await asyncio.wait([task])


async def check_no_terminal(rig: Rig) -> None:
    script = "for n in 0 1 2; do if [ -t $n ]; then echo $n; fi; done"
    require("No stream is a terminal", await rig.sh(script), b"")


async def check_cwd(rig: Rig) -> None:
    name = "-it's $HOME"
    await rig.workspace.write(f"{name}/file", b"text")
    for cwd in (name, f"{rig.workspace.root}/{name}"):
        require("cwd may be relative or absolute", await rig.sh("cat file", cwd=cwd), b"text")
    require("cwd may be outside the root", await rig.sh("pwd", cwd="/"), b"/\n")
    require("cwd lasts for one run", await rig.sh("ls"), f"{name}\n".encode())
    try:
        code, _ = await rig.run(["touch", f"{rig.workspace.root}/ran"], cwd="missing")
    except WorkspaceError:
        code = 1
    require("Nothing runs if cwd is missing", (code != 0, await rig.names()), (True, [name]))


async def check_env(rig: Rig) -> None:
    value = "".join(AWKWARD_TEXTS)
    script = 'printf %s "${QI_CHECK-unset}|${QI_EMPTY-unset}|${HOME-unset}|${PATH:+path}"'
    printed = await rig.sh(script, env={"QI_CHECK": value, "QI_EMPTY": "", "HOME": None})
    require("env adds and removes variables", printed.decode(), f"{value}||unset|path")
    require("env lasts for one run", await rig.sh('printf %s "${QI_CHECK-unset}"'), b"unset")


async def check_processes_end_when_the_program_exits(rig: Rig) -> None:
    rule = "A run does not wait for a process that holds its output"
    await rig.soon(rule, rig.sh(f"sleep 60 & {_START_WORKER}"))
    await _require_worker_ended(rig, "What a program leaves running ends with it")


async def check_processes_end_on_cancellation(rig: Rig) -> None:
    has_started = asyncio.Event()
    command = ["sh", "-c", f"trap '' TERM; {_START_WORKER} wait"]
    task = asyncio.create_task(rig.workspace.run(command, output=lambda _: has_started.set()))
    try:
        await rig.soon("Output is passed on as it arrives", has_started.wait())
    finally:
        task.cancel()
        await rig.soon("A cancelled run ends", asyncio.wait([task]))
    require("A cancellation is passed on", task.cancelled())
    await _require_worker_ended(rig, "A cancelled run ends all that it started")


async def check_processes_end_when_output_raises(rig: Rig) -> None:
    def output(data: bytes) -> None:
        raise _Interruption

    rule = "An exception from `output` ends the run, and is passed on as it is"
    run = rig.workspace.run(["sh", "-c", f"{_START_WORKER} wait"], output=output)
    await rig.soon(rule, require_error(rule, _Interruption, run))
    await _require_worker_ended(rig, "A run whose `output` raises ends all that it started")
