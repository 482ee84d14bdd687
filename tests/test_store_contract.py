"""What every `SessionStore` promises."""

import asyncio
import hashlib

import pytest

from qi_core.errors import Conflict, InvalidInput, SessionBusy, SessionExists, SessionNotFound
from qi_core.stores import Query


def header(id, **more):
    return {"type": "session", "version": 2, "id": id, "title": "", **more}


def entry(number, text="hello"):
    parent = f"e{number - 1}" if number else None
    return {"type": "message", "id": f"e{number}", "parentId": parent, "content": text}


async def create(store, id, *entries, **more):
    await store.create(header(id, **more), entries, summary={})


async def listed(store, **filters):
    return [item.id for item in (await store.list(Query(**filters))).items]


async def test_what_goes_in_comes_back(store):
    hostile = entry(1, 'nul\0 \u2028\u2029\x85\r\n 𠮷 " \\ \x1b[2J')
    await create(store, "a", entry(0), unknown={"kept": [1]})
    await store.append("a", [hostile, entry(2)], expect=1, summary={})
    snapshot = await store.read("a")
    assert snapshot.header == header("a", unknown={"kept": [1]})
    assert list(snapshot.entries) == [entry(0), hostile, entry(2)]
    assert (snapshot.revision, list(snapshot.damage)) == (3, [])


async def test_read_after_gives_only_the_rest(store):
    await create(store, "a", entry(0), entry(1))
    assert list((await store.read("a", after=1)).entries) == [entry(1)]
    snapshot = await store.read("a", after=2)
    assert (list(snapshot.entries), snapshot.revision) == ([], 2)


async def test_no_object_is_shared_with_a_caller(store):
    given = entry(0)
    await create(store, "a", given)
    given["content"] = "changed"
    (await store.read("a")).entries[0]["content"] = "changed"
    assert list((await store.read("a")).entries) == [entry(0)]


async def test_create_never_overwrites(store):
    outcomes = await asyncio.gather(
        *(create(store, "a", entry(0, str(n))) for n in range(5)), return_exceptions=True
    )
    assert sum(isinstance(outcome, SessionExists) for outcome in outcomes) == 4
    assert list((await store.read("a")).entries) == [entry(0, str(outcomes.index(None)))]


@pytest.mark.parametrize("expect", [0, 2])
async def test_append_at_the_wrong_revision_adds_nothing(store, expect):
    await create(store, "a", entry(0))
    with pytest.raises(Conflict):
        await store.append("a", [entry(1)], expect=expect, summary={})
    assert (await store.read("a")).revision == 1


async def test_unknown_id(store):
    await create(store, "ab")
    for operation in (
        store.read("a"),
        store.append("a", [entry(0)], expect=0, summary={}),
        store.update("a", {"title": "t"}),
        store.delete("a"),
    ):
        with pytest.raises(SessionNotFound):
            await operation


@pytest.mark.parametrize("id", ["../a", "a/b", "a..b", "", ".a", "a\n", "a" * 129])
async def test_id_that_could_be_a_path(store, id):
    for operation in (create(store, id), store.read(id), store.put_blob(id, b"x")):
        with pytest.raises(InvalidInput):
            await operation


async def test_update_merges_removes_and_keeps_revision_and_order(store):
    await create(store, "a", entry(0), tags=["x"], cwd="/p")
    await create(store, "b")
    assert await store.update("a", {"title": "t", "tags": None}) == header("a", title="t", cwd="/p")
    snapshot = await store.read("a")
    assert (snapshot.header["title"], snapshot.revision) == ("t", 1)
    assert await listed(store) == ["b", "a"]
    with pytest.raises(InvalidInput):
        await store.update("a", {"id": "c"})


async def test_update_only_if(store):
    await create(store, "a")
    assert (await store.update("a", {"cwd": "/one"}, only_if={"cwd": None}))["cwd"] == "/one"
    assert (await store.update("a", {"cwd": "/two"}, only_if={"cwd": None}))["cwd"] == "/one"


async def test_update_loses_no_concurrent_append(store):
    await create(store, "a")

    async def append():
        async with store.lease("a"):
            for number in range(60):
                await store.append("a", [entry(number)], expect=number, summary={})
                await asyncio.sleep(0.001)

    await asyncio.gather(append(), *(store.update("a", {f"k{n}": n}) for n in range(15)))
    snapshot = await store.read("a")
    assert list(snapshot.entries) == [entry(number) for number in range(60)]
    assert snapshot.header == header("a", **{f"k{n}": n for n in range(15)})


async def test_list_orders_by_last_append_and_gives_the_summary(store):
    for id in "abc":
        await create(store, id)
    await store.append("a", [entry(0)], expect=0, summary={"opaque": 1})
    page = await store.list(Query())
    assert [item.id for item in page.items] == ["a", "c", "b"]
    assert (page.items[0].summary, page.cursor) == ({"opaque": 1}, None)


async def test_list_pages_without_gaps_or_repeats(store):
    for number in range(7):
        await create(store, f"s{number}")
    seen, cursor = [], None
    for size in (3, 3, 1):
        page = await store.list(Query(limit=3, cursor=cursor))
        assert len(page.items) == size
        seen, cursor = seen + [item.id for item in page.items], page.cursor
    assert (seen, cursor) == ([f"s{number}" for number in reversed(range(7))], None)


async def test_list_filters(store):
    await create(store, "here", cwd="/p")
    await create(store, "there", cwd="/q")
    await create(store, "child", owner="here")
    await create(store, "gone", entry(0))
    await store.update("gone", {"trashed_at": "2026-01-01T00:00:00+00:00"})
    assert await listed(store) == ["there", "here"]
    assert await listed(store, cwd="/p") == ["here"]
    assert await listed(store, prefix="th") == ["there"]
    assert await listed(store, owner="here") == ["child"]
    assert await listed(store, trashed=True) == ["gone"]
    await store.update("gone", {"trashed_at": None})
    assert await listed(store, prefix="g") == ["gone"]


async def test_one_lease_at_a_time_even_before_the_session_exists(store):
    async with store.lease("a"), store.lease("b"):
        with pytest.raises(SessionBusy):
            await store.lease("a").__aenter__()
        assert await listed(store) == []
    with pytest.raises(KeyError):
        async with store.lease("a"):
            raise KeyError
    async with store.lease("a"):
        await create(store, "a")


async def test_blobs_belong_to_a_session_and_go_with_it(store):
    digest = await store.put_blob("a", b"\0bytes")
    assert digest == hashlib.sha256(b"\0bytes").hexdigest()
    await create(store, "a")
    assert await store.get_blob("a", digest) == b"\0bytes"
    assert await store.get_blob("b", digest) is None
    assert await store.get_blob("b", f"../a/{digest}") is None
    await store.delete("a")
    assert (await store.get_blob("a", digest), await listed(store)) == (None, [])


async def test_delete_takes_the_blobs_of_a_session_that_was_never_created(store):
    digest = await store.put_blob("a", b"bytes")
    with pytest.raises(SessionNotFound):
        await store.delete("a")
    assert await store.get_blob("a", digest) is None
