"""What `/agents` does to subagents, both in the subagents plugin and in the chat's monitor."""

from collections.abc import Iterable

from qi_core.agents import Subagent, Subagents


def display_status(subagent: Subagent) -> str:
    """Return the status to show, which is "idle" for a completed subagent on standby."""
    is_idle = subagent.status == "completed" and subagent.assignment.standby
    return "idle" if is_idle else subagent.status


async def stop_subagents(subagents: Subagents, chosen: Iterable[Subagent]) -> str:
    """Stop the chosen subagents, and return a line for the user on what happened to each one."""
    lines = []
    for subagent in chosen:
        # A subagent on standby is stopped even after its report, since a message could wake it.
        if subagent.report is not None and not subagent.assignment.standby:
            lines.append(f"{subagent.id} is not running: it is {display_status(subagent)}.")
            continue
        stopped = await subagents.stop(subagent.id)
        if stopped.report is None:
            lines.append(f"{stopped.id} runs in another process, which has been asked to stop it.")
        else:
            lines.append(f"{stopped.id}: {stopped.report}")
    return "\n".join(lines) or "No subagent is running."


async def dismiss_completed(subagents: Subagents) -> list[str]:
    """Dismiss the completed subagents, and return their ids. Idle subagents on standby stay."""
    listed = await subagents.list()
    ids = [subagent.id for subagent in listed if display_status(subagent) == "completed"]
    for id in ids:
        await subagents.dismiss(id)
    return ids
