"""A branch as a person reads it: what the Markdown and HTML exports both show."""

import base64
import difflib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal

import attrs

from qi_core._entries import DECISION, NARRATION, THINKING, ours, read_time
from qi_core._json import Json, as_object, as_objects, as_text
from qi_core._log import Log
from qi_core._messages import parse_arguments
from qi_core._sessions._info import SessionInfo

MARKUP_CHARS = 100_000
"""A longer message is shown as plain text, since parsing Markdown can take quadratic time."""

_COMPARED_LINES = 2000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SUMMARIES = {"compaction": "Summary of the above", "branch_summary": "Summary of another branch"}


@attrs.frozen(kw_only=True)
class Block:
    """One thing to show. Its text has no character that a terminal would obey."""

    kind: Literal["user", "assistant", "aside", "tool", "note"]
    """An aside is thinking or a summary. A note is one line, in `title`."""
    title: str = ""
    text: str = ""
    time: str = ""
    images: Sequence[str] = ()
    """As data URLs."""
    subject: str = ""
    """What a tool acted on, in one line."""
    arguments: str = ""
    diff: Sequence[str] = ()
    """The lines of a tool's change, each after "-", "+" or a space."""
    problem: str = ""
    """How a tool's call fell short, if it did."""


def heading(info: SessionInfo) -> str:
    return _line(info.label) or "Untitled session"


def facts(info: SessionInfo) -> dict[str, str]:
    """Return what is said of a session above its transcript."""
    known = {
        "Session": info.id,
        "Created": _when(info.created),
        "Updated": _when(info.updated),
        "Model": _line(info.model),
        "Messages": f"{info.messages:,}",
        "Tokens": f"{info.total_tokens:,}",
        "Tags": _line(", ".join(info.tags)),
    }
    return {name: value for name, value in known.items() if value}


async def blocks(log: Log) -> list[Block]:
    """Return the current branch, with its capped fields whole."""
    found: list[Block] = []
    waiting: dict[str, int] = {}  # where each call that has no result yet is shown
    for entry in log.tree.branch(log.current):
        data, intact = await log.whole(entry)
        if block := _block(data):
            block = attrs.evolve(block, images=await _images(log, data))
            place = waiting.pop(as_text(ours(data).get("call_id")), len(found))
            found[place : place + 1] = [block]
        for call in as_objects(ours(data).get("calls")):
            waiting[as_text(call.get("id"))] = len(found)
            found.append(_unanswered(call))
        if ours(data).get("interrupted"):
            found.append(Block(kind="note", title="The turn was interrupted."))
        if not intact:
            found.append(Block(kind="note", title="Some text is cut short: its blob is missing."))
    return found


def _block(data: Json) -> Block | None:
    text, time = _plain(data.get("content")), _when(read_time(data.get("ts")))
    spoken = text.strip() and not ours(data).get("empty")
    match data:
        case {"type": "message", "role": "user"}:
            plugin = _line(data.get("injected_by"))
            return Block(
                kind="user", title=f"Plugin {plugin}" if plugin else "User", text=text, time=time
            )
        case {"type": "message", "role": "assistant"} if spoken:
            return Block(kind="assistant", title="Assistant", text=text, time=time)
        case {"type": "custom", "custom_type": kind} if kind == NARRATION and spoken:
            return Block(kind="assistant", title="Assistant", text=text, time=time)
        case {"type": "custom", "custom_type": kind} if kind == THINKING and spoken:
            return Block(kind="aside", title="Thinking", text=text, time=time)
        case {"type": "tool"}:
            failed = data.get("status") == "error"
            call = _call(data.get("tool"), as_object(data.get("args")))
            problem = "failed" if failed else ""
            return attrs.evolve(call, text=_plain(data.get("result")), time=time, problem=problem)
        case {"type": str(kind), "summary": summary} if kind in _SUMMARIES:
            return Block(kind="aside", title=_SUMMARIES[kind], text=_plain(summary), time=time)
        case {"type": kind} if kind == DECISION:
            outcome = "allowed" if data.get("allow") is True else "denied"
            return Block(kind="note", title=f"A call was {outcome}, at {time}.")
        case {"type": "model_change", "provider": provider, "model_id": name}:
            return Block(kind="note", title=_line(f"Model: {provider}/{name}"))
    return None


def _unanswered(call: Json) -> Block:
    raw = as_text(call.get("arguments"))
    arguments: Json = {"unreadable": raw}
    with suppress(ValueError):
        arguments = parse_arguments(raw)
    return attrs.evolve(_call(call.get("name"), arguments), problem="no result")


def _call(name: object, arguments: Json) -> Block:
    rest, diff = dict(arguments), list[str]()
    # The last two are the names that pi and q-code give to the arguments of an edit.
    for old, new in (
        ("old_text", "new_text"),
        ("oldText", "newText"),
        ("old_string", "new_string"),
    ):
        if old in rest and new in rest:
            diff = _diff(_plain(rest.pop(old)), _plain(rest.pop(new)))
    if name in ("write", "write_file") and rest.get("content"):
        diff = _diff("", _plain(rest.pop("content")))
    named = (rest.get(key) for key in ("command", "pattern", "path", "file_path", *rest))
    return Block(
        kind="tool",
        title=_line(name) or "unnamed",
        subject=_line(next((value for value in named if isinstance(value, str)), "")),
        arguments=_plain(json.dumps(rest, ensure_ascii=False, indent=2)) if rest else "",
        diff=diff,
    )


def _diff(old: str, new: str) -> list[str]:
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    if len(before) + len(after) <= _COMPARED_LINES:
        # With all of the context there is one hunk, whose three lines of heading say nothing.
        return list(difflib.unified_diff(before, after, n=_COMPARED_LINES))[3:]
    return [*(f"-{line}" for line in before), *(f"+{line}" for line in after)]


async def _images(log: Log, data: Json) -> list[str]:
    urls = []
    for attachment in as_objects(ours(data).get("attachments") or ours(data).get("images")):
        if (kind := attachment.get("media_type")) in _IMAGE_TYPES:
            digest = as_text(attachment.get("blob"))
            if blob := await log.blob(digest):
                urls.append(f"data:{kind};base64,{base64.b64encode(blob).decode()}")
    return urls


def _plain(value: object) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], as_text(value).replace("\r\n", "\n"))


def _line(value: object) -> str:
    line = " ".join(_plain(as_text(value)[:1000]).split())
    return line if len(line) <= 200 else line[:199] + "…"


def _when(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M %z}" if time else ""
