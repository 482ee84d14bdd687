"""The plugin that can undo what the file tools did."""

from collections.abc import Iterable
from typing import Any, cast

from qi_core import Context, Session, ToolCall, Workspace, hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config
from qi_core.errors import InvalidInput, RewindConflict
from qi_core.extensions._rewind.recording import Recording, missing
from qi_core.extensions._rewind.undoing import REWOUND, rewind_files, standing
from qi_core.extensions._shared.options import check_names

__all__ = ["rewind", "rewind_files"]

_FILE_TOOLS = ("write", "edit")
_NAMED = 50
_SKIP = "skip-conflicts"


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
    if not (paths or conflicts) and (older := await standing(session, call.workspace.root)):
        lines.append(f"/rewind {older[0].back} reaches the latest.")
    return Outcome(text="\n".join(lines), data={"paths": paths, "conflicts": conflicts})


class _Rewind:
    __name__ = "rewind"

    def __init__(self, tools: Iterable[str]) -> None:
        self._tools = {*tools}

    @hookimpl
    def qi_workspace(self, workspace: Workspace, call: ToolCall, ctx: Context) -> Workspace | None:
        if call.name not in self._tools:
            return None
        return cast(Workspace, Recording(workspace, ctx))

    @hookimpl
    def qi_context(self, ctx: Context) -> dict[str, str] | None:
        if (last := ctx.session.state(REWOUND)) is None:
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
    marks = (it["data"] for it in session.branch() if it.get("custom_type") == REWOUND)
    paths = sorted({path for it in marks if it["turn"] == last["turn"] for path in it["paths"]})
    named = ", ".join(paths[:_NAMED]) + " and more" * (len(paths) > _NAMED)
    text = f"After turn {last['turn']}, the user undid your recent changes to: {named}."
    return f"{text} Read them again before you rely on them." if paths else ""


def rewind(*, tools: Iterable[str] = _FILE_TOOLS) -> object:
    """Return the plugin that records changes to files, for `/rewind` and `rewind_files` to undo.

    It stores in the session what `tools` write or remove through the workspace. They are given by
    name, and by default are `write` and `edit`. What a command changes is not recorded.
    """
    return _Rewind(check_names("tools", tools))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [rewind()]
