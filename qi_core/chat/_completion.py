"""Completing a command's name, or a path after an `@`."""

import re

from qi_core.chat._commands import descriptions
from qi_core.chat._desk import Desk
from qi_core.chat._matching import loosely
from qi_core.chat._view import Option

_MENTION = re.compile(r'(?<![A-Za-z0-9_.+@/\\-])@(image:)?(?:"([^"\n]*)|([^\s"@]*))$')
_TAIL_CHARS = 300


async def complete(desk: Desk, text: str) -> tuple[int, list[Option]]:
    if re.fullmatch(r"/[^\s/]*", text):
        score, every = loosely(text[1:].lower()), await descriptions(desk)
        scores = {name: it for name in every if (it := score(name.lower())) is not None}
        names = sorted(scores, key=lambda name: (scores[name], len(name) if text[1:] else 0))
        return 0, [Option(f"/{name}", f"/{name} ", every[name]) for name in names]
    if found := _MENTION.search(text, max(len(text) - _TAIL_CHARS, 0)):
        paths = await desk.files.matching(found[2] or found[3] or "")
        marked = f"@{found[1] or ''}"
        options = [Option(it, f"{marked}{_quoted(it)} ") for it in paths if it.isprintable()]
        return found.start(), options
    return len(text), []


def _quoted(path: str) -> str:
    return path if re.fullmatch(r"[\w./-]+", path) else f'"{path}"'
