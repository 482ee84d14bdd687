"""The plugin that can undo what the file tools did."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from qi_core import Context, Entry, Limits, Session, Sessions, ToolCall, Workspace, hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config
from qi_core.errors import ConfigError, InvalidInput, RewindConflict, SessionBusy, WorkspaceError
from qi_core.extensions._git import WORKTREE_STATE
from qi_core.extensions._rewind._recording import (
    CHANGE,
    Change,
    Recording,
    content,
    digest,
    missing,
)

_REWOUND = "qi_core.rewound"
_FILE_TOOLS = ("write", "edit")
_NAMED = 50
_SKIP = "skip-conflicts"


class _Stuck(Exception):
    """A file cannot be put back, for this reason."""


class _Made(NamedTuple):
    back: int
    """How many turns ago."""
    id: str
    change: Change
    session: Session
    """The one that has its entry and its blob."""


async def _standing(session: Session, root: str) -> list[_Made]:
    """Return what is not undone, the newest first, with what subagents did in this folder.

    What was undone in a copy of its folder still stands in any other.
    """
    found, back, undone = list[_Made](), 1, set[tuple[str, str]]()
    for entry, whose in reversed(await _interleaved(session)):
        if entry.get("custom_type") == CHANGE:
            places = {(entry.id, root), (entry.id, (change := entry["data"])["root"])}
            if undone.isdisjoint(places) and (whose is session or change["root"] == root):
                found.append(_Made(back, entry.id, change, whose))
        elif whose is session and entry.get("custom_type") == _REWOUND:
            undone.update((id, entry["data"]["root"]) for id in entry["data"]["changes"])
        back += whose is session and entry.starts_turn
    return found


async def _interleaved(session: Session) -> list[tuple[Entry, Session]]:
    """Return a branch, with each subagent's entries where the branch first takes note of them."""
    children = {it.id: it.session for it in await Sessions(session.store).subagents(session)}
    merged, taken = list[tuple[Entry, Session]](), dict.fromkeys(children, 0)
    for entry in session.branch():
        marks = entry.get("qi_core", {}).get("subagent", {}) if children else {}
        if child := children.get(id := marks.get("id", "")):
            count = len(child.entries) if marks.get("closed") else marks.get("billed", taken[id])
            merged += [(it, child) for it in child.entries[taken[id] : count]]
            taken[id] = count
        merged.append((entry, session))
    return merged + [
        (it, child) for id, child in children.items() for it in child.entries[taken[id] :]
    ]


def _next(left: list[_Made], now: str | None) -> _Made:
    """Take the newest change. Between sessions, only the content can tell which that is."""
    newest = {it.session.id: it for it in reversed(left)}.values()
    left.remove(found := next((it for it in newest if it.change["after"] == now), left[0]))
    return found


async def _as_it_was(data: bytes | None, made: Sequence[_Made]) -> bytes | None:
    """Take a file's content back through its changes, the newest first."""
    now = await asyncio.to_thread(digest, data)
    is_made = len({it.session.id for it in made}) > 1 and any(
        now == it.change["after"] for it in made
    )
    if now == made[-1].change["before"] and "lost" not in made[-1].change and not is_made:
        return data  # by the user's hand, or by a rewind that was cut short
    left = [*made]
    while left:
        _, _, change, session = _next(left, now)
        if now != change["after"]:
            if now == change["before"]:
                continue  # that write failed
            raise _Stuck("it has been changed since" if data is not None else "it is gone")
        if "lost" in change:
            raise _Stuck(change["lost"])
        if change["before"] is None:
            data = None
        elif (span := await session.blob(change["blob"])) is not None:
            new = data or b""
            data = new[: change["head"]] + span + new[len(new) - change["tail"] :]
        if (now := await asyncio.to_thread(digest, data)) != change["before"]:
            raise _Stuck("the store has lost its old content")
    return data


async def rewind_files(
    session: Session, workspace: Workspace, *, turns: int = 1, keep: Iterable[str] = ()
) -> list[str]:
    """Undo the changes that `rewind()` recorded in a session's last turns, and return the paths.

    The conversation stays. So do the files in `keep`. If any other cannot be put back, this
    changes nothing and raises `RewindConflict`. During a turn, it raises `SessionBusy`.
    """
    if not isinstance(session, Session):
        raise InvalidInput("rewind_files takes a Session. Get one with `await sessions.open(id)`.")
    if type(turns) is not int or turns < 1 or isinstance(keep, str):
        raise InvalidInput("turns= takes a whole number from 1 up, and keep= a list of paths.")
    async with session.hold() as append:
        for child in await Sessions(session.store).subagents(session):
            apart = child.assignment.isolation and child.session.state(WORKTREE_STATE) is not False
            if child.status == "running" and not (child.assignment.read_only or apart):
                raise SessionBusy(f"The subagent {child.id} may still edit. Wait, or stop it.")
        standing, kept = await _standing(session, workspace.root), {*keep}
        due = [it for it in standing if it.back <= turns and it.change["path"] not in kept]
        by_path, ids = dict[str, list[_Made]](), [it.id for it in due]
        for it in due:
            by_path.setdefault(it.change["path"], []).append(it)
        targets = await _targets(workspace, by_path)
        await _put_back(workspace, targets)
        made = {folder for it in due for folder in it.change.get("folders", ())}
        for folder in sorted(made, reverse=True):
            with suppress(WorkspaceError):  # it holds something else by now
                if await workspace.resolve(f"./{folder}") == folder:
                    await workspace.list(f"./{folder}")
                    await workspace.remove(f"./{folder}")
        if ids:
            done = {"changes": ids, "paths": [*targets], "turn": session.usage().turns}
            await append(_REWOUND, {**done, "root": workspace.root})
        return [*targets]


async def _put_back(workspace: Workspace, targets: dict[str, bytes | None]) -> None:
    for done, (path, data) in enumerate(targets.items()):
        try:
            if data is None:
                await workspace.remove(f"./{path}")
            else:
                await workspace.write(f"./{path}", data)
        except WorkspaceError as error:
            so_far = ", ".join([*targets][:done]) or "nothing"
            raise WorkspaceError(
                f"{error} Put back so far: {so_far}. Mend that, and rewind again."
            ) from None


async def _targets(
    workspace: Workspace, by_path: dict[str, list[_Made]]
) -> dict[str, bytes | None]:
    """Return what each file must hold again, of those that hold something else now."""
    targets, conflicts = {}, {}
    for path, changes in sorted(by_path.items()):
        try:
            if await workspace.resolve(f"./{path}") != path:
                raise _Stuck("it is a link now")
            data = await content(workspace, path, 20 * Limits().file_bytes)
            if (old := await _as_it_was(data, changes)) != data:
                targets[path] = old
        except (_Stuck, WorkspaceError) as why:
            conflicts[path] = str(why).rstrip(".")
    # Another folder can stand for the turn's own, if it has something to put back.
    for path, ((_, _, change, _), *_) in sorted(by_path.items()):
        if change["root"] != workspace.root and (path in conflicts or not targets):
            conflicts[path] = f"it was changed in {change['root']}, and is not so here"
    if conflicts:
        raise RewindConflict(conflicts)
    return targets


async def _command(call: Invocation) -> Outcome:
    words = call.arguments.replace(f"--{_SKIP}", _SKIP).split()
    skips = _SKIP in words
    count, *others = [it for it in words if it != _SKIP] or ["1"]
    if others or not (count.isdecimal() and len(count) < 10 and int(count)):
        raise InvalidInput(f"Use /rewind [TURNS] [{_SKIP}], with TURNS from 1 up.")
    if (session := call.session) is None or not session.entries:
        raise InvalidInput("This session is new, so there is nothing to undo. Choose another.")
    conflicts = dict[str, str]()
    try:
        paths = await rewind_files(session, call.workspace, turns=int(count))
    except RewindConflict as error:
        conflicts = error.conflicts
        if not skips:
            text = f"{error}\nTo undo the rest: /rewind {count} {_SKIP}"
            return Outcome(text=text, failed=True, data={"paths": [], "conflicts": conflicts})
        paths = await rewind_files(session, call.workspace, turns=int(count), keep=conflicts)
    lines = [
        f"{'Removed' if await missing(call.workspace, it) else 'Put back'} {it}" for it in paths
    ]
    lines = lines or ["There is no change by a file tool to undo."]
    lines += [f"Left {path}: {why}" for path, why in conflicts.items()]
    if not (paths or conflicts) and (older := await _standing(session, call.workspace.root)):
        lines.append(f"/rewind {older[0].back} reaches the latest.")
    return Outcome(text="\n".join(lines), data={"paths": paths, "conflicts": conflicts})


class _Rewind:
    __name__ = "rewind"

    def __init__(self, tools: Iterable[str], holds_key: Callable[[bytes], bool]) -> None:
        self._tools = {*tools}
        self._holds_key = holds_key

    @hookimpl
    def qi_workspace(self, workspace: Workspace, call: ToolCall, ctx: Context) -> Workspace | None:
        if call.name not in self._tools:
            return None
        return cast(Workspace, Recording(workspace, ctx, self._holds_key))

    @hookimpl
    def qi_context(self, ctx: Context) -> dict[str, str] | None:
        if (last := ctx.session.state(_REWOUND)) is None:
            return None
        if ctx.session.usage().turns > last["turn"] + 1:
            return {"rewind": ""}
        return {"rewind": _told(ctx.session, last)}

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Undo the file tools' changes of the last turn, or of that many"
        return [Command(name="rewind", description=description, function=_command)]


def _told(session: Session, last: dict[str, Any]) -> str:
    """Name the files of every rewind since the last prompt but one."""
    marks = (it["data"] for it in session.branch() if it.get("custom_type") == _REWOUND)
    paths = sorted({path for it in marks if it["turn"] == last["turn"] for path in it["paths"]})
    named = ", ".join(paths[:_NAMED]) + " and more" * (len(paths) > _NAMED)
    text = f"After turn {last['turn']}, the user undid your recent changes to: {named}."
    return f"{text} Read them again before you rely on them." if paths else ""


def rewind(*, tools: Iterable[str] = _FILE_TOOLS) -> object:
    """Return the plugin with `/rewind`. It records what these tools write through the workspace."""
    if isinstance(tools, str):
        raise ConfigError("tools= takes a list of names, not one string.")
    return _Rewind(tools, lambda data: False)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    def holds_key(data: bytes) -> bool:
        return config.mask(text := data.decode(errors="replace")) != text

    return [_Rewind(_FILE_TOOLS, holds_key)]
