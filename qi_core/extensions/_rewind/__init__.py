"""The plugin that records the file tools' changes, and the `/rewind` command that undoes them."""

from collections.abc import Iterable
from typing import cast

from qi_core import Context, Session, ToolCall, Workspace, hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config
from qi_core.entries import CustomEntry
from qi_core.errors import InvalidInput, RewindConflict
from qi_core.extensions._rewind.recorder import RecordingWorkspace, missing_paths
from qi_core.extensions._rewind.undo import REWIND_ENTRY, rewind_files, undoable_changes
from qi_core.extensions._shared.options import check_names

__all__ = ["rewind", "rewind_files"]

_FILE_TOOLS = ("write", "edit")
_MAX_PATHS_FOR_MODEL = 50
_SKIP = "skip-conflicts"


def _parse_arguments(arguments: str) -> tuple[int, bool]:
    """Return how many turns `/rewind` is to undo, and whether it is to skip conflicts."""
    words = arguments.replace(f"--{_SKIP}", _SKIP).split()
    count, *extra = [word for word in words if word != _SKIP] or ["1"]
    if extra or not (count.isdecimal() and len(count) < 10 and int(count)):
        raise InvalidInput(f"Use /rewind [TURNS] [{_SKIP}], with TURNS from 1 up.")
    return int(count), _SKIP in words


async def _rewind_command(call: Invocation) -> Outcome:
    turns, skip_conflicts = _parse_arguments(call.arguments)
    session, workspace = call.session, call.workspace
    if session is None or not session.entries:
        raise InvalidInput("This session is new, so there is nothing to undo. Choose another.")
    conflicts: dict[str, str] = {}
    try:
        paths = await rewind_files(session, workspace, turns=turns)
    except RewindConflict as error:
        conflicts = error.conflicts
        if not skip_conflicts:
            text = f"{error}\nTo undo the rest: /rewind {turns} {_SKIP}"
            return Outcome(text=text, failed=True, data={"paths": [], "conflicts": conflicts})
        paths = await rewind_files(session, workspace, turns=turns, keep=conflicts)
    lines = []
    for path in paths:
        action = "Removed" if await missing_paths(workspace, path) else "Put back"
        lines.append(f"{action} {path}")
    if not paths:
        lines.append("There is no change by a file tool to undo.")
    lines += [f"Left {path}: {reason}" for path, reason in conflicts.items()]
    if not paths and not conflicts:
        older = await undoable_changes(session, workspace.root)
        if older:
            lines.append(f"/rewind {older[0].turns_ago} reaches the latest change.")
    return Outcome(text="\n".join(lines), data={"paths": paths, "conflicts": conflicts})


class _Rewind:
    """The plugin that `rewind` returns."""

    __name__ = "rewind"

    def __init__(self, tools: Iterable[str]) -> None:
        self._tools = set(tools)

    @hookimpl
    def qi_workspace(self, workspace: Workspace, call: ToolCall, ctx: Context) -> Workspace | None:
        if call.name not in self._tools:
            return None
        return cast(Workspace, RecordingWorkspace(workspace, ctx))

    @hookimpl
    def qi_context(self, ctx: Context) -> dict[str, str] | None:
        """Tell the model about a rewind, during the turn that follows it."""
        last_rewind = ctx.session.state(REWIND_ENTRY)
        if last_rewind is None:
            return None
        if ctx.session.usage().turns > last_rewind["turn"] + 1:
            return {"rewind": ""}
        return {"rewind": _describe_rewinds(ctx.session, last_rewind["turn"])}

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Undo the file tools' changes of the last turn, or of that many"
        return [Command(name="rewind", description=description, function=_rewind_command)]


def _describe_rewinds(session: Session, turn: int) -> str:
    """Return a note for the model that names the files of every rewind made after a turn."""
    paths: set[str] = set()
    for entry in session.branch():
        view = entry.view
        if isinstance(view, CustomEntry) and view.custom_type == REWIND_ENTRY:
            data = view.data
            if data["turn"] == turn:
                paths.update(data["paths"])
    if not paths:
        return ""
    names = ", ".join(sorted(paths)[:_MAX_PATHS_FOR_MODEL])
    if len(paths) > _MAX_PATHS_FOR_MODEL:
        names += " and more"
    text = f"After turn {turn}, the user undid your recent changes to: {names}."
    return f"{text} Read them again before you rely on them."


def rewind(*, tools: Iterable[str] = _FILE_TOOLS) -> object:
    """Return the plugin that records changes to files, for `/rewind` and `rewind_files` to undo.

    The changes are stored in the session. Changes that a shell command makes are not recorded.

    Args:
        tools: The names of the tools whose writes and removals through the workspace are recorded.
            The default is `write` and `edit`.
    """
    return _Rewind(check_names("tools", tools))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [rewind()]
