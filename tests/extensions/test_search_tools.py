"""find and grep give the same answers with ripgrep and without it."""

import asyncio
import shutil

import pytest
from support import need, results, use
from support.far_sides import only_busybox, only_posix

from qi_core import Limits, Runtime
from qi_core.extensions import coding
from qi_core.testing import Call, ScriptedModel

FILES = {
    ".gitignore": "\ufeff# build output\r\n*.log\r\nbuild/\r\n!keep.log\r\n/src/built\r\n",
    ".git/config": "needle",
    ".github/ci.yml": "needle",
    "-dash.py": "",
    "a.log": "needle",
    "keep.log": "Needle\r\n",
    "build/out.py": "needle",
    "image.bin": "\0needle",
    "src/.gitignore": "/generated.py\n",
    "src/[id].tsx": "",
    "src/built/x.py": "needle",
    "src/debug.log": "needle",
    "src/generated.py": "needle",
    "src/main.py": "one\ntwo\nneedle = 1\nfour\nfive\n",
    "src/深 层/generated.py": "needle: 针",
}


@pytest.fixture(params=["ripgrep", "built-in", "dash", "busybox"], autouse=True)
def searcher(request, project, monkeypatch, tmp_path):
    if request.param == "built-in":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif request.param != "ripgrep":
        programs = tmp_path / "bin"
        only_posix(programs, "dash") if request.param == "dash" else only_busybox(programs)
        monkeypatch.setenv("PATH", str(programs))
    else:
        need("rg")
    for name, text in FILES.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_bytes(text.encode())
    (tmp_path / "outside.py").write_text("needle")
    (project / "link.py").symlink_to(tmp_path / "outside.py")
    (project / "up").symlink_to(tmp_path)


async def lines(project, name, **arguments):
    return (await use(project, name, **arguments))["seen"].split("\n")


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"pattern": "*.py"}, ["-dash.py", "src/main.py", "src/深 层/generated.py"]),
        ({"pattern": "*.log"}, ["keep.log"]),
        ({"pattern": "{main,keep}.{py,log}"}, ["keep.log", "src/main.py"]),
        ({"pattern": "src/[id].tsx"}, ["src/[id].tsx"]),
        ({"pattern": "./src/*.py"}, ["src/main.py"]),
        ({"pattern": "**/ci.*"}, [".github/ci.yml"]),
        ({"pattern": "*/*.py", "path": "src"}, ["src/深 层/generated.py"]),
        ({"pattern": "*.log", "path": "src"}, ["No files match."]),
        ({"pattern": "*", "path": "build"}, ["build/out.py"]),
        ({"pattern": "*", "path": "nowhere"}, ["nowhere: No such file or directory."]),
    ],
)
async def test_find_lists_the_files_that_match_a_glob(project, arguments, found):
    assert await lines(project, "find", **arguments) == found


@pytest.mark.parametrize("repository", [True, False])
async def test_grep_respects_gitignore_and_skips_binaries_and_links(project, repository):
    if not repository:
        shutil.rmtree(project / ".git")
    assert await lines(project, "grep", pattern="needle") == [
        *(".github/ci.yml", "1:needle", ""),
        *("src/main.py", "3:needle = 1", ""),
        *("src/深 层/generated.py", "1:needle: 针"),
    ]


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        (
            {"pattern": "^needle$", "ignore_case": True, "path": "keep.log"},
            ["keep.log", "1:Needle"],
        ),
        (
            {"pattern": r"(?<== )\d", "context": 1},
            ["src/main.py", "2-two", "3:needle = 1", "4-four"],
        ),
        ({"pattern": "needle", "path": "a.log"}, ["a.log", "1:needle"]),
        ({"pattern": "needle = 1(", "literal": True}, ["No matches."]),
        ({"pattern": "e = 1", "literal": True}, ["src/main.py", "3:needle = 1"]),
        ({"pattern": "n..dle", "literal": True}, ["No matches."]),
        ({"pattern": "= 1", "before": 2}, ["src/main.py", "1-one", "2-two", "3:needle = 1"]),
        ({"pattern": "= 1", "context": 1, "before": 0}, ["src/main.py", "3:needle = 1", "4-four"]),
        ({"pattern": "--version"}, ["No matches."]),
        ({"pattern": "x", "path": "-dash.py"}, ["No matches."]),
        ({"pattern": "x", "path": "nowhere"}, ["nowhere: No such file or directory."]),
        (
            {"pattern": "x", "path": "lib/main.py"},
            ["lib/main.py: No such file or directory. Did you mean src/main.py?"],
        ),
    ],
)
async def test_grep_shows_the_lines_that_match(project, arguments, found):
    assert await lines(project, "grep", **arguments) == found


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ({}, [".github/ci.yml", "src/main.py", "src/深 层/generated.py"]),
        ({"glob": "*.py"}, ["src/main.py", "src/深 层/generated.py"]),
        (
            {"glob": "*.log"},
            ["No matches in the files that fit *.log."],
        ),  # A glob brings back no ignored file.
        ({"glob": "*.{yml,log}"}, [".github/ci.yml"]),
        ({"glob": "*.yml, main.*"}, [".github/ci.yml", "src/main.py"]),
        ({"glob": "!*.py"}, [".github/ci.yml"]),
        ({"glob": "*.py !generated.py"}, ["src/main.py"]),
        ({"glob": "深 层/*.py", "path": "src"}, ["src/深 层/generated.py"]),
        ({"glob": "src/*.py", "path": "src"}, ["src/main.py"]),
        ({"context": 3, "path": "src/main.py"}, ["src/main.py"]),
    ],
)
async def test_grep_lists_only_files_and_keeps_to_a_glob(project, arguments, files):
    with (project / "src/main.py").open("a") as file:
        file.write("needle again\n")
    assert await lines(project, "grep", pattern="needle", files_only=True, **arguments) == files


async def test_grep_separates_groups_and_stops_after_the_last_match_that_it_keeps(project):
    (project / "n.txt").write_text("".join(f"n{number}\n" for number in range(1, 30)))
    found = await lines(project, "grep", pattern="^n(2|4|10|20)$", context=1, max_count=3)
    assert found == [
        *("n.txt", "1-n1", "2:n2", "3-n3", "4:n4", "5-n5", "--", "9-n9", "10:n10", "11-n11"),
        "[There are more matches. Narrow the search, or raise max_count.]",
    ]


async def test_grep_does_not_name_the_file_of_a_match_that_it_left_out(project):
    found = await lines(project, "grep", pattern="needle", before=1, max_count=1)
    assert found[:-1] == [".github/ci.yml", "1:needle"]


async def test_grep_bounds_matches_and_lines(project):
    (project / "wide.txt").write_text(("hay" * 10_000 + "\n") * 50)
    *found, note = await lines(project, "grep", pattern="hay", max_count=2)
    assert found == ["wide.txt", *(f"{n}:{('hay' * 200)[:500]}..." for n in (1, 2))]
    assert "more matches" in note


@pytest.mark.parametrize("before", [0, 20_000])
async def test_grep_searches_a_named_file_that_has_a_nul(project, before):
    (project / "app.log").write_bytes(b"started\n" * before + b"\0\0\nan\0error\n")
    found = await lines(project, "grep", pattern="error", path="app.log")
    assert found == ["app.log", f"{before + 2}:an\N{SYMBOL FOR NULL}error"]


async def test_grep_searches_a_file_whose_bom_says_utf16(project):
    (project / "wide.txt").write_bytes("one\r\ncafé\r\n".encode("utf-16"))
    assert await lines(project, "grep", pattern="café") == ["wide.txt", "2:café"]


@pytest.mark.parametrize("column", [497, 600, 3000, 200_000])
@pytest.mark.parametrize("filler", ["x", "中"])
async def test_grep_shows_a_match_wherever_it_is_in_a_long_line(project, column, filler):
    (project / "wide.txt").write_text(f"12:{filler * column}target{filler * 1000}\n3:4\n")
    found = await lines(project, "grep", pattern="target", path="wide.txt", context=1)
    assert found == ["wide.txt", f"1:...{filler * 100}target{filler * 394}...", "2-3:4"]


async def test_grep_keeps_a_line_that_starts_like_a_column_number(project):
    (project / "times.txt").write_text("12:30:00 start\r\n\r\nend\r\n")
    found = await lines(project, "grep", pattern="start|^end$", path="times.txt")
    assert found == ["times.txt", "1:12:30:00 start", "3:end"]


async def test_invalid_regular_expression(project):
    assert (await lines(project, "grep", pattern="a("))[0].startswith("The pattern is not valid")


async def test_regular_expression_that_backtracks_without_end(project):
    (project / "slow.txt").write_text("a" * 5000 + "!")
    limits = Limits(search_timeout=30 if shutil.which("rg") else 0.3)
    [answer] = await lines(project, "grep", limits=limits, pattern="^(a|aa)+$")
    # ripgrep's engine does not backtrack.
    assert answer.startswith("No matches" if shutil.which("rg") else "The search took too long")


@pytest.mark.parametrize("searcher", ["built-in"], indirect=True)
async def test_grep_that_backtracks_leaves_the_event_loop_free_to_abort_it(project):
    (project / "slow.txt").write_text("a" * 5000 + "!")
    model = ScriptedModel(Call("grep", {"pattern": "^(a|aa)+$", "path": "slow.txt"}), "done")
    options = {"cwd": project, "extensions": [coding()], "limits": Limits(search_timeout=3)}
    async with Runtime(model=model, **options) as runtime, runtime.stream("go") as run:
        async for event in run:
            if event.kind == "tool_start":
                await asyncio.sleep(0.3)  # on a blocked loop, this ends only after the search
                run.abort()
        result = await run.result()
    assert (result.status, "too long" in results(result.session)[0]) == ("aborted", False)


async def test_glob_that_backtracks_without_end(project):
    (project / ("a" * 100)).touch()
    [answer] = await lines(project, "find", pattern="*a" * 15 + "*[bc]")
    assert answer.startswith(("The search took too long", "No files match"))


async def test_grep_in_a_folder_whose_name_is_a_tilde(project):
    (project / "~").mkdir()
    (project / "~/notes").write_text("needle")
    entry = await use(project, "grep", pattern="needle", path="./~/notes")
    assert entry["seen"] == "~/notes\n1:needle"
