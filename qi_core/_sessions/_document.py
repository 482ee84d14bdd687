"""What the Markdown and HTML exports have in common."""

from qi_core._log import Log
from qi_core._sessions._info import SessionInfo
from qi_core._transcript import Block, blocks, line, when

MARKUP_CHARS = 100_000
"""A longer message is shown as plain text, since parsing Markdown can take quadratic time."""


def heading(info: SessionInfo) -> str:
    return line(info.label) or "Untitled session"


def facts(info: SessionInfo) -> dict[str, str]:
    """Return what is said of a session above its transcript."""
    known = {
        "Session": info.id,
        "Created": when(info.created),
        "Updated": when(info.updated),
        "Model": line(info.model),
        "Messages": f"{info.messages:,}",
        "Tokens": f"{info.total_tokens:,}",
        "Tags": line(", ".join(info.tags)),
    }
    return {name: value for name, value in known.items() if value}


async def body(log: Log) -> list[Block]:
    """Return the current branch. What plugins have stored is theirs, and not for a reader."""
    found = await blocks(log, log.tree.branch(log.current), images=True)
    return [it for it in found if it.kind != "output"]
