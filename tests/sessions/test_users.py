"""A service keeps its users' sessions apart with metadata, on our stores and on anyone's."""

import asyncio
import base64
import copy
import enum
import json
import pickle
import random
import subprocess
import sys
import uuid
from datetime import timedelta

import attrs
import pytest
from support import DATA, LONG, ids, talk, write
from support.subagents import Cast, agent, only_child, runtime_for
from support.wrapping_store import Wrapped

from qi_core import Context, Runtime, Sessions, tool
from qi_core.errors import (
    InvalidInput,
    LimitExceeded,
    QiError,
    SessionBusy,
    SessionNotFound,
    StoreError,
)
from qi_core.extensions import session_commands
from qi_core.stores import JsonlStore, MemoryStore, Query, SqliteStore
from qi_core.testing import Call, ScriptedModel, store_checks

ANN, BOB = {"user": "ann"}, {"user": "bob"}


@pytest.fixture
def sessions(store):
    return Sessions(store)


async def pause(session):
    pay = tool(lambda: "Paid.", name="pay", approval=True)
    async with Runtime(model=ScriptedModel(Call("pay")), tools=[pay]) as runtime:
        assert (await runtime.run("Pay it", session=session)).status == "paused"
    return session


async def error_of(operation):
    with pytest.raises(QiError) as caught:
        await operation
    return type(caught.value), str(caught.value), caught.value.__context__


# Keeping metadata


async def test_metadata_is_stored_with_the_session_and_is_read_only(sessions):
    plan = enum.StrEnum("Plan", ["pro"])
    given = {"user": "ann", "seat": 3, "trial": False, "plan": plan.pro}
    reserved = sessions.reserve(id="a", metadata=given)
    given["user"] = "bob"
    await talk(reserved, "q", "a")
    [info] = (await sessions.list()).items
    expected = {"user": "ann", "seat": 3, "trial": False, "plan": "pro"}
    for metadata in (reserved.metadata, (await sessions.open("a")).metadata, info.metadata):
        assert json.dumps(metadata) == json.dumps(expected)
        with pytest.raises(TypeError, match="set_metadata"):
            metadata["user"] = "bob"
    assert json.loads(json.dumps(info.to_dict()))["metadata"] == expected
    assert {pickle.loads(pickle.dumps(info)), copy.deepcopy(info)} == {await sessions.info("a")}


async def test_set_metadata_merges_while_a_turn_runs(sessions, factory):
    session = await sessions.new(metadata={**ANN, "draft": True})

    async def reply(request):
        async with factory() as other:
            await Sessions(other).set_metadata(session.id, {"draft": None, "stars": 1})
        await sessions.set_metadata(session, {"folder": "work"})
        return "Done."

    await Runtime(model=ScriptedModel(reply)).run("go", session=session)
    assert session.metadata == {**ANN, "stars": 1, "folder": "work"}
    assert await ids(sessions.list(metadata=session.metadata)) == [session.id]
    assert await ids(sessions.list(metadata={"draft": True})) == []


async def test_a_change_from_1_to_true_is_not_lost_to_a_concurrent_change():
    class Interrupted(MemoryStore):
        async def update(self, id, changes, *, only_if=None):
            if others:
                await Sessions(self).set_metadata(id, others.pop())
            return await super().update(id, changes, only_if=only_if)

    others, sessions = [], Sessions(Interrupted())
    session = await sessions.new(metadata={"flag": 1})
    others.append({"flag": True})
    await sessions.set_metadata(session, ANN)
    assert json.dumps(session.metadata) == '{"flag": true, "user": "ann"}'


@pytest.mark.parametrize(
    ("metadata", "error", "words"),
    [
        ({"user": None}, InvalidInput, "'user' is None"),
        ({"user": uuid.UUID(int=1)}, InvalidInput, "UUID.*str"),
        ({"user": 1.0}, InvalidInput, "float"),
        ({"user": ["ann"]}, InvalidInput, "list"),
        ({"user": "\ud800"}, InvalidInput, "surrogate"),
        ({1: "ann"}, InvalidInput, "not a metadata key"),
        ({"": "ann"}, InvalidInput, "not a metadata key"),
        ("ann", InvalidInput, "Give a dict"),
        ({"user": 2**63}, LimitExceeded, "64 bits"),
        ({"user": "x" * 1025}, LimitExceeded, "1,024"),
        ({"x" * 129: 1}, LimitExceeded, "128"),
        ({f"k{n}": n for n in range(33)}, LimitExceeded, "32 keys"),
    ],
)
async def test_bad_metadata_is_refused_and_never_means_everyone(metadata, error, words):
    sessions = Sessions(MemoryStore())
    await sessions.new(id="a", metadata=ANN)
    for method, *arguments in [
        [sessions.new],
        [sessions.list],
        [sessions.latest],
        [sessions.purge],
        [sessions.delete_all],
        [sessions.search, "q"],
        [sessions.open, "a"],
        [sessions.open_or_create, "b"],
        [sessions.import_file, DATA / "format-1/paused.jsonl"],
    ]:
        with pytest.raises(error, match=words):
            await method(*arguments, metadata=metadata)
    assert await ids(sessions.list()) == ["a"]


async def test_the_limit_on_keys_covers_what_is_merged():
    sessions = Sessions(MemoryStore())
    session = await sessions.new(metadata={f"k{n}": n for n in range(32)})
    with pytest.raises(LimitExceeded, match="32 keys"):
        await sessions.set_metadata(session, ANN)
    await sessions.set_metadata(session, {**ANN, "k0": None})
    assert (len(session.metadata), session.metadata["user"]) == (32, "ann")


async def test_odd_metadata_in_a_foreign_header_is_nobodys(store, sessions):
    odd = [{"metadata": ANN}, {"metadata": 3}, {"qi_core_metadata": ["ann"]}]
    odd += [{"qi_core_metadata": text} for text in ("ann", '["ann"]')]
    for number, fields in enumerate([*odd, {"qi_core_metadata": '{"user":["ann"],"n":1.5}'}]):
        await store.create({"type": "session", "id": f"s{number}", **fields}, [], summary={})
    assert [info.metadata for info in (await sessions.list()).items] == [{}] * 6
    assert await ids(sessions.list(metadata=ANN)) == []
    await sessions.set_metadata("s0", BOB)
    assert (await store.read("s0")).header["metadata"] == ANN
    assert await ids(sessions.list(metadata=BOB)) == ["s0"]


async def test_what_is_made_from_a_session_stays_its_users(sessions, tmp_path):
    stale = await talk(await sessions.new(id="a", metadata=BOB), "q", "a")
    await sessions.set_metadata("a", ANN)
    made = [await sessions.fork(stale), await sessions.clone(stale)]
    for format in ("json", "jsonl"):
        write(tmp_path / "export", await sessions.export("a", format=format))
        made.append(await sessions.import_file(tmp_path / "export", id=format))
    assert {*await ids(sessions.list(metadata=ANN))} == {"a", *(session.id for session in made)}
    await sessions.copy("a", to=(other := MemoryStore()))
    await sessions.set_metadata("a", {"stars": 1})
    await sessions.copy(await talk(stale, "q2", "a2"), to=other)
    [info] = (await Sessions(other).list(metadata=ANN)).items
    assert info.turns == 2


@pytest.mark.parametrize("metadata", [BOB, {}])
async def test_a_fork_or_a_clone_can_be_another_users(metadata):
    sessions = Sessions(MemoryStore())
    await sessions.new(id="a", metadata={**ANN, "tenant": "acme"})
    for method in (sessions.fork, sessions.clone):
        assert (await method("a", metadata=metadata)).metadata == metadata


async def test_an_empty_filter_or_scope_is_refused():
    sessions = Sessions(MemoryStore())
    await sessions.new(id="a", metadata=BOB)
    for method, *arguments in [
        *[[method] for method in (sessions.list, sessions.latest, sessions.purge)],
        *[[method, "a"] for method in (sessions.search, sessions.open, sessions.open_or_create)],
    ]:
        with pytest.raises(InvalidInput, match="every session"):
            await method(*arguments, metadata={})
    with pytest.raises(InvalidInput, match="every session"):
        Sessions(sessions.store, metadata={})
    with pytest.raises(InvalidInput, match="Give a dict"):
        await sessions.delete_all(metadata=None)
    for filters in ({}, {"metadata": BOB}):
        assert await ids(sessions.list(cursor="", **filters)) == ["a"]


@pytest.mark.parametrize("metadata", [BOB, {}])
async def test_an_upload_cannot_choose_its_user(metadata, tmp_path):
    source = Sessions(MemoryStore())
    await source.new(id="a", metadata={**ANN, "tenant": "acme"})
    write(tmp_path / "upload", await source.export("a", format="json"))
    imported = await Sessions(MemoryStore()).import_file(tmp_path / "upload", metadata=metadata)
    assert imported.metadata == metadata


async def test_a_subagent_has_its_parents_metadata(store, sessions, project):
    seen = []

    @tool
    async def whose(ctx: Context) -> str:
        seen.append(dict(ctx.session.metadata))
        await sessions.set_metadata(parent, {"stars": 1})
        seen.append(dict(ctx.session.metadata))
        return "ok"

    parent = await sessions.new(metadata=ANN)
    model = Cast(agent("look"), "Done.", look=[Call("whose"), "Looked."])
    async with runtime_for(model, project, tools=[whose], store=store) as runtime:
        await runtime.run("go", session=parent)
    assert seen == [ANN, {**ANN, "stars": 1}]

    await sessions.set_metadata(parent, {**BOB, "stars": None})
    child = (await only_child(parent)).session
    assert child.metadata == (await sessions.info(child.id)).metadata == BOB
    assert (await sessions.open(child.id, metadata=BOB)).metadata == BOB
    assert (await sessions.fork(child.id)).metadata == BOB
    with pytest.raises(SessionNotFound):
        await sessions.open(child.id, metadata=ANN)
    with pytest.raises(InvalidInput, match=f"Change that of {parent.id}"):
        await sessions.set_metadata(child.id, ANN)


# Opening


class OwnWording(MemoryStore):
    async def read(self, id, *, after=0):
        try:
            return await super().read(id, after=after)
        except SessionNotFound:
            raise SessionNotFound("No such row.") from None


@pytest.mark.parametrize("kind", [MemoryStore, OwnWording])
async def test_another_users_session_looks_like_a_missing_one(kind):
    sessions = Sessions(kind())
    missing = await error_of(sessions.open("a", metadata=ANN))
    assert missing[0] is SessionNotFound
    await sessions.new(id="a", title="Secret", metadata=BOB)
    for _ in range(2):
        assert await error_of(sessions.open("a", metadata=ANN)) == missing
        assert await error_of(sessions.open_or_create("a", metadata=ANN)) == missing
        await sessions.trash("a")
    with pytest.raises(SessionNotFound, match="in the trash"):
        await sessions.open_or_create("a", metadata=BOB)


async def test_open_or_create_makes_one_session_for_callers_that_race(factory):
    stores = [factory() for _ in range(6)]
    calls = [
        Sessions(store).open_or_create("a", metadata={"user": number % 2}, title=f"t{number}")
        for number, store in enumerate(stores)
    ]
    results = await asyncio.gather(*calls, return_exceptions=True)
    await asyncio.gather(*(store.aclose() for store in stores))
    opened = [result for result in results if not isinstance(result, SessionNotFound)]
    assert len(opened) == 3
    [(title, user)] = {(session.title, session.metadata["user"]) for session in opened}
    assert int(title[1:]) % 2 == user


RACER = """
import asyncio, sys
from qi_core import Sessions
from qi_core.stores import open_store

async def main(place, name):
    async with open_store(place) as store:
        sessions = Sessions(store)
        for number in range(10):
            session = await sessions.open_or_create(f"s{number}", metadata={"user": "ann"})
            await sessions.set_metadata(session, {name: number})

print(flush=True)
sys.stdin.read()
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("factory", ["jsonl", "sqlite", "postgres"], indirect=True)
async def test_processes_that_race_share_sessions_and_lose_no_change(sessions, factory):
    place = f"{'sqlite:///' if factory.func is SqliteStore else ''}{factory.args[0]}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, place, n], **pipes) for n in "xyz"]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
        racer.stdout.close()
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    stored = {info.id: info.metadata for info in (await sessions.list(metadata=ANN)).items}
    assert stored == {f"s{n}": {**ANN, "x": n, "y": n, "z": n} for n in range(10)}


# Lists


async def test_every_way_to_find_sessions_takes_the_filters(sessions):
    await talk(await sessions.new(id="done", metadata=ANN), "Pay it", "No.")
    await pause(await sessions.new(id="waits", metadata=ANN))
    await pause(await sessions.new(id="bobs", metadata=BOB))
    for id, user in {"old": ANN, "bobs-old": BOB}.items():
        await sessions.trash(await sessions.new(id=id, metadata=user))
    listed = (await sessions.list(metadata=ANN)).items
    assert [(info.id, info.status) for info in listed] == [
        ("waits", "paused"),
        ("done", "completed"),
    ]
    assert await ids(sessions.list(metadata=ANN, status="paused")) == ["waits"]
    assert await ids(sessions.list(status="paused")) == ["bobs", "waits"]
    assert [hit.session for hit in (await sessions.search("pay", metadata=ANN)).items] == listed
    assert (await sessions.latest(metadata=ANN)).id == "waits"
    assert await sessions.latest(metadata={"user": "eve"}) is None
    assert [info.id for info in await sessions.purge(older_than=timedelta(), metadata=ANN)] == [
        "old"
    ]
    assert await ids(sessions.list(trashed=True)) == ["bobs-old"]
    await talk(await sessions.open("waits"), "Never mind", "Fine.")
    assert await ids(sessions.list(metadata=ANN, status="paused")) == []
    with pytest.raises(InvalidInput, match=r"Use one of .*paused"):
        await sessions.list(status="waiting")


class OldFields(MemoryStore):
    """A subclass that reads only the released fields of a query, with short pages and cursors of
    its own."""

    async def list(self, query):
        cursor = query.cursor and query.cursor.removeprefix("after:")
        released = {name: getattr(query, name) for name in ("cwd", "prefix", "trashed", "owner")}
        page = await super().list(Query(**released, limit=min(query.limit, 4), cursor=cursor))
        cursor = page.cursor and f"after:{page.cursor}"
        return attrs.evolve(page, cursor=cursor, skipped=["Session bob-9 is damaged."])


class Sealing:
    """A wrapper that hides a header's metadata from the store, and passes on all that it lacks."""

    def __init__(self):
        self._inner = MemoryStore()

    def __getattr__(self, name):
        return getattr(self._inner, name)

    async def create(self, header, entries, *, summary):
        sealed = base64.b64encode(json.dumps(header).encode()).decode()
        await self._inner.create({"id": header["id"], "sealed": sealed}, entries, summary=summary)

    async def read(self, id, *, after=0):
        return self._unseal(await self._inner.read(id, after=after))

    async def list(self, query):
        page = await self._inner.list(query)
        return attrs.evolve(page, items=[*map(self._unseal, page.items)])

    def _unseal(self, value):
        return attrs.evolve(value, header=json.loads(base64.b64decode(value.header["sealed"])))


class Mistaken(OldFields):
    """A store that promises to filter, and does not."""

    filters_by_metadata = True


async def all_pages(find, *arguments, **filters):
    pages = [await find(*arguments, **filters)]
    while pages[-1].cursor:
        pages.append(await find(*arguments, **filters, cursor=pages[-1].cursor))
    return pages


@pytest.mark.parametrize("kind", [MemoryStore, OldFields, Sealing, Mistaken])
async def test_any_store_gives_full_pages_of_one_users_sessions(kind):
    sessions, choose, made = Sessions(kind(), cwd="/project"), random.Random(0).choice, []
    for number in range(40):
        user, status = choose(["ann", "bob"]), choose(["paused", "completed"])
        session = await sessions.new(id=f"{user}-{number:02}", metadata={"user": user})
        await (pause(session) if status == "paused" else talk(session, "Pay it", "No."))
        made.insert(0, (session.id, status))
    for limit in (1, 3, 50):
        for find, arguments, filters in [
            (sessions.list, [], {}),
            (sessions.list, [], {"status": "paused"}),
            (sessions.search, ["pay"], {}),
        ]:
            pages = await all_pages(find, *arguments, metadata=ANN, limit=limit, **filters)
            wanted = [
                id for id, status in made if "ann" in id and status == filters.get("status", status)
            ]
            assert [
                [getattr(item, "session", item).id for item in page.items] for page in pages
            ] == [wanted[start : start + limit] for start in range(0, len(wanted), limit)]
            assert kind is Mistaken or "bob" not in repr(pages)
    anns = {id for id, _ in made if "ann" in id}
    if kind is not Mistaken:
        assert {*await sessions.delete_all(metadata=ANN)} == anns


class EncodesSummaries(Wrapped):
    def __init__(self):
        super().__init__(inner := MemoryStore())

        def encode(summary):
            return {key: json.dumps(value) for key, value in summary.items()}

        def decode(listing):
            summary = {key: json.loads(value) for key, value in listing.summary.items()}
            return attrs.evolve(listing, summary=summary)

        async def list(query):
            page = await inner.list(query)
            return attrs.evolve(page, items=[*map(decode, page.items)])

        self.list = list
        self.create = lambda *given, summary: inner.create(*given, summary=encode(summary))
        self.append = lambda *given, expect, summary: inner.append(
            *given, expect=expect, summary=encode(summary)
        )


class MergesObjects(MemoryStore):
    """A store whose update is a JSON merge patch, and in which a dot in a key is a path."""

    async def update(self, id, changes, *, only_if=None):
        header, patch = (await self.read(id)).header, {}
        for path, value in changes.items():
            key, dot, inner_key = path.partition(".")
            value = {inner_key: value} if dot else value
            patch[key] = {**header.get(key, {}), **value} if isinstance(value, dict) else value
        return await super().update(id, patch, only_if=only_if)


@pytest.mark.parametrize("kind", [EncodesSummaries, MergesObjects])
async def test_stores_that_passed_the_first_kit_keep_metadata_and_statuses(kind):
    sessions = Sessions(kind())
    await pause(await sessions.new(id="a", metadata={**ANN, "shared.with": "bob"}))
    await sessions.set_metadata("a", {"shared.with": None, "team": 1})
    [info] = (await sessions.list(status="paused")).items
    assert info.metadata == {**ANN, "team": 1}


async def test_a_store_that_drops_a_change_of_metadata_is_reported():
    class Forgetful(MemoryStore):
        async def update(self, id, changes, *, only_if=None):
            return await super().update(id, {}, only_if=only_if)

    sessions = Sessions(Forgetful())
    for session in (await sessions.new(id="a", metadata=ANN), "a"):
        with pytest.raises(StoreError, match="does not keep the new metadata"):
            await sessions.set_metadata(session, BOB)


async def test_long_lists_have_no_gap_or_repeat(sessions):
    for number in range(230):
        await sessions.new(id=f"s{number:03}", metadata=BOB if number % 10 == 0 else ANN)
    pages = await all_pages(sessions.list, metadata=ANN, status="empty", limit=69)
    assert [len(page.items) for page in pages] == [69, 69, 69]
    listed = [info.id for page in pages for info in page.items]
    assert listed == [f"s{number:03}" for number in reversed(range(230)) if number % 10]


@pytest.mark.parametrize("check", store_checks(processes=False), ids=lambda check: check.__name__)
def test_a_store_that_ignores_the_filters_passes_the_kit(check):
    class Released(Wrapped):
        def __init__(self):
            super().__init__(inner)
            self.list = lambda query: inner.list(attrs.evolve(query, metadata=None, status=None))

    inner = MemoryStore()
    check(Released)


async def test_a_file_that_cannot_be_read_is_not_named_to_a_user(folder):
    sessions = Sessions(JsonlStore(folder))
    await sessions.new(id="a", metadata=ANN)
    write(folder / "20260101T000000_bobs.jsonl", "torn")
    assert "bobs" in (await sessions.list()).skipped[0]
    assert [*(await sessions.list(metadata=ANN)).skipped] == []
    assert [*(await sessions.search("q", metadata=ANN)).skipped] == []


# Erasing


async def test_delete_all_erases_one_user_and_names_what_is_running(store, sessions, project):
    model = Cast(agent("look"), "Done.", look=[Call("long"), "Looked."])
    long = tool(lambda: LONG, name="long")
    session = await sessions.new(id="a", metadata=ANN)
    async with runtime_for(model, project, tools=[long], store=store) as runtime:
        await runtime.run("go", session=session)
    child = (await only_child(session)).session
    [inbox] = (await store.list(Query(owner=child.id))).items
    [digest, *_] = [digest for entry in child.entries for digest in entry.view.blobs]
    await sessions.trash(await sessions.fork(session, id="fork"))
    await sessions.new(id="bobs", metadata=BOB)
    running = await sessions.new(id="running", metadata=ANN)

    with pytest.raises(InvalidInput, match="every session"):
        await sessions.delete_all(metadata={})
    async with running.hold():
        with pytest.raises(SessionBusy, match=r"not deleted: running\."):
            await sessions.delete_all(metadata=ANN)
    for id in ("a", "fork", child.id, inbox.id):
        with pytest.raises(SessionNotFound):
            await store.read(id)
    assert await store.get_blob(child.id, digest) is None
    assert await sessions.delete_all(metadata=ANN) == ["running"]
    assert await ids(store.list(Query(trashed=None))) == ["bobs"]


async def test_delete_all_finds_a_fork_that_is_made_meanwhile():
    class Forking(MemoryStore):
        async def delete(self, id):
            if id == "a":
                await Sessions(self).fork("a", id="late")
            await super().delete(id)

    sessions = Sessions(Forking())
    await sessions.new(id="a", metadata=ANN)
    assert await sessions.delete_all(metadata=ANN) == ["a", "late"]


@pytest.mark.parametrize("factory", ["jsonl", "sqlite"], indirect=True)
async def test_an_erased_users_text_is_in_no_file(sessions, folder):
    for number in range(20):
        await talk(await sessions.new(metadata=BOB), f"hello {number}", "hi")
        session = await sessions.new(metadata={"user": "zqxjzq"})
        await talk(session, "zqxjzq " * 2000, "zqxjzq")
    if session.file:  # as a crash in the middle of a rename leaves it
        write(folder / ".qi-0123.tmp", session.file.read_text())
    await sessions.delete_all(metadata={"user": "zqxjzq"})
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert [part for part in (b"zqx", b"qxj", b"xjz") if part in stored] == []
    assert len((await sessions.search("hello")).items) == 20


# One user's view


async def test_sessions_with_metadata_reach_no_other_users_session():
    everyone = Sessions(MemoryStore())
    anns = Sessions(everyone.store, metadata=ANN)
    attempts = [
        *[[method] for method in (anns.open, anns.resolve, anns.info, anns.fork, anns.clone)],
        *[[method] for method in (anns.export, anns.trash, anns.restore, anns.delete)],
        [anns.rename, "mine"],
        [anns.tag, ["mine"]],
        [anns.set_metadata, ANN],
        [anns.subagents],
    ]
    missing = [await error_of(method("bobs", *more)) for method, *more in attempts]
    bobs = await everyone.new(id="bobs", metadata=ANN)
    await everyone.set_metadata("bobs", BOB)  # which the object does not know
    async with (await everyone.open("bobs")).hold():
        assert [await error_of(method("bobs", *more)) for method, *more in attempts] == missing
        for session in (bobs, everyone.reserve(id="bobs", metadata=BOB)):
            errors = [await error_of(method(session, *more)) for method, *more in attempts[2:]]
            assert errors == missing[2:]
    assert (await anns.new(id="bo", metadata={"n": 1})).metadata == {**ANN, "n": 1}
    assert (await anns.resolve("b")).id == "bo"
    with pytest.raises(InvalidInput, match="limited to their own values for 'user'"):
        await anns.list(metadata=BOB)


async def test_sessions_with_metadata_keep_it_on_all_that_they_make(folder):
    anns = Sessions(JsonlStore(folder), metadata=ANN)
    template = await talk(await Sessions(MemoryStore()).new(), "q", "a")
    for method in (anns.fork, anns.clone):
        made = await method(template)
        assert made.metadata == (await method(made, metadata={})).metadata == ANN
        with pytest.raises(InvalidInput, match="limited to their own values"):
            await method(made, metadata=BOB)
    for user in ("bob", None):
        with pytest.raises(InvalidInput, match="limited to their own values"):
            await anns.set_metadata(made, {"user": user})
    assert len((await anns.list()).items) == 4
    with pytest.raises(SessionNotFound):
        await Sessions(anns.store, metadata=BOB).open_file(made.file)


@pytest.mark.parametrize("id", ["qi-spending-0a", "QI-Spending-0a"])
async def test_the_id_of_a_spending_total_is_out_of_reach(folder, tmp_path, id):
    store = JsonlStore(folder)
    sessions, ledger = Sessions(store), {"type": "session", "id": id, "owner": "_spending"}
    source = await sessions.new(id="a")
    export = await sessions.export(source, format="jsonl")
    write(tmp_path / "plain", export)
    write(tmp_path / "upload", export.replace('"a"', f'"{id}"'))
    owned = json.loads(await sessions.export(source, format="json"))
    owned["owned"] = [{**owned, "header": {**ledger, "owner": "b"}}]
    owned["header"] = {**owned["header"], "id": "b"}
    write(tmp_path / "owned", json.dumps(owned))
    attempts = [
        sessions.new(id=id),
        sessions.new(id=id, messages=[]),
        sessions.open_or_create(id),
        sessions.fork(source, id=id),
        sessions.clone(source, id=id),
        sessions.import_file(tmp_path / "plain", id=id),
        sessions.import_file(tmp_path / "upload"),
        sessions.import_file(tmp_path / "owned"),
    ]
    errors = [await error_of(attempt) for attempt in attempts]
    await store.create(ledger, [], summary={})
    for method in (sessions.open, sessions.resolve, sessions.info, sessions.trash, sessions.delete):
        errors.append(await error_of(method(id)))
    errors.append(await error_of(sessions.open_file(store.file_of(id))))
    errors.append(await error_of(sessions.copy(id, to=MemoryStore())))
    assert {(kind, "reserved" in text) for kind, text, _ in errors} == {(InvalidInput, True)}
    assert (await store.read(id)).header == ledger


async def test_a_slash_command_keeps_to_the_current_sessions_user(project):
    runtime = Runtime(model=ScriptedModel(), cwd=project, extensions=[session_commands()])
    sessions = runtime.sessions
    await talk(await sessions.new(id="bobs", metadata=BOB), "secret", "Yes.")
    current = await talk(await sessions.new(id="anns", metadata=ANN), "secret", "Yes.")
    write(project / "upload", await sessions.export("bobs", format="json"))

    async def command(line):
        return await runtime.command(f"/sessions {line}", session=current)

    for line in ("list --all", "search secret"):
        shown = repr(await command(line))
        assert ("anns" in shown, "bobs" in shown) == (True, False)
    for line in ("switch bobs", "info bob", "rename bobs x", "delete --force bobs", "export bobs"):
        with pytest.raises(SessionNotFound):
            await command(line)
    await command("import upload --id copy")
    assert (await sessions.open("copy")).metadata == ANN
    assert (await command("new")).session.metadata == ANN
    assert (await command("delete anns")).session.metadata == ANN
