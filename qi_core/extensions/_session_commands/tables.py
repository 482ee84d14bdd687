"""Formats sessions as the tables, choices and counts that `/sessions` shows."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from qi_core import SearchMatch, SessionInfo
from qi_core.commands import Choice, Table

_MAX_NAME_CHARS = 40


def sessions_table(
    infos: Sequence[SessionInfo], *, current_id: str | None, show_projects: bool
) -> Table:
    """Return a table with a row for each session, without the columns that would be empty."""
    columns: dict[str, Callable[[SessionInfo], str]] = {
        "": lambda info: "*" if info.id == current_id else "",
        "ID": lambda info: info.id,
        "Name": _short_name,
        "Messages": lambda info: f"{info.messages:,}",
        "Tokens": lambda info: _abbreviate(info.total_tokens),
        "Updated": lambda info: _format_time(info.updated),
        "Trashed": lambda info: _format_time(info.trashed_at),
        "Model": lambda info: (info.model or "").partition("/")[2],
        "Tags": lambda info: ", ".join(info.tags),
        "Project": lambda info: (info.cwd or "") if show_projects else "",
    }
    used = {heading: cell for heading, cell in columns.items() if any(map(cell, infos))}
    rows = [[cell(info) for cell in used.values()] for info in infos]
    return Table(columns=list(used), rows=rows)


def matches_table(matches: Sequence[SearchMatch]) -> Table:
    """Return a table with a row for each session that a search found."""
    rows = [
        [
            match.session.id,
            _short_name(match.session),
            _format_time(match.time),
            str(match.count),
            match.snippet,
        ]
        for match in matches
    ]
    return Table(columns=["ID", "Name", "Time", "Matches", "Text"], rows=rows)


def details_table(info: SessionInfo, extra_fields: Mapping[str, object]) -> Table:
    """Return a table with a row for each field of one session that is not empty."""
    fields = {
        "ID": info.id,
        "Name": info.label,
        "Project": info.cwd,
        "Model": info.model,
        "Tags": ", ".join(info.tags),
        "Created": _format_time(info.created),
        "Updated": _format_time(info.updated),
        "Trashed": _format_time(info.trashed_at),
        "Forked from": info.forked_from,
        "Messages": info.messages,
        "Turns": info.turns,
        "Tool calls": info.tools,
        "Tokens": info.total_tokens,
        **{key.replace("_", " ").capitalize(): value for key, value in extra_fields.items()},
    }
    rows = [
        [heading, f"{value:,}" if isinstance(value, int) else str(value)]
        for heading, value in fields.items()
        if value not in (None, "")
    ]
    return Table(columns=["", ""], rows=rows)


def session_choices(infos: Sequence[SessionInfo]) -> list[Choice]:
    """Return a choice for each session: to switch to it, or to restore it from the trash."""
    choices = []
    for info in infos:
        action = "restore" if info.trashed_at else "switch"
        choices.append(Choice(label=_short_name(info), command=f"/sessions {action} {info.id}"))
    return choices


def format_session_count(count: int) -> str:
    return "1 session" if count == 1 else f"{count:,} sessions"


def _short_name(info: SessionInfo) -> str:
    line = " ".join(info.label.split()) or "(no name)"
    return line if len(line) <= _MAX_NAME_CHARS else line[: _MAX_NAME_CHARS - 1] + "…"


def _abbreviate(number: int) -> str:
    if number >= 999_950:  # which would otherwise round to 1000.0k
        return f"{number / 1e6:.1f}M"
    return f"{number / 1e3:.1f}k" if number >= 1000 else str(number)


def _format_time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M}" if time else ""
