"""Many sessions, long ones and much output: memory, holds of the event loop, and growth.

The work is done by the scale_* scripts, each time in a new process. They need Linux.
"""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from report import script

sys.path.append(str(Path(__file__).parent.parent))
from support.postgres import Server

MB = 1_000_000
HOLD_MS = 50
GROWTH = 15
"""The most that ten times the work may cost: ten times, plus half for CPU caches and noise."""

MEMORY = [
    ("1,000 sessions at once, peak RSS", "peak_bytes", 250),
    ("stalled: an answer of 200,000 chunks", "answer", 5),
    ("stalled: the same in stream_sync", "answer_in_stream_sync", 5),
    ("stalled: the same from a subagent", "answer_of_a_subagent", 5),
    ("stalled: the same, result() awaited", "answer_with_result_awaited", 5),
    ("stalled: 250 MB from bash", "shell_output", 5),
    ("stalled: 1 GB of a tool's progress", "progress_of_a_tool", 5),
]
GROWING = [
    ("entries: open", "open_session", 5000),
    ("entries: a turn of one step", "step", 5000),
    ("entries: fork", "fork", 5000),
    ("entries: export as JSON Lines", "export", 5000),
    ("entries: export as Markdown", "export_markdown", 200),
    ("sessions: list", "list_sessions", 300),
    ("sessions: run at once", "at_once", 100),
    ("output: chunks of an answer", "answer", 20_000),
    ("output: chunks of arguments", "arguments", 20_000),
    ("output: bytes from bash", "shell", 25 * MB),
]


def measured(name, *arguments, **env):
    """Run a script in an empty folder, and return the JSON on each line that it prints."""
    command = script(name, *map(str, arguments))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        output = subprocess.check_output(command, cwd=folder, env={**os.environ, **env})
    return [*map(json.loads, output.splitlines())]


def heading(title, *columns):
    print(f"\n{title:42}" + "".join(f"{column:>13}" for column in [*columns, "target"]))


def row(label, cells, target, met):
    figures = "".join(f"{cell:>13}" for cell in [*cells, target])
    print(f"{label:42}{figures} {'met' if met else 'MISSED'}", flush=True)
    return met


def memory():
    heading("Memory", "MB")
    for label, case, target in MEMORY:
        [size] = measured("scale_memory.py", case)
        yield row(label, [f"{size / MB:.1f}"], target, size <= target * MB)
    [errors] = measured("scale_memory.py", "errors_with_few_files")
    told = sum("Too many open files" in error and "ulimit -n" in error for error in errors)
    label = "1,024 files: errors that name the remedy"
    yield row(label, [f"{told} of {len(errors)}"], "all", 0 < told == len(errors))


def hold_row(*holds):
    cells = [f"{whole * 1000:.0f} ({rest * 1000:.0f})" for _, whole, rest in holds]
    return row(holds[0][0], cells, HOLD_MS, all(hold[1] * 1000 <= HOLD_MS for hold in holds))


def stores():
    heading("Longest hold, ms (without collections)", "Memory", "Jsonl", "Sqlite", "Postgres")
    with Server(fsync=True) as server:
        urls = ["memory", "sessions", "sqlite:///sessions.db", server.dsn]
        columns = [measured("scale_holds.py", "store", url) for url in urls]
    return [*map(hold_row, *columns)]


def make_project(root):
    # Outside a repository, ripgrep would obey the .gitignore of nox's folder above it.
    for folder in (".git", "empty", "wide", *(f"tree/p{index}" for index in range(200))):
        (root / folder).mkdir(parents=True)
    for number in range(100_000):
        (root / f"wide/file{number}.txt").touch()
    for number in range(20_000):
        code = f"def export_{number}(rows):\n    return rows\n" * 5
        (root / f"tree/p{number // 100}/m{number}.py").write_text(code)
    (root / "huge.txt").write_bytes("a line of a hugé file\r\n".encode() * 2 * MB + b"needle\r\n")
    (root / "line.txt").write_bytes("é".encode() * 24 * MB + b"needle")


def call(name, wanted, **arguments):
    return json.dumps([name, arguments, wanted])


def tool_row(*arguments, **env):
    """Print a tool's row. Hypervisor pauses can go unreported, so a miss must occur three times."""
    tries = []
    while len(tries) < 3 and all(whole * 1000 > HOLD_MS for _, whole, _ in tries):
        tries += measured("scale_holds.py", "tool", *arguments, **env)
    return hold_row(min(tries))


def tools():
    assert shutil.which("rg"), "Install ripgrep: the searches are measured with it and without."
    make_project(root := Path("project").absolute())
    flood, page = "yes | head -c 250000000", f"{os.environ['SCALE_URL']}/page"
    searches = {
        "find in 100,000 files": [call("find", "99,000 more", pattern="*.txt", path="wide")],
        "grep in 20,000 files": [call("grep", "m19999.py:1", pattern="t_19999", path="tree")],
        "grep in 48 MB": [call("grep", ":2000001:", pattern="needle", path="huge.txt")],
        "code_search, 20,000 files": [call("code_search", "def ", query="rows", path="tree")],
    }
    others = {
        "read 48 MB": [call("read", "of 2000001", path="huge.txt")],
        "read 48 MB in one line": [call("read", "needle", path="line.txt")],
        "ls of 100,000 files": [call("ls", "file99999.txt", path="wide")],
        "write 10 MB": [call("write", "10,000,000", path="new.txt", content=10 * MB)],
        "edit 48 MB": [call("edit", "2000001", path="huge.txt", old_text="dle", new_text="dle!")],
        "bash that prints 250 MB": [call("bash", "job 1", command=flood)],
        "the same as a job, and the job tools": [
            call("bash", "Job 1", command=flood, background=True),
            call("job_status", "completed", id=1, wait=60),
            call("job_tail", "of 250000000", id=1),
            call("job_list", "Job 1 completed"),
            call("job_kill", "Job 1 completed", id=1),
        ],
        "web_fetch of 5 MB": [call("web_fetch", "**bold**", url=page)],
        "start_preview": [call("start_preview", "is served", path="wide")],
    }
    heading("Longest hold, ms (without collections)", "Tool")
    for label, calls in searches.items():
        yield tool_row(f"{label}, no ripgrep", root, *calls, PATH=str(root / "empty"))
    for label, calls in (searches | others).items():
        yield tool_row(label, root, *calls)


def growth():
    heading("Ten times the", "from", "CPU, ms", "times", "peak, MB", "times")
    for label, case, size in GROWING:
        (small, large), *rounds = measured("scale_growth.py", case, size)
        time, space = statistics.median(b / a for a, b in rounds), large / small
        seconds = statistics.median(b for _, b in rounds)
        cells = [f"{figure:.1f}" for figure in (seconds * 1000, time, large / MB, space)]
        yield row(label, [f"{size:,}", *cells], GROWTH, max(time, space) <= GROWTH)


def run():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with subprocess.Popen(script("scale_server.py"), stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ["SCALE_URL"] = server.stdout.readline().strip()
            return [*memory(), *stores(), *tools(), *growth()]
        finally:
            server.terminate()
