"""Which memories a prompt calls for, and how the model is shown them."""

# ruff: noqa: RUF001

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile

from qi_core import Session
from qi_core.extensions._memory.folder import Memory
from qi_core.extensions._shared.stemming import stemmed_words
from qi_core.extensions._shared.text import truncate_to_bytes

FACT = "recalled memory"

_FILE_BYTES, _TURN_FILES, _SESSION_BYTES = 4000, 5, 60_000
_HEADING_BYTES = 1000
_PROMPT_CHARS = 4000
_IGNORE = re.compile(
    r"(?<!n't )(?<!not )(?<!never )\b(?:ignore|without using|(?:do not|don't) use) "
    r"(?:(?:the|your|all|any|project|saved) )*memor(?:y|ies)\b"
    r"(?! (?:leak|usage|use|limit|error|warning|map|cache|store|pool|cost|overhead))"
    r"|(?<!不要)(?<![别不])(?:忽略|不要?使用|不要用|别用|不用)(?:所有|之前|项目|的)*记忆(?!化)",
    re.I,
)


def wants_none(prompt: str) -> bool:
    return bool(_IGNORE.search(prompt[:_PROMPT_CHARS].replace("’", "'")))


def wanted_none(session: Session) -> bool:
    """Whether the user's latest prompt did."""
    for entry in reversed(session.branch()):
        if entry.get("role") == "user" and not entry.get("injected_by"):
            return wants_none(str(entry.get("content")))
    return False


def _heard(session: Session) -> tuple[list[str], int]:
    """Return the recalled texts that the model has and may use, and the bytes of all that it has.

    They are read from the facts in the log, back to the last summary, which keeps only the latest.
    """
    texts = []
    for entry in reversed(session.branch()):
        if entry.type in ("qi_core.facts", "compaction"):
            facts = entry.get("facts") or entry.get("qi_core", {}).get("facts", {})
            texts += [facts[FACT]] if FACT in facts else []
            if entry.type == "compaction":
                break
    return [*takewhile(bool, texts)], sum(len(it.encode()) for it in texts)


def fitting(chosen: Sequence[Memory], session: Session) -> dict[str, str]:
    """Return by file the text of those that the model lacks, within the budgets."""
    (texts, spent), told = _heard(session), {}
    for memory in chosen[:_TURN_FILES]:
        room = min(_SESSION_BYTES - spent - _HEADING_BYTES, _FILE_BYTES)
        versions = (re.search(rf"\({re.escape(memory.file)} v(\w+), ", it) for it in texts)
        newest = next((it[1] for it in versions if it), None)
        if room > 0 and newest != _version(memory):
            told[memory.file] = shown(memory, room)
            spent += len(told[memory.file].encode(errors="replace")) + 2
    return told


def relevant(prompt: str, memories: Sequence[Memory]) -> list[Memory]:
    """Return those whose headers share terms with the prompt, the best first."""
    asked = {*stemmed_words(prompt[:_PROMPT_CHARS])}
    titles = [{*stemmed_words(f"{it.name} {it.document.file.stem}")} & asked for it in memories]
    shared = [
        {*stemmed_words(it.description[:1000])} & asked | titles[n] for n, it in enumerate(memories)
    ]
    having = Counter(term for found in shared for term in found)
    scores = [
        sum(math.log(1 + len(memories) / having[it]) * (1 + (it in title)) for it in found)
        for title, found in zip(titles, shared, strict=True)
    ]
    least = max(scores, default=0) / 3
    ranked = sorted(zip(scores, memories, strict=True), key=lambda it: -it[0])
    return [memory for score, memory in ranked if score > least]


def _version(memory: Memory) -> str:
    return hashlib.sha256(memory.body.encode(errors="replace")).hexdigest()[:8]


def shown(memory: Memory, size: int) -> str:
    """Return a memory with its age, and that many bytes of its body."""
    days = (datetime.now(UTC) - memory.updated).days
    about = f"{memory.kind or 'note'}, updated {memory.updated:%Y-%m-%d}"
    lines = [f"## {memory.name:.100} ({memory.file} v{_version(memory)}, {about:.100})"]
    if days >= 1:
        lines.append(
            f"This is a snapshot from {days} day{'s' * (days > 1)} ago. Check what it says of "
            "files, commands, settings or other systems before you rely on it."
        )
    lines.append(body := truncate_to_bytes(memory.body, size))
    if body != memory.body:
        lines.append("[truncated; memory_read has the rest]")
    return "\n".join(lines)
