"""Helpers for slash commands: finding their session, and filling in their arguments."""

import re
from collections.abc import Mapping

from qi_core import Session
from qi_core.commands import Invocation
from qi_core.errors import InvalidInput

NEW_SESSION_NOTICE = "This session is new. To ask about an earlier session, resume it first."

_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
_PLACEHOLDER = re.compile(
    r"\$ARGUMENTS(?:\[(?P<index>\d{1,3})\]|\b)"
    r"|\$(?P<number>[1-9]\d?)(?![.,]?\d)"  # $5.00 is a price
    r"|\$\{(?P<variable>\w+)\}"
)


def require_session(call: Invocation) -> Session:
    """Return the session in which a command runs, or raise InvalidInput if there is none."""
    if call.session is None:
        raise InvalidInput("This command acts on a session. Run it in one.")
    return call.session


def new_session_notices(call: Invocation) -> list[str]:
    """Return a notice if the session is still empty, for a command that shows a session's state."""
    return [NEW_SESSION_NOTICE] if call.session and not call.session.entries else []


def fill_placeholders(
    body: str, arguments: str, *, numbered: bool, variables: Mapping[str, str] | None = None
) -> str:
    """Return the body of a command or a skill with the user's arguments filled in.

    There is only one pass, so a placeholder inside the arguments stays as the user typed it. If no
    placeholder uses the arguments, they are appended to the body.

    Args:
        body: The text, which may have `$ARGUMENTS`, `$ARGUMENTS[0]`, `$1` and `${NAME}`.
        arguments: What the user typed after the command's name.
        numbered: Whether `$1`, `$2` and so on are placeholders.
        variables: The values for `${NAME}`. An unknown name is left as it is.
    """
    words = ["".join(groups) for groups in _WORD.findall(arguments)]
    used_arguments = False

    def word_at(index: int) -> str:
        return words[index] if index < len(words) else ""

    def replacement(placeholder: re.Match[str]) -> str:
        nonlocal used_arguments
        if placeholder["variable"]:
            return (variables or {}).get(placeholder["variable"], placeholder[0])
        if placeholder["number"]:
            if not numbered:
                return placeholder[0]
            value = word_at(int(placeholder["number"]) - 1)
        elif placeholder["index"]:
            value = word_at(int(placeholder["index"]))
        else:
            value = arguments
        used_arguments |= bool(value)
        return value

    text = _PLACEHOLDER.sub(replacement, body)
    return text if used_arguments else f"{text}\n\n{arguments}".strip()
