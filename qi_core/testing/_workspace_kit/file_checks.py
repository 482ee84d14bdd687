"""The checks of a workspace's file operations and of its optional members."""

import asyncio
import posixpath
import random
from contextlib import suppress

from qi_core.testing._store_kit.rig import require
from qi_core.testing._workspace_kit.rig import AWKWARD_TEXTS, Rig
from qi_core.workspaces import locked_file


async def check_root(rig: Rig) -> None:
    root = rig.workspace.root
    require("The root is an absolute path", isinstance(root, str) and posixpath.isabs(root))
    await rig.workspace.write(posixpath.join(root, "a"), b"text")
    require("A path may be absolute or relative", await rig.read("a"), b"text")
    require("Commands start in the root", await rig.sh('cat a "$1/a"', root), b"texttext")


async def check_what_is_written_comes_back(rig: Rig) -> None:
    large = random.Random(0).randbytes(300_000)
    for data in (large, b"-n %s \\0 '\r\n\n\n", bytes(range(256)), b"\0" + b"1", b""):
        await rig.workspace.write("new/folders/file", data)
        require("Any bytes come back", await rig.read("new/folders/file"), data)
    require("A write leaves no other file", await rig.names("new/folders"), ["file"])
    await rig.sh("printf changed > new/folders/file")
    require("A read sees a command's change", await rig.read("new/folders/file"), b"changed")


async def check_paths_stay_text(rig: Rig) -> None:
    for name in (*AWKWARD_TEXTS, "./~"):
        path = f"{name}/{posixpath.basename(name)}"
        await rig.workspace.write(path, name.encode())
        require("A file may have any name", await rig.read(path), name.encode())
        resolved = await rig.workspace.resolve(path)
        require("Any name resolves to itself", resolved, path.removeprefix("./"))
        require("Any name is listed", await rig.names(name), [posixpath.basename(name)])
        await rig.workspace.remove(path)
    require("No name is interpreted", await rig.names(), sorted([*AWKWARD_TEXTS, "~"]))
    await rig.refused("A path cannot have a NUL", rig.workspace.write("a\0b", b""))


async def check_names_that_are_not_utf8(rig: Rig) -> None:
    code, _ = await rig.run(["sh", "-c", r"""printf text > "$(printf 'a\377')" """])
    if code:
        return  # The file system does not allow such a name.
    [name] = await rig.names()
    require("Every listed file can be read", await rig.read(name), b"text")
    await rig.workspace.remove(name)
    require("Every listed file can be removed", await rig.names(), [])


async def check_read_limit(rig: Rig) -> None:
    await rig.workspace.write("a", b"12345")
    require("A file may be as large as the limit", await rig.workspace.read("a", limit=5), b"12345")
    await rig.refused("A larger file is an error", rig.workspace.read("a", limit=4))


async def check_failures_are_workspace_errors(rig: Rig) -> None:
    await rig.sh("mkdir folder; touch file; mkfifo pipe; ln -s loop loop")
    for path in ("missing", "missing/a", "file/a", "folder", "pipe", "loop"):
        await rig.refused(f"Only a regular file can be read, not {path}", rig.read(path))
    for path in ("folder", "file/a", "pipe"):
        await rig.refused(f"{path} cannot be written", rig.workspace.write(path, b"text"))
    for path in ("missing", "file"):
        await rig.refused(f"Only a folder can be listed, not {path}", rig.workspace.list(path))
    await rig.refused("What is missing cannot be removed", rig.workspace.remove("missing"))
    require("A failure changes nothing", await rig.names(), ["file", "folder", "loop", "pipe"])


async def check_resolve(rig: Rig) -> None:
    await rig.sh(
        'mkdir -p a/b; ln -s a/b folder; ln -s ../../folder/new a/b/up; ln -s "$1/a" absolute; '
        'ln -s "$2" odd',
        rig.workspace.root,
        "a -> b\n",
    )
    for path, expected in {
        ".": ".",
        rig.workspace.root: ".",
        "./a//b/": "a/b",
        "missing/file": "missing/file",
        "folder/file": "a/b/file",
        "folder/..": "a",
        "folder/up": "a/b/new",
        "absolute/b": "a/b",
        "odd": "a -> b\n",
    }.items():
        resolved = await rig.workspace.resolve(path)
        require(f"{path} resolves with its links followed", resolved, expected)


async def check_paths_cannot_lead_outside(rig: Rig) -> None:
    workspace = rig.workspace
    # This name starts with the root's, which a comparison of prefixes would let through.
    sibling = f"{posixpath.basename(workspace.root)}-qi-check"
    await rig.sh('ln -s .. up; ln -s "../$1" out; ln -s "$(command -v sh)" shell', sibling)
    for path in (f"../{sibling}", f"{workspace.root}-qi-check", f"up/{sibling}", "out"):
        await rig.refused(f"{path} cannot be resolved", workspace.resolve(path))
        await rig.refused(f"{path} cannot be written", workspace.write(path, b"text"))
    await rig.refused("A link does not let a read out", rig.read("shell"))
    for path in ("..", "up"):
        await rig.refused(f"{path} cannot be listed", workspace.list(path))
    # In a sandbox this may fail, or make a folder that only commands see.
    await rig.run(["mkdir", f"../{sibling}"])
    try:
        await rig.refused("A link does not let a removal out", workspace.remove(f"up/{sibling}"))
    finally:
        await rig.run(["rmdir", f"../{sibling}"])


async def check_write_keeps_the_mode(rig: Rig) -> None:
    await rig.sh("touch program secret; chmod 751 program; chmod 600 secret")
    for name, mode in (("program", b"-rwxr-x--x"), ("secret", b"-rw-------")):
        await rig.workspace.write(name, b"new")
        require("A write keeps the mode", (await rig.sh('ls -l "$1"', name))[:10], mode)


async def check_write_keeps_links(rig: Rig) -> None:
    await rig.sh("echo the old text > a; ln -s a soft; ln -s missing dangling")
    await rig.workspace.write("soft", b"through a link")
    await rig.workspace.write("dangling", b"!")
    require("A write follows a link", await rig.sh("cat a missing"), b"through a link!")
    await rig.sh("test -L soft; test -L dangling; ln a hard")
    await rig.workspace.write("hard", b"short")
    require("A write keeps hard links", await rig.sh("cat a hard"), b"shortshort")


async def check_interrupted_write_leaves_no_mixture(rig: Rig) -> None:
    versions = [b"old\n" * 100_000, b"new text\n" * 100_000]
    for delay in (0, 0.002, 0.01, 0.05):
        await rig.workspace.write("a", versions[0])
        with suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await rig.workspace.write("a", versions[1])
        require("A cancelled write leaves the old or the new", await rig.read("a") in versions)


async def check_remove(rig: Rig) -> None:
    await rig.sh(
        "mkdir empty full; touch file full/kept; "
        "ln -s full to-folder; ln -s full/kept to-file; ln -s missing dangling; ln -s .. outside"
    )
    for path in ("file", "empty", "to-folder", "to-file", "dangling", "outside"):
        await rig.workspace.remove(path)
    require("Files, empty folders and links are removed", await rig.names(), ["full"])
    await rig.refused("A folder with files is not removed", rig.workspace.remove("full"))
    require("A link's target stays", await rig.names("full"), ["kept"])
    await rig.sh("rm -r full")
    await rig.refused("The root is not removed", rig.workspace.remove("."))


async def check_list(rig: Rig) -> None:
    require("An empty folder has no items", await rig.names(), [])
    await rig.sh("mkdir d; touch b B .a ..a d/x; ln -s d link; ln -s no dangling; mkfifo pipe")
    kinds = {"d": "folder", "link": "link", "dangling": "link", "pipe": "other"}
    kinds |= dict.fromkeys(("b", ".a", "..a"), "file")
    items = [(item.name, item.kind) for item in await rig.workspace.list(".")]
    require("Items are sorted by name", items, sorted(items))
    # Some file systems take B and b for one name.
    listed = {name.lower(): kind for name, kind in items}
    require("Every item is listed with its kind, and no link is followed", listed, kinds)
    require("A folder can be listed through a link", await rig.names("link"), ["x"])


async def check_locked_changes_are_not_lost(rig: Rig) -> None:
    async def add_line() -> None:
        workspace = rig.new_workspace()
        async with locked_file(workspace, "new/log", limit=1000) as old:
            await workspace.write("new/log", (old or b"") + b"line\n")

    await asyncio.gather(*(add_line() for _ in range(3)))
    require("Changes under locked_file all count", await rig.read("new/log"), b"line\n" * 3)


async def check_optional_lock_file(rig: Rig) -> None:
    if not hasattr(rig.workspace, "lock_file"):
        return
    await rig.sh("touch a; ln -s a link")
    holders = 0

    async def hold(path: str, *, fail: bool = False) -> None:
        nonlocal holders
        with suppress(InterruptedError):
            async with getattr(rig.new_workspace(), "lock_file")(path):  # noqa: B009
                holders += 1
                await asyncio.sleep(0.1)
                require("A file's lock has one holder at a time, under any name", holders, 1)
                holders -= 1
                if fail:
                    raise InterruptedError

    all_holders = asyncio.gather(hold("a", fail=True), hold("./a"), hold("link"))
    await rig.soon("A lock is released when its block ends or raises", all_holders)
    require("A lock leaves nothing in the project", await rig.names(), ["a", "link"])


async def check_optional_confinement(rig: Rig) -> None:
    words = getattr(rig.workspace, "confinement", [])
    is_list = isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)
    require("The confinement is a list of words", is_list)
    again = getattr(rig.new_workspace(), "confinement", [])
    require("The confinement is the same each time, so that a turn can resume", {*again}, {*words})
