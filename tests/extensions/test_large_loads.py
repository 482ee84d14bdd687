"""Large files, sessions and backlogs are handled in parts, which must not show in the outcome."""

import asyncio
import random
import resource
from contextlib import AsyncExitStack

import pytest
from support.provider import says

from qi_core import Context, Runtime, Sessions, TextDelta, tool
from qi_core.errors import ModelError, StoreError
from qi_core.events import ThinkingDelta, ToolProgress
from qi_core.extensions import coding
from qi_core.extensions._coding import editing
from qi_core.extensions._shared import text as file_text
from qi_core.models import ChatCompletions
from qi_core.stores import JsonlStore, SqliteStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import LocalWorkspace, _local

PIECES = [b"a", b"b", b"\n", b"\r\n", b"\r", "é".encode(), "中".encode(), b"\xef\xbb\xbf", b"\xe4"]


def samples(count=2000):
    chance = random.Random(0)
    return [b"".join(chance.choices(PIECES, k=chance.randrange(14))) for _ in range(count)]


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_lines_are_the_same_wherever_a_block_ends(monkeypatch, size):
    monkeypatch.setattr(file_text, "_BLOCK_BYTES", size)
    for data in samples():
        assert [*file_text.iter_lines(data)] == file_text.text_lines(data), data


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_edit_is_the_same_wherever_a_block_ends(monkeypatch, size):
    def outcomes():
        for data in samples():
            for old in (b"a", b"\n", b"a\n", b"\nb", b"aa"):
                starts = editing._find(data, old, may_overlap=False)
                yield editing._line_numbers(data, starts)
                yield editing._replace(data, starts, len(old), b"x\ny")

    whole = [*outcomes()]
    monkeypatch.setattr(file_text, "_BLOCK_BYTES", size)
    assert [*outcomes()] == whole


async def test_large_file_is_read_and_edited_at_its_end(tmp_path):
    (file := tmp_path / "big").write_bytes(
        b"".join(b"%d.\r\n" % number for number in range(1, 100_001))
    )
    model = ScriptedModel(
        Call("edit", {"path": "big", "old_text": "99998.\n99999.", "new_text": "x\ny"}),
        Call("read", {"path": "big", "start_line": 99_997, "end_line": 99_999}),
        "done",
    )
    await Runtime(model=model, cwd=tmp_path, extensions=[coding()]).run("go")
    edited, read = (
        message["content"] for message in model.requests[-1].messages if message["role"] == "tool"
    )
    assert edited == "Edited big at line 99998."
    assert read.startswith("99997.\nx\ny\n\n[Lines 99997-99999 of 100000.")
    assert file.read_bytes().endswith(b"\r\n99997.\r\nx\r\ny\r\n100000.\r\n")


async def test_folder_is_sorted_across_its_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(_local, "_SORT_BATCH", 3)
    for name in (names := [str(number) for number in range(20)]):
        (tmp_path / name).touch()
    assert [entry.name for entry in await LocalWorkspace(tmp_path).list(".")] == sorted(names)


def chain(count):
    said = {"type": "message", "role": "user", "content": 'a "b" \\ {c},\nNULL'}
    return [
        {**said, "id": f"e{number}", "parentId": f"e{number - 1}" if number else None}
        for number in range(count)
    ]


async def create(store, entries):
    await store.create({"type": "session", "version": 2, "id": "long"}, entries, summary={})


async def test_long_session_is_whole_and_forks_whole(store):
    await create(store, entries := chain(5003))
    fork = await Sessions(store).fork("long")
    assert [*map(dict, fork.entries)] == entries
    assert (fork.current, fork.usage().turns) == ("e5002", 5003)
    assert fork.title == 'a "b" \\ {c}, NULL @fork'
    for after in (1, 2500, 5002, 5003, 6000):
        rest = await store.read("long", after=after)
        assert (rest.entries, rest.revision) == (entries[after:], 5003)


async def test_file_that_is_new_to_a_store_is_read_from_any_point(tmp_path):
    await create(JsonlStore(tmp_path), entries := chain(2000))
    for after in (0, 1, 1500, 2000, 2**31 - 1):
        rest = await JsonlStore(tmp_path).read("long", after=after)
        assert (rest.entries, rest.revision) == (entries[after:], 2000)


@pytest.mark.parametrize("size", [0, 2_000_000, 4_000_001])
async def test_blob_comes_back_whole(store, size):
    data = random.Random(0).randbytes(size)
    digest = await store.put_blob("any", data)
    assert await store.put_blob("any", data) == digest
    assert await store.get_blob("any", digest) == data


@pytest.mark.parametrize("kind", [JsonlStore, SqliteStore])
async def test_running_out_of_files_names_the_remedy(tmp_path, kind):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def lease_many(store):
        async with AsyncExitStack() as leases:
            leases.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
            await leases.enter_async_context(store.lease("first"))  # for the imports
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
            for number in range(256):
                await leases.enter_async_context(store.lease(f"s{number}"))

    async with kind(tmp_path / "store") as store:
        with pytest.raises(StoreError, match=r"Too many open files.*ulimit -n"):
            await lease_many(store)


async def test_running_out_of_sockets_names_the_remedy(provider):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    provider.will(says("a"))
    provider.script[0].headers["Connection"] = "close"
    async with Runtime(model=ChatCompletions("small", base_url=provider.url)) as runtime:
        await runtime.run("for the imports")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(ModelError, match=r"Too many open files.*ulimit -n"):
                await runtime.run("go")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_unread_progress_is_bounded_by_its_size_and_comes_again_once_read():
    caught_up = asyncio.Event()

    @tool
    async def chatter(ctx: Context):
        for _ in range(100):
            ctx.progress("x" * 100_000)
        ctx.notify("flooded")
        await caught_up.wait()
        ctx.progress("later")

    sizes = []
    model = ScriptedModel(Call("chatter"), "done")
    async with Runtime(model=model, tools=[chatter]).stream("go") as run:
        async for event in run:
            if isinstance(event, ToolProgress):
                sizes.append(len(event.text))
            elif event.kind == "notice":
                caught_up.set()
    assert sizes == [100_000] * 10 + [len("later")]


async def test_deltas_that_nobody_reads_are_joined_and_none_is_lost():
    thinking, text = (
        " ".join(f"{word}{number}" for number in range(5000)) for word in ("think", "say")
    )
    async with Runtime(model=ScriptedModel(Reply(text, thinking=thinking))).stream("go") as run:
        await run.result()
        events = [event async for event in run]
    assert "".join(event.text for event in events if isinstance(event, ThinkingDelta)) == thinking
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == text
    assert len(events) < 1100
