"""Putting what the user typed into the text of a command or a skill."""

import re
from collections.abc import Mapping

_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
_PLACEHOLDER = re.compile(
    r"\$ARGUMENTS(?:\[(?P<index>\d{1,3})\]|\b)"
    r"|\$(?P<number>[1-9]\d?)(?![.,]?\d)"  # $5.00 is a price
    r"|\$\{(?P<variable>\w+)\}"
)


def fill(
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
