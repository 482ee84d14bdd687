"""Showing a file as the model sees it, and putting back what that view hides."""

import codecs
import difflib
import re
from collections.abc import Callable, Iterator, Sequence

from qi_core.masking import Masker

_IMAGE = re.compile(r"\.(png|jpe?g|gif|webp|bmp)$", re.I)
_BLOCK_BYTES = 256_000


def decode_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def text_lines(data: bytes) -> list[str]:
    """Return a file's lines, numbered as editors and ripgrep do."""
    text = decode_text(data)
    return text.removesuffix("\n").split("\n") if text else []


def split_blocks(data: bytes, start: int = 0, end: int | None = None) -> Iterator[bytes]:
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


def find_all(data: bytes, sought: bytes) -> Iterator[int]:
    """Yield where it starts, overlaps included. Each search is short, as `blocks` are."""
    start, reach = 0, max(len(sought), _BLOCK_BYTES)
    while start < len(data):
        if (found := data.find(sought, start, start + reach + len(sought))) < 0:
            start += reach
        else:
            yield found
            start = found + 1


def iter_lines(data: bytes) -> Iterator[str]:
    """Yield what `text_lines` returns, decoding a block at a time."""
    decoder, unfinished = codecs.getincrementaldecoder("utf-8")("replace"), list[str]()
    for block in split_blocks(data, 3 * data.startswith(codecs.BOM_UTF8)):
        *lines, rest = decoder.decode(block).replace("\r\n", "\n").split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        unfinished.append(rest)
        yield from lines
    if last := "".join([*unfinished, decoder.decode(b"", final=True)]):
        yield last


def mask_file(data: bytes, mask: Callable[[str], str]) -> bytes:
    """Return UTF-8 with its keys hidden, and with the same number of lines.

    Do this to a whole file before taking lines from it, since a key may span several.
    """
    text = "\n".join(iter_lines(data)) + "\n" if is_large(data) else decode_text(data)
    hidden = mask(text)
    return data if hidden == text else hidden.encode(errors="replace")


def overwrites_key(old: bytes, new: bytes, written: str, mask: Callable[[str], str]) -> bool:
    """Whether a change would store what the model was shown of a key, in place of that key.

    `written` is the part of the new content that the model wrote.
    """
    if (hidden := mask_file(old, mask)) is old:
        return False
    kept = {*text_lines(new)}
    return any(
        Masker.MARK in written or (shown.strip() and shown in kept)
        for real, shown in zip(text_lines(old), text_lines(hidden), strict=False)
        if real != shown and real not in kept
    )


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]


def is_image_path(path: str) -> bool:
    return bool(_IMAGE.search(path))


def truncate_to_bytes(text: str, size: int) -> str:
    """Return as much of a text as fits in that many bytes of UTF-8."""
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def with_line_endings_of(old: bytes, new: bytes) -> bytes:
    """Give new UTF-8 content the BOM and the line ends of the old."""
    bom = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    old, new = old.removeprefix(bom), new.removeprefix(bom)
    if b"\r\n" not in old:
        return bom + new
    *old_lines, _ = old.split(b"\n")
    *new_lines, unfinished = new.split(b"\n")
    endings = [b"\r\n" if line.endswith(b"\r") else b"\n" for line in old_lines]
    old_lines = [line.removesuffix(b"\r") for line in old_lines]
    known = {*old_lines}  # one of which may end in a CR of its own
    new_lines = [line if line in known else line.removesuffix(b"\r") for line in new_lines]
    indexes = _counterparts(old_lines, new_lines) if b"\n" in endings else [0] * len(new_lines)
    lines = (line + endings[index] for line, index in zip(new_lines, indexes, strict=True))
    return b"".join([bom, *lines, unfinished])


def _counterparts(old: Sequence[bytes], new: Sequence[bytes]) -> list[int]:
    """Return for each new line the index of the old line that it is, replaces or stands beside."""
    head, tail, most = 0, 0, min(len(old), len(new))
    while head < most and old[head] == new[head]:
        head += 1
    while tail < most - head and old[~tail] == new[~tail]:
        tail += 1
    indexes = [*range(head)]
    middle = difflib.SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
    for _, start, end, new_start, new_end in middle.get_opcodes():
        steps = range(new_end - new_start)
        indexes += [max(head + min(start + step, end - 1), 0) for step in steps]
    return [*indexes, *range(len(old) - tail, len(old))]
