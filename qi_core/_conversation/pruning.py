"""The two cheap ways to make room, and the tool that reads a pruned result back.

Offloading shortens large results, and clearing removes old ones. A plan maps the id of a result's
entry to the number of its characters that stay. All sizes are estimates.
"""

import functools
from collections.abc import Sequence
from typing import Annotated

from qi_core._context import Context
from qi_core._conversation.history import (
    Item,
    estimate_tokens,
    is_cleared,
    last_reply_position,
    pruned_text,
)
from qi_core._session import views
from qi_core._session.log import Log
from qi_core._tools import Tool, tool
from qi_core.errors import ToolError

RECALL = "read_result"

Plan = dict[str, int]

_LARGE_TOKENS = 3000
_PREVIEW_CHARS = 600
_NOTE_CHARS = 200
"""Pruning fewer characters than this would save no more than its note costs."""
_RECENT_RESULTS = 3
_UNSEEN_SHARE = 0.4
"""The share of the room that the results which the model has yet to see may take."""


def plan_offload(items: Sequence[Item], room: int) -> Plan:
    """Choose the large results, and how much of each to keep."""
    seen, unseen = _split_results(items)
    large = min(_LARGE_TOKENS, room // 8)
    limits = [(result, _PREVIEW_CHARS) for result in seen if result.tokens > large]
    cap = fair_share([result.tokens for result in unseen], int(room * _UNSEEN_SHARE))
    for result in unseen:
        if result.tokens > cap:
            limits.append((result, max(_chars(result) * cap // result.tokens, 100)))
    return {
        str(result.entry_id): limit
        for result, limit in limits
        if limit + _NOTE_CHARS < _chars(result)
    }


def plan_clear(items: Sequence[Item], keep_tokens: int) -> Plan:
    """Choose the old results: all but the last three, and any others in the last `keep_tokens`."""
    seen, unseen = _split_results(items)
    recent = {result.entry_id for result in (seen + unseen)[-_RECENT_RESULTS:]}
    for item in reversed(items):
        keep_tokens -= item.tokens
        if keep_tokens < 0:
            break
        recent.add(item.entry_id)
    with_images = {item.text for item in items if item.kind == "images"}
    return {
        str(result.entry_id): 0
        for result in seen
        if result.entry_id not in recent
        and (_chars(result) > _NOTE_CHARS or result.entry_id in with_images)
    }


def tokens_saved(items: Sequence[Item], plan: Plan) -> int:
    """Return how many tokens a plan would free."""
    saved = 0
    for item in items:
        if item.kind == "result" and item.entry_id in plan:
            saved += item.tokens - estimate_tokens(pruned_text(item, plan[item.entry_id], RECALL))
        elif is_cleared(item, plan):
            saved += item.tokens
    return saved


def fair_share(sizes: Sequence[int], room: int) -> int:
    """Return the largest cap under which the sizes add up to no more than `room`."""
    room_left = room
    for fitted, size in enumerate(sorted(sizes)):
        cap = room_left // (len(sizes) - fitted)
        if size > cap:
            return max(cap, 0)
        room_left -= size
    return room


def _split_results(items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the stored results that the model has seen, and those that it has not."""
    last_reply = last_reply_position(items)
    seen, unseen = (
        [item for item in part if item.kind == "result" and item.entry_id]
        for part in (items[:last_reply], items[last_reply:])
    )
    return seen, unseen


def _chars(result: Item) -> int:
    return len(result.message["content"])


@functools.lru_cache(maxsize=32)
def recall_tool(window: int | None) -> Tool:
    """Return the `read_result` tool, with pages so small that they are not pruned themselves."""
    from annotated_types import Ge

    async def read_result(ctx: Context, id: str, offset: Annotated[int, Ge(0)] = 0) -> str:
        """Read a shortened or cleared tool result, from the character at offset."""
        text = await _whole_text(ctx.session._log, id)
        if offset and offset >= len(text):
            raise ToolError(f"The result has {len(text)} characters, so offset cannot be {offset}.")
        page = text[offset : offset + max(ctx.limits.result_chars - 100, 1)]
        if window:
            page = page[: len(page) * (window // 8) // max(estimate_tokens(page), window // 8)]
        end = offset + len(page)
        more = f"\n\n[{len(text) - end:,} more characters. Go on with offset={end}.]"
        return page + more if end < len(text) else page

    return tool(read_result, name=RECALL, read_only=True, cost="high")


async def _whole_text(log: Log, id: str) -> str:
    if entry := log.tree.get(id):
        digest = entry.view._full_text_blob
        if digest and (blob := await log.blob(digest)):
            return blob.decode(errors="replace")
        view, _ = await log.uncapped(entry)
        if isinstance(view, views.ToolOutcome):
            return view.text
    raise ToolError(f"There is no result {id!r}. Copy the id from the note in its place.")
