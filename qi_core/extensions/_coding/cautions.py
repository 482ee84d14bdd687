"""Recognising a few shell commands that are so destructive that they must be mistakes."""

import re

from qi_core.extensions._shared.shell_words import likely_commands

_WORDS = r"(?:\S+ ){0,40}"
_PATTERNS_BY_EFFECT = {
    "removes the root or the home folder": re.compile(
        rf"rm (?={_WORDS}(?:-[a-zA-Z]*[rR][a-zA-Z]*|--recursive) )"
        rf"{_WORDS}(?:/+|(?:~|\$HOME)/*)[.*]? "
    ),
    "formats a disk": re.compile(rf"mkfs(?:\.\w+)? {_WORDS}/dev/"),
    "overwrites a disk": re.compile(
        rf"dd {_WORDS}of=/dev/(?:[shv]d|xvd|nvme|mmcblk|r?disk|mapper|md|dm-)"
    ),
}
_FORK_BOMB = re.compile(r"(?<![\w:])([\w:]{1,40})\s*\(\)\s*\{\s*\1\s*\|\s*\1\s*&")


def destructive_effect(command: str) -> str | None:
    """Return what a command would destroy, if it matches one of a few known patterns.

    This catches accidents. It is no defence against an attack, because any disguise gets past it.
    """
    if _FORK_BOMB.search(command):
        return "is a fork bomb"
    for text, start in likely_commands(command.replace("${HOME}", "$HOME")):
        for effect, pattern in _PATTERNS_BY_EFFECT.items():
            if pattern.match(text, start):
                return effect
    return None
