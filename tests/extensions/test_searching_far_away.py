"""The search tools cost a few round trips, however many files and folders there are."""

import os

import pytest
from support import need, tool_entries, write
from support.far_sides import only_busybox, only_posix

from qi_core import Limits
from qi_core.errors import WorkspaceError
from qi_core.extensions import code_search, coding
from qi_core.testing import Call
from qi_core.workspaces import CommandWorkspace, LocalWorkspace

SEARCHES = [
    Call("code_search", {"query": "needle haystack"}),
    Call("grep", {"pattern": "haystack"}),
    Call("find", {"pattern": "target.*"}),
]


class Wrapper:
    """A workspace with only the required members, which counts its calls."""

    def __init__(self, inner):
        self.inner, self.root, self.calls = inner, inner.root, 0

    def __getattr__(self, name):
        if name not in ("resolve", "read", "write", "remove", "list", "run"):
            raise AttributeError(name)

        def counted(*arguments, **options):
            self.calls += 1
            return getattr(self.inner, name)(*arguments, **options)

        return counted


async def search(workspace, call):
    extensions = [coding(), code_search()]
    [entry] = await tool_entries(call, workspace=workspace, extensions=extensions)
    return entry["seen"]


@pytest.fixture(params=["ripgrep", "dash", "busybox"])
def prefix(request, tmp_path):
    if request.param == "ripgrep":
        need("rg")
        return ["env"]
    folder = tmp_path / "bin"
    return only_posix(folder, "dash") if request.param == "dash" else only_busybox(folder)


@pytest.mark.parametrize("call", SEARCHES, ids=lambda call: call.name)
async def test_more_files_cost_no_more_round_trips(call, prefix, project, tmp_path):
    log = tmp_path / "log"
    counting = ["sh", "-c", f'echo >> {log}; exec "$@"', "sh", *prefix]
    write(project / "a/b/c/d/e/target.py", "needle = haystack\n")
    write(project / ".gitignore", "*.log\n")
    costs = []
    for count in (1, 100):
        for number in range(count):
            write(project / f"src/{number}/file.py", "needle\n")
            write(project / f"src/{number}/.gitignore", "target.*\n")
            write(project / f"src/{number}/target.py", "needle = haystack\n")
        log.write_text("")
        wrapper = Wrapper(CommandWorkspace(counting, root=project))
        found = await search(wrapper, call)
        assert found.startswith("a/b/c/d/e/target.py")
        assert found.count("target.py") == 1
        costs.append((wrapper.calls, len(log.read_text())))
    assert costs[0] == costs[1]
    assert costs[1][0] == costs[1][1] < 20


async def test_files_are_told_apart_whatever_they_hold_or_are_named(prefix, project):
    files = {
        "-n": "needle with no newline",
        "a <==\nb": "needle\n\n\n",
        "b": "\n==> ./c <==\nneedle\n",
        "c": "",
        "it's $(touch ran) *": "one\r\nneedle\r\n",
        "深/~": "needle",
    }
    for name, text in files.items():
        write(project / name, text)
    write(project / os.fsdecode(b"\xff"), "needle")
    write(project / "large", "needle " * 200_000)
    without_commands = LocalWorkspace(project, env={"PATH": "/nowhere"})
    call = Call("code_search", {"query": "needle"})
    found = await search(CommandWorkspace(prefix, root=project), call)
    assert found == await search(without_commands, call)
    assert (found.count(": needle"), "b:3-3" in found, "large" in found) == (6, True, False)
    assert not (project / "ran").exists()


@pytest.mark.slow
async def test_more_files_and_bytes_than_one_run_takes(project, tmp_path):
    for number in range(4200):
        filler = "x" * 900_000 if number < 45 else ""
        write(project / f"{number:04}", f"{filler}\nneedle")
    workspace = Wrapper(CommandWorkspace(only_posix(tmp_path / "bin", "dash"), root=project))
    call = Call("grep", {"pattern": "^needle$", "files_only": True, "max_count": 5000})
    limits = Limits(file_bytes=1_000_000, result_chars=50_000)
    [entry] = await tool_entries(call, workspace=workspace, extensions=[coding()], limits=limits)
    assert entry["seen"].split() == [f"{number:04}" for number in range(4200)]
    assert workspace.calls < 20


async def test_workspace_that_runs_no_commands_is_still_searched(project):
    class RunsOnlyRipgrep(LocalWorkspace):
        async def run(self, command, **options):
            if command[0] != "rg":
                raise WorkspaceError("That is not allowed here.")
            return 127

    write(project / "a/target.py", "needle = haystack\n")
    for call in SEARCHES:
        assert (await search(RunsOnlyRipgrep(project), call)).startswith("a/target.py")


@pytest.mark.parametrize("call", SEARCHES, ids=lambda call: call.name)
async def test_lost_connection_is_never_taken_for_no_matches(call, project, tmp_path):
    write(project / "target.py", "needle = haystack\n")
    far, log = only_posix(tmp_path / "bin", "dash"), tmp_path / "log"
    outcomes = set()
    for runs in range(3, 14):
        log.write_text("")
        script = f'echo >> {log}; [ $(wc -l < {log}) -le {runs} ] || exit 255; exec "$@"'
        workspace = CommandWorkspace(["sh", "-c", script, "sh", *far], root=project)
        found = await search(workspace, call)
        outcomes.add("lost" if "cannot be reached" in found else found[:9])
    assert outcomes == {"lost", "target.py"}
