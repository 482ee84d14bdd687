"""The plugin that records changes to files, with the `/diff` and `/rewind` commands."""

import weakref
from collections.abc import Iterable, Sequence
from typing import cast

import attrs

from qi_core import Context, Session, Tool, ToolCall, Workspace, hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config
from qi_core.entries import CustomEntry
from qi_core.errors import InvalidInput, RewindConflict
from qi_core.extensions._rewind.diff import ChangedFile, file_changes
from qi_core.extensions._rewind.entries import COMMAND_ENTRY, REWIND_ENTRY, CommandRecord
from qi_core.extensions._rewind.history import undoable_changes, unrecorded_changes
from qi_core.extensions._rewind.patch import quote_path
from qi_core.extensions._rewind.recorder import RecordingWorkspace
from qi_core.extensions._rewind.undo import rewind_files, undo
from qi_core.extensions._rewind.watch import Watches
from qi_core.extensions._shared.options import check_names

__all__ = ["ChangedFile", "file_changes", "rewind", "rewind_files", "unrecorded_changes"]

_RECORDED_TOOLS = ("write", "edit", "apply_patch", "bash")
_MAX_PATHS_FOR_MODEL = 50
_SKIP = "skip-conflicts"


def _parse_turns(words: list[str], usage: str) -> int:
    count, *extra = words or ["1"]
    if extra or not (count.isdecimal() and len(count) < 10 and int(count)):
        raise InvalidInput(f"Use {usage}, with TURNS from 1 up.")
    return int(count)


def _format_gaps(gaps: Iterable[str]) -> list[str]:
    return [f"Not recorded: {gap[:1].lower()}{gap[1:]}" for gap in gaps]


async def _point_to_older(command: str, session: Session, root: str, turns: int) -> list[str]:
    """Return a line that says how to reach the latest change before some turns, if there is one."""
    for record in await undoable_changes(session, root):
        if record.turns_ago > turns:
            return [f"/{command} {record.turns_ago} reaches the latest change."]
    return []


async def _diff_command(call: Invocation) -> Outcome:
    turns = _parse_turns(call.arguments.split(), "/diff [TURNS]")
    session, workspace = call.session, call.workspace
    if session is None or not session.entries:
        text = "This session is new, so it has changed nothing."
        return Outcome(text=text, data={"files": [], "unrecorded": []})
    files = await file_changes(session, workspace, turns=turns, mask=call.mask)
    gaps = await unrecorded_changes(session, workspace, turns=turns)
    data = {"files": [attrs.asdict(file) for file in files], "unrecorded": gaps}
    if not files:
        older = await _point_to_older("diff", session, workspace.root, turns)
        lines = ["There is no change to show.", *older, *_format_gaps(gaps)]
        return Outcome(text="\n".join(lines), data=data)
    notes = [
        f"Cannot be rewound: {quote_path(file.path)}, because {file.conflict}."
        for file in files
        if file.conflict
    ]
    # `git apply` skips the lines after the last patch, so the whole text can be piped to it.
    text = "\n".join(["".join(file.diff for file in files), *notes, *_format_gaps(gaps)])
    return Outcome(text=text, language="diff", data=data)


async def _rewind_command(call: Invocation) -> Outcome:
    words = call.arguments.replace(f"--{_SKIP}", _SKIP).split()
    turns = _parse_turns([word for word in words if word != _SKIP], f"/rewind [TURNS] [{_SKIP}]")
    session, workspace = call.session, call.workspace
    if session is None or not session.entries:
        raise InvalidInput("This session is new, so there is nothing to undo. Choose another.")
    conflicts: dict[str, str] = {}
    try:
        restorations = await undo(session, workspace, turns)
    except RewindConflict as error:
        conflicts = error.conflicts
        if _SKIP not in words:
            text = f"{error}\nTo undo the rest: /rewind {turns} {_SKIP}"
            return Outcome(text=text, failed=True, data={"paths": [], "conflicts": conflicts})
        restorations = await undo(session, workspace, turns, keep=conflicts)
    lines = [
        f"{'Put back' if restoration.original else 'Removed'} {quote_path(path)}"
        for path, restoration in restorations.items()
    ]
    if not restorations:
        lines.append("There is no change to undo.")
    lines += [f"Left {quote_path(path)}: {reason}" for path, reason in conflicts.items()]
    if not restorations and not conflicts:
        lines += await _point_to_older("rewind", session, workspace.root, turns)
    data = {"paths": list(restorations), "conflicts": conflicts}
    if gaps := await unrecorded_changes(session, workspace, turns=turns):
        data["unrecorded"] = gaps
    return Outcome(text="\n".join([*lines, *_format_gaps(gaps)]), data=data)


class _Rewind:
    """The plugin that `rewind` returns."""

    __name__ = "rewind"

    def __init__(self, tools: Iterable[str]) -> None:
        self._tools = set(tools)
        if "edit" in self._tools:  # Some models are offered this tool for their edits.
            self._tools.add("apply_patch")
        self._watches = Watches()
        self._has_read_only_shell = weakref.WeakKeyDictionary[Context, bool]()
        """For each running turn, whether its `bash` can only read, as in plan mode."""

    @hookimpl
    async def qi_workspace(
        self, workspace: Workspace, call: ToolCall, ctx: Context
    ) -> Workspace | None:
        if call.name not in self._tools:
            return None
        if call.name == "bash" and self._has_read_only_shell.get(ctx):
            return None
        if call.name == "bash" and call.arguments.get("background"):
            # A job runs on between turns, when its changes cannot be told from the user's.
            gaps = ["What background jobs changed."]
            record = CommandRecord(root=workspace.root, call=call.id, status="ended", gaps=gaps)
            await ctx.append(COMMAND_ENTRY, record)
            return None
        # The one command of a patch gives a moved file its mode, and changes no content.
        watches_commands = call.name != "apply_patch"
        recorder = RecordingWorkspace(workspace, ctx, call.id, self._watches, watches_commands)
        if call.name == "bash":
            await recorder.prepare_for_command()
        return cast(Workspace, recorder)

    @hookimpl
    def qi_context(self, tools: Sequence[Tool], ctx: Context) -> dict[str, str] | None:
        """Tell the model about a rewind, during the turn that follows it."""
        self._has_read_only_shell[ctx] = any(
            tool.read_only for tool in tools if tool.name == "bash"
        )
        last_rewind = ctx.session.state(REWIND_ENTRY)
        # An empty fact would tell the model that the rewind no longer applies.
        if last_rewind is None or ctx.session.usage().turns > last_rewind["turn"] + 1:
            return None
        note = _describe_rewinds(ctx.session, last_rewind["turn"])
        return {"rewind": note} if note else None

    @hookimpl(trylast=True)  # so that a user's own /diff comes first
    def qi_commands(self) -> list[Command]:
        changes = "the changes to files of the last turn, or of that many"
        return [
            Command(
                name="diff", description=f"Show {changes}", function=_diff_command, fallback=True
            ),
            Command(name="rewind", description=f"Undo {changes}", function=_rewind_command),
        ]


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


def rewind(*, tools: Iterable[str] = _RECORDED_TOOLS) -> object:
    """Return the plugin that records changes to files, and provides `/diff` and `/rewind`.

    The changes are stored in the session, where `file_changes` and `rewind_files` find them. Those
    that commands make are recorded only in a git repository.

    Args:
        tools: The names of the tools whose writes, removals and commands through the workspace are
            recorded. `edit` includes `apply_patch`.
    """
    return _Rewind(check_names("tools", tools))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [rewind()]
