"""Sessions as tables."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from qi_core import SearchMatch, SessionInfo
from qi_core.commands import Choice, Table

_NAME_CHARS = 40


def listing(infos: Sequence[SessionInfo], *, current: str | None, projects: bool) -> Table:
    """A column that would be empty in every row is left out."""
    cells: dict[str, Callable[[SessionInfo], str]] = {
        "": lambda it: "*" if it.id == current else "",
        "ID": lambda it: it.id,
        "Name": name,
        "Messages": lambda it: f"{it.messages:,}",
        "Tokens": lambda it: _count(it.total_tokens),
        "Updated": lambda it: _when(it.updated),
        "Trashed": lambda it: _when(it.trashed_at),
        "Model": lambda it: (it.model or "").partition("/")[2],
        "Tags": lambda it: ", ".join(it.tags),
        "Project": lambda it: (it.cwd or "") if projects else "",
    }
    shown = {title: cell for title, cell in cells.items() if any(map(cell, infos))}
    return Table(columns=[*shown], rows=[[cell(it) for cell in shown.values()] for it in infos])


def matches(found: Sequence[SearchMatch]) -> Table:
    rows = [
        [it.session.id, name(it.session), _when(it.time), str(it.count), it.snippet] for it in found
    ]
    return Table(columns=["ID", "Name", "Time", "Matches", "Text"], rows=rows)


def details(info: SessionInfo, more: Mapping[str, object]) -> Table:
    fields = {
        "ID": info.id,
        "Name": info.label,
        "Project": info.cwd,
        "Model": info.model,
        "Tags": ", ".join(info.tags),
        "Created": _when(info.created),
        "Updated": _when(info.updated),
        "Trashed": _when(info.trashed_at),
        "Forked from": info.forked_from,
        "Messages": info.messages,
        "Turns": info.turns,
        "Tool calls": info.tools,
        "Tokens": info.total_tokens,
        **{key.replace("_", " ").capitalize(): value for key, value in more.items()},
    }
    rows = [
        [title, f"{value:,}" if isinstance(value, int) else str(value)]
        for title, value in fields.items()
        if value not in (None, "")
    ]
    return Table(columns=["", ""], rows=rows)


def choices(infos: Sequence[SessionInfo]) -> list[Choice]:
    return [
        Choice(
            label=name(it), command=f"/sessions {'restore' if it.trashed_at else 'switch'} {it.id}"
        )
        for it in infos
    ]


def name(info: SessionInfo) -> str:
    line = " ".join(info.label.split()) or "(no name)"
    return line if len(line) <= _NAME_CHARS else line[: _NAME_CHARS - 1] + "…"


def sessions(count: int) -> str:
    return "1 session" if count == 1 else f"{count:,} sessions"


def _count(number: int) -> str:
    if number >= 999_950:
        return f"{number / 1e6:.1f}M"
    return f"{number / 1e3:.1f}k" if number >= 1000 else str(number)


def _when(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M}" if time else ""
