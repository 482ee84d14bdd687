"""The two cheap ways to make room, and the tool that gets a result back. Sizes are estimates."""

import functools
from collections.abc import Sequence
from typing import Annotated

from qi_core._context import Context
from qi_core._conversation.history import Item, stand_in
from qi_core._conversation.tokens import estimate
from qi_core._session.entry_format import qi_fields
from qi_core._session.log import Log
from qi_core._tools import Tool, tool
from qi_core._util.json import as_text
from qi_core.errors import ToolError

RECALL = "read_result"

_LARGE_TOKENS = 3000
_PREVIEW_CHARS = 600
_RECENT_RESULTS = 3
_NEWEST_SHARE = 0.4
"""How much of the room the results that the model has yet to see may take."""


def _results(items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the stored results that the model has seen, and those of a step that it has not."""
    replies = [place for place, item in enumerate(items) if item.kind == "reply"] or [0]
    seen, newest = (
        [item for item in part if item.kind == "result" and item.entry]
        for part in (items[: replies[-1]], items[replies[-1] :])
    )
    return seen, newest


def saving(items: Sequence[Item], plan: dict[str, int]) -> int:
    """Return how many tokens a plan would free."""
    planned = (item for item in items if item.kind == "result" and item.entry in plan)
    text = sum(it.tokens - estimate(stand_in(it, plan[str(it.entry)], RECALL)) for it in planned)
    return text + sum(it.tokens for it in items if it.kind == "images" and plan.get(it.text) == 0)


def to_offload(items: Sequence[Item], room: int) -> dict[str, int]:
    """Choose the large results, and say how many characters of each to show."""
    seen, newest = _results(items)
    large = min(_LARGE_TOKENS, room // 8)
    plan = {str(it.entry): _PREVIEW_CHARS for it in seen if it.tokens > large}
    cap = fair_share([item.tokens for item in newest], int(room * _NEWEST_SHARE))
    for item in newest:
        if item.tokens > cap:
            plan[str(item.entry)] = max(len(item.message["content"]) * cap // item.tokens, 100)
    return {
        str(it.entry): shown
        for it in (*seen, *newest)
        if (shown := plan.get(str(it.entry))) and shown + 200 < len(it.message["content"])
    }


def to_clear(items: Sequence[Item], keep: int) -> dict[str, int]:
    """Choose the old results: all but the last three, and any others in the last `keep` tokens."""
    seen, newest = _results(items)
    place = len(items)
    while place and (keep := keep - items[place - 1].tokens) >= 0:
        place -= 1
    recent = {it.entry for it in (*items[place:], *(seen + newest)[-_RECENT_RESULTS:])}
    pictured = {it.text for it in items if it.kind == "images"}
    worth_it = (it for it in seen if len(it.message["content"]) > 200 or it.entry in pictured)
    return {str(item.entry): 0 for item in worth_it if item.entry not in recent}


def fair_share(sizes: Sequence[int], room: int) -> int:
    """Return the largest cap under which the sizes add up to no more than `room`."""
    left = room
    for done, size in enumerate(sorted(sizes)):
        if size > (cap := left // (len(sizes) - done)):
            return max(cap, 0)
        left -= size
    return room


async def _whole_text(log: Log, id: str) -> str:
    entry = log.tree.get(id)
    if (
        entry
        and "full" in qi_fields(entry)
        and (blob := await log.blob(as_text(qi_fields(entry)["full"])))
    ):
        return blob.decode(errors="replace")
    if entry is None or entry.type != "tool":
        raise ToolError(f"There is no result {id!r}. Copy the id from the note in its place.")
    return as_text((await log.whole(entry))[0].get("result"))


@functools.lru_cache(maxsize=32)
def recall_tool(window: int | None) -> Tool:
    """Return the tool, with pages small enough that they are not shortened in their turn."""
    from annotated_types import Ge

    async def read_result(ctx: Context, id: str, offset: Annotated[int, Ge(0)] = 0) -> str:
        """Read a shortened or cleared tool result, from the character at offset."""
        text = await _whole_text(ctx.session._log, id)
        if offset and offset >= len(text):
            raise ToolError(f"The result has {len(text)} characters, so offset cannot be {offset}.")
        page = text[offset : offset + max(ctx.limits.result_chars - 100, 1)]
        if window:
            page = page[: len(page) * (window // 8) // max(estimate(page), window // 8)]
        end = offset + len(page)
        more = f"\n\n[{len(text) - end:,} more characters. Go on with offset={end}.]"
        return page + more if end < len(text) else page

    return tool(read_result, name=RECALL, read_only=True, cost="high")
