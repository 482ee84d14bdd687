"""What the Markdown and HTML exports have in common."""

import base64

from qi_core._session.entry_format import qi_fields
from qi_core._session.log import Log
from qi_core._session.transcript import Block, blocks_for, format_time, key_of, one_line
from qi_core._session_manager.info import SessionInfo
from qi_core._util.text_and_json import Json, as_objects, as_text

MARKUP_CHARS = 100_000
"""A longer message is shown as plain text, since parsing Markdown can take quadratic time."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def heading(info: SessionInfo) -> str:
    return one_line(info.label) or "Untitled session"


def facts(info: SessionInfo) -> dict[str, str]:
    """Return what is said of a session above its transcript."""
    known = {
        "Session": info.id,
        "Created": format_time(info.created),
        "Updated": format_time(info.updated),
        "Model": one_line(info.model),
        "Messages": f"{info.messages:,}",
        "Tokens": f"{info.total_tokens:,}",
        "Tags": one_line(", ".join(info.tags)),
    }
    return {name: value for name, value in known.items() if value}


async def body(log: Log) -> list[Block]:
    """Return the current branch. What plugins have stored is theirs, and not for a reader."""
    found = await blocks_for(log, log.tree.branch(log.current))
    return [it for it in found if it.kind != "output"]


async def images(log: Log) -> dict[str, list[str]]:
    """Return those of the current branch as data URLs, by the key of their block."""
    return {key_of(it): await _images(log, it._data) for it in log.tree.branch(log.current)}


async def _images(log: Log, data: Json) -> list[str]:
    urls = []
    for attachment in as_objects(
        qi_fields(data).get("attachments") or qi_fields(data).get("images")
    ):
        if (kind := attachment.get("media_type")) in _IMAGE_TYPES:
            digest = as_text(attachment.get("blob"))
            if blob := await log.blob(digest):
                urls.append(f"data:{kind};base64,{base64.b64encode(blob).decode()}")
    return urls
