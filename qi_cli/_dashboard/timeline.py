"""A session's timeline: its turns, each a list of what happened and when.

Another program may have written the session. The views of `qi_core.entries` read a missing or
mistyped field as empty, and this module also ignores numbers and codes that make no sense.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import attrs

from qi_core import Entry, Session, Usage
from qi_core.entries import (
    BranchSummary,
    CompactionFailure,
    CompactionSummary,
    Decision,
    EntryView,
    ModelAnswer,
    ModelChange,
    ModelReply,
    Pause,
    ProviderRefusal,
    Pruning,
    Resumption,
    SideCallEntry,
    SubagentUsage,
    Thinking,
    ToolOutcome,
    UserMessage,
    turn_status,
)

_NOTE_NAMES: dict[type[EntryView], str] = {
    Pause: "Paused for a decision",
    Resumption: "Resumed",
    ProviderRefusal: "Refused files or reasoning left out",
    CompactionFailure: "Compaction failed",
    SubagentUsage: "Usage of",
    BranchSummary: "Summary of another branch",
}
"""The entries whose row shows only a fixed name, and a link to their subagent if they have one."""

_Span = tuple[float, float]


@attrs.frozen(kw_only=True)
class Row:
    """One thing that happened. It holds the size of any text, but never the text itself."""

    kind: Literal["prompt", "step", "tool", "note"]
    name: str
    key: str = ""
    """The key of the matching block in the transcript."""
    detail: str = ""
    problem: str = ""
    chars: str = ""
    span: _Span | None = None
    """The start and the end, in seconds of the turn's running time."""
    usage: Usage | None = None
    subagent: str = ""
    """The id of the subagent that the row is about."""


@attrs.frozen(kw_only=True)
class Turn:
    """A turn on one page. `rows` has only that page's part, but the totals cover the whole turn."""

    number: int
    time: object
    status: str
    steps: int
    """The turn's own steps. `usage.steps` also counts those of its subagents."""
    usage: Usage
    seconds: float
    continued: bool
    """Whether the turn began on an earlier page."""
    rows: Sequence[Row]

    @property
    def axis(self) -> _Span:
        """The earliest and the latest time of the rows."""
        times = [time for row in self.rows for time in row.span or ()]
        return min(times, default=0), max(times, default=0)


class Timeline:
    """The current branch of a session. Rows are built only for the page that is asked for."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries = session.branch()
        self._views = [entry.view for entry in self._entries]
        prompts = [index for index, view in enumerate(self._views) if view.starts_turn]
        # Entries before the first prompt, such as the choice of a model, belong to the first turn.
        boundaries = [0, *prompts[1:], len(self._views)] if self._views else []
        self._turns = [range(start, end) for start, end in pairwise(boundaries)]
        """For each turn, the indexes of its entries."""
        self._step_indexes = [
            index for index, view in enumerate(self._views) if isinstance(view, ModelReply)
        ]
        self.step_count = len(self._step_indexes)

    def turns(self, steps: slice) -> list[Turn]:
        """Return the turns that contain these steps, with only the steps and what led to them."""
        page_start = self._page_boundary(steps.start)
        page_end = self._page_boundary(steps.stop)
        turns = []
        for number, whole in enumerate(self._turns, 1):
            if on_page := range(max(whole.start, page_start), min(whole.stop, page_end)):
                turns.append(self._build_turn(number, whole, on_page))
        return turns

    def _page_boundary(self, step: int) -> int:
        """Return the index at which a page starts, if this is the page's first step.

        The first step of a turn stays on the same page as the turn's prompt.
        """
        if step == 0:
            return 0
        if step >= self.step_count:
            return len(self._entries)
        previous, index = self._step_indexes[step - 1 : step + 1]
        return next((turn.start for turn in self._turns if previous < turn.start < index), index)

    def _build_turn(self, number: int, whole: range, on_page: range) -> Turn:
        views = self._views[whole.start : whole.stop]
        if number == len(self._turns) and self._session.pending:
            status = "paused"
        else:
            status = turn_status(self._entries[whole.start : whole.stop])
        return Turn(
            number=number,
            time=views[0].timestamp,
            status=status,
            steps=_count_steps(views),
            usage=self._session.usage(self._entries[whole.start : whole.stop]),
            seconds=_running_time(views),
            continued=on_page.start > whole.start,
            rows=list(self._build_rows(whole, on_page)),
        )

    def _build_rows(self, whole: range, on_page: range) -> Iterator[Row]:
        earlier = self._views[whole.start : on_page.start]
        clock = _running_time(earlier)
        step_number = _count_steps(earlier)
        for index in on_page:
            entry = self._entries[index]
            view = self._views[index]
            ended = _valid_amount(view.elapsed)
            if isinstance(view, ModelReply):
                step_number += 1
                span = None if ended is None else (min(clock, ended), ended)
                row = _step_row(view, step_number, span)
                yield attrs.evolve(row, key=entry.id, usage=self._usage_of(entry))
                yield from _unanswered_call_rows(view, self._views[index + 1 : whole.stop])
            elif isinstance(view, ToolOutcome):
                seconds = (_valid_amount(view.duration_ms) or 0) / 1000
                if ended is None:  # qi-coding-agent does not record the running time.
                    ended = clock + seconds
                yield _tool_row(view, view.call_id or entry.id, (max(ended - seconds, 0), ended))
            elif untimed := _untimed_row(view):
                yield attrs.evolve(untimed, key=entry.id, usage=self._usage_of(entry))
            clock = max(clock, ended or 0)

    def _usage_of(self, entry: Entry) -> Usage | None:
        usage = self._session.usage([entry])
        return usage if usage.total_tokens else None


def _step_row(step: ModelReply, number: int, span: _Span | None) -> Row:
    problem = ""
    if step.interrupted:
        problem = "interrupted"
    elif step.is_cut_off:
        problem = "cut short"
    return Row(
        kind="step",
        name=f"Step {number:,}",
        detail="answer" if isinstance(step, ModelAnswer) else "",
        problem=problem,
        chars=_format_size(step, "content", step.text),
        span=span,
    )


def _tool_row(tool: ToolOutcome, key: str, span: _Span) -> Row:
    problem = ""
    if tool.exit_code:
        problem = f"exit {tool.exit_code}"
    elif tool.failed:
        problem = _format_code(tool.error) or "error"
    return Row(
        kind="tool",
        name=tool.name or "unnamed",
        key=key,
        problem=problem,
        chars=_format_size(tool, "result", tool.text),
        span=span,
        subagent=_subagent_id(tool),
    )


def _unanswered_call_rows(step: ModelReply, later: Sequence[EntryView]) -> Iterator[Row]:
    """Yield a row for each of a step's calls that has no result before the next step."""
    answered = set()
    for view in later:
        if isinstance(view, ModelReply):
            break
        if isinstance(view, ToolOutcome):
            answered.add(view.call_id)
    for call in step.calls:
        if call.id not in answered:
            yield Row(kind="tool", name=call.name or "unnamed", key=call.id, detail="no result")


def _untimed_row(view: EntryView) -> Row | None:
    """Return the row of an entry that takes no time, or None if it is not worth showing."""
    match view:
        case UserMessage():
            size = _format_size(view, "content", view.text)
            name = _message_name(view)
            return Row(kind="prompt", name=name, chars=size, subagent=_subagent_id(view))
        case Thinking() if view.text:
            return Row(kind="note", name="Thinking", chars=_format_size(view, "content", view.text))
        case ModelChange() if view.model:
            return Row(kind="note", name="Model", detail=view.model)
        case Decision():
            return Row(kind="note", name="Call allowed" if view.allowed else "Call denied")
        case Pruning():
            name = "Tool results cleared" if view.clears else "Tool results offloaded"
            return Row(kind="note", name=name)
        case SideCallEntry():
            return Row(kind="note", name="Side call:", detail=_format_code(view.purpose))
        case CompactionSummary():
            tokens = _valid_amount(view.tokens_before)
            detail = f"of {tokens:,.0f} tokens" if tokens else ""
            return Row(kind="note", name="Compaction", detail=detail)
    if type(view) in _NOTE_NAMES:
        return Row(kind="note", name=_NOTE_NAMES[type(view)], subagent=_subagent_id(view))
    return None


def _message_name(message: UserMessage) -> str:
    if message.is_from_agent:
        return "From another agent"
    if message.injected_by:
        return f"From {message.injected_by}"
    return "Prompt" if message.starts_turn else "Steering"


def _count_steps(views: Sequence[EntryView]) -> int:
    return sum(isinstance(view, ModelReply) for view in views)


def _running_time(views: Sequence[EntryView]) -> float:
    """Return how many seconds a turn had run by the last of these entries."""
    for view in reversed(views):
        if seconds := _valid_amount(view.elapsed):
            return seconds
    return 0


def _subagent_id(view: EntryView) -> str:
    return view.subagent.id if view.subagent else ""


def _format_size(view: EntryView, field: str, text: str) -> str:
    """Format the length of a field's text. That of a capped field is unknown without its blob."""
    if field in view.capped_fields:
        return "8,000+"
    return f"{len(text):,}" if text else ""


def _format_code(code: str) -> str:
    """Format a short code such as `tool_error`, and return "" for any other text.

    A tool or another program may store a whole sentence there, which must not be shown.
    """
    return code.replace("_", " ") if re.fullmatch(r"[a-z_]{1,30}", code) else ""


def _valid_amount(number: float | None) -> float | None:
    """Return the number, unless it is negative, infinite or NaN."""
    return number if number is not None and 0 <= number < math.inf else None
