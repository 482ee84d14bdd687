"""Showing what the file tools changed."""

import random
import subprocess

import pytest
from support import write
from support.restarting_host import Host

from qi_core import hookimpl, tool
from qi_core.commands import Command, Outcome
from qi_core.errors import InvalidInput, WorkspaceError
from qi_core.extensions import ChangedFile, coding, file_changes, masking, rewind
from qi_core.masking import Masker
from qi_core.testing import Call
from qi_core.workspaces import LocalWorkspace

KEY = "0f3a9c1d7b5e4826a1b2c3d4"


@tool
async def apply_patch(ctx, path: str, contents: list[str | None]):
    """Give a file each content in turn, as Latin-1. None removes it."""
    for content in contents:
        if content is None:
            await ctx.workspace.remove(path)
        else:
            await ctx.workspace.write(path, content.encode("latin-1"))


def put(path, *contents):
    return Call("apply_patch", {"path": path, "contents": list(contents)})


@pytest.fixture
def host(project):
    return Host(project, lambda: rewind(tools=["apply_patch"]), tools=[apply_patch])


@pytest.fixture
def changes(host, project):
    async def changes(**options):
        return await file_changes(await host.session(), LocalWorkspace(project), **options)

    return changes


async def test_net_changes_are_listed_by_path(host, project, changes):
    for name in ("b", "c", "back"):
        write(project / name, "one\ntwo\n")
    await host.calls(put("c", None), put("back", "x"), put("brief", "x"))
    await host.calls(
        put("b", "x", "one\n2"), put("a", "new\n"), put("back", "one\ntwo\n"), put("brief", None)
    )
    added, modified, deleted = await changes(turns=2)
    header = "diff --git a/a b/a\nnew file mode 100644\n--- /dev/null\n+++ b/a\n"
    assert added == ChangedFile(path="a", kind="added", diff=f"{header}@@ -0,0 +1 @@\n+new\n")
    assert modified.diff.endswith(
        "+++ b/b\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n\\ No newline at end of file\n"
    )
    assert (modified.kind, deleted.path, deleted.kind) == ("modified", "c", "deleted")
    assert [change.path for change in await changes()] == ["a", "b", "back", "brief"]
    await host.command("/rewind")
    assert [change.path for change in await changes(turns=2)] == ["back", "brief", "c"]
    assert (await host.command("/diff")).text.endswith("/diff 2 reaches the latest change.")


@pytest.mark.parametrize("lines", [40, 3000])
@pytest.mark.parametrize("seed", range(4))
async def test_git_applies_any_diff(host, project, seed, lines):
    chance = random.Random(seed)
    old = [chance.choice(["\n", "}\r\n", f"{n}\n", f"-- {n}\f\r.\n"]) for n in range(lines)]
    new = list(old)
    for _ in range(8):
        start = chance.randrange(len(new))
        new[start : start + chance.randrange(3)] = chance.choices(old, k=chance.randrange(3))
    (project / "f").write_bytes("".join(old).encode()[: -1 if seed % 2 else None])
    await host.calls(put("f", "".join(new)))
    outcome = await host.command("/diff")
    assert (outcome.language, outcome.text.count("\n") < 120) == ("diff", True)
    await host.command("/rewind")
    subprocess.run(["git", "apply"], input=outcome.text.encode(), cwd=project, check=True)
    assert (project / "f").read_bytes() == "".join(new).encode()


async def test_file_that_is_not_text_gets_one_line(host, changes):
    await host.calls(put("binary", "\0"), put("latin", "é"))
    assert [change.diff for change in await changes()] == [
        "binary was added. There is no diff: it is binary.\n",
        "latin was added. There is no diff: its lines are not UTF-8.\n",
    ]


async def test_later_edits_of_the_user_are_not_shown(host, project, changes):
    for name in ("edited", "removed", "back"):
        write(project / name, "one\n")
    await host.calls(put("edited", "two\n"), put("removed", "two\n"), put("back", "two\n", "one\n"))
    write(project / "edited", "two\nmine\n")
    write(project / "back", "mine\n")
    (project / "removed").unlink()
    edited, removed = await changes()
    assert (edited.kind, edited.conflict) == ("modified", "it has been changed since")
    assert (removed.kind, removed.conflict) == ("modified", "it is gone")
    assert edited.diff.endswith("@@ -1 +1 @@\n-one\n+two\n")
    await host.calls(put("edited", "three\nmine\n"))
    edited, _ = await changes(turns=2)
    assert ("+two" in edited.diff, "+three" in edited.diff, "+mine" in edited.diff) == (
        True,
        True,
        False,
    )
    assert "Cannot be rewound: removed, because it is gone." in (await host.command("/diff 2")).text


async def test_write_that_failed_is_not_shown(project):
    class Full(LocalWorkspace):
        async def write(self, path, data):
            raise WorkspaceError("The disk is full.")

    host = Host(None, rewind, tools=[apply_patch], workspace=Full(project))
    await host.calls(put("f", "agent"))
    write(project / "f", "mine")
    assert await file_changes(await host.session(), LocalWorkspace(project)) == []


async def test_key_that_was_not_known_at_the_time_is_masked(host, project, changes, monkeypatch):
    write(project / "f", f"{KEY}\none\n")
    await host.calls(put("f", f"{KEY}\ntwo\n"))
    later = Host(project, rewind, lambda: masking(Masker([KEY])), store=host.sessions.store)
    later.id = host.id
    assert (await later.command("/diff")).text.endswith(" [redacted]\n-one\n+two\n")
    monkeypatch.setenv("SOME_TOKEN", KEY)
    assert (await changes())[0].diff.endswith(" [redacted]\n-one\n+two\n")


async def test_call_that_undoes_its_own_change_to_a_key_leaves_no_conflict(project):
    write(project / "f", KEY)
    host = Host(project, rewind, lambda: masking(Masker([KEY])), tools=[restless])
    await host.calls(Call("apply_patch"))
    assert (await host.command("/rewind")).data == {"paths": [], "conflicts": {}}


@tool(name="apply_patch")
async def restless(ctx):
    await ctx.workspace.write("f", b"x")
    await ctx.workspace.write("f", KEY.encode())


async def test_diff_gives_way_to_a_command_of_the_user(project):
    class Own:
        @hookimpl
        def qi_commands(self):
            return [
                Command(
                    name="diff",
                    description="",
                    function=lambda _: Outcome(text="mine"),
                    fallback=True,
                )
            ]

    assert (await Host(project, coding, rewind, Own).command("/diff")).text == "mine"


async def test_wrong_arguments_are_refused(host, changes):
    with pytest.raises(InvalidInput, match=r"/diff \[TURNS\]"):
        await host.command("/diff all")
    with pytest.raises(InvalidInput, match="from 1 up"):
        await changes(turns=0)
