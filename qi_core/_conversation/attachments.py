"""Loads what an entry keeps in blobs for the model: a prompt's attachments, and images."""

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple

from qi_core._session.entry_format import TEXT
from qi_core._session.log import Log
from qi_core._session.views import StoredFile
from qi_core._util.text_and_json import Json

IMAGE_TOKENS = 1600
"""The estimate for one image."""


class Content(NamedTuple):
    """Stored files in the form that a request takes."""

    text: str
    images: Sequence[Json]


async def load_images(log: Log, images: Sequence[StoredFile], vision: bool) -> Content:
    """Return the images that can be sent. The text is a note about any others."""
    blocks = []
    for image in images if vision else ():
        if blob := await log.blob(image.blob):
            url = f"data:{image.media_type};base64,{base64.b64encode(blob).decode()}"
            blocks.append({"type": "image_url", "image_url": {"url": url}})
    if len(blocks) == len(images):
        return Content("", blocks)
    why = "missing from the store" if vision else "that this model cannot see"
    return Content(f"[Images {why}: {len(images) - len(blocks)}]", blocks)


async def load_attachments(log: Log, attachments: Sequence[StoredFile], vision: bool) -> Content:
    """Return the text and the images that go after a prompt's own words."""
    parts: list[str] = []
    blocks: list[Json] = []
    for attachment in attachments:
        if attachment.name is None:
            continue  # an imported image, which nobody has checked and which could fail a request
        if attachment.media_type == TEXT:
            blob = await log.blob(attachment.blob)
            body = "[Missing from the store]" if blob is None else blob.decode(errors="replace")
        else:
            note, images = await load_images(log, [attachment], vision)
            blocks += images
            body = note or f"[Image {len(blocks)} below]"
        name = json.dumps(attachment.name, ensure_ascii=False)
        parts.append(f"<attachment name={name}>\n{body}\n</attachment>")
    return Content("\n".join(parts), blocks)
