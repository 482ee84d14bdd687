"""Hundreds of sessions share a few runtimes. No data crosses between them, and nothing leaks."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
from support import said
from support.provider import calls, says

from qi_core import Context, Runtime, Sessions, events, tool
from qi_core.extensions import coding
from qi_core.models import ChatCompletions
from qi_core.stores import JsonlStore, SqliteStore
from qi_core.workspaces import LocalWorkspace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc."),
]

SESSIONS = 500
ENDS = ("completed", "completed", "paused", "aborted")


@tool(approval=True)
async def confirm(ctx: Context):
    return ctx.context


def answer(body):
    """Run a command, have a call approved, and repeat everything that was seen."""
    seen = [
        message["content"].strip()
        for message in body["messages"]
        if message["role"] in ("user", "tool")
    ]
    if len(seen) > 2:
        return says(" ".join([body["model"], *seen]))
    stays = "sleep 600" if "aborted" in seen[0] else ":"
    command = f"echo $WHO $(basename $PWD) $QI_SESSION_ID $QI_MODEL | tee mark; {stays}"
    return calls("bash", command=command) if len(seen) == 1 else calls("confirm")


def held(folder):
    """Count this process's tasks, descriptors and children, and the processes in a folder."""
    gc.collect()
    children = subprocess.check_output(["ps", "--ppid", str(os.getpid())]).splitlines()
    inside = 0
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            inside += link.readlink().is_relative_to(folder)
    return len(asyncio.all_tasks()), len(os.listdir("/proc/self/fd")), len(children), inside


async def one_session(runtime, store, url, folder, end):
    name = folder.name
    folder.mkdir()
    session = await Sessions(store).new(id=name)
    async with ChatCompletions(name, base_url=url) as model:
        workspace = LocalWorkspace(folder, env={"WHO": name})
        options = {"model": model, "workspace": workspace, "context": name}
        approve = None if end == "paused" else lambda call: True
        async with runtime.stream(
            f"{name}:{end}", session=session, approve=approve, **options
        ) as run:
            async for event in run:
                assert event.session_id == name
                if end == "aborted" and isinstance(event, events.ToolProgress):
                    run.abort()
        assert event.status == end
        if end == "paused":
            await session.decide(session.pending[0].id, allow=True)
            await runtime.resume(session, **options)
    assert (folder / "mark").read_text().split() == [name] * 4
    stored = await Sessions(store).open(name)
    if end != "aborted":
        assert said(stored)[-1].split() == [name, f"{name}:{end}", *[name] * 5]
    text = json.dumps([dict(entry) for entry in stored.entries])
    assert text.count("tenant-") == text.count(name)
    return weakref.ref(session)


async def test_five_hundred_sessions_stay_apart_and_leak_nothing(provider, tmp_path):
    provider.answer = answer
    before = held(tmp_path)
    room = asyncio.Semaphore(100)  # This stays under the usual limit of 1,024 descriptors.
    process = os.getcwd(), dict(os.environ)

    async def limited(number, runtime, store):
        async with room:
            folder, end = tmp_path / f"tenant-{number:03}", ENDS[number // 6 % 4]
            return await one_session(runtime, store, provider.url, folder, end)

    async with JsonlStore(tmp_path / "files") as files, SqliteStore(tmp_path / "db") as database:
        runtimes = [Runtime(tools=[confirm], extensions=[coding()]) for _ in range(3)]
        jobs = (limited(n, runtimes[n % 3], [files, database][n % 2]) for n in range(SESSIONS))
        sessions = await asyncio.gather(*jobs)
        await asyncio.sleep(0)
        gc.collect()
        assert [session for session in sessions if session()] == []
        for runtime in runtimes:
            await runtime.aclose()

    async with asyncio.timeout(30):  # The provider's threads need time to close their sockets.
        while any(now > then for now, then in zip(held(tmp_path), before, strict=True)):
            await asyncio.sleep(0.05)
    assert (os.getcwd(), dict(os.environ)) == process
