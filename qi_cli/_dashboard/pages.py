"""What each page shows. Only that of one session reads a transcript."""

import asyncio
import json
from collections.abc import Awaitable, Mapping, Sequence
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request

from qi_cli._dashboard import charts
from qi_cli._dashboard.paging import Pager, page_number
from qi_cli._dashboard.showing import Screen, last_name
from qi_cli._dashboard.timeline import Timeline
from qi_core import Runtime, Session, SessionInfo, Sessions
from qi_core.chat import transcript
from qi_core.errors import QiError
from qi_core.evals import trend
from qi_core.extensions import AuditLog, tasks

T = TypeVar("T")

_RECENT_SESSIONS = 8
_RECENT_EVENTS = 20
_SESSIONS_A_PAGE = 50
_STEPS_A_PAGE = 100
_EVENTS_A_PAGE = 100
_LISTED_AT_ONCE = 10_000
_FREE_TEXT = ("text", "input", "output")
"""The keys of an audit event's payload that may have what was said."""


class Pages:
    """Each public method answers a request with HTML, or raises."""

    def __init__(self, screen: Screen, *, sessions: Sessions, audit: AuditLog, evals: Path) -> None:
        self._screen = screen
        self._sessions = sessions
        self._audit = audit
        self._evals = evals

    async def overview(self, request: Request) -> str:
        infos, problems = await self._listing()
        runs = await _or_note(problems, "The evals", asyncio.to_thread(trend, folder=self._evals))
        return self._screen.render(
            "overview",
            infos=infos,
            cost=charts.known_cost(infos),
            daily=charts.by_day(infos),
            trends=charts.by_run(runs)[:2],
            recent=[(it, self._title(it)) for it in infos[:_RECENT_SESSIONS]],
            problems=problems,
        )

    async def sessions(self, request: Request) -> str:
        infos, problems = await self._listing()
        filters = self._filters(request, "project", "title")
        # The filters see just what the page shows, or they would tell what it hides.
        clean = self._screen.clean
        projects = {cwd: clean(last_name(cwd)) for cwd in {it.cwd for it in infos} if cwd}
        if project := filters["project"]:
            infos = [it for it in infos if projects.get(it.cwd or "") == project]
        if sought := filters["title"].casefold():
            infos = [it for it in infos if sought in f"{clean(self._title(it))} {it.id}".casefold()]
        pager = Pager.of(request, _SESSIONS_A_PAGE, len(infos), **filters)
        return self._screen.render(
            "sessions",
            found=[(it, self._title(it)) for it in infos[pager.part]],
            projects=sorted({*projects.values()} - {""}),
            pager=pager,
            problems=problems,
        )

    async def session(self, request: Request) -> str:
        session = await self._sessions.open(request.path_params["id"])
        info, problems = await self._sessions.info(session), [*session.damage]
        timeline = Timeline(session)
        pager = Pager.of(request, _STEPS_A_PAGE, timeline.steps)
        work = await _or_note(problems, "Its tasks", _tasks_of(session))
        subagents = await _or_note(problems, "Its subagents", self._sessions.subagents(session))
        events = await _or_note(problems, "Its events", self._events_of(info))
        said = (
            await _or_note(problems, "Its text", transcript(session)) if self._screen.text else ()
        )
        return self._screen.render(
            "session",
            session=session,
            info=info,
            title=self._subagents_title(session) if session.owner else self._title(info),
            turns=timeline.turns(pager.part),
            pager=pager,
            blocks={it.key: it for it in said},
            subagents={it.id: (it, self._subagents_title(it.session)) for it in subagents},
            work=work,
            events=events,
            problems=problems,
        )

    async def audit(self, request: Request) -> str:
        filters = self._filters(request, "session", "event")
        # One more than is needed, to learn whether there is another page.
        events = await self._events(page_number(request) * _EVENTS_A_PAGE + 1, **filters)
        pager = Pager.of(request, _EVENTS_A_PAGE, len(events), **filters)
        return self._screen.render("audit", events=events[pager.part], pager=pager)

    async def evals(self, request: Request) -> str:
        runs = await asyncio.to_thread(trend, folder=self._evals)
        return self._screen.render("evals", runs=runs, charts=charts.by_run(runs))

    def _filters(self, request: Request, *names: str) -> dict[str, str]:
        return {it: self._screen.clean(request.query_params.get(it, "").strip()) for it in names}

    async def _listing(self) -> tuple[list[SessionInfo], list[str]]:
        """Return every session's summary, newest first, and what could not be read."""
        infos, skipped, cursor = list[SessionInfo](), list[str](), None
        while True:
            page = await self._sessions.list(limit=_LISTED_AT_ONCE, cursor=cursor)
            infos += page.items
            skipped += page.skipped
            if not (cursor := page.cursor):
                return infos, skipped

    async def _events_of(self, info: SessionInfo) -> list[dict[str, Any]]:
        """Only the days around its entries are read, or a short session would cost them all."""
        first, last = (it and it.astimezone(UTC) for it in (info.created, info.updated))
        days = {"since": first, "until": last and last + timedelta(1)}
        return await self._events(_RECENT_EVENTS, session=info.id, **days)

    async def _events(self, last: int, **filters: Any) -> list[dict[str, Any]]:
        """Return audit events, the newest first, with each payload as `facts` and `texts`."""
        given = {name: it for name, it in filters.items() if it}
        records = await asyncio.to_thread(self._audit.read, last=last, **given)
        return [_event(it, self._screen.text) for it in reversed(records)]

    def _title(self, info: SessionInfo) -> str:
        if self._screen.text:
            return info.label
        # A copy is named after its source's label, which may be a prompt.
        if info.title.endswith(("@fork", "(copy)")):
            return f"Copy of {info.forked_from or 'a session'}"
        return info.title

    def _subagents_title(self, session: Session) -> str:
        """One that was given no title has the start of its prompt for one."""
        match session.entries[:1]:
            case [{"assignment": {"prompt": str(prompt)}}]:
                if self._screen.text or not " ".join(prompt.split()).startswith(session.title):
                    return session.title
        return f"Subagent {session.id}"


def explain(error: Exception) -> str:
    """Say what has failed. Any message but one of ours might quote a transcript."""
    if isinstance(error, QiError):
        return str(error)
    if isinstance(error, OSError):
        return f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
    return f"What is stored is not in the expected form ({type(error).__name__})."


async def _or_note(problems: list[str], part: str, work: Awaitable[Sequence[T]]) -> Sequence[T]:
    """Keep one damaged part from taking the whole page with it."""
    try:
        return await work
    except Exception as error:
        problems.append(f"{part} cannot be shown. {explain(error)}")
        return ()


async def _tasks_of(session: Session) -> list[Sequence[str]]:
    """Return the table of a session's tasks or to-dos, with the names of its columns first."""
    async with Runtime(extensions=[tasks()]) as runtime:
        for command in ("/tasks", "/todos"):
            if table := (await runtime.command(command, session=session)).table:
                return [table.columns, *table.rows]
    return []


def _event(record: Mapping[str, Any], text: bool) -> dict[str, Any]:
    facts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in record["payload"].items()
        if value is not None
    }
    texts = {name: facts.pop(name) for name in _FREE_TEXT if name in facts}
    return {**record, "facts": facts, "texts": texts if text else {}}
