"""`apply_patch`: its format, that it is all or nothing, and that it is guarded as `edit` is."""

import asyncio
import json
import random
import stat

import pytest
from support import offered, results, tool_entries, write

from qi_core import Deny, Runtime, hookimpl, load_runtime, tool
from qi_core.chat import Block
from qi_core.errors import RewindConflict, WorkspaceError
from qi_core.extensions import (
    coding,
    command_hooks,
    file_changes,
    masking,
    permissions,
    plan_mode,
    redo_files,
    rewind,
    rewind_files,
    unrecorded_changes,
)
from qi_core.masking import Masker
from qi_core.testing import Call, ScriptedModel
from qi_core.workspaces import LocalWorkspace

CODE = (
    "class A:\n    def run(self):\n        return 1\n\n"
    "class B:\n    def run_all(self):\n        return 1\n    def run(self):\n        return 1\n"
)


def patch(*lines):
    return Call("apply_patch", {"input": "\n".join(["*** Begin Patch", *lines, "*** End Patch"])})


async def run(project, *script, extensions=(), **options):
    model = ScriptedModel(*script, "done", name="gpt-5.2-codex")
    options.setdefault("workspace", LocalWorkspace(project))
    async with Runtime(model=model, extensions=[coding(), *extensions], **options) as runtime:
        return await runtime.run("go")


async def apply(project, *lines, **options):
    return results((await run(project, patch(*lines), **options)).session)[-1]


def tree(project):
    return {
        str(path.relative_to(project)): path.read_bytes() if path.is_file() else None
        for path in project.rglob("*")
    }


@pytest.mark.parametrize(
    ("name", "is_offered"),
    [
        *(
            (name, True)
            for name in ("gpt-5", "openai/gpt-4.1-mini", "gpt-6.2-sol", "o3", "o4-mini")
        ),
        *((name, True) for name in ("codex-mini-latest", "gpt-oss:20b", "GPT-5.4")),
        *((name, False) for name in ("claude-sonnet-5-6", "gemini-3-pro", "gpt-4o", "mimo4")),
        ("gpt-35-turbo", False),
    ],
)
async def test_only_the_models_that_know_the_format_are_offered_the_tool(project, name, is_offered):
    model = ScriptedModel("hi", name=name)
    await Runtime(model=model, cwd=project, extensions=[coding()]).run("go")
    tools = offered(model.requests[0])
    assert ("apply_patch" in tools, "edit" in tools) == (is_offered, True)


@pytest.mark.parametrize(
    ("name", "options", "is_offered"),
    [
        ("gpt-5", {"exclude_tools": ["write"]}, False),
        ("gpt-5", {"settings": {"defaultTools": ["read", "edit"]}}, False),
        ("gpt-5", {"settings": {"defaultTools": ["read", "edit", "write"]}}, True),
        ("other", {"settings": {"defaultTools": ["read", "edit", "write"]}}, False),
        ("other", {"settings": {"defaultTools": ["edit", "write", "apply_patch"]}}, True),
        ("other", {"settings": {"defaultTools": ["read", "apply_patch"]}}, True),
        ("other", {"only_tools": ["read", "apply_patch"]}, True),
    ],
)
async def test_the_tool_follows_edit_and_write_unless_it_is_named(
    project, name, options, is_offered
):
    async with load_runtime(cwd=project, model=ScriptedModel(name=name), **options) as runtime:
        names = [tool.name for tool in (await runtime.preview()).tools]
    assert ("apply_patch" in names) == is_offered


async def test_one_patch_adds_updates_moves_and_deletes(project):
    for name in ("a.py", "gone.txt", "run.sh"):
        write(project / name, "one\ntwo\n")
    (project / "run.sh").chmod(0o700)
    seen = await apply(
        project,
        *("*** Add File: new/deep/b.txt", "+first", "+", "+*** End Patch", ""),
        *("*** Update File: a.py", "@@", " one", "-two", "+2"),
        "*** Delete File: gone.txt",
        *("*** Update File: run.sh", "*** Move to: bin/run", "-one", "+1"),
    )
    assert seen == "Added new/deep/b.txt\nUpdated a.py\nDeleted gone.txt\nMoved run.sh to bin/run"
    assert {path: data for path, data in tree(project).items() if data is not None} == {
        "a.py": b"one\n2\n",
        "bin/run": b"1\ntwo\n",
        "new/deep/b.txt": b"first\n\n*** End Patch\n",
    }
    assert stat.S_IMODE((project / "bin/run").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("hunk", "line"),
    [
        (["@@ class A:", "-        return 1"], 3),
        (["@@ class B", "@@ def run_all", "-        return 1"], 7),
        (["@@ class A", "@@ def run", " class A:", "     def run(self):", "-        return 1"], 3),
        (["@@ class B", "@@ \tdef run", "-        return 1"], 9),
        (["@@ class A:", " class A:", "     def run(self):", "-        return 1"], 3),
        (["@@ -6,2 +6,2 @@ class B:", "     def run_all(self):  ", "-        return 1"], 7),
        (["@@", " class B:", "@@", "     def run(self):", "-        return 1"], 9),
        (["-        return 1", "", " class B:"], 3),
    ],
)
async def test_a_hunk_is_found_by_its_headings_and_its_lines(project, hunk, line):
    write(project / "a.py", CODE)
    assert await apply(project, "*** Update File: a.py", *hunk, "") == "Updated a.py"
    lines = CODE.splitlines(keepends=True)
    assert (project / "a.py").read_text() == "".join(lines[: line - 1] + lines[line:])


@pytest.mark.parametrize(
    ("before", "hunk", "after"),
    [
        (b"a\nb\na\n", ["-a", "+c", "*** End of File"], b"a\nb\nc\n"),
        (b"a\nb\na\n", ["@@", "-a", "+1", "@@", "-a", "+2"], b"1\nb\n2\n"),
        (b"a\nb\n", ["@@", "+end", "@@", "-a", "+1"], b"1\nb\nend\n"),
        (b"a\nb\n", ["@@ a", "+between"], b"a\nbetween\nb\n"),
        (b"a\n\nb\n", ["@@", "+end", ""], b"a\n\nb\nend\n"),
        (b"a\nb\n\n", ["@@ a", "+between", ""], b"a\nbetween\nb\n\n"),
        (b"f:\nx \ng:\nx\n", ["@@ f:", "-x"], b"f:\ng:\nx\n"),
        (b"f:\nx\ny\n", ["@@ f:", "-x", "@@ f:", "-y"], b"f:\n"),
        (
            b"A\n f\n  a\n  b\nB\n f\n  b\n",
            ["@@ A", "@@ f", "-  a", "@@ A", "@@ f", "-  b"],
            b"A\n f\nB\n f\n  b\n",
        ),
        (b"@cache\ndef f():\n", ["@@ def f():", "-@cache", " def f():"], b"def f():\n"),
        (b"", ["@@", "+first"], b"first\n"),
        (b"a\n", ["-a"], b""),
        (b"\xef\xbb\xbfa\r\nb", ["-a", "+1", " b", "+c"], b"\xef\xbb\xbf1\r\nb\r\nc"),
        (b"a\r\nb\nc\r\n", ["+0", " a", "-b", "+2", " c"], b"0\r\na\r\n2\nc\r\n"),
        ("a \u2014 b \nc\n".encode(), [" a - b", "-c", "+d"], "a \u2014 b \nd\n".encode()),
        (b"a\x0cb\nc\n", [" a\x0cb", "-c", "+d"], b"a\x0cb\nd\n"),
        (b"x\n*** Delete File: f\n", ["-x", " *** Delete File: f"], b"*** Delete File: f\n"),
    ],
)
async def test_the_lines_that_a_hunk_keeps_are_kept_byte_for_byte(project, before, hunk, after):
    (project / "f").write_bytes(before)
    assert await apply(project, "*** Update File: f", *hunk) == "Updated f"
    assert (project / "f").read_bytes() == after


async def test_random_patches_give_the_file_that_they_describe(project):
    chance = random.Random(3)
    for _ in range(25):
        ending = chance.choice(["\n", "\r\n"])
        old, new, lines = [], [], []
        for number in range(30):
            sign = chance.choice("-+    ")
            old += [] if sign == "+" else [f"line {number}"]
            new += [] if sign == "-" else [f"line {number}"]
            is_break = sign == " " and lines and lines[-1][0] == " " and chance.random() < 0.5
            lines += ["@@"] if is_break else []
            lines.append(f"{sign}line {number}")
        (project / "f").write_bytes("".join(line + ending for line in old).encode())
        await apply(project, "*** Update File: f", *lines)
        assert (project / "f").read_bytes().decode() == "".join(line + ending for line in new)


async def test_a_patch_may_come_without_json(project):
    text = patch("*** Add File: f", "+a").arguments["input"]
    model = ScriptedModel(Call("apply_patch", text), "done", name="gpt-5")
    await Runtime(model=model, cwd=project, extensions=[coding()]).run("go")
    [call] = model.requests[1].messages[-2]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"input": text}
    assert (project / "f").read_text() == "a\n"


@pytest.mark.parametrize("wrap", ["<<'EOF'\n{}\nEOF\n", "\n  {}  \n"])
async def test_a_patch_may_be_wrapped_and_have_crlf(project, wrap):
    text = wrap.format(patch("*** Add File: f", "+a").arguments["input"]).replace("\n", "\r\n")
    await run(project, Call("apply_patch", {"patchText": text}))
    assert (project / "f").read_bytes() == b"a\n"


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        (["*** Update File: a.py", "-        return 2"], "The nearest lines:\n2\t    def run"),
        (["*** Update File: a.py", "-        return 1"], "matches 3 places (lines 3, 7 and 9)"),
        (["*** Update File: a.py", "-def run_all(self):"], "differ in whitespace"),
        (["*** Update File: a.py", "@@ class B", "+x", "@@ class A", "+y"], "in the file's order"),
        (["*** Update File: a.py", "@@ def run", "-        return 1"], "matches 2 places"),
        (["*** Update File: a.py", "@@ class B", "-        return 1"], "(lines 7 and 9)"),
        (["*** Update File: a.py", "@@ def run", "+x"], "matches 2 places"),
        (["*** Update File: a.py", "@@ -1,0 +2,1 @@", "+x"], "has only line numbers"),
        (["*** Update File: a.py", "@@ class C", "+x"], "has no line 'class C'"),
        (
            ["*** Update File: a.py", "-class B:", "@@", "-class A:"],
            "matches line 1, but the hunks",
        ),
        (["*** Update File: a.py", "class A:"], "line 7 of the patch, 'class A:', must start"),
        (["*** Update File: a.py"], "no hunk for a.py"),
        (["*** Update File: A.py", "+x"], "No such file or directory. Did you mean a.py?"),
        (["*** Update File: a.py", "*** Move to: keep"], "keep already exists"),
        (["*** Update File: latin", "+x"], "is not UTF-8"),
        (["*** Add File: a.py", "+x"], "a.py already exists"),
        (["*** Add File: b", "+x", "", "+y"], "is a single +"),
        (["*** Add File: ../outside", "+x"], "outside the workspace"),
        (["*** Add File: made/file/below", "+x"], "made/file/below"),
        (["*** Delete File: folder"], "is a folder"),
        (["*** Delete File: link"], "is a link"),
        (["*** Delete File: nothing"], "No such file"),
        (["*** Rename File: a.py"], "must start with"),
    ],
)
async def test_a_patch_with_one_bad_part_changes_nothing(project, lines, says):
    write(project / "a.py", CODE)
    write(project / "keep", "old\n")
    (project / "latin").write_bytes(b"caf\xe9\n")
    (project / "folder").mkdir()
    (project / "link").symlink_to("keep")
    before = tree(project)
    good = ("*** Add File: made/file", "+x", "*** Update File: keep", "+new")
    assert says in await apply(project, *good, *lines)
    assert tree(project) == before


@pytest.mark.parametrize("text", ["", "--- a\n+++ b", "*** Begin Patch\n*** Add File: f\n+cut"])
async def test_text_that_is_no_whole_patch_is_refused(project, text):
    [seen] = results((await run(project, Call("apply_patch", {"input": text}))).session)
    assert (seen.startswith("Invalid arguments: the patch must"), tree(project)) == (True, {})


class Full(LocalWorkspace):
    async def write(self, path, data):
        if path.endswith("full"):
            raise WorkspaceError("full: No space left on device.")
        await super().write(path, data)


async def test_a_write_that_fails_takes_back_the_writes_before_it(project):
    for name in ("a", "b", "c"):
        write(project / name, "old\n")
    before = tree(project)
    seen = await apply(
        project,
        *("*** Delete File: c", "*** Update File: b", "*** Move to: d/e/b"),
        *("*** Update File: a", "+new", "*** Add File: full", "+x"),
        workspace=Full(project),
    )
    assert (seen, tree(project)) == ("full: No space left on device. No file was changed.", before)


async def test_a_file_that_changed_since_it_was_read_is_not_deleted_or_replaced(project):
    write(project / "f", "old\n")

    def change_then(call):
        def step(request):
            write(project / "f", "the user's\n")
            return call

        return step

    for call in patch("*** Delete File: f"), patch("*** Add File: f", "+mine"):
        write(project / "f", "old\n")
        result = await run(project, Call("read", {"path": "f"}), change_then(call))
        assert "has changed since you saw it" in results(result.session)[1]
        assert (project / "f").read_text() == "the user's\n"


async def test_write_knows_what_a_patch_left_in_a_file(project):
    write(project / "f", "old\n")
    script = Call("read", {"path": "f"}), patch("*** Update File: f", "+new")
    await run(project, *script, Call("write", {"path": "f", "content": "last\n"}))
    assert (project / "f").read_text() == "last\n"


async def test_a_patch_neither_shows_a_key_nor_writes_over_one(project):
    key = "sk-" + "k3y" * 12
    write(project / "f", f"name = 1\ntoken = {key}\n")
    options = {"extensions": [masking(Masker([key]))]}
    missed = await apply(project, "*** Update File: f", "-name = 2", **options)
    assert (key in missed, f"token = {Masker.MARK}" in missed) == (False, True)
    again = ("*** Delete File: f", "*** Add File: f", f"+token = {Masker.MARK}")
    assert "over a key" in await apply(project, *again, **options)
    assert key in (project / "f").read_text()


async def test_patches_and_edits_of_the_same_files_at_once_lose_no_change(project):
    names = ["x/a", "x/y/b", "x/z"]
    for name in names:
        write(project / name, "end\n")

    async def change(number):
        order = random.Random(number).sample(names, 3)
        if number % 2:
            edits = (
                {"path": name, "old_text": "end", "new_text": f"{number}\nend"} for name in order
            )
            return await run(project, *(Call("edit", arguments) for arguments in edits))
        hunks = ((f"*** Update File: {name}", f"+{number}", " end") for name in order)
        return await run(project, patch(*(line for hunk in hunks for line in hunk)))

    await asyncio.gather(*map(change, range(8)))
    for name in names:
        assert sorted((project / name).read_text().split()) == [*"01234567", "end"]


UPDATE = ("*** Update File: src/a", "+x")


@pytest.mark.parametrize(
    ("rules", "lines", "outcome"),
    [
        ({"deny": ["edit(secret/**)"]}, [*UPDATE, "*** Add File: secret/b", "+x"], "denied"),
        ({"deny": ["write(secret/**)"]}, [UPDATE[0], "*** Move to: secret/b"], "denied"),
        ({"deny": ["edit(src/**)"]}, ["*** Delete File: src/../src/a"], "denied"),
        ({"deny": ["read(src/**)"]}, [UPDATE[0], "*** Move to: b"], "denied"),
        ({"ask": ["edit"], "allow": ["write(src/**)"]}, UPDATE, "paused"),
        ({"deny": ["edit"]}, ["*** Add File: b", "+x"], "denied"),
        ({"deny": ["write"]}, ["*** Delete File: src/a"], "denied"),
        ({"deny": ["apply_patch"]}, UPDATE, "denied"),
        ({"deny": ["apply_patch.input(*Delete File*)"]}, ["*** Delete File: src/a"], "denied"),
        ({"deny": ["edit(secret/**)"]}, UPDATE, "ran"),
        ({"ask": ["edit"]}, UPDATE, "paused"),
        ({"ask": ["apply_patch"]}, UPDATE, "paused"),
        ({"ask": ["edit"], "allow": ["edit(src/**)"]}, UPDATE, "ran"),
        ({"allow": ["edit(src/**)"], "default": "ask"}, UPDATE, "ran"),
        ({"allow": ["edit(src/**)"], "default": "ask"}, ["*** Add File: src/b"], "paused"),
        ({"allow": ["write(src/**)"], "default": "ask"}, ["*** Add File: src/b"], "ran"),
        ({"allow": ["edit(src/**)"]}, [*UPDATE, "*** Add File: b"], "paused"),
        ({"allow": ["apply_patch"], "default": "deny"}, [*UPDATE, "*** Add File: b"], "ran"),
        ({"allow": ["edit"], "default": "deny"}, UPDATE, "ran"),
        ({"default": "deny"}, UPDATE, "denied"),
    ],
)
async def test_the_rules_for_edit_and_write_hold_for_a_patch(project, rules, lines, outcome):
    write(project / "src/a", "a\n")
    before = tree(project)
    result = await run(project, patch(*lines), extensions=[permissions(**rules)])
    assert (result.status == "paused") == (outcome == "paused")
    assert (tree(project) != before) == (outcome == "ran")


async def test_a_guard_and_command_hooks_that_know_only_edit_see_a_patch(project):
    class NoLockFiles:
        @hookimpl
        def qi_check_tool(self, call):
            if call.name in ("edit", "write") and call.arguments["path"].endswith(".lock"):
                return Deny("it is generated.")
            return None

    write(project / "src/a", "a\n")
    hooks = {"post_tool_use": [{"matcher": {"tool": "edit"}, "command": "cat > seen.json"}]}
    options = {"extensions": [NoLockFiles(), command_hooks(hooks)]}
    assert await apply(project, "*** Add File: uv.lock", **options) == "Denied: it is generated."
    await apply(project, *UPDATE, **options)
    assert '"path": "src/a"' in (project / "seen.json").read_text()


async def test_a_miss_shows_nothing_of_a_file_that_may_not_be_read(project):
    write(project / ".env", "PASSWORD=hunter2\n")
    edit = Call("edit", {"path": ".env", "old_text": "PASSWORD=other", "new_text": ""})
    script = edit, patch("*** Update File: .env", "-PASSWORD=other")
    for rule, is_shown in [("read(.env)", False), ("read(other)", True)]:
        result = await run(project, *script, extensions=[permissions(deny=[rule])])
        assert ["hunter2" in seen for seen in results(result.session)] == [is_shown] * 2


async def test_a_hook_after_edit_runs_once_on_each_file_that_is_left(project):
    write(project / "a", "1\n2\n3\n")
    command = """grep -o '"path": "[a-z]*"' >> seen"""
    hooks = command_hooks({"post_tool_use": [{"matcher": {"tool": "edit"}, "command": command}]})
    hunks = "@@", "-1", "@@", "-3"
    await apply(project, "*** Update File: a", *hunks, extensions=[hooks])
    await apply(project, "*** Update File: a", "*** Move to: b", "+4", extensions=[hooks])
    assert (project / "seen").read_text() == '"path": "a"\n"path": "b"\n'


async def test_the_tool_is_no_way_around_a_hosts_own_edit(project):
    model = ScriptedModel("hi", name="gpt-5")
    own = tool(lambda path: "Queued for review.", name="edit", replaces=True)
    await Runtime(model=model, cwd=project, tools=[own], extensions=[coding()]).run("go")
    assert "apply_patch" not in offered(model.requests[0])


@pytest.mark.parametrize("options", [{}, {"tools": ["edit"]}])
async def test_a_patch_is_shown_and_rewound_whole_outside_git(project, options):
    write(project / "run.sh", "old\n").chmod(0o700)
    before = tree(project)
    lines = "*** Update File: run.sh", "*** Move to: bin/run", "+new", "*** Add File: b", "+x"
    session = (await run(project, patch(*lines), extensions=[rewind(**options)])).session
    workspace = LocalWorkspace(project)
    kinds = {file.path: file.kind for file in await file_changes(session, workspace)}
    assert kinds == {"b": "added", "bin/run": "added", "run.sh": "deleted"}
    assert await unrecorded_changes(session, workspace) == []
    await rewind_files(session, workspace)
    assert (tree(project), stat.S_IMODE((project / "run.sh").stat().st_mode)) == (before, 0o700)


@pytest.mark.parametrize("hunk", [[], ["-A=1", "+A=2"]])
async def test_no_rewind_loses_a_moved_file_that_holds_a_key(project, hunk):
    key = "sk-" + "k3y" * 12
    write(project / "old", f"A=1\nKEY={key}\n").chmod(0o600)
    plugins = [rewind(), masking(Masker([key]))]
    move = patch("*** Update File: old", "*** Move to: new", *hunk)
    session = (await run(project, move, extensions=plugins)).session
    workspace = LocalWorkspace(project)
    if hunk:
        for keep in ([], ["old"]):
            with pytest.raises(RewindConflict):
                await rewind_files(session, workspace, keep=keep)
    else:
        await rewind_files(session, workspace)
        assert tree(project) == {"old": f"A=1\nKEY={key}\n".encode()}
        await redo_files(session, workspace)
    assert (list(tree(project)), key in (project / "new").read_text()) == (["new"], True)
    assert stat.S_IMODE((project / "new").stat().st_mode) == 0o600


async def test_plan_mode_withholds_the_tool(project):
    write(project / "src/a", "a\n")
    script = Call("enter_plan_mode", {}), patch(*UPDATE)
    result = await run(project, *script, extensions=[plan_mode()])
    assert "plan mode" in results(result.session)[1].lower()
    assert (project / "src/a").read_text() == "a\n"


async def test_a_model_that_is_not_offered_the_tool_cannot_call_it(project):
    [entry] = await tool_entries(patch("*** Add File: f"), cwd=project, extensions=[coding()])
    assert (entry["error"], tree(project)) == ("unknown_tool", {})


def test_a_front_end_gets_the_patch_as_a_diff():
    call = patch("*** Update File: a", "@@ def f", "-1", "+\x1b2", "*** Delete File: b")
    block = Block.of_call(call.name, call.arguments)
    assert (block.subject, block.details) == ("a, b", "")
    assert block.diff == [" *** Update a", " @@ def f", "-1", "+\\x1b2", " *** Delete b"]


async def test_a_rewind_or_a_redo_creates_no_file_in_an_unrelated_folder(project, tmp_path):
    write(project / "gone", "old\n")
    (tmp_path / "other").mkdir()
    here, other = LocalWorkspace(project), LocalWorkspace(tmp_path / "other")
    deleted = (await run(project, patch("*** Delete File: gone"), extensions=[rewind()])).session
    added = (await run(project, patch("*** Add File: new", "+x"), extensions=[rewind()])).session
    await rewind_files(added, here)
    for attempt in (rewind_files(deleted, other), redo_files(added, other)):
        with pytest.raises(RewindConflict, match="this folder lacks that change"):
            await attempt
    assert tree(tmp_path / "other") == {}
