"""Where a turn stands, and what it must have again to go on.

A host that forgets a flag, a context or a tool gets an error, before that can use up an approval or
run a call somewhere else.
"""

from collections.abc import Collection, Sequence

from qi_core._messages import Prompt
from qi_core._protocols import Workspace
from qi_core._session import entry_format
from qi_core._session.entry_format import qi_fields
from qi_core._session.log import Log
from qi_core._session.pending import OpenStep
from qi_core._util.json import Json, as_text
from qi_core.errors import ConfigError, InvalidInput

NEEDS_CONTEXT = "This turn was given a context. Give context= to resume too, or None for none."
_KEPT = "Every decision is kept, and a new prompt drops the turn."


class CannotResume(ConfigError):
    """A resume lacks something that its turn had."""


def last_turn(log: Log) -> list[Json]:
    """Return the entries from the user's last prompt on."""
    entries = []
    for entry in log.tree.ancestors(log.current):
        entries.append(entry._data)
        if entry.starts_turn:
            return entries[::-1]
    raise InvalidInput(f"Session {log.id} has no turn to resume. Run a prompt in it.")


def prompt_terms(log: Log) -> Prompt:
    """Return the model and the tools that the last prompt brought, without its text."""
    prompts = (entry for entry in log.tree.ancestors(log.current) if entry.starts_turn)
    stored = qi_fields(next(prompts, {}))
    tools = stored.get("turn_tools")
    named = [*map(as_text, tools)] if isinstance(tools, list) else None
    return Prompt("", model=as_text(stored.get("turn_model")) or None, tools=named)


def is_answer(data: Json) -> bool:
    return data.get("type") == "message" and data.get("role") == "assistant"


def last_answer(entries: Sequence[Json]) -> Json | None:
    """Return the answer, whole or not, if nothing has been said or done since."""
    for data in reversed(entries):
        if data.get("type") in ("message", "tool") or "calls" in qi_fields(data):
            return data if is_answer(data) else None
    return None


def awaits_plugins(answer: Json, entries: Sequence[Json]) -> bool:
    """Whether `qi_turn_end` has still to accept the answer."""
    later = entries[entries.index(answer) :]
    ended = (data.get("status") for data in later if data.get("type") == entry_format.TURN_END)
    return bool(qi_fields(answer).get("provisional")) and "completed" not in ended


def confinement(workspace: Workspace) -> list[str]:
    """Return the restrictions that a workspace declares, if it has that optional member."""
    return [*getattr(workspace, "confinement", ())]


def had_context(entries: Sequence[Json]) -> bool:
    """Whether the latest run among a turn's entries that had the option was given a context."""
    marks = (qi_fields(data).get("context") for data in reversed(entries))
    return next((mark for mark in marks if isinstance(mark, bool)), False)


def check_context(entries: Sequence[Json]) -> None:
    """Raise ConfigError if a turn had a context, for a resume that does not have the option."""
    if had_context(entries):
        raise CannotResume(f"{NEEDS_CONTEXT} {_KEPT}")


def check_workspace(
    here: str, confined: Collection[str], entries: Sequence[Json], step: OpenStep
) -> None:
    """Raise ConfigError for a weaker sandbox than the turn's, or another folder than a call's."""
    given = [
        marks for data in entries if isinstance(marks := qi_fields(data).get("confinement"), list)
    ]
    if given and any(restriction not in confined for restriction in given[-1]):
        raise CannotResume(
            f"The turn was confined ({', '.join(map(str, given[-1]))}), and would now be less so. "
            f"Go on in the same sandbox, or choose another with workspace=. {_KEPT}"
        )
    for call in step.to_run():
        if (root := step.asked[call.id].get("root")) not in (None, here):
            raise CannotResume(
                f"The call to {call.name} is for {root}, not {here}. Go on from that "
                f"folder, or choose this one with workspace=. {_KEPT}"
            )


def check_tools(tools: Collection[str], step: OpenStep) -> None:
    """Raise ConfigError for a tool that is gone. The gate refuses one that is only withheld."""
    for call in step.to_run():
        if call.name not in tools:
            raise CannotResume(
                f"A call to {call.name} is still to run, and that tool is not offered. Go on with "
                f"the same tools. {_KEPT}"
            )
