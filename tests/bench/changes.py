"""What `rewind()` adds to a turn, in a clean git repository of 20,000 files."""

import asyncio
import statistics
import subprocess
import time
from pathlib import Path

from report import heading, judge, milliseconds

from qi_core import Runtime
from qi_core.extensions import coding, rewind, unrecorded_changes
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel

FOLDERS, FILES_IN_EACH = 400, 50
READS = [Call("read", {"path": f"src{number}/module0.py"}) for number in range(20)]
COMMAND = [Call("bash", {"command": "true"})]
MAX_ADDED_SECONDS = 0.2


def make_repository(root):
    for folder in range(FOLDERS):
        (root / f"src{folder}").mkdir(parents=True)
        for file in range(FILES_IN_EACH):
            (root / f"src{folder}/module{file}.py").write_text(f"x = {folder}, {file}\n" * 30)
    time.sleep(1)  # Git reads a file again if it is as new as the index.
    who = ["-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run(["git", *who, *arguments], cwd=root, check=True)


async def seconds_of_a_turn(root, calls, plugins, clock):
    options = {"cwd": root, "store": JsonlStore("sessions"), "extensions": [coding(), *plugins]}
    async with Runtime(model=ScriptedModel(*calls, "done"), **options) as runtime:
        session = await runtime.sessions.new()
        began = clock()
        result = await runtime.run("go", session=session)
        seconds = clock() - began
        assert result.text == "done"
        assert not plugins or await unrecorded_changes(session, runtime.workspace) == []
    return seconds


async def pairs(root, calls, make_plugin, clock, rounds):
    """Return the seconds with and without the plugin in each round. The sides take turns first."""
    times = []
    for round in range(rounds + 1):
        order = 1 if round % 2 else -1
        sides = [[make_plugin()], []][::order]
        times.append([await seconds_of_a_turn(root, calls, side, clock) for side in sides][::order])
    return times[1:]  # the first warms up


def added(label, times):
    """Print a row with the time that is added, and return whether it meets the target."""
    extras = sorted(recorded - bare for recorded, bare in times)
    extra = statistics.median(extras)
    both = "".join(milliseconds(statistics.median(side)) for side in zip(*times, strict=True))
    spread = f"({extras[0] * 1000:.0f}-{extras[-1] * 1000:.0f})"
    verdict = "met" if extra <= MAX_ADDED_SECONDS else "MISSED"
    figures = f"{both}{extra * 1000:+9.0f} {spread:18}{MAX_ADDED_SECONDS * 1000:<+6.0f}"
    print(f"{label:34}{figures} {verdict}", flush=True)
    return extra <= MAX_ADDED_SECONDS


def run():
    make_repository(root := Path("repository").absolute())
    heading("recorded", "bare")
    reading = asyncio.run(pairs(root, READS, rewind, time.process_time, rounds=201))
    met = [judge("a turn of 20 reads", 1.05, reading)]
    heading("recorded", "bare", unit="Elapsed")
    plugin = rewind()
    for label, make_plugin in (("a first command", rewind), ("a later command", lambda: plugin)):
        times = asyncio.run(pairs(root, COMMAND, make_plugin, time.perf_counter, rounds=21))
        met.append(added(label, times))
    return met
