"""Works out which part of a history made a provider refuse a request."""

import re

from qi_core._conversation.history import History
from qi_core.errors import ModelError

_NOUNS = {"images": "image", "pdfs": "PDF"}


def suspected_part(error: ModelError, history: History) -> str | None:
    """Return the part to leave out next, as `History.items_with` names it, if there is any."""
    return next(filter(history.items_with, _suspected_parts(error, history)), None)


def _suspected_parts(error: ModelError, history: History) -> tuple[str, ...]:
    """Return the parts that may have caused a refusal, the likeliest first."""
    if error.refused == "reasoning":
        return ("reasoning",)
    if error.refused == "images":
        if error.retryable:  # The server may only be failing, so nothing else is blamed.
            return _suspected_images(error)
        # A provider turns pages into images, and may then speak only of those.
        return *_suspected_images(error), "new_pdfs", "pdfs"
    if error.refused == "pdfs":
        # OpenAI has the same words for a damaged image.
        return *_suspected_pdfs(error, history), "new_images"
    if error.status == 413:  # A scan has many bytes and few tokens, so compaction may keep it.
        return "old_pdfs", "pdfs"
    # A server that takes no files may say only that it wants a string.
    is_bad_request = type(error) is ModelError and error.status in (400, 415, 422)
    return ("new_pdfs", "new_images", "pdfs") if is_bad_request else ()


def _suspected_images(error: ModelError) -> tuple[str, ...]:
    is_about_count = re.search(r"too (many|much)|at most \d+ image", str(error), re.I)
    return ("old_images" if is_about_count else "new_images"), "images"


def _suspected_pdfs(error: ModelError, history: History) -> tuple[str, ...]:
    """A limit on pages is for the whole request, so old PDFs give way if the new ones would fit."""
    limit = re.search(r"(?:maximum|page limit) of (\d{1,6})\b", str(error))
    new_pages = sum(item.files.pdf_pages for item in history.items_with("new_pdfs") if item.files)
    return ("old_pdfs" if limit and new_pages <= int(limit[1]) else "new_pdfs"), "pdfs"


def retry_reason(error: ModelError, part: str) -> str:
    """Return why a request is sent again, for the user."""
    return f"{error} Trying without the {part.replace('_', ' ').replace('pdf', 'PDF')}."


def notice_of_refusal(error: ModelError, part: str) -> str | None:
    """Return the notice that a part is left out from now on. Reasoning needs none."""
    noun = _NOUNS.get(part.rpartition("_")[2])
    return noun and f"{error} The model gets a note in place of the {noun}."
