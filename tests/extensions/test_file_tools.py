"""`coding()`, and its tools read, ls, write and edit."""

import copy
import json
import os
import random
import re
import stat

import pytest
from support import tool_entries, use, write

from qi_core import Limits, Runtime
from qi_core.chat import transcript
from qi_core.errors import ConfigError
from qi_core.extensions import coding, masking
from qi_core.masking import Masker
from qi_core.testing import Call, ScriptedModel


async def test_coding_brings_a_prompt_and_tools_with_the_argument_names_of_qi(project):
    model = ScriptedModel("hi")
    await Runtime(model=model, cwd=project, extensions=[coding()]).run("hi")
    [request] = model.requests
    assert request.messages[0]["content"].endswith(f"Working directory: {project}")
    functions = [offered["function"] for offered in request.tools]
    assert {f["name"]: " ".join(sorted(f["parameters"]["properties"])) for f in functions} == {
        "read": "encoding end_line line_numbers path start_column start_line",
        "ls": "path",
        "find": "path pattern",
        "grep": "after before context files_only glob ignore_case literal max_count path pattern",
        "write": "content encoding path",
        "edit": "encoding new_text old_text path replace_all",
        "bash": "background command cwd env stdin timeout",
        "clarify": "question",
        "job_status": "id wait",
        "job_tail": "id max_bytes offset",
        "job_kill": "id",
        "job_list": "",
    }
    with pytest.raises(ConfigError, match="'cat' is not a coding tool"):
        coding(tools=["cat"])


@pytest.mark.parametrize("data", [b"a\nb\x0c\nc\n", b"\xef\xbb\xbfa\r\nb\x0c\r\nc"])
async def test_read_whole_or_some_lines(project, data):
    (project / "f").write_bytes(data)
    assert (await use(project, "read", path="f"))["seen"] == "a\nb\x0c\nc"
    part = await use(project, "read", path="f", start_line=2, end_line=2)
    assert part["seen"] == "b\x0c\n\n[Lines 2-2 of 3. Go on with start_line=3.]"


async def test_read_stops_at_a_whole_line_and_says_where_to_continue(project):
    (project / "f").write_text("".join(f"line {n}\n" for n in range(1, 20_001)))
    *lines, _, footer = (await use(project, "read", path="f"))["seen"].split("\n")
    assert lines == [f"line {n}" for n in range(1, len(lines) + 1)]
    assert footer.endswith(f"of 20000. Go on with start_line={len(lines) + 1}.]")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"path": "missing"}, "No such file"),
        ({"path": "."}, "is a folder"),
        ({"path": "pipe"}, "is a pipe"),
        ({"path": "binary"}, "is binary"),
        ({"path": "big"}, "past the limit of 100"),
        ({"path": "a\0b"}, "not a valid path"),
        ({"path": "text", "start_line": 9}, "has 2 lines"),
        ({"path": "text", "start_line": 2, "end_line": 1}, "before start_line"),
    ],
)
async def test_read_explains_what_it_cannot_do(project, arguments, says):
    os.mkfifo(project / "pipe")
    for name, data in {"binary": b"\0", "big": b"x" * 101, "text": b"a\nb\n"}.items():
        (project / name).write_bytes(data)
    entry = await use(project, "read", limits=Limits(file_bytes=100), **arguments)
    assert (entry["error"], says in entry["seen"]) == ("tool_error", True)


async def test_write_makes_folders_and_replaces_and_ls_marks_kinds(project):
    for content in ("a long first version", "é\r\n"):
        await use(project, "write", path="a/b/c.txt", content=content)
        assert (project / "a/b/c.txt").read_bytes() == content.encode()
    (project / "link").symlink_to("a")
    (project / ".hidden").touch()
    assert (await use(project, "ls"))["seen"] == ".hidden\na/\nlink@"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"0\none\ntwo\n3\n", b"0\n1\n2\n2b\n3\n"),
        (b"0\r\none\r\ntwo\r\n3\r\n", b"0\r\n1\r\n2\r\n2b\r\n3\r\n"),
        (b"0\none\r\ntwo\r\n3\n4\r", b"0\n1\r\n2\r\n2b\r\n3\n4\r"),
        (b"\xef\xbb\xbfone\r\ntwo", b"\xef\xbb\xbf1\r\n2\r\n2b"),
        (b"caf\xe9 one\ntwo \xff\n", b"caf\xe9 1\n2\n2b \xff\n"),
    ],
    ids=["lf", "crlf", "mixed", "bom", "not-utf8"],
)
async def test_edit_keeps_endings_and_every_byte_outside_the_span(project, before, after):
    (project / "f").write_bytes(before)
    await use(project, "edit", path="f", old_text="one\ntwo", new_text="1\n2\n2b")
    assert (project / "f").read_bytes() == after


async def test_edit_of_random_spans_in_files_with_mixed_endings(project):
    rng = random.Random(1)
    for _ in range(40):
        units = [u for n in range(12) for u in (f"<{n}>", rng.choice(["\n", "\r\n", " "]))]
        start = rng.randrange(len(units) - 2)
        end = rng.randrange(start + 2, len(units) + 1)
        head, span, tail = map("".join, (units[:start], units[start:end], units[end:]))
        (project / "f").write_bytes((head + span + tail).encode())
        old = span.replace("\r\n", "\n")
        await use(project, "edit", path="f", old_text=old, new_text=old.replace("<", "\\1"))
        assert (project / "f").read_bytes() == (head + span.replace("<", "\\1") + tail).encode()


@pytest.mark.parametrize(
    ("old", "says"),
    [("zzz", "is not in f"), ("b", "lines 2 and 3"), ("aa", "more than one"), ("", "old_text")],
)
async def test_edit_needs_exactly_one_match(project, old, says):
    (project / "f").write_text("aaa\nb\nb\n")
    entry = await use(project, "edit", path="f", old_text=old, new_text="new")
    assert says in entry["seen"]
    assert (project / "f").read_text() == "aaa\nb\nb\n"


@pytest.mark.parametrize("path", ["script", "soft", "hard"])
async def test_edit_through_a_link_or_of_an_executable(project, path):
    script = project / "script"
    script.write_text("echo old\n")
    script.chmod(0o751)
    (project / "soft").symlink_to("script")
    (project / "hard").hardlink_to(script)
    await use(project, "edit", path=path, old_text="old", new_text="newer")
    assert {file.read_text() for file in project.iterdir()} == {"echo newer\n"}
    assert ((project / "soft").is_symlink(), stat.S_IMODE(script.stat().st_mode)) == (True, 0o751)


async def test_two_edits_of_one_file_in_one_reply(project):
    (project / "f").write_text("a")
    edits = [Call("edit", {"path": "f", "old_text": a, "new_text": b}) for a, b in ["ab", "bc"]]
    await tool_entries(*edits, cwd=project, extensions=[coding()])
    assert (project / "f").read_text() == "c"


@pytest.mark.parametrize(
    "way", ["../project-next/secret", "{outside}/secret", "out/secret", "leak"]
)
async def test_file_tools_stay_inside_the_workspace(project, way):
    outside = project.with_name("project-next")
    outside.mkdir()
    (outside / "secret").write_text("hunter2")
    (project / "out").symlink_to(outside)
    (project / "leak").symlink_to(outside / "secret")
    path = {"path": way.format(outside=outside)}
    entries = await tool_entries(
        Call("read", path),
        Call("ls", path),
        Call("find", {**path, "pattern": "*"}),
        Call("grep", {**path, "pattern": "."}),
        Call("write", {**path, "content": "x"}),
        Call("edit", {**path, "old_text": "2", "new_text": "3"}),
        cwd=project,
        extensions=[coding()],
    )
    assert ["outside the workspace" in entry["seen"] for entry in entries] == [True] * 6
    assert (outside / "secret").read_text() == "hunter2"


async def test_lone_surrogate_is_written_as_the_replacement_character(project):
    await use(project, "write", path="f", content="a\ud83d b")
    await use(project, "edit", path="f", old_text="b", new_text="\udc00")
    await use(project, "bash", command="cat >> f", stdin="\ud83d")
    assert (project / "f").read_text() == "a\ufffd \ufffd\ufffd"


@pytest.mark.parametrize("path", ["link", "link/below"])
async def test_write_through_a_dangling_link_out_of_the_workspace(project, path):
    (project / "link").symlink_to(outside := project.with_name("absent"))
    entry = await use(project, "write", path=path, content="x")
    assert ("outside the workspace" in entry["seen"], outside.exists()) == (True, False)


async def test_replace_all_changes_every_match_and_keeps_each_line_ending(project):
    (project / "f").write_bytes(b"a\r\nb aaa\nc a\nb")
    entry = await use(project, "edit", path="f", old_text="a\nb", new_text="x\ny", replace_all=True)
    assert entry["seen"] == "Edited f at 2 places (lines 1 and 3)."
    await use(project, "edit", path="f", old_text="aa", new_text="aaa", replace_all=True)
    assert (project / "f").read_bytes() == b"x\r\ny aaaa\nc x\ny"


async def test_several_matches_are_counted_and_none_is_changed(project):
    (project / "f").write_text("same\n" * 12)
    seen = (await use(project, "edit", path="f", old_text="same", new_text="other"))["seen"]
    assert "12 places (lines 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 and more)" in seen
    assert ("replace_all" in seen, (project / "f").read_text()) == (True, "same\n" * 12)


@pytest.mark.parametrize(
    ("old_text", "says"),
    [
        (
            "def total(items):\n    return sum(items)",
            "differ in whitespace:\n300\tfiller_299 = 0\n301",
        ),
        (
            "return sum(itmes)",
            "The nearest lines:\n301\tdef total(items):\n302\t\treturn sum(items)",
        ),
        ("301\tdef total(items):", "301\tdef total(items):\n302\t"),
        ("import antigravity", "No lines are near it."),
    ],
)
async def test_a_miss_shows_the_nearest_lines_and_applies_no_guess(project, old_text, says):
    filler = "".join(f"filler_{number} = 0\n" for number in range(300))
    text = f"{filler}def total(items):\n\treturn sum(items)\n{filler}"
    (project / "f").write_text(text)
    entry = await use(project, "edit", path="f", old_text=old_text, new_text="x")
    assert (says in entry["seen"], (project / "f").read_text()) == (True, text)


async def test_a_long_miss_is_shown_from_the_line_that_differs(project):
    lines = [f"value_{number} = {number}" for number in range(200)]
    (project / "f").write_text("\n".join(lines))
    old_text = "\n".join(lines[10:150]).replace("= 100", "= 7")
    seen = (await use(project, "edit", path="f", old_text=old_text, new_text="x"))["seen"]
    assert ("101\tvalue_100 = 100" in seen, seen.count("\n")) == (True, 30)


async def test_a_write_over_a_file_reports_the_lines_that_it_removed(project):
    (project / "f").write_text("a\nb\nc\nd\n")
    model = ScriptedModel(Call("write", {"path": "f", "content": "a\nnew\nd\n"}), "done")
    result = await Runtime(model=model, cwd=project, extensions=[coding()]).run("go")
    [block] = [block for block in await transcript(result.session) if block.kind == "tool"]
    assert block.text == "Wrote 8 bytes to f. Lines: 1 added, 2 removed."
    assert block.diff == [" a", "-b", "-c", "+new", " d"]


async def test_read_numbers_the_lines_on_request_and_still_fits(project):
    (project / "f").write_text("x\n" * 20_000)
    seen = (await use(project, "read", path="f", start_line=9, line_numbers=True))["seen"]
    *lines, _, footer = seen.split("\n")
    assert lines == [f"{number}\tx" for number in range(9, 9 + len(lines))]
    assert footer.endswith(f"start_line={9 + len(lines)}.]")


async def test_following_the_footers_of_read_gives_all_of_a_very_long_line(project):
    text = "short\n" + "".join(f"{number}é," for number in range(20_000)) + "\nlast"
    (project / "f").write_text(text)
    whole, position = "", {}
    while True:
        seen = (await use(project, "read", path="f", **position))["seen"]
        piece, _, footer = seen.partition("\n\n[")
        whole += piece if "start_column" in position or not whole else f"\n{piece}"
        position = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", footer)}
        if not position:
            break
    assert whole == text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("src/utils.py", "src/util.py"),
        ("util.py", "src/util.py"),
        ("src/util.ts", "src/util.py"),
        ("ignored/notes.md", "ignored/NOTES.md"),
        ("caf\u00e9/menu", "cafe\u0301/menu (spelt 'cafe\\u0301/menu')"),
        ("at 9 PM.txt", "at 9\u202fPM.txt (spelt 'at 9\\u202fPM.txt')"),
        ("unrelated", None),
    ],
)
async def test_a_missing_file_is_told_similar_ones(project, typed, meant):
    for name in ("src/util.py", "ignored/NOTES.md", "cafe\u0301/menu", "at 9\u202fPM.txt"):
        write(project / name, "x")
    write(project / ".gitignore", "ignored/")
    expected = f"{typed}: No such file or directory." + (f" Did you mean {meant}?" if meant else "")
    assert (await use(project, "read", path=typed))["seen"] == expected
    assert (await use(project, "edit", path=typed, old_text="x", new_text="y"))["seen"] == expected


NOTEBOOK = {
    "cells": [
        {"cell_type": "markdown", "metadata": {}, "source": ["# Café"]},
        {
            "cell_type": "code",
            "metadata": {},
            "outputs": [
                {"output_type": "stream", "name": "stdout", "text": ["1\n"]},
                {"output_type": "display_data", "data": {"image/png": "AAAA" * 9000}},
                {
                    "output_type": "error",
                    "ename": "E",
                    "evalue": "no",
                    "traceback": ["\x1b[31mE: no"],
                },
            ],
            "source": ['name = "é"\n', "print(len(name))"],
        },
    ],
    "nbformat": 4,
}


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {}])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_a_notebook_is_read_and_edited_as_cells(project, layout, newline):
    file = project / "n.ipynb"
    file.write_text(json.dumps(NOTEBOOK, **layout), encoding="utf-8-sig", newline=newline)
    assert (await use(project, "read", path="n.ipynb"))["seen"].split("\n") == [
        *("[cell 1: markdown]", "# Café", "[cell 2: code]", 'name = "é"', "print(len(name))"),
        *("[output]", "1", "[output]", "(image/png is not shown)", "[output]", "E: no"),
    ]
    await use(project, "edit", path="n.ipynb", old_text='"é"\nprint(', new_text='"\\n"\nx = 1\nf(')
    expected = copy.deepcopy(NOTEBOOK)
    expected["cells"][1]["source"] = ['name = "\\n"\n', "x = 1\n", "f(len(name))"]
    assert file.read_bytes().decode("utf-8-sig") == json.dumps(expected, **layout).replace(
        "\n", newline
    )


async def test_an_edit_of_a_notebook_changes_only_the_sources_of_its_cells(project):
    outputs = [{"output_type": "stream", "text": ["outputs = n"], "metadata": {"source": "x"}}]
    cells = [{"outputs": outputs, "source": ["outputs = n"]}, {"source": "n\n"}]
    file = write(project / "n.ipynb", json.dumps({"cells": cells, "nbformat": 4}, indent=1))
    await use(project, "edit", path="n.ipynb", old_text="outputs", new_text="a\nb")
    entry = await use(project, "edit", path="n.ipynb", old_text="n", new_text="m", replace_all=True)
    await use(project, "edit", path="n.ipynb", old_text='"nbformat": 4', new_text='"nbformat": 5')
    for options in ({"old_text": '"nbformat"'}, {"old_text": '"source": ', "replace_all": True}):
        miss = await use(project, "edit", path="n.ipynb", new_text='"x": ', **options)
        assert miss["seen"].startswith("old_text is not in")
    await use(project, "edit", path="n.ipynb", old_text="= m\n", new_text="= k\n")
    assert entry["seen"] == "Edited n.ipynb at 2 places (cells 1 and 2)."
    cells = [{"outputs": outputs, "source": ["a\n", "b = k"]}, {"source": "m\n"}]
    assert file.read_text() == json.dumps({"cells": cells, "nbformat": 5}, indent=1)


@pytest.mark.parametrize(
    ("old_text", "says"),
    [("8000", "also matches inside a key"), ("-", "is not in"), ("KEY=3f", "is not in")],
)
async def test_edit_changes_no_part_of_a_key_that_the_model_cannot_see(project, old_text, says):
    key = "3f2b8c1e-8000-4e7b-b6c5-0123456789ab"
    file = write(project / "config", f"PORT=8000\nKEY={key}\n")
    call = Call(
        "edit", {"path": "config", "old_text": old_text, "new_text": "_", "replace_all": True}
    )
    [entry] = await tool_entries(call, cwd=project, extensions=[coding(), masking(Masker([key]))])
    assert (says in entry["seen"], file.read_text()) == (True, f"PORT=8000\nKEY={key}\n")


async def test_write_counts_the_lines_of_a_long_file_too(project):
    write(project / "f", "a\n" + "same\n" * 5000 + "b\n")
    entry = await use(project, "write", path="f", content="c\nsame\nd\n")
    assert entry["seen"].endswith("Lines: 2 added, 5,001 removed.")


async def test_a_notebook_is_not_replaced_by_its_cells_and_a_broken_one_is_read_as_text(project):
    (project / "n.ipynb").write_text(json.dumps(NOTEBOOK))
    entry = await use(project, "write", path="n.ipynb", content="[cell 1: code]\nprint(1)")
    assert "would no longer be a notebook" in entry["seen"]
    assert json.loads((project / "n.ipynb").read_text()) == NOTEBOOK
    (project / "n.ipynb").write_text('{"cells": [')
    assert (await use(project, "read", path="n.ipynb"))["seen"] == '{"cells": ['
