"""Run a turn, and keep what a power cut would have left of its store at each moment.

Only synced data survives: a file keeps the bytes that it had at its last sync, and a folder keeps
the names that it had at its last sync. So a write changes nothing until a sync follows. An image
of the disk after each sync, and after each run of the tool, therefore covers a cut at every write.

SQLite syncs from C, so a preloaded library intercepts the syncs.
"""

import asyncio
import ctypes
import os
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path

from qi_core import Runtime, tool
from qi_core.extensions import subagents
from qi_core.stores import JsonlStore, SqliteStore
from qi_core.testing import Call, ScriptedModel
from support.wrapping_store import Wrapped

LIBRARY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>

void (*on_sync)(int);

static int notify_and_sync(const char *name, int descriptor) {
    int (*real)(int) = dlsym(RTLD_NEXT, name);
    if (on_sync) on_sync(descriptor);
    return real(descriptor);
}

int fsync(int descriptor) { return notify_and_sync("fsync", descriptor); }
int fdatasync(int descriptor) { return notify_and_sync("fdatasync", descriptor); }
"""

MEMO = "long enough for a blob " * 1000
PROMPTS = ("ask", "ask_to_read", "change", "delegate", "background")


class Disk:
    """Tracks the synced data under `root`, and saves an image of that data after each event."""

    def __init__(self, root, images):
        self.runs = 0
        self._root, self._images = root, images
        self._contents, self._names = {}, {}
        self._lock = threading.Lock()

    def record_sync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}")
        with self._lock:
            if path.is_dir():
                self._names[identify(path)] = names_in(path)
            else:
                # The reader stays open, since closing it would drop SQLite's locks on the file.
                reader = os.open(path, os.O_RDONLY)
                self._contents[identify(path)] = os.pread(reader, os.fstat(reader).st_size, 0)
            self._take_image()

    def record_run(self):
        with self._lock:
            self.runs += 1
            self._take_image()

    def _take_image(self):
        name = f"{len(os.listdir(self._images)):03}-after-{self.runs}"
        self._restore(identify(self._root), self._images / name)

    def _restore(self, file, path):
        if stat.S_ISDIR(file[1]):
            path.mkdir()
            for name, child in self._names.get(file, {}).items():
                self._restore(child, path / name)
        else:
            path.write_bytes(self._contents.get(file, b""))


def identify(path):
    """Return a file's inode and kind. The file is kept open, so that its inode is not reused."""
    status = os.fstat(os.open(path, os.O_PATH))
    return status.st_ino, stat.S_IFMT(status.st_mode)


def names_in(folder):
    names = {}
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):  # another thread has just renamed it
            names[name] = identify(folder / name)
    return names


def reply(request):
    """Pay once, or have a subagent do it, unless the conversation shows that this was tried."""
    prompt = next(m["content"] for m in request.messages if m["content"] in PROMPTS)
    if any(message["role"] == "tool" for message in request.messages):
        return "Done."
    if prompt in ("delegate", "background"):
        terms = {"description": "pay", "run_in_background": prompt == "background"}
        return Call("agent", {"prompt": "change" if prompt == "background" else "ask", **terms})
    return Call(prompt, {"memo": MEMO})


async def finish(kind, root, prompt, on_run):
    """Start the session, or resume what is left of it, and approve every call."""

    def pay(memo: str):
        assert memo == MEMO
        on_run()

    tools = [
        tool(pay, name="ask", approval=True),
        tool(pay, name="ask_to_read", approval=True, read_only=True),
        tool(pay, name="change"),
    ]
    folder = root / "not" / "made" / "yet"
    store = SqliteStore(folder / "a.db") if "sqlite" in kind else JsonlStore(folder)
    runtime = Runtime(
        model=ScriptedModel(*[reply] * 9),
        tools=tools,
        extensions=[subagents()],
        store=Wrapped(store) if "wrapped" in kind else store,
    )
    async with store, runtime:
        session = await runtime.sessions.latest() or runtime.sessions.reserve()
        if not any(entry.starts_turn for entry in session.entries):
            await runtime.run(prompt, session=session, wait_for_subagents=True)
        for _ in range(3):
            for call in session.pending:
                await session.decide(call.id, allow=True)
            if session.branch()[-1].get("content") != "Done.":
                await runtime.resume(session)
        for entry in session.entries:
            for digest in entry.get("qi_core", {}).get("blobs", ()):
                assert await store.get_blob(session.id, digest) is not None


if __name__ == "__main__":
    kind, root, images, prompt = sys.argv[1:]
    disk = Disk(Path(root), Path(images))
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(disk.record_sync)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), "on_sync")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    asyncio.run(finish(kind, Path(root), prompt, disk.record_run))
    hook.value = None
