"""What several slash commands ask of their invocation."""

import re
from collections.abc import Mapping

from qi_core import Session
from qi_core.commands import Invocation
from qi_core.errors import InvalidInput

NEW_SESSION_NOTICE = "This session is new. To ask about an earlier one, continue that."


def require_session(call: Invocation) -> Session:
    if call.session is None:
        raise InvalidInput("This command acts on a session. Run it in one.")
    return call.session


def new_session_notices(call: Invocation) -> list[str]:
    """Return the notices of a command that shows a session's state."""
    return [NEW_SESSION_NOTICE] if call.session and not call.session.entries else []


_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
_PLACEHOLDER = re.compile(
    r"\$ARGUMENTS(?:\[(?P<index>\d{1,3})\]|\b)"
    r"|\$(?P<number>[1-9]\d?)(?![.,]?\d)"  # $5.00 is a price
    r"|\$\{(?P<variable>\w+)\}"
)


def fill_placeholders(
    body: str, arguments: str, *, numbered: bool, variables: Mapping[str, str] | None = None
) -> str:
    """Do it in one pass, so that the arguments stay as typed. If none is used, they follow.

    `numbered` is whether `$1` counts.
    """
    words = ["".join(groups) for groups in _WORD.findall(arguments)]
    used = False

    def value(found: re.Match[str]) -> str:
        nonlocal used
        if found["variable"] or (found["number"] and not numbered):
            return (variables or {}).get(found["variable"], found[0])
        text = arguments
        if place := found["index"] or found["number"]:
            start = int(place) - bool(found["number"])
            text = "".join(words[start : start + 1])
        used |= bool(text)
        return text

    text = _PLACEHOLDER.sub(value, body)
    return text if used else f"{text}\n\n{arguments}".strip()
