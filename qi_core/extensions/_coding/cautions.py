"""Commands that are surely a mistake."""

import re

from qi_core.extensions._shared.shell_words import likely_commands

_WORDS = r"(?:\S+ ){0,40}"
_CATASTROPHES = {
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


def catastrophe(command: str) -> str | None:
    """Say what a command would do, if it is on the short list. Any disguise gets past this."""
    if _FORK_BOMB.search(command):
        return "is a fork bomb"
    for text, start in likely_commands(command.replace("${HOME}", "$HOME")):
        for what, pattern in _CATASTROPHES.items():
            if pattern.match(text, start):
                return what
    return None
