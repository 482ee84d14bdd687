"""The commands that choose, name and move sessions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import cycle
from pathlib import Path

from qi_core._session_manager.info import SessionInfo
from qi_core.chat._desk import Desk
from qi_core.chat._view import Answer, Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError

_MOST_LISTED = 5000
_AGES = (("d", 86_400), ("h", 3600), ("min", 60))
_DOCUMENTS = (".md", ".markdown", ".html", ".htm", ".json")


def _quoted(word: str) -> str:
    return '"' + word.replace('"', '""') + '"'


def _check_stored(desk: Desk) -> None:
    if not desk.session.stored:
        raise InvalidInput("This session has nothing in it yet. Send a prompt first.")


def _title(given: str) -> str:
    """Quotes around the whole of a name are no part of it."""
    return given[1:-1] if re.fullmatch(r"([\"'])[^\"']*\1", given) else given


async def new(desk: Desk, name: str) -> Outcome | None:
    if not await desk.may_leave():
        return None
    session = await desk.sessions.new(title=_title(name)) if name else desk.sessions.reserve()
    return Outcome(session=session, text="This is a new session.")


async def name(desk: Desk, title: str) -> str | None:
    given = _title(title) or await desk.write("Name this session", "Name", text=desk.session.title)
    return given and f"/sessions rename {desk.session.id} -- {_quoted(given)}"


async def describe(desk: Desk, id: str) -> str:
    return f"/sessions info {id}"


async def clone(desk: Desk, name: str) -> Outcome | None:
    _check_stored(desk)
    if not await desk.may_leave():
        return None
    copy = await desk.sessions.clone(desk.session, title=_title(name) or None)
    return Outcome(session=copy, text=f"This is a copy of {desk.session.id}, with every branch.")


async def export(desk: Desk, arguments: str) -> str:
    _check_stored(desk)
    given = _title(arguments.removesuffix("--force").strip())
    words = ["/sessions export", f"--out={_quoted(given or f'qi-{desk.session.id}.jsonl')}"]
    if Path(given).suffix.lower() not in _DOCUMENTS:
        words.append("--format=jsonl")
    if arguments.endswith("--force") or not given:  # so named, it is an older export
        words.append("--force")
    return " ".join(words)


async def import_file(desk: Desk, arguments: str) -> str | None:
    file, flag, id = arguments.partition(" --id")
    if not file:
        raise InvalidInput("Name the file: /import FILE.")
    if not await desk.may_leave():
        return None
    outcome = await desk.command(f"/sessions import --here {_quoted(_title(file))}{flag}{id}")
    return f"/sessions switch {outcome.data['imported'][0]}"


async def manage(desk: Desk, arguments: str) -> Outcome | str | None:
    if arguments.split()[:1] == ["new"] and not await desk.may_leave():
        return None
    return await desk.command(f"/sessions {arguments}") if arguments else "/resume"


async def resume(desk: Desk, id: str) -> Outcome | str | None:
    return f"/sessions switch {id}" if id else await _Picker(desk).pick()


class _Picker:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._on = {"tab": False, "ctrl+n": False, "ctrl+p": False}
        self._orders = cycle(["tree", "recent", "relevance"])
        self._order = next(self._orders)
        self._infos: dict[str, SessionInfo] = {}

    async def pick(self) -> Outcome | str | None:
        answer: Answer | None = Answer()
        while answer and (answer := await self._desk.ask(await self._dialog(answer))):
            if answer.key in self._on:
                self._on[answer.key] = not self._on[answer.key]
            elif answer.key == "ctrl+s":
                self._order = next(self._orders)
            elif answer.key == "enter":
                is_here = answer.value == self._desk.session.id
                return None if is_here else f"/sessions switch {answer.value}"
            elif answer.value and (outcome := await self._change(answer)):
                if outcome.session:  # it was this one that went
                    return outcome
                self._desk.draw(outcome)
        return None

    async def _change(self, answer: Answer) -> Outcome | None:
        desk, info = self._desk, self._infos[answer.value]
        try:
            if answer.key == "ctrl+r":
                if title := await desk.write(f"Rename {info.id}", "Name", text=info.title):
                    return await desk.command(f"/sessions rename {info.id} -- {_quoted(title)}")
            elif await desk.choose(f"Move {info.label!r:.60} to the trash?", "Yes", "No") == 0:
                outcome = await desk.command(f"/sessions delete {info.id}")
                text = f"{outcome.text} To undo that: /sessions restore {info.id}"
                return Outcome(text=text, session=outcome.session)
        except QiError as error:
            desk.fail(error)
        return None

    async def _dialog(self, last: Answer) -> Dialog:
        everywhere, named, paths = self._on["tab"], self._on["ctrl+n"], self._on["ctrl+p"]
        infos = [it for it in await self._listed(everywhere) if it.title or not named]
        self._infos = {it.id: it for it in infos}
        rows = _with_forks(infos) if self._order == "tree" else ((it, 0) for it in infos)
        options = [
            Option(
                ("└ " if depth else "") + (it.label or "(no messages)"),
                it.id,
                detail=_facts(it, project=everywhere or paths),
                depth=max(depth - 1, 0),
                current=it.id == self._desk.session.id,
            )
            for it, depth in rows
        ]
        scope = "every project" if everywhere else "this project"
        return Dialog(
            title=f"{'Named sessions' if named else 'Sessions'} of {scope}",
            options=options,
            selected=last.value,
            field="Search",
            text=last.text,
            ranked=self._order == "relevance",
            keys={
                "tab": "this project" if everywhere else "all projects",
                "ctrl+r": "rename",
                "ctrl+d": "delete",
                "ctrl+n": "named",
                "ctrl+s": f"sort ({self._order})",
                "ctrl+p": "paths",
            },
        )

    async def _listed(self, everywhere: bool) -> list[SessionInfo]:
        desk, infos, cursor = self._desk, list[SessionInfo](), None
        cwd = None if everywhere else desk.runtime.workspace.root
        while len(infos) < _MOST_LISTED:
            page = await desk.sessions.list(cwd=cwd, limit=1000, cursor=cursor)
            infos += page.items
            if (cursor := page.cursor) is None:
                return infos
        desk.warn(f"These are the newest {_MOST_LISTED:,}. For older ones: /sessions search TEXT")
        return infos


def _with_forks(infos: Sequence[SessionInfo]) -> Iterator[tuple[SessionInfo, int]]:
    """Yield each with its depth, a fork under its source. Imports can make a ring of sources."""
    left = {it.id: it for it in infos}
    forks = defaultdict(list)
    for it in infos:
        forks[it.forked_from].append(it)
    for root in [*(it for it in infos if it.forked_from not in left), *infos]:
        stack = [(root, 0)]
        while stack:
            info, depth = stack.pop()
            if left.pop(info.id, None):
                yield info, depth
                stack += ((it, depth + 1) for it in reversed(forks[info.id]))


def _facts(info: SessionInfo, *, project: bool) -> str:
    seconds = (datetime.now(UTC) - info.updated).total_seconds() if info.updated else 0
    age = next((f"{seconds // size:.0f} {unit}" for unit, size in _AGES if seconds >= size), "now")
    parts = [
        age,
        f"{info.messages:,} message{'' if info.messages == 1 else 's'}",
        info.id,
        info.cwd if project else "",
    ]
    return " · ".join(filter(None, parts))
