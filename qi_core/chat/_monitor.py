"""`/agents`: the dialog in which the user watches and stops a session's subagents.

The dialog uses only `qi_core.agents`, so it works for the subagents of any plugin.
"""

from collections.abc import Iterable
from functools import partial

from qi_core._session.transcript import Block, printable
from qi_core._shared_features.subagent_actions import (
    dismiss_completed,
    display_status,
    stop_subagents,
)
from qi_core.agents import Subagent
from qi_core.chat._state import ChatState
from qi_core.chat._transcript import LiveTranscript
from qi_core.chat._view import Answer, Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput, QiError

_KEYS = {"x": "stop", "c": "clear completed", "a": "show completed", "ctrl+k": "stop all"}


async def agents_command(state: ChatState, arguments: str) -> Outcome | None:
    """Open the monitor. With arguments or with no subagents, run a plugin's `/agents` instead."""
    if arguments or not await _list_subagents(state):
        return await state.run_plugin_command(f"/agents {arguments}")
    shows_completed = False
    selected = ""
    while answer := await state.ask(await _list_dialog(state, shows_completed, selected)):
        selected = answer.value
        if answer.key == "a":
            shows_completed = not shows_completed
            continue
        try:
            await _act_on(state, answer)
        except QiError as error:
            state.show_error(error)
    return None


async def _act_on(state: ChatState, answer: Answer) -> None:
    id = answer.value
    if answer.key == "enter":
        if await state.ask(await _details_dialog(state, id)):
            await _stop(state, [await _find(state, id)])
    elif answer.key == "c":
        await _clear_completed(state)
    elif answer.key == "x" and id:
        await _stop(state, [await _find(state, id)])
    elif answer.key == "ctrl+k" and await state.choose("Stop them all?", "No", "Yes"):
        subagents = await _list_subagents(state)
        await _stop(state, [subagent for subagent in subagents if subagent.report is None])


async def _list_subagents(state: ChatState) -> list[Subagent]:
    return list(await state.runtime.subagents(state.session).list())


async def _find(state: ChatState, id: str) -> Subagent:
    for subagent in await _list_subagents(state):
        if subagent.id == id:
            return subagent
    raise InvalidInput(f"This session has no subagent {id!r:.60}. See /agents.")


async def _stop(state: ChatState, chosen: Iterable[Subagent]) -> None:
    report = await stop_subagents(state.runtime.subagents(state.session), chosen)
    state.show_outcome(Outcome(text=report))


async def _clear_completed(state: ChatState) -> None:
    ids = await dismiss_completed(state.runtime.subagents(state.session))
    state.show_outcome(Outcome(text=f"Cleared: {len(ids)}."))


async def _list_dialog(state: ChatState, shows_completed: bool, selected: str) -> Dialog:
    subagents = await _list_subagents(state)
    options = []
    for subagent in subagents:
        if shows_completed or display_status(subagent) != "completed":
            label = subagent.assignment.name or subagent.assignment.title
            options.append(Option(label, subagent.id, detail=_describe(state, subagent)))
    title = "Subagents"
    if hidden_count := len(subagents) - len(options):
        title += f" ({hidden_count} completed, not shown)"
    return Dialog(
        title=title,
        options=options,
        selected=selected,
        keys=_KEYS,
        escape="close",
        refresh=partial(_list_dialog, state, shows_completed, selected),
    )


async def _details_dialog(state: ChatState, id: str) -> Dialog:
    """Return a dialog with the end of a subagent's transcript, and what it is writing now."""
    subagent = await _find(state, id)
    transcript = LiveTranscript(subagent.session, state.view.show, state.config.mask)
    body = await transcript.previous_page(is_running=subagent.status == "running")
    streaming_text = state.subagent_streams.text(subagent.session)
    body.append(Block(kind="assistant", text=streaming_text, running=True))
    if subagent.report is not None and subagent.status != "completed":
        body.append(Block(kind="warning", title=printable(subagent.report)))
    return Dialog(
        title=f"{subagent.assignment.title}\n{_describe(state, subagent)}",
        body=body,
        keys={"x": "stop"},
        escape="back",
        refresh=partial(_details_dialog, state, id),
    )


def _describe(state: ChatState, subagent: Subagent) -> str:
    """Return one line on a subagent's status and usage."""
    seconds = subagent.seconds
    if subagent.status == "running":
        seconds += state.subagent_streams.unstored_seconds(subagent.session)
    usage = subagent.session.usage()
    parts = [
        display_status(subagent),
        subagent.id,
        "background" if subagent.background else "foreground",
        subagent.last_tool,
        f"{usage.tools:,} tools",
        f"{usage.total_tokens:,} tokens",
        f"{seconds:.0f} s",
        state.plugins.status(subagent.session).detail,
    ]
    return " · ".join(filter(None, parts))
