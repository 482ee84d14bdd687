"""The checks of what a service with many users needs: metadata, statuses and erasing.

A store that has only the required methods, and ignores the filters by metadata and status, passes
all of these.
"""

import asyncio

from qi_core._session_manager.listing import promises_to_filter
from qi_core._session_manager.manager import Sessions
from qi_core._store import Listing, Metadata, Query, SearchableStore
from qi_core.testing._store_kit.rig import Rig, entry, header, require

_SIMILAR_METADATA: tuple[Metadata, ...] = (
    {"user": "1"},
    {"user": 1},
    {"user": True},
    {"user": "true"},
    {"user": ""},
    {"user": 2**53},
    {"user": 2**53 + 1},
    {"user": "ann"},
    {"user": "Ann"},
    {"user": "ann\0"},
    {"user": "a%"},
    {"user": "\u00e9"},
    {"user": "e\u0301"},
    {"user.name": "ann"},
    {"user\0": "ann"},
    {"'\"$[0] 会话": "' OR ''='"},
)
_PROMPT = {**entry(0), "role": "user"}


async def check_metadata_filter(rig: Rig) -> None:
    sessions = Sessions(rig.store)
    for number, metadata in enumerate(_SIMILAR_METADATA):
        await sessions.new(id=f"s{number}", metadata={**metadata, "tenant": "acme"})
    for number, metadata in enumerate(_SIMILAR_METADATA):
        page = await sessions.list(metadata={**metadata, "tenant": "acme"})
        actual = [info.id for info in page.items]
        require(f"The filter {metadata!r} finds its own session alone", actual, [f"s{number}"])


async def check_concurrent_changes_of_metadata(rig: Rig) -> None:
    await Sessions(rig.store).new(id="a", metadata={"user": "ann", "draft": True})
    await Sessions(rig.store).set_metadata("a", {"draft": None})
    keys = {f"k{number}": number for number in range(5)}
    changes = [Sessions(rig.new_store()).set_metadata("a", {key: keys[key]}) for key in keys]
    await asyncio.gather(*changes)
    actual = [info.metadata for info in (await Sessions(rig.store).list(metadata=keys)).items]
    require(
        "A key can be removed, and concurrent changes lose nothing",
        actual,
        [{"user": "ann", **keys}],
    )


async def check_status_filter(rig: Rig) -> None:
    for id, summary in {"a": {"status": "paused"}, "b": {"status": "completed"}, "c": {}}.items():
        await rig.store.create(header(id), [_PROMPT], summary=summary)
        await rig.tick()
    await rig.store.append("b", [], expect=1, summary={"status": "paused"})
    if promises_to_filter(rig.store):
        actual = {*await rig.listed_ids(status="paused")}
        require("A status filter keeps that status, and summaries with none", actual, {*"abc"})
    page = await Sessions(rig.store).list(status="paused")
    require("Sessions finds a status", {info.id for info in page.items}, {"a", "b"})
    page = await Sessions(rig.store).list(status="unfinished")
    require("A missing status is read from the entries", [info.id for info in page.items], ["c"])


async def check_delete_all(rig: Rig) -> None:
    """Check erasing a user, which also calls `erase_deleted` if the store has it."""
    sessions = Sessions(rig.store)
    for id, user in {"a": "ann", "b": "ann", "c": "bob"}.items():
        await sessions.new(id=id, metadata={"user": user})
        await rig.store.append(id, [_PROMPT], expect=0, summary={})
    await sessions.trash("b")
    await sessions.delete_all(metadata={"user": "ann"})
    require("Only that user's sessions are deleted", await rig.listed_ids(trashed=None), ["c"])
    actual = [match.session.id for match in (await sessions.search("hello")).items]
    require("The other sessions can still be searched", actual, ["c"])


# The rest check optional members. A store that lacks a member passes its check.


async def check_filters_by_metadata(rig: Rig) -> None:
    query = Query(metadata={"user": 1}, limit=1)
    if not promises_to_filter(rig.store):
        return
    sessions = Sessions(rig.store)
    for id, user in {"a": 2, "b": 1, "c": True}.items():
        await sessions.new(id=id, metadata={"user": user})
        await rig.store.append(id, [_PROMPT], expect=0, summary={})
        await rig.tick()
    await sessions.set_metadata("a", {"user": 1})
    await sessions.set_metadata("b", {"user": None})
    pages = [await rig.store.list(query)]
    if isinstance(rig.store, SearchableStore):
        pages.append(await rig.store.list_matching("hello", query))
    for page in pages:
        actual = [listing.id for listing in page.items], page.cursor
        require("The filter follows an update, and comes before the limit", actual, (["a"], None))


async def check_replace_summary(rig: Rig) -> None:
    replace_summary = getattr(rig.store, "replace_summary", None)
    if not replace_summary:
        return

    async def oldest() -> Listing:
        return (await rig.new_store().list(Query())).items[-1]

    await rig.create("a", entry(0))
    await rig.create("b")
    listing = await oldest()
    expected = {"status": "paused"} if await replace_summary(listing, {"status": "paused"}) else {}
    after = await oldest()
    actual = after.id, after.updated, after.summary
    require("replace_summary changes only the summary", actual, ("a", listing.updated, expected))
    await rig.store.append("a", [entry(1)], expect=1, summary={})
    replaced = await replace_summary(listing, {"status": "paused"})
    require("replace_summary refuses a listing from before an append", replaced, False)
    await rig.store.delete("a")
    require("replace_summary refuses a deleted session", await replace_summary(listing, {}), False)
