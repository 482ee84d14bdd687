"""Loads what an entry keeps in blobs for the model: a prompt's attachments, images and PDFs."""

import asyncio
import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress

import attrs

from qi_core._session.entry_format import TEXT, digest
from qi_core._session.log import Log
from qi_core._session.views import StoredFile
from qi_core._util.pdfs import PAGE_TOKENS, PDF, count_pages
from qi_core._util.text_and_json import Json

_IMAGE_TOKENS = 1600
"""The estimate for one image."""
BLOCK_TYPES = {"images": "image_url", "pdfs": "file"}
"""The `type` of the content blocks that hold each kind of file."""

_MAX_PAGE_COUNTS = 1024
_page_counts: dict[str, int] = {}
"""The pages of the PDFs that were loaded lately, by digest, since a long one is slow to parse."""


@attrs.define(eq=False, repr=False)
class Content:
    """Stored files in the form that a request takes."""

    text: str = ""
    blocks: list[Json] = attrs.Factory(list)
    """The images and the PDFs."""
    pdf_pages: int = 0

    def count(self, kind: str) -> int:
        """Return how many of the blocks are `images`, or `pdfs`."""
        return sum(block["type"] == BLOCK_TYPES[kind] for block in self.blocks)

    @property
    def block_tokens(self) -> int:
        """The estimate for the blocks."""
        return self.count("images") * _IMAGE_TOKENS + self.pdf_pages * PAGE_TOKENS


@attrs.define(kw_only=True, eq=False, repr=False)
class FileLoader:
    """Loads stored files for one model, with a note in place of each that it cannot get."""

    vision: bool
    pdf: bool
    has_withheld_pdf: bool = False
    """Whether a PDF has been left out because the model takes none, until the user is told."""

    async def load_result(self, log: Log, files: Sequence[StoredFile]) -> Content:
        """Return a tool result's images and PDFs. The text has notes about those not sent."""
        content = Content()
        notes = [await self._add_images(log, [f for f in files if f.media_type != PDF], content)]
        notes += [await self._add_pdf(log, f, content) for f in files if f.media_type == PDF]
        content.text = "\n".join(filter(None, notes))
        return content

    async def load_attachments(self, log: Log, attachments: Sequence[StoredFile]) -> Content:
        """Return the text, the images and the PDFs that go after a prompt's own words."""
        content = Content()
        parts: list[str] = []
        for attachment in attachments:
            if attachment.name is None:
                continue  # an imported image, which nobody has checked and could fail a request
            if attachment.media_type == TEXT:
                blob = await log.blob(attachment.blob)
                body = "[Missing from the store]" if blob is None else blob.decode(errors="replace")
            elif attachment.media_type == PDF:
                note = await self._add_pdf(log, attachment, content)
                body = note or f"[PDF {content.count('pdfs')} below]"
            else:
                note = await self._add_images(log, [attachment], content)
                body = note or f"[Image {content.count('images')} below]"
            name = json.dumps(attachment.name, ensure_ascii=False)
            parts.append(f"<attachment name={name}>\n{body}\n</attachment>")
        content.text = "\n".join(parts)
        return content

    async def _add_images(self, log: Log, images: Sequence[StoredFile], content: Content) -> str:
        """Add the images that can be sent, and return a note about any others."""
        unsent = len(images)
        for image in images if self.vision else ():
            if blob := await log.blob(image.blob):
                url = _data_url(image.media_type, blob)
                content.blocks.append({"type": "image_url", "image_url": {"url": url}})
                unsent -= 1
        why = "missing from the store" if self.vision else "that this model cannot see"
        return f"[Images {why}: {unsent}]" if unsent else ""

    async def _add_pdf(self, log: Log, file: StoredFile, content: Content) -> str:
        """Add a PDF if it can be sent, and otherwise return a note."""
        if not self.pdf:
            self.has_withheld_pdf = True
            return "[A PDF is left out, because this model cannot read PDFs.]"
        blob = await log.blob(file.blob)
        if not blob:
            return "[A PDF is missing from the store.]"
        try:
            content.pdf_pages += await _pages_of(file.blob, blob)
        except ValueError as why:  # An imported PDF has not been checked before.
            return f"[A PDF is left out: {why}.]"
        fields = {"filename": _file_name(file.name), "file_data": _data_url(PDF, blob)}
        content.blocks.append({"type": "file", "file": fields})
        return ""


def estimate_file(block: Json) -> int:
    """Return the estimate for an image or a PDF in a request that has been built."""
    if block.get("type") != BLOCK_TYPES["pdfs"]:
        return _IMAGE_TOKENS
    pages = 1
    with suppress(KeyError, ValueError):  # A hook may have added a file of its own.
        pdf = base64.b64decode(block["file"]["file_data"].partition(",")[2])
        pages = _page_counts.get(digest(pdf)) or count_pages(pdf)
    return pages * PAGE_TOKENS


async def _pages_of(pdf_digest: str, pdf: bytes) -> int:
    pages = _page_counts.get(pdf_digest) or await asyncio.to_thread(count_pages, pdf)
    if len(_page_counts) >= _MAX_PAGE_COUNTS:
        _page_counts.clear()
    _page_counts[pdf_digest] = pages
    return pages


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _file_name(name: str | None) -> str:
    """Return a name for a PDF's block. OpenAI needs one, and refuses a path."""
    stem = re.sub(r"(?is).*[/\\]|\.pdf$", "", name or "")
    stem = re.sub(r"[^\w-]+", "_", stem)[:80]
    return f"{stem or 'document'}.pdf"
