"""`/agents`: watching and stopping a session's subagents."""

from functools import partial

from qi_core._session.transcript import Block, plain
from qi_core.agents import Subagent
from qi_core.chat._desk import Desk
from qi_core.chat._live import Live
from qi_core.chat._view import Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import QiError
from qi_core.extensions._subagents.teams import display_status
from qi_core.extensions._subagents.worktrees import current_worktree

_KEYS = {"x": "stop", "c": "clear completed", "a": "show completed", "ctrl+k": "stop all"}


async def agents(desk: Desk, arguments: str) -> Outcome | None:
    if arguments or not await _subagents(desk):
        return await desk.command(f"/agents {arguments}")
    everything, selected = False, ""
    while answer := await desk.ask(await _listing(desk, everything, selected)):
        selected = answer.value
        try:
            if answer.key == "a":
                everything = not everything
            elif answer.key == "enter":
                if await desk.ask(await _details(desk, selected)):
                    await _stop(desk, selected)
            elif answer.key == "c":
                desk.draw(await desk.command("/agents clear-completed"))
            elif answer.key == "x" and selected:
                await _stop(desk, selected)
            elif answer.key == "ctrl+k" and await desk.choose("Stop them all?", "No", "Yes"):
                await _stop(desk, "all")
        except QiError as error:
            desk.fail(error)
    return None


async def _subagents(desk: Desk) -> dict[str, Subagent]:
    return {it.id: it for it in await desk.runtime.subagents(desk.session).list()}


async def _stop(desk: Desk, which: str) -> None:
    desk.draw(await desk.command(f"/agents kill {which}"))


def _facts(desk: Desk, it: Subagent) -> str:
    seconds = it.seconds + (desk.streams.seconds(it.session) if it.status == "running" else 0)
    used, tree = it.session.usage(), current_worktree(it.session)
    facts = [
        display_status(it),
        it.id,
        "background" if it.background else "foreground",
        it.last_tool,
    ]
    facts += [f"{used.tools:,} tools", f"{used.total_tokens:,} tokens", f"{seconds:.0f} s"]
    return " · ".join(filter(None, [*facts, tree and tree["branch"]]))


async def _listing(desk: Desk, everything: bool, selected: str) -> Dialog:
    found = (await _subagents(desk)).values()
    shown = [it for it in found if everything or display_status(it) != "completed"]
    hidden = len(found) - len(shown)
    return Dialog(
        title="Subagents" + f" ({hidden} completed, not shown)" * bool(hidden),
        options=[
            Option(it.assignment.name or it.assignment.title, it.id, detail=_facts(desk, it))
            for it in shown
        ],
        selected=selected,
        keys=_KEYS,
        escape="close",
        refresh=partial(_listing, desk, everything, selected),
    )


async def _details(desk: Desk, id: str) -> Dialog:
    it = (await _subagents(desk))[id]
    body = await Live(it.session, desk.view.show, desk.config.mask).page(
        running=it.status == "running"
    )
    body.append(Block(kind="assistant", text=desk.streams.text(it.session), running=True))
    if it.report is not None and it.status != "completed":
        body.append(Block(kind="warning", title=plain(it.report)))
    return Dialog(
        title=f"{it.assignment.title}\n{_facts(desk, it)}",
        body=body,
        keys={"x": "stop"},
        escape="back",
        refresh=partial(_details, desk, id),
    )
