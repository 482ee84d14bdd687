"""The slash commands that only an interactive front end has, or that it does with a dialog."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import attrs

from qi_core._session.entry_format import qi_fields
from qi_core._session.transcript import line
from qi_core._util.json import as_text
from qi_core.chat import _decisions, _models, _monitor, _sessions, _tree
from qi_core.chat._desk import Desk
from qi_core.chat._history import SCOPES
from qi_core.commands import Outcome, Table
from qi_core.errors import InvalidInput

_SHOWN_LINES = 30

Function = Callable[[Desk, str], Awaitable[Outcome | str | None]]
"""It takes what followed the name. A string that it returns is a command to run in its place."""


class Own(NamedTuple):
    description: str
    function: Function
    between_turns: bool = False


async def descriptions(desk: Desk) -> dict[str, str]:
    """Return those of every command, by name."""
    given = {it.name: it.description for it in await desk.runtime.commands()}
    return dict(sorted({**given, **desk.own}.items()))


async def of_plugin(desk: Desk, text: str) -> Outcome:
    """Run a command that is not ours. `/commands doctor` cannot know of those that ours hide."""
    outcome = await desk.command(text)
    if text.split() != ["/commands", "doctor"]:
        return outcome
    names = (it.name for it in await desk.runtime.commands() if it.fallback and it.name in desk.own)
    if hidden := [f"The chat's own /{it} hides yours. Rename the file." for it in names]:
        others = [outcome.text] if outcome.data else []
        return attrs.evolve(outcome, text="\n".join([*others, *hidden]))
    return outcome


async def _help(desk: Desk, word: str) -> Outcome:
    every = (await descriptions(desk)).items()
    rows = [(f"/{name}", text) for name, text in every if word.lstrip("/") in name]
    text = "@path attaches a file. !command runs in the shell; with !! the model does not see it."
    return Outcome(table=Table(columns=("", ""), rows=rows), text=text)


async def hotkeys(keys: Mapping[str, str], desk: Desk, arguments: str) -> Outcome:
    return Outcome(table=Table(columns=("", ""), rows=[*keys.items()]))


async def _status(desk: Desk, word: str) -> Outcome:
    if word not in ("", "on", "off", "toggle"):
        raise InvalidInput("Use /status, or /status on, off or toggle for one more line of it.")
    if word:
        desk.detailed = word == "on" or (word == "toggle" and not desk.detailed)
        return Outcome(text=f"The details are {'on' if desk.detailed else 'off'}.")
    now, session = desk.status, desk.session
    facts = {
        "Session": f"{session.id} {now.session}" if session.stored else "not stored yet",
        "Folder": desk.runtime.workspace.root + " (not trusted)" * (not desk.config.trusted),
        "Model": now.model or "none",
        "Thinking": now.thinking or "none",
        "Mode": now.mode,
        "Context": f"{now.tokens:,} of {f'{now.window:,}' if now.window else 'unknown'} tokens",
        "Cost": "unknown" if now.cost is None else f"${now.cost:.4f}",
        "Tasks": f"{sum(state == 'completed' for _, state in now.tasks)} of {len(now.tasks)} done",
        "Subagents": f"{now.subagents} running",
        "Calls": f"{now.pending} waiting",
    }
    table = Table(columns=("", ""), rows=[*facts.items()])
    return Outcome(table=table, notices=await desk.runtime.notices())


async def _history(desk: Desk, arguments: str) -> Outcome:
    history = desk.history
    match arguments.split():
        case []:
            lines = await asyncio.to_thread(history.latest, _SHOWN_LINES)
            return Outcome(text="\n".join(map(line, lines)) or "The input history is empty.")
        case ["on" | "off" as word]:
            history.on = word == "on"
            return Outcome(text=f"The input history is {word} until you quit.")
        case ["clear", *scope] if scope in ([], *([it] for it in SCOPES)):
            await asyncio.to_thread(history.clear, *scope or [desk.settings.history.scope])
            return Outcome(text="The input history is cleared.")
    raise InvalidInput("Use /history, /history on or off, or /history clear [project|global|both].")


async def _copy(desk: Desk, arguments: str) -> Outcome:
    for entry in reversed(desk.session.branch()):
        if entry._data.get("role") == "assistant" and not qi_fields(entry._data).get("empty"):
            desk.view.copy(as_text(entry["content"]))
            return Outcome(text="The last answer has gone to the terminal's clipboard.")
    raise InvalidInput("There is no answer to copy yet.")


async def _pending(desk: Desk, arguments: str) -> Outcome | str:
    if arguments or not desk.session.pending:
        return await desk.command(f"/pending {arguments}")
    return await _decisions.decide(desk)


COMMANDS: Mapping[str, Own] = {
    "help": Own("List the commands", _help),
    "status": Own("Show how things stand; on, off or toggle adds a line to the footer", _status),
    "history": Own("Show what you have typed; or on, off, clear [project|global|both]", _history),
    "copy": Own("Copy the last answer", _copy),
    "pending": Own("Decide on the calls that wait", _pending, between_turns=True),
    "new": Own("Start a session; give a name if you like", _sessions.new),
    "name": Own("Name this session", _sessions.name),
    "session": Own("Describe this session", _sessions.describe),
    "sessions": Own(
        "Choose a session; or list, search, rename, delete, export...", _sessions.manage
    ),
    "resume": Own("Choose a session, or give its id", _sessions.resume),
    "clone": Own("Go on in a copy of this session", _sessions.clone),
    "export": Own("Write this session to a .md, .html, .json or .jsonl file", _sessions.export),
    "import": Own("Go on in the session that a file holds", _sessions.import_file),
    "tree": Own("Go back to any point of this session", _tree.tree, between_turns=True),
    "fork": Own("Go on in a new session, from before an earlier prompt", _tree.fork),
    "model": Own("Choose this session's model: NAME, next, previous or default", _models.model),
    "scoped-models": Own("Choose the models that /model next goes through", _models.scoped_models),
    "thinking": Own("Choose this session's thinking level, or the next", _models.thinking),
    "agents": Own("Watch the subagents; or list, kill ID, clear-completed", _monitor.agents),
}
