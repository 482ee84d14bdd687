"""The data behind each page. Only the page of a single session reads a transcript."""

import asyncio
import json
from collections.abc import Awaitable, Mapping, Sequence
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request

from qi_cli._dashboard import charts
from qi_cli._dashboard.pager import Pager, page_number
from qi_cli._dashboard.renderer import Renderer, base_name
from qi_cli._dashboard.timeline import Timeline
from qi_core import Runtime, Session, SessionInfo, Sessions
from qi_core.chat import Block, transcript
from qi_core.entries import StoredAssignment
from qi_core.errors import QiError
from qi_core.evals import trend
from qi_core.extensions import AuditLog, tasks

T = TypeVar("T")

_RECENT_SESSIONS = 8
_RECENT_EVENTS = 20
_SESSIONS_PER_PAGE = 50
_STEPS_PER_PAGE = 100
_EVENTS_PER_PAGE = 100
_LISTING_BATCH = 10_000
_FREE_TEXT_KEYS = ("text", "input", "output")
"""The keys of an audit event's payload that may contain text from a conversation."""


class Pages:
    """The dashboard's pages. Each public method returns the HTML for a request, or raises."""

    def __init__(
        self, renderer: Renderer, *, sessions: Sessions, audit: AuditLog, evals: Path
    ) -> None:
        self._renderer = renderer
        self._sessions = sessions
        self._audit = audit
        self._evals = evals

    async def overview(self, request: Request) -> str:
        infos, problems = await self._list_sessions()
        runs = await _tolerate_failure(
            problems, "The evals", asyncio.to_thread(trend, folder=self._evals)
        )
        return self._renderer.render(
            "overview",
            infos=infos,
            cost=charts.known_cost(infos),
            daily=charts.by_day(infos),
            trends=charts.by_run(runs)[:2],
            recent=[(info, self._title(info)) for info in infos[:_RECENT_SESSIONS]],
            problems=problems,
        )

    async def sessions(self, request: Request) -> str:
        infos, problems = await self._list_sessions()
        filters = self._read_filters(request, "project", "title")
        # The filters match only cleaned text, or a search could reveal what the page hides.
        clean = self._renderer.clean
        folders = {info.cwd for info in infos if info.cwd}
        projects = {folder: clean(base_name(folder)) for folder in folders}
        if project := filters["project"]:
            infos = [info for info in infos if projects.get(info.cwd or "") == project]
        if query := filters["title"].casefold():
            infos = [
                info
                for info in infos
                if query in f"{clean(self._title(info))} {info.id}".casefold()
            ]
        pager = Pager.from_request(request, _SESSIONS_PER_PAGE, len(infos), **filters)
        return self._renderer.render(
            "sessions",
            rows=[(info, self._title(info)) for info in infos[pager.window]],
            projects=sorted({*projects.values()} - {""}),
            pager=pager,
            problems=problems,
        )

    async def session(self, request: Request) -> str:
        session = await self._sessions.open(request.path_params["id"])
        info = await self._sessions.info(session)
        problems = list(session.damage)
        timeline = Timeline(session)
        pager = Pager.from_request(request, _STEPS_PER_PAGE, timeline.step_count)
        task_table = await _tolerate_failure(problems, "Its tasks", _task_table(session))
        subagents = await _tolerate_failure(
            problems, "Its subagents", self._sessions.subagents(session)
        )
        events = await _tolerate_failure(problems, "Its events", self._session_events(info))
        blocks: Sequence[Block] = ()
        if self._renderer.shows_text:
            blocks = await _tolerate_failure(problems, "Its text", transcript(session))
        return self._renderer.render(
            "session",
            session=session,
            info=info,
            title=self._subagent_title(session) if session.owner else self._title(info),
            turns=timeline.turns(pager.window),
            pager=pager,
            blocks={block.key: block for block in blocks},
            subagents={
                subagent.id: (subagent, self._subagent_title(subagent.session))
                for subagent in subagents
            },
            task_table=task_table,
            events=events,
            problems=problems,
        )

    async def audit(self, request: Request) -> str:
        filters = self._read_filters(request, "session", "event")
        # One extra event shows whether there is another page.
        events = await self._read_events(page_number(request) * _EVENTS_PER_PAGE + 1, **filters)
        pager = Pager.from_request(request, _EVENTS_PER_PAGE, len(events), **filters)
        return self._renderer.render("audit", events=events[pager.window], pager=pager)

    async def evals(self, request: Request) -> str:
        runs = await asyncio.to_thread(trend, folder=self._evals)
        return self._renderer.render("evals", runs=runs, charts=charts.by_run(runs))

    def _read_filters(self, request: Request, *names: str) -> dict[str, str]:
        query = request.query_params
        return {name: self._renderer.clean(query.get(name, "").strip()) for name in names}

    async def _list_sessions(self) -> tuple[list[SessionInfo], list[str]]:
        """Return every session's summary, newest first, and a note on each unreadable one."""
        infos: list[SessionInfo] = []
        skipped: list[str] = []
        cursor = None
        while True:
            page = await self._sessions.list(limit=_LISTING_BATCH, cursor=cursor)
            infos += page.items
            skipped += page.skipped
            cursor = page.cursor
            if not cursor:
                return infos, skipped

    async def _session_events(self, info: SessionInfo) -> list[dict[str, Any]]:
        """Return a session's latest audit events.

        Only the days of the session are read, or a session with few events would scan the log.
        """
        since = info.created.astimezone(UTC) if info.created else None
        until = info.updated.astimezone(UTC) + timedelta(days=1) if info.updated else None
        return await self._read_events(_RECENT_EVENTS, session=info.id, since=since, until=until)

    async def _read_events(self, last: int, **filters: Any) -> list[dict[str, Any]]:
        """Return audit events, the newest first, with each payload as `facts` and `texts`."""
        filters = {name: value for name, value in filters.items() if value}
        records = await asyncio.to_thread(self._audit.read, last=last, **filters)
        return [_prepare_event(record, self._renderer.shows_text) for record in reversed(records)]

    def _title(self, info: SessionInfo) -> str:
        if self._renderer.shows_text:
            return info.label
        # A copy is named after its source's label, which may be a prompt.
        if info.title.endswith(("@fork", "(copy)")):
            return f"Copy of {info.forked_from or 'a session'}"
        return info.title

    def _subagent_title(self, session: Session) -> str:
        """Return a subagent's title, unless it would reveal a prompt that must stay hidden."""
        first = session.entries[0].view if session.entries else None
        prompt = first.prompt if isinstance(first, StoredAssignment) else None
        if isinstance(prompt, str):
            # A subagent that was given no title is named after the start of its prompt.
            quotes_prompt = " ".join(prompt.split()).startswith(session.title)
            if self._renderer.shows_text or not quotes_prompt:
                return session.title
        return f"Subagent {session.id}"


def describe_error(error: Exception) -> str:
    """Describe a failure safely. Only a `QiError`'s message is sure not to quote a transcript."""
    if isinstance(error, QiError):
        return str(error)
    if isinstance(error, OSError):
        return f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
    return f"What is stored is not in the expected form ({type(error).__name__})."


async def _tolerate_failure(
    problems: list[str], part: str, work: Awaitable[Sequence[T]]
) -> Sequence[T]:
    """Await one part of a page. If it fails, add to `problems` so that the rest still shows."""
    try:
        return await work
    except Exception as error:
        problems.append(f"{part} cannot be shown. {describe_error(error)}")
        return ()


async def _task_table(session: Session) -> list[Sequence[str]]:
    """Return the table of a session's tasks or to-dos, with its headings as the first row."""
    async with Runtime(extensions=[tasks()]) as runtime:
        for command in ("/tasks", "/todos"):
            if table := (await runtime.command(command, session=session)).table:
                return [table.columns, *table.rows]
    return []


def _prepare_event(record: Mapping[str, Any], shows_text: bool) -> dict[str, Any]:
    """Split an event's payload into `facts`, which always show, and `texts`, which may not."""
    facts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in record["payload"].items()
        if value is not None
    }
    texts = {name: facts.pop(name) for name in _FREE_TEXT_KEYS if name in facts}
    return {**record, "facts": facts, "texts": texts if shows_text else {}}
