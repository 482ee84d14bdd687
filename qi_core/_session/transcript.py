"""A branch as a person reads it: what a front end and the Markdown and HTML exports all show."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

import attrs

from qi_core._messages import parse_arguments
from qi_core._session.entry_format import (
    DECISION,
    NARRATION,
    QI_KEY,
    SHELL,
    SUBAGENT,
    THINKING,
    TURN_END,
    qi_fields,
    read_time,
)
from qi_core._session.log import Log
from qi_core._session.session import Session
from qi_core._session.tree import Entry
from qi_core._util.json import MAX_DEPTH, Json, as_object, as_objects, as_text, is_too_deep

NO_RESULT = "no result"

_COMPARED_LINES = 2000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SUMMARIES = {"compaction": "Summary of the above", "branch_summary": "Summary of another branch"}
_SUBJECTS = ("command", "pattern", "path", "file_path", "subject", "description")
_FRAME = re.compile(r"\A<agent-\w+ .*>\n|\n</agent-\w+>\Z")
_ENDINGS = {
    "failed": "The turn failed.",
    "limit": "The turn reached a limit.",
    "blocked": "The turn was blocked.",
    "aborted": "The turn was interrupted.",
}
_REASON_CHARS = 2000
_SILENT = ("message", "model_change", "thinking_level_change", "label")


@attrs.frozen(kw_only=True)
class Block:
    """One thing to show. Its text has no character that a terminal would obey.

    Later releases may add fields and kinds. Show the title and the text of one that is new to you.
    """

    kind: Literal[
        "user", "assistant", "thinking", "aside", "tool", "note", "warning", "error", "output"
    ]
    """The text of `assistant`, `thinking` and `aside` is Markdown. An aside is a summary, or what a
    plugin told the model. An output is a command's, or an entry of a type that we do not know."""
    key: str = ""
    """If it has one, it takes the place of an earlier block with the same."""
    title: str = ""
    """All that a note, a warning or an error says."""
    text: str = ""
    time: str = ""
    running: bool = False
    """Whether another block is still to take its place."""
    folded: bool = False
    """Whether one line should stand for it, until the user asks for more."""
    attachments: Sequence[str] = ()
    """Their names."""
    rows: Sequence[Sequence[str]] = ()
    """A table to show before the text. Its first row, which may be blank, names the columns."""
    subject: str = ""
    """What a tool acted on, in one line."""
    command: str = ""
    """The whole of a tool's shell command."""
    arguments: str = ""
    """As JSON, without what `diff` has."""
    diff: Sequence[str] = ()
    """The lines of a tool's change, each after "-", "+" or a space."""
    problem: str = ""
    """How a tool's call fell short, if it did."""

    @staticmethod
    def of_call(name: str, arguments: Mapping[str, Any]) -> "Block":
        """Return the block of a tool's call, without its result."""
        return call_block(name, arguments)

    @property
    def details(self) -> str:
        """The `arguments`, unless `subject` or `command` has all that is in them."""
        is_one = self.arguments.count("\n") == 2
        is_told = self.command or f': "{self.subject}"\n' in self.arguments
        return "" if is_one and is_told else self.arguments


async def transcript(session: Session, entries: Iterable[Entry] | None = None) -> list[Block]:
    """Return the blocks for some of a session's entries, by default for its current branch.

    The key of a tool's block is the id of its call.
    """
    return await blocks(session._log, session.branch() if entries is None else entries)


async def blocks(log: Log, entries: Iterable[Entry]) -> list[Block]:
    """Return what these entries show, with their capped fields whole."""
    found: dict[str, Block] = {}
    for entry in entries:
        data, intact = await log.whole(entry)
        if block := _block(data):
            found[key_of(entry)] = attrs.evolve(block, key=key_of(entry))
        for call in as_objects(qi_fields(data).get("calls")):
            key = as_text(call.get("id"))
            found[key] = attrs.evolve(_unanswered(call), key=key)
        if qi_fields(data).get("interrupted"):  # the entry of the ending, if one follows, says more
            key = _ending_key(entry.id)
            found[key] = Block(kind="note", key=key, title=_ENDINGS["aborted"])
        if not intact:
            key, title = f"{entry.id}.cut", "Some text is cut short: its blob is missing."
            found[key] = Block(kind="note", key=key, title=title)
    return [*found.values()]


def key_of(entry: Entry) -> str:
    """A result takes the place of its call, and a turn's ending that of a guess at it."""
    if entry.type == TURN_END:
        return _ending_key(entry.parent_id)
    return (entry.type == "tool" and as_text(qi_fields(entry._data).get("call_id"))) or entry.id


def _ending_key(last_entry: str | None) -> str:
    return f"{last_entry}.ending"


def _block(data: Json) -> Block | None:
    text, time = plain(data.get("content")), when(read_time(data.get("ts")))
    spoken = text.strip() and not qi_fields(data).get("empty")
    match data:
        case {"type": "message", "role": "user", "injected_by": source} if source == SUBAGENT:
            text = _FRAME.sub("", text)
            return Block(kind="user", title="Another agent", text=text, time=time, folded=True)
        case {"type": "message", "role": "user"} if plugin := line(data.get("injected_by")):
            return Block(kind="user", title=f"Plugin {plugin}", text=text, time=time, folded=True)
        case {"type": "message", "role": "user"}:
            names = [line(it.get("name")) for it in as_objects(qi_fields(data).get("attachments"))]
            return Block(kind="user", title="User", text=text, time=time, attachments=names)
        case {"type": "message", "role": "assistant"} if spoken:
            return Block(kind="assistant", title="Assistant", text=text, time=time)
        case {"type": "custom", "custom_type": kind} if kind == NARRATION and spoken:
            return Block(kind="assistant", title="Assistant", text=text, time=time)
        case {"type": "custom", "custom_type": kind} if kind == THINKING and spoken:
            return Block(kind="thinking", title="Thinking", text=text, time=time)
        case {"type": "custom", "custom_type": kind, "data": dict(ran)} if kind == SHELL:
            return shell_block(ran)
        case {"type": "tool"}:
            call = call_block(data.get("tool"), as_object(data.get("args")))
            problem = "failed" if data.get("status") == "error" else ""
            return attrs.evolve(call, text=plain(data.get("result")), time=time, problem=problem)
        case {"type": str(kind), "summary": summary} if kind in _SUMMARIES:
            title = _SUMMARIES[kind]
            return Block(kind="aside", title=title, text=plain(summary), time=time, folded=True)
    return _remark(data, time)


def _remark(data: Json, time: str) -> Block | None:
    """Return the block of an entry in which nobody speaks."""
    match data:
        case {"type": kind} if kind == DECISION:
            outcome = "allowed" if data.get("allow") is True else "denied"
            return Block(kind="note", title=f"A call was {outcome}, at {time}.", folded=True)
        case {"type": "model_change", "provider": provider, "model_id": name}:
            return Block(kind="note", title=line(f"Model: {provider}/{name}"))
        case {"type": kind, "status": str(status)} if kind == TURN_END and status in _ENDINGS:
            reason = "" if status == "aborted" else as_text(data.get("reason"))
            title = line(f"{_ENDINGS[status]} {reason}", _REASON_CHARS)
            return Block(kind="note", title=title)
        case {"type": "dispatch"}:
            agent = data.get("display_name") or data.get("agent")
            return Block(kind="note", title=line(f"Handed to {agent}."))
    kind = as_text(data.get("custom_type") or data.get("type"))
    if kind in (*_SILENT, NARRATION, THINKING) or kind.startswith(f"{QI_KEY}."):
        return None
    rest = {k: it for k, it in data.items() if k not in ("type", "id", "parentId", "ts", QI_KEY)}
    return Block(kind="output", title=line(kind) or "entry", text=_json(rest), folded=True)


def _unanswered(call: Json) -> Block:
    raw = as_text(call.get("arguments"))
    arguments: Json = {"unreadable": raw}
    with suppress(ValueError):
        arguments = parse_arguments(raw)
    return attrs.evolve(call_block(call.get("name"), arguments), problem=NO_RESULT)


def call_block(name: object, arguments: Mapping[str, Any]) -> Block:
    rest, changed = dict(arguments), list[str]()
    # The last two are the names that pi and q-code give to the arguments of an edit.
    for old, new in (
        ("old_text", "new_text"),
        ("oldText", "newText"),
        ("old_string", "new_string"),
    ):
        if old in rest and new in rest:
            changed = diff(rest.pop(old), rest.pop(new))
    if name in ("write", "write_file") and rest.get("content"):
        changed = diff("", rest.pop("content"))
    return Block(
        kind="tool",
        title=line(name) or "unnamed",
        subject=subject_of(rest),
        command=plain(rest.get("command")),
        arguments=_json(rest) if rest else "",
        diff=changed,
        folded=True,
    )


def subject_of(arguments: Mapping[str, Any]) -> str:
    named = (arguments.get(key) for key in (*_SUBJECTS, *arguments))
    return line(next((value for value in named if isinstance(value, str)), ""))


def shell_block(ran: Json) -> Block:
    """Return the block of a command that the user ran."""
    code = ran.get("exit_code")
    return attrs.evolve(
        call_block("!" if ran.get("shared") else "!!", {"command": ran.get("command")}),
        text=plain(ran.get("output")),
        problem="" if code == 0 else "interrupted" if code is None else line(f"exit {code}"),
        folded=False,
    )


def diff(old: object, new: object) -> list[str]:
    texts = plain(old), plain(new)
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in texts)
    if len(before) + len(after) <= _COMPARED_LINES:
        # With all of the context there is one hunk, whose three lines of heading say nothing.
        return list(difflib.unified_diff(before, after, n=_COMPARED_LINES))[3:]
    return [*(f"-{it}" for it in before), *(f"+{it}" for it in after)]


def _json(value: Json) -> str:
    if is_too_deep(value):  # another program has written it
        return f"(nested more than {MAX_DEPTH} levels deep)"
    return plain(json.dumps(value, ensure_ascii=False, indent=2))


def plain(value: object) -> str:
    """Return text with the characters spelt out that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], as_text(value).replace("\r\n", "\n"))


def line(value: object, most: int = 200) -> str:
    words = plain(" ".join(as_text(value)[: 2 * most + 100].split()))
    return words if len(words) <= most else words[: most - 1] + "…"


def when(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M %z}" if time else ""
