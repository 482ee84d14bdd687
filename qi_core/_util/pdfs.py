"""Checks PDFs, and takes pages out of them. The functions that parse a PDF block."""

import functools
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from qi_core._util import MB

if TYPE_CHECKING:
    import pypdf

PDF = "application/pdf"
PAGE_TOKENS = 2000
"""The estimate for one page, of which a provider gives the model both the text and a picture."""
MAX_RESULT_PDFS = 4
"""The most PDFs of one tool result that are sent to the model."""
_MAX_BYTES = 20 * MB
"""In base64, this leaves room for the conversation in the 32 MB of a request to Anthropic."""
_MAX_PAGES = 600
_WINDOW_SHARE = 0.8
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1000}(?=%PDF-\d)")


def is_pdf(data: bytes) -> bool:
    """Return whether a file's content starts as a PDF does."""
    return bool(_START.match(data))


def prepare_pdf(data: bytes, window: int | None) -> bytes:
    """Return a PDF to send to a model with this context window, or raise ValueError."""
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is past the limit of {_MAX_BYTES:,} bytes")
    pages = count_pages(data)
    if pages > _MAX_PAGES:
        raise ValueError(f"it has {pages:,} pages, past the limit of {_MAX_PAGES}")
    if window and pages > (fitting := int(window * _WINDOW_SHARE) // PAGE_TOKENS):
        raise ValueError(f"it has {pages} pages, and the model's window holds about {fitting}")
    return _from_header(data)


def count_pages(data: bytes) -> int:
    """Return the number of a PDF's pages, or raise ValueError if it cannot be read."""
    with _opened(data) as reader:
        pages = len(reader.pages)
    if not pages:
        raise ValueError("it has no pages")
    return pages


def select_pages(data: bytes, first: int, last: int) -> bytes:
    """Return a PDF of these pages, which count from 1 with `last` included."""
    with _opened(data) as reader:
        writer = _import_pypdf().PdfWriter()
        writer.append(reader, pages=(first - 1, last), import_outline=False)
        selection = io.BytesIO()
        writer.write(selection)
    return selection.getvalue()


def _from_header(data: bytes) -> bytes:
    """Return a PDF without a byte order mark or blank lines before its header."""
    start = _START.match(data)
    return data[start.end() :] if start else data


@contextmanager
def _opened(data: bytes) -> Iterator["pypdf.PdfReader"]:
    """Open a PDF, and turn any failure to read it into a ValueError."""
    library = _import_pypdf()
    try:
        yield library.PdfReader(io.BytesIO(_from_header(data)))
    except (library.errors.FileNotDecryptedError, library.errors.DependencyError):
        raise ValueError("it is encrypted") from None
    except Exception:  # a damaged file can fail anywhere in the parser
        raise ValueError("it is not a whole PDF") from None


@functools.cache
def _import_pypdf() -> Any:
    import logging

    import pypdf

    # With no handler at all, Python would print pypdf's warnings about each flaw in a file.
    logging.getLogger("pypdf").addHandler(logging.NullHandler())
    return pypdf
