"""Saves what the user asked to have remembered, in turns where the model did not save it."""

# ruff: noqa: RUF001

import asyncio
import hashlib
import re

from qi_core import Context, Session, ToolError
from qi_core.entries import CustomEntry, ToolOutcome, UserMessage
from qi_core.errors import ConfigError
from qi_core.extensions._memory.folder import MemoryFolder

_EXTRACTED = "qi_core.memory_extracted"
"""The entry type which marks that every earlier request to remember has been handled."""
_MAX_PROMPT_CHARS = 4000
_REMEMBER = re.compile(
    r"(?:^|(?<=[.!] ))(?:please )?(?:always )?remember(?: that |[:,] *)"
    r"(.{3,2000}?)(?:$|(?<=[.!])(?= +(?-i:[A-Z])))"
    r"|(?:^|(?<=[。！]))(?:(?:请|帮我)你?记住[:：,，]?|记住[:：,，]) *"
    r"(.{2,2000}?)(?:$|(?<=[。！]))",
    re.I | re.M,
)
"""Matches "remember that ...". The text is in group 1 for English, and in group 2 for Chinese."""


async def extract_memories(folder: MemoryFolder, ctx: Context) -> None:
    """Save a note for each unsaved "remember that ...". After a failure, the next call retries."""
    texts = _unsaved_texts(ctx.session)
    try:
        for text in texts:
            file, _ = await asyncio.to_thread(folder.write, _note_name(text), text, "user", text)
            ctx.notify(f"Remembered, in {file}.")
    except (ToolError, ConfigError) as error:
        ctx.notify(str(error))
        return
    if texts:
        await ctx.append(_EXTRACTED, len(texts))


def _unsaved_texts(session: Session) -> list[str]:
    """Return what the user has asked to have remembered since the last extraction.

    A successful call of `memory_write` is taken to cover the earlier requests of its turn.
    """
    earlier_turns: list[str] = []
    this_turn: list[str] = []
    for entry in session.branch():
        match entry.view:
            case CustomEntry(custom_type=custom_type) if custom_type == _EXTRACTED:
                earlier_turns.clear()
                this_turn.clear()
            case UserMessage(injected_by="") as message:
                if message.starts_turn:
                    earlier_turns += this_turn
                    this_turn.clear()
                this_turn += _texts_to_remember(message.text)
            case ToolOutcome(name="memory_write", failed=False):
                this_turn.clear()
    return earlier_turns + this_turn


def _texts_to_remember(prompt: str) -> list[str]:
    """Return the statements that a prompt says to remember.

    Only the first paragraph counts, since the rest may not be the user's own words.
    """
    first_paragraph = prompt[:_MAX_PROMPT_CHARS].split("\n\n")[0]
    texts = [(match[1] or match[2]).strip() for match in _REMEMBER.finditer(first_paragraph)]
    return [text for text in texts if text and not text.endswith(("?", "？", "吗"))]


def _note_name(text: str) -> str:
    """Name a note after its text. A hash keeps apart two long notes that start the same way."""
    if len(text) <= 60:
        return text
    return f"{text[:50]} {hashlib.sha256(text.encode()).hexdigest()[:6]}"
