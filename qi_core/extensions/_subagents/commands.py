"""The slash commands `/agents` and `/teams`."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from qi_core import Session
from qi_core._shared_features.subagent_actions import (
    dismiss_completed,
    display_status,
    stop_subagents,
)
from qi_core.agents import Subagent, Subagents
from qi_core.commands import Invocation, Outcome, PluginStatus, Table
from qi_core.errors import InvalidInput
from qi_core.extensions._shared.commands import new_session_notices, require_session
from qi_core.extensions._subagents.agent_types import AgentType
from qi_core.extensions._subagents.teams import Team, deletion_message
from qi_core.extensions._subagents.worktrees import current_worktree

_COLUMNS = (
    "Id",
    "Agent",
    "Mode",
    "Status",
    "Task",
    "Last tool",
    "Tools",
    "Tokens",
    "Time",
    "Branch",
)


async def agents_command(call: Invocation, types: Mapping[str, AgentType]) -> Outcome:
    """Run `/agents`, which lists the session's subagents, stops them, or clears completed ones."""
    match call.arguments.split():
        case [] | ["list"]:
            return await _list(call, list(types.values()))
        case ["kill", target]:
            return await _kill(_session_subagents(call), target)
        case ["clear-completed"]:
            return await _clear_completed(call)
    raise InvalidInput("Use /agents [list], /agents kill ID|NAME|all, or /agents clear-completed.")


async def teams_command(call: Invocation) -> Outcome:
    """Run `/teams`, which shows the session's team or deletes it."""
    words = call.arguments.split()
    if words not in ([], ["clear"], ["clear", "force"]):
        raise InvalidInput("Use /teams, /teams clear, or /teams clear force.")
    team = Team(_session_subagents(call))
    if words:
        kept_worktrees = await team.delete(force="force" in words)
        return Outcome(text=deletion_message(kept_worktrees), data={"worktrees": [*kept_worktrees]})
    members = list((await team.members()).values())
    return Outcome(
        table=_table(members),
        text=f"This session leads {team.name}." if team.name else "No team is active.",
        notices=new_session_notices(call),
        data={"name": team.name, "members": [_as_json(member) for member in members]},
    )


def worktree_status(session: Session) -> PluginStatus:
    """Return the branch of a subagent's worktree, for a front end to show beside the subagent."""
    worktree = current_worktree(session)
    return PluginStatus(detail=worktree["branch"] if worktree else "")


def _session_subagents(call: Invocation) -> Subagents:
    session = require_session(call)
    return call.runtime.subagents(session, workspace=call.workspace, context=call.context)


async def _list(call: Invocation, types: Sequence[AgentType]) -> Outcome:
    subagents = await _session_subagents(call).list() if call.session else []
    lines = [] if subagents else ["This session has no subagents."]
    lines.append("The types are:")
    lines += [f"{kind.name}: {kind.description:.100}" for kind in types]
    return Outcome(
        table=_table(subagents),
        text="\n".join(lines),
        notices=new_session_notices(call),
        data={
            "subagents": [_as_json(subagent) for subagent in subagents],
            "types": [{"name": kind.name, "description": kind.description} for kind in types],
        },
    )


async def _kill(subagents: Subagents, target: str) -> Outcome:
    """Stop the subagents with this id or name. "all" stops every one that has not reported."""
    listed = await subagents.list()
    if target == "all":
        chosen = [subagent for subagent in listed if subagent.report is None]
    else:
        chosen = [
            subagent for subagent in listed if target in (subagent.id, subagent.assignment.name)
        ]
        if not chosen:
            raise InvalidInput(f"This session has no subagent {target!r:.60}. See /agents.")
    text = await stop_subagents(subagents, chosen)
    return Outcome(text=text, data=[subagent.id for subagent in chosen])


async def _clear_completed(call: Invocation) -> Outcome:
    ids = await dismiss_completed(_session_subagents(call))
    return Outcome(text=f"Cleared: {len(ids)}.", notices=new_session_notices(call), data=ids)


def _as_json(subagent: Subagent) -> dict[str, Any]:
    worktree = current_worktree(subagent.session)
    return {
        "id": subagent.id,
        "name": subagent.assignment.name,
        "type": subagent.assignment.data.get("type"),
        "title": subagent.assignment.title,
        "status": subagent.status,
        "background": subagent.background,
        "session_id": subagent.session.id,
        "last_tool": subagent.last_tool,
        "seconds": subagent.seconds,
        "usage": attrs.asdict(subagent.session.usage()),
        "worktree": worktree and {"path": worktree["path"], "branch": worktree["branch"]},
    }


def _table(subagents: Sequence[Subagent]) -> Table | None:
    rows = [_row(subagent) for subagent in subagents]
    return Table(columns=_COLUMNS, rows=rows) if rows else None


def _row(subagent: Subagent) -> tuple[str, ...]:
    assignment = subagent.assignment
    usage = subagent.session.usage()
    worktree = current_worktree(subagent.session)
    return (
        subagent.id,
        assignment.name or assignment.data.get("type") or "",
        "background" if subagent.background else "foreground",
        display_status(subagent),
        f"{assignment.title:.40}",
        subagent.last_tool or "",
        f"{usage.tools:,}",
        f"{usage.total_tokens:,}",
        f"{subagent.seconds:.0f} s",
        worktree["branch"] if worktree else "",
    )
