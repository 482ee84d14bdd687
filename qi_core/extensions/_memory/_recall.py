"""Which memories a prompt calls for, and what a prompt asks to have remembered."""

# ruff: noqa: RUF001

import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from qi_core.extensions._memory._folder import Memory
from qi_core.extensions._terms import terms
from qi_core.extensions._text import start_of

_PROMPT_CHARS = 4000
_IGNORE = re.compile(
    r"(?<!n't )(?<!not )(?<!never )\b(?:ignore|without using|(?:do not|don't) use) "
    r"(?:(?:the|your|all|any|project|saved) )*memor(?:y|ies)\b"
    r"(?! (?:leak|usage|use|limit|error|warning|map|cache|store|pool|cost|overhead))"
    r"|(?<!不要)(?<![别不])(?:忽略|不要?使用|不要用|别用|不用)(?:所有|之前|项目|的)*记忆(?!化)",
    re.I,
)
_REMEMBER = re.compile(
    r"(?:^|(?<=[.!] ))(?:please )?(?:always )?remember(?: that |[:,] *)(.{3,2000})$"
    r"|(?:^|(?<=[。！]))(?:(?:请|帮我)你?记住[:：,，]?|记住[:：,，]) *(.{2,2000})$",
    re.I | re.M,
)


def wants_none(prompt: str) -> bool:
    return bool(_IGNORE.search(prompt[:_PROMPT_CHARS].replace("’", "'")))


def to_remember(prompt: str) -> list[str]:
    """Return what the first paragraph, which is the user's own, says to remember."""
    found = (it[1] or it[2] for it in _REMEMBER.finditer(prompt[:_PROMPT_CHARS].split("\n\n")[0]))
    return [text for it in found if (text := it.strip()) and not text.endswith(("?", "？", "吗"))]


def relevant(prompt: str, memories: Sequence[Memory]) -> list[Memory]:
    """Return those whose headers share terms with the prompt, the best first."""
    asked = {*terms(prompt[:_PROMPT_CHARS])}
    titles = [{*terms(f"{it.name} {it.document.file.stem}")} & asked for it in memories]
    shared = [{*terms(it.description[:1000])} & asked | titles[n] for n, it in enumerate(memories)]
    having = Counter(term for found in shared for term in found)
    scores = [
        sum(math.log(1 + len(memories) / having[it]) * (1 + (it in title)) for it in found)
        for title, found in zip(titles, shared, strict=True)
    ]
    least = max(scores, default=0) / 3
    ranked = sorted(zip(scores, memories, strict=True), key=lambda it: -it[0])
    return [memory for score, memory in ranked if score > least]


def shown(memory: Memory, size: int) -> str:
    """Return a memory with its age, and that many bytes of its body."""
    days = (datetime.now(UTC) - memory.updated).days
    about = f"{memory.kind or 'note'}, updated {memory.updated:%Y-%m-%d}"
    lines = [f"## {memory.name:.100} ({about:.100})"]
    if days >= 1:
        lines.append(
            f"This is a snapshot from {days} day{'s' * (days > 1)} ago. Check what it says of "
            "files, commands, settings or other systems before you rely on it."
        )
    lines.append(body := start_of(memory.document.body, size))
    if body != memory.document.body:
        lines.append("[truncated; memory_read has the rest]")
    return "\n".join(lines)
