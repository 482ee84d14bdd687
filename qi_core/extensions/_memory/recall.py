"""Chooses the memories that are relevant to a prompt, and formats them for the model."""

# ruff: noqa: RUF001

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile

from qi_core import Session
from qi_core.entries import CompactionSummary, Facts, UserMessage
from qi_core.extensions._memory.folder import Memory
from qi_core.extensions._shared.stemming import stemmed_words
from qi_core.extensions._shared.text import truncate_to_bytes

RECALL_FACT = "recalled memory"
"""The name of the fact in which the model gets the recalled memories."""

_MAX_MEMORIES_PER_TURN = 5
_MAX_BYTES_PER_MEMORY = 4000
_MAX_BYTES_PER_SESSION = 60_000
_HEADING_BYTES = 1000
"""The room that is reserved for a memory's heading, and for the notes around its body."""
_MAX_PROMPT_CHARS = 4000
_IGNORE_MEMORY = re.compile(
    r"(?<!n't )(?<!not )(?<!never )\b(?:ignore|without using|(?:do not|don't) use) "
    r"(?:(?:the|your|all|any|project|saved) )*memor(?:y|ies)\b"
    r"(?! (?:leak|usage|use|limit|error|warning|map|cache|store|pool|cost|overhead))"
    r"|(?<!不要)(?<![别不])(?:忽略|不要?使用|不要用|别用|不用)(?:所有|之前|项目|的)*记忆(?!化)",
    re.I,
)


def asks_to_ignore_memory(prompt: str) -> bool:
    """Return whether a prompt says not to use the saved memories."""
    return bool(_IGNORE_MEMORY.search(prompt[:_MAX_PROMPT_CHARS].replace("’", "'")))


def last_prompt_ignores_memory(session: Session) -> bool:
    """Return whether the user's latest message in a session says not to use the saved memories."""
    for entry in reversed(session.branch()):
        view = entry.view
        if isinstance(view, UserMessage) and not view.injected_by:
            return asks_to_ignore_memory(view.text)
    return False


def rank_memories(prompt: str, memories: Sequence[Memory]) -> list[Memory]:
    """Return the memories whose name or description shares words with a prompt, best first.

    A word scores more the fewer memories have it, and double in a name. Memories with a third of
    the best score or less are left out.
    """
    prompt_words = set(stemmed_words(prompt[:_MAX_PROMPT_CHARS]))
    matches: list[tuple[Memory, set[str], set[str]]] = []
    memories_with_word: Counter[str] = Counter()
    for memory in memories:
        name_words = prompt_words & set(stemmed_words(f"{memory.name} {memory.document.file.stem}"))
        all_words = (prompt_words & set(stemmed_words(memory.description[:1000]))) | name_words
        matches.append((memory, name_words, all_words))
        memories_with_word.update(all_words)

    scored = []
    for memory, name_words, all_words in matches:
        score = 0.0
        for word in sorted(all_words):  # in a fixed order, so that rounding cannot break a tie
            rarity = math.log(1 + len(memories) / memories_with_word[word])
            score += 2 * rarity if word in name_words else rarity
        scored.append((score, memory))
    scored.sort(key=lambda pair: pair[0], reverse=True)
    cutoff = scored[0][0] / 3 if scored else 0
    return [memory for score, memory in scored if score > cutoff]


def texts_to_recall(ranked: Sequence[Memory], session: Session) -> dict[str, str]:
    """Return the texts to send, by file name, within the budgets of a turn and a session.

    A memory is skipped if the model already has its current version.
    """
    history = _recall_history(session)
    spent_bytes = sum(len(text.encode()) for text in history)
    # An empty fact told the model to ignore memory, so the texts before it no longer count as sent.
    usable = list(takewhile(bool, history))
    texts = {}
    for memory in ranked[:_MAX_MEMORIES_PER_TURN]:
        room = min(_MAX_BYTES_PER_SESSION - spent_bytes - _HEADING_BYTES, _MAX_BYTES_PER_MEMORY)
        if room > 0 and _sent_version(memory, usable) != _version(memory):
            text = texts[memory.file_name] = format_memory(memory, room)
            spent_bytes += len(text.encode(errors="replace")) + 2  # A blank line joins the texts.
    return texts


def _recall_history(session: Session) -> list[str]:
    """Return each value of the recall fact that is still in the model's context, newest first.

    The search stops at the last compaction, which keeps only the latest value of each fact.
    """
    texts = []
    for entry in reversed(session.branch()):
        view = entry.view
        if isinstance(view, Facts | CompactionSummary):
            facts = view.facts
            if RECALL_FACT in facts:
                texts.append(facts[RECALL_FACT])
            if isinstance(view, CompactionSummary):
                break
    return texts


def _sent_version(memory: Memory, newest_first: Sequence[str]) -> str | None:
    """Return the version in the latest heading that `format_memory` wrote for this memory."""
    for text in newest_first:
        if match := re.search(rf"\({re.escape(memory.file_name)} v(\w+), ", text):
            return match[1]
    return None


def _version(memory: Memory) -> str:
    return hashlib.sha256(memory.body.encode(errors="replace")).hexdigest()[:8]


def format_memory(memory: Memory, max_bytes: int) -> str:
    """Return a memory as the model sees it: a heading, its age, and up to `max_bytes` of body."""
    details = f"{memory.kind or 'note'}, updated {memory.updated:%Y-%m-%d}"
    lines = [f"## {memory.name:.100} ({memory.file_name} v{_version(memory)}, {details:.100})"]
    days = (datetime.now(UTC) - memory.updated).days
    if days >= 1:
        age = "1 day" if days == 1 else f"{days} days"
        lines.append(
            f"This is a snapshot from {age} ago. Check what it says of "
            "files, commands, settings or other systems before you rely on it."
        )
    body = truncate_to_bytes(memory.body, max_bytes)
    lines.append(body)
    if body != memory.body:
        lines.append("[truncated; memory_read has the rest]")
    return "\n".join(lines)
