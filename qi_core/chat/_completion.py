"""Completing a command's name or its first word, or a path after an `@`."""

import re

from qi_core._messages import THINKING_LEVELS
from qi_core.chat._commands import descriptions
from qi_core.chat._desk import Desk
from qi_core.chat._matching import loosely
from qi_core.chat._models import available
from qi_core.chat._view import Option

_MENTION = re.compile(r'(?<![A-Za-z0-9_.+@/\\-])@(image:)?(?:"([^"\n]*)|([^\s"@]*))$')
_TAIL_CHARS = 300
_WORDS = {
    "sessions": (
        *("list", "info", "switch", "new", "rename", "delete"),
        *("restore", "purge", "search", "export", "import", "copy"),
    ),
    "thinking": THINKING_LEVELS,
    "mode": ("plan", "normal", "toggle"),
}


async def complete(desk: Desk, text: str) -> tuple[int, list[Option]]:
    if re.fullmatch(r"/[^\s/]*", text):
        score, every = loosely(text[1:].lower()), await descriptions(desk)
        scores = {name: it for name in every if (it := score(name.lower())) is not None}
        names = sorted(scores, key=lambda name: (scores[name], len(name) if text[1:] else 0))
        return 0, [Option(f"/{name}", f"/{name} ", detail=every[name]) for name in names]
    if begun := re.fullmatch(r"/(\S+) (\S*)", text):
        words = await available(desk) if begun[1] == "model" else _WORDS.get(begun[1], ())
        if fitting := [it for it in words if begun[2] and begun[2] in it]:
            return begun.start(2), [Option(it, f"{it} ") for it in fitting]
    if found := _MENTION.search(text, max(len(text) - _TAIL_CHARS, 0)):
        paths = await desk.files.matching(found[2] or found[3] or "")
        marked = f"@{found[1] or ''}"
        options = [Option(it, f"{marked}{_quoted(it)} ") for it in paths if it.isprintable()]
        return found.start(), options
    return len(text), []


def _quoted(path: str) -> str:
    return path if re.fullmatch(r"[\w./-]+", path) else f'"{path}"'
