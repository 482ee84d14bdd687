"""`/agents` and `/teams`."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from qi_core.agents import Subagent, Subagents
from qi_core.commands import Invocation, Outcome, Table
from qi_core.errors import InvalidInput
from qi_core.extensions._shared.commands import new_session_notices, require_session
from qi_core.extensions._subagents.teams import Team, deleted, standing
from qi_core.extensions._subagents.types import AgentType
from qi_core.extensions._subagents.worktrees import standing_worktree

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


def _subagents(call: Invocation) -> Subagents:
    return call.runtime.subagents(
        require_session(call), workspace=call.workspace, context=call.context
    )


async def agents(call: Invocation, types: Mapping[str, AgentType]) -> Outcome:
    match call.arguments.split():
        case [] | ["list"]:
            found = await _subagents(call).list() if call.session else []
            kinds = [f"{it.name}: {it.description:.100}" for it in types.values()]
            heading = [] if found else ["This session has no subagents."]
            listed = [{"name": it.name, "description": it.description} for it in types.values()]
            return Outcome(
                table=_table(found),
                text="\n".join([*heading, "The types are:", *kinds]),
                notices=new_session_notices(call),
                data={"subagents": [*map(_described, found)], "types": listed},
            )
        case ["kill", which]:
            return await _kill(_subagents(call), which)
        case ["clear-completed"]:
            subagents = _subagents(call)
            done = [it.id for it in await subagents.list() if standing(it) == "completed"]
            for id in done:
                await subagents.dismiss(id)
            return Outcome(
                text=f"Cleared: {len(done)}.", notices=new_session_notices(call), data=done
            )
    raise InvalidInput("Use /agents [list], /agents kill ID|NAME|all, or /agents clear-completed.")


async def _kill(subagents: Subagents, which: str) -> Outcome:
    found = await subagents.list()
    if which == "all":
        chosen = [it for it in found if it.report is None]
    elif not (chosen := [it for it in found if which in (it.id, it.assignment.name)]):
        raise InvalidInput(f"This session has no subagent {which!r:.60}. See /agents.")
    lines = []
    for before in chosen:
        if before.report is not None and not before.assignment.standby:
            lines.append(f"{before.id} is not at work: it is {standing(before)}.")
        elif (after := await subagents.stop(before.id)).report is None:
            lines.append(f"{after.id} runs in another process, which has been asked to stop it.")
        else:
            lines.append(f"{after.id}: {after.report}")
    return Outcome(
        text="\n".join(lines) or "No subagent is at work.", data=[it.id for it in chosen]
    )


async def teams(call: Invocation) -> Outcome:
    if (words := call.arguments.split()) not in ([], ["clear"], ["clear", "force"]):
        raise InvalidInput("Use /teams, /teams clear, or /teams clear force.")
    team = Team(_subagents(call))
    if words:
        kept = await team.delete(force="force" in words)
        return Outcome(text=deleted(kept), data={"worktrees": [*kept]})
    members = [*(await team.members()).values()]
    return Outcome(
        table=_table(members),
        text=f"This session leads {team.name}." if team.name else "No team is active.",
        notices=new_session_notices(call),
        data={"name": team.name, "members": [*map(_described, members)]},
    )


def _described(it: Subagent) -> dict[str, Any]:
    tree = standing_worktree(it.session)
    return {
        "id": it.id,
        "name": it.assignment.name,
        "type": it.assignment.data.get("type"),
        "title": it.assignment.title,
        "status": it.status,
        "background": it.background,
        "session_id": it.session.id,
        "last_tool": it.last_tool,
        "seconds": it.seconds,
        "usage": attrs.asdict(it.session.usage()),
        "worktree": tree and {"path": tree["path"], "branch": tree["branch"]},
    }


def _table(found: Sequence[Subagent]) -> Table | None:
    rows = [
        (
            it.id,
            data["name"] or data["type"] or "",
            "background" if it.background else "foreground",
            standing(it),
            f"{it.assignment.title:.40}",
            it.last_tool or "",
            f"{data['usage']['tools']:,}",
            f"{data['usage']['total_tokens']:,}",
            f"{it.seconds:.0f} s",
            data["worktree"]["branch"] if data["worktree"] else "",
        )
        for it in found
        for data in [_described(it)]
    ]
    return Table(columns=_COLUMNS, rows=rows) if rows else None
