"""Saving what the user asked to have remembered, where the model did not."""

# ruff: noqa: RUF001

import asyncio
import hashlib
import re

from qi_core import Context, Session, ToolError
from qi_core.errors import ConfigError
from qi_core.extensions._memory.folder import Folder

_EXTRACTED = "qi_core.memory_extracted"
_PROMPT_CHARS = 4000
_REMEMBER = re.compile(
    r"(?:^|(?<=[.!] ))(?:please )?(?:always )?remember(?: that |[:,] *)"
    r"(.{3,2000}?)(?:$|(?<=[.!])(?= +(?-i:[A-Z])))"
    r"|(?:^|(?<=[。！]))(?:(?:请|帮我)你?记住[:：,，]?|记住[:：,，]) *"
    r"(.{2,2000}?)(?:$|(?<=[。！]))",
    re.I | re.M,
)


def _to_remember(prompt: str) -> list[str]:
    """Return what the first paragraph, which is the user's own, says to remember."""
    found = (it[1] or it[2] for it in _REMEMBER.finditer(prompt[:_PROMPT_CHARS].split("\n\n")[0]))
    return [text for it in found if (text := it.strip()) and not text.endswith(("?", "？", "吗"))]


def _unsaved(session: Session) -> list[str]:
    turns: list[list[str]] = [[]]
    for entry in session.branch():
        if entry.get("custom_type") == _EXTRACTED:
            turns = [[]]
        elif entry.get("role") == "user" and not entry.get("injected_by"):
            turns += [[]] * entry.starts_turn
            turns[-1] += _to_remember(str(entry.get("content")))
        elif entry.get("tool") == "memory_write" and entry.get("status") == "ok":
            turns[-1].clear()
    return [text for turn in turns for text in turn]


def _name(text: str) -> str:
    """Keep two long notes that start alike from replacing each other."""
    mark = hashlib.sha256(text.encode()).hexdigest()[:6]
    return text if len(text) <= 60 else f"{text[:50]} {mark}"


async def save_unsaved(folder: Folder, ctx: Context) -> None:
    try:
        for text in (texts := _unsaved(ctx.session)):
            file, _ = await asyncio.to_thread(folder.write, _name(text), text, "user", text)
            ctx.notify(f"Remembered, in {file}.")
    except (ToolError, ConfigError) as error:
        ctx.notify(str(error))
    else:
        if texts:
            await ctx.append(_EXTRACTED, len(texts))
