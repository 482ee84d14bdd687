"""The checks that need one process."""

import asyncio
import hashlib
import random
from contextlib import suppress

from qi_core._runtime.runtime import Runtime
from qi_core._session_manager.manager import Sessions
from qi_core._store import Query, SearchableStore, SessionStore
from qi_core._tools import tool
from qi_core.errors import Conflict, InvalidInput, SessionBusy, SessionExists, SessionNotFound
from qi_core.testing._scripted import Call, ScriptedModel
from qi_core.testing._store_kit.rig import Rig, entry, header, is_leased, refused, require

_HOSTILE = (
    "nul \0 in the middle",
    "\\u0000 is not a nul, and \\ is a backslash",
    "lines \n \r\n \r \x85 \u2028 \u2029 \x0b \x0c \x1c end",
    "'); DROP TABLE sessions; -- \" ` $1 %s %(id)s :id ? {0}",
    'a AND "b" OR NEAR(c) NOT d* ^e % _ [f] (g) & | ! <->',
    "../../outside",
    "\x1b[2J \x7f \ufeff \ufffd \uffff \u202e",
    "会话 𠮷 👩\u200d💻 e\u0301 é Straße İ",
    " ",
)
_TRASHED = "2026-01-01T00:00:00+00:00"


async def check_what_goes_in_comes_back(rig: Rig) -> None:
    values: list[object] = [None, True, 0, -1.5, 2**53 + 1, "", [], {}, {"a": [{"b": None}]}]
    # A store knows nothing of entries: they may lack an id, or share one.
    entries = [entry(0), {"values": values}, {}, entry(0), {"content": ["no", "string"]}]
    await rig.create("a", *entries[:2], unknown={"kept": values})
    await rig.store.append("a", entries[2:], expect=2, summary={})
    for store in (rig.store, rig.another()):
        read = await store.read("a")
        require("The header comes back equal", read.header, header("a", unknown={"kept": values}))
        require("Entries come back equal, and in order", list(read.entries), entries)
        require("The revision counts the entries", read.revision, 5)
        require("Nothing is damaged", list(read.damage), [])


async def check_hostile_text(rig: Rig) -> None:
    for number, text in enumerate([*_HOSTILE, random.Random(0).randbytes(500_000).hex()]):
        id, value = f"s{number}", {text: text, **entry(0, text)}
        await rig.store.create(header(id, cwd=text), [value], summary={})
        await rig.store.append(id, [value], expect=1, summary={text: text})
        await rig.store.update(id, {"title": text}, only_if={"cwd": text})
        require("Any text in an entry comes back", await rig.entries(id), [value, value])
        found = (await rig.store.list(Query(cwd=text))).items
        require(
            "Any text in a header or summary comes back, and a list can filter by it",
            [(it.header, it.summary) for it in found],
            [(header(id, cwd=text, title=text), {text: text})],
        )


async def check_long_session(rig: Rig) -> None:
    entries = [entry(number) for number in range(2100)]
    await rig.create("a", *entries[:1050])
    await rig.store.append("a", entries[1050:], expect=1050, summary={})
    require("A long session comes back whole, and in order", await rig.entries("a"), entries)


async def check_read_after(rig: Rig) -> None:
    entries = [entry(0), entry(1)]
    await rig.create("a", *entries)
    for after in (0, 1, 2, 2**31 - 1):
        read = await rig.store.read("a", after=after)
        found = list(read.entries), read.revision
        require(f"after={after} gives the rest, and the whole count", found, (entries[after:], 2))
    await rig.another().append("a", [entry(2)], expect=2, summary={})
    rest = (await rig.store.read("a", after=2)).entries
    require("A read sees what another store appended", list(rest), [entry(2)])


async def check_no_object_is_shared(rig: Rig) -> None:
    given = entry(0)
    await rig.create("a", given)
    read = await rig.store.read("a")
    given["content"] = read.entries[0]["content"] = read.header["title"] = "changed"
    read = await rig.store.read("a")
    found = read.header, list(read.entries)
    require("A caller's later changes stay out of the store", found, (header("a"), [entry(0)]))


async def check_create_never_overwrites(rig: Rig) -> None:
    async def create(store: SessionStore, mark: str) -> list[str]:
        with suppress(SessionExists):
            await store.create(header("a"), [entry(0, mark)], summary={})
            return [mark]
        return []

    tries = await asyncio.gather(*(create(rig.another(), str(n)) for n in range(5)))
    winners = [mark for marks in tries for mark in marks]
    require("Of five creates at once, four raise SessionExists", len(winners), 1)
    require("The one that did not is stored", await rig.entries("a"), [entry(0, winners[0])])


async def check_append_at_the_wrong_revision(rig: Rig) -> None:
    await rig.create("a", entry(0))
    for expect in (0, 2):
        append = rig.store.append("a", [entry(1)], expect=expect, summary={"new": 1})
        await refused(f"An append with expect={expect} to one entry", Conflict, append)
    require("A refused append adds nothing", await rig.entries("a"), [entry(0)])
    [listing] = (await rig.store.list(Query())).items
    require("A refused append leaves the summary", listing.summary, {})


async def check_empty_append(rig: Rig) -> None:
    """It stands in for `confirm_lease` on a store that has none, or under a wrapper."""
    await rig.create("a", entry(0))
    async with rig.store.lease("a"):
        await rig.store.append("a", [], expect=1, summary={})
        append = rig.store.append("a", [], expect=0, summary={})
        await refused("An empty append with expect=0 to one entry", Conflict, append)
    require("An empty append adds nothing", await rig.entries("a"), [entry(0)])


async def check_one_of_competing_appends_wins(rig: Rig) -> None:
    async def append(store: SessionStore, number: int, mark: str) -> None:
        with suppress(Conflict):
            await store.append("a", [entry(number, mark)], expect=number, summary={})
            won.append(entry(number, mark))

    await rig.create("a")
    stores, won = [rig.another() for _ in range(4)] * 2, list[object]()
    for number in range(10):
        await asyncio.gather(*(append(store, number, str(n)) for n, store in enumerate(stores)))
        require("Of eight appends at one revision, seven raise Conflict", len(won), number + 1)
    require("Those that did not are stored", await rig.entries("a"), won)


async def check_unknown_id(rig: Rig) -> None:
    await rig.create("ab")
    store = rig.store
    await refused("Reading an unknown id", SessionNotFound, store.read("a"))
    await refused("Reading an id in another case", SessionNotFound, store.read("AB"))
    await refused("Updating an unknown id", SessionNotFound, store.update("a", {"title": "t"}))
    await refused("Deleting an unknown id", SessionNotFound, store.delete("a"))
    append = store.append("a", [entry(0)], expect=0, summary={})
    await refused("Appending to an unknown id", SessionNotFound, append)
    require("None of these makes a session", await rig.listed(), ["ab"])


async def check_update(rig: Rig) -> None:
    await rig.create("a", entry(0), tags=["x"], cwd="/p")
    await rig.create("b")
    expected = header("a", title="t", cwd="/p")
    returned = await rig.store.update("a", {"title": "t", "tags": None})
    require("An update merges keys, removes for None, and returns the header", returned, expected)
    read = await rig.another().read("a")
    require("It is stored, at the same revision", (read.header, read.revision), (expected, 1))
    require("It does not change the order of a list", await rig.listed(), ["b", "a"])
    await refused("Changing the id", InvalidInput, rig.store.update("a", {"id": "c"}))


async def check_update_only_if(rig: Rig) -> None:
    await rig.create("a")
    updates = [rig.another().update("a", {"cwd": it}, only_if={"cwd": None}) for it in "wxyz"]
    results = {changed.get("cwd") for changed in await asyncio.gather(*updates)}
    stored = (await rig.store.read("a")).header.get("cwd", "nothing")
    require("Of updates that need a key to be absent, one wins and all see it", results, {stored})
    await rig.create("b", mark={"of": 1})
    for mark, title in ((2, ""), (1, "t")):
        changed = await rig.store.update("b", {"title": "t"}, only_if={"mark": {"of": mark}})
        require("only_if compares whole objects", changed["title"], title)


async def check_update_loses_no_append(rig: Rig) -> None:
    async def append() -> None:
        async with rig.store.lease("a"):
            for number in range(60):
                await rig.store.append("a", [entry(number)], expect=number, summary={})
                await asyncio.sleep(0.001)

    await rig.create("a")
    keys, others = {f"k{n}": n for n in range(15)}, [rig.another() for _ in range(3)]
    await asyncio.gather(append(), *(others[n % 3].update("a", {k: n}) for k, n in keys.items()))
    require("Updates lose no append", await rig.entries("a"), [*map(entry, range(60))])
    found = (await rig.store.read("a")).header
    require("Updates need no lease, and lose no other update", found, header("a", **keys))


async def check_list_order_and_summary(rig: Rig) -> None:
    for id in "abc":
        await rig.store.create(header(id), [], summary={"first": id})
        await rig.tick()
    await rig.store.append("a", [entry(0)], expect=0, summary={"opaque": [1]})
    page = await rig.another().list(Query())
    found = [(it.id, it.summary) for it in page.items]
    expected = [("a", {"opaque": [1]}), ("c", {"first": "c"}), ("b", {"first": "b"})]
    require("A list is by last append, newest first, with the last summary", found, expected)
    require("Times have a zone", all(it.updated.tzinfo for it in page.items))
    require("The last page has no cursor", page.cursor, None)


async def check_list_pages(rig: Rig) -> None:
    for number in range(9):  # with no pause, so that times may tie
        await rig.store.create(header(f"s{number}"), [], summary={})
    await rig.tick()
    expected, pages, cursor = await rig.listed(), [], None
    for number in range(3):
        page = await rig.store.list(Query(limit=3, cursor=cursor))
        pages.append([it.id for it in page.items])
        cursor = page.cursor
        await rig.create(f"later{number}")
    require("A list has every session", sorted(expected), [f"s{n}" for n in range(9)])
    thirds = [expected[:3], expected[3:6], expected[6:]]
    require("Pages have no gap or repeat, though sessions are added meanwhile", pages, thirds)
    require("A full last page has no cursor", cursor, None)


async def check_list_filters(rig: Rig) -> None:
    await rig.create("a_b", cwd="/p")
    await rig.create("axb", cwd="/p/q")
    await rig.create("child", owner="a_b")
    await rig.create("gone", entry(0))
    await rig.store.update("gone", {"trashed_at": _TRASHED})
    require("A plain list hides the trash and what is owned", await rig.listed(), ["axb", "a_b"])
    require("cwd matches exactly", await rig.listed(cwd="/p"), ["a_b"])
    for prefix, ids in {
        "a": ["axb", "a_b"],
        "a_": ["a_b"],
        "axb": ["axb"],
        "A": [],
        "b": [],
    }.items():
        require(f"The prefix {prefix!r} is taken as it is", await rig.listed(prefix=prefix), ids)
    require("owner gives what one session owns", await rig.listed(owner="a_b"), ["child"])
    require("trashed=True gives the trash", await rig.listed(trashed=True), ["gone"])
    require("trashed=None gives both", await rig.listed(trashed=None), ["gone", "axb", "a_b"])
    require("Filters come before the limit", await rig.listed(cwd="/p", limit=1), ["a_b"])
    require("The trash can be read", await rig.entries("gone"), [entry(0)])
    await rig.store.update("gone", {"trashed_at": None, "cwd": "/r"})
    require("Filters follow an update", await rig.listed(cwd="/r"), ["gone"])


async def check_delete(rig: Rig) -> None:
    await rig.create("a", entry(0), entry(1))
    await rig.create("a.b", entry(0))
    async with rig.store.lease("a"):
        await rig.store.delete("a")
        require("Deleting a session leaves its lease", await is_leased(rig.another(), "a"))
    await refused("Reading what was deleted", SessionNotFound, rig.store.read("a"))
    require("Only that session goes", await rig.listed(trashed=None), ["a.b"])
    await rig.create("a", entry(0, "new"))
    require("Its id can be used anew", await rig.entries("a"), [entry(0, "new")])


async def check_lease(rig: Rig) -> None:
    other = rig.another()
    async with rig.store.lease("a"):
        require("A lease keeps out its own store", await is_leased(rig.store, "a"))
        require("A lease keeps out another store", await is_leased(other, "a"))
        require("A refusal does not free the lease", await is_leased(other, "a"))
        require("A lease is for one session", await is_leased(other, "ab"), False)
        require("A lease makes no session", await rig.listed(), [])
        await rig.create("a")
    require("Leaving frees the lease", await is_leased(other, "a"), False)

    async def fail() -> None:
        async with rig.store.lease("a"):
            raise KeyError

    await refused("An error under a lease comes out", KeyError, fail())
    require("An error frees the lease", await is_leased(other, "a"), False)


async def check_lease_under_competition(rig: Rig) -> None:
    async def compete(store: SessionStore) -> None:
        for _ in range(10):
            with suppress(SessionBusy):
                async with store.lease("a"):
                    inside.append(store)
                    await asyncio.sleep(0.002)
                    most.append(len(inside))
                    inside.pop()
            await asyncio.sleep(0.001)

    inside, most = list[SessionStore](), [0]
    await asyncio.gather(*(compete(rig.another()) for _ in range(6)))
    require("A lease has one holder at a time", max(most), 1)


async def check_blobs(rig: Rig) -> None:
    store, blobs = rig.store, {}
    for data in (b"", bytes(range(256)), random.Random(0).randbytes(2_000_000)):
        digest = hashlib.sha256(data).hexdigest()
        blobs[digest] = data
        for id in ("a", "a", "b", "never"):  # twice, and before the session exists
            require("put_blob returns the SHA-256", await store.put_blob(id, data), digest)
    await rig.create("a")
    for digest, data in blobs.items():
        require("A blob comes back", await rig.another().get_blob("a", digest), data)
    for wanted in (digest, f"../a/{digest}", "", "\0", "%"):
        require("A session has no blobs but its own", await store.get_blob("c", wanted), None)
    await store.delete("a")
    await refused("Deleting what was never created", SessionNotFound, store.delete("never"))
    found = [await store.get_blob(id, digest) for id in ("a", "never", "b")]
    require("A delete takes the blobs of that id, and no others", found, [None, None, data])


async def check_search(rig: Rig) -> None:
    """A store with no `search` passes this if its `list` and `read` are right."""
    texts = [*_HOSTILE[:-1], "Fix the OAuth flow", "修复登录问题", "x" * 300_000 + " NEEDLE"]
    for number, text in enumerate(texts):
        await rig.create(f"s{number}", entry(0), cwd="/p")
        said = {**entry(1, text), "role": "user"}
        await rig.store.append(f"s{number}", [said], expect=1, summary={})
        await rig.tick()
    short = ["oauth", "AUT", "x", "fl", "登录", "问", "STRASSE", "needle"]
    short += ["%", "_", '"b"', "d*", "\0"]
    for sought in (*texts[:-1], *short, "absent"):
        expected = [f"s{n}" for n, it in enumerate(texts) if sought.casefold() in it.casefold()]
        found = [it.session.id for it in (await Sessions(rig.store).search(sought)).items]
        require(f"A search for {sought!r} finds each match", found, expected[::-1])
    if isinstance(rig.store, SearchableStore):
        page = await rig.store.list_matching("hello", Query(cwd="/q"))
        require("A search obeys the query", list(page.items), [])


async def check_turns(rig: Rig) -> None:
    output = "line\0\n" * 3000  # enough for a blob
    model = ScriptedModel(Call("dump"), "Dumped.", "Still here.")
    tools = [tool(lambda: output, name="dump")]
    async with Runtime(model=model, tools=tools, store=rig.store) as runtime:
        id = (await runtime.run("Dump it")).session.id
    async with Runtime(model=model, tools=tools, store=rig.another()) as runtime:
        await runtime.run("Are you there?", session=await runtime.sessions.open(id))
    before, after = (request.messages for request in model.requests[1:])
    require("A turn resumes with all that the last one had", after[: len(before)], before)
