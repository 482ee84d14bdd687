"""What a chat asks about calls that wait, and about plans."""

import asyncio

import attrs

from qi_core._limits import Limits
from qi_core._session.pending import PendingCall
from qi_core._session.transcript import Block, call_block, diff, plain
from qi_core.chat._desk import Desk
from qi_core.chat._view import Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import WorkspaceError
from qi_core.extensions import _plan
from qi_core.extensions._plan.state import SUBMIT_TOOL
from qi_core.extensions._shared.text import decode_text

_LATER = "decide later"
_LEFT = Outcome(text="It goes on waiting, also after you quit. /pending asks again.")
_COMPARED_BYTES = 200_000


async def decide(desk: Desk, *, only_background: bool = False) -> Outcome | str:
    """Ask about each waiting call, and return how to go on."""
    session, subagents = desk.session, desk.runtime.subagents(desk.session)
    apart = {it.id for it in await subagents.list() if it.background}
    resume = False
    while calls := [it for it in session.pending if it.subagent in apart or not only_background]:
        desk.asked.update(it.id for it in calls)
        if (call := calls[0]).name == SUBMIT_TOOL:
            return await _on_plan(desk, call) or _LEFT
        if not await _on_call(desk, call, len(calls)):
            return _LEFT
        if call.subagent not in apart:
            resume = True
        elif all(it.subagent != call.subagent for it in session.pending):
            await subagents.resume(call.subagent)
    return Outcome(resume=resume)


async def _on_call(desk: Desk, call: PendingCall, count: int) -> bool:
    """Return whether the user has decided."""
    who = f"Subagent {call.subagent}" if call.subagent else "The model"
    if call.question is not None:
        body = [Block(kind="assistant", text=plain(call.question))]
        if (text := await desk.write(f"{who} asks", "Your answer", body=body)) is None:
            return False
        await (
            desk.session.decide(call.id, answer=text)
            if text
            else desk.session.decide(call.id, allow=False, reason="the user gave no answer.")
        )
        return True
    title = f"{who} wants to run {call.name}" + f" (1 of {count})" * (count > 1)
    body = await _proposal(desk, call)
    if call.reason:
        body.append(Block(kind="note", title=plain(call.reason)))
    while True:
        labels = "Allow", "Deny", "Deny, and say why"
        if (
            choice := await desk.choose(title, *labels, body=body, escape=_LATER, grants=True)
        ) is None:
            return False
        reason = await desk.write("Why not?", "For the model", body=body) if choice == 2 else ""
        if reason is not None:
            await desk.session.decide(call.id, allow=choice == 0, reason=reason or None)
            return True


async def _proposal(desk: Desk, call: PendingCall) -> list[Block]:
    """A file that is written whole is compared with what it would replace."""
    card = attrs.evolve(call_block(call.name, call.arguments), folded=False, running=True)
    path, content = call.arguments.get("path"), call.arguments.get("content")
    if call.name != "write" or not isinstance(path, str):
        return [card]
    if call.subagent:  # which may be in another workspace
        return [Block(kind="warning", title="This replaces any file of that name."), card]
    try:
        old = await desk.runtime.workspace.read(path, limit=Limits().file_bytes)
    except WorkspaceError:
        return [card]
    if len(old) > _COMPARED_BYTES:
        return [Block(kind="warning", title=f"This replaces a file of {len(old):,} bytes."), card]
    return [attrs.evolve(card, diff=await asyncio.to_thread(diff, decode_text(old), content))]


async def _on_plan(desk: Desk, call: PendingCall) -> str | None:
    body = [Block(kind="assistant", text=plain(call.arguments.get("plan")))]
    labels = "Approve, and carry it out", "Have it revised", "Drop it, and leave plan mode"
    while (
        choice := await desk.choose(
            "The plan", *labels, body=body, escape=_LATER, grants=True, takes_reply=True
        )
    ) is not None:
        if choice != 1:
            return "/mode normal" if choice else "/approve-plan"
        if feedback := await desk.write("What should change?", "For the model", body=body):
            return f"/revise-plan {feedback}"
    return None


async def offer_plan(desk: Desk, prompt: str) -> bool:
    """Suggest plan mode if the prompt calls for it, and return whether to send the prompt."""
    entry = desk.config.read(_plan.Settings).plan.intent if desk.has_plans else "off"
    if desk.session.pending or _plan.action_for_prompt(entry, desk.session, prompt) != "suggest":
        return True
    dialog = Dialog(
        title="This looks like a large change. Plan it first?",
        options=[
            Option("Plan first", "plan", detail="nothing changes until you approve"),
            Option("Go ahead"),
        ],
        keys={"ctrl+c": "do not send"},
        escape="go ahead",
    )
    answer = await desk.ask(dialog)
    if answer and answer.key != "enter":
        return False
    if answer and answer.value:
        await desk.command("/mode plan")
    return True
