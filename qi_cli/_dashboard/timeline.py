"""A session's entries as turns, each a list of what happened and when.

Entries are read by docs/format.md, and any field may be missing or of another type.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any, Literal

import attrs

from qi_core import Entry, Session, Usage

_NARRATION = "assistant_narration"
_NOTES = {
    "qi_core.paused": "Paused for a decision",
    "qi_core.resumed": "Resumed",
    "qi_core.offload": "Tool results offloaded",
    "qi_core.clear": "Tool results cleared",
    "qi_core.refused": "Refused images or reasoning left out",
    "qi_core.compaction_failed": "Compaction failed",
    "qi_core.side_call": "Side call:",
    "qi_core.bill": "Usage of",
    "branch_summary": "Summary of another branch",
    "compaction": "Compaction",
}


@attrs.frozen(kw_only=True)
class Row:
    """One thing that happened. It holds nothing that was said, only the size of that."""

    kind: Literal["prompt", "step", "tool", "note"]
    name: str
    key: str = ""
    """That of its block in the transcript."""
    detail: str = ""
    problem: str = ""
    chars: str = ""
    span: tuple[float, float] | None = None
    """When it began and ended, in its turn's seconds at work."""
    usage: Usage | None = None
    subagent: str = ""
    """The id of the one that it is about."""


@attrs.frozen(kw_only=True)
class Turn:
    """The `rows` of a turn that are on one page. The rest describes all of it."""

    number: int
    time: object
    status: str
    steps: int
    """Its own. Those in `usage` are its subagents' too."""
    usage: Usage
    seconds: float
    continued: bool
    """Whether it began on an earlier page."""
    rows: Sequence[Row]

    @property
    def axis(self) -> tuple[float, float]:
        """The first and the last moment of the rows."""
        moments = [moment for it in self.rows for moment in it.span or ()] or [0]
        return min(moments), max(moments)


class Timeline:
    """The current branch of a session. Only the part that is asked for is read closely."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries = entries = session.branch()
        prompts = [place for place, it in enumerate(entries) if it.starts_turn]
        # What comes before the first prompt, such as the choice of a model, is part of its turn.
        self._turns = [*pairwise([0, *prompts[1:], len(entries)])] if entries else []
        self._steps = [place for place, it in enumerate(entries) if _is_step(it)]
        self.steps = len(self._steps)

    def turns(self, steps: slice) -> list[Turn]:
        """Return the turns that these steps are in, with just those steps and what led to them."""
        first, last = self._before(steps.start), self._before(steps.stop)
        return [
            self._turn(number, self._entries[start:end], max(first - start, 0), last - start)
            for number, (start, end) in enumerate(self._turns, 1)
            if start < last and end > first
        ]

    def _before(self, step: int) -> int:
        """Return where to cut the branch before a step, so that it keeps its turn's prompt."""
        if not 0 < step < self.steps:
            return len(self._entries) if step else 0
        previous, place = self._steps[step - 1 : step + 1]
        return next((start for start, _ in self._turns if previous < start < place), place)

    def _turn(self, number: int, entries: Sequence[Entry], first: int, last: int) -> Turn:
        waits = number == len(self._turns) and self._session.pending
        return Turn(
            number=number,
            time=entries[0].get("ts"),
            status="paused" if waits else _outcome(entries),
            steps=sum(map(_is_step, entries)),
            usage=self._session.usage(entries),
            seconds=_clock(entries),
            continued=first > 0,
            rows=[*self._rows(entries, first, min(last, len(entries)))],
        )

    def _rows(self, entries: Sequence[Entry], first: int, last: int) -> Iterator[Row]:
        clock, steps = _clock(entries[:first]), sum(map(_is_step, entries[:first]))
        for place in range(first, last):
            entry = entries[place]
            ended = _elapsed(entry)
            if _is_step(entry):
                steps += 1
                span = None if ended is None else (min(clock, ended), ended)
                yield _step(entry, steps, span, self._paid(entry))
                yield from _unanswered(entry, entries[place + 1 :])
            elif entry.type == "tool":
                took = (_amount(entry.get("duration_ms")) or 0) / 1000
                ended = clock + took if ended is None else ended  # qi records no clock
                yield _tool(entry, (max(ended - took, 0), ended))
            elif row := _remark(entry):
                yield attrs.evolve(row, key=entry.id, usage=self._paid(entry))
            clock = max(clock, ended or 0)

    def _paid(self, entry: Entry) -> Usage | None:
        usage = self._session.usage([entry])
        return usage if usage.total_tokens else None


def _is_step(entry: Entry) -> bool:
    if entry.type == "message":
        return bool(entry.get("role") == "assistant")
    return entry.type == "custom" and entry.get("custom_type") == _NARRATION


def _outcome(entries: Sequence[Entry]) -> str:
    """A turn that is at work and one whose process died look alike: both are unfinished."""
    for entry in reversed(entries):
        if entry.type == "qi_core.turn_end":
            return _code(entry.get("status")) or "ended"
        if _ours(entry).get("stop"):
            return "blocked"
        if entry.type == "message" and _is_step(entry):
            return "interrupted" if _ours(entry).get("interrupted") else "completed"
        if _is_step(entry) or entry.starts_turn:
            break
    return "unfinished"


def _step(entry: Entry, number: int, span: tuple[float, float] | None, usage: Usage | None) -> Row:
    ours = _ours(entry)
    cut = "cut short" if ours.get("finish_reason") in ("length", "content_filter") else ""
    return Row(
        kind="step",
        name=f"Step {number:,}",
        key=entry.id,
        detail="answer" if entry.type == "message" else "",
        problem="interrupted" if ours.get("interrupted") else cut,
        chars="" if ours.get("empty") else _size(entry, "content"),
        span=span,
        usage=usage,
    )


def _tool(entry: Entry, span: tuple[float, float]) -> Row:
    ours, exit_code = _ours(entry), entry.get("exit_code")
    problem = f"exit {exit_code}" if type(exit_code) is int and exit_code else ""
    if entry.get("status") == "error":
        problem = problem or _code(entry.get("error")) or "error"
    return Row(
        kind="tool",
        name=_text(entry.get("tool")) or "unnamed",
        key=_text(ours.get("call_id")) or entry.id,
        problem=problem,
        chars=_size(entry, "result"),
        span=span,
        subagent=_subagent(entry),
    )


def _unanswered(step: Entry, later: Sequence[Entry]) -> Iterator[Row]:
    own = takewhile(lambda it: not _is_step(it), later)
    answered = [_ours(it).get("call_id") for it in own if it.type == "tool"]
    calls = _ours(step).get("calls")
    for call in map(_object, calls if isinstance(calls, list) else ()):
        if call.get("id") not in answered:
            name = _text(call.get("name")) or "unnamed"
            yield Row(kind="tool", name=name, key=_text(call.get("id")), detail="no result")


def _remark(entry: Entry) -> Row | None:
    """Return the row of an entry that takes no time, if it is worth one."""
    match entry:
        case {"type": "message", "role": "user"}:
            name = "Prompt" if entry.starts_turn else "Steering"
            if source := _text(entry.get("injected_by")):
                name = "From another agent" if source == "qi_core.subagent" else f"From {source}"
            size = _size(entry, "content")
            return Row(kind="prompt", name=name, chars=size, subagent=_subagent(entry))
        case {"type": "custom", "custom_type": "assistant_thinking"} if entry.get("content"):
            return Row(kind="note", name="Thinking", chars=_size(entry, "content"))
        case {"type": "model_change", "provider": str(provider), "model_id": str(name)}:
            return Row(kind="note", name="Model", detail=f"{provider}/{name}")
        case {"type": "qi_core.decision", "allow": allow}:
            return Row(kind="note", name="Call allowed" if allow is True else "Call denied")
        case {"type": str(kind)} if kind in _NOTES:
            before = _amount(entry.get("tokensBefore"))
            detail = f"of {before:,.0f} tokens" if before else _code(entry.get("purpose"))
            return Row(kind="note", name=_NOTES[kind], detail=detail, subagent=_subagent(entry))
    return None


def _clock(entries: Sequence[Entry]) -> float:
    """Return how long a turn had worked by the last of these."""
    return next(filter(None, map(_elapsed, reversed(entries))), 0)


def _elapsed(entry: Entry) -> float | None:
    return _amount(_ours(entry).get("elapsed"))


def _subagent(entry: Entry) -> str:
    return _text(_object(_ours(entry).get("subagent")).get("id"))


def _ours(entry: Entry) -> Mapping[str, Any]:
    return _object(entry.get("qi_core"))


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _size(entry: Entry, field: str) -> str:
    """The size of a field that is capped is not known without reading its blob."""
    if field in _object(_ours(entry).get("whole")):
        return "8,000+"
    return f"{chars:,}" if (chars := len(_text(entry.get(field)))) else ""


def _code(value: object) -> str:
    """Where we store a word such as `timeout`, a tool or another program may store a sentence."""
    return _text(value).replace("_", " ") if re.fullmatch(r"[a-z_]{1,30}", _text(value)) else ""


def _amount(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < math.inf else None
