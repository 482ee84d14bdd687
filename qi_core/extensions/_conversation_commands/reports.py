"""Builds the reports that `/context`, `/usage` and `/cache` show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import attrs

from qi_core import Entry, Preview, Session, Usage
from qi_core.commands import Outcome, Table
from qi_core.entries import (
    CompactionSummary,
    EntryView,
    ModelReply,
    Pruning,
    SideCallEntry,
    SubagentUsage,
    SummaryEntry,
)

_PURPOSE_LABELS = {
    "summary": "summaries",
    "plugin": "titles and other side calls",
    "cut_reply": "replies that were cut off",
    "broken_reply": "replies that broke off",
    "keepalive": "keeping the cache warm",
}
_CACHE_MODE_LABELS = {
    "auto": "marks go to the providers that are known to need them",
    "on": "marks go to those providers, and to a Claude behind any relay",
    "off": "no marks are sent, though a provider may cache by itself",
}


def context_report(preview: Preview) -> Outcome:
    """Return the size of each part of the next request, beside the limits of the window."""
    sizes: list[tuple[str, int]] = []
    for part, tokens in preview.parts.items():
        sizes.append((_heading(part), tokens))
        if part == "system_prompt":
            # Scale the sections, so that they add up to the system prompt's size.
            scale = tokens / sum(preview.instructions.values())
            for section, size in preview.instructions.items():
                sizes.append((f"- {section}", round(size * scale)))
    sizes.append(("Next request", preview.tokens))
    limits = {
        "Warning at": preview.warn_at,
        "Compaction at": preview.compact_at,
        "Stop at": preview.block_at,
        "Reply limit": preview.reply_tokens,
        "Window": preview.window,
    }
    sizes += [(label, tokens) for label, tokens in limits.items() if tokens]

    if window := preview.window:
        columns = ["Part", "Tokens", "Of window"]
        rows = [[label, f"{tokens:,}", f"{tokens / window:.1%}"] for label, tokens in sizes]
    else:
        columns = ["Part", "Tokens"]
        rows = [[label, f"{tokens:,}"] for label, tokens in sizes]
    omitted_fields = ("system_prompt", "tools", "prefix", "notices")
    return Outcome(
        table=Table(columns=columns, rows=rows),
        text=f"{_compaction_note(preview)} Sizes are the provider's last count, and estimates.",
        notices=preview.notices,
        data=attrs.asdict(preview, filter=lambda field, _: field.name not in omitted_fields),
    )


def _compaction_note(preview: Preview) -> str:
    if preview.model is None:
        return "No model can be used, and /model says why."
    if preview.compact_at:
        remaining = max(preview.compact_at - preview.tokens, 0)
        return f"State: {preview.state}; {remaining:,} tokens until compaction."
    if preview.window:
        return f"State: {preview.state}. Compaction is off."
    return "The window is not known, so history is compacted only when the provider refuses it."


def usage_report(session: Session) -> Outcome:
    """Return the tokens and the cost of the last step, the last turn and the whole session."""
    if not session.usage(session.entries).llm_calls:
        return Outcome(text="This session has not called a model.", data={})
    branch = session.branch()
    scopes = {
        "last_step": _counted_steps(branch)[-1:],
        "last_turn": _last_turn(branch),
        "session": branch,
    }
    if session.branch_points:
        scopes["all_branches"] = session.entries
    totals = {name: session.usage(entries) for name, entries in scopes.items() if entries}
    parts = {label: session.usage(entries) for label, entries in _usage_groups(branch).items()}

    rows = []
    for name, usage in totals.items():
        rows.append(_usage_row(_heading(name), usage))
        if name == "session":
            rows += [_usage_row(f"- {label}", part) for label, part in parts.items()]
    columns = ["", "Calls", "Input", "Cache read", "Cache write", "Output", "Cost", "Saved"]
    data: dict[str, Any] = {name: attrs.asdict(usage) for name, usage in totals.items()}
    data["parts"] = {label: attrs.asdict(part) for label, part in parts.items()}
    table = Table(columns=columns, rows=rows)
    note = _cost_note(session.usage())
    if session.usage().estimated:
        note += " Some figures are estimates, for calls that the provider did not count."
    return Outcome(table=table, text=note, data=data)


def _is_counted_step(view: EntryView) -> bool:
    """Return whether an entry is a reply in the conversation, with its usage recorded."""
    return isinstance(view, ModelReply) and view.tokens is not None


def _counted_steps(branch: Sequence[Entry]) -> Sequence[Entry]:
    return [entry for entry in branch if _is_counted_step(entry.view)]


def _last_turn(branch: Sequence[Entry]) -> Sequence[Entry]:
    for index in reversed(range(len(branch))):
        if branch[index].starts_turn:
            return branch[index:]
    return branch


def _usage_groups(branch: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Group the entries that have usage, for the rows under the session's total.

    There is a group for each model if several were used, and a group for each purpose other than
    the conversation itself. An entry can be in one group of each sort.
    """
    by_model: dict[str, list[Entry]] = defaultdict(list)
    by_purpose: dict[str, list[Entry]] = defaultdict(list)
    for entry in branch:
        view = entry.view
        if isinstance(view, SubagentUsage):
            by_purpose["subagents"].append(entry)
        elif view.tokens is not None:
            by_model[view.model].append(entry)
            if not isinstance(view, ModelReply):
                by_purpose[_purpose_label(view)].append(entry)
    return {**by_model, **by_purpose} if len(by_model) > 1 else by_purpose


def _purpose_label(view: EntryView) -> str:
    if isinstance(view, SideCallEntry) and view.purpose in _PURPOSE_LABELS:
        return _PURPOSE_LABELS[view.purpose]
    return _PURPOSE_LABELS["summary" if isinstance(view, SummaryEntry) else "plugin"]


def _usage_row(label: str, usage: Usage) -> list[str]:
    counts = (
        usage.prompt_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.completion_tokens,
    )
    cells = [f"{count:,}" if usage.total_tokens else "-" for count in counts]
    return [
        label,
        f"{usage.llm_calls:,}",
        *cells,
        _dollars(usage.cost),
        _dollars(usage.cache_saving),
    ]


def _cost_note(total: Usage) -> str:
    if not total.total_tokens:
        return "The provider has given no counts."
    if total.cost is None or total.cache_saving is None:
        return "The cost is unknown, since a model has no known price or a call was not counted."
    return f"With no cache the session would have cost {_dollars(total.cost + total.cache_saving)}."


def _dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    sign = "-" if amount < 0 else ""
    return f"{sign}${abs(amount):,.4f}"


def _heading(name: str) -> str:
    return name.replace("_", " ").capitalize()


def cache_report(session: Session, preview: Preview) -> Outcome:
    """Return the prompt cache's hit rates, and what broke the cache last and will break it next."""
    steps = _counted_steps(session.branch())
    hit_rate = _hit_rate(session.usage(steps))
    last_hit_rate = _hit_rate(session.usage(steps[-1:]))

    changes = _changes_between_requests(session, preview)
    next_change = changes.pop() if changes else []
    last_change: list[str] = []
    last_change_cell = "none"
    for step_number, reasons in enumerate(changes, 2):
        if reasons:
            last_change = reasons
            last_change_cell = f"before step {step_number:,}: {'; '.join(reasons)}"
    unchanged_cell = "extends the last" if steps else "is the first"

    rows = [
        ["Mode", f"{preview.cache}: {_CACHE_MODE_LABELS[preview.cache]}"],
        ["Hit rate", _rate_cell(hit_rate)],
        ["Last step", _rate_cell(last_hit_rate)],
        ["Last change", last_change_cell],
        ["Next request", "; ".join(next_change) or unchanged_cell],
        ["Keepalive", f"every {preview.keepalive:g} s while idle" if preview.keepalive else "off"],
    ]
    data = {
        "mode": preview.cache,
        "hit_rate": hit_rate,
        "last_hit_rate": last_hit_rate,
        "last_change": last_change,
        "next_change": next_change,
        "keepalive": preview.keepalive,
    }
    return Outcome(table=Table(columns=["", ""], rows=rows), data=data)


def _hit_rate(usage: Usage) -> float | None:
    return usage.cache_read_tokens / usage.prompt_tokens if usage.prompt_tokens else None


def _rate_cell(rate: float | None) -> str:
    return "no counts" if rate is None else f"{rate:.0%} of input"


class _Request(NamedTuple):
    """The properties of a request that decide whether it can reuse the previous one's cache."""

    model: str | None
    prefix: Mapping[str, str]
    """A digest of each part of the system prompt, and of each tool."""
    history_changes: list[str]
    """How the history was rewritten since the previous request."""


def _changes_between_requests(session: Session, preview: Preview) -> list[list[str]]:
    """Return, for each request after the first, why it does not extend the previous one.

    The last item is for the next request. An item is empty if its request does extend.
    """
    changes = []
    for previous, request in pairwise(_requests(session, preview)):
        reasons = [f"the model became {request.model}"] if request.model != previous.model else []
        reasons += _prefix_changes(previous.prefix, request.prefix)
        changes.append(reasons + request.history_changes)
    return changes


def _requests(session: Session, preview: Preview) -> list[_Request]:
    """Return the request of each step on the current branch, followed by the next request."""
    requests = []
    prefix: Mapping[str, str] = {}
    history_changes: list[str] = []
    for entry in session.branch():
        view = entry.view
        if change := _history_change(view):
            if change not in history_changes:
                history_changes.append(change)
        elif isinstance(view, ModelReply) and _is_counted_step(view):
            if view.prefix is not None:  # A step records the prefix only when it has changed.
                prefix = view.prefix
            requests.append(_Request(view.model, prefix, history_changes))
            history_changes = []
    return [*requests, _Request(preview.model, preview.prefix, history_changes)]


def _history_change(view: EntryView) -> str | None:
    """Describe how an entry rewrites the history that the model gets, if it does."""
    if isinstance(view, CompactionSummary):
        return "a summary replaced older history"
    if isinstance(view, Pruning):
        return "old results were cleared" if view.clears else "large results were offloaded"
    return None


def _prefix_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Describe each difference between two requests' system prompts and tools."""
    changes = []
    for name in {**old, **new}:
        if name not in old:
            changes.append(f"{name} was added")
        elif name not in new:
            changes.append(f"{name} was removed")
        elif old[name] != new[name]:
            changes.append(f"{name} changed")
    if not changes and list(old) != list(new):
        changes.append("the order of the parts changed")
    return changes
