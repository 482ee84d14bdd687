"""Listing, naming, copying and deleting sessions, in every store."""

from datetime import UTC, datetime, timedelta

import pytest
from support import LONG, contents, everything, full_session, ids, never, next_messages, said, talk

from qi_core import Runtime, Sessions
from qi_core.errors import (
    ConfigError,
    Conflict,
    InvalidInput,
    SessionBusy,
    SessionExists,
    SessionNotFound,
)
from qi_core.models import Price
from qi_core.stores import JsonlStore, MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel


async def trashed_days_ago(store, id, days, cwd=None):
    await Sessions(store).new(id=id, cwd=cwd)
    await store.update(id, {"trashed_at": (datetime.now(UTC) - timedelta(days)).isoformat()})


async def test_list_and_info_describe_a_session_alike(store, project):
    usage = {"prompt_tokens": 100, "completion_tokens": 5}
    model = ScriptedModel(Call("missing"), Reply("a", usage=usage))
    runtime = Runtime(model=model, store=store, cwd=project)
    began = datetime.now(UTC).replace(microsecond=0)
    session = (await runtime.run("Fix\n  the   parser")).session
    await runtime.sessions.tag(session.id, ["bug", "解析", "bug"])

    [info] = (await runtime.sessions.list()).items
    assert info == await runtime.sessions.info(session.id)
    assert (info.title, info.label, info.tags) == ("", "Fix the parser", ("bug", "解析"))
    assert (info.messages, info.turns, info.tools, info.total_tokens) == (2, 1, 1, 105)
    assert (info.model, info.cwd, info.trashed_at) == ("test/scripted", str(project), None)
    assert began <= info.created <= info.updated <= datetime.now(UTC)


async def test_a_list_has_the_cost_if_it_is_known(store):
    reply = Reply("a", usage={"prompt_tokens": 100, "completion_tokens": 5})
    sessions = Sessions(store)
    for id, price in {"priced": Price(input=1000, output=2000), "unpriced": None}.items():
        session = await sessions.new(id=id)
        await Runtime(model=ScriptedModel(reply, price=price)).run("q", session=session)
    await store.create({"type": "session", "version": 2, "id": "older"}, [], summary={"turns": 1})
    costs = {info.id: info.cost for info in (await sessions.list()).items}
    assert costs == {"priced": 0.11, "unpriced": None, "older": None}


async def test_list_by_pages_and_by_project(store, project):
    sessions = Sessions(store)
    for id in "abcde":
        await sessions.new(id=id, cwd=project if id in "bd" else None)
    await sessions.rename("a", "A new name is not a new entry")
    await talk(await sessions.open("b"), "q", "a")

    first = await sessions.list(limit=3)
    second = await sessions.list(limit=3, cursor=first.cursor)
    assert [info.id for info in [*first.items, *second.items]] == list("bedca")
    assert second.cursor is None
    assert await ids(sessions.list(cwd=project / ".." / project.name)) == ["b", "d"]
    for mistake in ({"cursor": "'; --"}, {"limit": 0}):
        with pytest.raises(InvalidInput):
            await sessions.list(**mistake)


async def test_damaged_and_foreign_files_are_named_and_the_rest_is_listed(folder):
    sessions = Sessions(JsonlStore(folder))
    await talk(await sessions.new(id="good"), "q", "a")
    (folder / "20260101T000000_bad.jsonl").write_bytes(b"\xff\0 not JSON\n")
    (folder / "pi.jsonl").write_text('{"type": "session", "id": "p", "timestamp": "2026"}\n')
    for page in (await sessions.list(), await sessions.search("q")):
        assert len(page.items) == 1
        foreign, damaged = page.skipped
        assert "pi.jsonl" in foreign
        assert "import it" in foreign
        assert "_bad.jsonl" in damaged


async def test_clone_has_every_branch_and_fork_has_one(store):
    sessions, source = Sessions(store), await full_session(store)
    clone, fork = await sessions.clone("full"), await sessions.fork("full")
    await sessions.delete("full")
    assert (clone.title, clone.entries) == ("标题 (copy)", source.entries)
    assert (fork.title, fork.entries) == ("标题 @fork", source.branch())
    assert (await sessions.info(clone)).forked_from == "full"
    assert LONG in contents(await next_messages(clone))


async def test_trash_hides_a_session_and_restore_brings_all_of_it_back(store):
    sessions, session = Sessions(store), await full_session(store)
    before = await everything(store, "full")
    await sessions.trash("full")
    assert (await ids(sessions.list()), await ids(sessions.list(trashed=True))) == ([], ["full"])
    assert (await sessions.latest(), (await sessions.search("q1")).items) == (None, [])
    assert (await sessions.info("full")).trashed_at
    for use in (sessions.open("full"), sessions.resolve("fu"), talk(session, "q", "a")):
        with pytest.raises(SessionNotFound, match="Restore it"):
            await use
    with pytest.raises(SessionExists, match="in the trash"):
        await sessions.new(id="full")

    await sessions.restore("full")
    assert await everything(store, "full") == before
    assert LONG in contents(await next_messages(session))


async def test_delete_takes_blobs_and_owned_sessions_and_nothing_else(store):
    sessions, session = Sessions(store), await full_session(store)
    await full_session(store, "full2")
    other = await everything(store, "full2")
    [digest] = next(entry for entry in session.entries if entry.type == "tool")["qi_core"]["blobs"]
    await sessions.delete(session)
    assert await store.get_blob("full", digest) is None
    for gone in (store.read("full-child"), sessions.delete("full"), sessions.restore("full")):
        with pytest.raises(SessionNotFound):
            await gone
    assert await everything(store, "full2") == other


async def test_busy_session_can_be_renamed_but_not_deleted(store, factory):
    runtime = Runtime(model=ScriptedModel(never), store=store)
    session, elsewhere = await runtime.sessions.new(id="s"), Sessions(factory())
    async with runtime.stream("q", session=session):
        for remove in (elsewhere.trash, elsewhere.delete, runtime.sessions.delete):
            with pytest.raises(SessionBusy):
                await remove("s")
        await elsewhere.rename("s", "Renamed")
    reopened = await elsewhere.open("s")
    assert (reopened.title, said(reopened)) == ("Renamed", ["q"])


async def test_session_is_not_deleted_while_one_that_it_owns_is_busy(store):
    await full_session(store)
    before = await everything(store, "full")
    async with store.lease("full-child"):
        with pytest.raises(SessionBusy):
            await Sessions(store).delete("full")
    assert await everything(store, "full") == before


async def test_purge_takes_only_what_has_long_been_in_the_trash(store, project):
    sessions, steps = Sessions(store), []
    await sessions.new(id="live")
    await trashed_days_ago(store, "recent", 29)
    await trashed_days_ago(store, "old", 31, project)
    await trashed_days_ago(store, "older", 400)
    await sessions.trash("old")  # trashing again does not reset its age

    assert [info.id for info in await sessions.purge(dry_run=True)] == ["older", "old"]
    assert [info.id for info in await sessions.purge(cwd=project)] == ["old"]
    assert await sessions.purge(only=["live", "recent"]) == []
    await sessions.purge(older_than=timedelta(), progress=lambda *step: steps.append(step))
    assert steps == [(1, 2), (2, 2)]
    assert (await ids(sessions.list()), await ids(sessions.list(trashed=True))) == (["live"], [])


async def test_purge_spares_a_session_that_is_restored_meanwhile():
    class Racing(MemoryStore):
        async def list(self, query):
            page = await super().list(query)
            await self.update("old", {"trashed_at": None})
            return page

    store = Racing()
    await trashed_days_ago(store, "old", 31)
    assert await Sessions(store).purge() == []
    assert await ids(Sessions(store).list()) == ["old"]


async def test_copy_there_and_back_loses_nothing(store, tmp_path):
    source, back = MemoryStore(), JsonlStore(tmp_path / "back")
    await Sessions(source).copy(await full_session(source), to=store)
    await Sessions(store).copy("full", to=back)
    assert await everything(back, "full") == await everything(source, "full")
    assert (await Sessions(store).list()).items == [await Sessions(source).info("full")]


async def test_second_copy_adds_what_is_new_and_never_overwrites(store):
    sessions = Sessions(MemoryStore())
    session = await talk(await sessions.new(id="s"), "q1", "a1")
    await sessions.copy(session, to=store)
    await sessions.copy(await talk(session, "q2", "a2"), to=store)
    await talk(await Sessions(store).open("s"), "there", "a3")
    with pytest.raises(SessionExists, match="other entries"):
        await sessions.copy(await talk(session, "here", "a3"), to=store)
    assert said(await Sessions(store).open("s")) == ["q1", "a1", "q2", "a2", "there", "a3"]


async def test_copy_that_is_only_ahead_is_left_as_it_is(store):
    sessions = Sessions(MemoryStore())
    await sessions.copy(await talk(await sessions.new(id="s"), "q1", "a1"), to=store)
    await talk(await Sessions(store).open("s"), "q2", "a2")
    await sessions.copy("s", to=store)
    assert said(await Sessions(store).open("s")) == ["q1", "a1", "q2", "a2"]


async def test_session_that_was_opened_earlier_is_read_as_it_stands_now(store):
    sessions, backup = Sessions(store), MemoryStore()
    early = await talk(await sessions.new(id="s"), "q1", "a1")
    await talk(await sessions.open("s"), "q2", "a2")
    await sessions.rename("s", "Later")

    assert await sessions.info(early) == await sessions.info("s")
    assert "q2" in await sessions.export(early)
    await sessions.copy(early, to=backup)
    assert await everything(backup, "s") == await everything(store, "s")
    assert said(await sessions.clone(early)) == ["q1", "a1", "q2", "a2"]
    assert said(await sessions.fork(early)) == said(early) == ["q1", "a1"]

    early.move_to(early.entries[-2].id)
    assert "a1" not in await sessions.export(early)
    await sessions.delete("s")
    assert "q1" in await sessions.export(early)


async def test_changing_a_copy_never_changes_the_original(store):
    source = MemoryStore()
    original = await full_session(source)
    await Sessions(source).copy(original, to=store)
    before, copies = await everything(source, "full"), Sessions(store)
    for change in (
        copies.delete,
        copies.trash,
        copies.restore,
        lambda target: copies.rename(target, "x"),
    ):
        with pytest.raises(InvalidInput, match=r"Sessions\(session.store\)"):
            await change(original)
    assert await everything(source, "full") == await everything(store, "full") == before


async def test_old_object_cannot_change_a_new_session_with_its_id(store):
    sessions = Sessions(store)
    old = await sessions.new(id="s")
    await sessions.delete("s")
    await talk(await sessions.new(id="s", title="New"), "q", "a")
    before = await everything(store, "s")
    for change in (sessions.delete, sessions.trash, lambda target: sessions.rename(target, "x")):
        with pytest.raises(Conflict, match="id was used again"):
            await change(old)
    assert await everything(store, "s") == before


async def test_purge_takes_a_string_for_only_as_one_id():
    store = MemoryStore()
    for id in ("a", "ab"):
        await trashed_days_ago(store, id, 31)
    assert [info.id for info in await Sessions(store).purge(only="ab")] == ["ab"]


async def test_url_in_place_of_a_store_is_refused():
    sessions = Sessions(MemoryStore())
    with pytest.raises(ConfigError, match="open_store"):
        Sessions("sqlite:///a.db")
    with pytest.raises(ConfigError, match="open_store"):
        await sessions.copy(await sessions.new(), to="sqlite:///a.db")


async def test_a_title_or_a_tag_that_is_no_string_changes_nothing():
    sessions = Sessions(MemoryStore())
    await sessions.new(id="s")
    for call in (sessions.tag("s", [7]), sessions.fork("s", title=7), sessions.rename("s", 7)):
        with pytest.raises(InvalidInput, match="as a string"):
            await call
    assert [(info.id, info.title, info.tags) for info in (await sessions.list()).items] == [
        ("s", "", ())
    ]
