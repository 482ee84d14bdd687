"""The tree, and making, finding and copying sessions."""

import asyncio

import pytest
from support import contents, next_messages, said, talk

from qi_core import Runtime, Sessions, tool
from qi_core.errors import (
    AmbiguousSession,
    Conflict,
    InvalidInput,
    ModelError,
    SessionExists,
    SessionNotFound,
    StoreError,
)
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel


async def test_new_is_stored_at_once(store, project):
    sessions = Sessions(store)
    await sessions.new(id="one", title="A title", cwd=project)
    session = await sessions.open("one")
    assert (session.title, session.cwd, session.leaf) == ("A title", str(project), None)
    with pytest.raises(SessionExists):
        await sessions.new(id="one")


async def test_reserved_is_stored_with_its_first_prompt_or_when_named(store):
    sessions = Sessions(store)
    asked, named = sessions.reserve(), sessions.reserve()
    runtime = Runtime(model=ScriptedModel(ModelError("down"), "hello"))
    assert (asked.stored, await sessions.latest()) == (False, None)
    with pytest.raises(ModelError):
        await runtime.run("first", session=asked)
    assert said(await sessions.latest()) == ["first"]
    await runtime.run("second", session=asked)
    assert said(await sessions.open(asked.id)) == ["first", "second", "hello"]
    await sessions.rename(named, "Named")
    assert (await sessions.open(named.id)).title == "Named"


async def test_moving_back_makes_a_branch_and_keeps_the_old_one(store):
    session = await talk(await Sessions(store).new(), "q1", "a1")
    fork_point = session.leaf
    await talk(session, "q2", "a2")
    old_leaf = session.leaf
    session.move_to(fork_point)
    assert (session.current, session.leaf) == (fork_point, old_leaf)
    assert contents(await next_messages(session, "q3")) == ["q1", "a1", "q3"]

    session = await Sessions(store).open(session.id)
    assert said(session) == ["q1", "a1", "q3", "fine"]
    assert [entry["content"] for entry in session.children(fork_point)] == ["q2", "q3"]
    assert session.branch(old_leaf)[-1]["content"] == "a2"
    assert (session.branch_points, session.usage().turns) == (1, 2)


async def test_moving_to_nothing_makes_a_second_root(store):
    session = await talk(await Sessions(store).new(), "q1", "a1")
    session.move_to(None)
    assert contents(await next_messages(session, "afresh")) == ["afresh"]
    assert (len(session.children()), session.branch_points) == (2, 1)
    with pytest.raises(InvalidInput, match="no entry 'nope'"):
        session.move_to("nope")


async def test_entries_are_read_only(store):
    session = await talk(await Sessions(store).new(), "q", "a")
    answer = session.entries[-1]
    answer["usage"]["turns"] = 99
    with pytest.raises(TypeError):
        answer["content"] = "changed"
    assert (answer["usage"]["turns"], answer.parent_id) == (1, session.entries[-2].id)


async def test_fork_copies_one_branch_with_its_ids_and_blobs_to_another_store(store):
    @tool
    def long():
        return "x" * 20_000

    runtime = Runtime(model=ScriptedModel(Call("long"), "a1", "a2"), tools=[long], store=store)
    source = (await runtime.run("q1")).session
    at = source.leaf
    await runtime.run("q2", session=source)

    elsewhere = Sessions(MemoryStore())
    fork = await elsewhere.open((await elsewhere.fork(source, at=at)).id)
    assert [entry.id for entry in fork.entries] == [entry.id for entry in source.branch(at)]
    assert fork.title == "q1 @fork"
    assert contents(await next_messages(fork)) == ["q1", None, "x" * 20_000, "a1", "go on"]
    assert said(await runtime.sessions.open(source.id)) == ["q1", "a1", "q2", "a2"]


async def test_id_prefix_with_two_matches_is_ambiguous(store):
    sessions = Sessions(store)
    for id in ("ab", "abc1", "abc2"):
        await sessions.new(id=id)
    assert (await sessions.resolve("ab")).id == "ab"
    with pytest.raises(AmbiguousSession, match="abc2, abc1"):
        await sessions.resolve("abc")
    with pytest.raises(SessionNotFound):
        await sessions.resolve("z")
    with pytest.raises(SessionNotFound):
        await sessions.open("abc")


async def test_latest_is_the_last_added_to_in_a_project(store, project, tmp_path):
    sessions = Sessions(store)
    first = await sessions.new(cwd=project)
    await sessions.new(cwd=project)
    await talk(first, "q", "a")
    other = await sessions.new(cwd=tmp_path)
    assert (await sessions.latest(cwd=project)).id == first.id
    assert (await sessions.latest()).id == other.id
    [_, listing, _] = (await sessions.list()).items
    assert (listing.label, listing.messages) == ("q", 2)


async def test_usage_sums_the_providers_counts_and_invents_none(store):
    model = ScriptedModel(
        Reply(calls=[Call("missing")], usage={"prompt_tokens": 100, "completion_tokens": 10}),
        Reply("a1", usage={"prompt_tokens": 130, "completion_tokens": 5}),
        "a2",
    )
    runtime = Runtime(model=model, store=store)
    first = await runtime.run("q1")
    second = await runtime.run("q2", session=first.session)
    assert (first.usage.total_tokens, second.usage.total_tokens) == (245, 0)
    usage = (await runtime.sessions.open(first.session.id)).usage()
    assert (usage.turns, usage.steps, usage.tools, usage.tool_failures) == (2, 3, 1, 1)
    assert (usage.prompt_tokens, usage.total_tokens, usage.context_tokens) == (230, 245, 130)


async def test_stale_session_object_catches_up_before_it_runs(store):
    sessions = Sessions(store)
    stale = await sessions.new()
    await talk(await sessions.open(stale.id), "q1", "a1")
    assert contents(await next_messages(stale, "q2")) == ["q1", "a1", "q2"]


async def test_session_of_a_later_format_is_refused(store):
    header = {"type": "session", "version": 2, "id": "a", "qi_core": {"format": 99}}
    await store.create(header, [], summary={})
    with pytest.raises(StoreError, match="Upgrade qi_core"):
        await Sessions(store).open("a")


async def test_object_of_a_deleted_session_cannot_join_a_new_one_of_that_id(store):
    sessions = Sessions(store)
    old = await talk(await sessions.new(id="chat"), "secret", "a")
    await store.delete("chat")
    await talk(await sessions.new(id="chat"), "q1", "a1", "q2", "a2")
    with pytest.raises(Conflict, match="was deleted"):
        await talk(old, "more", "a")


async def test_rename_during_the_first_save_is_not_lost():
    creating = asyncio.Event()

    class Slow(MemoryStore):
        async def create(self, header, entries, *, summary):
            await super().create(header, entries, summary=summary)
            creating.set()
            await asyncio.sleep(0.01)

    runtime = Runtime(model=ScriptedModel("a"), store=Slow())
    async with runtime.stream("q") as run:
        await creating.wait()
        await runtime.sessions.rename(run.session, "Named")
    assert (await runtime.sessions.latest()).title == "Named"
