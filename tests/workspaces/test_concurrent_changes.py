"""Changes of one file take turns, and a failure or a kill leaves the old content or the new."""

import asyncio
import os
import resource
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import results, use, wait_until, write
from support.restarting_host import Host

from qi_core import Runtime, workspaces
from qi_core.errors import InvalidInput, WorkspaceError
from qi_core.extensions import coding, rewind, rewind_files, session_commands
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import LocalWorkspace

EDITS = 10


class Minimal:
    """A third-party workspace: only the required members, and errors that have no cause."""

    def __init__(self, root):
        self._local, self.root = LocalWorkspace(root), str(root)

    def __getattr__(self, name):
        if name not in ("resolve", "read", "write", "remove", "list", "run"):
            raise AttributeError(name)

        async def call(*arguments, **options):
            await asyncio.sleep(0)
            try:
                return await getattr(self._local, name)(*arguments, **options)
            except WorkspaceError as error:
                raise WorkspaceError(str(error)) from None

        return call


def lines(word, editors):
    return "".join(f"{word} {who}.{number};\n" for who in range(editors) for number in range(EDITS))


async def run_calls(workspace, calls):
    model = ScriptedModel(Reply(calls=calls), "done")
    async with Runtime(
        model=model, workspace=workspace, extensions=[coding(), rewind()]
    ) as runtime:
        return results((await runtime.run("go")).session)


async def edit_own_lines(workspace, path, who):
    texts = [(f"old {who}.{number};", f"new {who}.{number};") for number in range(EDITS)]
    calls = [Call("edit", {"path": path, "old_text": old, "new_text": new}) for old, new in texts]
    assert [text[:6] for text in await run_calls(workspace, calls)] == ["Edited"] * EDITS


@pytest.mark.parametrize("in_threads", [False, True])
async def test_every_edit_is_kept_by_whatever_way_the_file_is_reached(project, in_threads):
    file = write(project / "sub/f", lines("old", 4))
    (project / "link").symlink_to("sub/f")
    editors = [
        edit_own_lines(LocalWorkspace(project), "sub/f", 0),
        edit_own_lines(LocalWorkspace(project / "sub"), "f", 1),
        edit_own_lines(Minimal(project), "link", 2),
        edit_own_lines(Minimal(project), str(file), 3),
    ]
    if in_threads:
        with ThreadPoolExecutor(len(editors)) as pool:
            [*pool.map(asyncio.run, editors)]
    else:
        await asyncio.gather(*editors)
    assert file.read_text() == lines("new", 4)
    assert sorted(path.name for path in project.rglob("*")) == ["f", "link", "sub"]


async def test_every_edit_is_kept_through_hard_links_in_two_folders(project):
    file = write(project / "sub/f", lines("old", 2))
    (project / "other").hardlink_to(file)
    workspace = LocalWorkspace(project)
    await asyncio.gather(
        edit_own_lines(workspace, "sub/f", 0), edit_own_lines(workspace, "other", 1)
    )
    assert (file.read_text(), file.samefile(project / "other")) == (lines("new", 2), True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LocalWorkspace", "Minimal"])
def test_every_edit_is_kept_across_processes(project, tmp_path, kind):
    file = write(project / "f", lines("old", 3))
    program = f"""
import asyncio, sys
from workspaces.test_concurrent_changes import *
print(flush=True), sys.stdin.read()
asyncio.run(edit_own_lines({kind}({str(project)!r}), "f", int(sys.argv[1])))
"""
    editors = []
    for who in range(3):
        # As in containers that share only the project.
        temporary = tmp_path / f"temporary-{who if kind == 'LocalWorkspace' else 0}"
        temporary.mkdir(exist_ok=True)
        env = {**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": str(Path(__file__).parents[1])}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        editors.append(
            subprocess.Popen([sys.executable, "-c", program, str(who)], env=env, **pipes)
        )
    for editor in editors:
        with editor.stdout:
            editor.stdout.readline()
    for editor in editors:
        editor.stdin.close()
    assert [editor.wait() for editor in editors] == [0, 0, 0]
    assert file.read_text() == lines("new", 3)
    assert [*tmp_path.glob("temporary-*/*")] == []


async def test_minimal_workspace_tells_a_new_file_from_one_that_it_cannot_read(project):
    write(project / "f", "text")
    calls = [Call("write", {"path": path, "content": "x"}) for path in ("a/b/c", "f/g", "a")]
    new, below_file, folder = await run_calls(Minimal(project), calls)
    assert new == "Wrote 1 bytes to a/b/c."
    assert ("Not a directory" in below_file, "is a folder" in folder) == (True, True)


async def test_save_by_an_editor_in_the_middle_of_an_edit_is_kept(project):
    class SavesMeanwhile(MemoryStore):
        async def put_blob(self, id, data):
            file.write_text("one, and the user's")
            return await super().put_blob(id, data)

    file = write(project / "f", "one")
    host = Host(project, coding, rewind, store=SavesMeanwhile())
    assert "another program" in await host.call("edit", path="f", old_text="one", new_text="two")
    assert (file.read_text(), os.listdir(project)) == ("one, and the user's", ["f"])


async def test_change_in_the_middle_of_a_rewind_is_kept(project):
    class SavesMeanwhile(LocalWorkspace):
        async def remove(self, path):
            await super().remove(path)
            write(project / "b", "the user's")

    host = Host(project, coding, rewind)
    await host.calls(*(Call("write", {"path": path, "content": "new"}) for path in "ab"))
    with pytest.raises(WorkspaceError, match="b was changed during the rewind"):
        await rewind_files(await host.session(), SavesMeanwhile(project))
    assert (project / "b").read_text() == "the user's"


@pytest.mark.parametrize("linked", [False, True])
async def test_write_that_fails_partway_leaves_the_old_content(project, linked):
    file = write(project / "f", "old\n" * 5000)
    if linked:
        (project / "g").hardlink_to(file)
    names, limits = sorted(os.listdir(project)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(WorkspaceError, match="too large"):
            await LocalWorkspace(project).write("f", b"new\n" * 4000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (file.read_text() == "old\n" * 5000, sorted(os.listdir(project))) == (True, names)


@pytest.mark.slow
@pytest.mark.parametrize("linked", [False, True])
def test_kill_in_a_write_leaves_the_old_content_or_the_new(project, tmp_path, linked):
    size = 30_000_000
    (file := project / "f").write_bytes(b"a" * size)
    if linked:
        (project / "g").hardlink_to(file)
    program = f"""
import asyncio
from qi_core.workspaces import LocalWorkspace
asyncio.run(LocalWorkspace({str(project)!r}).write("f", b"b" * {size - 1}))
"""
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], env=env, process_group=0) as writer:
        while writer.poll() is None:
            with open(file, "rb", buffering=0) as stream:
                if stream.read(1) == b"b":
                    os.killpg(writer.pid, signal.SIGKILL)
                    break
            time.sleep(0.0002)
    wait_until(lambda: not [*tmp_path.glob("qi-write-*")])
    assert [path.read_bytes() == b"b" * (size - 1) for path in project.iterdir()] == [True] * (
        1 + linked
    )


async def test_owner_mode_and_extended_attributes_are_kept(project):
    file = write(project / "f", "old")
    if os.geteuid() == 0:
        os.chown(file, 1234, 4321)
    file.chmod(0o2750)
    has_attributes = hasattr(os, "setxattr")
    try:
        os.setxattr(file, "user.origin", b"here")
    except (AttributeError, OSError):
        has_attributes = False
    before = file.stat()
    await use(project, "edit", path="f", old_text="old", new_text="new")
    after = file.stat()
    assert (file.read_text(), after.st_mode) == ("new", before.st_mode)
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)
    assert not has_attributes or os.getxattr(file, "user.origin") == b"here"


@pytest.mark.parametrize("missing", ["O_TMPFILE", "link"])
async def test_write_works_where_unnamed_files_do_not(project, monkeypatch, missing):
    def refuse(*arguments, **options):
        raise PermissionError

    file = write(project / "f", "old")
    file.chmod(0o640)
    if missing == "link":
        monkeypatch.setattr(os, "link", refuse)
    else:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    await LocalWorkspace(project).write("f", b"new")
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", 0o640)
    assert os.listdir(project) == ["f"]


async def test_permissions_of_the_file_decide_and_not_those_of_its_folder(project):
    write(project / "locked", "old").chmod(0o444)
    write(project / "shut/open", "old").parent.chmod(0o555)
    for path in ("locked", "shut/open"):
        await use(project, "write", path=path, content="new")
    (project / "shut").chmod(0o755)
    assert (project / "locked").read_text() == ("new" if os.geteuid() == 0 else "old")
    assert (project / "shut/open").read_text() == "new"


def test_replace_file_makes_a_private_file_and_can_require_the_old_content(project):
    file = project / "new/f"
    workspaces.replace_file(file, b"one", expected=b"", private=True)
    with pytest.raises(OSError, match="just changed"):
        workspaces.replace_file(file, b"two", expected=b"other")
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"one", 0o600)
    assert os.listdir(file.parent) == ["f"]


async def test_replace_file_waits_for_a_change_that_is_under_way(project):
    file, workspace = write(project / "f", "old"), LocalWorkspace(project)
    async with workspaces.locked_file(workspace, "f", limit=10) as old:
        export = asyncio.create_task(asyncio.to_thread(workspaces.replace_file, file, b"export"))
        await asyncio.sleep(0.05)
        await workspace.write("f", old + b", edited")
    await export
    assert file.read_text() == "export"


async def test_export_that_fails_partway_leaves_the_older_one(project):
    file, host = write(project / "out.md", "the older export"), Host(project, session_commands)
    await host.run("long " * 5000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(InvalidInput, match="too large"):
            await host.command("/sessions export --out out.md --force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (file.read_text()[:50], os.listdir(project)) == ("the older export", ["out.md"])


async def test_two_files_of_one_folder_can_be_locked_together(project):
    workspace = LocalWorkspace(project)
    async with (
        asyncio.timeout(20),
        workspaces.locked_file(workspace, "a", limit=9),
        workspaces.locked_file(workspace, "b", limit=9),
    ):
        await workspace.write("a", b"1")
        await workspace.write("b", b"2")
    assert [(project / name).read_text() for name in "ab"] == ["1", "2"]


async def test_write_says_so_if_keeping_the_line_ends_undid_its_change(project):
    (project / "run.sh").write_bytes(b"echo hi\r\n")
    assert (
        "Nothing changed"
        in (await use(project, "write", path="run.sh", content="echo hi\n"))["seen"]
    )
