"""Telling what a file holds, and reading it as the model sees it."""

import codecs
import re
from collections.abc import Iterator

_IMAGE = re.compile(r"\.(png|jpe?g|gif|webp|bmp)$", re.I)
_BLOCK_BYTES = 256_000


def as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def encodable(text: str) -> str:
    """Return text that UTF-8 can hold: a lone surrogate becomes U+FFFD, as it does in a session."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def text_lines(data: bytes) -> list[str]:
    """Return a file's lines, numbered as editors and ripgrep do."""
    text = as_text(data)
    return text.removesuffix("\n").split("\n") if text else []


def blocks(data: bytes, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Cut data into parts, never inside a CRLF.

    One call on a whole large file keeps the GIL, and so holds the event loop even from a thread.
    """
    end = len(data) if end is None else end
    while start < end:
        cut = start + _BLOCK_BYTES
        cut = min(cut + data.startswith(b"\r\n", cut - 1), end)
        yield data[start:cut]
        start = cut


def is_large(data: bytes) -> bool:
    """Whether it is more than one of `blocks`, and so work for a thread."""
    return len(data) > _BLOCK_BYTES


def places(data: bytes, sought: bytes) -> Iterator[int]:
    """Yield where it starts, overlaps included. Each search is short, as `blocks` are."""
    start, reach = 0, max(len(sought), _BLOCK_BYTES)
    while start < len(data):
        if (found := data.find(sought, start, start + reach + len(sought))) < 0:
            start += reach
        else:
            yield found
            start = found + 1


def each_line(data: bytes) -> Iterator[str]:
    """Yield what `text_lines` returns, decoding a block at a time."""
    decoder, unfinished = codecs.getincrementaldecoder("utf-8")("replace"), list[str]()
    for block in blocks(data, 3 * data.startswith(codecs.BOM_UTF8)):
        *lines, rest = decoder.decode(block).replace("\r\n", "\n").split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        unfinished.append(rest)
        yield from lines
    if last := "".join([*unfinished, decoder.decode(b"", final=True)]):
        yield last


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]


def names_image(path: str) -> bool:
    return bool(_IMAGE.search(path))


def start_of(text: str, size: int) -> str:
    """Return as much of a text as fits in that many bytes of UTF-8."""
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")
