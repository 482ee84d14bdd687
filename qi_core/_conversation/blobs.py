"""What an entry keeps in blobs for the model: images, and the attachments of a prompt."""

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple

from qi_core._session.entry_format import TEXT, qi_fields
from qi_core._session.log import Log
from qi_core._util.json import Json, as_objects, as_text

IMAGE_TOKENS = 1600


class Attached(NamedTuple):
    text: str
    images: Sequence[Json]


async def images(log: Log, listed: Sequence[Json], vision: bool) -> tuple[list[Json], str]:
    """Return the blocks of those that can be sent, and a note on any others."""
    blocks = []
    for image in listed if vision else ():
        if blob := await log.blob(as_text(image.get("blob"))):
            url = f"data:{image.get('media_type')};base64,{base64.b64encode(blob).decode()}"
            blocks.append({"type": "image_url", "image_url": {"url": url}})
    why = "missing from the store" if vision else "that this model cannot see"
    return blocks, f"[Images {why}: {len(listed) - len(blocks)}]" * (len(blocks) < len(listed))


async def attached(log: Log, message: Json, vision: bool) -> Attached:
    parts, blocks = [], []
    # An imported image has no name. Nobody has checked it, and a bad one would fail every request.
    for it in (it for it in as_objects(qi_fields(message).get("attachments")) if "name" in it):
        if it.get("media_type") == TEXT:
            blob = await log.blob(as_text(it.get("blob")))
            body = "[Missing from the store]" if blob is None else blob.decode(errors="replace")
        else:
            found, note = await images(log, [it], vision)
            blocks += found
            body = note or f"[Image {len(blocks)} below]"
        name = json.dumps(it["name"], ensure_ascii=False)
        parts.append(f"<attachment name={name}>\n{body}\n</attachment>")
    return Attached("\n".join(parts), blocks)
