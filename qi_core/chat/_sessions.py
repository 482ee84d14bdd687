"""The commands that choose, name and move sessions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import cycle
from pathlib import Path

from qi_core._sessions._info import SessionInfo
from qi_core.chat._desk import Desk
from qi_core.chat._view import Answer, Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError

_MOST_LISTED = 5000
_AGES = (("d", 86_400), ("h", 3600), ("min", 60))
_DOCUMENTS = (".md", ".markdown", ".html", ".htm", ".json")


def _quoted(word: str) -> str:
    if word[:1] == word[-1:] in ("'", '"'):
        return word
    return '"' + word.replace('"', '""') + '"'


def _check_stored(desk: Desk) -> None:
    if not desk.session.stored:
        raise InvalidInput("This session has nothing in it yet. Send a prompt first.")


async def new(desk: Desk, name: str) -> Outcome | str:
    if name:
        return f"/sessions new -- {_quoted(name)}"
    return Outcome(session=desk.sessions.reserve(), text="This is a new session.")


async def name(desk: Desk, title: str) -> str | None:
    given = title or await desk.write("Name this session", "Name", text=desk.session.title)
    return given and f"/sessions rename {desk.session.id} -- {_quoted(given)}"


async def describe(desk: Desk, id: str) -> str:
    return f"/sessions info {id}"


async def clone(desk: Desk, name: str) -> Outcome:
    _check_stored(desk)
    copy = await desk.sessions.clone(desk.session, title=name or None)
    return Outcome(session=copy, text=f"This is a copy of {desk.session.id}, with every branch.")


async def export(desk: Desk, file: str) -> str:
    _check_stored(desk)
    file, forced = file.removesuffix("--force").strip(), file.endswith("--force")
    is_document = Path(file.strip("'\"")).suffix.lower() in _DOCUMENTS
    flags = "" if is_document else " --format=jsonl"
    flags += " --force" if forced or not file else ""
    return f"/sessions export --out={_quoted(file or f'qi-{desk.session.id}.jsonl')}{flags}"


async def import_file(desk: Desk, file: str) -> str:
    if not file:
        raise InvalidInput("Name the file: /import FILE.")
    words = file if " --id" in file else _quoted(file)
    outcome = await desk.command(f"/sessions import --here {words}")
    return f"/sessions switch {outcome.data['imported'][0]}"


async def manage(desk: Desk, arguments: str) -> Outcome | str:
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
        while answer and (answer := await self._desk.view.ask(await self._dialog(answer))):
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
        everywhere, named, paths = self._on.values()
        infos = [it for it in await self._listed(everywhere) if it.title or not named]
        self._infos = {it.id: it for it in infos}
        rows = _with_forks(infos) if self._order == "tree" else ((it, 0) for it in infos)
        options = [
            Option(
                it.label or "(no messages)",
                it.id,
                _facts(it, project=everywhere or paths),
                depth=depth,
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
    parts = [age, f"{info.messages:,} messages", info.id, info.cwd if project else ""]
    return " · ".join(filter(None, parts))
